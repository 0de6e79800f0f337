"""The model that trains, with its optimiser and its reference: how it loads, learns and is saved."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import replay
from replay.errors import ReplayError, warn_once
from replay.losses import Totals
from replay.metrics import Metrics
from replay.models.export import Export
from replay.models.loading import stop_tokens_of
from replay.models.sharding import reshard
from replay.models.wrappers import language_model
from replay.precision import emulated_half_matmuls
from replay.rollouts import Batch
from replay.scoring import Scores
from replay.scoring.planning import pads
from replay.step import MicroBatch, UpdateRule
from trainers.checkpoint import write_on_main_rank
from trainers.config.schema import Config, OptimizerConfig
from trainers.loading import (
    Sharding,
    compute_dtype,
    load_config,
    load_model,
    load_tokenizer,
    load_trainable,
    plan_sharding,
)
from trainers.parallel import Ranks, average_gradients, clip_gradients, take_from_first_rank
from trainers.run.console import say
from trainers.snapshot import Stage, read_moments, stage_adapters, stage_model, stage_shards

_OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
Observer = Callable[[Batch, Scores], None]


class Update(NamedTuple):
    """One optimiser update. `totals` counts the sequences that were left out too."""

    micro_batches: list[MicroBatch]
    totals: Totals


class Policy:
    """Starts from `model.name`, or from a `checkpoint` folder that a `snapshot` filled."""

    def __init__(self, config: Config, accelerator: Accelerator, checkpoint: Path | None, with_reference: bool) -> None:
        self._config = config
        self._accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.ranks = Ranks(config, self.device)
        self.score_options: dict[str, Any] = {"sequence_group": self.ranks.sequence_group}
        layout, name = self.ranks.layout, str(config.model.name)
        sharding = plan_sharding(config, layout, self.device)
        for_reference = plan_sharding(config, layout, self.device, True) if config.loss.reference else sharding
        self._dtype = compute_dtype(config.model, self.device)
        say(f"Loading {name} for {str(self._dtype).removeprefix('torch.')} on {self.device.type}")
        self._unwrapped = load_trainable(config.model, self._dtype, checkpoint and checkpoint / "model", sharding)
        self.tokenizer = load_tokenizer(config.model)
        self._parameters = {name: each for name, each in self._unwrapped.named_parameters() if each.requires_grad}
        self._export = None if config.model.lora.rank else self._plan_export()
        # Evaluation mode only means that DDP stays away from a sharded model.
        self.model = accelerator.prepare_model(
            self._unwrapped, not layout.is_sharded, evaluation_mode=layout.is_sharded
        )
        # Beside shards, nothing else keeps whole parameters, such as adapters, equal across the ranks.
        self._unmanaged = [p for p in self._parameters.values() if layout.is_sharded and not isinstance(p, DTensor)]
        take_from_first_rank(self._unmanaged)
        self._optimizer = accelerator.prepare_optimizer(self._build_optimizer(), device_placement=False)
        self._reference = self._load_reference(for_reference) if with_reference else None
        if checkpoint is not None:
            self._load_optimizer(checkpoint / "optimizer")

    def arithmetic(self) -> AbstractContextManager[Any]:
        """The context for forward and backward passes."""
        return emulated_half_matmuls(self.device) if self._dtype == torch.bfloat16 else nullcontext()

    def score(self, batch: Batch, **options: Any) -> Scores:
        """`replay.score` with the run's settings, unless `options` say otherwise."""
        settings = self._config.replay.model_dump(exclude={"trainer_routes"}) | self.score_options
        return replay.score(self.model, batch, **settings | options)

    def pads(self) -> bool:
        """Whether a micro-batch costs rows x longest. The first call runs the model, so every rank makes it."""
        with self.arithmetic():
            return pads(self.model, self._config.replay.layout)

    def learn(
        self, updates: Sequence[Update], rule: UpdateRule, step: int, observe: Observer, may_stop: Callable[[], None]
    ) -> Metrics:
        """Take one step's updates. `observe` and `may_stop` are called for each pass until the weights change."""
        rule = replace(
            rule, score_options={**rule.score_options, **self.score_options}, data_group=self.ranks.data_group
        )
        schedule = list(updates) * self._config.batch.epochs
        rate = learning_rate(self._config.optimizer, step, self._config.steps)
        metrics = Metrics.max("train/learning_rate", rate)
        norms: list[float] = []

        def passes(update: Update) -> Iterator[MicroBatch]:
            for micro in update.micro_batches:
                if not norms:
                    may_stop()
                yield micro

        with self.arithmetic():
            for micro in chain(*map(passes, updates)):
                self._prepare(micro, rule, step, weights_will_move=len(schedule) > 1)
            for update in schedule:
                denominators = rule.denominators(self.model, passes(update), update.totals)
                for micro in passes(update):
                    # DDP reduces once, on the last micro-batch. FSDP would have to keep whole gradients for that.
                    reduces = micro is update.micro_batches[-1] or self.ranks.layout.is_sharded
                    with nullcontext() if reduces else self._accelerator.no_sync(self.model):
                        loss, measured, scores = rule.loss(self.model, micro, denominators)
                        self.backward(loss)
                    if self.ranks.leads and not micro.is_filler:
                        metrics += measured
                        if not norms:
                            observe(micro.batch, scores)
                norms.append(self.apply_gradient(rate))
        return metrics + _gradient_metrics(norms)

    def _prepare(self, micro: MicroBatch, rule: UpdateRule, step: int, weights_will_move: bool) -> None:
        """Fill in what the loss needs from before the weights change."""
        # A recording's version labels count the steps of some other run. This one starts from the recorded policy.
        unlabelled = self._config.data.rollouts is not None or micro.is_filler
        micro.staleness = torch.full_like(micro.batch.groups, step) if unlabelled else micro.batch.staleness(step)
        if rule.recipe.needs_ref_logprobs:
            with self._unwrapped.disable_adapter() if self._reference is None else nullcontext():
                micro.ref_logprobs = rule.reference_logprobs(self._reference or self.model, micro.batch)
        micro.batch, micro.old_logprobs = rule.old_policy(self.model, micro.batch, weights_will_move)

    def backward(self, loss: Tensor) -> None:
        """`loss` is already a share of the whole update, so accelerate's own division is undone."""
        self._accelerator.backward(loss * self._accelerator.gradient_accumulation_steps)

    def apply_gradient(self, rate: float) -> float:
        """Clip and update, and return the norm before clipping. If that is not finite, nothing changes.

        The norm is of the reduced gradient, so all ranks decide alike.
        """
        average_gradients(self._unmanaged)
        norm = clip_gradients(self._parameters.values(), self._config.optimizer.max_grad_norm)
        if math.isfinite(norm):
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ReplayError(f"{self._config.model.name} has no tokenizer, and prompts and rewards need one.")
        return self.tokenizer

    def stop_tokens(self) -> list[int]:
        return stop_tokens_of(language_model(self.model).generation_config, self.require_tokenizer())

    def snapshot(self, folder: Path) -> list[Stage]:
        """A collective. Copy this rank's share to its host, and return the stages that write it to `folder`.

        `folder/model` then opens with `from_pretrained`; under LoRA it holds the adapters alone.
        """
        settings: list[Path] = []

        def write_settings() -> None:
            if self._export is None:
                self._unwrapped.save_pretrained(str(folder / "model"), state_dict={}, save_embedding_layers=False)
            else:
                self._export.write_config(folder / "model")
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder / "model")
            settings.extend(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".safetensors")

        write_on_main_rank(folder, write_settings)
        moments = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        stages = [settings.copy, stage_shards(moments, folder / "optimizer")]
        if self._export is None:
            return [*stages, stage_adapters(self._unwrapped, folder / "model")]
        return [*stages, *stage_model(self._state(), self._export, folder / "model")]

    def _state(self) -> dict[str, Tensor]:
        reshard(self._unwrapped)
        state = self._unwrapped.state_dict(keep_vars=True)
        return {name.replace("_orig_mod.", ""): tensor for name, tensor in state.items()}

    def _plan_export(self) -> Export:
        state, first = self._state(), dict[int, str]()  # A tied weight is stored under its first name.
        tied = {name for name, tensor in state.items() if first.setdefault(id(tensor), name) != name}
        # What transformers leaves of a quantised checkpoint are its scales, which training makes wrong.
        model = self._config.model
        is_quantised = getattr(load_config(str(model.name), model), "quantization_config", None)
        source = None if is_quantised else (str(model.name), model.revision)
        export = Export(self._unwrapped, torch.float32, tied, source)
        if stray := state.keys() ^ export.skeleton.state_dict().keys():
            raise ReplayError(
                f"{model.name} could not be saved after training, since it and the model that its config describes "
                f"differ in {min(stray)}. If it is quantised, train a checkpoint in bf16 or set model.lora.rank."
            )
        return export

    def _build_optimizer(self) -> torch.optim.Optimizer:
        """With a group for each mesh, since one fused or batched call cannot mix them."""
        config, groups = self._config.optimizer, dict[Any, list[tuple[str, nn.Parameter]]]()
        for name, parameter in self._parameters.items():
            groups.setdefault(getattr(parameter, "device_mesh", None), []).append((name, parameter))
        settings = config.model_dump(include={"lr", "weight_decay"})
        if config.name == "adamw":
            settings |= config.model_dump(include={"betas", "eps"})
            settings["fused"] = True if self.device.type == "cuda" else None
        return _OPTIMIZERS[config.name]([{"params": group} for group in groups.values()], **settings)

    def _load_optimizer(self, folder: Path) -> None:
        moments, saved = read_moments(folder, self._parameters), self._optimizer.state_dict()
        names = [name for group in saved["param_groups"] for name in group["param_names"]]
        state = {number: moments[name] for number, name in enumerate(names) if name in moments}
        self._optimizer.load_state_dict({**saved, "state": state})

    def _load_reference(self, sharding: Sharding | None) -> nn.Module | None:
        """`None` where switching the adapters off gives the reference for free."""
        name, model = self._config.loss.reference, self._config.model
        if name is None and model.lora.rank:
            return None
        reference = load_model(str(name or model.name), model, self._dtype, sharding)
        return (reference if sharding else reference.to(self.device)).requires_grad_(False)


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """For the updates of `step`, counted from 0. Neither the first nor the last is wasted on a rate of 0."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / config.warmup_steps
    done = (step - config.warmup_steps) / (steps - config.warmup_steps)
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * shares[config.schedule]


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
