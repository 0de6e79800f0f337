"""`Metrics`: sums, counts and extremes that stay on their device until someone reads them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy import ndarray
from torch import Tensor

from replay.distributed import gather_json
from replay.errors import ReplayError
from replay.metrics.catalog import REGISTRY, Entry, Histogram, Reduction, describe

Number = Tensor | float | ndarray
Vector = Tensor | Sequence[float] | ndarray
Deferred = tuple[Callable[..., "Metrics"], tuple[Tensor, ...]]
# A key, its reduction and its parts (a mean has two: total and count). Each part is a number or a vector.
Record = tuple[str, Reduction, tuple[Any, ...]]
Tally = tuple[str, Reduction, list[list[float]]]


class Reduced(dict[str, float]):
    """A dict of plain floats, ready for a logger. Counts are kept apart, in `.histograms` and `.tables`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.histograms: dict[str, Histogram] = {}
        self.tables: dict[str, list[list[float]]] = {}


class Metrics(Mapping[str, float]):
    """Measurements that combine exactly: a mean is held as a sum and a count until it is read.

    `a + b` and `sum(many)` merge. Building and merging launch no kernel and never wait for a device; tensors are
    held by reference, so do not change one in place afterwards. Reading a key gives this process's value.
    `reduce()` gives the values over all ranks. Keys outside the registry are allowed.
    """

    def __init__(self, records: tuple[Record, ...] = (), deferred: tuple[Deferred, ...] = ()) -> None:
        self._records, self._deferred = records, deferred
        self._local: Reduced | None = None

    @staticmethod
    def mean(key: str, total: Number, count: Number = 1) -> "Metrics":
        """The sum of all totals over the sum of all counts."""
        return _single(key, "mean", total, count)

    @staticmethod
    def means(key: str, totals: Vector, counts: Vector) -> "Metrics":
        """One mean per bucket or layer. `key` holds a `*`, as in `routing/disagreement/layer_*`."""
        return _single(key, "mean", totals, counts)

    @staticmethod
    def sum(key: str, value: Number) -> "Metrics":
        return _single(key, "sum", value)

    @staticmethod
    def max(key: str, value: Number) -> "Metrics":
        """Pass -inf when there was nothing to measure."""
        return _single(key, "max", value)

    @staticmethod
    def min(key: str, value: Number) -> "Metrics":
        """Pass inf when there was nothing to measure."""
        return _single(key, "min", value)

    @staticmethod
    def ess(key: str, total: Number, total_of_squares: Number, count: Number) -> "Metrics":
        """Effective sample size as a share of the samples: mean(w)² / mean(w²)."""
        return _single(key, "ess", total, total_of_squares, count)

    @staticmethod
    def histogram(key: str, counts: Vector) -> "Metrics":
        """Counts in the bins that the key's registry entry fixes."""
        return _single(key, "histogram", counts)

    @staticmethod
    def table(key: str, counts: Tensor) -> "Metrics":
        """Counts [rows, columns], added cell by cell. Registry entries with this `source` are read from the sum."""
        return _single(key, "table", *counts.unbind())

    @staticmethod
    def later(finish: Callable[..., "Metrics"], *tensors: Tensor) -> "Metrics":
        """What `finish` makes of the tensors. It is called on float64 arrays, once the metrics are read."""
        return Metrics(deferred=((finish, tensors),))

    def cpu(self) -> "Metrics":
        """The same, merged and held on the host. Call it now and then when adding up thousands of micro-batches."""
        return Metrics(tuple((key, reduction, tuple(parts)) for key, reduction, parts in self._tallies()))

    def reduce(self, group: "dist.ProcessGroup | None" = None) -> Reduced:
        """Plain floats over all ranks. Every rank must call it; they need not hold the same keys.

        A key with nothing measured gets its neutral value, so results are finite unless a measurement was not.
        """
        tallies = gather_json(self._tallies(), group)
        return _read_out(_merge(tally for rank in tallies for tally in rank))

    def __add__(self, other: "Metrics") -> "Metrics":
        if not isinstance(other, Metrics):
            return NotImplemented
        return Metrics(self._records + other._records, self._deferred + other._deferred)

    def __iadd__(self, other: "Metrics") -> "Metrics":
        """Python falls back on `+` by itself, but the compiler of torch 2.11 does not."""
        return self.__add__(other)

    def __radd__(self, other: int) -> "Metrics":
        """Lets the built-in `sum` start from 0."""
        return self if other == 0 else NotImplemented

    def __getitem__(self, key: str) -> float:
        return self._read()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return f"Metrics({self._read()})"

    def _tallies(self) -> list[Tally]:
        records = list(self._records)
        arrays = _fetch([tensor for _, tensors in self._deferred for tensor in tensors])
        with np.errstate(all="ignore"):  # a NaN from the model stays one, quietly
            for finish, tensors in self._deferred:
                records += finish(*(next(arrays) for _ in tensors))._records
        return _merge(_to_host(records))

    def _read(self) -> Reduced:
        if self._local is None:
            self._local = _read_out(self._tallies())
        return self._local


def _single(key: str, reduction: Reduction, *parts: Number | Vector) -> Metrics:
    detached = tuple([part.detach() if isinstance(part, Tensor) and part.requires_grad else part for part in parts])
    return Metrics(((key, reduction, detached),))


def _fetch(tensors: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """Each tensor as a float64 array, with one transfer per device and dtype."""
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor.reshape(-1))
    joined = {kind: torch.cat(parts).detach().cpu().double().numpy() for kind, parts in alike.items()}
    for tensor in tensors:
        kind, size = (tensor.device, tensor.dtype), tensor.numel()
        yield joined[kind][:size].reshape(tensor.shape)
        joined[kind] = joined[kind][size:]


def _to_host(records: Sequence[Record]) -> list[Tally]:
    """Turn every part into a list of floats."""
    fetched = _fetch([part for _, _, parts in records for part in parts if isinstance(part, Tensor)])

    def floats(part: Any) -> list[float]:
        if isinstance(part, float | int):
            return [float(part)]
        return np.asarray(next(fetched) if isinstance(part, Tensor) else part, np.float64).reshape(-1).tolist()

    return [(key, reduction, [floats(part) for part in parts]) for key, reduction, parts in records]


def _merge(tallies: Iterable[Tally]) -> list[Tally]:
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


def _read_out(tallies: Iterable[Tally]) -> Reduced:
    reduced = Reduced()
    for key, reduction, parts in tallies:
        entry = _entry(key, reduction)
        if reduction == "histogram":
            if (edges := len(entry.edges)) != len(parts[0]) + 1:
                raise ReplayError(f"Histogram {key!r} has {len(parts[0])} counts but {edges} registered edges.")
            reduced.histograms[key] = histogram = Histogram(entry.edges, tuple(parts[0]))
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
