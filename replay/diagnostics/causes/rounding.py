"""Measure how far rounding alone moves this model's logprobs and routes, and compare the mismatch with that."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from replay.diagnostics.causes.hypothesis import Hypothesis, errors, errors_under, predict
from replay.diagnostics.causes.passes import Pass, Runner, disagreement_of, table_of
from replay.diagnostics.causes.table import Table

_PROBED_TOKENS = 512
_FEWEST_PROBED_SAMPLES = 4
_SMALLEST_SCALE = 1e-4
_SIGMA_PER_MEDIAN = 1.48
# How many times the simulated rounding noise a healthy engine may show. Its kernels differ in more than rounding.
TOLERANCE = 2.0
_ROUTE_SLACK = 0.01
_DEVIATIONS = 3.0
# An error counts for at most this many times the noise, so that a few flipped routes cannot pass for other weights.
_CAP = 20.0
_HALF_NORMAL_SPREAD = 0.75


class Excess:
    """Compares observed values with those that rounding gives, by the `ratio` of their means."""

    def __init__(self, observed: Tensor, expected: Tensor, slack: float = 0.0) -> None:
        self.count = len(observed) if len(expected) else 0
        self.observed, self.expected = float(observed.mean()), float(expected.mean())
        self.ratio = self.observed / (self.expected + slack) if self.count else 0.0
        self._values = observed, expected + slack

    def is_above(self, limit: float) -> bool:
        """Whether the ratio exceeds `limit` by several standard errors of its logarithm."""
        return self.ratio > limit and math.log(self.ratio / limit) > self._margin()

    def is_below(self, limit: float) -> bool:
        return 0 < self.ratio < limit and math.log(limit / self.ratio) > self._margin()

    def _margin(self) -> float:
        variance = 0.0
        for values in self._values:
            variance += max(float(values.std(correction=0) / values.mean()), _HALF_NORMAL_SPREAD) ** 2 / len(values)
        return _DEVIATIONS * math.sqrt(variance)


class Rounding:
    """Scores part of the samples once more with bf16's noise, which stands in for a healthy sampler.

    That pass is forced onto the routes of `own`, the pass without replay, wherever `repaired` replayed a route. Where
    those hold only a `share` of the samples, it is shorter in proportion.
    """

    def __init__(self, runner: Runner, own: Pass, repaired: Pass, share: float) -> None:
        table, keys = table_of(own), sorted(own)
        count = min(len(own), max(_FEWEST_PROBED_SAMPLES, round(len(own) * share * _PROBED_TOKENS / len(table))))
        probed = {key: repaired[key].experience for key in (keys[at * len(keys) // count] for at in range(count))}
        for key, each in probed.items():
            if each.routed_experts is not None and (routes := own[key].routes) is not None:
                probed[key] = replace(each, routed_experts=routes.masked_fill(each.routed_experts < 0, -1))
        noisy = runner.run("Measuring rounding noise", probed, noisy=True)
        self._clean, self._noisy = table.of(list(probed)), table_of(noisy)
        self._route_shares = _shares(disagreement_of(noisy, probed))
        self._reports_bf16 = bool((table.sampler_logprobs().bfloat16() == table.sampler_logprobs()).all())
        self.untruncated_scale = self.scale(Hypothesis(kind="tempered"))

    def errors(self, hypothesis: Hypothesis) -> Tensor:
        """The absolute gaps in log-odds that the noise causes, for the tokens that have one."""
        for assumed in (hypothesis, Hypothesis(kind="raw")):  # truncation may leave every token certain
            noisy, clean = predict(self._noisy, assumed), predict(self._clean, assumed)
            gaps = errors(noisy.bfloat16().float() if self._reports_bf16 else noisy, clean)
            if gaps.isfinite().any():
                return gaps[gaps.isfinite()].abs().clamp(min=_SMALLEST_SCALE)
        return (self._noisy.logits - self._clean.logits)[:, 0].abs().clamp(min=_SMALLEST_SCALE)

    def scale(self, hypothesis: Hypothesis) -> float:
        """The standard deviation of those gaps, ignoring outliers."""
        return _SIGMA_PER_MEDIAN * float(self.errors(hypothesis).quantile(0.5))

    def route_excess(self, scored: Pass, samples: list[int]) -> Excess:
        return Excess(_shares(disagreement_of(scored, samples)), self._route_shares, _ROUTE_SLACK)


def _shares(disagreement: Tensor) -> Tensor:
    """For each position with replayed routes, the share of its layers that disagree."""
    shares = disagreement.nanmean(dim=1)
    return shares[shares.isfinite()]


class Residuals:
    """Each token's error under the hypothesis that holds for its sample, in units of the rounding noise."""

    def __init__(self, table: Table, explained: Mapping[Hypothesis, list[int]], rounding: Rounding) -> None:
        observed, samples, expected = [], [], []
        for hypothesis, members in explained.items():
            rows, scale = table.of(members).distinct(), rounding.scale(hypothesis)
            gaps = errors_under(rows, hypothesis).abs()
            observed.append(gaps[gaps.isfinite()] / scale)
            samples.append(rows.sample[gaps.isfinite()])
            expected.append(rounding.errors(hypothesis) / scale)
        self._observed, self._samples = torch.cat(observed).clamp(max=_CAP), torch.cat(samples)
        self._expected = max(zip(expected, observed, strict=True), key=lambda pair: len(pair[1]))[0].clamp(max=_CAP)

    def excess(self, samples: list[int]) -> Excess:
        chosen = torch.isin(self._samples, torch.tensor(samples, dtype=torch.int64))
        return Excess(self._observed[chosen], self._expected)
