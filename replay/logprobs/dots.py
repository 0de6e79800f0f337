"""The logits of a support's members in plain torch: each is one hidden state times one row of the head."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs import wide
from replay.logprobs.plan import Picks
from replay.logprobs.sources import LinearHead, tile_elements
from replay.logprobs.tensors import compute_dtype, offsets_of, spans, sparse_zeros_like, to_device, without_autocast

# The size rule: how many entries of a matrix product cost as much as one gathered member. The CPU's figures are
# measured by `python -m benchmarks.size_rule`. The GPU's is an H100's bf16 throughput over its memory bandwidth.
CPU_FORWARD_COST = 20
CPU_BACKWARD_COST = 12
GPU_COST = 200


def member_logits(hidden: Tensor, weight: Tensor, picks: Picks, id_counts: np.ndarray) -> Tensor:
    """`[P]`, in fp32 or float64. `id_counts[v]` is how many of the picks have id v."""
    cost = CPU_BACKWARD_COST if picks.ids.is_cpu else GPU_COST
    if len(picks.ids) * cost > len(picks.rows) * np.count_nonzero(id_counts):
        return wide.member_logits(hidden, weight, picks, id_counts)
    return _MemberLogits.apply(hidden, weight, _ById(picks, id_counts))


class _ById:
    """The picks regrouped by vocabulary id, so that each row of the head is read, or written, once.

    The common ids come first: so many rows hold each that its whole column of logits is cheaper than its members.
    """

    def __init__(self, picks: Picks, id_counts: np.ndarray) -> None:
        self.picks, self.device = picks, picks.ids.device
        is_common = id_counts * (CPU_FORWARD_COST if picks.ids.is_cpu else GPU_COST) > len(picks.rows)
        ids = np.concatenate([np.flatnonzero(is_common), np.flatnonzero(~is_common & (id_counts > 0))])
        self.num_common = int(is_common.sum())

        self.ids = to_device(ids, self.device)
        self.host_offsets = offsets_of(id_counts[ids])
        self.group_of_pick = wide.columns_of(picks, self.ids, len(id_counts))
        groups, self.order = self.group_of_pick.sort(stable=True)
        self.groups, self.owners = groups.long(), picks.owners.index_select(0, self.order)

    @cached_property
    def offsets(self) -> Tensor:
        return to_device(self.host_offsets, self.device)

    def members_of(self, groups: slice) -> slice:
        return slice(int(self.host_offsets[groups.start]), int(self.host_offsets[groups.stop]))

    def tile_index(self, groups: slice) -> tuple[Tensor, Tensor]:
        members = self.members_of(groups)
        return self.owners[members], self.groups[members] - groups.start

    def chunks(self, width: int, first: int = 0) -> list[slice]:
        """Runs of groups whose rows of the head, `width` wide, stay in cache."""
        return spans(len(self.ids), max(tile_elements(self.device) // 2 // width, 1), first)


class _MemberLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, by_id: _ById) -> Tensor:
        ctx.by_id = by_id
        ctx.save_for_backward(hidden, weight)
        head = LinearHead(by_id.picks.rows, hidden, weight)
        logits = hidden.new_empty(by_id.order.shape, dtype=head.dtype)
        for groups in spans(by_id.num_common, wide.columns_at_once(by_id.picks)):
            logits[by_id.members_of(groups)] = head.tile(by_id.ids[groups])[by_id.tile_index(groups)]
        states = head.states.to(head.dtype)
        for groups, rows in _rows_by_chunk(weight, by_id, head.dtype):
            logits[by_id.members_of(groups)] = _paired_dots(states, rows, *by_id.tile_index(groups))
        return torch.empty_like(logits).index_copy_(0, by_id.order, logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = (tensor.detach() for tensor in ctx.saved_tensors)
        with without_autocast(grad.device):
            grad_hidden = _hidden_gradient(hidden, weight, grad, ctx.by_id) if ctx.needs_input_grad[0] else None
            grad_weight = _weight_gradient(hidden, weight, grad, ctx.by_id) if ctx.needs_input_grad[1] else None
        return grad_hidden, grad_weight, None


def _rows_by_chunk(weight: Tensor, by_id: _ById, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """The head's rows for the ids that are not common. All chunks share buffers, which stay in cache."""
    chunks = by_id.chunks(weight.shape[1], by_id.num_common)
    stored = weight.new_empty(chunks[0].stop - chunks[0].start if chunks else 0, weight.shape[1])
    widened = stored if weight.dtype == dtype else torch.empty_like(stored, dtype=dtype)
    for groups in chunks:
        ids = by_id.ids[groups]
        rows = torch.index_select(weight, 0, ids, out=stored[: len(ids)])
        yield groups, rows if widened is stored else widened[: len(ids)].copy_(rows)


def _paired_dots(left: Tensor, right: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """`(left[left_rows] * right[right_rows]).sum(1)` without the copies, as an embedding bag's backward does it."""
    unused_offsets, sum_mode = left_rows[:1], 0
    return torch.ops.aten._embedding_bag_per_sample_weights_backward(
        right, left, left_rows, unused_offsets, right_rows, sum_mode
    )


def _hidden_gradient(hidden: Tensor, weight: Tensor, grad: Tensor, by_id: _ById) -> Tensor:
    picks = by_id.picks
    offsets = picks.offsets[torch.searchsorted(picks.rows, torch.arange(len(hidden) + 1, device=grad.device))]
    if _sums_exactly(weight, hidden):
        return _weighted_sums(weight, picks.ids, offsets, grad).to(hidden.dtype)
    grad_hidden = torch.empty_like(hidden)
    for columns in spans(weight.shape[1], 128):
        widened = weight[:, columns].index_select(0, by_id.ids).to(grad.dtype)
        grad_hidden[:, columns] = _weighted_sums(widened, by_id.group_of_pick.long(), offsets, grad)
    return grad_hidden


def _weight_gradient(hidden: Tensor, weight: Tensor, grad: Tensor, by_id: _ById) -> Tensor:
    """Each row is one sum in a fixed order, so the result is deterministic."""
    states = hidden if _sums_exactly(hidden, weight) else hidden.to(grad.dtype)
    rows, grad = by_id.picks.rows.index_select(0, by_id.owners), grad.index_select(0, by_id.order)
    grad_weight = sparse_zeros_like(weight)
    for groups in by_id.chunks(weight.shape[1]):
        members = by_id.members_of(groups)
        offsets = by_id.offsets[groups.start : groups.stop + 1] - members.start
        sums = _weighted_sums(states, rows[members], offsets, grad[members])
        grad_weight.index_copy_(0, by_id.ids[groups], sums.to(weight.dtype))
    return grad_weight


def _sums_exactly(table: Tensor, destination: Tensor) -> bool:
    """Whether `_weighted_sums` can read `table` as it is and lose nothing that `destination`'s dtype would keep."""
    return table.dtype == compute_dtype(table, destination) or table.dtype == destination.dtype == torch.bfloat16


def _weighted_sums(table: Tensor, rows: Tensor, offsets: Tensor, coefficients: Tensor) -> Tensor:
    """For each segment, the sum of `coefficients[i] * table[rows[i]]`. It adds in fp32 and rounds once."""
    if table.dtype != coefficients.dtype:
        # An embedding bag takes coefficients in the table's dtype. Two bf16 terms each carry 16 bits of them, and the
        # second read of a row comes from cache.
        leading = coefficients.to(table.dtype)
        coefficients = torch.stack([leading, (coefficients - leading).to(table.dtype)], dim=1).view(-1)
        rows, offsets = torch.stack([rows, rows], dim=1).view(-1), 2 * offsets
    return torch.nn.functional.embedding_bag(
        rows, table, offsets, mode="sum", per_sample_weights=coefficients.contiguous(), include_last_offset=True
    )
