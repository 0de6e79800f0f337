"""What the ranks of a run tell each other, apart from gradients and metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from replay.errors import ReplayError
from replay.metrics.collective import gather_json, world_size

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def own_share(count: int) -> range:
    """This rank's part of `range(count)`."""
    return range(rank(), count, world_size())


def _raise_together(message: str | None) -> None:
    """If any rank has a message, all of them raise it, so that none is left waiting in a collective."""
    for shared in gather_json(message):
        if shared is not None:
            raise ReplayError(shared)


def on_every_rank(action: Callable[[], T]) -> T:
    """Run `action`, which must hold no collective. A `ReplayError` on one rank is raised on all."""
    try:
        result = action()
    except ReplayError as error:
        _raise_together(str(error))
        raise
    _raise_together(None)
    return result


def on_main_rank(action: Callable[[], Any]) -> Any:
    """Run `action` on rank 0. The others wait, and get its result, which must be JSON data, or its `ReplayError`."""
    return gather_json(on_every_rank(lambda: action() if rank() == 0 else None))[0]


def exchange(outgoing: Sequence[Mapping[int, T]]) -> dict[int, T]:
    """Send `outgoing[r]` to rank r and return all that arrives here. No rank holds more than it needs."""
    received = dict(outgoing[rank()])
    if world_size() > 1:
        parcels = [{} if to == rank() else parcel for to, parcel in enumerate(outgoing)]
        for source in range(world_size()):
            arrived: list[Any] = [None]
            dist.scatter_object_list(arrived, parcels if source == rank() else None, src=source)
            received.update(arrived[0])
    return received
