"""What every benchmark shares: side-by-side timing, peak memory, and the row it contributes to the table."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

MEGABYTE = 10**6


@dataclass(frozen=True)
class Row:
    """One line of the table. Each benchmark module has `run(device) -> list[Row]`.

    `met` is `None` where there is no target, or where the baseline could not run.
    """

    work: str
    baseline: str
    target: str
    measured: str
    met: bool | None = None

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


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 2 else f"{seconds * 1e3:.{1 if seconds < 0.1 else 0}f} ms"


def table(rows: list[Row]) -> str:
    """Markdown, ready for the docs."""
    verdicts = {True: "met", False: "missed", None: ""}
    lines = [("Work", "Against", "Target", "Measured", "Verdict"), ("---",) * 5]
    lines += [(row.work, row.baseline, row.target, row.measured, verdicts[row.met]) for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def timed(work: Callable[[], Any], device: torch.device | str) -> tuple[float, Any]:
    """Wall-clock seconds of one call, including what it queued on `device`, and its result."""
    _synchronize(device)
    start = time.perf_counter()
    result = work()
    _synchronize(device)
    return time.perf_counter() - start, result


def side_by_side(
    contenders: Mapping[str, Callable[[], Any]], device: torch.device | str, *, rounds: int = 7, warmups: int = 1
) -> dict[str, float]:
    """Median seconds of each contender. They take turns, so a change in the machine's load falls on all of them."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    gc.collect()
    for _ in range(warmups + rounds):
        for name, work in contenders.items():
            times[name].append(timed(work, device)[0])
    return {name: statistics.median(seconds[warmups:]) for name, seconds in times.items()}


def peak_memory(work: Callable[[], Any], device: torch.device | str) -> int:
    """The most bytes held on `device` during one call, beyond what was held before.

    On a CPU it is the peak of torch's allocator plus that of Python and NumPy, and so an upper bound.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        tracemalloc.start()
        work()
        outside_torch = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return outside_torch + max(accumulate((event.nbytes() for event in events), initial=0))


def _synchronize(device: torch.device | str) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
