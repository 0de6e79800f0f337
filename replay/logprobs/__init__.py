"""Logprobs over a recorded support or the full vocabulary, from logits or straight from the head's inputs."""

from replay.logprobs.adjustments import LogitAdjustments
from replay.logprobs.compute import linear_logprobs, token_logprobs
from replay.logprobs.results import Logprobs, Members
from replay.logprobs.sequences import SampledSequence
from replay.logprobs.truncation import Truncation

__all__ = [
    "LogitAdjustments",
    "Logprobs",
    "Members",
    "SampledSequence",
    "Truncation",
    "linear_logprobs",
    "token_logprobs",
]
