"""Predict the logprobs that a sampler would report, and the tokens that it would draw, under other settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from replay.diagnostics.causes.table import FILTERS, KINDS, PENALTIES, Table
from replay.diagnostics.routes import DECISIVE
from replay.sampling import penalised

# Beyond 1 - CERTAIN a probability no longer tells hypotheses apart, and reported values run out of digits.
CERTAIN = 1e-3
TEMPERATURES = ("temperature", "temperature_factor", "logprob_divisor")
_COLDER = (0.85, 0.75, 0.65, 0.55, 0.45, 0.3, 0.15)
_PLAUSIBLE_DEVIATIONS = 4.0


@dataclass(frozen=True)
class Hypothesis:
    """Departures from what the data declares. None means as declared.

    Attributes:
        kind: how far along the sampler's pipeline the logprobs were taken.
        shift: each token's logprob was reported this many positions later.
        temperature_factor: every sample's declared temperature was multiplied by this.
        logprob_divisor: the logprobs were divided by this in place of the logits.
        engine: whose conventions the penalties and the filters followed.
    """

    kind: str | None = None
    shift: int | None = None
    temperature: float | None = None
    temperature_factor: float | None = None
    logprob_divisor: float | None = None
    top_k: float | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    engine: str | None = None

    @property
    def departures(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def changed(self, **changes: Any) -> "Hypothesis":
        """A copy with `changes`. The three ways of getting the temperature wrong exclude each other."""
        if any(changes.get(name) is not None for name in TEMPERATURES):
            changes = dict.fromkeys(TEMPERATURES) | changes
        return replace(self, **changes)


AS_DECLARED = Hypothesis()
_AS_REQUESTED = Hypothesis(kind="processed")


def predict(table: Table, hypothesis: Hypothesis, *, restrict: bool = True) -> Tensor:
    """[N] the sampled tokens' logprobs. Truncation follows the recorded support, or is rebuilt where there is none."""
    logits = _tempered_logits(table, hypothesis)
    kept = _kept(table, hypothesis, logits) if restrict else table.counts
    logits = logits - logits.masked_fill(kept == 0, -torch.inf).amax(dim=1, keepdim=True)
    mass = (logits.clamp(-80, 0).exp() * kept).sum(dim=1)
    return (logits.gather(1, table.sampled)[:, 0] - mass.log()) / (hypothesis.logprob_divisor or 1)


def _column_logprobs(table: Table, hypothesis: Hypothesis) -> Tensor:
    """[N, W] the untruncated logprob of one token of each column."""
    logits = _tempered_logits(table, hypothesis)
    return logits - (logits + table.counts.log()).logsumexp(dim=1, keepdim=True)


def log_odds(logprobs: Tensor) -> Tensor:
    """log(p / (1 - p)), levelling off near certainty.

    Noise in the logits moves a logprob in proportion to 1 - p, but moves the log-odds by the same amount whatever
    p is. On this scale one noise level describes every token, and confident tokens are evidence too.
    """
    return logprobs - (CERTAIN - logprobs.clamp(max=0).expm1()).log()


def errors(reported: Tensor, predicted: Tensor) -> Tensor:
    """The gaps in log-odds; NaN where a token says nothing, because both sides are certain of it."""
    gaps = log_odds(reported) - log_odds(predicted)
    return gaps.masked_fill((reported.abs() < CERTAIN) & (predicted > -CERTAIN), torch.nan)


def errors_under(table: Table, hypothesis: Hypothesis) -> Tensor:
    return errors(table.sampler_logprobs(hypothesis.shift or 0), predict(table, hypothesis))


def _reaches(table: Table, hypothesis: Hypothesis, kind: str) -> Tensor:
    """[N] whether the logprobs were taken at this stage of the pipeline or later."""
    taken_at = table.kind if hypothesis.kind is None else torch.full_like(table.kind, KINDS.index(hypothesis.kind))
    return taken_at >= KINDS.index(kind)


def _follows_sglang(table: Table, hypothesis: Hypothesis) -> Tensor:
    """[N, 1] whether the penalties and filters follow SGLang's conventions."""
    declared = table.from_sglang[:, None]
    return declared if hypothesis.engine is None else torch.full_like(declared, hypothesis.engine == "sglang")


def _setting(table: Table, hypothesis: Hypothesis, name: str, applies: Tensor, neutral: float) -> Tensor | None:
    """[N, 1] the hypothesis's value, or else the declared one where it `applies`. None if neutral on every row."""
    if (value := getattr(hypothesis, name)) is not None:
        return torch.full((len(table), 1), float(value))
    values = torch.where(applies, table.declared(name), neutral)
    return values[:, None] if (values != neutral).any() else None


def _tempered_logits(table: Table, hypothesis: Hypothesis) -> Tensor:
    is_tempered = _reaches(table, hypothesis, "tempered")
    # SGLang's raw logprobs come after the penalties, and vLLM's before them.
    logits = _penalised_logits(table, hypothesis, is_tempered | table.from_sglang)
    if hypothesis.logprob_divisor is not None:
        return logits
    if hypothesis.temperature_factor is not None:
        return logits / (hypothesis.temperature_factor * table.declared("temperature")[:, None])
    temperature = _setting(table, hypothesis, "temperature", is_tempered, 1.0)
    return logits if temperature is None else logits / temperature


def _penalised_logits(table: Table, hypothesis: Hypothesis, applies: Tensor) -> Tensor:
    bias = table.bias * applies[:, None]
    settings = {name: _setting(table, hypothesis, name, applies, neutral) for name, neutral in PENALTIES.items()}
    if all(value is None for value in settings.values()):
        return table.logits + bias
    values: dict[str, Any] = {
        name.removesuffix("_penalty"): PENALTIES[name] if value is None else value for name, value in settings.items()
    }
    sglang = _follows_sglang(table, hypothesis)
    return penalised(table.logits, table.generated, table.in_prompt, bias=bias, from_sglang=sglang, **values)


def _kept(table: Table, hypothesis: Hypothesis, logits: Tensor) -> Tensor:
    """[N, W] how many of each column's tokens the softmax runs over."""
    is_processed = _reaches(table, hypothesis, "processed")
    is_recorded = is_processed & table.has_support
    filters = [_setting(table, hypothesis, name, is_processed & ~is_recorded, off) for name, off in FILTERS.items()]
    kept = table.counts
    if any(setting is not None for setting in filters):
        sglang = _follows_sglang(table, hypothesis)
        if (logits.diff(dim=1) <= 0).all():
            kept = _truncated(logits, kept, filters, sglang)
        else:
            ranked, order = logits.sort(dim=1, descending=True)
            kept = kept.scatter(1, order, _truncated(ranked, kept.gather(1, order), filters, sglang))
        kept = kept.scatter(1, table.sampled, 1.0)
    return torch.where(is_recorded[:, None], table.in_support, kept) if is_recorded.any() else kept


def _truncated(ranked: Tensor, counts: Tensor, filters: list[Tensor | None], sglang: Tensor) -> Tensor:
    """Apply the rules of `replay.sampling.lowest_kept` to columns of `counts` tokens, which can be kept in part."""
    top_k, top_p, min_p = filters
    odds, kept = (ranked - ranked[:, :1]).clamp(min=-60).exp(), counts
    if min_p is not None:
        kept = kept * (odds >= min_p)
    if top_k is not None:
        within = (top_k.round() - (counts.cumsum(dim=1) - counts)).clamp(min=0)
        edge = ranked.gather(1, (within > 0).sum(dim=1, keepdim=True) - 1)
        is_tied = (ranked == edge) & (counts == 1)  # common among bf16 logits, and engines keep them all
        kept = torch.where(is_tied, kept, kept.minimum(within))
    if top_p is not None:
        mass = odds * kept
        base = torch.where(sglang, odds * counts, mass).sum(dim=1, keepdim=True)
        room = torch.where(top_p < 1, top_p, torch.inf) * base - (mass.cumsum(dim=1) - mass)
        kept = kept.minimum((room / odds).ceil().clamp(min=0))
    return kept


def preference(table: Table, hypothesis: Hypothesis) -> float:
    """In nats, how much likelier the tokens are under `hypothesis` than under the requested settings."""
    return float((predict(table, hypothesis) - predict(table, _AS_REQUESTED)).sum())


def could_be_drawn_from(table: Table, hypothesis: Hypothesis) -> bool:
    """Whether the tokens are about as surprising as the entropy of the untruncated distribution says."""
    logprobs = _column_logprobs(table, hypothesis).clamp(min=-80)
    mass = logprobs.exp() * table.counts
    expected = (mass * logprobs).sum(dim=1, keepdim=True)
    variance = (mass * (logprobs - expected).square()).sum()
    return bool((logprobs.gather(1, table.sampled) - expected).sum().abs() <= _PLAUSIBLE_DEVIATIONS * variance.sqrt())


def find_narrowing(table: Table, threshold: float = DECISIVE) -> tuple[str, float, float] | None:
    """Look for truncation or a lower temperature in tokens that were declared untruncated.

    Returns the setting, its value, and how much likelier that makes the tokens, in nats.
    The tightest top-k or top-p that admits every drawn token is the maximum-likelihood one. Without truncation, its
    log-likelihood ratio is at most exponentially distributed, so it exceeds DECISIVE once in 160,000 files.
    """
    if not len(table):
        return None
    logprobs = _column_logprobs(table, _AS_REQUESTED)
    is_likelier = logprobs > logprobs.gather(1, table.sampled)
    top_k = float((table.counts * is_likelier).sum(dim=1).max()) + 1
    top_p = float((logprobs.exp() * table.counts * is_likelier).sum(dim=1).max()) + 1e-4
    # A bin hides where in it the last token lay, so leave a margin of one tenth among the binned ranks.
    top_k = top_k if top_k <= (table.counts == 1).sum(dim=1).min() else round(1.1 * top_k)
    candidates = [("top_k", top_k), ("top_p", min(top_p, 1.0)), *(("temperature_factor", each) for each in _COLDER)]
    ratios = torch.tensor([preference(table, _AS_REQUESTED.changed(**{name: value})) for name, value in candidates])
    return (*candidates[int(ratios.argmax())], float(ratios.max())) if ratios.max() >= threshold else None
