"""The replay table: how much mismatch is left with and without each replay."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# For each row of the table, whether it replays (routes, support).
REPLAYS = {"nothing": (False, False), "support": (False, True), "routes": (True, False), "both": (True, True)}

_RESAMPLES = 1000
_LARGEST_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% bootstrap interval, if there were enough samples for one."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def from_resamples(cls, value: float, resampled: np.ndarray) -> "Estimate":
        low, high = np.quantile(resampled, [0.025, 0.975]).tolist() if len(resampled) else (None, None)
        return cls(float(value), low, high)

    @classmethod
    def of_mean(cls, values: np.ndarray) -> "Estimate":
        return cls.from_resamples(values.mean(), values[resamples(len(values))].mean(1))

    def text(self, style: str) -> str:
        value = f"{self.value:{style}}"
        return value if self.low is None else f"{value} [{self.low:{style}}, {self.high:{style}}]"


@dataclass(frozen=True)
class Remedy:
    """The mismatch left by one way of scoring: "nothing", "support", "routes", "both", "fp32" or a dump's "trainer".

    With r = trainer / sampler probability, k1 is the mean of -log r and k3 the mean of r - 1 - log r.
    """

    name: str
    k1: Estimate
    k3: Estimate
    ratio_mean: Estimate


def resamples(units: int) -> np.ndarray:
    """[resamples, units] draws with replacement: always the same ones, so that intervals compare. None of one unit."""
    return np.random.default_rng(0).integers(units, size=(_RESAMPLES if units > 1 else 0, units))


def sequence_sums(log_ratios: Tensor) -> list[float]:
    """One sequence's count of tokens and its sums for k1, k3 and the ratio: all that `measure_remedy` needs of it."""
    values = log_ratios.double().clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    return [len(values), *(float(each.sum()) for each in (-values, values.expm1() - values, values.exp()))]


def measure_remedy(name: str, sequences: Sequence[list[float]]) -> Remedy:
    """Estimate from each sequence's `sequence_sums`."""
    tokens, *columns = np.array(sequences).T
    draws = resamples(len(tokens))

    def estimate(sums: np.ndarray) -> Estimate:
        return Estimate.from_resamples(sums.sum() / tokens.sum(), sums[draws].sum(axis=1) / tokens[draws].sum(axis=1))

    return Remedy(name, *map(estimate, columns))


def replay_table(remedies: Sequence[Remedy]) -> str:
    """The remedies as text. The last column compares each with the first."""
    lines = [
        "Mismatch left by each remedy (r = trainer / sampler; 95% bootstrap intervals over sequences)",
        f"  {'remedy':9}{'k1 = mean(-log r)':32}{'k3 = mean(r - 1 - log r)':34}{'mean r':>7}{'k3 removed':>12}",
    ]
    for remedy in remedies:
        unremedied = remedies[0].k3.value
        removed = f"{1 - remedy.k3.value / unremedied:.0%}" if remedy.k3.value < unremedied else "-"
        k1, k3 = remedy.k1.text(" .4f"), remedy.k3.text(".2e")
        lines.append(f"  {remedy.name:8} {k1:31} {k3:33} {remedy.ratio_mean.value:7.4f}{removed:>12}")
    return "\n".join(lines)
