"""Runs a benchmark in a process of its own, and starts another where a part crashed or hung."""

import gc
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from benchmarks.timing import Row, synchronize


class Position(NamedTuple):
    """What the worker is about to do, and the index at which to go on if it dies there. `None` means nowhere."""

    work: str
    resume_at: int | None


def exists(name: str) -> bool:
    module = name.partition(":")[0]
    return module.isidentifier() and find_spec(f"benchmarks.{module}") is not None


def rows(name: str, device: str, deadline: float, row_seconds: float, package: str = "benchmarks") -> Iterator[Row]:
    """Each row of `NAME[:PART]` as it ends. `deadline` is on the clock of `time.monotonic`."""
    context, position = get_context("spawn"), Position(name, 0)
    while position.resume_at is not None:
        if time.monotonic() >= deadline:
            yield Row.skipped(f"The rest of {name}" if position.resume_at else name, "", "", "out of time")
            return
        receiver, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(package, name, device, position.resume_at, sender))
        worker.start()
        sender.close()
        position = Position(name, None)
        try:
            limit = min(deadline, time.monotonic() + row_seconds)
            while time.monotonic() < limit:
                if not receiver.poll(0.1):
                    continue
                if (message := receiver.recv()) is None:
                    worker.join(5)
                    return
                if isinstance(message, Row):
                    yield message
                else:
                    position = message
                limit = min(deadline, time.monotonic() + row_seconds)
            if limit == deadline:
                yield Row.skipped(position.work, "", "", "out of time")
            else:
                yield Row.failure(position.work, f"no result after {row_seconds:g} s")
        except EOFError:
            worker.join(5)
            yield Row.failure(position.work, f"the process ended with code {worker.exitcode}")
        finally:
            worker.kill()
            worker.join()
            receiver.close()


def _work(package: str, name: str, device: str, start: int, parent: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print stays out of the table
    module, _, wanted = name.partition(":")
    parts = []
    try:
        for index, item in enumerate(import_module(f"{package}.{module}").run(device)):
            if isinstance(item, Row):
                if index >= start:
                    parent.send(item)
                continue
            parts.append(_name_of(item))
            if index >= start and parts[-1].startswith(wanted):
                parent.send(Position(f"{module}:{parts[-1]}", index + 1))
                _run_part(item, f"{module}:{parts[-1]}", parent)
                gc.collect()
                if not _still_works(device):
                    os._exit(1)
                parent.send(Position(name, None))
        if wanted and not any(part.startswith(wanted) for part in parts):
            parent.send(Row.failure(name, f"no such part; choose from {', '.join(parts)}"))
    except Exception as error:
        parent.send(_failure(name, error))
    parent.send(None)


def _run_part(part: Callable[[], Row | Iterator[Row]], name: str, parent: Connection) -> None:
    start = time.monotonic()
    try:
        result = part()
        for row in [result] if isinstance(result, Row) else result:
            parent.send(row)
    except Exception as error:
        parent.send(_failure(name, error))
    print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)


def _still_works(device: str) -> bool:
    """After an illegal memory access, every later CUDA call of the process fails."""
    try:
        synchronize(device)
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _name_of(part: Callable) -> str:
    """The function's name, and those arguments of a `partial` that are words or numbers, except the device."""
    words = [str(each) for each in getattr(part, "args", ()) if isinstance(each, str | int | float)]
    name = getattr(getattr(part, "func", part), "__name__", "part").strip("_")
    return "-".join([name, *(word for word in words if not word.startswith(("cpu", "cuda")))])


def _failure(work: str, error: Exception) -> Row:
    traceback.print_exception(error)
    return Row.failure(work, f"{type(error).__name__}: {error}")
