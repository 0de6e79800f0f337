"""What the training loop asks of a source of rollouts."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from replay.metrics import Metrics
from replay.rollouts import Experience
from trainers.data.order import DataOrder

Messages = list[dict[str, Any]]
# Rewarded experiences, by the group's number in the step. Numbers do not depend on the count of ranks.
Groups = dict[int, list[Experience]]


@dataclass(frozen=True)
class Episode:
    """An experience with the text that a reward reads: plain strings, or chat messages."""

    experience: Experience
    prompt: str | Messages
    completion: str | Messages
    columns: dict[str, Any]


class Source(ABC):
    """Every rank calls each method and gets its own share. A `ReplayError` is raised on all ranks together."""

    order: DataOrder

    @abstractmethod
    def needs_weights(self, step: int) -> bool:
        """Whether to push and check the policy that has taken `step` steps."""

    def push(self, version: int) -> None:  # noqa: B027 (a recording has no sampler)
        """Finish what is being sampled, and send the policy to the sampler."""

    @abstractmethod
    def probe(self, version: int, count: int, max_new_tokens: int) -> list[Experience]:
        """Samples of the weights last pushed, to measure mismatch on. Does not change what `collect` gives."""

    @abstractmethod
    def collect(self, step: int) -> tuple[Groups, Metrics]:
        """The rollouts to train on in `step`, counted from 0."""

    def evaluate(self, step: int) -> Metrics:
        """Held-out reward of the weights last pushed."""
        return Metrics()

    def close(self) -> None:  # noqa: B027
        """Release threads and connections."""
