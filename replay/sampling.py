"""The sampling settings, and the rules by which they change the logits. Sampler and trainer both call these.

The order is `penalised`, then division by the temperature, then everything below `lowest_kept` is dropped.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.transfer import to_device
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
    """The settings that a sample was drawn with. Every default is neutral.

    `top_k` of 0 or -1, the engines' spellings of "off", becomes None.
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


def penalised(
    logits: Tensor,
    times_generated: Tensor,
    in_prompt: Tensor,
    *,
    bias: Tensor,
    repetition: float | Tensor,
    frequency: float | Tensor,
    presence: float | Tensor,
    from_sglang: Tensor | None = None,
) -> Tensor:
    """Apply the logit bias and the three penalties. Every tensor broadcasts to `logits`, and nothing waits for a GPU.

    | Engine | Order | Repetition penalty covers |
    |---|---|---|
    | vLLM | bias, repetition, frequency and presence | prompt and output |
    | SGLang | frequency and presence, repetition, bias | output |

    `times_generated` and `in_prompt` say how often the current request has generated each logit's id, and whether its
    prompt holds it. vLLM's rules apply except where `from_sglang` is set.
    """
    generated = times_generated > 0
    penalty = -frequency * times_generated.to(logits.dtype) - presence * generated.to(logits.dtype)
    first, last = bias, penalty
    if from_sglang is not None:
        first, last = torch.where(from_sglang, penalty, bias), torch.where(from_sglang, bias, penalty)
        in_prompt = in_prompt & ~from_sglang
    logits = logits + first
    damped = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(generated | in_prompt, damped, logits) + last


def lowest_kept(
    logits: Tensor,
    top_k: int | np.ndarray | None,
    top_p: float | np.ndarray,
    min_p: float | np.ndarray,
    from_sglang: bool | np.ndarray = False,
) -> Tensor:
    """The cut-off `[rows, 1]` of top-k, top-p and min-p: they keep `logits >= cut-off`, so ties are all kept.

    vLLM applies min-p, then top-k, then top-p to the renormalised remainder. SGLang measures all three on the whole
    distribution and intersects them.

    `logits [rows, V]` are already divided by the temperature. Each setting is one number, or a host array of one per
    row; a `top_k` of 0 or None is off. With numbers, as in a decoding step, nothing is copied to or from the device.
    The cost is one `topk` of the largest `top_k`, which is a full sort only for top-p without top-k, and for top-p one
    sum over the vocabulary. More than `top_k` ids can tie at the cut-off, so compare all of `logits` with it.
    """
    top_k, top_p, min_p = np.asarray(0 if top_k is None else top_k), np.asarray(top_p), np.asarray(min_p)

    def column(setting: Any) -> Any:
        return to_device(setting, logits.device)[:, None] if np.ndim(setting) else np.asarray(setting).item()

    ranks = np.where(top_k > 0, top_k, np.where(top_p < 1, logits.shape[1], 1)).clip(max=logits.shape[1])
    # The last column stands for a filter that drops nothing.
    ranked = torch.nn.functional.pad(logits.topk(int(ranks.max())).values, (0, 1), value=-torch.inf)
    peak, kth = ranked[:, :1], np.where(top_k > 0, ranks, ranked.shape[1]) - 1
    lowest = ranked.gather(1, column(kth)) if kth.ndim else ranked[:, int(kth), None]
    if min_p.any():
        with np.errstate(divide="ignore"):
            lowest = lowest.maximum((peak + column(np.log(min_p))).to(logits.dtype))
    if (top_p < 1).any():
        counted = logits >= lowest
        if np.any(from_sglang):
            counted |= column(from_sglang)
        total = (logits - peak).exp_().mul_(counted).sum(1, keepdim=True)
        mass = ((ranked[:, :-1] - peak).exp() / total).cumsum(1, dtype=torch.float64)
        # Where the mass before a token equals top-p exactly, SGLang keeps that token and vLLM does not.
        enough = np.where(top_p < 1, np.where(from_sglang, np.nextafter(top_p, 2), top_p), np.inf)
        lowest = lowest.maximum(ranked.gather(1, (mass < column(enough)).sum(1, keepdim=True)))
    return lowest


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
