"""Takes one step's updates: first the passes at unchanged weights, then the gradients."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from replay.errors import warn_once
from replay.metrics import Metrics
from replay.rollouts import Batch
from replay.scoring import Scores
from replay.step import MicroBatch, UpdateRule
from trainers.config.schema import Config
from trainers.planning import Update
from trainers.policy import Policy, learning_rate
from trainers.run.signals import StopRequest

Observer = Callable[[Batch, Scores], None]


class Learner:
    """`observe` sees each micro-batch of a step's first update, which runs at the weights from before the step."""

    def __init__(self, config: Config, rule: UpdateRule, policy: Policy, observe: Observer, stop: StopRequest) -> None:
        self._config = config
        self._rule = rule
        self._policy = policy
        self._observe = observe
        self._stop = stop

    def learn(self, updates: Sequence[Update], step: int) -> Metrics:
        """Raises `Stopped` only while no weight has changed."""
        schedule = list(updates) * self._config.batch.epochs
        metrics = Metrics.max("train/learning_rate", learning_rate(self._config.optimizer, step, self._config.steps))
        norms = []
        with self._policy.arithmetic():
            for update in updates:
                for micro in self._passes(update, may_stop=True):
                    self._prepare(micro, step, weights_will_move=len(schedule) > 1)
            for number, update in enumerate(schedule):
                metrics += self._accumulate(update, is_first=number == 0)
                norms.append(self._policy.apply_gradient(step))
        return metrics + _gradient_metrics(norms)

    def _passes(self, update: Update, may_stop: bool) -> Iterator[MicroBatch]:
        for micro in update.micro_batches:
            if may_stop:
                self._stop.check()
            yield micro

    def _prepare(self, micro: MicroBatch, step: int, weights_will_move: bool) -> None:
        # A recording's version labels count the steps of some other run. This one starts from the recorded policy.
        unlabelled = self._config.data.rollouts is not None or micro.is_filler
        micro.staleness = torch.full_like(micro.batch.groups, step) if unlabelled else micro.batch.staleness(step)
        if self._rule.recipe.needs_ref_logprobs:
            with self._policy.reference() as reference:
                micro.ref_logprobs = self._rule.reference_logprobs(reference, micro.batch)
        micro.batch, micro.old_logprobs = self._rule.old_policy(self._policy.model, micro.batch, weights_will_move)

    def _accumulate(self, update: Update, is_first: bool) -> Metrics:
        model, metrics = self._policy.model, Metrics()
        denominators = self._rule.denominators(model, self._passes(update, may_stop=is_first), update.totals)
        for micro in self._passes(update, may_stop=is_first):
            with self._policy.accumulating(is_last=micro is update.micro_batches[-1]):
                loss, measured, scores = self._rule.loss(model, micro, denominators)
                self._policy.backward(loss)
            metrics += measured
            if is_first and not micro.is_filler:
                self._observe(micro.batch, scores)
        return metrics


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
