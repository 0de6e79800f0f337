"""What every benchmark shares: side-by-side timing, peak memory, and the row it contributes to the table."""

import gc
import math
import os
import platform
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

MEGABYTE, GIGABYTE = 10**6, 10**9
HEADER = "| Work | Against | Target | Measured | Verdict |\n|---|---|---|---|---|"
REHEARSAL = "REPLAY_REHEARSAL"  # an environment variable, so that workers and tests see it too

T = TypeVar("T")


def rehearsing() -> bool:
    """Whether this is a run at toy sizes, which shows only that the code works."""
    return os.environ.get(REHEARSAL) == "1"


def sized(full: T, small: T) -> T:
    """`full` in a real run, and `small` in a rehearsal."""
    return small if rehearsing() else full


@dataclass(frozen=True)
class Row:
    """One line of the table. `met` is `None` where there is no target, or where the baseline could not run."""

    work: str
    baseline: str
    target: str
    measured: str
    met: bool | None = None
    failed: bool = False

    @classmethod
    def speedup(cls, work: str, baseline: str, ours: float, theirs: float, target: float | None = None) -> "Row":
        """From two times in seconds. `target` is the least acceptable `theirs / ours`."""
        ratio = theirs / ours
        measured = f"{ratio:.{2 if ratio < 10 else 0}f}x ({duration(ours)} against {duration(theirs)})"
        if target is None:
            return cls(work, baseline, "", measured)
        return cls(work, baseline, f"{target:g}x", measured, ratio >= target)

    @classmethod
    def skipped(cls, work: str, baseline: str, target: str, reason: str) -> "Row":
        return cls(work, baseline, target, f"not run: {reason}")

    @classmethod
    def check(cls, work: str, target: str, measured: str, holds: bool) -> "Row":
        """For a target about correctness, where a miss is a failure."""
        return cls(work, "", target, measured, holds, failed=not holds)

    @classmethod
    def failure(cls, work: str, reason: str) -> "Row":
        return cls(work, "", "", reason[:400], failed=True)

    def markdown(self) -> str:
        verdict = "FAILED" if self.failed else {True: "met", False: "missed", None: ""}[self.met]
        cells = (self.work, self.baseline, self.target, self.measured, verdict)
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 2 else f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"


def table(rows: Iterable[Row]) -> str:
    return "\n".join([HEADER, *(row.markdown() for row in rows)])


def describe_machine(device: torch.device | str) -> str:
    """The table's caption."""
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name(device) if torch.device(device).type == "cuda" else cpu
    software = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {version('transformers')}"
    return f"{hardware}; {software}." + sized("", " A rehearsal at toy sizes: its figures mean nothing.")


@dataclass
class Reading:
    """`peak` is the most bytes held on the device, beyond what was held before."""

    seconds: float = math.inf
    peak: int | None = None


@contextmanager
def measuring(device: torch.device | str, memory: bool = False) -> Iterator[Reading]:
    """Time a block, including what it queued on `device`. The reading is filled in when the block ends.

    A CPU's `memory` is the peak of torch's allocator plus that of Python and NumPy, and so an upper bound. Following
    those slows the block down.
    """
    reading = Reading()
    watch = _watch_gpu_memory if torch.device(device).type == "cuda" else _watch_host_memory
    with watch(reading, device) if memory else nullcontext():
        synchronize(device)
        start = time.perf_counter()
        yield reading
        synchronize(device)
        reading.seconds = time.perf_counter() - start


def timed(work: Callable[[], Any], device: torch.device | str) -> tuple[float, Any]:
    """Wall-clock seconds of one call, and its result."""
    with measuring(device) as reading:
        result = work()
    return reading.seconds, result


def side_by_side(
    contenders: Mapping[str, Callable[[], Any]], device: torch.device | str, *, rounds: int = 7, warmups: int = 1
) -> dict[str, float]:
    """Median seconds of each contender. They take turns, so a change in the machine's load falls on all of them."""
    rounds, warmups = sized((rounds, warmups), (1, 0))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    for _ in range(warmups + rounds):
        for name, work in contenders.items():
            times[name].append(timed(work, device)[0])
    return {name: statistics.median(seconds[warmups:]) for name, seconds in times.items()}


def peak_memory(work: Callable[[], Any], device: torch.device | str) -> int:
    """The most bytes held on `device` during one call, beyond what was held before."""
    with measuring(device, memory=True) as reading:
        work()
    assert reading.peak is not None
    return reading.peak


@contextmanager
def _watch_gpu_memory(reading: Reading, device: torch.device | str) -> Iterator[None]:
    gc.collect()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    yield
    reading.peak = torch.cuda.max_memory_allocated(device) - before


@contextmanager
def _watch_host_memory(reading: Reading, _: torch.device | str) -> Iterator[None]:
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        tracemalloc.start()
        try:
            yield
            outside_torch = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    reading.peak = outside_torch + max(accumulate((event.nbytes() for event in events), initial=0))


def synchronize(device: torch.device | str) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
