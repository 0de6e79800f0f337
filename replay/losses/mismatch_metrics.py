"""How far the trainer is from the sampler. The keys are described in `replay.metrics.catalog.mismatch`."""

import math

import torch
from torch import Tensor

from replay.losses.inputs import Mismatch
from replay.losses.members import LiveMembers
from replay.losses.reductions import MAX_LOG_RATIO, bucket_of, bucket_sums, extremes, row_sum
from replay.metrics import Metrics
from replay.metrics.catalog.mismatch import (
    LENGTH_STARTS,
    LOG_RATIO_BINS_PER_SIDE,
    LOG_RATIO_MIN_EXPONENT,
    PROBABILITY_STARTS,
    STALENESS_STARTS,
)

_LOG_PROBABILITY_STARTS = tuple(math.log(start) for start in PROBABILITY_STARTS)


def mismatch_metrics(m: Mismatch, given: Tensor) -> Metrics:
    """`given` counts each sequence's tokens under the caller's mask, unusable ones included."""
    tokens = m.lengths.sum()
    return (
        Metrics.sum("mismatch/tokens", tokens)
        + Metrics.sum("mismatch/unusable_tokens", (given - m.lengths).sum())
        + _over_tokens(m, tokens)
        + _over_sequences(m)
        + _by_position(m)
        + _by_bucket("probability", m, bucket_of(m.sampler_logprobs, _LOG_PROBABILITY_STARTS), len(PROBABILITY_STARTS))
        + _by_staleness(m, tokens)
        + Metrics.histogram("mismatch/log_ratio", _log_ratio_counts(m))
    )


def _over_tokens(m: Mismatch, tokens: Tensor) -> Metrics:
    size = m.raw_log_ratio.abs()
    least, greatest = extremes(m.raw_log_ratio, m.mask)
    ratio_sum = m.ratio.sum()
    # ratio - 1 without the cancellation.
    excess = m.k3 + m.log_ratio
    return (
        Metrics.mean("mismatch/k1", -m.raw_log_ratio.sum(), tokens)
        + Metrics.mean("mismatch/k3", m.k3.sum(), tokens)
        + Metrics.mean("mismatch/ratio_mean", ratio_sum, tokens)
        + Metrics.mean("mismatch/chi2_token", (excess * (excess + 2)).sum(), tokens)
        + Metrics.ess("mismatch/ess", ratio_sum, m.ratio.square().sum(), tokens)
        + Metrics.mean("mismatch/abs_log_ratio_mean", size.sum(), tokens)
        + Metrics.max("mismatch/abs_log_ratio_max", torch.maximum(-least, greatest))
        + Metrics.min("mismatch/ratio_min", torch.where(tokens > 0, _exp(least), math.inf))
        + Metrics.max("mismatch/ratio_max", torch.where(tokens > 0, _exp(greatest), -math.inf))
        + Metrics.mean("mismatch/beyond_2_share", (size > math.log(2)).sum(), tokens)
        + Metrics.sum("mismatch/clamped_tokens", (size > MAX_LOG_RATIO).sum())
    )


def _over_sequences(m: Mismatch) -> Metrics:
    present = m.lengths > 0
    sequences = present.sum()
    log_product = row_sum(m.raw_log_ratio)
    gap = -log_product / m.lengths.clamp(min=1)
    product = _exp(log_product) * present
    trainer, sampler = -m.sequence_mean(m.trainer_logprobs), -m.sequence_mean(m.sampler_logprobs)
    least, greatest = extremes(gap, present)
    return (
        Metrics.mean("mismatch/chi2_sequence", ((product.square() - 1) * present).sum(), sequences)
        + Metrics.ess("mismatch/sequence_ess", product.sum(), product.square().sum(), sequences)
        + Metrics.mean("mismatch/log_ppl_gap", gap.sum(), sequences)
        + Metrics.mean("mismatch/log_ppl_gap_abs", gap.abs().sum(), sequences)
        + Metrics.min("mismatch/log_ppl_gap_min", least)
        + Metrics.max("mismatch/log_ppl_gap_max", greatest)
        + Metrics.mean("mismatch/ppl_ratio", (_exp(gap) * present).sum(), sequences)
        + Metrics.mean("mismatch/trainer_log_ppl", trainer.sum(), sequences)
        + Metrics.mean("mismatch/sampler_log_ppl", sampler.sum(), sequences)
        + Metrics.mean("mismatch/trainer_ppl", (_exp(trainer) * present).sum(), sequences)
        + Metrics.mean("mismatch/sampler_ppl", (_exp(sampler) * present).sum(), sequences)
    )


def _by_position(m: Mismatch) -> Metrics:
    columns = torch.stack([-m.raw_log_ratio.sum(0), m.k3.sum(0), m.live.sum(0)])
    spans = zip((0, *LENGTH_STARTS), (*LENGTH_STARTS, None), strict=True)
    k1, k3, counts = torch.stack([columns[:, start:end].sum(1) for start, end in spans], 1)
    return _bucket_means("position", k1, k3, counts)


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
        + Metrics.max("mismatch/staleness_max", extremes(m.staleness, m.mask)[1])
        + _by_bucket("staleness", m, bucket_of(m.staleness, STALENESS_STARTS), len(STALENESS_STARTS))
    )


def _by_bucket(axis: str, m: Mismatch, index: Tensor, last: int) -> Metrics:
    log_ratio, k3, counts = (bucket_sums(values, index, last + 1) for values in (m.raw_log_ratio, m.k3, m.live))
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
    index = ((m.log_ratio.float().view(torch.int32) >> 21) + 1024).long()
    by_sign = bucket_sums(m.live, index, 2048).view(2, 1024)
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


def _exp(log_values: Tensor) -> Tensor:
    return log_values.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
