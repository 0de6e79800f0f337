"""Logprobs over a recorded support or the full vocabulary, from logits or straight from the head's inputs."""

from replay.logprobs.compute import linear_logprobs, token_logprobs
from replay.logprobs.scorer import Logprobs, Members
from replay.logprobs.shaping import LogitAdjustments, SampledSequence, Truncation

__all__ = [
    "LogitAdjustments",
    "Logprobs",
    "Members",
    "SampledSequence",
    "Truncation",
    "linear_logprobs",
    "token_logprobs",
]
