"""`ReplayGRPOTrainer`. TRL keeps the data, rewards, advantages and loop, and by default its generation and loss."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from trl import GRPOTrainer

from replay.errors import ReplayError, warn_once
from replay.integrations.monitor import Monitor
from replay.integrations.trl import generation
from replay.integrations.trl.passes import ReplayedPass, fit, sampling_mask, warn_of_other_distributions
from replay.integrations.trl.rollouts import RolloutFunction
from replay.integrations.trl.settings import Settings
from replay.losses import Recipe, totals
from replay.losses.recipe import as_recipe
from replay.metrics import Metrics, Reduced, describe
from replay.models.wrappers import text_config
from replay.precision import avoid_cudnn_attention
from replay.rollouts import Batch, Experience, collate
from replay.rollouts.advice import how_to_get
from replay.routing import UnsupportedRouter, find_routers
from replay.step import Denominators, MicroBatch, UpdateRule

_SWITCHES = ("routes", "support")
_SCORE_OPTIONS = (*_SWITCHES, "layout", "rebuild_support")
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
_REPORTED_SETTINGS = ("learning_rate", "num_generations", "temperature", "top_k", "top_p", "beta", "use_vllm")
# What TRL's own loss logs, so that existing dashboards keep these curves.
_TRL_NAMES = {
    "entropy": "policy/entropy",
    "kl": "loss/reference_kl",
    "clip_ratio/region_mean": "loss/clip_share",
    "clip_ratio/high_mean": "loss/clip_positive_share",
    "clip_ratio/low_mean": "loss/clip_negative_share",
}
_REPLAYED_SHARES = ("routing/replayed_share", "support/replayed_share")


class _Unspecified(str):
    """A default that can be told from the same name given on purpose."""


_DEFAULT_RECIPE = _Unspecified("ppo")


class MonitorCallback(TrainerCallback):
    """Hands each logged step to a `Monitor`. The trainer sets `reduced` to the step's metrics before each log."""

    def __init__(self, monitor: Monitor) -> None:
        self.reduced = Reduced()
        self._monitor = monitor

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        reduced, self.reduced = self.reduced, Reduced()
        logs = logs | _under_eval(logs)
        reduced.update({ours: logs[theirs] for theirs, ours in _SHARED_KEYS.items() if logs.get(theirs) is not None})
        if reduced:
            self._monitor.log(reduced, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.close()


class ReplayGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer` with the sampler's routes and supports replayed. It takes the same arguments, and these.

    Args:
        recipe: The loss: a `replay.losses.Recipe`, a preset's name, or None for TRL's own. If left out it is TRL's,
            except that a `sampler` or `rollout_func` gets "ppo" when neither tools nor TRL's loss settings are used.
        sampler: In place of TRL's generation: one from `replay.samplers`, or any object with their `version`, `push`,
            `generate` and `take_metrics`. It samples with the `GRPOConfig`'s settings, and gets each new weight.
        rollout_func: `(prompts, trainer)` to one `Experience` per prompt, or to TRL's dict of lists, which may also
            hold `routed_experts`, `support`, `sampling`, `logprob_kind` and `weight_versions`.
        score_options: `routes` or `support`, to turn a replay off. With a recipe, also `layout` and `rebuild_support`.
    """

    def __init__(
        self,
        *args: Any,
        recipe: Recipe | str | None = _DEFAULT_RECIPE,
        sampler: Any = None,
        rollout_func: Callable[..., Any] | None = None,
        score_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        given = signature(GRPOTrainer.__init__).bind(self, *args, **kwargs).arguments
        settings, has_tools = Settings(given.get("args")), bool(given.get("tools") or given.get("environment_factory"))
        has_source = sampler is not None or rollout_func is not None
        self._rollouts = RolloutFunction(rollout_func, sampler) if has_source else None
        if recipe is _DEFAULT_RECIPE and (not has_source or has_tools or settings.shape_trls_loss):
            recipe = None
        settings.check(
            has_recipe=recipe is not None,
            has_sampler=sampler is not None,
            has_rollout_func=rollout_func is not None,
            has_tools=has_tools,
        )
        self._sampler, self._score_options = sampler, _checked_options(score_options, recipe is not None)

        def engine_options() -> dict[str, Any]:
            compares_routes = recipe is not None and as_recipe(recipe).needs_route_drift
            is_recorded = (has_tools or not has_source) and (compares_routes or self._replays_routes())
            return {"enable_return_routed_experts": True} if is_recorded else {}

        with generation.colocated_engine_with(engine_options):
            super().__init__(*args, rollout_func=self._rollouts, **kwargs)
        if sampler is not None and getattr(self.accelerator.parallelism_config, "tp_size", 1) > 1:
            raise ReplayError(
                "Tensor-parallel ranks must train on the same samples, and a sampler draws others for each rank. "
                "Leave out sampler, to use TRL's generation."
            )
        self.recipe = None if recipe is None else settings.reconciled(recipe, self.args)
        shown = {"model": self.model.config.name_or_path, "recipe": self.recipe or self.args.loss_type}
        shown |= self._score_options | {name: getattr(self.args, name, None) for name in _REPORTED_SETTINGS}
        self.monitor = Monitor(tokenizer=self._tokenizer, output_dir=self.args.output_dir, settings=shown)
        self._to_monitor = MonitorCallback(self.monitor)
        # First, or wandb's callback would write its next row over the monitor's.
        self.callback_handler.callbacks.insert(0, self._to_monitor)
        self._unlogged = {"train": Metrics(), "eval": Metrics()}
        self._step_inputs: list[Any] = []
        self._prepared: deque[MicroBatch] = deque()
        self._denominators: Denominators | None = None
        self._turns: list[list[Experience]] = []
        self._experiences: list[Experience] = []
        self._old_pass_is_next = False
        self._training_pass: ReplayedPass | None = None
        if self.recipe is not None:
            avoid_cudnn_attention()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """A second run counts its steps from 0 again, on other weights."""
        if self._rollouts is not None:
            self._rollouts.must_push = True
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Outside `train`, weights change with no step: by `load_best_model_at_end`, or by the user's hand."""
        if self._rollouts is not None:
            self._rollouts.must_push |= not self.is_in_train
        return super().evaluate(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        """Called once per optimiser step, with all of its micro-batches."""
        self._step_inputs, items = super().get_batch_samples(*args, **kwargs)
        self._prepared.clear()
        self._unlogged["train"] = self._unlogged["train"].cpu()
        return self._step_inputs, items

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        if self.recipe is None:
            return super()._prepare_inputs(generation_batch)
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
        has_steps = self._sampler is not None or self._rule.recipe.needs_staleness
        return MicroBatch(
            batch,
            inputs["advantages"],
            old_logprobs=None if old is None else fit(old, width),
            ref_logprobs=None if ref is None else fit(ref, width),
            staleness=batch.staleness(self.state.global_step) if has_steps else None,
        )

    def _generate_single_turn(self, prompt_ids: Any, images: Any, *args: Any, **kwargs: Any) -> Any:
        if images is not None and (self.recipe is not None or self._sampler is not None):
            raise ReplayError(
                "Only TRL's own generation and loss see its images. Leave out recipe and sampler, or return "
                "experiences with multi_modal_inputs from a rollout_func."
            )
        if self._rollouts is not None and self._sampler is not None:
            turn, supports = self._rollouts.next_turn(prompt_ids, self, len(self._turns)), None
            completions = [each.tokens[each.prompt_length :].tolist() for each in turn]
            logprobs = None
        else:
            with generation.recording(self, len(prompt_ids)) as recorded:
                completions, logprobs, supports = super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
            turn = generation.checked(recorded, prompt_ids, completions)
        self._turns.append(turn)
        if self._rollouts is not None:  # TRL adds them to those of the first turn
            logprobs = [each.logprobs.tolist() for each in turn]
        return completions, logprobs, supports

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        self._turns = []
        prompt_ids, completion_ids, tool_mask, texts, logprobs, supports, extra, *images = super()._generate(prompts)
        turns = self._turns if self._rollouts is None else [self._rollouts.experiences, *self._turns]
        self._experiences = experiences = generation.episodes(turns, prompt_ids, completion_ids)
        if self._rollouts is not None:
            # TRL's tool loop starts from a mask of ones.
            tool_mask = [first + row[len(first) :] for first, row in zip(self._rollouts.masks, tool_mask, strict=True)]
            extra = extra | {"experiences": experiences}
        has_engine = self.use_vllm or self._rollouts is not None  # `generate` has said why it recorded none
        if has_engine and self._replays_routes() and all(each.routed_experts is None for each in experiences):
            cure = how_to_get("routes", "vllm" if self.use_vllm else experiences[0].engine)
            warn_once(f"The model has experts, but its rollouts have no routes, so none are replayed. {cure}")
        if self.recipe is None:
            warn_of_other_distributions(experiences, self.temperature)
        elif all(each.unusable_logprobs == each.completion_length for each in experiences):
            raise ReplayError("A recipe needs the sampler's logprobs, and this generation gave none. Pass recipe=None.")
        if self.recipe is not None or not self._score_options.get("support", True):
            supports = None
        elif supports is None:
            supports = sampling_mask(experiences, text_config(self.model).vocab_size)
            if supports is not None and self.beta:
                warn_once(
                    "TRL's KL penalty now compares the two models within each replayed support, and misses probability "
                    "that leaves it. A recipe's penalty covers the vocabulary, and so does TRL's with "
                    "score_options={'support': False}."
                )
        return prompt_ids, completion_ids, tool_mask, texts, logprobs, supports, extra, *images

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        reuse = self.args.steps_per_generation * self.num_iterations
        self._old_pass_is_next = self.args.gradient_accumulation_steps % reuse != 0
        output = super()._generate_and_score_completions(inputs)
        if self._sampler is not None:
            self._unlogged[self._mode()] += self._sampler.take_metrics()
        # mask_truncated_completions empties whole rows. A list survives TRL's shuffling and splitting.
        rows = zip(self._experiences, output["completion_mask"].any(1).tolist(), strict=True)
        output["experiences"] = [
            each if kept else replace(each, action_mask=torch.zeros_like(each.action_mask)) for each, kept in rows
        ]
        return output

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """TRL leaves a NaN reward out of its group's baseline."""
        rewards = super()._calculate_rewards(*args, **kwargs)
        if self._rollouts is None:
            return rewards
        lost = self.accelerator.gather(torch.tensor(self._rollouts.lost, dtype=torch.int32, device=rewards.device))
        return rewards.masked_fill(lost[:, None] > 0, torch.nan)

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, width: int, **options: Any
    ) -> Any:
        """After generating, TRL calls this for the old policy if a batch outlasts a step, then for the reference."""
        is_old, self._old_pass_is_next = self._old_pass_is_next, False
        if self.recipe is not None:
            return self._scored_by_rule(model, is_old, width, options["batch_size"]), None, None
        stock = super()._get_per_token_logps_and_entropies
        replayed = self._replayed_pass(self._experiences) if is_old else self._training_pass
        if replayed is None:  # the reference keeps its own routes
            return stock(model, input_ids, attention_mask, width, **options)
        return replayed(stock, model, input_ids, attention_mask, width, **options)

    def _scored_by_rule(self, model: nn.Module, is_old: bool, width: int, batch_size: int) -> Tensor | None:
        if is_old and not self._rule.needs_old_logprobs:
            return None

        def logprobs_of(part: Batch) -> Any:
            if is_old:
                return self._rule.old_policy(model, part, weights_will_move=True)[1]
            return self._rule.reference_logprobs(model, part)

        batch, device = collate(self._experiences), self.accelerator.device
        parts = [batch[start : start + batch_size].to(device) for start in range(0, len(batch), batch_size)]
        with self.accelerator.autocast():
            return torch.cat([fit(logprobs_of(part), width) for part in parts])

    def _compute_loss(self, model: nn.Module, inputs: Any) -> Tensor:
        return self._trls_loss(model, inputs) if self.recipe is None else self._recipes_loss(model, inputs)

    def _trls_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        self._training_pass = replayed = self._replayed_pass(inputs["experiences"])
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self._training_pass = None
        batch, metrics = replayed.measure(inputs)
        self._unlogged[self._mode()] += metrics
        if self._is_logged_step():
            self.monitor.observe(batch, replayed.scores(batch))
        return loss

    def _recipes_loss(self, model: nn.Module, micro: MicroBatch) -> Tensor:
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
        shown = {key: key for key in reduced if _has_healthy_range(key) or key in _REPLAYED_SHARES}
        if self.recipe is not None:
            shown |= {theirs: ours for theirs, ours in _TRL_NAMES.items() if theirs != "kl" or self.args.beta}
        logs.update({prefix + name: reduced[key] for name, key in shown.items() if key in reduced})
        self._to_monitor.reduced = reduced if mode == "train" else Reduced()
        super().log(logs, start_time)

    @property
    def _rule(self) -> UpdateRule:
        assert self.recipe is not None
        return UpdateRule(self.recipe, self._score_options, self.router_aux_loss_coef if self.aux_loss_enabled else 0.0)

    def _replayed_pass(self, experiences: list[Experience]) -> ReplayedPass:
        return ReplayedPass(experiences, self._score_options.get("routes", True))

    def _replays_routes(self) -> bool:
        try:
            return self._score_options.get("routes", True) and bool(find_routers(self.model))
        except UnsupportedRouter as refusal:
            warn_once(f"Training goes on without replaying routes. {refusal}")
            return False

    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _is_logged_step(self) -> bool:
        """The monitor holds observed batches until the next log, so it is shown only the step before one."""
        by_steps = self.model.training and self.args.logging_strategy == "steps"
        return by_steps and (self.state.global_step + 1) % self.state.logging_steps == 0


def _under_eval(logs: Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation's keys as `eval_...`. After TRL 1.20 they begin as its runtime does, which may name the dataset."""
    runtime = min((key for key in logs if key.endswith("_runtime")), key=len, default="train_runtime")
    if runtime == "train_runtime":
        return {}
    prefix = runtime.removesuffix("runtime")
    return {"eval_" + key.removeprefix(prefix): value for key, value in logs.items() if key.startswith(prefix)}


def _checked_options(options: Mapping[str, Any] | None, has_recipe: bool) -> dict[str, Any]:
    allowed, when = (_SCORE_OPTIONS, "") if has_recipe else (_SWITCHES, "Without a recipe, ")
    if unknown := sorted((options or {}).keys() - allowed):
        raise ReplayError(f"{when}score_options takes {', '.join(allowed)}, not {', '.join(unknown)}.")
    return dict(options or {})


def _has_healthy_range(key: str) -> bool:
    entry = describe(key)
    return entry is not None and entry.key == key and entry.healthy != (None, None)
