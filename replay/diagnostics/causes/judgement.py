"""Decide what to blame, from the evidence in logprobs, routes and drawn tokens."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from replay.diagnostics.causes.hypothesis import find_narrowing
from replay.diagnostics.causes.logprob_findings import Case, doubt, logprob_findings, narrowing_finding
from replay.diagnostics.causes.passes import Pass, disagreement_map, table_of
from replay.diagnostics.causes.repair import Repair
from replay.diagnostics.causes.rounding import TOLERANCE, Excess, Residuals, Rounding, route_excess, weights_differ
from replay.diagnostics.causes.route_findings import rearrangement_findings, span_finding
from replay.diagnostics.causes.search import KINDS_BY_PREFERENCE, explain, fitted_kind
from replay.diagnostics.causes.table import Table, assumed_sampling
from replay.diagnostics.diagnosis import Cause, Finding
from replay.diagnostics.routes import Span
from replay.diagnostics.text import count, origins, some, where
from replay.rollouts import Experience, Sampling
from replay.rollouts.advice import how_to_get

# One sequence can be unusually sensitive, and one without its routes is noisier than those that were probed.
_TOLERANCE_FOR_ONE = 2.5 * TOLERANCE
_FEWEST_TOKENS = 24


@dataclass(frozen=True)
class Judgement:
    """`kinds` holds, for each sample, the kind of logprob that its values fit."""

    findings: tuple[Finding, ...]
    undecided: tuple[str, ...]
    kinds: dict[int, str | None]


def judge(
    samples: Mapping[int, Experience], own: Pass, recorded: Pass, repair: Repair, rounding: Rounding
) -> Judgement:
    table = table_of(repair.scored)
    explained = explain(table, rounding)
    cases = [Case(hypothesis, members, table.of(members), samples) for hypothesis, members in explained.items()]
    findings = [finding for case in cases for finding in logprob_findings(case)]
    findings += rearrangement_findings(repair, samples, recorded)
    undecided = [sentence for case in cases if (sentence := doubt(case))]

    residuals, unforced = (Residuals(each, explained, rounding) for each in (table, table_of(own)))
    remainder = _Remainder(samples, repair, residuals, unforced, rounding)
    findings += remainder.findings()
    if all(finding.cause != "weights_differ" for finding in findings):
        undecided += remainder.doubts()
    findings = findings or list(_findings_from_draws(table, samples))

    kinds: dict[int, str | None] = {}
    for case in cases:
        kinds |= dict.fromkeys(case.members, fitted_kind(case.table, case.hypothesis, rounding.untruncated_scale))
    if not findings and any(kinds[sample] is None and is_ambiguous(each) for sample, each in samples.items()):
        undecided.append("Too few tokens to tell whether the logprobs are raw, tempered or processed.")
    return Judgement(_one_for_each_cause(findings), tuple(dict.fromkeys(undecided)), kinds)


class _Remainder:
    """Blames what no setting explains: on the routes, or on the weights if the routes merely show their effect."""

    def __init__(
        self,
        samples: Mapping[int, Experience],
        repair: Repair,
        residuals: Residuals,
        unforced: Residuals,
        rounding: Rounding,
    ) -> None:
        self._samples, self._repair, self._residuals, self._rounding = samples, repair, residuals, rounding
        self._proven = [span for span in repair.spans if span.is_proven]
        self._suspects = sorted({span.sample for span in self._proven})
        self._misled = _misled_by_routes(list(samples), residuals, unforced)
        self._spans = [span for span in self._proven if self._blames_routes(span)]
        # A stale cache also leaves stale keys and values, so a span in all layers says nothing about the weights.
        self._witnesses = sorted(set(samples) - {*self._misled, *(s.sample for s in self._spans if not s.layers)})
        self._logprobs = residuals.excess(self._witnesses)

    def findings(self) -> Iterator[Finding]:
        spans = self._spans
        if weights_differ(self._logprobs, self._route_excess(self._witnesses)):
            spans = [span for span in spans if span.is_unrelated and (span.stands_out or span.is_local)]
            yield self._weights_finding(self._differing() or self._witnesses)
        elif differing := self._differing():
            yield self._weights_finding(differing)
        misled = sorted(set(self._misled) - {span.sample for span in spans})
        misled = misled if self._residuals.excess(misled).is_above(TOLERANCE) else []
        if spans or misled:
            yield span_finding(spans, misled, self._samples)

    def doubts(self) -> Iterator[str]:
        if not any(self.findings()):
            places = [str(span) for span in self._repair.spans if span.is_unrelated]
            if places := places or origins(self._misled, self._samples):
                yield f"Too few tokens to tell whether the routes are wrong: {some(places)}."
        tokens, ratio = count(self._logprobs.count, "informative token"), self._logprobs.ratio
        if ratio > TOLERANCE:
            yield f"Too few tokens to tell: {tokens} are off by {ratio:.1f} times the rounding noise, maybe by luck."
        elif self._witnesses and self._logprobs.count < _FEWEST_TOKENS:
            yield f"Too few tokens to tell whether anything else is wrong: {tokens}, and it takes {_FEWEST_TOKENS}."

    def _blames_routes(self, span: Span) -> bool:
        """Other weights change whole samples' routes too, but then the logprobs stay wrong without those routes."""
        limit = _TOLERANCE_FOR_ONE if span.is_unrelated else TOLERANCE
        if span.is_unrelated and span.stands_out:  # a quantised sampler leaves the other samples just as far off
            limit *= max(1, self._residuals.excess(sorted(set(self._samples) - set(self._suspects))).ratio)
        alone, together = self._residuals.excess([span.sample]), self._residuals.excess(self._suspects)
        fits = alone.ratio < limit or (together.ratio < limit and not alone.is_above(limit))
        return fits or span.is_local or span.sample in self._misled

    def _differing(self) -> list[int]:
        """The samples that are evidence of other weights by themselves; none if the others are just as far off."""
        changed = set(self._suspects) - {span.sample for span in self._spans}
        chosen = [
            sample
            for sample in self._witnesses
            if sample in changed or self._residuals.excess([sample]).is_above(_TOLERANCE_FOR_ONE)
        ]
        others = self._residuals.excess(sorted(set(self._witnesses) - set(chosen)))
        return self._witnesses if chosen and others.ratio > TOLERANCE else chosen

    def _route_excess(self, chosen: list[int]) -> Excess:
        shares = [
            disagreement_map(self._samples[sample], self._repair.rearranged[sample]).nanmean(dim=1)
            for sample in chosen
            if self._samples[sample].routed_experts is not None
        ]
        return route_excess(torch.cat([torch.zeros(0), *shares]), self._rounding)

    def _weights_finding(self, chosen: list[int]) -> Finding:
        logprobs, routes = self._residuals.excess(chosen), self._route_excess(chosen)
        evidence = (
            f"No sampling setting explains the mismatch. Over {count(logprobs.count, 'informative token')} it is at "
            f"least {logprobs.ratio:.1f} times what bf16 rounding causes in this model."
        )
        if {span.sample for span in self._proven if span.is_unrelated and not span.layers} >= set(chosen):
            evidence += " The recorded routes agree with the routers no better than chance."
        elif routes.count:
            expected = self._rounding.route_disagreement.mean()
            evidence += (
                f" The routers disagree with {routes.observed:.1%} of the routes; rounding gives {expected:.1%}."
            )
        return Finding(
            "weights_differ",
            evidence + where(chosen, self._samples),
            "Give the doctor the checkpoint, revision and adapter that the engine served. In training, check that each "
            "weight push arrives, that waking the engine does not reload the weights on disk, and that a LoRA is "
            "merged exactly once. If the sampler is quantised or lags on purpose, correct for it with importance "
            "weights.",
            {"times_rounding": logprobs.ratio, "samples": origins(chosen, self._samples)},
        )


def _misled_by_routes(samples: list[int], forced: Residuals, unforced: Residuals) -> list[int]:
    """The samples whose logprobs fit only without the recorded routes. That clears the weights.

    Among many short samples some do so by luck, so one counts only if it is decisive alone or all together agree.
    """

    def fit_only_unforced(chosen: list[int]) -> bool:
        ratio = unforced.excess(chosen).ratio
        return ratio <= TOLERANCE and forced.excess(chosen).ratio > max(TOLERANCE, 2 * ratio)

    candidates, is_general = [sample for sample in samples if fit_only_unforced([sample])], fit_only_unforced(samples)
    return [sample for sample in candidates if is_general or forced.excess([sample]).is_above(TOLERANCE)]


def _findings_from_draws(table: Table, samples: Mapping[int, Experience]) -> Iterator[Finding]:
    drawn = [sample for sample, each in samples.items() if each.sampling is None or not each.sampling.greedy]
    rows = table.of(drawn)
    rows = rows[~rows.truncated].distinct()
    if narrowing := find_narrowing(rows):
        yield narrowing_finding(narrowing, float(rows.declared("temperature").median()), samples[drawn[0]].engine)


def _one_for_each_cause(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Join the findings of parts of a file that have the same fault. The details are the first part's."""
    merged: dict[Cause, Finding] = {}
    for finding in findings:
        first = merged.get(finding.cause)
        merged[finding.cause] = replace(first, evidence=f"{first.evidence} {finding.evidence}") if first else finding
    return tuple(merged.values())


def is_ambiguous(experience: Experience) -> bool:
    """Whether training would refuse the sample until it is told the kind of logprob."""
    return experience.logprob_kind is None and assumed_sampling(experience) != Sampling()


def assumptions(samples: Mapping[int, Experience], kinds: Mapping[int, str | None]) -> Iterator[str]:
    """Notes on what the data left unsaid. `kinds` holds the kind of logprob that each sample was found to have."""
    everything = list(samples.values())
    if unknown := sum(each.sampling is None for each in everything):
        yield (
            f"No sampling settings came with {count(unknown, 'sequence')}, so temperature 1 without truncation or "
            "penalties was assumed. Training needs them: pass the request, or sampling=, to load or decode."
        )
    if greedy := sum(each.sampling is not None and each.sampling.greedy for each in everything):
        yield f"{count(greedy, 'greedy sequence')} had to be scored at temperature 1, and cannot be trained on."
    for kind in KINDS_BY_PREFERENCE:
        if found := sum(is_ambiguous(each) and kinds[sample] == kind for sample, each in samples.items()):
            yield (
                f"Nothing in {count(found, 'sequence')} states the kind of logprob. The values fit {kind} ones and "
                f'are scored as such; pass logprob_kind="{kind}" to load or decode.'
            )
    unrecorded = [
        each
        for sample, each in samples.items()
        if kinds[sample] == "processed" and assumed_sampling(each).truncates and not _has_support(each)
    ]
    if unrecorded:
        yield (
            f"The truncation of {count(len(unrecorded), 'sequence')} was not recorded, so it is rebuilt from the "
            f"trainer's logits, as rebuild_support=True does. {how_to_get('support', unrecorded[0].engine)}"
        )


def _has_support(experience: Experience) -> bool:
    return experience.support is not None and experience.support.replayed and len(experience.support.ids) > 0
