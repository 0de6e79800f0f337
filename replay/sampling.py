"""The settings that a sample was drawn with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from replay.errors import ReplayError
from replay.values import brief, integer

GREEDY_BELOW = 1e-5

_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number of at least 0", lambda value: value >= 0),
    "top_p": ("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("a number from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a number above 0", lambda value: value > 0),
    "presence_penalty": ("a finite number", lambda value: True),
    "frequency_penalty": ("a finite number", lambda value: True),
}


@dataclass(frozen=True)
class Sampling:
    """Every default is neutral. `top_k` of 0 or -1, the engines' spellings of "off", becomes None.

    `logit_bias` takes a mapping from token id to bias and holds sorted pairs, which keeps the settings hashable.
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    _: KW_ONLY
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | tuple[tuple[int, float], ...] = ()

    def __post_init__(self) -> None:
        for name, (expected, allowed) in _RANGES.items():
            value = getattr(self, name)
            if not (_is_finite_number(value) and allowed(value)):
                raise ReplayError(f"{name} must be {expected}, not {brief(value)}.")
            object.__setattr__(self, name, float(value))
        top_k = 0 if self.top_k is None else integer(self.top_k, "top_k", minimum=-1)
        object.__setattr__(self, "top_k", top_k if top_k > 0 else None)
        object.__setattr__(self, "logit_bias", _bias_pairs(self.logit_bias))

    @property
    def greedy(self) -> bool:
        """The draw had probability 1, whatever logprob the engine reported for it."""
        return self.temperature < GREEDY_BELOW

    @property
    def truncates(self) -> bool:
        """Some tokens could not be drawn: top-k, top-p or min-p is on."""
        return self.top_k is not None or self.top_p < 1 or self.min_p > 0

    @property
    def reweights(self) -> bool:
        """A penalty or a bias changed the odds among the tokens that could be drawn."""
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty or self.logit_bias)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and -1e300 < value < 1e300  # type: ignore[operator]


def _bias_pairs(logit_bias: Any) -> tuple[tuple[int, float], ...]:
    try:
        # JSON object keys are strings.
        biases = {int(token): float(bias) for token, bias in dict(logit_bias or ()).items()}
    except (TypeError, ValueError, OverflowError):
        raise ReplayError(f"logit_bias must map token ids to numbers, not {brief(logit_bias)}.") from None
    if not all(map(math.isfinite, biases.values())):
        raise ReplayError(f"logit_bias must hold finite numbers, not {brief(logit_bias)}.")
    return tuple(sorted((integer(token, "A logit_bias key"), bias) for token, bias in biases.items() if bias))
