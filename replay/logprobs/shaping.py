"""The steps between the head's output and the softmax."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from replay.logprobs.adjustments import LogitAdjustments
from replay.logprobs.plan import Picks


@dataclass(frozen=True)
class Shaping:
    """The model's own transform, then the sampler's adjustments, then temperature.

    Temperature is left to the softmax, which scales by `inverse_temperature [N]` as it reads the logits.
    """

    transform: Callable[[Tensor], Tensor] | None
    adjustments: LogitAdjustments | None
    inverse_temperature: Tensor

    @property
    def is_identity(self) -> bool:
        return self.transform is None and self.adjustments is None

    def of_picks(self, logits: Tensor, picks: Picks) -> Tensor:
        logits = self._transformed(logits)
        if self.adjustments is None:
            return logits
        return self.adjustments.apply(logits, picks.rows[picks.owners], picks.ids)

    def of_tile(self, logits: Tensor, rows: Tensor, columns: slice) -> Tensor:
        logits = self._transformed(logits)
        return logits if self.adjustments is None else self.adjustments.apply_to_tile(logits, rows, columns)

    def _transformed(self, logits: Tensor) -> Tensor:
        if self.is_identity:
            return logits
        # A copy, because the transform may work in place and these may be the caller's own logits.
        logits = logits.to(self.inverse_temperature.dtype, copy=True)
        return logits if self.transform is None else self.transform(logits).to(logits.dtype)
