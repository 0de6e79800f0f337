"""Checks of settings and shapes. None reads a tensor's values, so none waits for a device."""

from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

from torch import Tensor

from replay.errors import ReplayError

NonNegative = Annotated[float, "a number, 0 or more", lambda value: _is_number(value) and value >= 0]
Positive = Annotated[float, "a number, above 0", lambda value: _is_number(value) and value > 0]
AboveOne = Annotated[float, "a number, above 1", lambda value: _is_number(value) and value > 1]
# A field's name, whether it may be None, and its choices or else the words and the test for what it takes.
_Rule = tuple[str, bool, tuple[str, ...] | str, Any]


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _rule(name: str, kind: Any) -> _Rule | None:
    if is_optional := type(None) in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return name, is_optional, get_args(kind), None
    if kind is bool:
        return name, is_optional, "true or false", lambda value: isinstance(value, bool)
    if kind not in (NonNegative, Positive, AboveOne):
        return None
    _, words, test = get_args(kind)
    return name, is_optional, words, test


@dataclass(frozen=True)
class Checked:
    """Settings that check their fields by annotation: a `Literal`, `bool` or one of the numbers above, or `| None`."""

    _rules: ClassVar[tuple[_Rule, ...]] = ()

    def __init_subclass__(cls) -> None:
        # Read here, because torch.compile cannot trace annotations and a recipe may be built in compiled code.
        rules = (_rule(name, kind) for name, kind in get_annotations(cls).items())
        cls._rules += tuple(rule for rule in rules if rule)

    def __post_init__(self) -> None:
        owner = type(self).__name__
        for name, is_optional, wanted, allows in self._rules:
            value = getattr(self, name)
            if value is None and is_optional:
                continue
            if isinstance(wanted, tuple):
                check_choice(f"{owner} {name}", value, wanted)
            elif not allows(value):
                raise ReplayError(f"{owner}: {name} must be {wanted}, but is {value!r}.")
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
        raise ReplayError(
            f"logprobs must be [B, C], one per sampled token, but has shape {list(logprobs.shape)}. Packed tensors "
            "need cu_seqlens."
        )
    sequences = logprobs.shape[0]
    if value.shape != logprobs.shape and not (per_sequence and value.shape in ((sequences,), (sequences, 1))):
        other = f", or [{sequences}]" if per_sequence else ""
        raise ReplayError(
            f"{name} has shape {list(value.shape)} but must be {list(logprobs.shape)} like logprobs{other}."
        )
    if value.device != logprobs.device:
        raise ReplayError(f"{name} is on {value.device} but logprobs is on {logprobs.device}. Move it there.")
