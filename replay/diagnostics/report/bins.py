"""The registry's histogram has logarithmic bins. A plot needs even ones."""

import numpy as np

from replay.metrics import Histogram

BINS = 61
_TAIL = 0.001


def reach(histogram: Histogram) -> float:
    """How far from 0 all but the outermost tokens lie."""
    return max(abs(histogram.quantile(_TAIL)), abs(histogram.quantile(1 - _TAIL)), 1e-4)


def even_bins(histogram: Histogram, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Counts and edges from -`limit` to `limit`. The two outer bins also hold everything beyond them."""
    edges = np.linspace(-limit, limit, BINS + 1)
    below = np.interp(edges, histogram.edges, np.cumsum([0, *histogram.counts]))
    below[[0, -1]] = 0, sum(histogram.counts)
    return np.diff(below), edges
