"""The logits of a support's members: each a dot product of one hidden state with one row of the head."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs.plan import Picks
from replay.logprobs.tensors import compute_dtype, offsets_of, spans, to_device

CHUNK = 2**19


class ById:
    """The picks regrouped by vocabulary id, so that each row of the head is read, or written, once."""

    def __init__(self, picks: Picks, id_counts: np.ndarray) -> None:
        used = np.flatnonzero(id_counts)
        self.host_offsets = offsets_of(id_counts[used])
        self.ids = to_device(used, picks.ids.device)
        self.offsets = to_device(self.host_offsets, picks.ids.device)
        self.order = picks.ids.int().argsort(stable=True)
        self.owners = picks.owners.index_select(0, self.order)


def member_logits(hidden: Tensor, weight: Tensor, picks: Picks, id_counts: np.ndarray) -> Tensor:
    return _GatheredDots.apply(hidden, weight, picks, ById(picks, id_counts))


class _GatheredDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, picks: Picks, by_id: ById) -> Tensor:
        ctx.picks = picks
        ctx.save_for_backward(hidden, weight)
        dtype = compute_dtype(hidden, weight)
        logits = hidden.new_empty(picks.ids.shape, dtype=dtype)
        rows = picks.rows[picks.owners]
        for span in spans(len(logits), max(CHUNK // hidden.shape[1], 1)):
            logits[span] = (hidden[rows[span]].to(dtype) * weight[picks.ids[span]].to(dtype)).sum(1)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        picks = ctx.picks
        rows = picks.rows[picks.owners]
        used, inverse = picks.ids.unique(return_inverse=True)
        grad_hidden = torch.zeros_like(hidden, dtype=grad.dtype)
        grad_used = grad.new_zeros(len(used), hidden.shape[1])
        for span in spans(len(grad), max(CHUNK // hidden.shape[1], 1)):
            grad_hidden.index_add_(0, rows[span], weight[picks.ids[span]] * grad[span, None])
            grad_used.index_add_(0, inverse[span], hidden[rows[span]] * grad[span, None])
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.zeros_like(weight).index_copy_(0, used, grad_used.to(weight.dtype))
        return grad_hidden.to(hidden.dtype), grad_weight, None, None
