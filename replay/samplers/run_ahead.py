"""Overlap sampling with training, under a bound on staleness."""

import operator
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class RunAhead(Generic[T]):
    """Hands out each step's rollouts, drawn from weights at most `max_staleness` steps old.

    The policy's version is the number of steps it has taken. With `max_staleness = k > 0`, weights are pushed every k
    steps, and the next k batches are sampled on a thread while the trainer works through the previous ones. With 0,
    every step pushes and then samples on the calling thread.

    The schedule follows from step numbers alone. It has no state to checkpoint, the bound holds after a resume, and
    all ranks push at the same steps.

    Args:
        produce: samples this rank's rollouts for a step. Called in step order; it must run no collective.
        push: sends the policy to the sampler under the given version. Called while nothing is being sampled.
        steps: the length of the run. Nothing is sampled for later steps.
        wait: calls a function that blocks until rollouts are there. All ranks reach it together, so it is the place
            to share an error among them.
    """

    def __init__(
        self,
        produce: Callable[[int], T],
        push: Callable[[int], None],
        *,
        max_staleness: int,
        steps: int,
        wait: Callable[[Callable[[], T]], Any] = operator.call,
    ) -> None:
        self._wait = wait
        self._produce = produce
        self._push = push
        self._max_staleness = max_staleness
        self._steps = steps
        self._version: int | None = None
        self._scheduled: dict[int, Future[T]] = {}
        self._worker = ThreadPoolExecutor(max_workers=1, thread_name_prefix="sampler")

    def take(self, step: int) -> T:
        """Return the rollouts for `step`, counted from 0. Every rank calls this with the policy at version `step`."""
        if self._max_staleness == 0:
            self.sync(step)
            return self._wait(lambda: self._produce(step))
        if min(step + 1, self._steps - 1) not in self._scheduled:
            self.sync(step)
            for later in range(step, min(step + self._max_staleness + 1, self._steps)):
                if later not in self._scheduled:
                    self._scheduled[later] = self._worker.submit(self._produce, later)
        rollouts = self._wait(self._scheduled[step].result)
        del self._scheduled[step]
        return rollouts

    def sync(self, version: int) -> None:
        """Finish what is being sampled and push `version`. The sampler is then free until the next `take`."""
        # Weights never change under a sample: an engine that recomputes a paused request returns the routes of the
        # new weights beside the logprobs of the old.
        for batch in self._scheduled.values():
            self._wait(batch.result)
        if version != self._version:
            self._push(version)
            self._version = version

    def close(self) -> None:
        """Drop the batches that have not started. Closing the sampler ends the one that has."""
        self._worker.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
