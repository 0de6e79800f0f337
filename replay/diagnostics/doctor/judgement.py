"""Weighing the evidence from logprobs, routes and draws against each other."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from replay.diagnostics.doctor.diagnosis import Cause, Finding
from replay.diagnostics.doctor.draws import find_narrowing
from replay.diagnostics.doctor.explain import explain
from replay.diagnostics.doctor.kinds import fitted_kind, is_ambiguous
from replay.diagnostics.doctor.logprob_findings import Case, doubt, logprob_findings, narrowing_finding
from replay.diagnostics.doctor.passes import Pass, table_of
from replay.diagnostics.doctor.repair import Repair
from replay.diagnostics.doctor.rounding import Rounding
from replay.diagnostics.doctor.route_findings import rearrangement_findings, span_finding, unrelated_finding
from replay.diagnostics.doctor.spans import Span
from replay.diagnostics.doctor.summary import disagreement_map
from replay.diagnostics.doctor.table import Table
from replay.diagnostics.doctor.weights import TOLERANCE, Excess, Residuals, differ, route_excess
from replay.diagnostics.doctor.wording import count, origins, where
from replay.rollouts import Experience

# One sequence can be unusually sensitive, and one without its routes is noisier than those that were probed.
_TOLERANCE_FOR_ONE = 2.5 * TOLERANCE
_FEWEST_TOKENS = 24


@dataclass(frozen=True)
class Judgement:
    """`kinds` holds, for each sample, the kind of logprob that its values fit."""

    findings: tuple[Finding, ...]
    undecided: tuple[str, ...]
    kinds: dict[int, str | None]


def judge(samples: Mapping[int, Experience], recorded: Pass, repair: Repair, rounding: Rounding) -> Judgement:
    table = table_of(repair.scored)
    explanations = explain(table, rounding)
    cases = [Case(each, table.of(each.samples), samples) for each in explanations]
    findings = [finding for case in cases for finding in logprob_findings(case)]
    findings += rearrangement_findings(repair, samples, recorded)
    undecided = [sentence for case in cases if (sentence := doubt(case))]

    remainder = _Remainder(samples, repair, Residuals(table, explanations, rounding), rounding)
    findings += remainder.findings()
    undecided += remainder.doubts()
    findings = findings or list(_findings_from_draws(table, samples))

    kinds: dict[int, str | None] = {}
    for each in explanations:
        kinds |= dict.fromkeys(each.samples, fitted_kind(table, each, rounding.untruncated_scale))
    if not findings and any(kinds[sample] is None and is_ambiguous(each) for sample, each in samples.items()):
        undecided.append("Too few tokens to tell whether the logprobs are raw, tempered or processed.")
    return Judgement(_one_for_each_cause(findings), tuple(dict.fromkeys(undecided)), kinds)


class _Remainder:
    """What no setting explains: either the routes are wrong, or the weights are and the routes merely show it."""

    def __init__(
        self, samples: Mapping[int, Experience], repair: Repair, residuals: Residuals, rounding: Rounding
    ) -> None:
        self._samples, self._repair, self._residuals, self._rounding = samples, repair, residuals, rounding
        self._spans = [span for span in repair.spans if self._blames_routes(span)]
        # A stale cache also leaves stale keys and values, so a sample with a span says nothing about the weights.
        self._witnesses = sorted(set(samples) - {span.sample for span in self._spans})
        self._logprobs = residuals.excess(self._witnesses)

    def findings(self) -> Iterator[Finding]:
        spans, has_unrelated_layers = self._spans, self._repair.unrelated_layers and not self._repair.orders
        if differ(self._logprobs, self._route_excess(self._witnesses)):
            spans = [span for span in spans if span.is_unrelated and span.is_local]
            yield self._weights_finding(self._differing() or self._witnesses)
        elif has_unrelated_layers and self._logprobs.ratio > _TOLERANCE_FOR_ONE:
            yield self._weights_finding(self._witnesses)
        elif has_unrelated_layers:
            yield unrelated_finding(self._repair.unrelated_layers, self._samples)
        elif differing := self._differing():
            yield self._weights_finding(differing)
        if spans:
            yield span_finding(spans, self._samples)

    def doubts(self) -> Iterator[str]:
        tokens, ratio = count(self._logprobs.count, "informative token"), self._logprobs.ratio
        if not self._witnesses or any(finding.cause == "weights_differ" for finding in self.findings()):
            return
        if ratio > TOLERANCE:
            yield f"Too few tokens to tell: {tokens} are off by {ratio:.1f} times the rounding noise, maybe by luck."
        elif self._logprobs.count < _FEWEST_TOKENS:
            yield f"Too few tokens to tell whether anything else is wrong: {tokens}, and it takes {_FEWEST_TOKENS}."

    def _blames_routes(self, span: Span) -> bool:
        limit = _TOLERANCE_FOR_ONE if span.is_unrelated else TOLERANCE
        return span.is_local or self._residuals.excess([span.sample]).ratio < limit

    def _differing(self) -> list[int]:
        """The samples that are evidence of other weights by themselves; none if the others are just as far off."""
        changed = {span.sample for span in self._repair.spans}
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
        if self._repair.unrelated_layers:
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


def _findings_from_draws(table: Table, samples: Mapping[int, Experience]) -> Iterator[Finding]:
    drawn = [sample for sample, each in samples.items() if each.sampling is None or not each.sampling.greedy]
    rows = table.of(drawn)
    rows = rows[~rows.truncated].distinct()
    if narrowing := find_narrowing(rows):
        yield narrowing_finding(narrowing, float(rows.declared("temperature").median()), samples[drawn[0]].engine)


def _one_for_each_cause(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Parts of a file may have the same fault at different strengths. The details are the first part's."""
    merged: dict[Cause, Finding] = {}
    for finding in findings:
        first = merged.get(finding.cause)
        merged[finding.cause] = replace(first, evidence=f"{first.evidence} {finding.evidence}") if first else finding
    return tuple(merged.values())
