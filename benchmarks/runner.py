"""Runs each benchmark in a process of its own, and starts another where a part crashed or hung."""

import gc
import os
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from benchmarks.timing import Row, synchronize


class _Begun(NamedTuple):
    """The worker has come to this item of a benchmark's `run`."""

    number: int
    name: str


_ITEM_ENDED, _FINISHED = "item ended", "finished"


def exists(name: str) -> bool:
    module = name.partition(":")[0]
    return module.isidentifier() and find_spec(f"benchmarks.{module}") is not None


class Runner:
    """Runs no part twice, so that `head:dense step head` takes the rest of `head` last."""

    def __init__(self, device: str, seconds: float, row_seconds: float, package: str = "benchmarks") -> None:
        self._device, self._row_seconds, self._package = device, row_seconds, package
        self._deadline = time.monotonic() + seconds
        self._begun: dict[str, set[int]] = defaultdict(set)

    def rows(self, name: str) -> Iterator[Row]:
        """Each row of `NAME[:PART,...]` as it ends. A `PART` takes every part whose name begins with it."""
        while time.monotonic() < self._deadline:
            if not (yield from self._one_process(name)):
                return
        yield Row.skipped(name, "", "", "out of time")

    def _one_process(self, name: str) -> Generator[Row, None, bool]:
        """Returns whether a part was lost, after which another process can go on."""
        context, begun, part = get_context("spawn"), self._begun[name.partition(":")[0]], None
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(self._package, name, self._device, begun, sender))
        worker.start()
        sender.close()
        try:
            while (message := self._next(receiver)) != _FINISHED:
                if isinstance(message, Row):
                    yield message
                elif isinstance(message, _Begun):
                    part = message.name
                    begun.add(message.number)
                else:
                    part = None
            worker.join(5)
            return False
        except TimeoutError:
            if time.monotonic() >= self._deadline:
                return True
            yield Row.failure(part or name, f"no result after {self._row_seconds:g} s")
        except EOFError:
            worker.join(5)
            yield Row.failure(part or name, f"the process ended with code {worker.exitcode}")
        finally:
            worker.kill()
            worker.join()
            receiver.close()
        return part is not None

    def _next(self, receiver: Connection) -> Row | _Begun | str:
        limit = min(self._deadline, time.monotonic() + self._row_seconds)
        while time.monotonic() < limit:
            if receiver.poll(0.1):
                return receiver.recv()
        raise TimeoutError


def _work(package: str, name: str, device: str, begun: set[int], parent: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print stays out of the table
    module, _, chosen = name.partition(":")
    wanted, parts = tuple(chosen.split(",")), []
    try:
        for number, item in enumerate(import_module(f"{package}.{module}").run(device)):
            if callable(item):
                parts.append(_name_of(item))
            if number in begun or (callable(item) and not parts[-1].startswith(wanted)):
                continue
            work = f"{module}:{parts[-1]}" if callable(item) else module
            parent.send(_Begun(number, work))
            _send_rows(item, work, parent)
            _clean_up(device)
            parent.send(_ITEM_ENDED)
        for missing in (each for each in wanted if each and not any(part.startswith(each) for part in parts)):
            parent.send(Row.failure(f"{module}:{missing}", f"no such part; choose from {', '.join(parts)}"))
    except Exception as error:
        parent.send(_failure(name, error))
    parent.send(_FINISHED)


def _send_rows(item: Row | Callable[[], Row | Iterator[Row]], name: str, parent: Connection) -> None:
    start = time.monotonic()
    try:
        result = item() if callable(item) else item
        for row in [result] if isinstance(result, Row) else result:
            parent.send(row)
    except Exception as error:
        parent.send(_failure(name, error))
    print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


def _clean_up(device: str) -> None:
    """After an illegal memory access every CUDA call fails, so the next part then needs a new process."""
    gc.collect()
    try:
        synchronize(device)
        torch.cuda.empty_cache()
    except RuntimeError:
        os._exit(1)


def _name_of(part: Callable) -> str:
    """The function's name, and those arguments of a `partial` that are words or numbers, except the device."""
    words = [str(each) for each in getattr(part, "args", ()) if isinstance(each, str | int | float)]
    name = getattr(getattr(part, "func", part), "__name__", "part").strip("_")
    return "-".join([name, *(word for word in words if not word.startswith(("cpu", "cuda")))])


def _failure(work: str, error: Exception) -> Row:
    traceback.print_exception(error)
    return Row.failure(work, f"{type(error).__name__}: {error}")
