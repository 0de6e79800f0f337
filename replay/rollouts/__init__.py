"""Rollouts as data: decode an engine's responses, join turns, store them and batch them. No model is involved."""

from replay.rollouts.batch import Batch, collate
from replay.rollouts.decoder import Recorder, decode
from replay.rollouts.episodes import Episode
from replay.rollouts.experience import Experience, Placeholder, WeightSpan
from replay.rollouts.files.loading import load
from replay.rollouts.files.saved import save
from replay.rollouts.support import Support
from replay.rollouts.tensors import from_tensors
from replay.rollouts.turns import join
from replay.sampling import Sampling

__all__ = [
    "Batch",
    "Episode",
    "Experience",
    "Placeholder",
    "Recorder",
    "Sampling",
    "Support",
    "WeightSpan",
    "collate",
    "decode",
    "from_tensors",
    "join",
    "load",
    "save",
]
