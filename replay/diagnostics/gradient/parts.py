"""Split rollouts into parts whose sampling noise is independent, and those into micro-batches."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from replay.diagnostics.budget import SHORTEST_CUT, shortened, tokens_in
from replay.diagnostics.gradient.effects import FEWEST_FOR_INTERVALS
from replay.losses import Recipe, group_advantages
from replay.rollouts import Episode, Experience, collate
from replay.rollouts.groups import group_of
from replay.step import MicroBatch

Group = list[Episode]
Part = list[Group]

_MOST_PARTS = 32
_GROUPS_TO_FIT = 16
_SMALLEST_SHARE = 4  # of a group's episodes, which still gives them a baseline
_PADDED_TOKENS_AT_ONCE = 4096


def split(experiences: Sequence[Experience], budget: int) -> list[Part]:
    """Advantages tie a group's samples together, so a part takes whole groups. A few large groups are shared out."""
    by_group: dict[str | int, Group] = {}
    for episode in Episode.from_experiences(experiences):
        by_group.setdefault(group_of(episode.experiences[0]), []).append(episode)
    groups = [group for group in by_group.values() if any(episode.sampled_tokens for episode in group)]
    groups = _within(groups, budget)
    shares = min(_MOST_PARTS, min(map(len, groups), default=0) // _SMALLEST_SHARE)
    if len(groups) < min(FEWEST_FOR_INTERVALS, shares):
        return [[group[start::shares] for group in groups] for start in range(shares)]
    return [groups[start::_MOST_PARTS] for start in range(min(_MOST_PARTS, len(groups)))]


def _within(groups: list[Group], budget: int) -> list[Group]:
    """A fixed random choice of groups, with long completions cut. Enough for intervals, whatever the budget."""
    if sum(map(_cost, groups)) <= budget:
        return groups
    share = budget // min(_GROUPS_TO_FIT, len(groups))
    chosen: list[Group] = []
    for group in random.Random(0).sample(groups, len(groups)):
        longest = max(SHORTEST_CUT, share // sum(len(episode.experiences) for episode in group))
        cut = [replace(one, experiences=[shortened(each, longest) for each in one.experiences]) for one in group]
        budget -= _cost(cut)
        if budget < 0 and len(chosen) >= FEWEST_FOR_INTERVALS:
            break
        chosen.append(cut)
    return chosen


def _cost(group: Group) -> int:
    return tokens_in([each for episode in group for each in episode.experiences])


def micro_batches(part: Part, recipe: Recipe, version: int | None) -> Iterator[MicroBatch]:
    """Whole episodes, with the advantages of `recipe`. A missing reward counts as 0. Ages count from `version`."""
    episodes = [episode for group in part for episode in group]
    groups = [number for number, group in enumerate(part) for _ in group]
    advantages = group_advantages([each.reward or 0.0 for each in episodes], groups, method=recipe.advantages)
    chunks: list[list[tuple[int, Experience]]] = [[]]
    for number, episode in enumerate(episodes):
        rows = [(number, each) for each in episode.experiences if each.action_mask.any()]
        lengths = [len(each.tokens) for _, each in chunks[-1] + rows]
        if len(lengths) * max(lengths, default=0) > _PADDED_TOKENS_AT_ONCE:
            chunks.append([])
        chunks[-1] += rows
    for chunk in filter(None, chunks):
        numbers, batch = [number for number, _ in chunk], collate(each for _, each in chunk)
        staleness = None if version is None else batch.staleness(version)
        yield MicroBatch(batch, advantages[torch.tensor(numbers)], staleness, episodes=numbers)
