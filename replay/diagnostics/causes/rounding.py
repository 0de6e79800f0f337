"""Measure how far rounding alone moves this model's logprobs and routes, and compare the mismatch with that."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from replay.diagnostics.causes.hypothesis import Hypothesis, errors, errors_under, predict
from replay.diagnostics.causes.passes import Pass, Runner, table_of
from replay.diagnostics.causes.table import Table
from replay.rollouts import Experience

_PROBED_TOKENS = 512
_FEWEST_PROBED_SAMPLES = 4
_SMALLEST_SCALE = 1e-4
_SIGMA_PER_MEDIAN = 1.48
# How many times the simulated rounding noise a healthy engine may show. Its kernels differ in more than rounding.
TOLERANCE = 2.0
_ROUTE_TOLERANCE = 3.0
_ROUTE_SLACK = 0.01
_DEVIATIONS = 3.0
# An error counts for at most this many times the noise, so that a few flipped routes cannot pass for other weights.
_CAP = 20.0
_HALF_NORMAL_SPREAD = 0.75


@dataclass(frozen=True)
class Rounding:
    """The same tokens scored twice: `clean` stands in for the trainer and `noisy` for a healthy bf16 sampler.

    Attributes:
        route_disagreement: for each probed position, the share of its replayed layers whose choice the noise changed.
        reports_bf16: the sampler also rounded the logprobs themselves.
    """

    clean: Table
    noisy: Table
    route_disagreement: Tensor
    reports_bf16: bool

    def errors(self, hypothesis: Hypothesis) -> Tensor:
        """The absolute gaps in log-odds, for the tokens that have one."""
        for assumed in (hypothesis, Hypothesis(kind="raw")):  # truncation may leave every token certain
            reported = predict(self.noisy, assumed)
            gaps = errors(reported.bfloat16().float() if self.reports_bf16 else reported, predict(self.clean, assumed))
            if gaps.isfinite().any():
                return gaps[gaps.isfinite()].abs().clamp(min=_SMALLEST_SCALE)
        return (self.noisy.logits - self.clean.logits)[:, 0].abs().clamp(min=_SMALLEST_SCALE)

    def scale(self, hypothesis: Hypothesis) -> float:
        """The standard deviation of those gaps, ignoring outliers."""
        return _SIGMA_PER_MEDIAN * float(self.errors(hypothesis).quantile(0.5))

    @cached_property
    def untruncated_scale(self) -> float:
        return self.scale(Hypothesis(kind="tempered"))


def measure_rounding(runner: Runner, samples: Mapping[int, Experience], own: Pass, columns: int) -> Rounding:
    """One noisy pass over part of the samples, forced onto the routes of `own` wherever the data is forced."""
    probed = {sample: _with_own_routes(samples[sample], own[sample].routes) for sample in _spread(own)}
    noisy = runner.run("Measuring rounding noise", probed, columns, noisy=True)
    shares = [torch.zeros(0)]
    for sample, experience in probed.items():
        if experience.routed_experts is not None and (differs := noisy[sample].disagreement) is not None:
            shares.append(differs.sum(dim=1) / (experience.routed_experts[..., 0] >= 0).sum(dim=1))
    route_disagreement = torch.cat(shares)
    reported = table_of(own).sampler_logprobs()
    return Rounding(
        clean=table_of({sample: own[sample] for sample in probed}),
        noisy=table_of(noisy),
        route_disagreement=route_disagreement[route_disagreement.isfinite()],
        reports_bf16=bool((reported.bfloat16() == reported).all()),
    )


def _spread(own: Pass) -> list[int]:
    """Evenly spaced samples, enough to measure a mean to within a few per cent."""
    tokens = sum(len(scored.table) for scored in own.values())
    count = min(len(own), max(_FEWEST_PROBED_SAMPLES, round(len(own) * _PROBED_TOKENS / tokens)))
    return [sorted(own)[index * len(own) // count] for index in range(count)]


def _with_own_routes(experience: Experience, own: Tensor | None) -> Experience:
    if experience.routed_experts is None or own is None:
        return experience
    return replace(experience, routed_experts=own.masked_fill(experience.routed_experts < 0, -1))


@dataclass(frozen=True)
class Excess:
    """The ratio of an observed mean to the mean that rounding gives, with the standard error of its logarithm."""

    observed: float
    expected: float
    uncertainty: float
    count: int

    @staticmethod
    def of(observed: Tensor, expected: Tensor, slack: float = 0.0) -> "Excess":
        if not len(observed) or not len(expected):
            return Excess(0.0, 1.0, math.inf, 0)
        variance = 0.0
        for values in (observed, expected + slack):
            spread = float(values.std(correction=0) / values.mean().clamp(min=1e-12))
            variance += max(spread, _HALF_NORMAL_SPREAD) ** 2 / len(values)
        return Excess(float(observed.mean()), float(expected.mean()) + slack, math.sqrt(variance), len(observed))

    @property
    def ratio(self) -> float:
        return self.observed / self.expected

    def is_above(self, limit: float) -> bool:
        return self.ratio > limit and math.log(self.ratio / limit) > _DEVIATIONS * self.uncertainty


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
        return Excess.of(self._observed[chosen], self._expected)


def route_excess(shares: Tensor, rounding: Rounding) -> Excess:
    """Router disagreement against rounding. `shares` holds the share of each position's layers that disagree."""
    return Excess.of(shares[shares.isfinite()], rounding.route_disagreement, _ROUTE_SLACK)


def weights_differ(logprobs: Excess, routes: Excess) -> bool:
    """Whether the mismatch is beyond rounding.

    Routes give far more evidence per token, but a router that rounds coarsely raises their disagreement too. So they
    decide only where the logprobs point the same way.
    """
    return logprobs.is_above(TOLERANCE) or (logprobs.ratio > TOLERANCE and routes.is_above(_ROUTE_TOLERANCE))
