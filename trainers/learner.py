"""One step's learning: the passes at unchanged weights, then the updates."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import replay
from replay.errors import warn_once
from replay.losses import Totals, correct
from replay.metrics import Metrics
from replay.rollouts import Batch
from replay.scoring import Scores
from trainers.config.objective import Objective
from trainers.config.schema import Config
from trainers.planning import MicroBatch, Update
from trainers.policy import Policy, learning_rate
from trainers.run.signals import StopRequest

Observer = Callable[[Batch, Scores], None]


class Learner:
    """`observe` sees each micro-batch of a step's first update, which runs at the weights from before the step."""

    def __init__(
        self, config: Config, objective: Objective, policy: Policy, observe: Observer, stop: StopRequest
    ) -> None:
        self._stop = stop
        self._config = config
        self._objective = objective
        self._recipe = objective.recipe
        self._policy = policy
        self._observe = observe
        self._forces_routes = config.replay.routes or config.replay.trainer_routes

    def learn(self, updates: Sequence[Update], step: int) -> Metrics:
        """Raises `Stopped` only while no weight has changed."""
        schedule = list(updates) * self._config.batch.epochs
        metrics = Metrics.max("train/learning_rate", learning_rate(self._config.optimizer, step, self._config.steps))
        norms = []
        with self._policy.arithmetic():
            for update in updates:
                for micro in self._passes(update, may_stop=True):
                    self._record_before_updates(micro, weights_will_move=len(schedule) > 1)
            for number, update in enumerate(schedule):
                metrics += self._accumulate(update, step, is_first=number == 0)
                norms.append(self._policy.apply_gradient(step))
        return metrics + _gradient_metrics(norms)

    def _passes(self, update: Update, may_stop: bool) -> Iterator[MicroBatch]:
        for micro in update.micro_batches:
            if may_stop:
                self._stop.check()
            yield micro

    @torch.no_grad()
    def _record_before_updates(self, micro: MicroBatch, weights_will_move: bool) -> None:
        """With a single update, the old logprobs are those of the training pass itself, and need no pass here."""
        keeps_routes = self._config.replay.trainer_routes
        if self._recipe.needs_ref_logprobs:
            micro.ref_logprobs = self._policy.reference_logprobs(micro.batch)
        if keeps_routes or (weights_will_move and self._objective.is_decoupled):
            scores = self._policy.score(micro.batch)
            micro.old_logprobs = scores.logprobs if self._objective.is_decoupled else None
            if keeps_routes and scores.routes is not None:
                micro.batch = micro.batch.with_routes(scores.routes)

    def _accumulate(self, update: Update, step: int, is_first: bool) -> Metrics:
        totals = self._measured_totals(update, step, is_first) if self._recipe.needs_prepass else update.totals
        metrics = Metrics()
        for micro in self._passes(update, may_stop=is_first):
            with self._policy.accumulating(is_last=micro is update.micro_batches[-1]):
                scores = self._policy.score(
                    micro.batch,
                    routes=self._forces_routes,
                    entropy_grad=self._recipe.needs_entropy,
                    load_balancing=self._config.loss.load_balancing > 0,
                )
                if micro.is_filler:
                    self._policy.backward(0 * scores.logprobs.sum())
                    continue
                loss, loss_metrics = self._loss(micro, scores, totals, update.totals, step)
                self._policy.backward(loss)
            metrics += scores.metrics + loss_metrics
            if is_first:
                self._observe(micro.batch, scores)
        return metrics

    def _loss(
        self, micro: MicroBatch, scores: Scores, totals: Totals, unrejected: Totals, step: int
    ) -> tuple[Tensor, Metrics]:
        out = replay.policy_loss(
            **self._arguments(micro, scores.logprobs, step),
            totals=totals,
            members=scores.members,
            entropy=scores.entropy,
            ref_logprobs=micro.ref_logprobs,
        )
        if scores.load_balancing_loss is None:
            return out.loss, out.metrics
        imbalance = scores.load_balancing_loss.sum()
        loss = out.loss + self._config.loss.load_balancing * imbalance * unrejected.ranks / unrejected.sequences
        return loss, out.metrics + Metrics.mean("train/load_balancing_loss", imbalance, len(micro.batch))

    @torch.no_grad()
    def _measured_totals(self, update: Update, step: int, is_first: bool) -> Totals:
        """Self-normalised weights and shrinking denominators need the whole update before its first gradient."""
        corrections = []
        for micro in self._passes(update, may_stop=is_first):
            logprobs = self._policy.score(micro.batch, routes=self._forces_routes).logprobs
            corrections.append(correct(**self._arguments(micro, logprobs, step)))
        return replay.totals(corrections)

    def _arguments(self, micro: MicroBatch, logprobs: Tensor, step: int) -> dict[str, Any]:
        old_logprobs = micro.old_logprobs
        if old_logprobs is None and self._objective.is_decoupled:
            old_logprobs = logprobs.detach()
        # A recording's version labels count the steps of some other run. This one starts from the recorded policy.
        batch, is_recorded = micro.batch, self._config.data.rollouts is not None
        unlabelled = is_recorded or micro.is_filler
        return {
            "logprobs": logprobs,
            "sampler_logprobs": batch.sampler_logprobs,
            "advantages": micro.advantages,
            "mask": batch.mask,
            "recipe": self._recipe,
            "old_logprobs": old_logprobs,
            "staleness": torch.full_like(batch.groups, step) if unlabelled else batch.staleness(step),
        }


def _gradient_metrics(norms: Sequence[float]) -> Metrics:
    """Every rank has the same norms, so counts are reduced by their maximum."""
    finite = [norm for norm in norms if math.isfinite(norm)]
    if len(finite) < len(norms):
        warn_once("A gradient was not finite, so its update was skipped. train/skipped_updates counts these.")
    return (
        Metrics.mean("train/grad_norm", sum(finite), len(finite))
        + Metrics.max("train/updates", len(finite))
        + Metrics.max("train/skipped_updates", len(norms) - len(finite))
    )
