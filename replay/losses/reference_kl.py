"""The penalty that keeps the policy near a reference model."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from replay.errors import ReplayError
from replay.losses.checks import check_choice, check_numbers
from replay.losses.inputs import Tokens
from replay.losses.reductions import MAX_LOG_RATIO


@dataclass(frozen=True)
class ReferenceKL:
    """Adds `coef` times an estimate of KL(policy ‖ reference). Importance weights do not scale it.

    With `u = log p - log ref`, clamped to ±20, and on-policy samples:

        k1        u                  zero expected gradient
        k2        u² / 2             the gradient of KL(policy ‖ reference)
        k3        exp(-u) + u - 1    the gradient of KL(reference ‖ policy)
        k3+       k3's value with k2's gradient
        unbiased  r·k3               the gradient of KL(policy ‖ reference), off-policy too (DeepSeek-V3.2)

    `cap` bounds k3 from above; a capped token has no gradient through k3.
    """

    coef: float = 0.001
    estimator: Literal["k1", "k2", "k3", "k3+", "unbiased"] = "k3"
    cap: float | None = None

    def __post_init__(self) -> None:
        check_numbers(self, "coef")
        check_numbers(self, "cap", above=0, optional=True)
        check_choice("KL estimator", self.estimator, ("k1", "k2", "k3", "k3+", "unbiased"))
        if self.cap is not None and self.estimator in ("k1", "k2"):
            raise ReplayError(f"ReferenceKL: cap bounds k3, which estimator={self.estimator!r} does not use. Unset it.")

    def __call__(self, t: Tokens, ref_logprobs: Tensor) -> Tensor:
        """The estimate per token, without `coef`."""
        u = (t.logprobs - ref_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        if self.estimator == "k1":
            return u
        k2 = u.square() / 2
        if self.estimator == "k2":
            return k2
        k3 = (-u).expm1() + u
        if self.cap is not None:
            k3 = k3.clamp(max=self.cap)
        if self.estimator == "k3+":
            return k3.detach() + (k2 - k2.detach())
        return t.ratio * k3 if self.estimator == "unbiased" else k3
