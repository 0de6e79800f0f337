"""What the transports that form a group with the servers' workers have in common."""

import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import accumulate
from threading import Thread
from typing import Any, TypeVar

from replay.errors import ReplayError
from replay.samplers.config import ServerConfig
from replay.samplers.engines.base import Server

T = TypeVar("T")


def listen(config: ServerConfig, server: Server) -> socket.socket:
    """A free port, on the one address at which `server` reaches this process."""
    try:
        family, _, _, _, address = socket.getaddrinfo(config.trainer_host or server.host, 1)[0]
        if config.trainer_host is None:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # This sends nothing: it only picks a route.
                address = probe.getsockname()
        return socket.create_server((address[0], 0), family=family)
    except OSError as error:
        raise ReplayError(f"Cannot listen for the servers: {error}. Check sampler.server.trainer_host.") from None


def first_ranks(servers: Sequence[Server]) -> tuple[dict[Server, int], int]:
    """The rank of each server's first worker, and the size of the group. The trainer is rank 0."""
    *starts, size = accumulate((server.workers for server in servers), initial=1)
    return dict(zip(servers, starts, strict=True)), size


def in_background(work: Callable[[], T]) -> Future[T]:
    """For a call that waits for the servers, and cannot be ended if one of them refuses. It does not hold up exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="sampler-group", daemon=True).start()
    return future


@contextmanager
def explained_failures() -> Iterator[None]:
    """Give the errors of torch, NCCL and the servers one form, which all ranks then share."""
    try:
        yield
    except (ReplayError, RuntimeError, OSError) as error:
        raise ReplayError(
            "The weights were not broadcast. The servers need GPUs apart from the trainer's, and must reach it at "
            f"sampler.server.trainer_host; sampler.server.transport=disk needs neither. {error}"
        ) from None


def buckets(items: Iterable[T], size_of: Callable[[T], int], config: ServerConfig) -> Iterator[list[T]]:
    """Runs of `items` that fit a bucket. A larger item comes alone. Each list is emptied when the next is asked for."""
    bucket: list[Any] = []
    size = 0
    for item in items:
        if bucket and size + size_of(item) > config.bucket_megabytes * 1e6:
            yield bucket
            bucket.clear()
            size = 0
        bucket.append(item)
        size += size_of(item)
        del item  # before the next is gathered
    if bucket:
        yield bucket
