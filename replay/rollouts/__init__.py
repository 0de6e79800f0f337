"""Rollouts as data: decode an engine's responses, join turns, store them and batch them. No model is involved."""

from replay.rollouts.batch import Batch, collate
from replay.rollouts.experience import Experience
from replay.rollouts.sampling import Sampling
from replay.rollouts.spans import Placeholder, WeightSpan
from replay.rollouts.support import Support

__all__ = ["Batch", "Experience", "Placeholder", "Sampling", "Support", "WeightSpan", "collate"]
