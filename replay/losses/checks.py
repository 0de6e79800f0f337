"""Checks of settings and shapes. None reads a tensor's values, so none waits for a device."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Annotated, Literal, get_args, get_origin

from torch import Tensor

from replay.errors import ReplayError

NonNegative = Annotated[float, "0 or more", lambda value: value >= 0]
Positive = Annotated[float, "above 0", lambda value: value > 0]
AboveOne = Annotated[float, "above 1", lambda value: value > 1]


@dataclass(frozen=True)
class Checked:
    """Settings that check their fields by annotation: a `Literal`, `bool` or one of the numbers above, or `| None`."""

    def __post_init__(self) -> None:
        owner = type(self).__name__
        for field in fields(self):
            kind, name, value = field.type, field.name, getattr(self, field.name)
            if type(None) in get_args(kind):
                if value is None:
                    continue
                kind = get_args(kind)[0]
            if get_origin(kind) is Literal:
                check_choice(f"{owner} {name}", value, get_args(kind))
            elif kind is bool and not isinstance(value, bool):
                raise ReplayError(f"{owner}: {name} must be true or false, but is {value!r}.")
            elif kind in (NonNegative, Positive, AboveOne):
                _, wanted, allows = get_args(kind)
                if isinstance(value, bool) or not (isinstance(value, int | float) and allows(value)):
                    raise ReplayError(f"{owner}: {name} must be a number, {wanted}, but is {value!r}.")
        low, high = getattr(self, "low", None), getattr(self, "high", None)
        if low is not None and high is not None and low > high:
            raise ReplayError(f"{owner}: low={low} is above high={high}. Swap them.")


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    close = get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ReplayError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices) or 'none'}.")


def check_tensor(name: str, value: Tensor, logprobs: Tensor, *, per_sequence: bool = False) -> None:
    """`value` is shaped like `logprobs`, or may hold one number per sequence, and is on the same device."""
    if not isinstance(value, Tensor):
        raise ReplayError(f"{name} must be a tensor, but is a {type(value).__name__}.")
    if logprobs.ndim != 2:
        raise ReplayError(f"logprobs must be [B, C], one per sampled token, but has shape {list(logprobs.shape)}.")
    sequences = logprobs.shape[0]
    if value.shape != logprobs.shape and not (per_sequence and value.shape in ((sequences,), (sequences, 1))):
        other = f", or [{sequences}]" if per_sequence else ""
        raise ReplayError(
            f"{name} has shape {list(value.shape)} but must be {list(logprobs.shape)} like logprobs{other}."
        )
    if value.device != logprobs.device:
        raise ReplayError(f"{name} is on {value.device} but logprobs is on {logprobs.device}. Move it there.")
