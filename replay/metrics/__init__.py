"""Metrics that reduce exactly over micro-batches and ranks, and the registry that describes them."""

from replay.metrics.catalog import REGISTRY, describe
from replay.metrics.entry import Entry, Histogram
from replay.metrics.metrics import Metrics
from replay.metrics.tally import Reduced

__all__ = ["REGISTRY", "Entry", "Histogram", "Metrics", "Reduced", "describe"]
