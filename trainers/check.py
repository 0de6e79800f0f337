"""Compare sampler and trainer at equal weights, and stop a run whose ratios would mean nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from replay.diagnostics import doctor
from replay.diagnostics.remedies import REPLAYS, measure_remedy, replay_table, sequence_sums
from replay.diagnostics.routes import RouteComparison, Span, compare_routes, describe_spans, find_wrong_routes
from replay.distributed import exchange, gather_json, rank, world_size
from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.rollouts import Batch, Experience
from replay.routing import find_routers
from replay.scoring import Scores
from trainers.config.schema import Config
from trainers.planning import MicroBatch, spread
from trainers.policy import Policy
from trainers.run.console import say
from trainers.run.folder import keep_samples

# No token counts for more, so that one outlier in a small probe cannot end a run.
_LARGEST_TOKEN_GAP = 2.0
_MAX_GAP, _MAX_QUANTISED_GAP = 0.15, 1.0
# Below this, rounding alone can multiply a gap.
_SMALLEST_GROWN_GAP = 0.03
# A training sample gets a closer look if a layer disagrees over a stretch: at this share of the tokens on which it
# would usually agree, and at this many tokens more.
_SUSPECT_SHARE, _SUSPECT_TOKENS = 0.3, 4
_USUAL_CAUSES = (
    "The usual causes: the samples come from other weights than model.name, their logprobs are from before "
    "temperature or truncation, or the engine applied sampling settings of its own."
)


class AgreementCheck:
    """`run` compares a few samples closely and may stop the run. `observe` and `review` watch all others' routes."""

    def __init__(self, config: Config, policy: Policy, folder: Path) -> None:
        self._config = config
        self._policy = policy
        self._folder = folder
        self._is_embedded = config.data.rollouts is None and config.sampler.kind == "embedded"
        self._is_quantised = self._is_embedded and config.sampler.embedded.precision in ("int8", "int4")
        self._first_gap: float | None = None
        self._gap: float | None = None
        self._disagreement = 0.0
        self._has_warned = False
        self._observed: list[tuple[Sequence[Experience], Tensor]] = []

    def run(self, experiences: Sequence[Experience], version: int) -> None:
        """A collective. `experiences` were drawn from the policy as it is now."""
        # An ablation of a replay is no reason to stop, so whatever was recorded is used. The exception is a
        # recording whose routes or support the user has turned off, perhaps because they are wrong.
        is_live, settings = self._config.data.rollouts is None, self._config.replay
        routes, support = is_live or settings.routes, is_live or settings.support
        micro_batches = spread(_named(experiences), self._config.batch.micro_tokens, self._policy)
        forced = list(_scored(self._policy, micro_batches, routes, support))
        metrics = Metrics.mean("check/gap", 0, 0) + Metrics.sum("tokens", 0)
        for batch, scores in forced:
            gaps = (scores.logprobs - batch.sampler_logprobs).abs().clamp(max=_LARGEST_TOKEN_GAP)[batch.mask]
            metrics += (
                Metrics.mean("check/gap", gaps.sum(), len(gaps)) + Metrics.sum("tokens", len(gaps)) + scores.metrics
            )
        found = metrics.reduce()
        if not found["tokens"]:
            self._gap = None
            warn_once("Sampler and trainer were not compared, since the check's samples were all lost or masked.")
            return
        self._gap, self._disagreement = found["check/gap"], found.get("routing/disagreement", 0.0)
        symptom = self._gap_symptom(self._gap)
        if symptom is None and self._disagreement:
            symptom = self._route_symptom(_route_spans(self._policy, micro_batches, forced, support))
        if symptom:
            raise ReplayError(self._explain(symptom, experiences, version, routes))
        if self._first_gap is None:
            self._first_gap = self._gap
            say(f"Sampler and trainer agree: their logprobs differ by {self._gap:.2g} a token")

    def observe(self, batch: Batch, scores: Scores) -> None:
        """Note each training sample's worst stretch of router disagreement. This never waits for the device."""
        differs = scores.route_disagreement
        if self._config.check.samples and self._config.replay.routes and differs is not None:
            totals = (differs.float() - (self._disagreement + _SUSPECT_SHARE * (1 - self._disagreement))).cumsum(dim=1)
            self._observed.append((batch.experiences, (totals - totals.cummin(dim=1).values).amax(dim=(1, 2))))

    def review(self) -> Metrics:
        """A collective. Score the most suspect of the observed samples again, and warn if their routes are wrong."""
        observed, self._observed = self._observed, []
        worst = {
            id(each): (value, each)
            for batch, values in observed
            for each, value in zip(batch, values.tolist(), strict=True)
        }
        ranked = sorted(worst.values(), key=lambda pair: -pair[0])[
            : math.ceil(self._config.check.samples / self._policy.ranks.layout.data)
        ]
        suspects = [each for value, each in ranked if value >= _SUSPECT_TOKENS]
        wrong: list[Span] = []
        if any(gather_json(len(suspects))):
            support = self._config.replay.support
            micro_batches = spread(_named(suspects), self._config.batch.micro_tokens, self._policy)
            forced = list(_scored(self._policy, micro_batches, True, support))
            wrong = list(filter(self._is_wrong, _route_spans(self._policy, micro_batches, forced, support)))
        if wrong and not self._has_warned:
            self._has_warned = True
            warn_once(
                f"A step trained on wrong routes. {describe_spans(wrong)} check/wrong_route_sequences counts such "
                "samples. Run `replay doctor` on the rollouts, or train with replay.routes=false."
            )
        return Metrics.max("check/wrong_route_sequences", len({span.sample for span in wrong}))

    def metrics(self) -> Metrics:
        return Metrics() if self._gap is None else Metrics.mean("check/gap", self._gap)

    def _gap_symptom(self, gap: float) -> str | None:
        check = self._config.check
        limit = check.max_gap or (_MAX_QUANTISED_GAP if self._is_quantised else _MAX_GAP)
        if not gap <= limit:
            return f"their logprobs differ by {gap:.3g} a token, and check.max_gap is {limit:g}"
        growth = math.inf if self._is_embedded or check.max_growth is None else check.max_growth
        if self._first_gap is not None and gap > _SMALLEST_GROWN_GAP and gap > growth * max(self._first_gap, 1e-9):
            return (
                f"their logprobs differ by {gap:.3g} a token, up from {self._first_gap:.3g} at the first check, "
                f"and check.max_growth is {growth:g}"
            )
        return None

    def _route_symptom(self, spans: Sequence[Span]) -> str | None:
        """Unrelated routes stop the run. Stale ones, which the sampler did take at some time, give a warning."""
        if wrong := list(filter(self._is_wrong, spans)):
            switch = "replay" if self._config.data.rollouts else "sampler"
            return f"some recorded routes are wrong. {describe_spans(wrong)} {switch}.routes=false trains without them"
        if stale := [span for span in spans if span.is_local]:
            warn_once(f"{describe_spans(stale)} Check that the engine clears its prefix cache for new weights.")
        return None

    def _is_wrong(self, span: Span) -> bool:
        """Whether the routes are unrelated in a way that a quantised sampler cannot explain."""
        signs = span.stands_out, span.has_first_layer
        return span.is_unrelated and (all(signs) if self._is_quantised else any(signs))

    def _explain(self, symptom: str, experiences: Sequence[Experience], version: int, routes: bool) -> str:
        lines = [f"Sampler and trainer disagree at policy version {version}: {symptom}."]
        if self._first_gap is not None and not self._is_embedded:
            lines.append(
                "They agreed before this push, so most likely the engine acknowledged the new weights and did not "
                "load them, or kept its prefix cache. Check its log, and that it sees sampler.server.weights_dir."
            )
        lines += self._diagnose(experiences, routes) or ([] if len(lines) > 1 else [_USUAL_CAUSES])
        recording = self._config.data.rollouts
        if recording is None:
            recording = str(self._folder / "failed_check")
            keep_samples(experiences, Path(recording))
        lines.append(f"`replay doctor {recording} --model MODEL` looks closer. check.samples=0 turns this check off.")
        return "\n".join(lines)

    def _diagnose(self, experiences: Sequence[Experience], routes: bool) -> list[str]:
        """A collective. One finding for each cause that any rank's samples show."""
        policy = self._policy
        try:
            findings = doctor(policy.model, experiences, tokenizer=policy.tokenizer, routes=routes).findings
        except ReplayError:  # Such as a rank with no samples. The disagreement is still what has to be reported.
            findings = ()
        shared = gather_json({finding.cause: str(finding) for finding in findings})
        return list({cause: text for found in shared for cause, text in found.items()}.values())


def compare_replays(policy: Policy, samples: Sequence[Experience], budget: int) -> None:
    """A collective. Print the mismatch with and without each replay."""
    micro_batches, remedies = spread(samples, budget, policy), []
    for name, (routes, support) in REPLAYS.items():
        own = [
            sequence_sums(log_ratios[mask])
            for batch, scores in _scored(policy, micro_batches, routes, support)
            for log_ratios, mask in zip(scores.logprobs - batch.sampler_logprobs, batch.mask, strict=True)
        ]
        if not (sums := [each for shared in gather_json(own) for each in shared]):
            return
        remedies.append(measure_remedy(name, sums))
    say(f"\nMismatch between sampler and trainer, on {sum(each[0] for each in sums):,} tokens:")
    say(replay_table(remedies))


def _scored(
    policy: Policy, micro_batches: Sequence[MicroBatch], routes: bool, support: bool
) -> Iterator[tuple[Batch, Scores]]:
    """A collective. Fillers are run but not returned, and a sequence group's batches only on one of its ranks."""
    for micro in micro_batches:
        with torch.no_grad(), policy.arithmetic():
            scores = policy.score(micro.batch, routes=routes, support=support, rebuild_support=support)
        if policy.ranks.leads and not micro.is_filler:
            yield micro.batch, scores


def _route_spans(
    policy: Policy, micro_batches: Sequence[MicroBatch], forced: Sequence[tuple[Batch, Scores]], support: bool
) -> list[Span]:
    """A collective. The routes that are proven stale or unrelated, given the scores with routes `forced`."""
    routers, comparisons = find_routers(policy.model), []
    unforced = list(_scored(policy, micro_batches, False, support))
    for (batch, scores), (_, own) in zip(forced, unforced, strict=True):
        assert own.routes is not None and scores.route_disagreement is not None
        for each, chosen, differs in zip(
            batch.experiences, own.routes.cpu(), scores.route_disagreement.cpu(), strict=True
        ):
            if each.routed_experts is not None:
                routes = routers.align(each.routed_experts, str(each.origin))
                aligned = replace(each, routed_experts=routes)
                comparisons.append(compare_routes(aligned, chosen[: len(routes)], differs[: len(routes)]))
    parcels = exchange([comparisons] + [[]] * (world_size() - 1), [RouteComparison])
    spans = find_wrong_routes(dict(enumerate(each for parcel in parcels for each in parcel)))
    return [Span(**fields) for fields in gather_json([vars(span) for span in spans if span.is_proven])[0]]


def _named(experiences: Sequence[Experience]) -> list[Experience]:
    """With an `origin` each, for messages."""
    numbers = range(rank(), len(experiences) * world_size(), world_size())
    return [replace(each, origin=each.origin or f"sample {n}") for n, each in zip(numbers, experiences, strict=True)]
