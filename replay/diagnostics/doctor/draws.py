"""Evidence from which tokens were drawn, for what leaves no trace in the reported logprobs."""

from dataclasses import dataclass

import torch

from replay.diagnostics.doctor.hypothesis import Hypothesis, column_logprobs, predict
from replay.diagnostics.doctor.search import DECISIVE
from replay.diagnostics.doctor.table import Table

_AS_REQUESTED = Hypothesis(kind="processed")
_COLDER = (0.85, 0.75, 0.65, 0.55, 0.45, 0.3, 0.15)
_PLAUSIBLE_DEVIATIONS = 4.0


@dataclass(frozen=True)
class Narrowing:
    """The tokens were drawn from something narrower than was declared.

    Attributes:
        setting: "top_k", "top_p" or "temperature_factor".
        log_ratio: how much likelier, in nats, that makes the tokens.
    """

    setting: str
    value: float
    log_ratio: float
    tokens: int


def preference(table: Table, hypothesis: Hypothesis) -> float:
    """In nats, how much likelier the tokens are under `hypothesis` than under the requested settings."""
    return float((predict(table, hypothesis) - predict(table, _AS_REQUESTED)).sum())


def could_be_drawn_from(table: Table, hypothesis: Hypothesis) -> bool:
    """Whether the tokens are about as surprising as the entropy of the untruncated distribution says."""
    logprobs = column_logprobs(table, hypothesis).clamp(min=-80)
    mass = logprobs.exp() * table.counts
    expected = (mass * logprobs).sum(dim=1, keepdim=True)
    variance = (mass * (logprobs - expected).square()).sum()
    return bool((logprobs.gather(1, table.sampled) - expected).sum().abs() <= _PLAUSIBLE_DEVIATIONS * variance.sqrt())


def find_narrowing(table: Table) -> Narrowing | None:
    """For tokens that were declared untruncated.

    The tightest top-k or top-p that admits every drawn token is the maximum-likelihood one. Without truncation, its
    log-likelihood ratio is at most exponentially distributed, so it exceeds DECISIVE once in 160,000 files.
    """
    if not len(table):
        return None
    logprobs = column_logprobs(table, _AS_REQUESTED)
    is_likelier = logprobs > logprobs.gather(1, table.sampled)
    top_k = float((table.counts * is_likelier).sum(dim=1).max()) + 1
    top_p = float((logprobs.exp() * table.counts * is_likelier).sum(dim=1).max()) + 1e-4
    # A bin hides where in it the last token lay, so leave a margin of one tenth among the binned ranks.
    top_k = top_k if top_k <= (table.counts == 1).sum(dim=1).min() else round(1.1 * top_k)
    candidates = [("top_k", top_k), ("top_p", min(top_p, 1.0)), *(("temperature_factor", each) for each in _COLDER)]
    ratios = torch.tensor([preference(table, _AS_REQUESTED.changed(**{name: value})) for name, value in candidates])
    name, value = candidates[int(ratios.argmax())]
    return Narrowing(name, value, float(ratios.max()), len(table)) if ratios.max() >= DECISIVE else None
