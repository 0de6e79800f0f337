"""`Metrics`: sums, counts and extremes that stay on their device until someone reads them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray
from torch import Tensor

from replay.distributed import gather_json
from replay.metrics.entry import Reduction
from replay.metrics.tally import Record, Reduced, Tally, fetch, merge, read_out, to_host

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Number = Tensor | float | ndarray
Vector = Tensor | Sequence[float] | ndarray
Deferred = tuple[Callable[..., "Metrics"], tuple[Tensor, ...]]


class Metrics(Mapping[str, float]):
    """Measurements that combine exactly: a mean is held as a sum and a count until it is read.

    `a + b` and `sum(many)` merge. Building and merging launch no kernel and never wait for a device; tensors are
    held by reference, so do not change one in place afterwards. Reading a key gives this process's value.
    `reduce()` gives the values over all ranks.

    Keys outside the registry are allowed.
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

    def reduce(self, group: "ProcessGroup | None" = None) -> Reduced:
        """Plain floats over all ranks. Every rank must call it; they need not hold the same keys.

        A key with nothing measured gets its neutral value, so results are finite unless a measurement was not.
        """
        tallies = gather_json(self._tallies(), group)
        return read_out(merge(tally for rank in tallies for tally in rank))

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
        arrays = fetch([tensor for _, tensors in self._deferred for tensor in tensors])
        with np.errstate(all="ignore"):  # a NaN from the model stays one, quietly
            for finish, tensors in self._deferred:
                records += finish(*(next(arrays) for _ in tensors))._records
        return merge(to_host(records))

    def _read(self) -> Reduced:
        if self._local is None:
            self._local = read_out(self._tallies())
        return self._local


def _single(key: str, reduction: Reduction, *parts: Number | Vector) -> Metrics:
    detached = tuple([part.detach() if isinstance(part, Tensor) and part.requires_grad else part for part in parts])
    return Metrics(((key, reduction, detached),))
