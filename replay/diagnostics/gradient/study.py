"""The forward and backward passes that compare ways of training on the same samples."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from replay.diagnostics.causes.passes import is_half
from replay.diagnostics.diagnosis import Diagnosis
from replay.diagnostics.gradient.advice import CORRECTIONS, Situation, advise
from replay.diagnostics.gradient.effects import FEWEST_FOR_INTERVALS, Effect, Gradient, estimate_effects
from replay.diagnostics.gradient.parts import Part, micro_batches, split
from replay.diagnostics.gradient.subset import Subset
from replay.diagnostics.remedies import REPLAYS
from replay.diagnostics.text import count
from replay.errors import ReplayError
from replay.losses import PRESETS, Ratio, Recipe, Reinforce, policy_loss
from replay.losses.recipe import as_recipe, rankings
from replay.losses.reductions import MAX_LOG_RATIO
from replay.models.wrappers import input_device
from replay.precision import emulated_half_matmuls
from replay.rollouts import Batch, Experience, Sampling
from replay.rollouts.experience import with_labels
from replay.routing import find_routers
from replay.scoring import Scores, score
from replay.scoring.probe import undisturbed
from replay.scoring.targets import Distribution, distribution_of
from replay.step import MicroBatch

_UNCORRECTED = Recipe(objective=Reinforce(), aggregation="token-sum")
# With any other finding, the sampler's logprobs may not be the probabilities that the tokens were drawn with.
_SPARE_THE_LOGPROBS = {"weights_differ", "routes_shifted", "routes_layer_order", "routes_span"}


class _Way(NamedTuple):
    routes: bool
    support: bool
    recipe: Recipe


class Study:
    """Checks its arguments at once, so that a mistake does not wait for the doctor's own passes."""

    def __init__(
        self, model: nn.Module | None, rollouts: Sequence[Experience], recipe: Recipe | str, parameters: str | None
    ) -> None:
        if model is None:
            raise ReplayError("A gradient needs a model. Pass --model, or leave out --gradient.")
        self._model, self._rollouts = model, rollouts
        self._recipe, self._subset = as_recipe(recipe), Subset(model, parameters)
        if ranked := rankings(self._recipe):
            raise ReplayError(
                f"{ranked[0].name} ranks a whole step, so its gradient cannot be measured on independent parts of "
                "one. Pass a --recipe without it."
            )
        if self._recipe.needs_members and not all(map(_has_members, rollouts)):
            raise ReplayError(
                "This recipe needs the sampler's logprob of every member of each token's support or top logprobs, and "
                "the rollouts lack them. Ask the engine for them, or pass another --recipe."
            )

    def run(self, diagnosis: Diagnosis, budget: int, routes: bool, progress: Callable[[str], None] | None) -> Gradient:
        samples, notes = _trainable(self._rollouts, diagnosis.logprob_kind, routes)
        parts = split(samples, budget)
        samples = [each for part in parts for each in _samples_of(part)]
        situation = self._situation(samples, diagnosis, routes)
        ways = _ways(situation, self._recipe, all(map(_has_members, samples)))
        reference = [name for name in ways if name in REPLAYS][-1]
        tokens = [sum(int(each.action_mask.sum()) for each in _samples_of(part)) for part in parts]
        trusts = {finding.cause for finding in diagnosis.findings} <= _SPARE_THE_LOGPROBS

        effects: tuple[Effect, ...] = ()
        if len(parts) > 1:
            drifts, gradients = self._sums(parts, ways, trusts, progress)
            effects = estimate_effects(drifts, gradients, tokens, reference)
            notes += self._caveats(samples, trusts, has_gradients=bool(gradients))
        if len(parts) < FEWEST_FOR_INTERVALS:
            notes.append(
                f"The samples make {count(len(parts), 'independent part')}. Removing the noise takes 2, and intervals "
                f"take {FEWEST_FOR_INTERVALS}: give rollouts of more prompts."
            )
        settings, advice = advise({each.name: each for each in effects}, reference, situation)
        sizes = self._subset.size, self._subset.kept, len(parts), len(samples), sum(tokens)
        return Gradient(effects, reference, _in_words(self._recipe), settings, advice, tuple(notes), *sizes)

    def _situation(self, samples: Sequence[Experience], diagnosis: Diagnosis, routes: bool) -> Situation:
        drawn = list(map(_distribution, samples))
        has_routes = any(each.routed_experts is not None for each in samples)
        return Situation(
            has_routes=has_routes,
            lacks_routes=routes and not has_routes and bool(find_routers(self._model)),
            has_support=any(each.is_replayed or each.is_truncated for each in drawn),
            lacks_support=any(not each.is_as_drawn or (each.is_truncated and not each.is_replayed) for each in drawn),
            has_faults=any(finding.cause != "weights_differ" for finding in diagnosis.findings),
            preset=_preset_of(self._recipe),
            is_centred=self._recipe.advantages != "reward",
            engine=samples[0].engine if samples else None,
        )

    def _sums(
        self, parts: list[Part], ways: dict[str, _Way], trusts: bool, progress: Callable[[str], None] | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Each way's [parts, kept] drift and real gradient. The second is empty if no sample has an advantage."""
        drifts: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(parts), self._subset.kept))
        gradients: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(parts), self._subset.kept))
        spans = (span for each in self._rollouts for span in each.weight_versions)
        version = max((span.step for span in spans), default=0) if self._recipe.needs_staleness else None
        products = emulated_half_matmuls(input_device(self._model)) if is_half(self._model) else nullcontext()
        with undisturbed(self._model), self._subset.differentiated(), products:
            for number, part in enumerate(parts):
                if progress:
                    progress(f"Measuring gradients: {number} of {len(parts)} parts")
                for micro in micro_batches(part, self._recipe, version):
                    for routes in sorted({way.routes for way in ways.values()}):
                        sharing = {name: way for name, way in ways.items() if way.routes == routes}
                        for name, drift, gradient in self._pass(micro, routes, sharing, trusts):
                            drifts[name][number] += drift
                            if gradient is not None:
                                gradients[name][number] += gradient
        return {name: drifts[name] for name in ways}, dict(gradients)

    def _pass(
        self, micro: MicroBatch, routes: bool, ways: dict[str, _Way], trusts: bool
    ) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """One forward pass, and for each of the `ways` that share it a backward pass for the drift and the gradient."""
        scores = score(self._model, micro.batch, routes=routes, rebuild_support=True, full_logprobs=True)
        batch = micro.batch.to(scores.logprobs.device)
        advantages = micro.advantages.to(batch.device)
        noise = _noise(scores, batch) if trusts else 0
        for name, way in ways.items():
            logprobs = scores.logprobs if way.support or scores.full_logprobs is None else scores.full_logprobs
            constant, real = (
                policy_loss(
                    *(logprobs, batch.sampler_logprobs, each, batch.mask),
                    recipe=way.recipe,
                    old_logprobs=logprobs.detach() if way.recipe.needs_old_logprobs else None,
                    members=scores.members if way.recipe.needs_members else None,
                    staleness=None if micro.staleness is None else micro.staleness.to(batch.device),
                    episodes=micro.episodes,
                ).loss
                for each in (torch.ones_like(advantages), advantages)
            )
            gradient = self._subset.gradient
            yield name, gradient(constant - noise), gradient(real) if micro.advantages.any() else None

    def _caveats(self, samples: Sequence[Experience], trusts: bool, has_gradients: bool) -> Iterator[str]:
        if not has_gradients:
            yield "No group has rewards that differ, so there is no real gradient to set the drift beside."
        if not trusts or not all(_is_exact(each)[each.action_mask].all() for each in samples):
            yield (
                "Where a token's true support and probability are unknown, most of the drift's noise cannot be "
                "subtracted, so its intervals are wider."
            )
        if replace(_comparable(self._recipe), aggregation="token-mean") != self._recipe:
            yield "The recipe was measured as a plain mean over tokens, without its reference KL or entropy bonus."


def _noise(scores: Scores, batch: Batch) -> Tensor:
    """A loss whose expected gradient is exactly 0, and whose noise is nearly that of a constant reward's.

    Over the support that a token was drawn from, `Σ q·(p/q)·∇log p = ∇Σ p = 0`. Subtracting this leaves noise in
    proportion to the mismatch, so a drift shows in thousands of tokens where it would take millions.
    """
    is_exact = nn.utils.rnn.pad_sequence(list(map(_is_exact, batch.experiences)), batch_first=True).to(batch.device)
    ratios = (scores.logprobs.detach() - batch.sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()
    return -(ratios * scores.logprobs * (is_exact & batch.mask)).sum()


def _distribution(sample: Experience) -> Distribution:
    return distribution_of(sample, support=True, rebuild_support=True)


def _is_exact(sample: Experience) -> Tensor:
    """[C] whether the sampler's logprob is that of the draw, over the same tokens as the trainer's."""
    drawn = _distribution(sample)
    if drawn.is_replayed and drawn.is_truncated and drawn.support is not None:
        return drawn.support.counts > 0
    return torch.full_like(sample.action_mask, drawn.is_as_drawn and not drawn.is_truncated)


def _has_members(sample: Experience) -> bool:
    support = sample.support
    if support is None or support.logprobs is None or not len(support.ids) or support.logprobs.isnan().any():
        return not sample.action_mask.any()
    return not support.replayed or sample.logprob_kind in (None, "processed")


def _samples_of(part: Part) -> list[Experience]:
    return [each for group in part for episode in group for each in episode.experiences if each.action_mask.any()]


def _trainable(rollouts: Sequence[Experience], kind: str | None, routes: bool) -> tuple[list[Experience], list[str]]:
    """The samples that a trainer could use, labelled as the doctor found them, and notes on the rest."""
    samples = [
        with_labels(
            each,
            sampling=each.sampling or Sampling(),
            logprob_kind=each.logprob_kind or kind,
            routed_experts=each.routed_experts if routes else None,
        )
        for each in rollouts
    ]
    has_rewards = any(map(_has_reward, samples))
    reasons: dict[str, Callable[[Experience], bool]] = {
        "sampled greedily": lambda each: each.sampling is not None and each.sampling.greedy,
        "whose kind of logprob is unknown": lambda each: not each.logprob_kind and each.sampling != Sampling(),
        "without a reward": lambda each: has_rewards and not _has_reward(each),
    }
    notes = []
    for reason, applies in reasons.items():
        kept = [each for each in samples if not applies(each)]
        if len(kept) < len(samples):
            notes.append(f"The gradient leaves out {count(len(samples) - len(kept), 'sequence')} {reason}.")
        samples = kept
    return samples if has_rewards else [with_labels(each, reward=None) for each in samples], notes


def _has_reward(sample: Experience) -> bool:
    return sample.reward is not None and not math.isnan(sample.reward)


def _ways(situation: Situation, recipe: Recipe, has_members: bool) -> dict[str, _Way]:
    ways = {
        name: _Way(routes, support, _UNCORRECTED)
        for name, (routes, support) in REPLAYS.items()
        if routes <= situation.has_routes and support <= situation.has_support
    }
    corrections = {name: PRESETS[preset] for name, preset in CORRECTIONS.items()} | {"recipe": recipe}
    return ways | {
        name: _Way(situation.has_routes, situation.has_support, _comparable(each))
        for name, each in corrections.items()
        if has_members or not each.needs_members
    }


def _comparable(recipe: Recipe) -> Recipe:
    """Without the terms that give a constant reward a gradient at no mismatch, and the scales of a whole step."""
    weight = replace(recipe.weight, normalize=False) if isinstance(recipe.weight, Ratio) else recipe.weight
    return replace(recipe, weight=weight, aggregation="token-sum", kl=None, entropy_bonus=0.0)


def _preset_of(recipe: Recipe) -> str | None:
    return next((name for name, each in PRESETS.items() if each == recipe), None)


def _in_words(recipe: Recipe) -> str:
    values = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
    changes = (f"{name}={value!r}" for name, value in values.items() if value != getattr(Recipe(), name))
    return _preset_of(recipe) or f"Recipe({', '.join(changes)})"
