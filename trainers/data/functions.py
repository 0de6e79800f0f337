"""Finds the functions that a config names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from replay.agents.functions import UserFunction
from replay.errors import ReplayError


def user_function(reference: str, setting: str) -> UserFunction:
    return UserFunction(find_function(reference, setting), reference)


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
