"""The half of the loss that has no gradient: importance weights, rejection, mismatch metrics and the step's counts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from replay.distributed import sum_over_ranks, world_size
from replay.errors import ReplayError
from replay.losses.aggregation import Totals, count
from replay.losses.checks import check_tensor
from replay.losses.episodes import EpisodeIds, EpisodeRows
from replay.losses.inputs import Mismatch, compare, with_estimated_old, with_token_axis
from replay.losses.measures import mismatch_metrics, rejection_metrics, weight_metrics
from replay.losses.ranking import Ranking, step_cutoffs
from replay.losses.recipe import Recipe, as_recipe, normalizes, rankings, shrinks, weight_level
from replay.losses.reductions import as_floats
from replay.losses.rejection import Rule, rule_name
from replay.losses.weights import Ratio
from replay.metrics import Metrics


@dataclass(frozen=True)
class Correction:
    """What `correct` returns."""

    weights: Tensor  # [B, C] importance weights, 0 where masked; rejection does not change them
    keep: Tensor  # [B, C] bool, the live tokens that passed every rule
    metrics: Metrics  # the mismatch, and what the weight and each rule did
    counts: Totals  # this micro-batch's part of the step, which `totals` adds up
    observed: Mapping[Ranking, Tensor] = field(default_factory=dict, repr=False)  # which `totals` ranks


def correct(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    recipe: Recipe | str = "ppo",
    old_logprobs: Tensor | None = None,
    staleness: Tensor | None = None,
    totals: Totals | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    episodes: EpisodeIds | None = None,
    route_drift: Tensor | None = None,
) -> Correction:
    """The weights, rejection mask and mismatch metrics that `policy_loss` would use, from the same arguments.

    Use it to correct a loss of your own, to measure mismatch alone, or as the pre-pass of a recipe that
    `needs_prepass`: `totals([correct(...) for each micro-batch])`.
    """
    recipe, packing = as_recipe(recipe), EpisodeRows(cu_seqlens, mask, episodes)
    logprobs, sampler_logprobs, mask = packing.rows(logprobs=logprobs, sampler_logprobs=sampler_logprobs, mask=mask)
    advantages, old_logprobs = packing.rows(advantages=advantages, old_logprobs=old_logprobs)
    extras = packing.rows(staleness=staleness, route_drift=route_drift)
    m = checked_mismatch(recipe, logprobs, sampler_logprobs, advantages, mask, old_logprobs, *extras)
    correction, _ = apply_rules(recipe, m, totals)
    weights, keep = packing.pack(correction.weights, correction.keep)
    return replace(correction, weights=weights, keep=keep)


def totals(
    masks: Tensor | Iterable[Tensor | Correction],
    *,
    group: "dist.ProcessGroup | None" = None,
    cu_seqlens: Any = None,
    episodes: Any = None,
) -> Totals:
    """Count one optimiser step over its micro-batches and ranks. Every rank must call this, even with no masks.

    Pass the result to each `policy_loss` of the step and add up their gradients. The losses are already scaled for
    the averaging that DDP and FSDP do, so nothing may divide them again.

    Args:
        masks: This rank's [B, C] masks, one per micro-batch. A recipe that `needs_prepass` takes what `correct`
            returns for each micro-batch instead.
        group: The ranks that average their gradients. All of them by default.
        cu_seqlens: For packed masks, [N] or [1, N]: the [B + 1] offsets of one mask, or a list with those of each.
        episodes: The [B] episode ids of one mask, or a list with those of each. No episode may span two masks.
    """
    if isinstance(masks, Tensor):
        masks, cu_seqlens, episodes = [masks], [cu_seqlens], [episodes]
    masks = list(masks)
    offsets = [None] * len(masks) if cu_seqlens is None else list(cu_seqlens)
    if len(offsets) != len(masks):
        raise ReplayError(f"totals got {len(masks)} masks, so cu_seqlens must be a list with the offsets of each.")
    ids = [None] * len(masks) if episodes is None else list(episodes)
    if len(ids) != len(masks):
        raise ReplayError(f"totals got {len(masks)} masks, so episodes must be a list with the ids of each.")
    parts = [_local(*each) for each in zip(masks, offsets, ids, strict=True)]
    measured = all(part.weight_sum is not None for part in parts)
    sums = torch.stack([_as_vector(part) for part in parts]).sum(0) if parts else torch.zeros(4, dtype=torch.float64)
    observed = [each.observed for each in masks if isinstance(each, Correction) and each.observed]
    sums = sum_over_ranks(torch.nn.functional.pad(sums, (0, 1), value=len(observed)), group)
    tokens, sequences, weight_sum, weight_count, ranked = sums
    weights = {"weight_sum": weight_sum, "weight_count": weight_count} if measured else {}
    # Only a rank without masks has to read the sum, to learn that the others are about to gather.
    cutoffs = step_cutoffs(observed, group) if observed or (not masks and ranked > 0) else {}
    return Totals(tokens.long(), sequences.long(), world_size(group), **weights, cutoffs=cutoffs)


def _local(part: Tensor | Correction, cu_seqlens: Any, episodes: EpisodeIds | None) -> Totals:
    if isinstance(part, Tensor):
        (part,) = EpisodeRows(cu_seqlens, part, episodes).rows(mask=part)
    if isinstance(part, Tensor) and part.ndim == 2:
        return Totals(*count(part.bool().sum(1)))
    counts = getattr(part, "counts", None)
    if not isinstance(counts, Totals):
        found = f"shape {list(part.shape)}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
        raise ReplayError(
            f"totals takes one [B, C] mask (or one result of correct) per micro-batch, but got {found}. A packed mask "
            "needs cu_seqlens."
        )
    return counts


def _as_vector(part: Totals) -> Tensor:
    values = (part.tokens, part.sequences, part.weight_sum, part.weight_count)
    return torch.stack([(torch.zeros_like(part.tokens) if value is None else value).double() for value in values])


def checked_mismatch(
    recipe: Recipe,
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    old_logprobs: Tensor | None,
    staleness: Tensor | None,
    route_drift: Tensor | None,
) -> Mismatch:
    check_tensor("logprobs", logprobs, logprobs)
    check_tensor("sampler_logprobs", sampler_logprobs, logprobs)
    check_tensor("advantages", advantages, logprobs, per_sequence=True)
    check_tensor("mask", mask, logprobs)
    if old_logprobs is not None:
        check_tensor("old_logprobs", old_logprobs, logprobs)
        if recipe.estimate_old:
            raise ReplayError("estimate_old takes the place of old_logprobs. Leave them out (loss.anchor=auto).")
    if staleness is not None:
        check_tensor("staleness", staleness, logprobs, per_sequence=True)
    elif recipe.needs_staleness:
        setting = "estimate_old" if recipe.estimate_old else "The Stale rule"
        raise ReplayError(f"{setting} needs each token's age. Pass staleness=batch.staleness(current_version).")
    if route_drift is not None:
        check_tensor("route_drift", route_drift, logprobs, per_sequence=True)
    elif recipe.needs_route_drift:
        raise ReplayError(
            "The RouteDrift rule needs route_drift=replay.scoring.route_drift(model, batch, scores), from scores with "
            "routes=False."
        )
    return compare(logprobs, sampler_logprobs, advantages, mask, old_logprobs, staleness, route_drift)


def _check_totals(recipe: Recipe, totals: Totals) -> None:
    if not isinstance(totals, Totals):
        raise ReplayError(f"totals must be what replay.totals(masks) returns, but is a {type(totals).__name__}.")
    unseen = [part.name for part in rankings(recipe) if part.name not in totals.cutoffs]
    if unseen or (totals.weight_sum is None and recipe.needs_prepass):
        setting = unseen[0] if unseen else "normalize=True" if normalizes(recipe) else "shrink_denominator=True"
        raise ReplayError(
            f"{setting} depends on the ratios of the whole step, and totals has not seen this recipe's. Pass "
            "totals([replay.losses.correct(..., recipe=recipe) for each micro-batch]), or turn the setting off."
        )


@torch.no_grad()
def apply_rules(recipe: Recipe, measured: Mismatch, totals: Totals | None) -> tuple[Correction, Mismatch]:
    """Also returns the mismatch as the parts saw it. Its metrics are of the one measured, never of an estimate."""
    m = with_estimated_old(measured) if recipe.estimate_old else measured
    observed = {}
    if totals is None:
        observed = {part: part.observe(m) for part in rankings(recipe)}
        m = replace(m, cutoffs={part.name: part.cutoff(values) for part, values in observed.items()})
    else:
        _check_totals(recipe, totals)
        m = replace(m, cutoffs=totals.cutoffs)
    weights = _weights(recipe, m)
    verdicts = {rule_name(rule): as_floats(_run(rule_name(rule), rule, m), m.live.dtype) for rule in recipe.reject}
    # Stays [B, 1], and so costs next to nothing, until a rule judges single tokens.
    kept = torch.ones_like(m.lengths)
    for verdict in verdicts.values():
        kept = kept * verdict
    keep = m.mask & kept.bool() if verdicts else m.mask
    ratio = m.live if recipe.weight is None else m.ratio_at(weight_level(recipe))
    scratch = torch.empty_like(m.live)
    metrics = mismatch_metrics(measured, scratch) + weight_metrics(m, weights, ratio, kept, scratch)
    metrics += rejection_metrics(m, verdicts, kept)

    tokens, sequences = count(m.count(kept) if shrinks(recipe) else m.given)
    if not recipe.needs_prepass:  # so that these counts cannot pass for the pre-pass of a recipe that needs one
        counts = Totals(tokens, sequences)
    elif weight_level(recipe) == "token":
        counts = Totals(tokens, sequences, 1, weights.sum(), m.lengths.sum())
    else:
        counts = Totals(tokens, sequences, 1, m.sequence_mean(weights).sum(), (m.lengths > 0).sum())
    if normalizes(recipe):
        weights = weights / mean_weight(counts if totals is None else totals)
    return Correction(weights, keep, metrics, counts, observed), m


def mean_weight(step: Totals) -> Tensor:
    """The divisor for `normalize`. It is 1 when all weights are near 0, where dividing would magnify noise."""
    assert step.weight_sum is not None and step.weight_count is not None
    mean = step.weight_sum / step.weight_count.clamp(min=1)
    return torch.where(mean > 1e-8, mean, 1.0)


def _weights(recipe: Recipe, m: Mismatch) -> Tensor:
    if recipe.weight is None:
        return m.live
    weights = _run("weight", recipe.weight, m).to(m.live.dtype)
    # Ours are finite in masked slots. A user's need not be.
    return weights * m.live if isinstance(recipe.weight, Ratio) else torch.where(m.mask, weights, 0.0)


def _run(name: str, part: Rule, m: Mismatch) -> Tensor:
    result = part(m)
    check_tensor(f"The result of {name}", result, m.live, per_sequence=True)
    return with_token_axis(result)
