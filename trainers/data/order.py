"""The order in which a run goes through its data."""

from functools import lru_cache

import numpy as np

from replay.samplers import derive_seed
from trainers.config.schema import Config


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
