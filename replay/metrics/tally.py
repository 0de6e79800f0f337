"""The host side of `Metrics`: fetch the records, merge them in float64 and read out plain numbers."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.metrics.catalog import REGISTRY, describe
from replay.metrics.entry import Entry, Histogram, Reduction

# A key, its reduction and its parts (a mean has two: total and count). Each part is a number or a vector.
Record = tuple[str, Reduction, tuple[Any, ...]]
Tally = tuple[str, Reduction, list[list[float]]]


class Reduced(dict[str, float]):
    """A dict of plain floats, ready for a logger. Counts are kept apart, in `.histograms` and `.tables`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.histograms: dict[str, Histogram] = {}
        self.tables: dict[str, list[list[float]]] = {}


def fetch(tensors: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """Each tensor as a float64 array, with one transfer per device and dtype."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor.reshape(-1))
    joined = {kind: torch.cat(parts).detach().cpu().double().numpy() for kind, parts in alike.items()}
    for tensor in tensors:
        kind, size = (tensor.device, tensor.dtype), tensor.numel()
        yield joined[kind][:size].reshape(tensor.shape)
        joined[kind] = joined[kind][size:]


def to_host(records: Sequence[Record]) -> list[Tally]:
    """Turn every part into a list of floats."""
    fetched = fetch([part for _, _, parts in records for part in parts if isinstance(part, Tensor)])

    def floats(part: Any) -> list[float]:
        if isinstance(part, float | int):
            return [float(part)]
        return np.asarray(next(fetched) if isinstance(part, Tensor) else part, np.float64).reshape(-1).tolist()

    return [(key, reduction, [floats(part) for part in parts]) for key, reduction, parts in records]


def merge(tallies: Iterable[Tally]) -> list[Tally]:
    """One tally per key."""
    merged: dict[str, Tally] = {}
    for key, reduction, parts in tallies:
        if key in merged:
            _, earlier_reduction, earlier = merged[key]
            if reduction != earlier_reduction:
                raise ReplayError(f"Metric {key!r} is both a {earlier_reduction} and a {reduction}. Rename one.")
            parts = [_combine(reduction, a or [], b or []) for a, b in zip_longest(earlier, parts)]
        merged[key] = (key, reduction, parts)
    return list(merged.values())


def _combine(reduction: Reduction, left: list[float], right: list[float]) -> list[float]:
    if reduction in ("max", "min"):
        # Python's own max and min would drop a NaN or keep it, depending on the order.
        return (np.maximum if reduction == "max" else np.minimum)(left, right).tolist()
    return [a + b for a, b in zip_longest(left, right, fillvalue=0.0)]


def read_out(tallies: Iterable[Tally]) -> Reduced:
    reduced = Reduced()
    for key, reduction, parts in tallies:
        entry = _entry(key, reduction)
        if reduction == "histogram":
            reduced.histograms[key] = histogram = _histogram(entry, parts[0])
            reduced.update(_derived(key, histogram))
        elif reduction == "table":
            reduced.tables[key] = parts
            reduced.update(_derived(key, parts))
        elif "*" in key:
            if len({len(part) for part in parts}) > 1:
                raise ReplayError(f"Metric {key!r} needs as many counts as totals: one of each per bucket.")
            for index, bucket in enumerate(zip(*parts, strict=True)):
                reduced[entry.bucket_key(index)] = float(_value(entry, bucket))
        elif all(len(part) == 1 for part in parts):
            reduced[key] = float(_value(entry, [part[0] for part in parts]))
        else:
            raise ReplayError(f"Metric {key!r} was given a vector. Pass one number, or put a * in the key.")
    return reduced


def _derived(key: str, counts: Histogram | list[list[float]]) -> dict[str, float]:
    return {entry.key: float(entry.read(counts)) for entry in REGISTRY.values() if entry.source == key and entry.read}


def _entry(key: str, reduction: Reduction) -> Entry:
    entry = (REGISTRY.get(key) if "*" in key else describe(key)) or Entry(key, "", reduction)
    if entry.reduction == reduction:
        return entry
    if entry.key == key:
        raise ReplayError(f"Metric {key!r} is registered as a {entry.reduction} but was built as a {reduction}.")
    return Entry(key, "", reduction)


def _histogram(entry: Entry, counts: list[float]) -> Histogram:
    if len(entry.edges) != len(counts) + 1:
        raise ReplayError(f"Histogram {entry.key!r} has {len(counts)} counts but {len(entry.edges)} registered edges.")
    return Histogram(entry.edges, tuple(counts))


def _value(entry: Entry, parts: Sequence[float]) -> float:
    if entry.reduction == "mean":
        total, count = parts
        return total / count if count else entry.neutral
    if entry.reduction == "ess":
        total, total_of_squares, count = parts
        if not count:
            return entry.neutral
        return total * total / (total_of_squares * count) if total_of_squares else 0.0
    nothing_measured = {"max": -math.inf, "min": math.inf}.get(entry.reduction)
    return entry.neutral if parts[0] == nothing_measured else parts[0]
