"""The logits of supports so wide that matrix products over all the ids they hold beat gathering the members."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs.plan import Picks
from replay.logprobs.sources import LinearHead, tile_width
from replay.logprobs.tensors import offsets_of, spans, to_device, without_autocast

_MOST_COLUMNS = 8192


def member_logits(hidden: Tensor, weight: Tensor, picks: Picks, id_counts: np.ndarray) -> Tensor:
    return _TiledLogits.apply(hidden, weight, picks, list(_tiles(picks, id_counts)))


def columns_at_once(picks: Picks) -> int:
    return min(tile_width(len(picks.rows), picks.ids.device), _MOST_COLUMNS)


def columns_of(picks: Picks, ids: Tensor, vocabulary: int) -> Tensor:
    """`[P]` int32: where in `ids` each pick's id stands."""
    column_of_id = torch.zeros(vocabulary, dtype=torch.int32, device=ids.device)
    column_of_id[ids] = torch.arange(len(ids), dtype=torch.int32, device=ids.device)
    return column_of_id.index_select(0, picks.ids)


class _Tile(NamedTuple):
    ids: Tensor
    members: Tensor  # indexes of its picks
    places: Tensor  # where those are in the flattened tile


def _tiles(picks: Picks, id_counts: np.ndarray) -> Iterator[_Tile]:
    """Within a tile the picks stay in row order, so memory is read nearly in sequence."""
    held, width = np.flatnonzero(id_counts), columns_at_once(picks)
    ids, offsets = to_device(held, picks.ids.device), offsets_of(id_counts[held])
    columns = columns_of(picks, ids, len(id_counts))
    order = (columns // width).short().argsort(stable=True)
    for span in spans(len(held), width):
        members = order[offsets[span.start] : offsets[span.stop]]
        places = picks.owners.index_select(0, members).mul_(span.stop - span.start).sub_(span.start)
        yield _Tile(ids[span], members, places.add_(columns.index_select(0, members)))


class _TiledLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, picks: Picks, tiles: list[_Tile]) -> Tensor:
        ctx.rows, ctx.tiles = picks.rows, tiles
        ctx.save_for_backward(hidden, weight)
        head = LinearHead(picks.rows, hidden, weight)
        logits = hidden.new_empty(len(picks.ids), dtype=head.dtype)
        for ids, members, places in tiles:
            logits.index_copy_(0, members, head.tile(ids).view(-1).index_select(0, places))
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head = LinearHead(ctx.rows, *(tensor.detach() for tensor in ctx.saved_tensors))
        head.start_backward(ctx.needs_input_grad)
        grad = grad.to(head.gradient_dtype)
        with without_autocast(grad.device):
            for ids, members, places in ctx.tiles:
                tile = grad.new_zeros(len(head.rows) * len(ids)).index_copy_(0, places, grad.index_select(0, members))
                head.add_gradient(ids, tile.view(-1, len(ids)))
        return *head.gradients()[:2], None, None
