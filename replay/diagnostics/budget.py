"""Fit samples into a budget of tokens, in which a prompt counts once however many samples share it."""

import random
from collections.abc import Collection, Iterable, Sequence

from replay.errors import ReplayError
from replay.rollouts import Experience
from replay.rollouts.experience import with_labels
from replay.values import brief

FEWEST_SEQUENCES = 8
SHORTEST_CUT = 64
_NEIGHBOURS = 4  # taken together, because a group's samples are stored side by side and share their prompt


def prompt_of(sample: Experience) -> bytes:
    return sample.tokens[: sample.prompt_length].numpy().tobytes()


def tokens_in(samples: Collection[Experience]) -> int:
    prompts = {prompt_of(each): each.prompt_length for each in samples}
    return sum(prompts.values()) + sum(each.completion_length for each in samples)


def shortened(sample: Experience, longest: int) -> Experience:
    """Up to `longest` tokens from its first sampled one. A sample with images stays whole."""
    if sample.placeholders or not sample.action_mask.any():
        return sample
    return sample.truncate(sample.prompt_length + int(sample.action_mask.int().argmax()) + longest)


def select(experiences: Sequence[Experience], budget: int) -> list[Experience]:
    """Every sample with a token to score, if they fit in `budget` tokens, and otherwise a fixed random choice.

    Each sample that comes back has an `origin`.
    """
    chosen, is_complete = _fill(experiences, range(len(experiences)), budget)
    if not is_complete:
        starts = list(range(0, len(experiences), _NEIGHBOURS))
        random.Random(0).shuffle(starts)
        order = (index for start in starts for index in range(start, min(start + _NEIGHBOURS, len(experiences))))
        # Long completions are cut, since a few of them would use up the budget and give no interval.
        longest = max(SHORTEST_CUT, budget // min(FEWEST_SEQUENCES, len(experiences)))
        chosen, _ = _fill(experiences, order, budget, longest)
    return [with_labels(each, origin=each.origin or f"sample {index}") for index, each in sorted(chosen.items())]


def _fill(
    given: Sequence[Experience], order: Iterable[int], budget: int, longest: int = 0
) -> tuple[dict[int, Experience], bool]:
    """Take samples in `order` up to the budget, but at least one, and say whether all of them fitted."""
    chosen: dict[int, Experience] = {}
    prompts: set[bytes] = set()
    for index in order:
        if not isinstance(each := given[index], Experience):
            raise ReplayError(f"The doctor takes experiences or a path, not {brief(each)}. Use replay.decode.")
        if not each.action_mask.any():
            continue
        if longest:
            each = shortened(each, longest)
        prompt = prompt_of(each)
        budget -= each.completion_length if prompt in prompts else len(each.tokens)
        if budget < 0:
            return chosen or {index: each}, False
        chosen[index] = each
        prompts.add(prompt)
    return chosen, True
