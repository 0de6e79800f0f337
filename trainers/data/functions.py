"""Finds the functions that a config names, and calls them so that they can neither hang the run nor end it."""

import asyncio
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from concurrent import futures
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from replay.errors import ReplayError, warn_once

# No launcher sends this one, and SIGALRM is left to the user's code, which often sets alarms of its own.
_SIGNAL = signal.SIGVTALRM
_GRACE_SECONDS = 1.0
_FAILURES = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)


class TimedOut(Exception):
    def __init__(self, seconds: float | None) -> None:
        super().__init__(f"no answer in {seconds} s, which is reward.timeout or rollout.environment_timeout")


class _Overdue(BaseException):
    """Not an `Exception`, which the user's code would catch."""


class UserFunction:
    """A reward or an environment. It is given only the keywords it takes, and may be `async`."""

    def __init__(self, reference: str, setting: str, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._warned: set[str] = set()
        self.reference = reference
        self.name = reference.rpartition(":")[2]
        self._function = find_function(reference, setting)
        parameters = inspect.signature(self._function).parameters.values()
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

    def call_each(self, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """The result of each call, or the exception that ended it, such as `TimedOut`. `async` calls overlap."""
        return _awaited([_within(self._timeout, partial(self._call, keywords)) for keywords in calls], self._timeout)

    def warn(self, what: str, consequence: str) -> None:
        """Warn once for each `consequence`, since an exception's text may differ from sample to sample."""
        if consequence not in self._warned:
            self._warned.add(consequence)
            warn_once(f"{self.reference} {what}. {consequence}")

    def _call(self, keywords: dict[str, Any]) -> Any:
        named = {name: keywords[key] for name in self.parameters if (key := _match(name, keywords))}
        result = self._function(**(keywords | named if self._takes_anything else named))
        return list(result) if isinstance(result, Iterator) else result


def _match(parameter: str, keywords: Collection[str]) -> str | None:
    """The keyword for a parameter. A spreadsheet's `Answer` column serves a function's `answer`."""
    if parameter in keywords:
        return parameter
    alike = [key for key in keywords if key.strip().lower() == parameter.lower()]
    return alike[0] if len(alike) == 1 else None


def find_function(reference: str, setting: str) -> Callable[..., Any]:
    """`package.module:function` or `path/to/file.py:function`. `setting` is the key to quote in errors."""
    home, _, name = reference.rpartition(":")
    is_module = all(part.isidentifier() for part in home.replace("-", "_").split("."))
    if not name or not (is_module or home.endswith(".py")):
        raise ReplayError(f"{setting} has {reference!r}. Write it as module:function or path/to/file.py:function.")
    try:
        module = _import(home)
    except (Exception, SystemExit) as error:
        raise ReplayError(f"{setting} has {reference!r}, but {home} cannot be imported: {error!r}") from None
    function = getattr(module, name, None)
    if not callable(function):
        raise ReplayError(f"{setting} has {reference!r}, but {home} has no function {name!r}.")
    return function


def _import(home: str) -> ModuleType:
    if not home.endswith(".py"):
        # `python -m trainers` finds modules in the working directory, and `python some/train.py` should too.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        return importlib.import_module(home)
    path = str(Path(home).resolve())
    if path not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(path, path)
        sys.modules[path] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[path])
        except BaseException:
            del sys.modules[path]
            raise
    return sys.modules[path]


def _within(seconds: float | None, call: Callable[[], Any]) -> Any:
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
