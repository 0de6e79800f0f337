"""What each part of a recipe did. The keys are described in `replay.metrics.catalog.loss`."""

import torch
from torch import Tensor

from replay.losses.inputs import Mismatch, Tokens
from replay.losses.mismatch_metrics import sum_by_length
from replay.losses.objectives import Surrogate
from replay.losses.reductions import as_floats, dot, greatest, least, row_dot
from replay.metrics import Metrics


def weight_metrics(m: Mismatch, weights: Tensor, ratio: Tensor, kept: Tensor, scratch: Tensor) -> Metrics:
    """`weights` are not normalised yet. `ratio` is what they would be with no rule, and `kept` what rejection left."""
    tokens, total = m.lengths.sum(), weights.sum()
    raised = torch.gt(weights, ratio, out=scratch).sum()
    # Masked slots hold 0 / 0 at token level.
    lost_share = torch.div(weights, ratio, out=scratch).nan_to_num_().neg_().add_(m.live).clamp_(min=0)
    signal = m.advantages.abs()
    discarded, lowered = row_dot(lost_share, signal).sum(), lost_share.sign_().sum()
    lengths, lost = m.lengths[:, 0], (m.lengths - row_dot(weights, kept))[:, 0]
    by_length, lost_by_length = sum_by_length(lengths, torch.stack([lengths, lost]))
    return (
        Metrics.mean("weight/mean", total, tokens)
        + Metrics.min("weight/min", least(weights, m.live, scratch))
        + Metrics.max("weight/max", greatest(weights, tokens))
        + Metrics.ess("weight/ess", total, dot(weights, weights), tokens)
        + Metrics.mean("weight/lowered_share", lowered, tokens)
        + Metrics.mean("weight/raised_share", raised, tokens)
        + Metrics.means("weight/lost_by_length_*", lost_by_length, by_length)
        + Metrics.mean("discarded/weight", discarded, m.count(signal).sum())
    )


def rejection_metrics(m: Mismatch, verdicts: dict[str, Tensor], kept: Tensor) -> Metrics:
    """Each verdict, and `kept`, which is their product, is 0 or 1 and [B, C] or [B, 1]."""
    tokens, signal = m.lengths.sum(), m.advantages.abs()
    all_signal = m.count(signal).sum()

    def shares(tokens_key: str, signal_key: str, dropped: Tensor) -> Metrics:
        of_tokens = Metrics.mean(tokens_key, m.count(dropped).sum(), tokens)
        return of_tokens + Metrics.mean(signal_key, m.count(dropped * signal).sum(), all_signal)

    dropped = 1 - kept
    metrics = shares("rejected/token_share", "discarded/rejection", dropped)
    metrics += Metrics.mean("rejected/sequence_share", m.count(dropped).sign().sum(), m.lengths.sign().sum())
    for name, verdict in verdicts.items():
        metrics += shares(f"rejected/by_{name}", f"discarded/by_{name}", 1 - verdict)
    return metrics


@torch.no_grad()
def objective_metrics(t: Tokens, surrogate: Surrogate, keep: Tensor, centering: Tensor | None) -> Metrics:
    live = as_floats(t.mask, t.ratio.dtype)
    tokens, signal = live.sum(), t.advantages.abs()
    lost_share = (1 - surrogate.scale).clamp(min=0) * keep
    clipped = surrogate.clipped & t.mask
    metrics = (
        Metrics.mean("loss/clip_share", clipped.sum(), tokens)
        + Metrics.mean("loss/clip_positive_share", (clipped & (t.advantages > 0)).sum(), tokens)
        + Metrics.mean("loss/clip_negative_share", (clipped & (t.advantages < 0)).sum(), tokens)
        + Metrics.mean("loss/anchor_k1", -t.log_ratio.sum(), tokens)
        + Metrics.sum("loss/clamped_tokens", t.clamped.sum())
        + Metrics.mean("discarded/objective", row_dot(lost_share, signal).sum(), row_dot(live, signal).sum())
    )
    if centering is None or t.members is None:
        return metrics + Metrics.mean("loss/centering_abs_mean", 0, 0) + Metrics.mean("loss/uncentered_share", 0, 0)
    uncentered = t.mask & (t.members.total(t.members.live) == 0)
    return (
        metrics
        + Metrics.mean("loss/centering_abs_mean", (centering.abs() * live).sum(), tokens)
        + Metrics.mean("loss/uncentered_share", uncentered.sum(), tokens)
    )
