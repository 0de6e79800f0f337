"""Computes the metrics of the mismatch and of each part of a recipe. `replay.metrics.catalog` describes the keys.

The device only reduces tokens to a few numbers for each sequence or position. The many small steps from those to the
metrics would cost a launch each, so they run on the host, in float64, when the metrics are read.
"""

import math
from functools import partial

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from replay.losses.inputs import LiveMembers, Mismatch, Tokens, compare
from replay.losses.objectives import Surrogate
from replay.losses.reductions import MAX_LOG_RATIO, as_floats, dot, greatest, least, row_dot, row_sum
from replay.metrics import Metrics
from replay.metrics.catalog import LENGTH_STARTS, LOG_RATIO_SIZES, PROBABILITY_STARTS, STALENESS_STARTS
from replay.precision import without_autocast

_LOG_PROBABILITY_STARTS = tuple(math.log(start) for start in PROBABILITY_STARTS)


def measure_mismatch(logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor) -> Metrics:
    """The mismatch alone, beside another trainer's loss, where a recipe's metrics would describe nothing."""
    m = compare(logprobs, sampler_logprobs, logprobs.new_zeros(len(logprobs)), mask)
    return mismatch_metrics(m, torch.empty_like(m.live))


def mismatch_metrics(m: Mismatch, scratch: Tensor) -> Metrics:
    """Compute the `mismatch/` metrics. `scratch` is a [B, C] buffer to overwrite."""
    excess = torch.add(m.k3, m.log_ratio, out=scratch)  # ratio - 1 without the cancellation
    ratios = [m.ratio.sum(), dot(m.ratio, m.ratio), excess.sum(), dot(excess, excess)]
    ratios += [least(m.ratio, m.live, scratch), greatest(m.ratio)]
    size = torch.abs(m.raw_log_ratio, out=scratch)
    sizes = [size.sum(), greatest(size), size.gt_(math.log(2)).sum()]
    by_probability = _sums_by_bucket(m, m.sampler_logprobs, _LOG_PROBABILITY_STARTS, scratch)
    ages = []
    if m.staleness is not None:
        ages = [m.staleness.sum(), greatest(m.staleness), _sums_by_bucket(m, m.staleness, STALENESS_STARTS, scratch)]
    return (
        Metrics.later(_over_tokens, m.lengths, m.given, torch.stack(ratios + sizes), _float_bins(m))
        + Metrics.later(_over_sequences, m.lengths, row_sum(m.raw_log_ratio), row_sum(m.sampler_logprobs))
        + Metrics.later(_by_position, m.raw_log_ratio.sum(0), m.k3.sum(0), m.live.sum(0))
        + Metrics.later(partial(_bucket_means, "probability"), by_probability)
        + Metrics.later(_by_staleness, m.lengths, *ages)
    )


def _sums_by_bucket(m: Mismatch, values: Tensor, starts: tuple[float, ...], scratch: Tensor) -> Tensor:
    """[3, buckets]: log ratio, k3 and tokens. Differences of running sums would let an outlier swamp other buckets."""
    values, terms = values.flatten(), torch.stack([m.raw_log_ratio, m.k3, m.live]).flatten(1)
    below, earlier = scratch.view(-1), torch.empty_like(values)
    sums = []
    with without_autocast(values.device):
        for number, start in enumerate(starts):
            inside = torch.lt(values, start, out=below)
            sums.append(terms.mv(torch.sub(inside, earlier, out=earlier) if number else inside))
            below, earlier = earlier, below
        return torch.stack([*sums, terms.mv(torch.ge(values, starts[-1], out=below))], dim=1)


def _float_bins(m: Mismatch) -> Tensor:
    """Counts log ratios by their float32's top 11 bits (sign, exponent, two of the mantissa), which need no search."""
    index = (m.raw_log_ratio.float().view(torch.int32) >> 21).add_(1024).long()
    return m.live.new_zeros(len(index), 2048).scatter_add_(1, index, m.live).sum(0)


def _over_tokens(lengths: ndarray, given: ndarray, sums: ndarray, bins: ndarray) -> Metrics:
    ratio, ratio_squares, excess, excess_squares, ratio_min, ratio_max, size, size_max, beyond_2 = sums
    tokens, by_sign = lengths.sum(), bins.reshape(2, 1024)
    edges = np.array([LOG_RATIO_SIZES[0], LOG_RATIO_SIZES[-2], MAX_LOG_RATIO], np.float32)
    first, last, first_clamped = edges.view(np.int32) >> 21  # their bins, as in `_float_bins`
    negative, positive = np.column_stack([by_sign[:, first:last], by_sign[:, last:].sum(1)])
    return (
        Metrics.sum("mismatch/tokens", tokens)
        + Metrics.sum("mismatch/unusable_tokens", given.sum() - tokens)
        + Metrics.mean("mismatch/ratio_mean", ratio, tokens)
        + Metrics.mean("mismatch/chi2_token", excess_squares + 2 * excess, tokens)
        + Metrics.ess("mismatch/ess", ratio, ratio_squares, tokens)
        + Metrics.mean("mismatch/abs_log_ratio_mean", size, tokens)
        + Metrics.max("mismatch/abs_log_ratio_max", size_max if tokens else -math.inf)
        + Metrics.min("mismatch/ratio_min", ratio_min)
        + Metrics.max("mismatch/ratio_max", ratio_max if tokens else -math.inf)
        + Metrics.mean("mismatch/beyond_2_share", beyond_2, tokens)
        + Metrics.sum("mismatch/clamped_tokens", by_sign[:, first_clamped:].sum())
        + Metrics.histogram("mismatch/log_ratio", [*negative[::-1], by_sign[:, :first].sum(), *positive])
    )


def _over_sequences(lengths: ndarray, log_products: ndarray, sampler_sums: ndarray) -> Metrics:
    present = lengths > 0
    lengths, log_products = lengths[present], log_products[present]
    gap, sampler = -log_products / lengths, -sampler_sums[present] / lengths
    logs = np.stack([log_products, gap, sampler + gap, sampler])
    ratios = np.exp(logs.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))
    _, gap_sum, trainer_log_ppl, sampler_log_ppl = logs.sum(1)
    product_sum, ppl_ratio, trainer_ppl, sampler_ppl = ratios.sum(1)
    sequences, product_squares = len(lengths), ratios[0] @ ratios[0]
    return (
        Metrics.mean("mismatch/chi2_sequence", product_squares - sequences, sequences)
        + Metrics.ess("mismatch/sequence_ess", product_sum, product_squares, sequences)
        + Metrics.mean("mismatch/log_ppl_gap", gap_sum, sequences)
        + Metrics.mean("mismatch/log_ppl_gap_abs", abs(gap).sum(), sequences)
        + Metrics.min("mismatch/log_ppl_gap_min", gap.min(initial=math.inf))
        + Metrics.max("mismatch/log_ppl_gap_max", gap.max(initial=-math.inf))
        + Metrics.mean("mismatch/ppl_ratio", ppl_ratio, sequences)
        + Metrics.mean("mismatch/trainer_log_ppl", trainer_log_ppl, sequences)
        + Metrics.mean("mismatch/sampler_log_ppl", sampler_log_ppl, sequences)
        + Metrics.mean("mismatch/trainer_ppl", trainer_ppl, sequences)
        + Metrics.mean("mismatch/sampler_ppl", sampler_ppl, sequences)
    )


def _by_position(log_ratio: ndarray, k3: ndarray, tokens: ndarray) -> Metrics:
    sums = np.column_stack([part.sum(1) for part in np.split(np.stack([log_ratio, k3, tokens]), LENGTH_STARTS, 1)])
    log_ratio, k3, tokens = sums.sum(1)
    overall = Metrics.mean("mismatch/k1", -log_ratio, tokens) + Metrics.mean("mismatch/k3", k3, tokens)
    return overall + _bucket_means("position", sums)


def _by_staleness(lengths: ndarray, *ages: ndarray) -> Metrics:
    tokens = lengths.sum() if ages else 0
    total, oldest, sums = ages if tokens else (0.0, -math.inf, np.zeros((3, len(STALENESS_STARTS) + 1)))
    overall = Metrics.mean("mismatch/staleness_mean", total, tokens) + Metrics.max("mismatch/staleness_max", oldest)
    return overall + _bucket_means("staleness", np.asarray(sums))


def _bucket_means(axis: str, sums: ndarray) -> Metrics:
    log_ratio, k3, counts = sums
    return (
        Metrics.means(f"mismatch_by_{axis}/k1_*", -log_ratio, counts)
        + Metrics.means(f"mismatch_by_{axis}/k3_*", k3, counts)
        + Metrics.means(f"mismatch_by_{axis}/share_*", counts, [counts.sum()] * len(counts))
    )


def weight_metrics(m: Mismatch, weights: Tensor, ratio: Tensor, kept: Tensor, scratch: Tensor) -> Metrics:
    """`weights` are not normalised yet. `ratio` is what they would be with no rule, and `kept` what rejection left."""
    signal, by_row = m.advantages.abs(), row_sum(weights)
    raised = torch.gt(weights, ratio, out=scratch).sum()
    # Masked slots hold 0 / 0 at token level.
    lost_share = torch.addcdiv(m.live, weights, ratio, value=-1, out=scratch).nan_to_num_().clamp_(min=0)
    discarded, lowered = row_dot(lost_share, signal), lost_share.sign_().sum()
    sums = torch.stack([dot(weights, weights), least(weights, m.live, scratch), greatest(weights), lowered, raised])
    left = by_row * kept if kept.shape[1] == 1 else row_dot(weights, kept)
    return Metrics.later(_of_weights, m.lengths, by_row, left, discarded, m.count(signal), sums)


def _of_weights(
    lengths: ndarray, weights: ndarray, left: ndarray, discarded: ndarray, signal: ndarray, sums: ndarray
) -> Metrics:
    squares, smallest, largest, lowered, raised = sums
    tokens, total, bucket = lengths.sum(), weights.sum(), np.searchsorted(LENGTH_STARTS, lengths[:, 0], "right")
    lost, by_length = (np.bincount(bucket, each[:, 0], len(LENGTH_STARTS) + 1) for each in (lengths - left, lengths))
    return (
        Metrics.mean("weight/mean", total, tokens)
        + Metrics.min("weight/min", smallest)
        + Metrics.max("weight/max", largest if tokens else -math.inf)
        + Metrics.ess("weight/ess", total, squares, tokens)
        + Metrics.mean("weight/lowered_share", lowered, tokens)
        + Metrics.mean("weight/raised_share", raised, tokens)
        + Metrics.means("weight/lost_by_length_*", lost, by_length)
        + Metrics.mean("discarded/weight", discarded.sum(), signal.sum())
    )


def rejection_metrics(m: Mismatch, verdicts: dict[str, Tensor], kept: Tensor) -> Metrics:
    """Each verdict, and `kept`, which is their product, is 0 or 1 and [B, C] or [B, 1]."""
    signal = m.advantages.abs()
    dropped = [1 - verdict for verdict in (kept, *verdicts.values())]
    counts = [m.count(factor) for each in dropped for factor in (each, each * signal)]
    return Metrics.later(partial(_of_rejection, list(verdicts)), m.lengths, m.count(signal), *counts)


def _of_rejection(names: list[str], lengths: ndarray, signal: ndarray, *dropped: ndarray) -> Metrics:
    keys = [("rejected/token_share", "discarded/rejection")]
    keys += [(f"rejected/by_{name}", f"discarded/by_{name}") for name in names]
    metrics = Metrics.mean("rejected/sequence_share", int(np.count_nonzero(dropped[0])), int(np.count_nonzero(lengths)))
    for (tokens_key, signal_key), tokens, lost in zip(keys, dropped[::2], dropped[1::2], strict=True):
        metrics += Metrics.mean(tokens_key, tokens.sum(), lengths.sum())
        metrics += Metrics.mean(signal_key, lost.sum(), signal.sum())
    return metrics


@torch.no_grad()
def member_metrics(members: LiveMembers | None) -> Metrics:
    """Exact divergences over the supports whose members all have a sampler logprob, and the mass of top logprobs."""
    if members is None:
        keys = ("mismatch/support_kl", "mismatch/support_tv", "mismatch/head_mass")
        return sum([Metrics.mean(key, 0, 0) for key in keys], Metrics())
    complete = members.total(~members.live) == 0
    support = complete & (members.total(members.replayed) > 0)
    top = members.total(members.live & ~members.replayed) > 0
    return (
        Metrics.mean("mismatch/support_kl", (members.total(members.kl_terms()) * support).sum(), support.sum())
        + Metrics.mean("mismatch/support_tv", (members.total(members.tv_terms()) * support).sum(), support.sum())
        + Metrics.mean("mismatch/head_mass", (members.total(members.sampler_probs) * top).sum(), top.sum())
    )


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
