"""Where a step's numbers go: metrics.jsonl, and wandb through accelerate's tracker."""

import json
import math
import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from replay.errors import ReplayError
from replay.metrics import Metrics, Reduced
from replay.rollouts import Batch
from replay.scoring import Scores
from trainers import ranks
from trainers.checkpoints import Progress
from trainers.config.schema import Config
from trainers.console import say
from trainers.run_folder import METRICS_FILE, write_atomically


class Tracker:
    """Every rank calls each method; rank 0 writes."""

    def __init__(self, config: Config, accelerator: Accelerator, folder: Path, start: Progress, tokenizer: Any) -> None:
        self._accelerator = accelerator
        self._file = folder / METRICS_FILE
        ranks.on_main_rank(lambda: _forget_after(self._file, start.step))
        self.wandb_id: str | None = ranks.on_main_rank(lambda: self._start_wandb(config, folder, start.wandb_id))

    def observe(self, batch: Batch, scores: Scores) -> None:
        """A micro-batch of the step, scored before the step changed any weight."""

    def log(self, step: int, metrics: Metrics) -> Reduced:
        values = metrics.reduce()
        if self._accelerator.is_main_process:
            finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
            with self._file.open("a") as file:
                file.write(json.dumps({"step": step, **finite}) + "\n")
            self._accelerator.log(dict(values), step=step, log_kwargs={"wandb": {"commit": True}})
        return values

    def close(self) -> None:
        # `end_training` would also destroy a process group that the caller may own.
        for tracker in self._accelerator.trackers:
            tracker.finish()

    def _start_wandb(self, config: Config, folder: Path, run_id: str | None) -> str | None:
        if config.wandb.mode == "disabled":
            return run_id
        import wandb

        mode = "offline" if config.wandb.mode == "offline" else os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            say(
                f"There is no wandb login, so this run logs offline. To upload: wandb sync {folder}/wandb/offline-*"
            )
        options = {
            "id": run_id,
            "resume": "allow" if run_id and mode == "online" else None,
            "mode": mode,
            "name": config.wandb.name or folder.name,
            "entity": config.wandb.entity,
            "dir": str(folder),
            "settings": wandb.Settings(console="off", silent=mode != "online"),
        }
        try:
            self._accelerator.init_trackers(config.wandb.project, config.model_dump(mode="json"), {"wandb": options})
        except wandb.errors.Error as error:
            raise ReplayError(f"wandb did not start: {error} Set wandb.mode=offline to run without it.") from None
        return self._accelerator.get_tracker("wandb", unwrap=True).id


def _forget_after(file: Path, step: int) -> None:
    """Steps past the checkpoint will be taken again. A crash may also have cut the last line short."""
    lines = file.read_text().splitlines(keepends=True) if file.exists() and step else []
    write_atomically(file, "".join(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step))
