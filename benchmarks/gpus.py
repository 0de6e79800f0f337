"""Qwen3-30B-A3B's shape on all of a host's GPUs: tokens a second a GPU, MFU, and peak memory beside its estimate.

There are six layers for each GPU, so eight hold the whole model. A rehearsal takes two gloo ranks.
"""

import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from torch.distributed.tensor import DTensor

from benchmarks import granite
from benchmarks.models import qwen_shaped
from benchmarks.timing import GIGABYTE, Row, duration, side_by_side, sized
from benchmarks.training import TRAINED, stepping
from replay.distributed import rank
from replay.errors import ReplayError
from replay.rollouts import Experience
from trainers import load_config
from trainers.sizing.dry_run import Sizer
from trainers.sizing.throughput import Operations, peak_memory, peak_tflops

LAYOUTS = {
    "experts": ["parallel.experts={gpus}"],
    "shards": ["parallel.shard=true"],
    "sequence": ["parallel.experts={gpus}", "parallel.sequence=2"],
    "LoRA": ["parallel.experts={gpus}", *TRAINED["LoRA"]],
}
TARGET, TARGET_GPUS = 6000, 8
PUBLISHED = "published for eight H100s, without replay: stock transformers 3,075; NeMo AutoModel 11,340"


def run(device: str) -> list[Callable[[], Row] | Row]:
    count = torch.cuda.device_count() if torch.device(device).type == "cuda" else sized(1, 2)
    if count < 2:
        return [Row.skipped("Qwen3-30B-A3B's shape on several GPUs", "", "", "there are fewer than two")]
    gpus = min(2 ** (count.bit_length() - 1), TARGET_GPUS)  # a divisor of the experts
    return [partial(layout, device, name, gpus=gpus) for name in LAYOUTS]


def layout(device: str, name: str, *, gpus: int) -> Row:
    model, budget = qwen_shaped("meta", torch.bfloat16, num_hidden_layers=6 * gpus), sized(8192, 128)
    settings = [each.format(gpus=gpus) for each in LAYOUTS[name]]
    layers, shown = model.config.num_hidden_layers, " ".join(each for each in settings if "lora" not in each)
    work = f"{layers} layers of Qwen3-30B-A3B's shape on {gpus} ranks, {'LoRA' if name == 'LoRA' else 'full'}, {shown}"
    settings += ["model.gradient_checkpointing=true", f"batch.micro_tokens={budget}"]
    with tempfile.TemporaryDirectory() as folder:
        _save_zeros(model, Path(folder))
        config = load_config(None, [f"model.name={folder}", f"data.rollouts={granite.ROLLOUTS}", *settings])
        try:
            memory = Sizer.of(config).memory(config, gpus)
        except ReplayError as error:  # such as a transformers without expert parallelism
            return Row.skipped(work, "", "", str(error))
        launch = LaunchConfig(
            1, 1, gpus, rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1", max_restarts=0
        )
        tokens, operations, times, peaks = zip(
            *elastic_launch(launch, _rank)(device, folder, settings).values(), strict=True
        )
    speed, tflops = (sum(amounts) / gpus / max(times) for amounts in (tokens, operations))
    gpu = torch.cuda.get_device_name() if torch.device(device).type == "cuda" else ""
    usage = f"MFU {tflops / peak:.0%}" if (peak := peak_tflops(gpu)) else f"{tflops:.3g} TFLOP/s"
    measured = (
        f"{speed:,.0f} tokens a second a GPU ({duration(max(times))} a step), {usage}, "
        f"peak {max(peaks) / GIGABYTE:.1f} GB against an estimate of {sum(memory) / GIGABYTE:.1f} before its reserve"
    )
    if (name, gpus) == ("experts", TARGET_GPUS) and "H100" in gpu:
        return Row(work, PUBLISHED, f"{TARGET:,}", measured, speed >= TARGET)
    return Row(work, "", "", measured)


def _rank(device: str, folder: str, settings: list[str]) -> tuple[int, float, float, int]:
    """The tokens and TFLOPs that this rank brings to a step, the step's seconds, and its peak memory."""
    with stepping(device, folder, torch.bfloat16, *settings) as (policy, step):
        torch.manual_seed(rank())
        for weight in (each.detach() for each in policy.model.parameters() if isinstance(each, DTensor)):
            weight.to_local().normal_(mean=float(weight.ndim == 1), std=0.02)  # A GPU multiplies zeros faster.
        rollouts = _rollouts(policy.model.config)
        seconds = side_by_side({"step": partial(step, rollouts)}, policy.device, rounds=3)["step"]
        operations = Operations(policy.model).of(rollouts, supports=True) / 1e12
        return sum(len(each.tokens) for each in rollouts), operations, seconds, peak_memory(policy.device)


def _rollouts(config: Any) -> list[Experience]:
    """Groups that no other rank has. Granite's real routes are repeated over the layers."""
    rollouts = [
        replace(
            each,
            tokens=torch.cat([torch.tensor([rank()]), each.tokens[1:]]),
            routed_experts=each.routed_experts.repeat(1, 2, 1),
            group=rank() * 100 + number // granite.GROUP_SIZE,
        )
        for number, each in enumerate(granite.long_experiences(sized(8, 4), sized(3800, 24)))
    ]
    return granite.fitted(rollouts, config)


def _save_zeros(model: Any, folder: Path) -> None:
    """A checkpoint whose file is one hole, and so takes neither time nor room: the real one has 61 GB."""
    state = model.state_dict()
    ends = [0, *accumulate(each.nbytes for each in state.values())]
    entries = {
        name: {"dtype": "BF16", "shape": each.shape, "data_offsets": span}
        for (name, each), span in zip(state.items(), pairwise(ends), strict=True)
    }
    header = json.dumps(entries | {"__metadata__": {"format": "pt"}}).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + ends[-1])
    model.config.save_pretrained(folder)
