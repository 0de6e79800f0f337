"""Importance weights: functions of `x`, the trainer's probability over the sampler's. They carry no gradient."""

from dataclasses import dataclass

from torch import Tensor

from replay.errors import ReplayError
from replay.losses.checks import check_band, check_choice, check_flags, check_numbers
from replay.losses.inputs import LEVELS, Level, Mismatch
from replay.losses.reductions import within


@dataclass(frozen=True, kw_only=True)
class Ratio:
    """`x` itself. At sequence level this is the only unbiased weight; its variance grows exponentially with length.

    Attributes:
        level: Each `token` has its own ratio, or shares the product (`sequence`) or the `geometric` mean of its
            sequence's ratios.
        normalize: Divide by the mean weight of the whole step, taken over tokens or sequences as the level says,
            before rejection.
    """

    level: Level = "token"
    normalize: bool = False

    def __post_init__(self) -> None:
        check_choice("weight level", self.level, LEVELS)
        check_flags(self, "normalize")

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio_at(self.level)


@dataclass(frozen=True)
class Truncate(Ratio):
    """`min(x, high)`: truncated importance sampling (TIS)."""

    high: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "high", above=0)

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio_at(self.level).clamp(max=self.high)


@dataclass(frozen=True)
class Clip(Ratio):
    """`clamp(x, low, high)`."""

    low: float = 0.5
    high: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "low", "high")
        check_band(self, self.low, self.high)

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio_at(self.level).clamp(self.low, self.high)


@dataclass(frozen=True)
class Mask(Ratio):
    """`x` inside `[low, high]` and 0 outside: masked importance sampling (MIS), or IcePop at token level."""

    low: float | None = 0.5
    high: float | None = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_band(self, self.low, self.high)

    def __call__(self, m: Mismatch) -> Tensor:
        ratio = m.ratio_at(self.level)
        return ratio * within(ratio, self.low, self.high)


@dataclass(frozen=True)
class CIS(Ratio):
    """`min(x, 1 + slope·max(1 - o, floor))`: the surer the trainer's probability `o`, the tighter the cap."""

    slope: float = 2.3
    floor: float = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "slope", "floor")
        if self.level != "token":
            raise ReplayError(f"CIS caps each token by its own probability, so it has no level={self.level!r}.")

    def __call__(self, m: Mismatch) -> Tensor:
        return m.ratio.minimum(1 + self.slope * (1 - m.trainer_logprobs.exp()).clamp(min=self.floor))


WEIGHTS = {"ratio": Ratio, "truncate": Truncate, "clip": Clip, "mask": Mask, "cis": CIS}
