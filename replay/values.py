"""Strict conversion of untrusted lists, arrays and tensors, and errors that say where the value came from."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError

MAX_ID = 2**31 - 1


@contextmanager
def located(where: str | None) -> Iterator[None]:
    """Put `where` in front of any `ReplayError` raised inside."""
    try:
        yield
    except ReplayError as error:
        if not where:
            raise
        raise ReplayError(f"{where}: {error}") from None


@contextmanager
def untrusted(what: str) -> Iterator[None]:
    """Report a structure that no specific check foresaw as bad data. The original error stays attached."""
    try:
        yield
    except ReplayError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise ReplayError(f"{what} is malformed ({type(error).__name__}: {str(error)[:200]}).") from error


def brief(value: Any) -> str:
    """A repr that stays short and printable whatever the payload holds."""
    return reprlib.repr(value)


def get(record: Any, name: str, default: Any = None) -> Any:
    """A key of a mapping or an attribute of an object. A null counts as absent."""
    value = record.get(name) if isinstance(record, Mapping) else getattr(record, name, None)
    return default if value is None else value


def first(*values: Any) -> Any:
    """The first value that is not None. `or` would also pass over 0, and fail on arrays."""
    return next((value for value in values if value is not None), None)


def expect(value: Any, kind: Any, name: str, expected: str) -> Any:
    """Return `value` if it is a `kind` or None."""
    if value is not None and not isinstance(value, kind):
        raise ReplayError(f"{name} must be {expected}, not {brief(value)}.")
    return value


def as_list(value: Any, name: str) -> list | tuple:
    return expect(value, list | tuple, name, "a list") or []


def as_mapping(value: Any, name: str) -> Mapping:
    return expect(value, Mapping, name, "an object") or {}


def integer(value: Any, name: str, minimum: int = 0) -> int:
    if isinstance(value, torch.Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) <= MAX_ID:
        raise ReplayError(f"{name} must be an integer from {minimum} to {MAX_ID}, not {brief(value)}.")
    return int(value)


def integers(values: Any, name: str, ndim: int = 1) -> np.ndarray:
    """An integer array in whatever width it came in. Nothing is rounded or wrapped."""
    result = _array(values, name, ndim)
    if result.size == 0:
        return np.zeros(result.shape, np.int64)
    # Among integers, numpy takes True for 1.
    if result.dtype.kind not in "iu" or (isinstance(values, list) and bool in set(map(type, values))):
        raise ReplayError(f"{name} must hold integers, not {brief(values)}.")
    return result


def token_ids(values: Any, name: str) -> np.ndarray:
    ids = integers(values, name)
    if ids.size and (ids.min() < 0 or ids.max() > MAX_ID):
        position = int(np.argmax((ids < 0) | (ids > MAX_ID)))
        raise ReplayError(
            f"{name} holds {ids[position]} at position {position}, which is no token id. "
            "The sample is corrupt: drop it or sample it again."
        )
    return ids.astype(np.int64, copy=False)


def floats(values: Any, name: str) -> np.ndarray:
    """A float32 vector with NaN for nulls. Only a float64 tensor keeps its precision, for reference computations."""
    if isinstance(values, list | tuple) and type(None) in set(map(type, values)):
        values = [np.nan if value is None else value for value in values]
    result = _array(values, name, 1)
    if result.size and result.dtype.kind not in "iuf":
        raise ReplayError(f"{name} must hold numbers, not {brief(values)}.")
    if isinstance(values, torch.Tensor) and values.dtype == torch.float64:
        return result
    with np.errstate(over="ignore"):
        return result.astype(np.float32, copy=False)


def flags(values: Any, name: str) -> np.ndarray:
    result = _array(values, name, 1)
    if result.dtype.kind not in "biuf" or not ((result == 0) | (result == 1)).all():
        raise ReplayError(f"{name} must hold only 0 and 1, or booleans, not {brief(values)}.")
    return result.astype(bool, copy=False)


def tensor(values: np.ndarray) -> torch.Tensor:
    """`values` as a tensor that shares its memory. Read-only memory, such as a mapped file's, is copied."""
    return torch.from_numpy(np.require(values, requirements=["C", "W", "A"]))


def any_tensor(values: Any, name: str) -> torch.Tensor:
    """A host tensor of any shape and numeric type."""
    if isinstance(values, torch.Tensor):
        return values.detach().cpu()
    result = _array(values, name, None)
    if result.dtype.kind not in "biuf":
        raise ReplayError(f"{name} must be a tensor, an array or a list of numbers, not {brief(values)}.")
    from_python_floats = result.dtype == np.float64 and not isinstance(values, np.ndarray)
    return tensor(result.astype(np.float32) if from_python_floats else result)


def _array(values: Any, name: str, ndim: int | None) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    elif isinstance(values, list | tuple) and _holds_text(values):
        raise ReplayError(f"{name} must hold numbers, not text: {brief(values)}.")
    try:
        result = np.asarray(values)
    except (ValueError, TypeError, OverflowError):
        raise ReplayError(f"{name} must be a regular array of numbers, not {brief(values)}.") from None
    if ndim is not None and result.ndim != ndim:
        found = f"shape {list(result.shape)}" if result.ndim else brief(values)
        raise ReplayError(f"{name} must be an array of {ndim} dimension{'s' * (ndim > 1)}, not {found}.")
    return result


def _holds_text(values: list | tuple) -> bool:
    """Whether any element is text. numpy would widen them all to the longest, which can take gigabytes."""
    level: Any = values
    for _ in range(8):
        types = set(map(type, level))
        if types & {str, bytes}:
            return True
        if not types & {list, tuple}:
            break
        level = [item for row in level if isinstance(row, list | tuple) for item in row]
    return False
