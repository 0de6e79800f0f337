"""Recipes as verl's policy losses, chosen by `actor_rollout_ref.actor.policy_loss.loss_mode`."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY, register_policy_loss
from verl.workers.config import ActorConfig

from replay.errors import ReplayError
from replay.integrations.verl.batches import RECORD_LOGPROBS
from replay.losses import PRESETS, Recipe, Totals, policy_loss
from replay.metrics import Metrics

# verl's own policy losses read these. Each maps to its counterpart in a recipe.
_LOSS_SETTINGS = {
    "clip_ratio": "objective=PPO(clip_low=..., clip_high=...)",
    "clip_ratio_low": "objective=PPO(clip_low=...)",
    "clip_ratio_high": "objective=PPO(clip_high=...)",
    "clip_ratio_c": "objective=PPO(dual_clip=...)",
    "tau_pos": "objective=SAPO(tau_positive=...)",
    "tau_neg": "objective=SAPO(tau_negative=...)",
}
# What a recipe may need and verl cannot give it.
_UNAVAILABLE = {
    "needs_members": "verl's rollouts hold neither supports nor top logprobs",
    "needs_staleness": "verl's batches do not say how old each token is",
    "needs_prepass": "verl makes no pass for normalize=True, shrink_denominator=True, M2PO or RouteDrift",
    "needs_ref_logprobs": "verl adds the KL penalty itself: use actor.use_kl_loss",
    "needs_entropy": "verl adds the entropy bonus itself: use actor.entropy_coeff",
}


@dataclass
class LossInputs:
    """What verl does not hand to a policy loss. The engine sets one for each micro-batch, and reads `metrics` back."""

    sampler_logprobs: Tensor | None
    totals: Totals
    skips_old_pass: bool
    metrics: Metrics | None = None


loss_inputs: ContextVar[LossInputs] = ContextVar("loss_inputs")


def register_recipe(name: str, recipe: Recipe) -> None:
    """Offer `recipe` as `loss_mode=name`. Call it in a module of your own, and name that module in `external_lib`."""
    if not isinstance(recipe, Recipe):
        raise ReplayError(f"register_recipe takes a Recipe, such as preset('dapo'), not a {type(recipe).__name__}.")
    if name in POLICY_LOSS_REGISTRY:
        raise ReplayError(f"verl already has a policy loss named {name!r}. Choose another name.")
    if obstacle := _obstacle(recipe):
        raise ReplayError(f"The recipe {name!r} cannot run in verl, because {obstacle}.")
    register_policy_loss(name)(partial(_loss, name, recipe))


def register_presets() -> None:
    for name, recipe in PRESETS.items():
        if not _obstacle(recipe):
            register_recipe(f"replay_{name}", recipe)


def _obstacle(recipe: Recipe) -> str | None:
    return next((reason for need, reason in _UNAVAILABLE.items() if getattr(recipe, need)), None)


def _loss(
    name: str,
    recipe: Recipe,
    old_log_prob: Tensor,
    log_prob: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    loss_agg_mode: str,
    config: Any,
    rollout_is_weights: Tensor | None = None,
) -> tuple[Tensor, dict[str, float]]:
    inputs = loss_inputs.get(None)
    if inputs is None:
        raise ReplayError(f"loss_mode={name} runs only in an update of the actor on verl's FSDP engine.")
    if inputs.sampler_logprobs is None:
        raise ReplayError(f"loss_mode={name} takes its ratios against the sampler's logprobs. {RECORD_LOGPROBS}")
    if rollout_is_weights is not None:
        raise ReplayError(
            f"loss_mode={name} corrects for the sampler itself, so verl's weights would count the mismatch twice. "
            "Set algorithm.rollout_correction.rollout_is=null."
        )
    if recipe.needs_old_logprobs and inputs.skips_old_pass:
        raise ReplayError(
            f"loss_mode={name} weights by the old policy's logprobs, which bypass mode never computes. "
            "Set algorithm.rollout_correction.bypass_mode=False."
        )
    out = policy_loss(
        log_prob,
        inputs.sampler_logprobs,
        advantages,
        response_mask,
        recipe=_reconciled(name, recipe, loss_agg_mode, config),
        old_logprobs=old_log_prob if recipe.needs_old_logprobs else None,
        totals=inputs.totals,
    )
    inputs.metrics = out.metrics
    return out.loss.clone(), {}  # verl adds its entropy and KL terms in place


def _reconciled(name: str, recipe: Recipe, loss_agg_mode: str, config: Any) -> Recipe:
    """The recipe that agrees with the actor's config, so that neither is silently ignored."""
    for setting, counterpart in _LOSS_SETTINGS.items():
        if getattr(config, setting) != getattr(ActorConfig, setting):
            raise ReplayError(
                f"actor.{setting} sets up verl's own loss, which loss_mode={name} replaces. Remove it, and pass "
                f"a recipe with {counterpart} to replay.integrations.verl.register_recipe."
            )
    if loss_agg_mode not in (ActorConfig.loss_agg_mode, recipe.aggregation):
        raise ReplayError(
            f"actor.loss_agg_mode is {loss_agg_mode}, but loss_mode={name} aggregates by {recipe.aggregation}. Make "
            "them equal, or remove the first."
        )
    if config.loss_scale_factor is not None:
        return replace(recipe, max_length=config.loss_scale_factor)
    if recipe.aggregation == "seq-mean-token-sum-norm" and recipe.max_length == Recipe.max_length:
        raise ReplayError(
            f"loss_mode={name} divides by a constant length. Set actor.loss_scale_factor to data.max_response_length."
        )
    return recipe
