"""Save one step's rollouts for the doctor. verl's configs take no keys of ours, so the environment says which."""

import os
from pathlib import Path
from typing import Any

from replay.distributed import rank
from replay.errors import ReplayError
from replay.integrations.verl.batches import as_experiences
from replay.rollouts import Experience, save

FOLDER, STEP = "REPLAY_SAVE_ROLLOUTS", "REPLAY_SAVE_STEP"


class StepSaver:
    """Collects the mini-batches of the chosen step: by default the first one that this process trains on."""

    def __init__(self) -> None:
        self._folder, step = os.environ.get(FOLDER), os.environ.get(STEP)
        if step and not (self._folder and step.isdecimal() and int(step) > 0):
            raise ReplayError(f"{STEP} takes a step from 1 up, and needs a folder in {FOLDER}. It is {step!r}.")
        self._step = int(step) if step else None
        self._samples: list[Experience] = []
        self._earlier: set[tuple[Any, ...]] = set()

    def add(self, step: int, data: Any) -> None:
        self._step = self._step or step
        if not self._folder or step != self._step:
            return
        # With ppo_epochs above 1, the same samples come again.
        new = [each for each in as_experiences(data) if _identity(each) not in self._earlier]
        self._earlier.update(map(_identity, new))
        self._samples += new

    def end_step(self) -> None:
        if self._folder and self._samples:
            save(self._samples, Path(self._folder, f"step_{self._step}", f"rank_{rank()}.arrow"))
        self._samples, self._earlier = [], set()


def _identity(experience: Experience) -> tuple[Any, ...]:
    return experience.group, experience.tokens.numpy().tobytes(), experience.logprobs.numpy().tobytes()
