"""Which loss a `GRPOConfig` calls for, and what becomes of the settings that the adapter takes out of TRL's hands."""

from dataclasses import replace
from typing import Any

from replay.errors import ReplayError, warn_once
from replay.losses import Recipe, ReferenceKL, preset

# These set up TRL's own loss. Each maps to its counterpart in a recipe.
LOSS_SETTINGS = {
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
    "vllm_importance_sampling_cap": "weight=Truncate(high=...) or Mask(high=...)",
    "entropy_coef": "entropy_bonus=...",
    "use_adaptive_entropy": "a fixed entropy_bonus",
    "top_entropy_quantile": "an objective of your own",
}
# Only TRL's loss reads these too, but they say nothing about which loss is wanted.
_LOSS_DETAILS = (
    *("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"),
    *("entropy_target", "entropy_coef_min", "entropy_coef_max", "entropy_coef_delta"),
    *("vllm_importance_sampling_correction", "pad_to_multiple_of"),
)
_VLLM_CORRECTION = tuple(name for name in (*LOSS_SETTINGS, *_LOSS_DETAILS) if name.startswith("vllm_"))
_GENERATION = (
    *("generation_kwargs", "cache_implementation", "ds3_gather_for_generation", "vllm_structured_outputs_regex"),
    *("use_transformers_continuous_batching", "use_transformers_paged", "transformers_continuous_batching_config"),
)


class Settings:
    """The fields that differ from their defaults, noted before TRL's trainer fills any in."""

    def __init__(self, config: Any) -> None:
        fields = getattr(config, "__dataclass_fields__", {})
        values = {name: getattr(config, name, field.default) for name, field in fields.items()}
        self._changed = {name for name, value in values.items() if value != fields[name].default}
        if values.get("pad_to_multiple_of") is None:  # what the config makes of its default, "auto"
            self._changed.discard("pad_to_multiple_of")

    @property
    def shape_trls_loss(self) -> bool:
        return bool(self._changed & LOSS_SETTINGS.keys())

    def check(self, *, has_recipe: bool, has_sampler: bool, has_rollout_func: bool, has_tools: bool) -> None:
        """Refuse what contradicts the trainer's arguments, and warn of what they leave without effect."""
        if has_recipe:
            if name := next(filter(self._changed.__contains__, LOSS_SETTINGS), None):
                raise ReplayError(
                    f"GRPOConfig.{name} sets up TRL's own loss, which the recipe replaces. Leave out recipe to keep "
                    f"TRL's loss, or remove the setting and use {LOSS_SETTINGS[name]}."
                )
            self._warn(_LOSS_DETAILS, "on the loss, which is a recipe. With recipe=None it is TRL's")
        elif (has_sampler or has_rollout_func) and "use_vllm" not in self._changed:
            self._warn(_VLLM_CORRECTION, "without use_vllm. A recipe such as 'tis' corrects for any sampler")
        if has_sampler:
            if self._changed & {"generation_kwargs", "use_vllm"}:
                raise ReplayError("A sampler replaces TRL's generation, so set neither generation_kwargs nor use_vllm.")
            self._warn(_GENERATION, "on a sampler, which replaces TRL's generation")
        elif has_rollout_func and not has_tools:
            self._warn((*_GENERATION, "chat_template_kwargs"), "on the rollouts, unless rollout_func reads it")
        if not has_tools:
            self._warn(("max_tool_calling_iterations",), "without tools or environment_factory")

    def reconciled(self, recipe: Recipe | str, args: Any) -> Recipe:
        """The recipe with the settings that it shares with TRL: the length, and the KL penalty."""
        if not isinstance(recipe, Recipe):
            recipe = preset(recipe, max_length=args.max_completion_length or Recipe.max_length)
        if recipe.advantages == "reward":
            raise ReplayError("TRL always subtracts a group's mean reward, so it cannot use advantages='reward'.")
        if recipe.advantages != "grpo" and args.scale_rewards != "none":
            warn_once(
                f"The recipe goes with {recipe.advantages} advantages, but TRL computes them and divides by the "
                "rewards' standard deviation. Set scale_rewards='none' in GRPOConfig to stop that."
            )
        if recipe.kl is None:
            kl = ReferenceKL(args.beta, "unbiased" if args.use_bias_correction_kl else "k3", over="vocabulary")
            return replace(recipe, kl=kl) if args.beta else recipe
        if recipe.kl.coef != args.beta:
            raise ReplayError(
                f"The recipe's KL coefficient is {recipe.kl.coef} but GRPOConfig.beta is {args.beta}. Make them "
                "equal: beta is what makes TRL keep a reference model."
            )
        self._warn(("use_bias_correction_kl",), "on a recipe that has a kl of its own")
        return recipe

    def _warn(self, names: tuple[str, ...], why: str) -> None:
        for name in sorted(self._changed.intersection(names)):
            warn_once(f"GRPOConfig.{name} has no effect {why}.")
