"""What every source of rollouts hands to the loop."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from replay.metrics import Metrics
from replay.rollouts import Experience

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Episode:
    """An experience with the text that a reward reads: plain strings, or chat messages."""

    experience: Experience
    prompt: str | Messages
    completion: str | Messages
    columns: dict[str, Any]


@dataclass(frozen=True)
class Rollouts:
    """This rank's share of a step.

    Attributes:
        groups: rewarded experiences, by the group's number in the step. Numbers do not depend on the count of ranks.
    """

    groups: dict[int, list[Experience]]
    metrics: Metrics = field(default_factory=Metrics)


class Source(ABC):
    """Every rank calls each method. A `ReplayError` is raised on all ranks together."""

    @abstractmethod
    def take(self, step: int) -> Rollouts:
        """Rollouts for the policy that has taken `step` steps."""

    def evaluate(self, step: int) -> Metrics:
        """Held-out reward of the policy that has taken `step` steps, if it is due."""
        return Metrics()

    @abstractmethod
    def peek(self, step: int) -> list[Experience]:
        """Samples to measure mismatch on. Changes nothing about what `take` gives."""

    def close(self) -> None:  # noqa: B027 (a source that holds nothing need not override this)
        """Release threads and connections."""
