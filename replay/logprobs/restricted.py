"""The softmax over each row's support, and its members' logits from the head's inputs, in plain torch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from einops import rearrange, repeat
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs.plan import Picks, offsets_of
from replay.logprobs.sources import ProjectedLogits, spans, tile_elements, tile_width
from replay.logprobs.tiles import LOWEST, read_picks, write_picks
from replay.models.internals import embedding_bag_weight_gradient
from replay.precision import compute_dtype, without_autocast
from replay.transfer import to_device

# The size rule: how many entries of a matrix product cost as much as one gathered member. The CPU's figures are
# measured by `python -m benchmarks size_rule`. The GPU's is an H100's bf16 throughput over its memory bandwidth.
CPU_FORWARD_COST = 20
CPU_BACKWARD_COST = 12
GPU_COST = 200
# A tile of wide supports may take about as much memory as the members' indexes and results already do.
ENTRIES_PER_MEMBER = 16


def is_wide(picks: Picks, vocabulary: int) -> bool:
    """Whether matrix products over the whole vocabulary beat gathering the members."""
    return len(picks.ids) * (CPU_BACKWARD_COST if picks.ids.is_cpu else GPU_COST) > len(picks.rows) * vocabulary


class SupportSoftmax(torch.autograd.Function):
    """Logprobs `[P]` and entropies `[R]`, from the members' `logits [P]` and inverse temperatures `scale [R]`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, scale: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
        peak, scale = torch.segment_reduce(logits, "max", offsets=picks.offsets, unsafe=True), picks.per_pick(scale)
        shifted = picks.per_pick(-peak).add_(logits).mul_(scale)
        exponentials = shifted.exp()
        total = picks.row_sums(exponentials)
        log_total = total.log()
        entropy = log_total - picks.row_sums(exponentials.mul_(shifted.clamp(min=LOWEST))) / total
        logprobs = shifted.sub_(picks.per_pick(log_total))
        ctx.picks = picks
        ctx.save_for_backward(logprobs, entropy, scale)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        (logprobs, entropy, scale), picks = ctx.saved_tensors, ctx.picks
        grad_logprobs = torch.zeros_like(logprobs) if grad_logprobs is None else grad_logprobs
        shared = picks.per_pick(picks.row_sums(grad_logprobs))
        if grad_entropy is not None:
            shared += (logprobs.clamp(min=LOWEST) + picks.per_pick(entropy)) * picks.per_pick(grad_entropy)
        return shared.mul_(logprobs.exp()).neg_().add_(grad_logprobs).mul_(scale), None, None


class MultipliedLogits(torch.autograd.Function):
    """The logits `[P]` of wide supports, picked from matrix products. Backward needs no logits, so it takes three."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, picks: Picks) -> Tensor:
        width = tile_width(len(picks.rows), hidden.device, at_least=ENTRIES_PER_MEMBER * len(picks.ids))
        ctx.picks, ctx.tiles = picks, spans(len(weight), width)
        ctx.save_for_backward(hidden, weight)
        head = ProjectedLogits(picks.rows, hidden, weight)
        if len(ctx.tiles) == 1:  # The widest supports. No pick lies elsewhere, so nothing needs masking.
            ctx.places = torch.add(picks.ids, picks.owners, alpha=len(weight))
            return head.tile(ctx.tiles[0]).view(-1).index_select(0, ctx.places)
        logits = hidden.new_empty(len(picks.ids), dtype=head.dtype)
        for columns in ctx.tiles:
            read_picks(head.tile(columns), columns, picks, logits)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head = ProjectedLogits(ctx.picks.rows, *ctx.saved_tensors)
        head.start_backward(ctx.needs_input_grad)
        grad = grad.to(head.gradient_dtype)
        with without_autocast(grad.device):
            for columns in ctx.tiles:
                if len(ctx.tiles) == 1:
                    tile = grad.new_zeros(len(ctx.picks.rows), columns.stop)
                    tile.view(-1).scatter_(0, ctx.places, grad)
                else:
                    tile = write_picks(grad, columns, ctx.picks)
                head.add_gradient(columns, tile)
        return head.gradients()


class GatheredLogits(torch.autograd.Function):
    """The logits `[P]` of narrow supports, one dot product each. `id_counts[v]` is how many picks have id v."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, picks: Picks, id_counts: np.ndarray) -> Tensor:
        ctx.by_id = by_id = _ById(picks, id_counts)
        ctx.save_for_backward(hidden, weight)
        states = hidden.index_select(0, picks.rows).to(compute_dtype(hidden, weight))
        logits = states.new_empty(len(picks.ids))
        for groups, rows in by_id.rows_of(weight, states.dtype):
            members = by_id.members_of(groups)
            owners, columns = by_id.owners[members], by_id.groups[members] - groups.start
            if groups.start < by_id.num_common:
                logits[members] = (states @ rows.T)[owners, columns]
            else:  # (states[owners] * rows[columns]).sum(1) without the copies. The offsets are unused; 0 is "sum".
                logits[members] = embedding_bag_weight_gradient(rows, states, owners, owners[:1], columns, 0)
        return torch.empty_like(logits).index_copy_(0, by_id.order, logits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = (tensor.detach() for tensor in ctx.saved_tensors)
        with without_autocast(grad.device):
            grad_hidden = _hidden_gradient(hidden, weight, grad, ctx.by_id) if ctx.needs_input_grad[0] else None
            grad_weight = _weight_gradient(hidden, weight, grad, ctx.by_id) if ctx.needs_input_grad[1] else None
        return grad_hidden, grad_weight, None, None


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
        group_of_id = torch.zeros(len(id_counts), dtype=torch.int32, device=self.device)
        group_of_id[self.ids] = torch.arange(len(ids), dtype=torch.int32, device=self.device)
        self.group_of_pick = group_of_id.index_select(0, picks.ids)
        groups, self.order = self.group_of_pick.sort(stable=True)
        self.groups, self.owners = groups.long(), picks.owners.index_select(0, self.order)

    def members_of(self, groups: slice) -> slice:
        return slice(int(self.host_offsets[groups.start]), int(self.host_offsets[groups.stop]))

    def chunks(self, width: int) -> list[slice]:
        """Runs of groups, common or not, whose rows of the head, `width` wide, stay in cache."""
        step = max(tile_elements(self.device) // 2 // width, 1)
        common_step = min(step, tile_width(len(self.picks.rows), self.device))
        return spans(self.num_common, common_step) + spans(len(self.ids), step, self.num_common)

    def rows_of(self, weight: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk and its rows of the head. All chunks share buffers."""
        chunks = self.chunks(weight.shape[1])
        stored = weight.new_empty(max((chunk.stop - chunk.start for chunk in chunks), default=0), weight.shape[1])
        widened = stored if weight.dtype == dtype else torch.empty_like(stored, dtype=dtype)
        for groups in chunks:
            ids = self.ids[groups]
            rows = torch.index_select(weight, 0, ids, out=stored[: len(ids)])
            yield groups, rows if widened is stored else widened[: len(ids)].copy_(rows)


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
    """The head's gradient. Each row is one sum in a fixed order, so the result is deterministic."""
    states = hidden if _sums_exactly(hidden, weight) else hidden.to(grad.dtype)
    rows, grad = by_id.picks.rows.index_select(0, by_id.owners), grad.index_select(0, by_id.order)
    grad_weight, all_offsets = weight.new_zeros(weight.shape), to_device(by_id.host_offsets, by_id.device)
    for groups in by_id.chunks(weight.shape[1]):
        members = by_id.members_of(groups)
        offsets = all_offsets[groups.start : groups.stop + 1] - members.start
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
        coefficients = rearrange([leading, (coefficients - leading).to(table.dtype)], "term pick -> (pick term)")
        rows, offsets = repeat(rows, "pick -> (pick 2)"), 2 * offsets
    return torch.nn.functional.embedding_bag(
        rows, table, offsets, mode="sum", per_sample_weights=coefficients.contiguous(), include_last_offset=True
    )
