"""Which hypothesis holds for which samples. A file may mix healthy samples with faulty ones."""

import math
from dataclasses import dataclass, replace

import torch

from replay.diagnostics.doctor.hypothesis import AS_DECLARED, Hypothesis, errors_under
from replay.diagnostics.doctor.rounding import Rounding
from replay.diagnostics.doctor.search import DECISIVE, NOTICEABLE, Search, costs
from replay.diagnostics.doctor.table import Table

# The mean cost of errors a little under three times the rounding noise.
_MISFIT = 1.6
# The gain on each token from halving its error.
_HALVED = 2 * math.log(2)
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class Explanation:
    hypothesis: Hypothesis
    samples: list[int]


def explain(table: Table, rounding: Rounding) -> list[Explanation]:
    """Each sample is in exactly one explanation, which is `AS_DECLARED` where nothing better was found."""
    distinct, accepted = table.distinct(), [AS_DECLARED]
    for _ in range(_MOST_ROUNDS):
        hypothesis, misfits = _fit(distinct, rounding)
        if hypothesis not in accepted:
            accepted.append(hypothesis)
        if len(misfits) in (0, len(distinct.sample.unique())):
            break
        distinct = distinct.of(misfits)
    return _assign(table, accepted, rounding.untruncated_scale)


def _fit(table: Table, rounding: Rounding) -> tuple[Hypothesis, list[int]]:
    """The hypothesis that holds, and the samples that it leaves unexplained.

    It holds if it brings samples down to the rounding noise. Failing that, the weights differ as well, and then some
    wrong setting always fits a little better than the right one: each departure has to halve the error by itself,
    and the result has to beat knowing nothing of the logits.
    """
    scale = rounding.untruncated_scale
    hypothesis = Search(table, scale, NOTICEABLE).fit()
    misfits = _misfits(table, hypothesis, rounding)
    fitting = table.of(sorted(set(table.sample.tolist()) - set(misfits)))
    if hypothesis == AS_DECLARED or not misfits:
        return hypothesis, misfits
    if (confirmed := Search(fitting, scale, NOTICEABLE).prune(hypothesis)) != AS_DECLARED:
        return confirmed, misfits
    hypothesis = Search(table, scale, _HALVED).prune(hypothesis)
    blind = replace(table, logits=torch.zeros_like(table.logits))
    tokens = int(errors_under(table, hypothesis).isfinite().sum())
    if float((costs(blind, hypothesis, scale) - costs(table, hypothesis, scale)).sum()) < _HALVED * tokens + DECISIVE:
        hypothesis = AS_DECLARED
    return hypothesis, _misfits(table, hypothesis, rounding)


def _misfits(table: Table, hypothesis: Hypothesis, rounding: Rounding) -> list[int]:
    each = (errors_under(table, hypothesis) / rounding.scale(hypothesis)).square().log1p()
    excess = torch.bincount(table.sample, weights=(each - _MISFIT).nan_to_num(0.0))
    return (excess > 0).nonzero().flatten().tolist()


def _assign(table: Table, hypotheses: list[Hypothesis], scale: float) -> list[Explanation]:
    """A sample goes to the hypothesis that fits it best, and to the declared settings in a tie."""
    totals = torch.stack([torch.bincount(table.sample, weights=costs(table, each, scale)) for each in hypotheses])
    best, samples = totals.argmin(dim=0).tolist(), table.sample.unique().tolist()
    explanations = [
        Explanation(hypothesis, [sample for sample in samples if best[sample] == index])
        for index, hypothesis in enumerate(hypotheses)
    ]
    return [explanation for explanation in explanations if explanation.samples]
