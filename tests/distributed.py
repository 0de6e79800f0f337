"""Run a function on gloo ranks, in the layouts that the installed transformers has."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

HAS_EXPERT_GROUPS = hasattr(DistributedConfig, "ep_size")
needs_expert_groups = pytest.mark.skipif(not HAS_EXPERT_GROUPS, reason="this version of transformers has no ep_size")


def experts_or_shards(size):
    """An entry of `parallel`. Where experts cannot be divided, the same test checks plain shards."""
    return f"experts: {size}" if HAS_EXPERT_GROUPS else "shard: true"


def run_ranks(function, *args, world_size=2):
    """Call the module-level `function(rank, *args)` on each rank and return the results in rank order.

    A rank that waits for a collective which never comes fails after the time-out instead of hanging the suite.
    """
    # Ranks fork from a server that has paid for the imports once.
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "transformers.modeling_utils", "peft", "pytest", "trainers.loop"]
    )
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _run_rank, (world_size, Path(folder), function, args), nprocs=world_size, start_method="forkserver"
        )
        return [torch.load(Path(folder) / f"{rank}.pt", weights_only=False) for rank in range(world_size)]


def _run_rank(rank, world_size, folder, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=world_size, timeout=timedelta(minutes=3)
    )
    try:
        torch.save(function(rank, *args), folder / f"{rank}.pt")
        dist.barrier()
    finally:
        dist.destroy_process_group()
