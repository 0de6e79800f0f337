"""The model that trains, with its optimiser and its reference: how it loads, learns and is saved."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import fsdp2_prepare_model
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import replay
from replay.errors import ReplayError, warn_once
from replay.losses import Totals
from replay.metrics import Metrics
from replay.models.loading import stop_tokens_of
from replay.models.wrappers import language_model
from replay.precision import emulated_half_matmuls
from replay.rollouts import Batch
from replay.scoring import Scores
from replay.scoring.planning import pads
from replay.step import MicroBatch, UpdateRule
from trainers.checkpoint import gathered, placed_like, read_tensors, write_on_main_rank, write_tensors
from trainers.config.schema import Config, OptimizerConfig
from trainers.loading import compute_dtype, load_model, load_tokenizer, load_trainable
from trainers.parallel import set_precision
from trainers.run.console import say

_OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
Observer = Callable[[Batch, Scores], None]


class Update(NamedTuple):
    """One optimiser update. `totals` counts the sequences that were left out too."""

    micro_batches: list[MicroBatch]
    totals: Totals


class Policy:
    """Starts from `model.name`, or from a `checkpoint` folder that `save` wrote."""

    def __init__(self, config: Config, accelerator: Accelerator, checkpoint: Path | None, with_reference: bool) -> None:
        self._config = config
        self._accelerator = accelerator
        self.device: torch.device = accelerator.device
        self._dtype = compute_dtype(config.model, self.device)
        say(f"Loading {config.model.name} for {str(self._dtype).removeprefix('torch.')} on {self.device.type}")
        self._unwrapped = load_trainable(config.model, self._dtype, checkpoint and checkpoint / "model")
        self.tokenizer = load_tokenizer(config.model)
        set_precision(self._unwrapped, self._dtype, accelerator)
        trained = {name: each for name, each in self._unwrapped.named_parameters() if each.requires_grad}
        settings = config.optimizer.model_dump(include={"lr", "weight_decay"})
        if config.optimizer.name == "adamw":
            settings |= config.optimizer.model_dump(include={"betas", "eps"})
            settings["fused"] = True if self.device.type == "cuda" else None
        optimizer = _OPTIMIZERS[config.optimizer.name](trained.values(), **settings)
        self.model, self._optimizer = accelerator.prepare(self._unwrapped, optimizer)
        # Sharding replaces the parameters, and keeps their order in the optimiser.
        self._parameters = dict(zip(trained, self._optimizer.param_groups[0]["params"], strict=True))
        self._reference = self._load_reference() if with_reference else None
        if checkpoint is not None:
            self._load_optimizer(checkpoint / "optimizer")

    def arithmetic(self) -> AbstractContextManager[Any]:
        """The context for forward and backward passes."""
        return emulated_half_matmuls(self.device) if self._dtype == torch.bfloat16 else nullcontext()

    def score(self, batch: Batch, **options: Any) -> Scores:
        """`replay.score` with the run's settings, unless `options` say otherwise."""
        return replay.score(self.model, batch, **self._config.replay.model_dump(exclude={"trainer_routes"}) | options)

    def pads(self) -> bool:
        """Whether a micro-batch costs rows x longest. The first call runs the model, so every rank makes it."""
        with self.arithmetic():
            return pads(self.model, self._config.replay.layout)

    def learn(
        self, updates: Sequence[Update], rule: UpdateRule, step: int, observe: Observer, may_stop: Callable[[], None]
    ) -> Metrics:
        """Take one step's updates. `observe` and `may_stop` are called for each pass until the weights change."""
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
                    reduces = micro is update.micro_batches[-1] or self._accelerator.is_fsdp2
                    with nullcontext() if reduces else self._accelerator.no_sync(self.model):
                        loss, measured, scores = rule.loss(self.model, micro, denominators)
                        self.backward(loss)
                    metrics += measured
                    if not norms and not micro.is_filler:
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
        limit = self._config.optimizer.max_grad_norm or math.inf
        clipped = self._accelerator.clip_grad_norm_(self._parameters.values(), limit)
        norm = float(clipped.full_tensor() if isinstance(clipped, DTensor) else clipped)
        if math.isfinite(norm):
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ReplayError(f"{self._config.model.name} has no tokenizer, and prompts and rewards need one.")
        return self.tokenizer

    def stop_tokens(self) -> list[int]:
        return stop_tokens_of(language_model(self.model).generation_config, self.require_tokenizer())

    def save(self, folder: Path) -> None:
        """A collective. `folder/model` opens with `from_pretrained`; under LoRA it holds the adapters alone."""
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # After a pass without gradient, it may still show its low-precision copies.
        is_lora = self._config.model.lora.rank > 0
        distinct: dict[int, tuple[str, Tensor]] = {}  # A tied weight is stored under its first name.
        for name, tensor in self._unwrapped.state_dict(keep_vars=True).items():
            if tensor.requires_grad or not is_lora:
                distinct.setdefault(id(tensor), (name.replace("_orig_mod.", ""), tensor))
        weights = dict(gathered(distinct.values()))

        def write_model() -> None:
            options = {"save_embedding_layers": False} if is_lora else {}
            self._unwrapped.save_pretrained(str(folder / "model"), state_dict=weights, **options)
            if self.tokenizer is not None:
                self.tokenizer.save_pretrained(folder / "model")
            (folder / "optimizer").mkdir()

        write_on_main_rank(folder, write_model)
        moments = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        write_tensors(moments, folder / "optimizer")

    def _load_optimizer(self, folder: Path) -> None:
        numbers = {name: number for number, name in enumerate(self._parameters)}
        state: dict[int, dict[str, Tensor]] = {}
        for label, tensor in read_tensors(folder):
            name, _, key = label.rpartition("/")
            state.setdefault(numbers[name], {})[key] = placed_like(self._parameters[name], tensor)
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})

    def _load_reference(self) -> nn.Module | None:
        """`None` where switching the adapters off gives the reference for free.

        That switch also flips `requires_grad`, which FSDP reads only once, so a sharded run keeps a second model.
        """
        name, model, is_sharded = self._config.loss.reference, self._config.model, self._accelerator.is_fsdp2
        if name is None and model.lora.rank and not is_sharded:
            return None
        reference = load_model(str(name or model.name), model, self._dtype).eval().requires_grad_(False)
        set_precision(reference, self._dtype, self._accelerator)
        return fsdp2_prepare_model(self._accelerator, reference) if is_sharded else reference.to(self.device)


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
