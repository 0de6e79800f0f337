"""Metrics that reduce exactly over micro-batches and ranks, and the registry that describes them."""

from replay.metrics.catalog import REGISTRY, Entry, Histogram, describe
from replay.metrics.metrics import Metrics, Reduced

__all__ = ["REGISTRY", "Entry", "Histogram", "Metrics", "Reduced", "describe"]
