"""verl's FSDP engine, with the rollout's routes forced in every pass of the actor."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from verl.utils.device import get_device_id, get_device_name, get_vendor
from verl.utils.metric import Metric
from verl.utils.ulysses import slice_input_tensor
from verl.workers.config import EngineRouterReplayConfig
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead
from verl.workers.utils.padding import no_padding_2_padding

from replay.diagnostics.report.layout import was_measured
from replay.errors import ReplayError, warn_once
from replay.integrations.verl import batches
from replay.integrations.verl.losses import LossInputs, loss_inputs
from replay.integrations.verl.saving import StepSaver
from replay.losses import totals
from replay.losses.measures import measure_mismatch
from replay.metrics import Metrics
from replay.models.overrides import replaced_forward
from replay.rollouts.routes import NOT_RECORDED
from replay.routing import RoutingRun, find_routers, force_routes
from replay.routing.discovery import locate

_STRATEGIES = ["fsdp", "fsdp2"]


class ReplayEngine(FSDPEngineWithLMHead):
    """The reference model runs on this engine too, and keeps its own routes."""

    def initialize(self) -> None:
        self._forces_routes = not self.engine_config.forward_only and _wants_routes(self.engine_config.router_replay)
        self._saver = StepSaver()
        super().initialize()

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """With LoRA, this is the reference model."""
        forces_routes, self._forces_routes = self._forces_routes, False
        try:
            with super().disable_adapter():
                yield
        finally:
            self._forces_routes = forces_routes

    def forward_backward_batch(self, data: Any, loss_function: Any, forward_only: bool = False) -> Any:
        if forward_only:
            return super().forward_backward_batch(data, loss_function, forward_only)
        if self.is_mp_src_rank_with_outputs():
            # The schedule advances once for each of the trainer's steps, and checkpoints restore it.
            self._saver.add(self.lr_scheduler.last_epoch + 1, data)
        mask = batches.per_response(data, "loss_mask").to(get_device_id())
        self._totals = totals(mask, group=self.get_data_parallel_group())
        self._skips_old_pass, self._metrics = batches.skips_old_pass(data), Metrics()
        output = super().forward_backward_batch(data, loss_function, forward_only)
        # Reduced here, because verl would take plain means of the micro-batches' means.
        reduced = self._metrics.reduce()
        output["metrics"] |= {key: Metric("mean", reduced[key]) for key in reduced if was_measured(key, reduced)}
        return output

    def lr_scheduler_step(self) -> float:
        self._saver.end_step()
        return super().lr_scheduler_step()

    def forward_step(self, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        self._recorded = None
        # Routes for a model without routers are refused. They are read before verl moves the micro-batch, so that
        # checking them never waits for the device.
        if self._forces_routes and ((routers := find_routers(self.module)) or "routed_experts" in micro_batch):
            self._recorded = batches.recorded_routes(micro_batch, routers)
        self._routing: tuple[RoutingRun, Tensor] | None = None
        with ExitStack() as self._until_step_ends:
            if forward_only:
                return super().forward_step(micro_batch, loss_function, forward_only)
            sampler = batches.sampler_logprobs(micro_batch)
            sampler = None if sampler is None else sampler.to(get_device_id())
            inputs = LossInputs(sampler, self._totals, self._skips_old_pass)
            self._until_step_ends.callback(loss_inputs.reset, loss_inputs.set(inputs))
            loss, output = super().forward_step(micro_batch, loss_function, forward_only)
        if self._routing is not None:
            run, used = self._routing
            self._metrics += run.metrics(used)
        # Ulysses ranks each route their own slice, but all hold the same logprobs.
        if self.is_mp_src_rank_with_outputs():
            self._metrics += _loss_metrics(inputs, micro_batch, output["model_output"])
        self._routing = None
        return loss, output

    def prepare_model_inputs(self, micro_batch: Any) -> Any:
        """Only here does the input's layout become known. `forward_step` closes what this opens."""
        model_inputs, output_args = super().prepare_model_inputs(micro_batch)
        if self._recorded is not None:
            routes, used = self._recorded
            forced = self._laid_out(routes, NOT_RECORDED, output_args.get("pad_size"))
            is_sliced_later = forced.shape[1] < model_inputs["input_ids"].shape[1]
            force = _force_on_slice if is_sliced_later else force_routes
            run = self._until_step_ends.enter_context(force(self.module, forced, aligned=True))
            self._routing = run, self._laid_out(used, False, output_args.get("pad_size"))
        return model_inputs, output_args

    def _laid_out(self, samples: list[Tensor], fill: int, packed_padding: int | None) -> Tensor:
        """Per-token values as this rank's routers see the tokens: in padded rows, or in a slice of one packed row."""
        if packed_padding is None:
            return pad_sequence(samples, batch_first=True, padding_value=fill)
        packed = torch.cat(samples)
        packed = F.pad(packed, (0, 0) * (packed.ndim - 1) + (0, packed_padding), value=fill)[None]
        return slice_input_tensor(packed, dim=1, padding=False) if self.use_ulysses_sp else packed


def register_engine() -> None:
    """verl prefers an engine that names the machine's vendor to its stock one, which names none."""
    device = os.environ.get("VERL_ENGINE_DEVICE") or get_device_name()
    vendor = os.environ.get("VERL_ENGINE_VENDOR") or get_vendor()
    try:
        EngineRegistry.register("language_model", _STRATEGIES, device, vendor)(ReplayEngine)
    except AssertionError:
        raise ReplayError(
            f"Another plugin has registered an FSDP engine for {vendor}, so routes would not be replayed. Remove it, "
            "or take this one out of external_lib."
        ) from None
    build = EngineRegistry.new

    # No other hook sees a run that chooses another strategy, and would silently go without the plugin.
    def build_checked(model_type: str, backend: str, *args: Any, **kwargs: Any) -> Any:
        is_actor = model_type == "language_model" and not getattr(kwargs.get("engine_config"), "forward_only", False)
        if is_actor and not issubclass(EngineRegistry.get_engine_cls(model_type, backend), ReplayEngine):
            raise ReplayError(
                f"replay.integrations.verl has no effect on the engine that verl chose for strategy={backend}. Set "
                f"actor_rollout_ref.actor.strategy to {' or '.join(_STRATEGIES)}, or take it out of external_lib."
            )
        return build(model_type, backend, *args, **kwargs)

    EngineRegistry.new = staticmethod(build_checked)


def _wants_routes(setting: Any) -> bool:
    """verl's FSDP config has no `router_replay` entry, so only one that the user wrote arrives as a plain mapping."""
    mode = setting.get("mode", "R3")
    if mode not in ("R3", "disabled") or setting.get("record_file") or setting.get("replay_file"):
        raise ReplayError(
            f"fsdp_config.router_replay takes mode=R3, which replays the rollout's routes, or mode=disabled, and no "
            f"files. It is {dict(setting)}."
        )
    return mode == "R3" or isinstance(setting, EngineRouterReplayConfig)


@contextmanager
def _force_on_slice(model: nn.Module, routes: Tensor, aligned: bool) -> Iterator[RoutingRun]:
    """Under Ulysses, verl slices a vision model's embeddings inside the decoder, past where routes meet the input.

    So `force_routes` is shown as many embeddings as the routers will see, and the decoder still gets them all.
    """
    decoder, whole = locate(model).module, dict[str, Any]()
    slicing = decoder.forward
    with (
        replaced_forward(decoder, lambda **inputs: slicing(**inputs | whole)),
        force_routes(model, routes, aligned=aligned) as run,
    ):
        forcing = decoder.forward

        def show_slice(inputs_embeds: Tensor, **inputs: Any) -> Any:
            whole["inputs_embeds"] = inputs_embeds
            return forcing(inputs_embeds=inputs_embeds[:, : routes.shape[1]], **inputs)

        with replaced_forward(decoder, show_slice):
            yield run


def _loss_metrics(inputs: LossInputs, data: Any, model_output: dict[str, Tensor]) -> Metrics:
    """A recipe has measured its own. For verl's losses, the old policy has the weights that the sampler had."""
    if inputs.metrics is not None:
        return inputs.metrics
    if inputs.sampler_logprobs is None:
        warn_once(f"There are no mismatch metrics without the sampler's logprobs. {batches.RECORD_LOGPROBS}")
        return Metrics()
    if inputs.skips_old_pass:
        logprobs = no_padding_2_padding(model_output["log_probs"], data)
    else:
        logprobs = batches.per_response(data, "old_log_probs")
    device = inputs.sampler_logprobs.device
    mask = batches.per_response(data, "loss_mask").to(device)
    return measure_mismatch(logprobs.to(device), inputs.sampler_logprobs, mask)
