"""Is what remains unexplained more than rounding? Then the two sides do not compute the same function."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from replay.diagnostics.doctor.explain import Explanation
from replay.diagnostics.doctor.hypothesis import errors_under
from replay.diagnostics.doctor.rounding import Rounding
from replay.diagnostics.doctor.table import Table

# How many times the simulated rounding noise a healthy engine may show. Its kernels differ in more than rounding.
TOLERANCE = 2.0
_ROUTE_TOLERANCE = 3.0
_ROUTE_SLACK = 0.01
_DEVIATIONS = 3.0
# An error counts for at most this many times the noise, so that a few flipped routes cannot pass for other weights.
_CAP = 20.0
_HALF_NORMAL_SPREAD = 0.75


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

    def is_below(self, limit: float) -> bool:
        return self.ratio < limit and math.log(limit / max(self.ratio, 1e-12)) > _DEVIATIONS * self.uncertainty


class Residuals:
    """Each token's error under the hypothesis that holds for its sample, in units of the rounding noise."""

    def __init__(self, table: Table, explanations: list[Explanation], rounding: Rounding) -> None:
        observed, samples, expected = [], [], []
        for explanation in explanations:
            rows, scale = table.of(explanation.samples).distinct(), rounding.scale(explanation.hypothesis)
            gaps = errors_under(rows, explanation.hypothesis).abs()
            observed.append(gaps[gaps.isfinite()] / scale)
            samples.append(rows.sample[gaps.isfinite()])
            expected.append(rounding.errors(explanation.hypothesis) / scale)
        self._observed, self._samples = torch.cat(observed).clamp(max=_CAP), torch.cat(samples)
        self._expected = max(zip(expected, observed, strict=True), key=lambda pair: len(pair[1]))[0].clamp(max=_CAP)

    def excess(self, samples: list[int]) -> Excess:
        chosen = torch.isin(self._samples, torch.tensor(samples, dtype=torch.int64))
        return Excess.of(self._observed[chosen], self._expected)


def route_excess(shares: Tensor, rounding: Rounding) -> Excess:
    """`shares` holds, for each position, the share of its layers whose router disagrees with the record."""
    return Excess.of(shares[shares.isfinite()], rounding.route_disagreement, _ROUTE_SLACK)


def differ(logprobs: Excess, routes: Excess) -> bool:
    """Routes give far more evidence per token, but a router that rounds coarsely raises their disagreement too.

    So they decide only where the logprobs point the same way.
    """
    return logprobs.is_above(TOLERANCE) or (logprobs.ratio > TOLERANCE and routes.is_above(_ROUTE_TOLERANCE))
