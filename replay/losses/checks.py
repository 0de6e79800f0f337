"""Checks of settings and shapes. None reads a tensor's values, so none waits for a device."""

from collections.abc import Collection
from difflib import get_close_matches

from torch import Tensor

from replay.errors import ReplayError


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    close = get_close_matches(str(value).lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ReplayError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(choices) or 'none'}.")


def check_numbers(part: object, *names: str, above: float | None = None, optional: bool = False) -> None:
    """Each named field is a number that is not negative, or is greater than `above` when that is given."""
    for name in names:
        value = getattr(part, name)
        if value is None and optional:
            continue
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if not (is_number and (value >= 0 if above is None else value > above)):
            wanted = "0 or more" if above is None else f"above {above}"
            raise ReplayError(f"{type(part).__name__}: {name} must be a number, {wanted}, but is {value!r}.")


def check_flags(part: object, *names: str) -> None:
    for name in names:
        if not isinstance(getattr(part, name), bool):
            raise ReplayError(f"{type(part).__name__}: {name} must be true or false, but is {getattr(part, name)!r}.")


def check_band(part: object, low: float | None, high: float | None) -> None:
    check_numbers(part, "low", optional=True)
    check_numbers(part, "high", above=0, optional=True)
    if low is not None and high is not None and low > high:
        raise ReplayError(f"{type(part).__name__}: low={low} is above high={high}. Swap them.")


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
