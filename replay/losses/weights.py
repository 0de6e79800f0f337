"""Importance weights: functions of `x`, the trainer's probability over the sampler's. They carry no gradient."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.losses.checks import Checked, NonNegative, Positive
from replay.losses.inputs import Level, Mismatch
from replay.losses.reductions import within


@dataclass(frozen=True, kw_only=True)
class Ratio(Checked):
    """`x` itself. At sequence level this is the only unbiased weight; its variance grows exponentially with length.

    `level` gives each token its own ratio, or the product or the geometric mean of its sequence's. `normalize` divides
    by the whole step's mean weight before rejection, taken over tokens or over sequences as the level says.
    """

    level: Level = "token"
    normalize: bool = False

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio_at(self.level)


@dataclass(frozen=True)
class Truncate(Ratio):
    """`min(x, high)`: truncated importance sampling (TIS)."""

    high: Positive = 2.0

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio_at(self.level).clamp(max=self.high)


@dataclass(frozen=True)
class Clip(Ratio):
    """`clamp(x, low, high)`."""

    low: NonNegative = 0.5
    high: Positive = 2.0

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio_at(self.level).clamp(self.low, self.high)


@dataclass(frozen=True)
class Mask(Ratio):
    """`x` inside `[low, high]` and 0 outside: masked importance sampling (MIS), or IcePop at token level."""

    low: NonNegative | None = 0.5
    high: Positive | None = 5.0

    def __call__(self, m: Mismatch) -> Tensor:
        ratio = m.ratio_at(self.level)
        return ratio * within(ratio, self.low, self.high)


@dataclass(frozen=True)
class CIS(Ratio):
    """`min(x, 1 + slope·max(1 - o, floor))`: the surer the trainer's probability `o`, the tighter the cap."""

    slope: NonNegative = 2.3
    floor: NonNegative = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.level != "token":
            raise ReplayError(f"CIS caps each token by its own probability, so it has no level={self.level!r}.")

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio.minimum(1 + self.slope * (1 - m.trainer_logprobs.exp()).clamp(min=self.floor))


@dataclass(frozen=True)
class VESPO(Ratio):
    """`x^k·exp(λ·(1 - x))`, a bump that is 1 at `x = 1` and fades on both sides. `k` and `λ` follow A's sign."""

    k_positive: NonNegative = 2.0
    lambda_positive: Positive = 3.0
    k_negative: NonNegative = 3.0
    lambda_negative: Positive = 2.0
    level: Level = field(default="sequence", kw_only=True)

    def __call__(self, m: Mismatch) -> Tensor:
        ratio = m.ratio_at(self.level)
        positive = torch.xlogy(self.k_positive, ratio) + self.lambda_positive * (1 - ratio)
        negative = torch.xlogy(self.k_negative, ratio) + self.lambda_negative * (1 - ratio)
        return torch.where(m.advantages >= 0, positive, negative).exp()


@dataclass(frozen=True)
class TOPR(Ratio):
    """1 where `A ≥ 0`, and `min(x, high)` elsewhere: imitate what was good, and push down only what is still likely."""

    high: Positive = 1.0
    level: Level = field(default="sequence", kw_only=True)

    def __call__(self, m: Mismatch) -> Tensor:
        return torch.where(m.advantages >= 0, 1.0, m.ratio_at(self.level).clamp(max=self.high))


WEIGHTS = {"ratio": Ratio, "truncate": Truncate, "clip": Clip, "mask": Mask, "cis": CIS, "vespo": VESPO, "topr": TOPR}
