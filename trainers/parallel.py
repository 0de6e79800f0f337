"""Set accelerate up for a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.state import AcceleratorState

from replay.errors import ReplayError
from trainers.config.schema import Config
from trainers.loading import compute_dtype

# Ranks wait in a collective while rank 0 writes a checkpoint or a server loads weights. NCCL allows 10 minutes.
_LONGEST_WAIT = timedelta(hours=2)


@contextmanager
def accelerated(config: Config) -> Iterator[Accelerator]:
    """The launcher decides devices and sharding. Precision follows `model.dtype`, whatever the launcher says."""
    # Apple's GPU has no float64, in which tokens are drawn and supports are summed.
    has_device = torch.accelerator.is_available() and not torch.backends.mps.is_available()
    use_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not has_device
    device = PartialState(cpu=use_cpu, timeout=_LONGEST_WAIT).device
    # Experts that no token chose, or a vision tower, get no gradient. Buffers never change, and broadcasting them
    # would make a collective of every forward pass.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False)
    try:
        accelerator = Accelerator(
            cpu=use_cpu,
            mixed_precision="bf16" if compute_dtype(config.model, device) == torch.bfloat16 else "no",
            log_with=None if config.wandb.mode == "disabled" else "wandb",
            kwargs_handlers=[ddp],
        )
        _check_strategy(accelerator)
        if config.cpu_threads is not None:
            torch.set_num_threads(_share_of_cores() if config.cpu_threads == "all" else config.cpu_threads)
        yield accelerator
    finally:
        # accelerate keeps the precision in a singleton, and would refuse the next run of this process another one.
        AcceleratorState._reset_state()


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
