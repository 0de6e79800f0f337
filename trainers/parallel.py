"""Sets a run's ranks up: accelerate, the groups of a layout, and the gradients that no wrapper looks after."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.utils import parse_flag_from_env, patch_environment
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from replay.distributed import LONGEST_WAIT, rank, sum_over_ranks, world_size
from replay.errors import ReplayError, warn_once
from replay.models.internals import reset_accelerate
from replay.precision import avoid_cudnn_attention
from trainers.config.layout import Layout, layout_of
from trainers.config.schema import Config

# What the launcher can ask of accelerate's own FSDP, which is not used: variable, accepted value, and what to say.
_REFUSED_OPTIONS = (
    ("FSDP_VERSION", "2", "FSDP1. Set fsdp_version: 2"),
    ("ACCELERATE_USE_PARALLELISM_CONFIG", "false", "a parallelism_config. Set parallel.experts or parallel.sequence"),
)
# These only say where tensors lie, so the run gives the same results without them.
_UNFOLLOWED_OPTIONS = (
    ("FSDP_OFFLOAD_PARAMS", "false", "fsdp_offload_params. Use more ranks, or LoRA"),
    ("FSDP_RESHARD_AFTER_FORWARD", "true", "gathered layers to stay. Set fsdp_reshard_after_forward: true"),
    ("FSDP_IGNORED_MODULES", "", "fsdp_ignored_modules. Remove that"),
)


@contextmanager
def accelerated(config: Config) -> Iterator[Accelerator]:
    """The launcher decides devices and ranks. Precision follows `model.dtype`, whatever the launcher says."""
    if refused := _asked_for(_REFUSED_OPTIONS):
        raise ReplayError(f"This trainer cannot follow the launcher, which asks for {refused[0]}.")
    for wish in _asked_for(_UNFOLLOWED_OPTIONS):
        warn_once(f"This trainer does not follow the launcher where it asks for {wish}.")
    # Apple's GPU has no float64, in which tokens are drawn and supports are summed.
    has_device = torch.accelerator.is_available() and not torch.backends.mps.is_available()
    use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not has_device
    PartialState(cpu=use_cpu, timeout=LONGEST_WAIT)
    avoid_cudnn_attention()
    # Experts that no token chose, or a vision tower, get no gradient. Buffers never change, and broadcasting them
    # would make a collective of every forward pass.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    try:
        with patch_environment(ACCELERATE_USE_FSDP="false"):  # It shards a model only after every rank has loaded it.
            accelerator = Accelerator(
                cpu=use_cpu,
                mixed_precision="no",  # the policy sets the precision, without autocast
                log_with=None if config.wandb.mode == "disabled" else "wandb",
                kwargs_handlers=[ddp],
            )
        if (kind := accelerator.distributed_type) != DistributedType.NO and not kind.value.startswith("MULTI_"):
            raise ReplayError(
                f"This trainer runs under DDP or FSDP2, and the launcher asks for {kind.value}. "
                "Launch it with one of the files in configs/accelerate/."
            )
        _launched_layout(config)  # A mistake in it shows before anything is written.
        if config.cpu_threads is not None:
            torch.set_num_threads(_share_of_cores() if config.cpu_threads == "all" else config.cpu_threads)
        # With this on, transformers leaves the buffers of all ranks but the first to a broadcast that never comes.
        with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            yield accelerator
    finally:
        reset_accelerate()


class Ranks:
    """This process's place in the layout. Building it is a collective.

    Attributes:
        sequence_group: The ranks that run the same micro-batches as this one. `None` if there are no others.
        data_group: One rank of each sequence group. `None`, which means all ranks, if each is its own group.
        leads: Whether this rank reports what its sequence group has measured, which must count once.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self.layout = layout = _launched_layout(config)
        self.leads = rank() % layout.sequence == 0
        self.data_group = self.sequence_group = None
        if layout.sequence > 1:
            self.data_group, self.sequence_group = init_device_mesh(
                device.type, (layout.data, layout.sequence)
            ).get_all_groups()


@torch.no_grad()
def take_from_first_rank(parameters: Sequence[nn.Parameter]) -> None:
    """A collective. Make whole parameters equal on all ranks, as DDP does when it starts."""
    if parameters:
        _fill(parameters, sum_over_ranks(_joined(parameters) * (rank() == 0)))


@torch.no_grad()
def average_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """A collective, for whole parameters beside sharded ones. One that no rank has used keeps no gradient."""
    if not parameters:
        return
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    used = gradients[0].new_tensor([each.grad is not None for each in parameters])
    _fill([*gradients, used], sum_over_ranks(_joined([*gradients, used])) / world_size())
    for parameter, gradient, is_used in zip(parameters, gradients, used.tolist(), strict=True):
        parameter.grad = gradient if is_used else None


@torch.no_grad()
def clip_gradients(parameters: Iterable[nn.Parameter], limit: float | None) -> float:
    """A collective. Scale the gradient down to a norm of `limit`, and return the norm that it had.

    torch's own function fails on a mixture of whole tensors and shards of several meshes.
    """
    gradients = [each.grad for each in parameters if each.grad is not None]
    shards = [each.to_local() for each in gradients if isinstance(each, DTensor)]
    whole = [each for each in gradients if not isinstance(each, DTensor)]
    squares = float(sum_over_ranks(nn.utils.get_total_norm(shards).double() ** 2)) if shards else 0.0
    norm = (squares + float(nn.utils.get_total_norm(whole)) ** 2) ** 0.5
    if limit is not None and norm > limit:
        for gradient in (*shards, *whole):
            gradient.mul_(limit / (norm + 1e-6))
    return norm


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _fill(tensors: Sequence[Tensor], joined: Tensor) -> None:
    for tensor, values in zip(tensors, joined.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))


def launcher_shards() -> bool:
    return parse_flag_from_env("ACCELERATE_USE_FSDP")


def launcher_recomputes() -> bool:
    return launcher_shards() and parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING")


def _asked_for(options: Iterable[tuple[str, str, str]]) -> list[str]:
    return [wish for name, usual, wish in options if launcher_shards() and os.getenv(name, usual).lower() != usual]


def _launched_layout(config: Config) -> Layout:
    return layout_of(config, world_size(), launcher_shards())


def _share_of_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container may see all of its host's cores and be allowed the time of two.
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
