"""A rank's host memory while it loads, pushes, saves and resumes, on 1, 2 and 4 gloo ranks. It needs Linux."""

import ctypes
import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from benchmarks.models import qwen_shaped
from benchmarks.timing import MEGABYTE, Row
from replay.models.export import Export
from replay.samplers.weights import served_weights, stock_model, write_checkpoint
from trainers import load_config
from trainers.checkpoint import Checkpoints, Progress
from trainers.parallel import accelerated
from trainers.policy import Policy

SHAPE = {
    "vocab_size": 16_384,
    "hidden_size": 512,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "head_dim": 64,
    "num_experts": 32,
}
WARM_UP = SHAPE | {"vocab_size": 64, "hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 1}
MOST_SHARDS = 1.5


def run(device: str) -> list[Callable[[], Iterator[Row]] | Row]:
    if sys.platform != "linux":
        return [Row.skipped("Host memory", "", "", "it reads /proc")]
    return [partial(ranks, count) for count in (1, 2, 4)]


def ranks(count: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        qwen_shaped("cpu", torch.bfloat16, **WARM_UP).save_pretrained(folder / "warm-up/model")
        model = qwen_shaped("cpu", torch.bfloat16, **SHAPE)
        model.save_pretrained(folder / "measured/model")
        whole, largest = 4 * model.num_parameters(), 4 * max(map(torch.numel, model.parameters()))
        del model
        multiprocessing.set_forkserver_preload([__name__])  # so that the imports are paid for once
        torch.multiprocessing.start_processes(_rank, (count, folder), nprocs=count, start_method="forkserver")
        by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
    for phase in by_rank[0]:
        peak, shard = max(readings[phase] for readings in by_rank)
        limit = MOST_SHARDS * shard + largest
        yield Row(
            f"Host memory of a rank of {count}, {phase}, {whole / MEGABYTE:.0f} MB of fp32 weights",
            f"its shard, {shard / MEGABYTE:.0f} MB",
            f"{limit / MEGABYTE:.0f} MB",
            f"{peak / MEGABYTE:.0f} MB",
            peak <= limit,
        )


def _rank(rank: int, count: int, folder: Path) -> None:
    os.environ.update(ACCELERATE_USE_CPU="true", OMP_NUM_THREADS="1")
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=count)
    _phases(folder / "warm-up", count)  # so that imports do not count
    (folder / f"{rank}.json").write_text(json.dumps(_phases(folder / "measured", count)))


def _phases(folder: Path, count: int) -> dict[str, list[int]]:
    """Each phase's peak above what the rank held before it, and the size of the shard that it handles."""
    settings = [f"model.name={folder / 'model'}", "data.rollouts=unused", "wandb.mode=disabled"]
    config = load_config(None, [*settings, f"parallel.experts={min(count, 2)}"])
    checkpoints, peaks = Checkpoints(folder, keep=1), dict[str, int]()
    with accelerated(config) as accelerator, checkpoints.writing():
        with _watched(peaks, "loading"):
            policy = Policy(config, accelerator, None, with_reference=False)
        weights = sum((p.to_local() if isinstance(p, DTensor) else p).nbytes for p in policy.model.parameters())
        with _watched(peaks, "pushing"):
            export = Export(stock_model(policy.model), torch.bfloat16)
            write_checkpoint(served_weights(policy.model, export), export, folder / "pushed")
        for parameter in policy.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        policy.apply_gradient(1e-3)
        with _watched(peaks, "saving and export"):
            checkpoints.export(saved := checkpoints.save(policy.snapshot, Progress(1)))
        with _watched(peaks, "resuming"):
            Policy(config, accelerator, saved, with_reference=False)
    with_moments = 3 * weights
    shards = {"loading": weights, "pushing": weights, "saving and export": with_moments, "resuming": with_moments}
    return {phase: [peak, shards[phase]] for phase, peak in peaks.items()}


@contextmanager
def _watched(peaks: dict[str, int], phase: str) -> Iterator[None]:
    """Follow the resident set, which counts the pages of mapped files too."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Freed memory that is used again would not show.
    seen, ended = [_resident()], threading.Event()

    def watch() -> None:
        while not ended.wait(0.001):
            seen.append(_resident())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    yield
    ended.set()
    watcher.join()
    peaks[phase] = max(seen) - seen[0]


def _resident() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])
