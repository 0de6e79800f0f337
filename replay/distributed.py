"""Every collective that the toolkit runs itself. Each also works in a single process, and none runs a peer's code."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from replay.errors import ReplayError

T = TypeVar("T")
# Ranks wait in a collective while another writes weights or a server loads them. NCCL allows 10 minutes.
LONGEST_WAIT = timedelta(hours=2)


def world_size(group: "dist.ProcessGroup | None" = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def own_share(count: int) -> range:
    """This rank's part of `range(count)`."""
    return range(rank(), count, world_size())


def sum_over_ranks(values: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    if world_size(group) == 1:
        return values
    shared = values.to(_device(group), copy=True)
    dist.all_reduce(shared, group=group)
    return shared.to(values.device)


def concat_over_ranks(values: Tensor, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """Every rank's flat `values`, of any lengths, end to end."""
    if world_size(group) == 1:
        return values
    sizes, own = gather_json(len(values), group), dist.get_rank(group)
    return sum_over_ranks(torch.nn.functional.pad(values, (sum(sizes[:own]), sum(sizes[own + 1 :]))), group)


def gather_json(value: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Every rank's `value`, in rank order."""
    ranks = world_size(group)
    if ranks == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text), device=_device(group))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
    padded = _as_tensor(text.ljust(int(longest))).to(longest.device)
    gathered = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(gathered, padded, group=group)
    return [json.loads(_as_bytes(part)) for part in gathered]


def exchange(outgoing: Sequence[T], classes: Sequence[type] = ()) -> list[T]:
    """Send `outgoing[r]` to rank r, and return what each rank sent here.

    A parcel holds tensors, plain data and instances of `classes`.
    """
    if world_size() == 1:
        return list(outgoing)
    parcels = [_saved(None if to == rank() else parcel) for to, parcel in enumerate(outgoing)]
    sizes_out = [len(parcel) for parcel in parcels]
    sizes_in = [sizes[rank()] for sizes in gather_json(sizes_out)]
    arrived = torch.empty(sum(sizes_in), dtype=torch.uint8, device=_device())
    dist.all_to_all_single(arrived, _as_tensor(b"".join(parcels)).to(arrived.device), sizes_in, sizes_out)
    with torch.serialization.safe_globals(list(classes)):
        received = [torch.load(io.BytesIO(_as_bytes(part)), weights_only=True) for part in arrived.split(sizes_in)]
    received[rank()] = outgoing[rank()]
    return received


def add_parts(values: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """The sum of the group's `values`, with gradient. Without a group, `values` are the whole."""

    def add(part: Tensor) -> Tensor:
        dist.all_reduce(total := part.clone(), group=group)
        return total

    return values if group is None else _OwnAdjoint.apply(add, values)


def trade_parts(values: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Send `values[r]` to the group's rank r, and return what each sent here in its place, with gradient."""

    def trade(sent: Tensor) -> Tensor:
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    return _OwnAdjoint.apply(trade, values)


def gather_parts(values: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """The group's `values` on a new first axis, without gradient. They go as bytes, since no back end takes int16."""
    sent = values.detach().contiguous().flatten().view(torch.uint8)
    received = sent.new_empty(world_size(group), len(sent))
    dist.all_gather(list(received), sent, group=group)
    return received.view(values.dtype).view(len(received), *values.shape)


class _OwnAdjoint(torch.autograd.Function):
    """A collective whose backward pass is the same collective on the gradient."""

    @staticmethod
    def forward(ctx: Any, collective: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        ctx.collective = collective
        return collective(values.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.collective(grad.contiguous())


def on_every_rank(action: Callable[[], T], group: "dist.ProcessGroup | None" = None) -> T:
    """Run `action`, which must hold no collective, and wait for all ranks. A `ReplayError` on one is raised on all."""
    try:
        result = action()
    except ReplayError as error:
        _raise_together(str(error), group)
        raise
    _raise_together(None, group)
    return result


def on_main_rank(action: Callable[[], Any], group: "dist.ProcessGroup | None" = None) -> Any:
    """Run `action` on rank 0. The others wait, and get its result, which must be JSON data, or its `ReplayError`."""
    return gather_json(on_every_rank(lambda: action() if rank() == 0 else None, group), group)[0]


@contextmanager
def side_group() -> Iterator["dist.ProcessGroup | None"]:
    """A collective. A group of all ranks on their hosts, whose collectives another thread may run at any time."""
    group = dist.new_group(backend="gloo", timeout=LONGEST_WAIT) if world_size() > 1 else None
    yield group
    if group is not None:  # Not after an error, when that thread may still be using it.
        dist.destroy_process_group(group)


def _raise_together(message: str | None, group: "dist.ProcessGroup | None") -> None:
    """If any rank has a message, all of them raise it, so that none is left waiting in a collective."""
    for shared in gather_json(message, group):
        if shared is not None:
            raise ReplayError(shared)


def _device(group: "dist.ProcessGroup | None" = None) -> torch.device:
    """Where a tensor has to be for the group's back end to send it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _saved(parcel: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(parcel, buffer)
    return buffer.getvalue()


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
