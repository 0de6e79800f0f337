"""Advantages from the rewards of several rollouts of one prompt."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.losses.checks import check_choice
from replay.losses.episodes import EpisodeIds, numbered

Method = Literal["grpo", "dr_grpo", "rloo", "reward"]


def group_advantages(
    rewards: Tensor | Sequence[float],
    groups: Tensor | Sequence[int] | Sequence[str],
    *,
    method: Method = "grpo",
    singletons: Literal["zero", "reward"] = "zero",
    episodes: EpisodeIds | None = None,
) -> Tensor:
    """Each reward against the others of its group: [B], without gradient, exactly 0 where a group's rewards are equal.

    Pass whole groups, before they are split over ranks or micro-batches.

    Args:
        rewards: [B], finite.
        groups: [B] integers or strings, in any order.
        method: `grpo` is `(R - mean) / (std + 1e-6)`, with G - 1 as the variance's divisor for a group of G.
            `dr_grpo` is `R - mean`. `rloo` is R minus the mean of the others. `reward` is R itself, with no baseline,
            so nothing cancels a mismatch's drift and equal rewards do not give 0.
        singletons: A group of one has no baseline. Its advantage is `zero`, or its `reward` as in verl.
        episodes: [B] ids, such as `batch.episodes`. An episode counts once, and its sequences share the advantage.
    """
    check_choice("advantage method", method, get_args(Method))
    check_choice("singletons option", singletons, ("zero", "reward"))
    rewards, groups = _checked(rewards, groups)
    if episodes is not None:
        numbers = numbered(episodes, len(rewards))
        first = np.unique(numbers, return_index=True)[1]
        if not all(torch.equal(each[first][numbers], each) for each in (rewards, groups)):
            raise ReplayError("The sequences of an episode must have one reward and one group. Give others another id.")
        return group_advantages(rewards[first], groups[first], method=method, singletons=singletons)[numbers]
    values = rewards.detach().cpu().double()
    ids, group = groups.cpu().unique(return_inverse=True)

    def over_group(per_sample: Tensor, reduce: str) -> Tensor:
        return values.new_zeros(len(ids)).scatter_reduce(0, group, per_sample, reduce, include_self=False)[group]

    # The mean of equal numbers can be off by a rounding error, which dividing by the std would magnify.
    shifted = values - over_group(values, "amin")
    advantages = shifted - over_group(shifted, "mean")
    size = over_group(torch.ones_like(values), "sum")
    others = (size - 1).clamp(min=1)
    if method == "grpo":
        advantages = advantages / ((over_group(advantages.square(), "sum") / others).sqrt() + 1e-6)
    elif method == "rloo":
        advantages = advantages * size / others
    elif method == "reward":
        advantages = values
    if singletons == "reward":
        advantages = torch.where(size == 1, values, advantages)
    return advantages.to(rewards.device, torch.promote_types(rewards.dtype, torch.float32))


def _checked(rewards: Any, groups: Any) -> tuple[Tensor, Tensor]:
    try:
        if not isinstance(groups, Tensor):
            groups = np.unique(groups, return_inverse=True)[1].reshape(np.shape(groups))
        rewards, groups = torch.as_tensor(rewards), torch.as_tensor(groups)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ReplayError(
            f"Every sample needs a number as its reward, and an integer or a string as its group: {error}"
        ) from error
    if rewards.ndim != 1 or rewards.shape != groups.shape:
        raise ReplayError(f"rewards and groups must both be [B], not {list(rewards.shape)} and {list(groups.shape)}.")
    if not rewards.isfinite().all():
        index = int((~rewards.isfinite()).nonzero()[0])
        raise ReplayError(f"Sample {index} has reward {rewards[index].item()}. Give it a finite one or leave it out.")
    return rewards, groups
