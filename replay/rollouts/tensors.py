"""`from_tensors`: experiences from the padded or packed tensors that a trainer holds."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError, warn_once
from replay.rollouts.experience import TRAINER_LOGPROBS, Experience, LogprobKind
from replay.rollouts.formats.draft import settle_kind
from replay.rollouts.formats.logprobs import check_not_positive
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import Support
from replay.sampling import Sampling
from replay.values import any_tensor, brief, flags, floats, integers, located

# With one expert per token, 0 is a real route, and a few layers may all take it by chance.
_LAYERS_THAT_NEVER_AGREE = 8


def from_tensors(
    input_ids: Any,
    completion_mask: Any,
    logprobs: Any,
    *,
    attention_mask: Any = None,
    cu_seqlens: Any = None,
    routed_experts: Any = None,
    sampling: Sampling | None = None,
    logprob_kind: LogprobKind | None = None,
    rewards: Any = None,
    groups: Any = None,
    support: Any = None,
    trainer_logprobs: Any = None,
) -> list[Experience]:
    """One experience for each sequence that holds a token. Takes tensors on any device, arrays or lists, and copies.

    Per-token arguments are [B, S], or with `cu_seqlens` [N] or [1, N]. Index t describes token t in all of them.

    Args:
        completion_mask: 1 on the sampled tokens. The prompt ends at the first. Later 0s, such as a tool's output, stay
            as context without loss.
        logprobs: the sampler's. Only those of sampled tokens are read.
        attention_mask: 0 on padding, wherever it lies. Without it, a padded row runs from its first slot to its last
            sampled token.
        cu_seqlens: [B + 1] offsets of packed sequences. Whatever follows the last is padding.
        routed_experts: adds [L, K]. Row t belongs to input token t, and each sequence's last may be absent or junk.
            A token whose row is all -1, or all 0 as trainers fill it, has no recorded route.
        sampling, logprob_kind: how the tokens were drawn, and what `logprobs` describe. `score` needs them.
        rewards, groups: [B]. Groups are integers or strings.
        support: adds [W], the ids that each token was drawn from, padded with -1.
        trainer_logprobs: the trainer's own, which `replay doctor` compares with the sampler's.
    """
    ids = any_tensor(input_ids, "input_ids")
    if ids.ndim != 2 if cu_seqlens is None else ids.shape not in ((ids.numel(),), (1, ids.numel())):
        raise ReplayError(f"input_ids must be [B, S], or [N] with cu_seqlens, not {list(ids.shape)}.")

    def per_token(values: Any, name: str, more_axes: int = 0) -> Tensor:
        values = any_tensor(values, name)
        if values.shape[: ids.ndim] != ids.shape or values.ndim != ids.ndim + more_axes:
            raise ReplayError(
                f"{name} has shape {list(values.shape)}, but input_ids has {list(ids.shape)}. Index t must describe "
                "token t: pad on the left whatever covers only the completion, or is shifted by one."
            )
        return values.flatten(0, ids.ndim - 1)

    sampled = flags(per_token(completion_mask, "completion_mask"), "completion_mask")
    present = np.ones_like(sampled)
    if attention_mask is not None:
        present = flags(per_token(attention_mask, "attention_mask"), "attention_mask")
    elif cu_seqlens is None:
        present = _up_to_last_sampled(ids, sampled)
    if cu_seqlens is None:
        bounds = np.arange(len(ids) + 1) * ids.shape[1]
    else:
        bounds = sequence_bounds(cu_seqlens, torch.from_numpy(sampled))

    tokens, sampler = integers(ids.flatten(), "input_ids"), floats(per_token(logprobs, "logprobs"), "logprobs")
    members = None if support is None else integers(per_token(support, "support", 1), "support", ndim=2)
    if trainer_logprobs is not None:
        trainer_logprobs = floats(per_token(trainer_logprobs, TRAINER_LOGPROBS), TRAINER_LOGPROBS)
    routes = None if routed_experts is None else _routes_by_sequence(routed_experts, ids, bounds, cu_seqlens is None)
    rewards, groups = _per_sequence(rewards, "rewards", bounds), _per_sequence(groups, "groups", bounds)

    experiences = []
    for number, (start, end) in enumerate(pairwise(bounds)):
        with located(f"Sequence {number}"):
            if (stray := sampled[start:end] & ~present[start:end]).any():
                raise ReplayError(f"completion_mask marks slot {stray.argmax()}, which attention_mask calls padding.")
            slots = start + np.flatnonzero(present[start:end])
            if len(slots):
                experience = from_sequence(
                    tokens[slots],
                    sampled[slots],
                    sampler[slots],
                    routes=None if routes is None else routes[number][slots[:-1] - start],
                    members=None if members is None else members[slots],
                    trainer_logprobs=None if trainer_logprobs is None else trainer_logprobs[slots],
                    sampling=sampling,
                    logprob_kind=logprob_kind or settle_kind(sampling),
                    reward=rewards[number],
                    group=groups[number],
                )
                experiences.append(experience)
    return experiences


def from_sequence(
    tokens: np.ndarray,
    sampled: np.ndarray,
    logprobs: np.ndarray,
    *,
    prompt_length: int | None = None,
    routes: np.ndarray | None = None,
    members: np.ndarray | None = None,
    trainer_logprobs: np.ndarray | None = None,
    **fields: Any,
) -> Experience:
    """One sequence without padding. The arrays have T rows, and `routes` T - 1. `fields` are `Experience`'s."""
    if sampled[0]:
        raise ReplayError(
            "Its first token is marked as sampled, so nothing predicts it. Include the prompt, and mark token t at "
            "index t, not at the position that predicts it."
        )
    start = prompt_length or int(sampled.argmax()) or len(tokens)
    sampled = sampled[start:]
    logprobs = np.where(sampled, logprobs[start:], 0)
    check_not_positive(logprobs)
    if routes is not None and len(sampled):
        fields["routed_experts"] = _without_filler(routes, start + np.flatnonzero(sampled).max(initial=-start))
    if members is not None:
        is_member = (members[start:] >= 0) & sampled[:, None]
        fields["support"] = Support(members[start:][is_member], is_member.sum(1))
    if trainer_logprobs is not None:
        own = torch.from_numpy(np.where(sampled, trainer_logprobs[start:], 0))
        fields["info"] = {**fields.get("info", {}), TRAINER_LOGPROBS: own}
    fields |= {"tokens": tokens, "logprobs": logprobs, "action_mask": sampled}
    return Experience(prompt_length=start, **fields)


def _without_filler(routes: np.ndarray, rows_in_use: int) -> np.ndarray:
    """[N, L, K] with -1 for the tokens that a trainer filled with zeros. Those among the first `rows_in_use` warn."""
    filler = np.asarray(~routes.any(axis=(1, 2)))
    if routes.shape[2] == 1 and routes.shape[1] < _LAYERS_THAT_NEVER_AGREE:
        filler[:rows_in_use] = False
    if not filler.any():
        return routes
    if filler[:rows_in_use].any():
        warn_once(
            "Some tokens' routes are all zeros, as trainers fill what they did not record. The routers keep their own "
            "choice there, which lowers routing/replayed_share."
        )
    routes = routes.astype(np.promote_types(routes.dtype, np.int8))
    routes[filler] = NOT_RECORDED
    return routes


def sequence_bounds(cu_seqlens: Any, mask: Tensor) -> np.ndarray:
    """`cu_seqlens`, checked against the [N] `mask` of the tokens that count. Only a padded tail of that is read."""
    bounds = integers(cu_seqlens, "cu_seqlens").astype(np.int64)
    if not len(bounds) or bounds[0] != 0 or (np.diff(bounds) < 0).any() or bounds[-1] > len(mask):
        raise ReplayError(
            f"cu_seqlens must rise from 0 to the {len(mask)} packed tokens, but is {brief(bounds.tolist())}. It holds "
            "where each sequence starts, and then where the last one ends."
        )
    if bounds[-1] < len(mask) and mask[bounds[-1] :].any():
        raise ReplayError(
            f"cu_seqlens ends at {bounds[-1]}, but the mask marks tokens after that, of {len(mask)} in all. Add where "
            "the last sequence ends."
        )
    return bounds


def _up_to_last_sampled(ids: Tensor, sampled: np.ndarray) -> np.ndarray:
    """Stands in for an attention mask. What follows a row's last sampled token affects nothing, and may be padding."""
    if ids.shape[1] > 3 and (ids[:, :3] == ids[:, :1]).all(1).any():
        warn_once("Some rows of input_ids open with one id repeated. If that is padding, pass attention_mask.")
    sampled = sampled.reshape(ids.shape)
    return ((sampled[:, ::-1].cumsum(1)[:, ::-1] > 0) | ~sampled.any(1, keepdims=True)).reshape(-1)


def _routes_by_sequence(values: Any, ids: Tensor, bounds: np.ndarray, is_padded: bool) -> list[np.ndarray]:
    """For each sequence, rows that start at its first slot."""
    routes, width = any_tensor(values, "routed_experts"), ids.shape[-1]
    if is_padded:
        if routes.ndim == 4 and routes.shape[:2] in ((len(ids), width), (len(ids), width - 1)):
            return list(integers(routes, "routed_experts", ndim=4))
        expected = f"[{len(ids)}, {width} or {width - 1}, layers, experts per token]"
    else:
        rows = routes[0] if routes.ndim == 4 and len(routes) == 1 else routes
        without_last = np.append(0, (np.diff(bounds) - 1).clip(min=0).cumsum())
        # By the number of rows. Where two forms have the same number, they hold the same rows.
        starts = {without_last[-1]: without_last} | dict.fromkeys((bounds[-1], width - 1, width), bounds)
        if rows.ndim == 3 and len(rows) in starts:
            return np.split(integers(rows, "routed_experts", ndim=3), starts[len(rows)][1:-1])
        expected = f"[{width}, layers, experts per token], or have {without_last[-1]} rows without each sequence's last"
    raise ReplayError(
        f"routed_experts has shape {list(routes.shape)}. It covers the prompt too, and must be {expected}."
    )


def _per_sequence(values: Any, name: str, bounds: np.ndarray) -> list[Any]:
    count = len(bounds) - 1
    listed = [None] * count if values is None else values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range) or len(listed) != count:
        raise ReplayError(f"{name} must hold one value for each of the {count} sequences, not {brief(listed)}.")
    return list(listed)
