"""The softmax over each row's support."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs.plan import Picks
from replay.logprobs.tensors import LOWEST


def support_softmax(logits: Tensor, scale: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
    """Logprobs `[P]` and entropies `[R]`, from the members' `logits [P]` and inverse temperatures `scale [R]`."""
    if not len(logits):
        return logits, logits
    return _SupportSoftmax.apply(logits, scale, picks)


class _SupportSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, scale: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
        peak = torch.segment_reduce(logits, "max", offsets=picks.offsets, unsafe=True)
        scale = scale.index_select(0, picks.owners)
        shifted = (logits - peak.index_select(0, picks.owners)) * scale
        logprobs = shifted - picks.row_sums(shifted.exp()).log().index_select(0, picks.owners)
        entropy = -picks.row_sums(logprobs.exp() * logprobs.clamp(min=LOWEST))
        ctx.picks = picks
        ctx.save_for_backward(logprobs, entropy, scale)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        logprobs, entropy, scale = ctx.saved_tensors
        picks: Picks = ctx.picks
        probabilities, grad = logprobs.exp(), torch.zeros_like(logprobs)
        if grad_logprobs is not None:
            grad += grad_logprobs - probabilities * picks.row_sums(grad_logprobs).index_select(0, picks.owners)
        if grad_entropy is not None:
            grad -= probabilities * (logprobs.clamp(min=LOWEST) + entropy[picks.owners]) * grad_entropy[picks.owners]
        return grad * scale, None, None
