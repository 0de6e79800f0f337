"""How far the trainer is from the sampler. The keys are described in `replay.metrics.catalog.mismatch`."""

import math

import torch
from torch import Tensor

from replay.losses.inputs import Mismatch
from replay.losses.members import LiveMembers
from replay.losses.reductions import MAX_LOG_RATIO, dot, greatest, least, row_sum
from replay.metrics import Metrics
from replay.metrics.catalog.mismatch import (
    LENGTH_STARTS,
    LOG_RATIO_BINS_PER_SIDE,
    LOG_RATIO_MIN_EXPONENT,
    PROBABILITY_STARTS,
    STALENESS_STARTS,
)

_LOG_PROBABILITY_STARTS = tuple(math.log(start) for start in PROBABILITY_STARTS)


def mismatch_metrics(m: Mismatch, scratch: Tensor) -> Metrics:
    """`scratch` is a [B, C] buffer to overwrite."""
    tokens = m.lengths.sum()
    return (
        Metrics.sum("mismatch/tokens", tokens)
        + Metrics.sum("mismatch/unusable_tokens", m.given.sum() - tokens)
        + _ratio_moments(m, tokens, scratch)
        + _outliers(m, tokens, scratch)
        + _over_sequences(m)
        + _by_position(m)
        + _by_bucket("probability", m, m.sampler_logprobs, _LOG_PROBABILITY_STARTS)
        + _by_staleness(m, tokens)
        + Metrics.histogram("mismatch/log_ratio", _log_ratio_counts(m))
    )


def _ratio_moments(m: Mismatch, tokens: Tensor, scratch: Tensor) -> Metrics:
    ratio_sum = m.ratio.sum()
    # ratio - 1 without the cancellation.
    excess = torch.add(m.k3, m.log_ratio, out=scratch)
    return (
        Metrics.mean("mismatch/k1", -m.raw_log_ratio.sum(), tokens)
        + Metrics.mean("mismatch/k3", m.k3.sum(), tokens)
        + Metrics.mean("mismatch/ratio_mean", ratio_sum, tokens)
        + Metrics.mean("mismatch/chi2_token", dot(excess, excess) + 2 * excess.sum(), tokens)
        + Metrics.ess("mismatch/ess", ratio_sum, dot(m.ratio, m.ratio), tokens)
    )


def _outliers(m: Mismatch, tokens: Tensor, scratch: Tensor) -> Metrics:
    size = torch.abs(m.raw_log_ratio, out=scratch)
    size_sum, largest = size.sum(), greatest(size, tokens)
    beyond_2 = size.gt_(math.log(2)).sum()
    clamped = torch.ne(m.raw_log_ratio, m.log_ratio, out=scratch).sum()
    return (
        Metrics.mean("mismatch/abs_log_ratio_mean", size_sum, tokens)
        + Metrics.max("mismatch/abs_log_ratio_max", largest)
        + Metrics.min("mismatch/ratio_min", least(m.ratio, m.live, scratch))
        + Metrics.max("mismatch/ratio_max", greatest(m.ratio, tokens))
        + Metrics.mean("mismatch/beyond_2_share", beyond_2, tokens)
        + Metrics.sum("mismatch/clamped_tokens", clamped)
    )


def _over_sequences(m: Mismatch) -> Metrics:
    present, lengths = m.lengths.sign(), m.lengths.clamp(min=1)
    sequences = present.sum()
    log_product = row_sum(m.raw_log_ratio)
    gap, sampler = -log_product / lengths, -row_sum(m.sampler_logprobs) / lengths
    logs = torch.stack([log_product, gap, sampler + gap, sampler])
    ratios = logs.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp() * present
    _, gap_sum, trainer_log_ppl, sampler_log_ppl = logs.sum((1, 2))
    product_sum, ppl_ratio, trainer_ppl, sampler_ppl = ratios.sum((1, 2))
    product_squares = ratios[0].square().sum()
    return (
        Metrics.mean("mismatch/chi2_sequence", product_squares - sequences, sequences)
        + Metrics.ess("mismatch/sequence_ess", product_sum, product_squares, sequences)
        + Metrics.mean("mismatch/log_ppl_gap", gap_sum, sequences)
        + Metrics.mean("mismatch/log_ppl_gap_abs", gap.abs().sum(), sequences)
        + Metrics.min("mismatch/log_ppl_gap_min", least(gap, present))
        + Metrics.max("mismatch/log_ppl_gap_max", -least(-gap, present))
        + Metrics.mean("mismatch/ppl_ratio", ppl_ratio, sequences)
        + Metrics.mean("mismatch/trainer_log_ppl", trainer_log_ppl, sequences)
        + Metrics.mean("mismatch/sampler_log_ppl", sampler_log_ppl, sequences)
        + Metrics.mean("mismatch/trainer_ppl", trainer_ppl, sequences)
        + Metrics.mean("mismatch/sampler_ppl", sampler_ppl, sequences)
    )


def _by_position(m: Mismatch) -> Metrics:
    columns = torch.stack([-m.raw_log_ratio.sum(0), m.k3.sum(0), m.live.sum(0)])
    # Slicing the columns instead would make torch.compile build one graph for each bucket that the width falls in.
    k1, k3, counts = sum_by_length(torch.arange(columns.shape[1], device=columns.device), columns)
    return _bucket_means("position", k1, k3, counts)


def sum_by_length(lengths: Tensor, values: Tensor) -> Tensor:
    """[K, buckets]: each row of `values` [K, N], summed over the bucket that each of the N `lengths` falls in."""
    shorter = torch.stack([lengths < start for start in (0, *LENGTH_STARTS, math.inf)]).to(values.dtype)
    return (values[:, None] * shorter.diff(dim=0)).sum(2)


def _by_staleness(m: Mismatch, tokens: Tensor) -> Metrics:
    if m.staleness is None:
        nothing = [0.0] * (len(STALENESS_STARTS) + 1)
        return (
            Metrics.mean("mismatch/staleness_mean", 0, 0)
            + Metrics.max("mismatch/staleness_max", -math.inf)
            + _bucket_means("staleness", nothing, nothing, nothing)
        )
    return (
        Metrics.mean("mismatch/staleness_mean", m.staleness.sum(), tokens)
        + Metrics.max("mismatch/staleness_max", greatest(m.staleness, tokens))
        + _by_bucket("staleness", m, m.staleness, STALENESS_STARTS)
    )


def _by_bucket(axis: str, m: Mismatch, values: Tensor, starts: tuple[float, ...]) -> Metrics:
    left, inside = m.live.clone(), torch.empty_like(m.live)
    sums = []
    for end in (*starts, None):
        if end is not None:
            left.sub_(torch.lt(values, end, out=inside).mul_(left))
        bucket = left if end is None else inside
        sums += [dot(bucket, m.raw_log_ratio), dot(bucket, m.k3), bucket.sum()]
    log_ratio, k3, counts = torch.stack(sums).view(-1, 3).T
    return _bucket_means(axis, -log_ratio, k3, counts)


def _bucket_means(
    axis: str, k1: Tensor | list[float], k3: Tensor | list[float], counts: Tensor | list[float]
) -> Metrics:
    everywhere = counts.sum().expand_as(counts) if isinstance(counts, Tensor) else counts
    return (
        Metrics.means(f"mismatch_by_{axis}/k1_*", k1, counts)
        + Metrics.means(f"mismatch_by_{axis}/k3_*", k3, counts)
        + Metrics.means(f"mismatch_by_{axis}/share_*", counts, everywhere)
    )


def _log_ratio_counts(m: Mismatch) -> Tensor:
    """A float32's top 11 bits (sign, exponent, two of the mantissa) are a logarithmic bin, found without a search."""
    index = (m.log_ratio.float().view(torch.int32) >> 21).add_(1024).long()
    by_sign = m.live.new_zeros(len(index), 2048).scatter_add_(1, index, m.live).sum(0).view(2, 1024)
    first = 4 * (127 + LOG_RATIO_MIN_EXPONENT)
    last = first + LOG_RATIO_BINS_PER_SIDE - 1
    negative, positive = torch.cat([by_sign[:, first:last], row_sum(by_sign[:, last:])], 1)
    return torch.cat([negative.flip(0), by_sign[:, :first].sum().view(1), positive])


@torch.no_grad()
def member_metrics(members: LiveMembers | None) -> Metrics:
    """Exact divergences over the supports whose members all have a sampler logprob, and the mass of top-k heads."""
    if members is None:
        keys = ("mismatch/support_kl", "mismatch/support_tv", "mismatch/head_mass")
        return sum([Metrics.mean(key, 0, 0) for key in keys], Metrics())
    complete = members.total(~members.live) == 0
    support = complete & (members.total(members.replayed) > 0)
    head = members.total(members.live & ~members.replayed) > 0
    return (
        Metrics.mean("mismatch/support_kl", (members.total(members.kl_terms()) * support).sum(), support.sum())
        + Metrics.mean("mismatch/support_tv", (members.total(members.tv_terms()) * support).sum(), support.sum())
        + Metrics.mean("mismatch/head_mass", (members.total(members.sampler_probs) * head).sum(), head.sum())
    )
