"""Find and call the functions that a config names as `module:function`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from replay.errors import ReplayError
from trainers.run.guard import awaited, within


class UserFunction:
    """A reward or an environment. It is given only the keywords it takes, and may be `async`."""

    def __init__(self, reference: str, setting: str, timeout: float | None = None) -> None:
        self._timeout = timeout
        self.reference = reference
        self.name = reference.rpartition(":")[2]
        self._function = find_function(reference, setting)
        parameters = inspect.signature(self._function).parameters.values()
        self._parameters = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_anything = any(given.kind is given.VAR_KEYWORD for given in parameters)

    def check_keywords(self, available: Collection[str]) -> None:
        """Refuse now a function that every call would fail."""
        for name, given in self._parameters.items():
            if given.default is given.empty and _match(name, available) is None:
                raise ReplayError(
                    f"{self.reference} needs {name!r}, but the data has no such column. "
                    f"It can be given: {', '.join(sorted(available))}."
                )

    def asks_for(self, keyword: str) -> bool:
        return keyword in self._parameters

    def call_each(self, calls: Sequence[dict[str, Any]]) -> list[Any]:
        """The result of each call, or the exception that ended it, such as `TimedOut`. `async` calls overlap."""
        return awaited([within(self._timeout, partial(self._call, keywords)) for keywords in calls], self._timeout)

    def _call(self, keywords: dict[str, Any]) -> Any:
        named = {name: keywords[key] for name in self._parameters if (key := _match(name, keywords))}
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
        spec = importlib.util.spec_from_file_location(path, path)
        assert spec is not None and spec.loader is not None
        sys.modules[path] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[path])
        except BaseException:
            del sys.modules[path]
            raise
    return sys.modules[path]
