"""Compare sampler and trainer at equal weights, and stop a run whose ratios would mean nothing."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from replay.diagnostics import doctor
from replay.distributed import gather_json
from replay.errors import ReplayError, warn_once
from replay.losses import correct
from replay.metrics import Metrics, Reduced
from replay.rollouts import Experience
from trainers.config.schema import Config
from trainers.planning import spread
from trainers.policy import Policy
from trainers.run.console import say
from trainers.run.folder import keep_samples

# No token counts for more, so that one outlier in a small probe cannot end a run.
_LARGEST_TOKEN_GAP = 2.0
_MAX_GAP, _MAX_QUANTISED_GAP = 0.15, 1.0
# Below this, rounding alone can multiply a gap.
_SMALLEST_GROWN_GAP = 0.03
# Rounding flips a few routes in a hundred. Unrelated routes almost never match.
_MAX_ROUTE_DISAGREEMENT = 0.75
_USUAL_CAUSES = (
    "The usual causes: the samples come from other weights than model.name, their logprobs are from before "
    "temperature or truncation, or the engine applied sampling settings of its own."
)


def measure(policy: Policy, experiences: Sequence[Experience], budget: int, **options: bool) -> Reduced:
    """A collective. Mismatch over every rank's `experiences`, scored with these options of `replay.score`."""
    metrics = Metrics.mean("check/gap", 0, 0)
    with torch.no_grad(), policy.arithmetic():
        for micro in spread(experiences, budget, policy):
            batch = micro.batch
            scores = policy.score(batch, **options)
            if not micro.is_filler:
                gaps = (scores.logprobs - batch.sampler_logprobs).abs().clamp(max=_LARGEST_TOKEN_GAP)
                metrics += Metrics.mean("check/gap", gaps.sum(), batch.mask.sum()) + scores.metrics
                metrics += correct(scores.logprobs, batch.sampler_logprobs, micro.advantages, batch.mask).metrics
    return metrics.reduce()


class AgreementCheck:
    def __init__(self, config: Config, policy: Policy, folder: Path) -> None:
        self._config = config
        self._policy = policy
        self._folder = folder
        self._is_embedded = config.data.rollouts is None and config.sampler.kind == "embedded"
        self._first_gap: float | None = None
        self._gap: float | None = None

    def run(self, experiences: Sequence[Experience], version: int) -> None:
        """A collective. `experiences` were drawn from the policy as it is now."""
        # An ablation of a replay is no reason to stop, so whatever was recorded is used. The exception is a
        # recording whose routes or support the user has turned off, perhaps because they are wrong.
        is_live, settings = self._config.data.rollouts is None, self._config.replay
        routes, support = is_live or settings.routes, is_live or settings.support
        budget = self._config.batch.micro_tokens
        found = measure(self._policy, experiences, budget, routes=routes, support=support, rebuild_support=support)
        if not found.get("mismatch/tokens"):
            self._gap = None
            warn_once("Sampler and trainer were not compared, since the check's samples were all lost or masked.")
            return
        self._gap = found["check/gap"]
        if symptom := self._symptom(self._gap, found.get("routing/disagreement", 0.0)):
            raise ReplayError(self._explain(symptom, experiences, version, routes))
        if self._first_gap is None:
            self._first_gap = self._gap
            say(f"Sampler and trainer agree: their logprobs differ by {self._gap:.2g} a token")

    def metrics(self) -> Metrics:
        return Metrics() if self._gap is None else Metrics.mean("check/gap", self._gap)

    def _symptom(self, gap: float, route_disagreement: float) -> str | None:
        check, sampler = self._config.check, self._config.sampler
        is_quantised = self._is_embedded and sampler.embedded.precision in ("int8", "int4")
        limit = check.max_gap or (_MAX_QUANTISED_GAP if is_quantised else _MAX_GAP)
        if not gap <= limit:
            return f"their logprobs differ by {gap:.3g} a token, and check.max_gap is {limit:g}"
        growth = math.inf if self._is_embedded or check.max_growth is None else check.max_growth
        if self._first_gap is not None and gap > _SMALLEST_GROWN_GAP and gap > growth * max(self._first_gap, 1e-9):
            return (
                f"their logprobs differ by {gap:.3g} a token, up from {self._first_gap:.3g} at the first check, "
                f"and check.max_growth is {growth:g}"
            )
        if route_disagreement > _MAX_ROUTE_DISAGREEMENT and not is_quantised:
            return f"the trainer's routers would choose other experts in {route_disagreement:.0%} of cases"
        return None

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
    switches = {"nothing": (False, False), "support": (False, True), "routes": (True, False), "both": (True, True)}
    say_replay_table(
        {
            label: measure(policy, samples, budget, routes=routes, support=support, rebuild_support=support)
            for label, (routes, support) in switches.items()
        }
    )


def say_replay_table(rows: Mapping[str, Mapping[str, float]]) -> None:
    tokens = next(iter(rows.values())).get("mismatch/tokens", 0)
    say(f"\nMismatch between sampler and trainer, on {tokens:.0f} tokens:")
    say(f"  {'replayed':<20}{'k1 (bias)':>12}{'k3 (noise)':>12}{'mean ratio':>12}")
    for label, values in rows.items():
        k1, k3, ratio = (values.get(f"mismatch/{key}", float("nan")) for key in ("k1", "k3", "ratio_mean"))
        say(f"  {label:<20}{k1:>12.5f}{k3:>12.5f}{ratio:>12.4f}")
