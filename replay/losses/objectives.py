"""Policy objectives: pure per-token losses, to be minimised, before any weight, rejection or averaging.

`A` is the advantage, `p` the trainer's probability, `b` the anchor's, `r = p / b`, and `sg` stops gradient.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.losses.checks import AboveOne, Checked, NonNegative, Positive
from replay.losses.inputs import MIN_TAIL, Surrogate, Tokens
from replay.losses.ranking import M2PO
from replay.losses.reductions import MAX_LOG_RATIO, row_sum


@dataclass(frozen=True)
class Reinforce:
    """`-A·log p`. It has no ratio of its own, so the recipe's weight is its whole off-policy correction."""

    def __call__(self, t: Tokens) -> Surrogate:
        return Surrogate(-t.advantages * t.logprobs, torch.ones_like(t.ratio), torch.zeros_like(t.mask))


@dataclass(frozen=True)
class PPO(Checked):
    """`max(-A·r, -A·clamp(r, 1 - clip_low, 1 + clip_high))` (Schulman et al., 2017).

    `dual_clip` also caps `r` where `A < 0` (Ye et al., 2020).
    """

    clip_low: NonNegative = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: AboveOne | None = None

    def __call__(self, t: Tokens) -> Surrogate:
        return _pessimistic(t.ratio, t.advantages, 1 - self.clip_low, 1 + self.clip_high, self.dual_clip)


@dataclass(frozen=True)
class GSPO(Checked):
    """PPO on `s`, the geometric mean of `r` over the sequence (Zheng et al., 2025).

    Written per token as `sg(s)·p / sg(p)`, so advantages and weights may vary inside a sequence.
    """

    clip_low: NonNegative = 3e-4
    clip_high: NonNegative = 4e-4

    def __call__(self, t: Tokens) -> Surrogate:
        mean_log_ratio = row_sum(t.log_ratio.detach()) / row_sum(t.mask).clamp(min=1)
        ratio = (mean_log_ratio + (t.logprobs - t.logprobs.detach())).exp()
        return _pessimistic(ratio, t.advantages, 1 - self.clip_low, 1 + self.clip_high, None)


@dataclass(frozen=True)
class CISPO(Checked):
    """`-A·sg(clamp(r, low, high))·log p` (MiniMax-M1, 2025). A clipped token keeps its gradient."""

    low: NonNegative = 0.0
    high: Positive = 5.0

    def __call__(self, t: Tokens) -> Surrogate:
        ratio = t.ratio.detach()
        bounded = ratio.clamp(self.low, self.high)
        return Surrogate(-t.advantages * bounded * t.logprobs, bounded / ratio, bounded != ratio)


@dataclass(frozen=True)
class SAPO(Checked):
    """`-A·(4 / τ)·sigmoid(τ·(r - 1))`, a smooth gate in place of a clip (Gao et al., 2025). τ follows A's sign."""

    tau_positive: Positive = 1.0
    tau_negative: Positive = 1.05

    def __call__(self, t: Tokens) -> Surrogate:
        tau = torch.full_like(t.advantages, self.tau_negative).masked_fill(t.advantages > 0, self.tau_positive)
        gate = torch.sigmoid(tau * (t.ratio - 1))
        return Surrogate(-t.advantages * 4 / tau * gate, (4 * gate * (1 - gate)).detach(), torch.zeros_like(t.mask))


@dataclass(frozen=True)
class DPPO(Checked):
    """`-A·r`, dropping tokens that are already far from the anchor and would move further (Qi et al., 2026).

    A token is dropped when its divergence exceeds `delta_high` with `A > 0` and `p > b`, or `delta_low` with `A < 0`
    and `p < b`. `tv` and `kl` compare two outcomes: the sampled token and all others. The `topk_` forms give each
    member of the support or top logprobs an outcome of its own. With `cap`, a kept token's loss is
    `-A·sg(min(r, cap))·log p`.
    """

    divergence: Literal["tv", "kl", "topk_tv", "topk_kl"] = "tv"
    delta_low: NonNegative = 0.2
    delta_high: NonNegative = 0.2
    cap: Positive | None = None

    @property
    def needs_members(self) -> bool:
        return self.divergence.startswith("topk_")

    def __call__(self, t: Tokens) -> Surrogate:
        tv, kl = _topk_divergences(t) if self.needs_members else _binary_divergences(t)
        distance = tv if self.divergence.endswith("tv") else kl
        too_high = (t.advantages > 0) & (t.log_ratio > 0) & (distance > self.delta_high)
        too_low = (t.advantages < 0) & (t.log_ratio < 0) & (distance > self.delta_low)
        dropped = too_high | too_low
        if self.cap is None:
            return _dropping(t, dropped)
        weight = t.ratio.detach().clamp(max=self.cap) * ~dropped
        return Surrogate(-t.advantages * weight * t.logprobs, weight / t.ratio.detach(), dropped)


@dataclass(frozen=True)
class IPO(Checked):
    """`-A·r` where `|p - b| ≤ delta`, whatever the sign of A (prime-rl's `ipo`)."""

    delta: NonNegative = 0.1

    def __call__(self, t: Tokens) -> Surrogate:
        return _dropping(t, (t.logprobs.detach().exp() - t.anchor_logprobs.exp()).abs() > self.delta)


def _pessimistic(ratio: Tensor, advantages: Tensor, low: float, high: float, dual: float | None) -> Surrogate:
    bounded = torch.where(advantages > 0, ratio.clamp(max=high), ratio.clamp(low, dual))
    clipped = (bounded != ratio) & (advantages != 0)
    return Surrogate(-advantages * bounded, (~clipped).to(ratio.dtype), clipped)


def _dropping(t: Tokens, dropped: Tensor) -> Surrogate:
    kept = (~dropped).to(t.ratio.dtype)
    return Surrogate(-t.advantages * kept * t.ratio, kept, dropped)


def _binary_divergences(t: Tokens) -> tuple[Tensor, Tensor]:
    """TV and KL(anchor ‖ trainer) between the two-outcome distributions."""
    logprobs = t.logprobs.detach()
    p, b = logprobs.exp(), t.anchor_logprobs.exp()
    other_p, other_b = (1 - p).clamp(min=0), (1 - b).clamp(min=0)
    return (p - b).abs(), b * (t.anchor_logprobs - logprobs) + other_b * ((other_b + 1e-8) / (other_p + 1e-8)).log()


def _topk_divergences(t: Tokens) -> tuple[Tensor, Tensor]:
    """The same over the members, the sampled token where it is not one of them, and one outcome for the rest."""
    assert t.members is not None
    members, logprobs = t.members, t.logprobs.detach()
    outside = members.total(members.is_sampled) == 0
    p, b = logprobs.exp() * outside, t.anchor_logprobs.exp() * outside
    rest_p = (1 - p - members.total(members.probs)).clamp(min=MIN_TAIL)
    rest_b = (1 - b - members.total(members.sampler_probs)).clamp(min=MIN_TAIL)
    tv = members.total(members.tv_terms()) + ((p - b).abs() + (rest_p - rest_b).abs()) / 2
    kl = members.total(members.kl_terms()) + b * (t.anchor_logprobs - logprobs) + rest_b * (rest_b / rest_p).log()
    return tv, kl


OBJECTIVES = {
    "ppo": PPO,
    "reinforce": Reinforce,
    "gspo": GSPO,
    "cispo": CISPO,
    "sapo": SAPO,
    "dppo": DPPO,
    "ipo": IPO,
    "m2po": M2PO,
}


@dataclass(frozen=True)
class ReferenceKL(Checked):
    """Adds `coef` times an estimate of KL(policy ‖ reference). Importance weights do not scale it.

    With `u = log p - log ref`, clamped to ±20, and on-policy samples:

        k1        u                  zero expected gradient
        k2        u² / 2             the gradient of KL(policy ‖ reference)
        k3        exp(-u) + u - 1    the gradient of KL(reference ‖ policy)
        k3+       k3's value with k2's gradient
        unbiased  r·k3               the gradient of KL(policy ‖ reference), off-policy too (DeepSeek-V3.2)

    `cap` bounds k3 from above; a capped token has no gradient through k3.

    `over` says what p and ref are normalised over. A replayed "support" hides the mass outside it. For "vocabulary",
    `policy_loss` takes `full_logprobs`, and the reference is scored with `support=False`.
    """

    coef: NonNegative = 0.001
    estimator: Literal["k1", "k2", "k3", "k3+", "unbiased"] = "k3"
    cap: Positive | None = None
    over: Literal["support", "vocabulary"] = "support"

    def __post_init__(self) -> None:
        super().__post_init__()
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
