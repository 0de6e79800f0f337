"""Overlap sampling with training, under a bound on staleness."""

import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class RunAhead(AbstractContextManager["RunAhead[T]"], Generic[T]):
    """Hands out each step's rollouts, drawn from weights at most `max_staleness` steps old.

    The policy's version is the number of steps it has taken. With `max_staleness = k > 0`, weights are pushed every k
    steps, and the next k batches are sampled on a thread. With 0, every step pushes, then samples on the caller's.
    The schedule follows from step numbers alone, so it has no state to checkpoint and all ranks push together.

    Args:
        produce: samples this rank's rollouts for a step. Called in step order; it must run no collective.
        push: sends the policy to the sampler under the given version. Called while nothing is being sampled.
        steps: the length of the run. Nothing is sampled for later steps.
        wait: calls a function that blocks until rollouts are there. All ranks reach it together, so it is the place
            to share an error among them.
    """

    produce: Callable[[int], T]
    push: Callable[[int], None]
    _: KW_ONLY
    max_staleness: int
    steps: int
    wait: Callable[[Callable[[], T]], Any] = operator.call

    def __post_init__(self) -> None:
        self._version: int | None = None
        self._scheduled: dict[int, Future[T]] = {}
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sampler")

    def take(self, step: int) -> T:
        """Return the rollouts for `step`, counted from 0. Every rank calls this with the policy at version `step`."""
        if self.max_staleness == 0:
            self.sync(step)
            return self.wait(lambda: self.produce(step))
        if min(step + 1, self.steps - 1) not in self._scheduled:
            self.sync(step)
            for later in range(step, min(step + self.max_staleness + 1, self.steps)):
                if later not in self._scheduled:
                    self._scheduled[later] = self._worker.submit(self.produce, later)
        rollouts = self.wait(self._scheduled[step].result)
        del self._scheduled[step]
        return rollouts

    def sync(self, version: int) -> None:
        """Finish what is being sampled and push `version`. The sampler is then free until the next `take`."""
        # Weights never change under a sample: an engine that recomputes a paused request returns the routes of the
        # new weights beside the logprobs of the old.
        for batch in self._scheduled.values():
            self.wait(batch.result)
        if version != self._version:
            self.push(version)
            self._version = version

    def close(self) -> None:
        """Drop the batches that have not started. Closing the sampler ends the one that has."""
        self._worker.shutdown(wait=False, cancel_futures=True)

    def __exit__(self, *exception: object) -> None:
        self.close()
