"""Which part of a large file gets examined."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from replay.errors import ReplayError
from replay.models.wrappers import input_device
from replay.rollouts import Experience
from replay.values import brief

_LARGE_MODEL = 10**8
_NEIGHBOURS = 4  # taken together, because a group's samples are stored side by side and share their prompt
_FEWEST_SEQUENCES = 8
_SHORTEST_CUT = 64


def default_budget(model: nn.Module) -> int:
    is_slow = input_device(model).type == "cpu" and sum(each.numel() for each in model.parameters()) > _LARGE_MODEL
    return 4096 if is_slow else 65536


def select(experiences: Sequence[Experience], budget: int) -> list[Experience]:
    """Every sample with a token to score, if they fit in `budget` tokens, and otherwise a fixed random choice.

    A prompt counts once however many samples share it. Each sample that comes back has an `origin`.
    """
    everything, is_complete = _fill(_usable(experiences, range(len(experiences))), budget)
    if is_complete:
        return [experience for _, experience in everything]
    starts = list(range(0, len(experiences), _NEIGHBOURS))
    random.Random(0).shuffle(starts)
    order = (index for start in starts for index in range(start, min(start + _NEIGHBOURS, len(experiences))))
    longest = max(_SHORTEST_CUT, budget // min(_FEWEST_SEQUENCES, len(experiences)))
    chosen, _ = _fill(((index, _cut(each, longest)) for index, each in _usable(experiences, order)), budget)
    return [experience for _, experience in sorted(chosen, key=lambda pair: pair[0])]


def _usable(experiences: Sequence[Experience], order: Iterable[int]) -> Iterator[tuple[int, Experience]]:
    for index in order:
        experience = experiences[index]
        if not isinstance(experience, Experience):
            raise ReplayError(f"The doctor takes experiences or a path, not {brief(experience)}. Use replay.decode.")
        if experience.action_mask.any():
            yield index, experience if experience.origin else replace(experience, origin=f"sample {index}")


def _fill(candidates: Iterable[tuple[int, Experience]], budget: int) -> tuple[list[tuple[int, Experience]], bool]:
    """The candidates up to the budget, but at least one, and whether all of them fitted."""
    chosen: list[tuple[int, Experience]] = []
    prompts: set[bytes] = set()
    for index, experience in candidates:
        prompt = experience.tokens[: experience.prompt_length].numpy().tobytes()
        budget -= experience.completion_length if prompt in prompts else len(experience.tokens)
        if budget < 0:
            return chosen or [(index, experience)], False
        chosen.append((index, experience))
        prompts.add(prompt)
    return chosen, True


def _cut(experience: Experience, tokens: int) -> Experience:
    """A few long sequences would use up the budget and give no interval."""
    if experience.placeholders:
        return experience
    return experience.truncate(experience.prompt_length + int(experience.action_mask.int().argmax()) + tokens)
