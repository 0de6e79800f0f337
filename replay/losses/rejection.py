"""Rejection rules. Each says what to keep: bool [B, C], or [B, 1] for a verdict on whole sequences.

Every bound is on the trainer's probability over the sampler's, and includes its ends.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from replay.losses.checks import Checked, NonNegative, Positive
from replay.losses.inputs import Level, Mismatch
from replay.losses.ranking import RouteDrift
from replay.losses.reductions import row_max, row_sum, within

Rule = Callable[[Mismatch], Tensor]


@dataclass(frozen=True)
class RatioBand(Checked):
    """Keep `low ≤ ratio ≤ high`. This is rejection on k1: per token, summed or averaged, as `level` says."""

    low: NonNegative | None = 0.5
    high: Positive | None = 2.0
    level: Level = "token"

    def __call__(self, m: Mismatch) -> Tensor:
        return within(m.ratio_at(self.level), self.low, self.high)


@dataclass(frozen=True)
class _Divergence(Checked):
    high: NonNegative
    scope: Literal["token", "seq_sum", "seq_mean", "seq_max"] = "token"

    def _keep(self, estimates: Tensor, m: Mismatch) -> Tensor:
        if self.scope != "token":
            estimates = {"seq_sum": row_sum, "seq_mean": m.sequence_mean, "seq_max": row_max}[self.scope](estimates)
        return estimates <= self.high


@dataclass(frozen=True)
class K2(_Divergence):
    """Keep `(log ratio)² / 2 ≤ high`, for each token or for the sequence's sum, mean or maximum."""

    def __call__(self, m: Mismatch) -> Tensor:
        return self._keep(m.log_ratio.square() / 2, m)


@dataclass(frozen=True)
class K3(_Divergence):
    """Keep `ratio - 1 - log ratio ≤ high`, for each token or for the sequence's sum, mean or maximum."""

    def __call__(self, m: Mismatch) -> Tensor:
        return self._keep(m.k3, m)


@dataclass(frozen=True)
class Veto(Checked):
    """Drop a sequence if the unclamped ratio of any one token is outside `[low, high]`."""

    low: NonNegative | None = 1e-4
    high: Positive | None = None

    def __call__(self, m: Mismatch) -> Tensor:
        low, high = (math.log(bound) if bound else None for bound in (self.low, self.high))
        return ~(m.mask & ~within(m.raw_log_ratio, low, high)).any(1, keepdim=True)


@dataclass(frozen=True)
class OffPolicySequence(Checked):
    """Drop negative advantages where the sequence's mean of `log q - log p` exceeds `delta` (DeepSeek-V3.2).

    `p` is the trainer's probability now, even when `old_logprobs` are given.
    """

    delta: NonNegative

    def __call__(self, m: Mismatch) -> Tensor:
        return (m.advantages >= 0) | (m.sequence_mean(m.sampler_logprobs - m.logprobs) <= self.delta)


@dataclass(frozen=True)
class Stale(Checked):
    """Drop tokens sampled more than `max_age` weight versions ago, or every sequence that holds one."""

    max_age: NonNegative
    scope: Literal["token", "sequence"] = "token"

    def __call__(self, m: Mismatch) -> Tensor:
        assert m.staleness is not None
        return (m.staleness if self.scope == "token" else row_max(m.staleness)) <= self.max_age


RULES = {
    "ratio_band": RatioBand,
    "k2": K2,
    "k3": K3,
    "veto": Veto,
    "off_policy_sequence": OffPolicySequence,
    "stale": Stale,
    "route_drift": RouteDrift,
}


def rule_name(rule: Rule) -> str:
    """The name in the rule's metric keys, such as `k3_seq_mean`. A user's function goes by its own name."""
    for name, kind in RULES.items():
        if isinstance(rule, kind):
            extent = getattr(rule, "level", None) or getattr(rule, "scope", None)
            return f"{name}_{extent}" if extent else name
    return getattr(rule, "__name__", type(rule).__name__).strip("<>")


def allows_centering(rule: Rule) -> bool:
    """False for a rule that may drop one token for its own ratio."""
    if isinstance(rule, RatioBand):
        return rule.level != "token"
    if isinstance(rule, _Divergence):
        return rule.scope != "token"
    return isinstance(rule, (Veto, OffPolicySequence, Stale, RouteDrift))
