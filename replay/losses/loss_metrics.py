"""What each part of a recipe did. The keys are described in `replay.metrics.catalog.loss`."""

import torch
from torch import Tensor

from replay.losses.inputs import Mismatch, Tokens
from replay.losses.objectives import Surrogate
from replay.losses.reductions import bucket_of, bucket_sums, extremes, row_sum
from replay.metrics import Metrics
from replay.metrics.catalog.mismatch import LENGTH_STARTS


def weight_metrics(m: Mismatch, weights: Tensor, ratio: Tensor, keep: Tensor) -> Metrics:
    """`weights` are not normalised yet; `ratio` is what they would be with no rule."""
    tokens, total = m.lengths.sum(), weights.sum()
    least, greatest = extremes(weights, m.mask)
    cut = (ratio - weights) * m.live
    lost = m.lengths - row_sum(weights * keep)
    length = bucket_of(m.lengths, LENGTH_STARTS)
    lost_by_length, by_length = (bucket_sums(values, length, len(LENGTH_STARTS) + 1) for values in (lost, m.lengths))
    return (
        Metrics.mean("weight/mean", total, tokens)
        + Metrics.min("weight/min", least)
        + Metrics.max("weight/max", greatest)
        + Metrics.ess("weight/ess", total, weights.square().sum(), tokens)
        + Metrics.mean("weight/lowered_share", (cut > 0).sum(), tokens)
        + Metrics.mean("weight/raised_share", (cut < 0).sum(), tokens)
        + Metrics.means("weight/lost_by_length_*", lost_by_length, by_length)
        + _discarded("weight", cut.clamp(min=0) / ratio.clamp(min=1e-30), m.advantages, m.live)
    )


def rejection_metrics(m: Mismatch, verdicts: dict[str, Tensor], keep: Tensor) -> Metrics:
    tokens, sequences = m.lengths.sum(), (m.lengths > 0).sum()
    dropped = m.live * ~keep
    metrics = (
        Metrics.mean("rejected/token_share", dropped.sum(), tokens)
        + Metrics.mean("rejected/sequence_share", (row_sum(dropped) > 0).sum(), sequences)
        + _discarded("rejection", dropped, m.advantages, m.live)
    )
    for name, verdict in verdicts.items():
        dropped = m.live * ~verdict
        metrics = metrics + Metrics.mean(f"rejected/by_{name}", dropped.sum(), tokens)
        metrics = metrics + _discarded(f"by_{name}", dropped, m.advantages, m.live)
    return metrics


@torch.no_grad()
def objective_metrics(t: Tokens, surrogate: Surrogate, keep: Tensor, centering: Tensor | None) -> Metrics:
    live = t.mask.to(t.ratio.dtype)
    tokens = live.sum()
    clipped = surrogate.clipped & t.mask
    metrics = (
        Metrics.mean("loss/clip_share", clipped.sum(), tokens)
        + Metrics.mean("loss/clip_positive_share", (clipped & (t.advantages > 0)).sum(), tokens)
        + Metrics.mean("loss/clip_negative_share", (clipped & (t.advantages < 0)).sum(), tokens)
        + Metrics.mean("loss/anchor_k1", -t.log_ratio.sum(), tokens)
        + Metrics.sum("loss/clamped_tokens", t.clamped.sum())
        + _discarded("objective", (1 - surrogate.scale).clamp(min=0) * keep, t.advantages, live)
    )
    if centering is None or t.members is None:
        return metrics + Metrics.mean("loss/centering_abs_mean", 0, 0) + Metrics.mean("loss/uncentered_share", 0, 0)
    uncentered = t.mask & (t.members.total(t.members.live) == 0)
    return (
        metrics
        + Metrics.mean("loss/centering_abs_mean", (centering.abs() * live).sum(), tokens)
        + Metrics.mean("loss/uncentered_share", uncentered.sum(), tokens)
    )


def _discarded(name: str, lost: Tensor, advantages: Tensor, live: Tensor) -> Metrics:
    """`lost` is the part of each token's gradient that was removed. A token counts for its |advantage|."""
    signal = advantages.abs()
    if signal.shape[1] == 1:
        lost, live = row_sum(lost), row_sum(live)
    return Metrics.mean(f"discarded/{name}", (signal * lost).sum(), (signal * live).sum())
