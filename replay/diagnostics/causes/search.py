"""Fit hypotheses to the sampler's logprobs, by stepwise selection under a penalised Cauchy likelihood.

A token whose log-odds are off by e costs log(1 + (e / scale)^2), where `scale` is the rounding noise. The heavy tail
keeps a flipped route or a token on the edge of a nucleus from deciding anything. A departure from the declared
settings must earn a fixed price, which luck cannot, and a price per token, which a negligible bias cannot however
many tokens there are.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replay.diagnostics.causes.hypothesis import AS_DECLARED, TEMPERATURES, Hypothesis, errors_under, log_odds, predict
from replay.diagnostics.causes.rounding import Rounding
from replay.diagnostics.causes.table import FILTERS, MAX_SHIFT, Table
from replay.diagnostics.routes import DECISIVE

# What an effect of two thirds of the rounding noise gains on each token.
_NOTICEABLE = 0.15
# With this many informative tokens, half of that gain is decisive.
ENOUGH_TOKENS = round(DECISIVE / (_NOTICEABLE / 2))
# Where kinds of logprob give the same values, the first of them is named.
KINDS_BY_PREFERENCE = ("processed", "raw", "tempered")
_SEARCHED_ROWS = 512
_REFINED_CANDIDATES = 3
_MOST_STEPS = 8
_HALVINGS = 7
_NEGLIGIBLE = 1.0
_TIES_AT_TOP_K = 0.15
# The mean cost of errors a little under three times the rounding noise.
_MISFIT = 1.6
# The gain on each token from halving its error.
_HALVED = 2 * math.log(2)
_MOST_ROUNDS = 4


class _Axis(NamedTuple):
    low: float
    high: float
    step: float
    is_logarithmic: bool
    grid: tuple[float, ...]


def _both_ways(*sizes: float) -> tuple[float, ...]:
    return tuple(sign * size for size in sizes for sign in (1, -1))


_FACTORS = tuple(map(math.exp, _both_ways(0.03, 0.08, 0.16, 0.28, 0.45, 0.7, 1.1, 1.7)))
_OFF = 1e7
_AXES = {
    "temperature": _Axis(0.02, 8.0, 0.08, True, _FACTORS),
    "temperature_factor": _Axis(0.1, 8.0, 0.08, True, _FACTORS),
    "logprob_divisor": _Axis(0.1, 8.0, 0.08, True, _FACTORS[4:]),
    "top_k": _Axis(1, _OFF, 0.25, True, (1, 2, 3, 5, 8, 12, 20, 32, 50, 75, 100, 200, 500, 2000, _OFF)),
    "top_p": _Axis(0.05, 1.0, 0.04, False, (0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.995, 1.0)),
    "min_p": _Axis(1e-6, 0.95, 0.4, True, (1e-6, 0.002, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.7)),
    "repetition_penalty": _Axis(0.2, 8.0, 0.04, True, (0.8, 0.95, 1.0, 1.02, 1.05, 1.1, 1.2, 1.3, 1.5, 2.0)),
    "presence_penalty": _Axis(-8.0, 8.0, 0.1, False, (0.0, *_both_ways(0.1, 0.3, 0.6, 1.0, 1.6))),
    "frequency_penalty": _Axis(-8.0, 8.0, 0.05, False, (0.0, *_both_ways(0.03, 0.1, 0.25, 0.5, 1.0))),
}
# A choice among two or three is cheaper than a fitted number, and wins where both say the same.
_RELATIVE_PRICE = {"kind": 0.75, "engine": 0.5}


def _costs(table: Table, hypothesis: Hypothesis, scale: float) -> Tensor:
    """[N] negative log-likelihoods, up to a constant. A token that a shift leaves without a logprob is off by 1."""
    gaps = log_odds(table.sampler_logprobs(hypothesis.shift or 0)) - log_odds(predict(table, hypothesis))
    return (gaps.nan_to_num(1.0).clamp(-1e3, 1e3) / scale).square().log1p()


class _Search:
    def __init__(self, table: Table, scale: float, price_per_token: float) -> None:
        rows = errors_under(table, AS_DECLARED).isfinite().nonzero().flatten()
        if len(rows) > _SEARCHED_ROWS:
            rows = rows[torch.linspace(0, len(rows) - 1, _SEARCHED_ROWS).long()]
        self._table, self._scale = table[rows], scale
        self._temperature = float(self._table.declared("temperature").median())
        self._price = max(DECISIVE, price_per_token * len(rows))
        self._cost = cache(self._total_cost)

    def fit(self) -> Hypothesis:
        best = self._descend(AS_DECLARED) if len(self._table) else AS_DECLARED
        if starts := self._fresh_starts(best):
            best = min(best, self._descend(self.prune(min(starts, key=self._objective))), key=self._objective)
        return best

    def prune(self, hypothesis: Hypothesis) -> Hypothesis:
        """Drop the departures that do not earn their price once the others are fitted without them."""
        while hypothesis.departures and len(self._table):
            smaller = [self._refine(hypothesis.changed(**{name: None})) for name in hypothesis.departures]
            best = min(*smaller, AS_DECLARED, key=self._objective)
            if self._objective(best) > self._objective(hypothesis):
                return hypothesis
            hypothesis = best
        return AS_DECLARED

    def _descend(self, best: Hypothesis) -> Hypothesis:
        """Add the most promising departure, refined along with those that are there, for as long as one pays."""
        for _ in range(_MOST_STEPS):
            if self._cost(best) < self._price / 2:
                break  # too little is left to pay for anything
            coarse = [self._best_of(best, changes) for changes in self._moves(best)]
            promising = [each for each in coarse if self._cost(each) < self._cost(best) - self._price / 4]
            refined = map(self._refine, sorted(promising, key=self._objective)[:_REFINED_CANDIDATES])
            step = self.prune(min(refined, key=self._objective, default=best))
            if self._objective(step) >= self._objective(best):
                break
            best = step
        return best

    def _fresh_starts(self, current: Hypothesis) -> list[Hypothesis]:
        """Fit temperature and the filters again in pairs, where more than rounding is left.

        They all sharpen the distribution, so one that is fitted alone takes on the others' work and blocks them.
        """
        is_stuck = {*TEMPERATURES, *FILTERS} & current.departures.keys() and self._cost(current) > len(self._table)
        if not is_stuck or self._follows_supports(current):
            return []
        grids = {name: _AXES[name].grid[1:-1] for name in FILTERS}
        grids["temperature"] = tuple(self._temperature * factor for factor in (0.3, 0.45, 0.6, 0.7, 0.85, 1, 1.2, 1.5))
        starts = []
        for pair in (*product(["temperature"], FILTERS), ("top_k", "top_p")):
            changes = [dict(zip(pair, values, strict=True)) for values in product(*(grids[name] for name in pair))]
            starts.append(self._refine(self._best_of(current.changed(**dict.fromkeys(FILTERS)), changes)))
        return starts

    def _best_of(self, current: Hypothesis, changes: list[dict[str, Any]]) -> Hypothesis:
        return min((current.changed(**change) for change in changes), key=self._objective)

    def _follows_supports(self, hypothesis: Hypothesis) -> bool:
        return bool(self._table.has_support.all()) and hypothesis.kind in (None, "processed")

    def _moves(self, current: Hypothesis) -> Iterator[list[dict[str, Any]]]:
        yield [{"kind": kind} for kind in KINDS_BY_PREFERENCE]
        yield [{"shift": int(shift)} for shift in _both_ways(*range(1, MAX_SHIFT + 1))]
        yield [{"engine": engine} for engine in ("vllm", "sglang")]
        yield [{"temperature": factor * self._temperature} for factor in _FACTORS]
        yield [{"repetition_penalty": value, "engine": "sglang"} for value in _AXES["repetition_penalty"].grid]
        skipped = {"temperature", *(FILTERS if self._follows_supports(current) else ())}
        if (self._table.declared("temperature") == self._temperature).all():
            skipped.add("temperature_factor")
        for name, axis in _AXES.items():
            if name not in skipped:
                yield [{name: value} for value in axis.grid]

    def _refine(self, best: Hypothesis) -> Hypothesis:
        """Pattern search. It also steps diagonally, because temperature and truncation can stand in for each other."""
        names = [name for name in best.departures if name in _AXES]
        directions = [{name: sign} for name in names for sign in (1, -1)]
        directions += [{one: a, other: b} for one, other in combinations(names, 2) for a in (1, -1) for b in (1, -1)]
        for halving in range(_HALVINGS):
            start = None
            while start != best:
                start = best
                for direction in directions:
                    step = _stepped(best, direction, 0.5**halving)
                    best = step if self._objective(step) < self._objective(best) - _NEGLIGIBLE else best
        # People choose round settings, so take the roundest value that fits as well.
        for name in names:
            values = [float(f"{getattr(best, name):.{digits}g}") for digits in (1, 2, 3, 4)]
            options = [best.changed(**{name: round(value) if name == "top_k" else value}) for value in values]
            limit = self._objective(best) + 2 * _NEGLIGIBLE
            best = next((each for each in options if self._objective(each) <= limit), options[-1])
        return best

    def _objective(self, hypothesis: Hypothesis) -> float:
        departures = sum(_RELATIVE_PRICE.get(name, 1) for name in hypothesis.departures)
        return self._cost(hypothesis) + self._price * departures

    def _total_cost(self, hypothesis: Hypothesis) -> float:
        if hypothesis.top_k is not None:
            # Ties among bf16 logits make a sampler keep a few more than its top-k.
            excess = hypothesis.top_k / self._table.declared("top_k") - 1
            if ((excess >= 0) & (excess < _TIES_AT_TOP_K)).all():
                return 1e30
        return float(_costs(self._table, hypothesis, self._scale).sum())


def _stepped(hypothesis: Hypothesis, direction: dict[str, int], size: float) -> Hypothesis:
    changes = {}
    for name, sign in direction.items():
        axis, value = _AXES[name], getattr(hypothesis, name)
        step = sign * size * axis.step
        value = min(max(value * math.exp(step) if axis.is_logarithmic else value + step, axis.low), axis.high)
        changes[name] = round(value) if name == "top_k" else value
    return hypothesis.changed(**changes)


def explain(table: Table, rounding: Rounding) -> dict[Hypothesis, list[int]]:
    """Fit hypotheses, and give the samples that each explains. A file may mix healthy samples with faulty ones."""
    distinct, accepted = table.distinct(), [AS_DECLARED]
    for _ in range(_MOST_ROUNDS):
        hypothesis, misfits = _fit(distinct, rounding)
        if hypothesis not in accepted:
            accepted.append(hypothesis)
        if len(misfits) in (0, len(distinct.sample.unique())):
            break
        distinct = distinct.of(misfits)
    totals = [torch.bincount(table.sample, _costs(table, each, rounding.untruncated_scale)) for each in accepted]
    samples = table.sample.unique()
    best = torch.stack(totals).argmin(dim=0)[samples]  # a tie goes to the declared settings
    return {accepted[index]: samples[best == index].tolist() for index in best.unique().tolist()}


def has_close_rival(table: Table, hypothesis: Hypothesis, rounding: Rounding) -> bool:
    """Whether other departures would be chosen at half the price per token, so that more tokens might choose them."""
    rival = _Search(table.distinct(), rounding.untruncated_scale, _NOTICEABLE / 2).fit()
    return rival.departures.keys() != hypothesis.departures.keys()


def _fit(table: Table, rounding: Rounding) -> tuple[Hypothesis, list[int]]:
    """Find the hypothesis that holds, and the samples that it leaves unexplained.

    It holds if it brings samples down to the rounding noise. Failing that, the weights differ as well, and then some
    wrong setting always fits a little better than the right one: each departure has to halve the error by itself,
    and the result has to beat two blind guesses: equal logits, and one logprob for every token.
    """
    scale = rounding.untruncated_scale
    hypothesis = _Search(table, scale, _NOTICEABLE).fit()
    misfits = _misfits(table, hypothesis, rounding)
    fitting = table.of(sorted(set(table.sample.tolist()) - set(misfits)))
    if hypothesis == AS_DECLARED or not misfits:
        return hypothesis, misfits
    if (confirmed := _Search(fitting, scale, _NOTICEABLE).prune(hypothesis)) != AS_DECLARED:
        # Those samples were chosen for fitting, and among many short ones some do by luck.
        choices = math.comb(len(table.sample.unique()), len(misfits))
        gain = _costs(fitting, AS_DECLARED, scale).sum() - _costs(fitting, confirmed, scale).sum()
        if gain >= DECISIVE + math.log(choices):
            return confirmed, misfits
    hypothesis = _Search(table, scale, _HALVED).prune(hypothesis)
    reported = log_odds(table.sampler_logprobs())
    blind = min(
        _costs(replace(table, logits=torch.zeros_like(table.logits)), hypothesis, scale).sum(),
        ((reported - reported.median()) / scale).square().log1p().sum(),
    )
    tokens = int(errors_under(table, hypothesis).isfinite().sum())
    if blind - _costs(table, hypothesis, scale).sum() < _HALVED * tokens + DECISIVE:
        hypothesis = AS_DECLARED
    return hypothesis, _misfits(table, hypothesis, rounding)


def _misfits(table: Table, hypothesis: Hypothesis, rounding: Rounding) -> list[int]:
    each = (errors_under(table, hypothesis) / rounding.scale(hypothesis)).square().log1p()
    excess = torch.bincount(table.sample, weights=(each - _MISFIT).nan_to_num(0.0))
    return (excess > 0).nonzero().flatten().tolist()


def fitted_kind(table: Table, hypothesis: Hypothesis, scale: float) -> str | None:
    """The kind of logprob that fits decisively better than every kind that predicts something else."""
    rows = table.distinct()
    hypotheses = {kind: hypothesis.changed(kind=kind) for kind in KINDS_BY_PREFERENCE}
    totals = {kind: float(_costs(rows, each, scale).sum()) for kind, each in hypotheses.items()}
    best = min(KINDS_BY_PREFERENCE, key=totals.__getitem__)
    predicted = predict(rows, hypotheses[best])
    rivals = [kind for kind, each in hypotheses.items() if not predict(rows, each).equal(predicted)]
    return best if all(totals[kind] - totals[best] >= DECISIVE for kind in rivals) else None
