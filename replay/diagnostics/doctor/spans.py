"""A scan for stretches of tokens on which the routers disagree with the record far more than elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# In nats. One token can give at most _MOST_PER_TOKEN, so a span has six tokens or more.
_DECISIVE = 22.0
_TENTATIVE = 8.0
_MOST_PER_TOKEN = 4.0
# A token that sits near a tie in one layer tends to in the next, so its layers count as at most this many trials.
_INDEPENDENT_LAYERS = 8
# How much higher the log-odds of a disagreement are inside a span, from stale routes to unrelated ones.
_CONTRASTS = (2.0, 3.5, 5.0, 7.0)
_BASELINE_RANGE = (0.02, 0.5)
_LAST_TOKENS = 4
_UNRELATED_RATE = 0.75


@dataclass(frozen=True)
class Span:
    """Positions `start` to `end`, the end excluded.

    Attributes:
        rate, baseline: the share of (token, layer) pairs that disagree, inside it and in the rest of the data.
        is_local: the same sample goes on to agree again, so the weights that sampled it are not to blame.
    """

    sample: int
    start: int
    end: int
    rate: float
    baseline: float
    is_local: bool

    @property
    def is_unrelated(self) -> bool:
        return self.rate >= _UNRELATED_RATE


@dataclass(frozen=True)
class Disagreements:
    """For each position of one sample: how many layers disagree, out of how many that were recorded."""

    differing: np.ndarray
    recorded: np.ndarray
    prompt_length: int

    @staticmethod
    def of(unforced_misses: Tensor, forced_disagreement: Tensor, prompt_length: int) -> "Disagreements":
        """The lower of two counts, because each has false alarms that the other lacks.

        Left to itself, a router that flips once changes the layers above. Forced onto wrong routes, the model passes
        wrong states on to later tokens.
        """
        differing = (unforced_misses > 0).sum(dim=1).minimum(forced_disagreement.sum(dim=1))
        return Disagreements(differing.numpy(), unforced_misses.isfinite().sum(dim=1).numpy(), prompt_length)


def find_spans(samples: Mapping[int, Disagreements]) -> list[Span]:
    # A stale cache spoils prompts and a lagging capture completions; the cleaner of the two shows what is normal.
    in_prompt = {sample: np.arange(len(each.recorded)) < each.prompt_length for sample, each in samples.items()}
    baseline = min(_baseline(samples, in_prompt), _baseline(samples, {key: ~each for key, each in in_prompt.items()}))
    outside = {sample: _outside(each, _scan(each, baseline, _TENTATIVE)) for sample, each in samples.items()}
    baseline = _baseline(samples, outside)

    spans = []
    for sample, each in samples.items():
        found = _scan(each, baseline, _DECISIVE)
        rest = _outside(each, found)
        for start, end in found:
            rate = _rate(each, slice(start, end))
            stands_out = _log_odds(rate) - _log_odds(_rate(each, rest)) >= _CONTRASTS[0]
            is_local = bool(stands_out and each.recorded[rest & (np.arange(len(rest)) >= end)].size >= _LAST_TOKENS)
            spans.append(Span(sample, start, end, rate, baseline, is_local and bool(rest[-_LAST_TOKENS:].all())))
    return spans


def _scan(sample: Disagreements, baseline: float, threshold: float) -> list[tuple[int, int]]:
    """The disjoint stretches whose log-likelihood ratio passes the threshold, in order."""
    found: list[tuple[int, int]] = []
    rates = [1 / (1 + np.exp(-_log_odds(baseline) - contrast)) for contrast in _CONTRASTS]
    while True:
        free = _outside(sample, found)
        evidence, start, end = max(_best_stretch(sample, free, baseline, rate) for rate in rates)
        if evidence < threshold:
            return sorted(found)
        # The rate that it really has places its edges more sharply than the one that found it.
        rate = float(np.clip(_rate(sample, slice(start, end)), rates[0], 0.99))
        free[:start] = free[end:] = False
        found.append(_best_stretch(sample, free, baseline, rate)[1:])


def _best_stretch(sample: Disagreements, free: np.ndarray, baseline: float, rate: float) -> tuple[float, int, int]:
    agreeing = sample.recorded - sample.differing
    evidence = sample.differing * np.log(rate / baseline) + agreeing * np.log((1 - rate) / (1 - baseline))
    evidence = np.minimum(evidence * np.minimum(1, _INDEPENDENT_LAYERS / sample.recorded.clip(1)), _MOST_PER_TOKEN)
    # A slight cost for unrecorded positions keeps them off a stretch's ends.
    totals = np.concatenate([[0.0], np.where(free, evidence - 1e-6, -1e9).cumsum()])
    end = int((totals[1:] - np.minimum.accumulate(totals)[:-1]).argmax()) + 1
    start = int(totals[:end].argmin())
    return float(totals[end] - totals[start]), start, end


def _outside(sample: Disagreements, stretches: list[tuple[int, int]]) -> np.ndarray:
    outside = np.ones(len(sample.recorded), dtype=bool)
    for start, end in stretches:
        outside[start:end] = False
    return outside


def _rate(sample: Disagreements, positions: slice | np.ndarray) -> float:
    return float(sample.differing[positions].sum() / max(sample.recorded[positions].sum(), 1))


def _baseline(samples: Mapping[int, Disagreements], positions: Mapping[int, np.ndarray]) -> float:
    """Few positions give a cautiously high rate."""
    differing = sum(each.differing[positions[sample]].sum() for sample, each in samples.items())
    recorded = sum(each.recorded[positions[sample]].sum() for sample, each in samples.items())
    return float(np.clip((differing + 2) / (recorded + 4), *_BASELINE_RANGE))


def _log_odds(rate: float) -> float:
    rate = min(max(rate, 1e-3), 1 - 1e-3)
    return float(np.log(rate / (1 - rate)))
