"""Runs episodes as independent tasks, and brings their requests to the sampler."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Literal, NamedTuple, TypeVar

from replay.agents.functions import event_loop
from replay.errors import ReplayError
from replay.rollouts import Experience
from replay.samplers import Request, Sampler

T = TypeVar("T")
Pace = Literal["alone", "gathered", "lockstep"]

# A batch takes as long for one sequence as for many, so it waits while requests keep coming: for a pause of this share
# of the last batch's time, and for ten such pauses at most.
_PAUSE_SHARE, _LEAST_PAUSE_SECONDS, _MOST_PAUSES = 0.05, 0.01, 10
_CLEAN_UP_SECONDS = 2.0


class _Waiting(NamedTuple):
    place: int
    request: Request
    result: Future[Experience | None]


class Driver:
    """The tasks live on a loop that runs none of the user's code, so nothing can keep a time-out from firing.

    Any number of threads may call `run` at once.

    Args:
        pace: "alone" sends each request at once, as a server wants. "gathered" draws those that are waiting as one
            batch, on a thread that called `run`: only the main thread gets CUDA graphs and signals. "lockstep" also
            waits for a request from every episode, so that timing decides nothing.
        concurrency: the most episodes that are under way together.
    """

    def __init__(self, sampler: Sampler, pace: Pace, concurrency: int | None = None) -> None:
        self.sampler, self.pace = sampler, pace
        self.loop = event_loop("episodes")
        self._concurrency = concurrency or math.inf
        self._slots = asyncio.Semaphore(concurrency) if concurrency else nullcontext()
        self._changed, self._drawing = threading.Condition(), threading.Lock()
        self._arriving: list[_Waiting] = []
        self._requests: list[_Waiting] = []
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._running: set[Future[Any]] = set()
        self._playing, self._pause, self._closed = 0, _LEAST_PAUSE_SECONDS, False

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """The result of `work`. If this thread is interrupted, the work is cancelled and has a moment to clean up."""
        ended = threading.Event()

        async def watched() -> T:
            try:
                return await work
            finally:
                with self._changed:
                    ended.set()
                    self._changed.notify_all()

        future = asyncio.run_coroutine_threadsafe(watched(), self.loop)
        try:
            self._running.add(future)
            self._serve(lambda: ended.is_set() or self._closed)
            if self._closed:
                future.cancel()
            return future.result()
        except CancelledError:
            raise ReplayError("The sampler was closed.") from None
        finally:
            future.cancel()
            self._running.discard(future)
            self._serve(ended.is_set, time.monotonic() + _CLEAN_UP_SECONDS, draws=False)

    def close(self) -> None:
        """End every `run`, from any thread, and wait a moment for the episodes to clean up."""
        for future in list(self._running):
            future.cancel()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._playing, _CLEAN_UP_SECONDS)

    @asynccontextmanager
    async def playing(self) -> AsyncIterator[None]:
        """Wait for an episode's turn to begin. A batch that has a request from each one need not wait for more."""
        self._playing += 1
        try:
            async with self._slots:
                yield
        finally:
            with self._changed:
                self._playing -= 1
                self._changed.notify_all()

    async def sample(self, request: Request, place: int) -> Experience | None:
        """A batch is ordered by `place`, since the order of arrival would change the rounding."""
        if self.pace == "alone":
            return await self.sampler.sample(request)
        if not self._arriving:  # Tasks that start together share a batch, whatever the timing.
            self.loop.call_soon(self._hand_over)
        self._arriving.append(waiting := _Waiting(place, request, Future()))
        return await asyncio.wrap_future(waiting.result)

    async def call(self, function: Callable[[], T]) -> T:
        """Call `function`, which raises nothing, on a thread that called `run`."""
        future: Future[T] = Future()
        with self._changed:
            self._calls.append((function, future))
            self._changed.notify_all()
        return await asyncio.wrap_future(future)

    def _hand_over(self) -> None:
        with self._changed:
            self._requests += self._arriving
            self._changed.notify_all()
        self._arriving = []

    def _serve(self, is_over: Callable[[], bool], deadline: float = math.inf, draws: bool = True) -> None:
        while not is_over() and (left := deadline - time.monotonic()) > 0:
            with self._changed:
                self._changed.wait_for(lambda: is_over() or self._calls or (draws and self._requests), min(left, 60))
                call = self._calls.popleft() if self._calls else None
            if call is not None and call[1].set_running_or_notify_cancel():
                call[1].set_result(call[0]())
            elif call is None and draws and self._requests:
                with self._drawing:
                    self._draw(self._gather())

    def _gather(self) -> list[_Waiting]:
        def is_complete() -> bool:
            return not 0 < len(self._requests) < min(self._playing, self._concurrency)

        def is_called_away() -> bool:
            return bool(self._calls) or self._closed

        with self._changed:
            if self.pace == "lockstep":
                self._changed.wait_for(lambda: is_complete() or is_called_away())
            deadline = time.monotonic() + _MOST_PAUSES * self._pause
            while not (is_complete() or is_called_away()) and time.monotonic() < deadline:
                if not self._changed.wait(self._pause):
                    break
            if is_called_away():
                return []
            batch, self._requests = sorted(self._requests, key=lambda each: each.place), []
        return [each for each in batch if each.result.set_running_or_notify_cancel()]

    def _draw(self, batch: list[_Waiting]) -> None:
        if not batch:
            return
        began = time.monotonic()
        try:
            results = self.sampler.generate([each.request for each in batch])
        except Exception as error:
            for each in batch:
                each.result.set_exception(error)
            return
        self._pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_SHARE * (time.monotonic() - began))
        for each, result in zip(batch, results, strict=True):
            each.result.set_result(result)
