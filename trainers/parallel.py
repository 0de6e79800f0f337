"""Sets accelerate up for a run: devices, sharding and precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, PartialState
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from replay.errors import ReplayError
from replay.models.internals import reset_accelerate
from replay.models.loading import fp32_names, selection_biases
from replay.models.wrappers import language_model
from replay.precision import avoid_cudnn_attention, compute_in
from trainers.config.schema import Config

# Ranks wait in a collective while rank 0 writes a checkpoint or a server loads weights. NCCL allows 10 minutes.
_LONGEST_WAIT = timedelta(hours=2)


@contextmanager
def accelerated(config: Config) -> Iterator[Accelerator]:
    """The launcher decides devices and sharding. Precision follows `model.dtype`, whatever the launcher says."""
    # Apple's GPU has no float64, in which tokens are drawn and supports are summed.
    has_device = torch.accelerator.is_available() and not torch.backends.mps.is_available()
    use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not has_device
    PartialState(cpu=use_cpu, timeout=_LONGEST_WAIT)
    avoid_cudnn_attention()
    # Experts that no token chose, or a vision tower, get no gradient. Buffers never change, and broadcasting them
    # would make a collective of every forward pass.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    try:
        accelerator = Accelerator(
            cpu=use_cpu,
            mixed_precision="no",  # `set_precision` sets the precision, without autocast
            log_with=None if config.wandb.mode == "disabled" else "wandb",
            kwargs_handlers=[ddp],
        )
        _check_strategy(accelerator)
        if config.cpu_threads is not None:
            torch.set_num_threads(_share_of_cores() if config.cpu_threads == "all" else config.cpu_threads)
        yield accelerator
    finally:
        reset_accelerate()


def set_precision(model: nn.Module, dtype: torch.dtype, accelerator: Accelerator) -> None:
    """Make `model` compute in `dtype`, while gradients accumulate and are summed over ranks in fp32.

    Call it before accelerate prepares the model.
    """
    if dtype == torch.float32:
        return
    stock, spared_names = language_model(model), fp32_names(model)
    spared = {name: each for name, each in stock.named_parameters() if name in spared_names or not each.requires_grad}
    if not accelerator.is_fsdp2:
        compute_in(model, dtype, spared.values())
        return
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    accelerator.state.fsdp_plugin.mixed_precision_policy = policy
    # FSDP rounds every parameter and no buffer. A selection bias never has a gradient, so it can be a buffer.
    for name in selection_biases(stock) & spared.keys():
        owner, _, attribute = name.rpartition(".")
        delattr(stock.get_submodule(owner), attribute)
        stock.get_submodule(owner).register_buffer(attribute, spared[name].detach())


def _check_strategy(accelerator: Accelerator) -> None:
    kind, layout = accelerator.distributed_type, accelerator.parallelism_config
    is_data_parallel = kind == DistributedType.NO or kind.value.startswith("MULTI_") or accelerator.is_fsdp2
    if not is_data_parallel or (layout is not None and layout.non_data_parallel_size > 1):
        raise ReplayError(
            f"This trainer runs data-parallel, under DDP or FSDP2, and the launcher asks for {kind.value} or for "
            "tensor or context parallelism. Launch it with one of the files in configs/accelerate/."
        )


def _share_of_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container may see all of its host's cores and be allowed the time of two.
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
