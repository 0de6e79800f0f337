"""The continuous schedule: groups are sampled independently, and a step trains on the oldest that have finished."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from replay.distributed import gather_json, own_share
from replay.metrics import Metrics
from trainers.config.schema import Config
from trainers.data.sources import Groups

Collected = tuple[Groups, Metrics]
# A group lasts as long as its longest sample, which is some three times its average one.
_GROUPS_OVER_REQUESTS = 3


@dataclass(eq=False)
class _Group:
    """`place` is the step and the number that the data's order gives it. No token of it is older than `version`."""

    place: tuple[int, int]
    version: int | None = None
    result: Future[Collected] = field(init=False)


class Buffer(AbstractContextManager["Buffer"]):
    """Keeps the sampler at work on up to `max_staleness + 1` steps' worth of groups, across pushes.

    A step overtakes a slow group as long as every group can still have its turn within `max_staleness`, and otherwise
    waits for it. So none grows too old and none is dropped, which would bias training against long samples.

    Args:
        collect: samples and rewards the named groups of a step. Many threads call it at once.
        push, wait: as for `RunAhead`, except that a push comes every step, while samples are under way.

    Attributes:
        taken: the places of all ranks' groups in the last step.
    """

    def __init__(
        self,
        collect: Callable[[int, list[int]], Collected],
        push: Callable[[int], None],
        config: Config,
        wait: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._collect, self._push, self._wait = collect, push, wait
        self._max_staleness, self._steps = config.sampler.max_staleness, config.steps
        self._numbers = own_share(config.rollout.groups)
        # A group that waited in the sampler's queue would only age, so it waits here.
        at_once = math.ceil(_GROUPS_OVER_REQUESTS * config.sampler.server.concurrency / config.rollout.group_size)
        self._workers = ThreadPoolExecutor(at_once, thread_name_prefix="sampler")
        self._groups: list[_Group] = []
        self._version: int | None = None
        self._next_step = 0
        self.taken: list[tuple[int, int]] = []

    def take(self, step: int) -> Collected:
        """A collective. This rank's groups for `step`, counted from 0, with the policy at version `step`."""
        self.sync(step)
        for later in range(max(step, self._next_step), min(step + self._max_staleness + 1, self._steps)):
            for number in self._numbers:
                self._groups.append(group := _Group((later, number)))
                group.result = self._workers.submit(self._play, group)
            self._next_step = later + 1
        chosen, metrics = self._wait(lambda: self._choose(step))
        self._groups = [group for group in self._groups if group not in chosen]
        self.taken = list(map(tuple, chain(*gather_json([group.place for group in chosen]))))
        groups: Groups = {}
        for number, group in zip(self._numbers, chosen, strict=True):
            collected, measured = group.result.result()
            (groups[number],) = collected.values()
            metrics += measured
        metrics += Metrics.sum("sampler/finished_groups", sum(group.result.done() for group in self._groups))
        metrics += Metrics.sum("sampler/running_groups", sum(group.result.running() for group in self._groups))
        return groups, metrics

    def sync(self, version: int) -> None:
        """A collective. Push `version`, unless the sampler has it."""
        if version != self._version:
            self._push(version)
            self._version = version

    def __exit__(self, *exception: object) -> None:
        """Drop the groups that have not started. Closing the sampler ends the others."""
        self._workers.shutdown(wait=False, cancel_futures=True)

    def _play(self, group: _Group) -> Collected:
        group.version = self._version
        return self._collect(group.place[0], [group.place[1]])

    def _choose(self, step: int) -> tuple[list[_Group], Metrics]:
        share, held_up = len(self._numbers), 0.0
        while True:
            versions = {group: step if group.version is None else group.version for group in self._groups}
            oldest_first = sorted(versions, key=versions.__getitem__)
            unfinished = {group.result for group in oldest_first if not group.result.done()}
            finished = [group for group in oldest_first if group.result not in unfinished]
            for group in finished:
                group.result.result()  # An error does not wait for its group's turn.
            chosen = finished[:share]
            ages = (
                step + 1 + turn // share - versions[group]
                for turn, group in enumerate(group for group in oldest_first if group not in chosen)
            )
            if len(chosen) == share and all(age <= self._max_staleness for age in ages):
                return chosen, Metrics.max("time/stragglers", held_up)
            began = time.perf_counter()
            wait(unfinished, return_when=FIRST_COMPLETED)
            held_up += (time.perf_counter() - began) * (len(chosen) == share)
