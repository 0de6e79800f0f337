"""What the registry knows about one metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Reduction = Literal["mean", "sum", "max", "min", "ess", "histogram", "quantile", "table", "derived"]


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` values fell between `edges[i]` and `edges[i + 1]`."""

    edges: tuple[float, ...]
    counts: tuple[float, ...]

    def quantile(self, share: float) -> float:
        """Interpolates linearly inside the bin that holds the quantile. An empty histogram gives 0."""
        remaining = share * sum(self.counts)
        for low, high, count in zip(self.edges, self.edges[1:], self.counts, strict=False):
            if count and remaining <= count:
                return low + (high - low) * remaining / count
            remaining -= count
        return 0.0


@dataclass(frozen=True)
class Entry:
    """One key of the registry, or a family of keys when `key` holds a `*`.

    Attributes:
        key: `section/name`. A `*` stands for a bucket's label, a layer's number or a name that the user chose.
        meaning: One sentence, for the docs and the dashboards.
        reduction: How micro-batches and ranks combine.
        healthy: Inclusive bounds outside which a run deserves a look. `None` leaves a side open.
        neutral: The value reported when nothing was measured.
        labels: What replaces the `*` for each bucket. Without labels, buckets are numbered 00, 01, ...
        edges: A histogram's bin edges.
        source: The key of the histogram or table that a `quantile` or `derived` value is read from.
        read: Turns that `Histogram`, or the table's list of rows, into the value.
    """

    key: str
    meaning: str
    reduction: Reduction = "mean"
    healthy: tuple[float | None, float | None] = (None, None)
    neutral: float = 0.0
    labels: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()
    source: str | None = None
    read: Callable[[Any], float] | None = None

    def is_healthy(self, value: float) -> bool:
        low, high = self.healthy
        return (low is None or value >= low) and (high is None or value <= high)

    def bucket_key(self, index: int) -> str:
        return self.key.replace("*", self.labels[index] if self.labels else f"{index:02d}")
