"""Both sides' probabilities over each token's support or top-k head."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from replay.losses.reductions import clean_logprobs

if TYPE_CHECKING:
    from replay.logprobs import Members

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
