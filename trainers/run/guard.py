"""Runs a user's code so that it can neither hang the run nor end it. A failure comes back as an exception object."""

import asyncio
import inspect
import os
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent import futures
from functools import cache
from typing import Any

# No launcher sends this one, and SIGALRM is left to the user's code, which often sets alarms of its own.
_SIGNAL = signal.SIGVTALRM
_GRACE_SECONDS = 1.0
_FAILURES = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)


class TimedOut(Exception):
    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"no answer in {seconds} s, which is reward.timeout or rollout.environment_timeout")


class _Overdue(BaseException):
    """Not an `Exception`, which the user's code would catch."""


def within(seconds: float | None, call: Callable[[], Any]) -> Any:
    """The result of `call`. On the main thread it runs there, where it may use signals; elsewhere it is left behind."""
    if seconds is None:
        return _outcome(call)
    if threading.current_thread() is threading.main_thread():
        return _interrupted_after(seconds, call)
    results: list[Any] = []
    thread = threading.Thread(target=lambda: results.append(_outcome(call)), daemon=True)
    thread.start()
    thread.join(seconds)
    return results[0] if results else TimedOut(seconds)


def awaited(results: list[Any], seconds: float | None) -> list[Any]:
    """`results` with each awaitable replaced by its outcome."""
    pending = {
        number: asyncio.run_coroutine_threadsafe(_settle(result), _event_loop())
        for number, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    try:
        done = futures.wait(pending.values(), seconds).done
    finally:
        for future in pending.values():
            future.cancel()
    if len(done) < len(pending):
        ping = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop())
        if not futures.wait([ping], _GRACE_SECONDS).done:  # A call blocks the loop without awaiting.
            _event_loop.cache_clear()
    outcomes = {number: future.result() if future in done else TimedOut(seconds) for number, future in pending.items()}
    return [outcomes.get(number, result) for number, result in enumerate(results)]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, because an async client belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-functions", daemon=True).start()
    return loop


async def _settle(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except _FAILURES as error:
        return _as_exception(error)


def _outcome(call: Callable[[], Any]) -> Any:
    process = os.getpid()
    try:
        return call()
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
