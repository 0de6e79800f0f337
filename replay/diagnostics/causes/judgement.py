"""Decide what to blame, from the evidence in logprobs, routes and drawn tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from replay.diagnostics.causes import findings as wording
from replay.diagnostics.causes.hypothesis import find_narrowing
from replay.diagnostics.causes.passes import Pass, table_of
from replay.diagnostics.causes.repair import Repair
from replay.diagnostics.causes.rounding import TOLERANCE, Residuals, Rounding
from replay.diagnostics.causes.search import explain, fitted_kind, has_close_rival
from replay.diagnostics.causes.table import assumed_sampling
from replay.diagnostics.diagnosis import Cause, Finding
from replay.diagnostics.routes import DECISIVE, Span
from replay.diagnostics.text import count, some
from replay.rollouts import Experience, Sampling

# One sequence can be unusually sensitive, and one without its routes is noisier than those that were probed.
_TOLERANCE_FOR_ONE = 2.5 * TOLERANCE
_ROUTE_TOLERANCE = 3.0
_FEWEST_TOKENS = 24


class Judgement:
    """The `findings`, the questions left `undecided`, and in `kinds` the kind of logprob that each sample fits.

    What no setting explains is blamed on the routes, or on the weights if the routes merely show their effect.
    """

    def __init__(self, own: Pass, recorded: Pass, repair: Repair, rounding: Rounding) -> None:
        samples, table = {key: each.experience for key, each in own.items()}, table_of(repair.scored)
        explained = explain(table, rounding)
        self._samples, self._repair, self._rounding = samples, repair, rounding
        self._table, self._explained, self._residuals = table, explained, Residuals(table, explained, rounding)
        self._proven = [span for span in repair.spans if span.is_proven]
        self._suspects = sorted({span.sample for span in self._proven})
        self._misled = _misled_by_routes(list(samples), self._residuals, Residuals(table_of(own), explained, rounding))
        self._spans = [span for span in self._proven if self._blames_routes(span)]
        # A stale cache also leaves stale keys and values, so a span in all layers says nothing about the weights.
        self._witnesses = sorted(set(samples) - {*self._misled, *(s.sample for s in self._spans if not s.layers)})
        self._logprobs = self._residuals.excess(self._witnesses)

        cases = [wording.Case(each, members, table.of(members), samples) for each, members in explained.items()]
        findings = [finding for case in cases for finding in wording.logprob_findings(case)]
        findings += wording.rearrangement_findings(repair, samples, recorded)
        findings += (remainder := list(self._remainder()))
        self.findings = _one_for_each_cause(findings or self._findings_from_draws(DECISIVE))
        self._rests_on_draws = not findings

        self.kinds: dict[int, str | None] = {}
        for case in cases:
            kind = fitted_kind(case.table, case.hypothesis, rounding.untruncated_scale)
            self.kinds |= dict.fromkeys(case.members, kind)
        undecided = [*filter(None, map(wording.doubt, cases)), *self._doubts(remainder)]
        if not self.findings and any(self.kinds[key] is None and is_ambiguous(each) for key, each in samples.items()):
            undecided.append("Too few tokens to tell whether the logprobs are raw, tempered or processed.")
        self.undecided = tuple(dict.fromkeys(undecided))

    def is_settled(self, share: float) -> bool:
        """Whether these samples, a `share` of all, speak for the rest: they tell one story, and it is no close call.

        A fault in only some of them is never settled, because the finding has to name the others that have it.
        """
        repair, keys, details = self._repair, list(self._samples), {each.cause: each.details for each in self.findings}
        routed = [key for key, each in self._samples.items() if each.routed_experts is not None]
        moves = {
            (tuple(repair.orders.get(key, ())), key in repair.shifts and repair.shifts[key].offset) for key in routed
        }
        if self.undecided or len(self._explained) > 1 or len(moves) > 1 or "routes_span" in details:
            return False
        if "weights_differ" in details:
            return len(details["weights_differ"]["samples"]) == len(keys) and self._logprobs.is_above(TOLERANCE)
        return (
            self._logprobs.is_below(TOLERANCE)
            and not repair.spans
            and not any(self._residuals.excess([key]).is_above(TOLERANCE) for key in keys)
            and not has_close_rival(self._table, next(iter(self._explained)), self._rounding)
            # The evidence in the draws grows with their number.
            and not (self._rests_on_draws and any(self._findings_from_draws(share * DECISIVE)))
        )

    def _remainder(self) -> Iterator[Finding]:
        spans, logprobs, differing = self._spans, self._logprobs, self._differing()
        # Routes give far more evidence per token, but a router that rounds coarsely raises their disagreement too.
        # So they decide only where the logprobs point the same way.
        routes = self._rounding.route_excess(self._repair.rearranged, self._witnesses)
        if logprobs.is_above(TOLERANCE) or (logprobs.ratio > TOLERANCE and routes.is_above(_ROUTE_TOLERANCE)):
            spans = [span for span in spans if span.is_unrelated and (span.stands_out or span.is_local)]
            differing = differing or self._witnesses
        if differing:
            logprobs = self._residuals.excess(differing)
            routes = self._rounding.route_excess(self._repair.rearranged, differing)
            unrelated = {span.sample for span in self._proven if span.is_unrelated and not span.layers}
            yield wording.weights_finding(differing, self._samples, logprobs, routes, unrelated >= set(differing))
        misled = sorted(set(self._misled) - {span.sample for span in spans})
        misled = misled if self._residuals.excess(misled).is_above(TOLERANCE) else []
        if spans or misled:
            yield wording.span_finding(spans, misled, self._samples)

    def _doubts(self, remainder: list[Finding]) -> Iterator[str]:
        if any(finding.cause == "weights_differ" for finding in remainder):
            return
        places = [str(span) for span in self._repair.spans if span.is_unrelated]
        if not remainder and (places := places or wording.origins(self._misled, self._samples)):
            yield f"Too few tokens to tell whether the routes are wrong: {some(places)}."
        tokens, ratio = count(self._logprobs.count, "informative token"), self._logprobs.ratio
        if ratio > TOLERANCE:
            yield f"Too few tokens to tell: {tokens} are off by {ratio:.1f} times the rounding noise, maybe by luck."
        elif self._witnesses and self._logprobs.count < _FEWEST_TOKENS:
            yield f"Too few tokens to tell whether anything else is wrong: {tokens}, and it takes {_FEWEST_TOKENS}."

    def _blames_routes(self, span: Span) -> bool:
        """Whether the record is at fault. Other weights change routes too, but then dropping them mends no logprob."""
        limit = _TOLERANCE_FOR_ONE if span.is_unrelated else TOLERANCE
        if span.is_unrelated and span.stands_out:  # a quantised sampler leaves the other samples just as far off
            limit *= max(1, self._residuals.excess(sorted(set(self._samples) - set(self._suspects))).ratio)
        alone, together = self._residuals.excess([span.sample]), self._residuals.excess(self._suspects)
        fits = alone.ratio < limit or (together.ratio < limit and not alone.is_above(limit))
        return fits or span.is_local or span.sample in self._misled

    def _differing(self) -> list[int]:
        """The samples that show other weights by themselves. If the rest are beyond rounding too, all are named."""
        changed = set(self._suspects) - {span.sample for span in self._spans}
        changed |= {key for key in self._witnesses if self._residuals.excess([key]).is_above(_TOLERANCE_FOR_ONE)}
        chosen = sorted(changed & set(self._witnesses))
        others = self._residuals.excess(sorted(set(self._witnesses) - set(chosen)))
        return self._witnesses if chosen and others.ratio > TOLERANCE else chosen

    def _findings_from_draws(self, threshold: float) -> Iterator[Finding]:
        drawn = [key for key, each in self._samples.items() if each.sampling is None or not each.sampling.greedy]
        rows = self._table.of(drawn)
        rows = rows[~rows.truncated].distinct()
        if narrowing := find_narrowing(rows, threshold):
            yield wording.narrowing_finding(rows, self._samples[drawn[0]].engine, *narrowing)


def _misled_by_routes(samples: list[int], forced: Residuals, unforced: Residuals) -> list[int]:
    """The samples whose logprobs fit only without the recorded routes. That clears the weights.

    Among many short samples some do so by luck, so one counts only if it is decisive alone or all together agree.
    """

    def fit_only_unforced(chosen: list[int]) -> bool:
        ratio = unforced.excess(chosen).ratio
        return ratio <= TOLERANCE and forced.excess(chosen).ratio > max(TOLERANCE, 2 * ratio)

    candidates, is_general = [sample for sample in samples if fit_only_unforced([sample])], fit_only_unforced(samples)
    # If the rest are off too, a few tokens that fit say nothing.
    fewest = _FEWEST_TOKENS if forced.excess(sorted({*samples} - {*candidates})).ratio > TOLERANCE else 0
    alone = {sample: forced.excess([sample]) for sample in candidates}
    return [key for key, each in alone.items() if is_general or (each.is_above(TOLERANCE) and each.count >= fewest)]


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
