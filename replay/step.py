"""One optimiser update's forward passes and loss. The trainer and the TRL adapter both run this."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.losses import LossOutput, Recipe, Stale, Totals, correct, policy_loss, totals
from replay.metrics import Metrics
from replay.rollouts import Batch
from replay.scoring import Scores, route_drift, score
from replay.scoring.split import dividing


@dataclass
class MicroBatch:
    """A batch with the tensors that its loss needs.

    A filler has nothing to learn from. It gives a rank the same passes, and so the same collectives, as its peers.
    Where an episode has several sequences, `episodes` and `episode_tokens` are as for `policy_loss`. Give both.
    """

    batch: Batch
    advantages: Tensor
    staleness: Tensor | None = None
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None
    is_filler: bool = False
    episodes: list[int] | None = None
    episode_tokens: Tensor | None = None


class Denominators(NamedTuple):
    """An update's counts over all ranks: of what it was given, and of what its recipe divides by."""

    given: Totals
    of_loss: Totals


class MicroLoss(NamedTuple):
    """`loss` is a share of the whole update, scaled for the ranks' averaging. Nothing may divide it again."""

    loss: Tensor
    metrics: Metrics
    scores: Scores


@dataclass(frozen=True)
class UpdateRule:
    """How micro-batches become a loss.

    Attributes:
        score_options: `routes`, `support`, `layout`, `rebuild_support` and `sequence_group`, for every call of `score`.
        load_balancing: Coefficient of the routers' load-balancing loss, a mean over the update's sequences.
        anchors_on_old: Take the ratio against the old policy, also where the recipe does not need that.
        keeps_trainer_routes: Where no routes are forced, force those that the old policy chose.
        data_group: One rank for each distinct micro-batch, so one of each sequence group. All ranks by default.
    """

    recipe: Recipe
    score_options: Mapping[str, Any] = field(default_factory=dict)
    load_balancing: float = 0.0
    anchors_on_old: bool = False
    keeps_trainer_routes: bool = False
    data_group: "dist.ProcessGroup | None" = None

    def __post_init__(self) -> None:
        if self.data_group is None and dividing(self.score_options.get("sequence_group")) is not None:
            raise ReplayError(
                "The ranks of a sequence_group hold the same sequences, which a count over all ranks would repeat. "
                "Also pass data_group, with one rank of each sequence group."
            )
        if self.recipe.needs_route_drift and (self.score_options.get("routes", True) or self.keeps_trainer_routes):
            raise ReplayError(
                "The RouteDrift rule compares the sampler's routes with the trainer's free choice, so it takes the "
                "place of replay. Set replay.routes=false and replay.trainer_routes=false, or routes=False among the "
                "score_options."
            )
        if self.recipe.estimate_old and self.anchors_on_old:
            raise ReplayError("estimate_old takes the place of the old policy's pass. Set loss.anchor=auto.")

    @property
    def needs_old_logprobs(self) -> bool:
        return self.anchors_on_old or self.recipe.needs_old_logprobs

    @property
    def ignores_zero_advantages(self) -> bool:
        """Whether a sequence without an advantage can be left out. With a pre-pass it moves the others' weights."""
        return self.recipe.ignores_zero_advantages and not self.recipe.needs_prepass and not self.load_balancing

    @torch.no_grad()
    def reference_logprobs(self, reference: nn.Module, batch: Batch) -> Tensor:
        """Scores by the reference's own routes, over the policy's support or the vocabulary as the recipe says."""
        options = {"support": False} if self.recipe.needs_full_logprobs else {}
        return self._score(reference, batch, routes=False, **options).logprobs

    @torch.no_grad()
    def old_policy(self, model: nn.Module, batch: Batch, weights_will_move: bool) -> tuple[Batch, Tensor | None]:
        """Call before the weights change. Returns the batch to train on, and the old logprobs if they are needed.

        While the weights stay as they are, the training pass itself gives the old logprobs.
        """
        if not (self.keeps_trainer_routes or (weights_will_move and self.needs_old_logprobs)):
            return batch, None
        scores = self._score(model, batch)
        if self.keeps_trainer_routes and scores.routes is not None:
            batch = batch.with_routes(scores.routes)
        return batch, scores.logprobs if self.needs_old_logprobs else None

    @torch.no_grad()
    def denominators(self, model: nn.Module, micro_batches: Iterable[MicroBatch], given: Totals) -> Denominators:
        """Find what the loss divides by. A collective; a recipe that `needs_prepass` costs a pass over the update."""
        if not self.recipe.needs_prepass:
            return Denominators(given, given)
        corrections = []
        for micro in micro_batches:
            scores = self._training_score(model, micro.batch)
            drift = self._route_drift(model, micro.batch, scores)
            corrections.append(correct(**self._loss_arguments(micro, scores.logprobs), route_drift=drift))
        return Denominators(given, totals(corrections, group=self.data_group))

    def loss(self, model: nn.Module, micro: MicroBatch, denominators: Denominators | None) -> MicroLoss:
        """The training pass. Without `denominators`, this micro-batch is the whole update."""

        def loss_of(logprobs: Tensor, **scored: Any) -> LossOutput:
            arguments, step = self._loss_arguments(micro, logprobs), denominators and denominators.of_loss
            arguments["episode_tokens"] = None if self.recipe.needs_whole_episodes else micro.episode_tokens
            return policy_loss(**arguments, **scored, totals=step, ref_logprobs=micro.ref_logprobs)

        options: dict[str, Any] = {"entropy_grad": self.recipe.needs_entropy, "load_balancing": self.load_balancing > 0}
        options["full_logprobs"] = is_full = self.recipe.needs_full_logprobs
        # Under fp16, accelerate's gradient scaler multiplies the loss by a number that no hint foresees.
        device = micro.batch.device.type
        is_scaled = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
        if _is_per_token(self.recipe) and not (micro.is_filler or is_scaled):
            # `score` asks for the hint only where the two kinds of logprob are the same.
            options["loss_hint"] = lambda logprobs: loss_of(logprobs, full_logprobs=logprobs if is_full else None).loss
        scores = self._training_score(model, micro.batch, **options)
        if micro.is_filler:
            return MicroLoss(0 * scores.logprobs.sum(), Metrics(), scores)
        out = loss_of(
            scores.logprobs,
            members=scores.members,
            entropy=scores.entropy,
            full_logprobs=scores.full_logprobs,
            route_drift=self._route_drift(model, micro.batch, scores),
        )
        loss, metrics = out.loss, scores.metrics + out.metrics
        if scores.load_balancing_loss is not None:
            lengths = micro.batch.mask.sum(dim=1)  # An episode's sequences share its place in the mean, by length.
            counted = lengths / (lengths if micro.episode_tokens is None else micro.episode_tokens).clamp(min=1)
            imbalance, own = (scores.load_balancing_loss * counted).sum(), counted.sum()
            sequences, ranks = (denominators.given.sequences, denominators.given.ranks) if denominators else (own, 1)
            loss = loss + self.load_balancing * imbalance * ranks / sequences.clamp(min=1)
            metrics += Metrics.mean("train/load_balancing_loss", imbalance, own)
        return MicroLoss(loss, metrics, scores)

    def _score(self, model: nn.Module, batch: Batch, **options: Any) -> Scores:
        return score(model, batch, **{**self.score_options, **options})

    def _training_score(self, model: nn.Module, batch: Batch, **options: Any) -> Scores:
        return self._score(model, batch, **options, **({"routes": True} if self.keeps_trainer_routes else {}))

    def _route_drift(self, model: nn.Module, batch: Batch, scores: Scores) -> Tensor | None:
        return route_drift(model, batch, scores) if self.recipe.needs_route_drift else None

    def _loss_arguments(self, micro: MicroBatch, logprobs: Tensor) -> dict[str, Any]:
        is_own_anchor = micro.old_logprobs is None and self.needs_old_logprobs
        return {
            "logprobs": logprobs,
            "sampler_logprobs": micro.batch.sampler_logprobs,
            "advantages": micro.advantages,
            "mask": micro.batch.mask,
            "recipe": self.recipe,
            "old_logprobs": logprobs.detach() if is_own_anchor else micro.old_logprobs,
            "staleness": micro.staleness,
            "episodes": micro.episodes if self.recipe.needs_whole_episodes else None,
        }


def _is_per_token(recipe: Recipe) -> bool:
    """Whether each token's gradient is known to depend on that token's logprob alone."""
    if recipe.needs_prepass:
        return False
    recipe = replace(recipe, reject=tuple(rule for rule in recipe.reject if type(rule) is not Stale))
    return not (recipe.needs_whole_episodes or recipe.needs_entropy or recipe.needs_members)
