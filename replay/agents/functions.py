"""Calls the user's functions so that they can neither hang the run nor end it."""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from replay.errors import ReplayError, warn_once

# No launcher sends this one, and SIGALRM is left to the user's code, which often sets alarms of its own.
_SIGNAL = signal.SIGVTALRM
_GRACE_SECONDS = 1.0
_FAILURES = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)
_USERS_LOOP = "user-functions"

_loops: dict[str, asyncio.AbstractEventLoop] = {}
os.register_at_fork(after_in_child=_loops.clear)  # Their threads stay behind.


class TimedOut(Exception):
    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"no answer in {seconds} s, which is reward.timeout or rollout.environment_timeout")


class _Overdue(BaseException):
    """Not an `Exception`, which the user's code would catch."""


class UserFunction:
    """A reward, an agent or a part of an environment. It is given only the keywords it takes, and may be `async`.

    `reference` is what messages call it, such as `module:function`.
    """

    def __init__(self, function: Callable[..., Any], reference: str) -> None:
        self.function = function
        self.reference = reference
        self.name = reference.rpartition(":")[2]
        self._warned: set[tuple[str, bool]] = set()
        parameters = inspect.signature(function).parameters.values()
        self.parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_anything = any(given.kind is given.VAR_KEYWORD for given in parameters)

    def check_keywords(self, available: Collection[str]) -> None:
        """Refuse now a function that every call would fail."""
        for name, given in self.parameters.items():
            if given.default is given.empty and _match(name, available) is None:
                raise ReplayError(
                    f"{self.reference} needs {name!r}, but the data has no such column. "
                    f"It can be given: {', '.join(sorted(available))}."
                )

    def given(self, keywords: dict[str, Any]) -> Callable[[], Any]:
        """The call with those of `keywords` that the function takes."""
        named = {name: keywords[key] for name in self.parameters if (key := _match(name, keywords))}
        return partial(self.function, **(keywords | named if self._takes_anything else named))

    def call_each(self, calls: Sequence[dict[str, Any]], timeout: float | None) -> list[Any]:
        """The result of each call, or the exception that ended it, such as `TimedOut`. `async` calls overlap."""
        return _awaited([within(timeout, self.given(keywords)) for keywords in calls], timeout)

    def warn(self, what: str, consequence: str) -> None:
        """Warn once for each `consequence`, and once more of time-outs. An exception's text may differ each time."""
        if (kind := (consequence, "TimedOut" in what)) not in self._warned:
            self._warned.add(kind)
            cure = " For code that needs the main thread, set rollout.lockstep=true." * ("main thread" in what)
            warn_once(f"{self.reference} {what}. {consequence}{cure}")


def _match(parameter: str, keywords: Collection[str]) -> str | None:
    """The keyword for a parameter. A spreadsheet's `Answer` column serves a function's `answer`."""
    if parameter in keywords:
        return parameter
    alike = [key for key in keywords if key.strip().lower() == parameter.lower()]
    return alike[0] if len(alike) == 1 else None


class Caller:
    """Makes one episode's calls, one at a time, and gives each one's result or the exception that ended it.

    Sync calls share a thread, since a database or a browser belongs to the thread that opened it. `setup` runs first
    on that thread. If `elsewhere` is given, they are handed to it instead.
    """

    def __init__(
        self,
        timeout: float | None,
        setup: Callable[[], object],
        elsewhere: Callable[[Callable[[], Any]], Awaitable[Any]] | None = None,
    ) -> None:
        self._timeout, self._setup, self._elsewhere = timeout, setup, elsewhere
        self._jobs: SimpleQueue[tuple[Callable[[], Any], futures.Future[Any]] | None] | None = None

    async def __call__(self, call: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(call):
            result = _outcome(call)
        elif self._elsewhere is not None:
            result = await self._elsewhere(partial(within, self._timeout, call))
        else:
            result = await self._on_thread(call)
        if not inspect.isawaitable(result):
            return result
        loop = event_loop(_USERS_LOOP)
        result = await self._in_time(asyncio.run_coroutine_threadsafe(_settle(result), loop))
        if isinstance(result, TimedOut):
            await asyncio.to_thread(_abandon_if_blocked, loop)
        return result

    def release(self) -> None:
        """Let the thread end when its call does. A later call gets a new one."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    async def _on_thread(self, call: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            # Not a pool's thread, which Python would wait for at exit.
            threading.Thread(target=self._work, args=(self._jobs,), name="episode", daemon=True).start()
        future: futures.Future[Any] = futures.Future()
        self._jobs.put((call, future))
        try:
            return await self._in_time(future)
        finally:
            if future.running():
                self.release()

    def _work(self, jobs: SimpleQueue[Any]) -> None:
        self._setup()
        for call, future in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                future.set_result(_outcome(call))

    async def _in_time(self, future: futures.Future[Any]) -> Any:
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            return TimedOut(self._timeout)


def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """The loop of that name, which runs on a thread for as long as the process does.

    All the user's coroutines share one, because an async client belongs to the loop that first used it.
    """
    if name not in _loops and _loops.setdefault(name, loop := asyncio.new_event_loop()) is loop:
        threading.Thread(target=_keep_running, args=(loop,), name=name, daemon=True).start()
    return _loops[name]


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    """A `sys.exit` in a task that the user's code started stops the loop too. Whoever awaits the task still gets it."""
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


def within(seconds: float | None, call: Callable[[], Any]) -> Any:
    """The outcome of `call`. It stays on the main thread, where it may use signals. Elsewhere it may be abandoned."""
    if seconds is None:
        return _outcome(call)
    if threading.current_thread() is threading.main_thread():
        return _interrupted_after(seconds, call)
    results: list[Any] = []
    thread = threading.Thread(target=lambda: results.append(_outcome(call)), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else TimedOut(seconds)


def _awaited(results: list[Any], seconds: float | None) -> list[Any]:
    """`results` with each awaitable replaced by its outcome."""
    pending = {
        number: asyncio.run_coroutine_threadsafe(_settle(result), event_loop(_USERS_LOOP))
        for number, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    try:
        done = futures.wait(pending.values(), seconds).done
    finally:
        for future in pending.values():
            future.cancel()
    if len(done) < len(pending):
        _abandon_if_blocked(event_loop(_USERS_LOOP))
    outcomes = {number: future.result() if future in done else TimedOut(seconds) for number, future in pending.items()}
    return [outcomes.get(number, result) for number, result in enumerate(results)]


def _abandon_if_blocked(loop: asyncio.AbstractEventLoop) -> None:
    """A coroutine that blocks without awaiting would make every later one time out."""
    answered = threading.Event()
    loop.call_soon_threadsafe(answered.set)
    if not answered.wait(_GRACE_SECONDS) and _loops.get(_USERS_LOOP) is loop:
        _loops.pop(_USERS_LOOP, None)


async def _settle(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except _FAILURES as error:
        return _as_exception(error)


def _outcome(call: Callable[[], Any]) -> Any:
    process = os.getpid()
    try:
        result = call()
        return list(result) if isinstance(result, Iterator) else result
    except _FAILURES as error:
        if os.getpid() != process:  # A forked child must not go on as a second trainer.
            os._exit(int(not isinstance(error, SystemExit) or bool(error.code)))
        return _as_exception(error)


def _as_exception(error: BaseException) -> Exception:
    return error if isinstance(error, Exception) else RuntimeError(repr(error))


def _interrupted_after(seconds: float, call: Callable[[], Any]) -> Any:
    ended, main, is_running, is_late = threading.Event(), threading.get_ident(), True, False

    def interrupt(*_: object) -> None:
        nonlocal is_late
        if is_running:
            is_late = True
            raise _Overdue

    def watch() -> None:
        wait = seconds
        while not ended.wait(wait):  # Again and again, since unwinding may wait too.
            signal.pthread_kill(main, _SIGNAL)
            wait = _GRACE_SECONDS

    previous, watcher = signal.signal(_SIGNAL, interrupt), threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        result = _outcome(call)
        is_running = False
    except _Overdue:
        pass
    finally:
        is_running = False
        ended.set()
        watcher.join()
        signal.signal(_SIGNAL, previous)
    return TimedOut(seconds) if is_late else result
