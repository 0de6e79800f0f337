"""What the training loop asks of a source of rollouts, and the order in which a source goes through its data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from replay.metrics import Metrics
from replay.rollouts import Experience
from replay.samplers import derive_seed
from trainers.config.schema import Config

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


class DataOrder:
    """Endless passes over `size` items. The item is a function of the position, so only the position is saved.

    Args:
        first_step, first_position: where this process takes the run up.
    """

    def __init__(self, size: int, config: Config, first_step: int, first_position: int) -> None:
        self.size = size
        self._seed = config.seed
        self._shuffle = config.data.shuffle
        self._per_step = config.rollout.groups
        self._origin = first_position - first_step * self._per_step

    def item(self, step: int, group: int) -> int:
        epoch, offset = divmod(self._origin + step * self._per_step + group, self.size)
        return int(_permutation(self.size, self._seed, epoch)[offset]) if self._shuffle else offset

    def spare(self, *purpose: int | str) -> int:
        """An item drawn at random, outside the order."""
        return derive_seed(self._seed, *purpose) % self.size


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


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
