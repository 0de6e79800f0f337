"""Reconcile a `GRPOConfig` with a recipe, so that neither is silently ignored."""

from dataclasses import replace
from typing import Any

from replay.errors import ReplayError, warn_once
from replay.losses import Recipe, ReferenceKL, preset

# TRL's own loss reads these. Each maps to its counterpart in a recipe.
_LOSS_SETTINGS = {
    "loss_type": "a preset, such as recipe='dapo'",
    "epsilon": "objective=PPO(clip_low=...)",
    "epsilon_high": "objective=PPO(clip_high=...)",
    "delta": "objective=PPO(dual_clip=...)",
    "importance_sampling_level": "objective=GSPO()",
    "sapo_temperature_pos": "objective=SAPO(tau_positive=...)",
    "sapo_temperature_neg": "objective=SAPO(tau_negative=...)",
    "off_policy_mask_threshold": "reject=[OffPolicySequence(...)]",
    "vllm_importance_sampling_mode": "weight=Truncate(...) or Mask(...)",
    "vllm_importance_sampling_clip_min": "weight=Clip(low=...) or Mask(low=...)",
    "vllm_importance_sampling_clip_max": "weight=Truncate(high=...) or Mask(high=...)",
    "entropy_coef": "entropy_bonus=...",
    "use_adaptive_entropy": "a fixed entropy_bonus",
    "top_entropy_quantile": "an objective of your own",
}


def reconcile(recipe: Recipe | str, args: Any) -> Recipe:
    for name, counterpart in _LOSS_SETTINGS.items():
        if hasattr(args, name) and getattr(args, name) != args.__dataclass_fields__[name].default:
            raise ReplayError(
                f"GRPOConfig.{name} sets up TRL's own loss, which the recipe replaces. Remove it and use {counterpart}."
            )
    if not isinstance(recipe, Recipe):
        recipe = preset(recipe, max_length=args.max_completion_length or Recipe.max_length)
    if recipe.advantages != "grpo" and args.scale_rewards != "none":
        warn_once(
            f"The recipe goes with {recipe.advantages} advantages, but TRL computes them and divides by the rewards' "
            "standard deviation. Set scale_rewards='none' in GRPOConfig to stop that."
        )
    return _with_beta(recipe, args)


def _with_beta(recipe: Recipe, args: Any) -> Recipe:
    if recipe.kl is None and args.beta:
        return replace(recipe, kl=ReferenceKL(args.beta, "unbiased" if args.use_bias_correction_kl else "k3"))
    if recipe.kl is not None and recipe.kl.coef != args.beta:
        raise ReplayError(
            f"The recipe's KL coefficient is {recipe.kl.coef} but GRPOConfig.beta is {args.beta}. Make them equal: "
            "beta is what makes TRL keep a reference model."
        )
    return recipe
