"""Find and call the functions that a config names as `module:function`."""

import asyncio
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

from replay.errors import ReplayError


class UserFunction:
    """A reward or an environment. It is given only the keywords it takes, and may be `async`."""

    def __init__(self, reference: str, setting: str) -> None:
        self.reference = reference
        self.name = reference.rpartition(":")[2]
        self._function = find_function(reference, setting)
        self._parameters = inspect.signature(self._function).parameters
        self._takes_anything = any(given.kind is given.VAR_KEYWORD for given in self._parameters.values())

    def check_keywords(self, available: Collection[str]) -> None:
        """Refuse now a function that every call would fail."""
        for name, given in self._parameters.items():
            required = given.default is given.empty and given.kind not in (given.VAR_KEYWORD, given.VAR_POSITIONAL)
            if required and name not in available:
                raise ReplayError(
                    f"{self.reference} needs {name!r}, but the data has no such column. "
                    f"It can be given: {', '.join(sorted(available))}."
                )

    def call_each(self, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """The result of each call, or the exception it raised. Calls to an `async` function overlap."""
        results = [self._call(keywords) for keywords in calls]
        if not any(map(inspect.isawaitable, results)):
            return results
        # A thread of its own, because this one may be running an event loop already, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, _await_all(results)).result()

    def _call(self, keywords: dict[str, Any]) -> Any:
        taken = {name: value for name, value in keywords.items() if self._takes_anything or name in self._parameters}
        try:
            return self._function(**taken)
        except Exception as error:
            return error


def find_function(reference: str, setting: str) -> Callable[..., Any]:
    """`package.module:function` or `path/to/file.py:function`. `setting` is the key to quote in errors."""
    home, _, name = reference.rpartition(":")
    is_module = all(part.isidentifier() for part in home.replace("-", "_").split("."))
    if not name or not (is_module or home.endswith(".py")):
        raise ReplayError(f"{setting} has {reference!r}. Write it as module:function or path/to/file.py:function.")
    try:
        module = _import(home)
    except (ImportError, OSError, SyntaxError) as error:
        raise ReplayError(f"{setting} has {reference!r}, but {home} cannot be imported: {error}") from None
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
        spec = importlib.util.spec_from_file_location(path, path)
        assert spec is not None and spec.loader is not None
        sys.modules[path] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[path])
        except BaseException:
            del sys.modules[path]
            raise
    return sys.modules[path]


async def _await_all(results: list[Any]) -> list[Any]:
    async def settle(result: Awaitable[Any] | Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    return await asyncio.gather(*map(settle, results), return_exceptions=True)
