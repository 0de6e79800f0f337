"""What the parts of a loss read and return. Masked slots are zeroed here, before anything takes an `exp`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from replay.losses.reductions import MAX_LOG_RATIO, MIN_LOGPROB, as_floats, clean_logprobs, row_sum

if TYPE_CHECKING:
    from replay.logprobs import Members

Level = Literal["token", "sequence", "geometric"]
# One minus a float32 sum is rounding noise below this.
MIN_TAIL = 1e-6


@dataclass(frozen=True)
class LiveMembers:
    """Ragged [M] tensors. A member of a masked token, or one without a sampler logprob, has probability 0."""

    shape: torch.Size
    rows: Tensor
    live: Tensor
    logprobs: Tensor
    sampler_logprobs: Tensor
    probs: Tensor
    sampler_probs: Tensor
    is_sampled: Tensor
    replayed: Tensor

    def total(self, values: Tensor) -> Tensor:
        """[B, C]: the sum over each token's members."""
        zeros = self.probs.new_zeros(self.shape[0] * self.shape[1])
        return zeros.index_add(0, self.rows, values.to(zeros.dtype)).view(self.shape)

    def spread(self, values: Tensor) -> Tensor:
        """[M]: each member gets its token's value."""
        return values.expand(self.shape).reshape(-1)[self.rows]

    def tv_terms(self) -> Tensor:
        return (self.sampler_probs - self.probs).abs() / 2

    def kl_terms(self) -> Tensor:
        """Of KL(sampler ‖ trainer)."""
        return self.sampler_probs * (self.sampler_logprobs - self.logprobs.detach())


def live_members(members: "Members", mask: Tensor, dtype: torch.dtype) -> LiveMembers:
    live = mask.reshape(-1)[members.rows] & ~members.sampler_logprobs.isnan()
    logprobs = clean_logprobs(members.logprobs, live, dtype)
    sampler_logprobs = clean_logprobs(members.sampler_logprobs, live, dtype)
    return LiveMembers(
        shape=mask.shape,
        rows=members.rows,
        live=live,
        logprobs=logprobs,
        sampler_logprobs=sampler_logprobs,
        probs=logprobs.detach().exp() * live,
        sampler_probs=sampler_logprobs.exp() * live,
        is_sampled=members.is_sampled & live,
        replayed=members.replayed,
    )


@dataclass(frozen=True)
class Mismatch:
    """Trainer against sampler, for weights and rejection rules. No gradient; [B, C], 0 where masked, unless noted."""

    logprobs: Tensor  # the trainer's now
    trainer_logprobs: Tensor  # `old_logprobs` when they were given, otherwise `logprobs`
    sampler_logprobs: Tensor
    raw_log_ratio: Tensor  # trainer_logprobs - sampler_logprobs
    log_ratio: Tensor  # the same, clamped to ±20
    ratio: Tensor  # exp(log_ratio)
    k3: Tensor  # ratio - 1 - log_ratio
    advantages: Tensor  # [B, C] or [B, 1]
    mask: Tensor  # bool; False also where the sampler's logprob is not finite
    live: Tensor  # `mask` as floats
    lengths: Tensor  # [B, 1], the live tokens of each sequence
    given: Tensor  # [B, 1], its tokens under the caller's mask, with or without a usable sampler logprob
    staleness: Tensor | None  # weight versions between sampling and now
    has_old: bool = False  # whether `trainer_logprobs` are the old policy's
    route_drift: Tensor | None = None  # each token holds its sequence's
    cutoffs: Mapping[str, Tensor] = field(default_factory=dict)  # of the parts that rank the whole step

    @property
    def anchor_logprobs(self) -> Tensor:
        """What the objective's ratio is taken against."""
        return self.trainer_logprobs if self.has_old else self.sampler_logprobs

    def sequence_mean(self, values: Tensor) -> Tensor:
        """[B, 1], from values that are 0 where masked."""
        return row_sum(values) / self.lengths.clamp(min=1)

    def count(self, factor: Tensor) -> Tensor:
        """[B, 1]: the sum of a [B, C] or [B, 1] factor over each sequence's live tokens."""
        return self.lengths * factor if factor.shape[1] == 1 else row_sum(self.live * factor)

    def ratio_at(self, level: Level) -> Tensor:
        """Each token's ratio [B, C], or their product or geometric mean over the sequence [B, 1]."""
        if level == "token":
            return self.ratio
        log_ratio = row_sum(self.raw_log_ratio) if level == "sequence" else self.sequence_mean(self.raw_log_ratio)
        return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


@dataclass(frozen=True)
class Tokens:
    """The policy against its anchor, for objectives. [B, C] unless noted; logprobs are 0 where masked."""

    logprobs: Tensor  # the trainer's now, with gradient
    anchor_logprobs: Tensor  # `old_logprobs` when they were given, otherwise the sampler's
    log_ratio: Tensor  # logprobs - anchor_logprobs, clamped to ±20, with gradient
    ratio: Tensor  # exp(log_ratio), with gradient
    clamped: Tensor  # bool; these tokens have no gradient through any of the above
    advantages: Tensor  # [B, C] or [B, 1]
    mask: Tensor  # bool, the tokens that count
    members: LiveMembers | None  # both sides' probabilities over each token's support or top logprobs
    cutoffs: Mapping[str, Tensor] = field(default_factory=dict)  # of the parts that rank the whole step


class Surrogate(NamedTuple):
    """`loss` has the gradient of `-A·r` (of `-A·log p` for REINFORCE) times `scale`. `clipped` marks hard bounds."""

    loss: Tensor
    scale: Tensor
    clipped: Tensor


@torch.no_grad()
def compare(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    old_logprobs: Tensor | None = None,
    staleness: Tensor | None = None,
    route_drift: Tensor | None = None,
) -> Mismatch:
    dtype = torch.promote_types(logprobs.dtype, torch.float32)
    live = as_floats(mask, dtype)
    given = row_sum(live)
    sampler = sampler_logprobs.to(dtype).nan_to_num(0.0, 0.0, 0.0)
    live.mul_(torch.eq(sampler, sampler_logprobs.to(dtype), out=torch.empty_like(live)))
    sampler.mul_(live).clamp_(min=MIN_LOGPROB)
    mask, lengths = live.bool(), row_sum(live)
    current = clean_logprobs(logprobs, mask, dtype)
    trainer = current if old_logprobs is None else clean_logprobs(old_logprobs, mask, dtype)
    advantages = with_token_axis(advantages).to(dtype)
    return Mismatch(
        logprobs=current,
        sampler_logprobs=sampler,
        **_ratios(trainer, sampler, live),
        advantages=torch.where(lengths > 0 if advantages.shape[1] == 1 else mask, advantages, 0.0),
        mask=mask,
        live=live,
        lengths=lengths,
        given=given,
        staleness=None if staleness is None else torch.where(mask, with_token_axis(staleness).to(dtype), 0.0),
        has_old=old_logprobs is not None,
        route_drift=None if route_drift is None else torch.where(mask, with_token_axis(route_drift), 0.0),
    )


def with_estimated_old(m: Mismatch) -> Mismatch:
    """Takes a logprob to have moved evenly since it was sampled, and the old policy to be one version back."""
    assert m.staleness is not None
    old = m.sampler_logprobs.lerp(m.logprobs, 1 - 1 / m.staleness.clamp(min=1))
    return replace(m, **_ratios(old, m.sampler_logprobs, m.live), has_old=True)


def _ratios(trainer: Tensor, sampler: Tensor, live: Tensor) -> dict[str, Any]:
    raw_log_ratio = trainer - sampler
    log_ratio = raw_log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return {
        "trainer_logprobs": trainer,
        "raw_log_ratio": raw_log_ratio,
        "log_ratio": log_ratio,
        "ratio": log_ratio.exp().mul_(live),
        "k3": log_ratio.expm1().sub_(log_ratio),
    }


def anchor(logprobs: Tensor, m: Mismatch, mask: Tensor, members: LiveMembers | None = None) -> Tokens:
    """`logprobs` are those of `m`, with their gradient."""
    logprobs = clean_logprobs(logprobs, mask, m.live.dtype)
    anchor_logprobs = torch.where(mask, m.anchor_logprobs, 0.0)
    clamped = (logprobs.detach() - anchor_logprobs).abs() > MAX_LOG_RATIO
    logprobs = torch.where(clamped, logprobs.detach(), logprobs)
    log_ratio = (logprobs - anchor_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return Tokens(
        logprobs, anchor_logprobs, log_ratio, log_ratio.exp(), clamped, m.advantages, mask, members, m.cutoffs
    )


def with_token_axis(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values
