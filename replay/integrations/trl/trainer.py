"""`ReplayGRPOTrainer`. TRL keeps the data, rewards, advantages and loop; scoring and the loss are ours."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import TrainerCallback
from trl import GRPOTrainer

from replay.errors import ReplayError, warn_once
from replay.integrations.monitor import Monitor
from replay.integrations.trl.rollouts import RolloutFunction
from replay.losses import Recipe, ReferenceKL, preset, totals
from replay.metrics import Metrics, Reduced, describe
from replay.precision import avoid_cudnn_attention
from replay.rollouts import Batch, collate
from replay.step import Denominators, MicroBatch, UpdateRule

_SCORE_OPTIONS = ("routes", "support", "layout", "rebuild_support")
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
# TRL's names for what the dashboards show under ours.
_SHARED_KEYS = {
    "reward": "reward/mean",
    "frac_reward_zero_std": "reward/equal_groups",
    "completions/mean_length": "rollout/length",
    "completions/clipped_ratio": "rollout/truncated",
    "grad_norm": "train/grad_norm",
    "learning_rate": "train/learning_rate",
    "step_time": "time/step",
    "eval_reward": "eval/reward",
    "eval_completions/mean_length": "eval/length",
}
# What TRL's own loss logs, so that existing dashboards keep these curves.
_TRL_NAMES = {
    "entropy": "policy/entropy",
    "kl": "loss/reference_kl",
    "clip_ratio/region_mean": "loss/clip_share",
    "clip_ratio/high_mean": "loss/clip_positive_share",
    "clip_ratio/low_mean": "loss/clip_negative_share",
}


class MonitorCallback(TrainerCallback):
    """Hands each logged step to a `Monitor`. The trainer sets `reduced` to the step's metrics before each log."""

    def __init__(self, monitor: Monitor) -> None:
        self.reduced = Reduced()
        self._monitor = monitor

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        reduced, self.reduced = self.reduced, Reduced()
        reduced.update({ours: logs[theirs] for theirs, ours in _SHARED_KEYS.items() if logs.get(theirs) is not None})
        if reduced:
            self._monitor.log(reduced, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.close()


class ReplayGRPOTrainer(GRPOTrainer):
    """Takes everything that `GRPOTrainer` takes, and one source of rollouts.

    Args:
        recipe: The loss: a `replay.losses.Recipe`, or a preset's name.
        sampler: One from `replay.samplers`, or any object with their `version`, `push`, `generate` and
            `take_metrics`. It samples with the `GRPOConfig`'s settings, and gets the weights whenever they changed.
        rollout_func: `(prompts, trainer)` to one `Experience` per prompt, or to TRL's dict of lists, which may also
            hold `routed_experts`, `support`, `sampling`, `logprob_kind` and `weight_versions`.
        score_options: `routes`, `support`, `layout` or `rebuild_support`, for `replay.score`.
    """

    def __init__(
        self,
        *args: Any,
        recipe: Recipe | str = "ppo",
        sampler: Any = None,
        rollout_func: Callable[..., Any] | None = None,
        score_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._rollouts = RolloutFunction(rollout_func, sampler)
        self._score_options = dict(score_options or {})
        if unknown := sorted(self._score_options.keys() - _SCORE_OPTIONS):
            raise ReplayError(f"score_options takes {', '.join(_SCORE_OPTIONS)}, not {', '.join(unknown)}.")
        if kwargs.get("tools") or kwargs.get("environment_factory"):
            raise ReplayError(
                "TRL's tool loop generates without recording routes. Run the turns in rollout_func and return "
                "replay.join(turns)."
            )
        super().__init__(*args, rollout_func=self._rollouts, **kwargs)
        self.recipe = _reconciled(recipe, self.args)
        self.monitor = Monitor(tokenizer=self._tokenizer, output_dir=self.args.output_dir)
        self._to_monitor = MonitorCallback(self.monitor)
        # First, or wandb's callback would write its next row over the monitor's.
        self.callback_handler.callbacks.insert(0, self._to_monitor)
        self._unlogged = {"train": Metrics(), "eval": Metrics()}
        self._step_inputs: list[Any] = []
        self._prepared: deque[MicroBatch] = deque()
        self._denominators: Denominators | None = None
        self._old_pass_is_next = False
        avoid_cudnn_attention()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """A second run counts its steps from 0 again, on other weights."""
        self._rollouts.must_push = True
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Outside `train`, weights change with no step: by `load_best_model_at_end`, or by the user's hand."""
        self._rollouts.must_push |= not self.is_in_train
        return super().evaluate(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Called once per optimiser step, with all of its micro-batches."""
        self._step_inputs, items = super().get_batch_samples(*args, **kwargs)
        self._prepared.clear()
        self._unlogged["train"] = self._unlogged["train"].cpu()
        return self._step_inputs, items

    def _prepare_inputs(self, generation_batch: Any) -> MicroBatch:
        if not self.model.training:
            return self._micro_batch(super()._prepare_inputs(generation_batch))
        if not self._prepared:
            self._prepare_step()
        return self._prepared.popleft()

    def _prepare_step(self) -> None:
        """Denominators need the whole step up front. The weights stay put during it, so generating early is safe."""
        for inputs in self._step_inputs:
            self._prepared.append(self._micro_batch(super()._prepare_inputs(inputs)))
            self._step += 1
        self._step -= len(self._step_inputs)
        given = totals([micro.batch.mask for micro in self._prepared])
        with self.accelerator.autocast():
            self._denominators = self._rule.denominators(self.model, self._prepared, given)

    def _micro_batch(self, inputs: dict[str, Any]) -> MicroBatch:
        batch = collate(inputs["experiences"]).to(self.accelerator.device)
        old, ref = (inputs.get(key) for key in ("old_per_token_logps", "ref_per_token_logps"))
        width = batch.mask.shape[1]
        # A user's engine may label its weights with anything, so versions are read only when they must be steps.
        has_steps = self._rollouts.sampler is not None or self.recipe.needs_staleness
        return MicroBatch(
            batch,
            inputs["advantages"],
            old_logprobs=None if old is None else _fit(old, width),
            ref_logprobs=None if ref is None else _fit(ref, width),
            staleness=batch.staleness(self.state.global_step) if has_steps else None,
        )

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        reuse = self.args.steps_per_generation * self.num_iterations
        self._old_pass_is_next = self.args.gradient_accumulation_steps % reuse != 0
        output = super()._generate_and_score_completions(inputs)
        if self._rollouts.sampler is not None:
            self._unlogged[self._mode()] += self._rollouts.sampler.take_metrics()
        # mask_truncated_completions empties whole rows. A list survives TRL's shuffling and splitting.
        rows = zip(self._rollouts.experiences, output["completion_mask"].any(1).tolist(), strict=True)
        output["experiences"] = [
            each if kept else replace(each, action_mask=torch.zeros_like(each.action_mask)) for each, kept in rows
        ]
        return output

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """TRL leaves a NaN reward out of its group's baseline."""
        rewards = super()._calculate_rewards(*args, **kwargs)
        lost = self.accelerator.gather(torch.tensor(self._rollouts.lost, dtype=torch.int32, device=rewards.device))
        return rewards.masked_fill(lost[:, None] > 0, torch.nan)

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, width: int, batch_size: int, **_: Any
    ) -> tuple[Tensor | None, None, None]:
        """TRL calls this right after generating: for the old policy if a batch outlasts a step, then the reference."""
        is_old, self._old_pass_is_next = self._old_pass_is_next, False
        if is_old and not self._rule.needs_old_logprobs:
            return None, None, None

        def logprobs_of(part: Batch) -> Any:
            if is_old:
                return self._rule.old_policy(model, part, weights_will_move=True)[1]
            return self._rule.reference_logprobs(model, part)

        batch = collate(self._rollouts.experiences)
        parts = [batch[start : start + batch_size].to(input_ids.device) for start in range(0, len(batch), batch_size)]
        with self.accelerator.autocast():
            return torch.cat([_fit(logprobs_of(part), width) for part in parts]), None, None

    def _compute_loss(self, model: nn.Module, micro: MicroBatch) -> Tensor:
        with self.accelerator.autocast():
            loss, metrics, scores = self._rule.loss(model, micro, self._denominators if self.model.training else None)
        self._unlogged[self._mode()] += metrics
        if self._is_logged_step():
            self.monitor.observe(micro.batch, scores)
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """TRL's loggers get their usual keys and those with a healthy range. The monitor gets all of training's."""
        mode = self._mode()
        reduced, self._unlogged[mode] = self._unlogged[mode].reduce(), Metrics()
        prefix = "eval_" if mode == "eval" else ""
        shown = {key: key for key in reduced if _has_healthy_range(key)}
        shown |= {theirs: ours for theirs, ours in _TRL_NAMES.items() if theirs != "kl" or self.args.beta}
        logs.update({prefix + name: reduced[key] for name, key in shown.items() if key in reduced})
        self._to_monitor.reduced = reduced if mode == "train" else Reduced()
        super().log(logs, start_time)

    @property
    def _rule(self) -> UpdateRule:
        return UpdateRule(self.recipe, self._score_options, self.router_aux_loss_coef if self.aux_loss_enabled else 0.0)

    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _is_logged_step(self) -> bool:
        """The monitor holds observed batches until the next log, so it is shown only the step before one."""
        by_steps = self.model.training and self.args.logging_strategy == "steps"
        return by_steps and (self.state.global_step + 1) % self.state.logging_steps == 0


def _reconciled(recipe: Recipe | str, args: Any) -> Recipe:
    """The recipe that agrees with a `GRPOConfig`, so that neither is silently ignored."""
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
    if recipe.kl is None and args.beta:
        return replace(recipe, kl=ReferenceKL(args.beta, "unbiased" if args.use_bias_correction_kl else "k3"))
    if recipe.kl is not None and recipe.kl.coef != args.beta:
        raise ReplayError(
            f"The recipe's KL coefficient is {recipe.kl.coef} but GRPOConfig.beta is {args.beta}. Make them equal: "
            "beta is what makes TRL keep a reference model."
        )
    return recipe


def _fit(logprobs: Tensor, width: int) -> Tensor:
    """Pad or crop. TRL's widths and ours differ only in masked columns."""
    return F.pad(logprobs, (0, width - logprobs.shape[1]))


def _has_healthy_range(key: str) -> bool:
    entry = describe(key)
    return entry is not None and entry.key == key and entry.healthy != (None, None)
