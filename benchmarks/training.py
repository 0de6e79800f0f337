"""The real trainer on random models of real shapes: ten whole steps, tokens a second, and peak memory."""

import base64
import io
import json
import lzma
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import granite
from benchmarks.models import granite_shaped, qwen_shaped, saved
from benchmarks.timing import GIGABYTE, Row, duration, measuring, side_by_side, sized
from replay.rollouts import Experience
from trainers import load_config, train
from trainers.config.preflight import build_rule
from trainers.parallel import accelerated
from trainers.planning import plan_updates
from trainers.policy import Policy

ADAPTERS = {"r": 16, "lora_alpha": 32, "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
TRAINED = {
    "LoRA": [
        f"model.lora.rank={ADAPTERS['r']}",
        f"model.lora.alpha={ADAPTERS['lora_alpha']}",
        f"model.lora.target_modules={ADAPTERS['target_modules']}",
    ],
    "full": [],
}
SHAPES = {"granite": ("Granite's shape", granite_shaped), "qwen": ("4 layers of Qwen3-30B-A3B's shape", qwen_shaped)}
STEPS = 10
# About a hundred times what bf16's rounding gives on a CPU.
MOST_K3 = 2e-3

Step = Callable[..., dict[str, float]]


def run(device: str) -> list[Callable[[], Row]]:
    return [
        *(partial(recorded, device, trained) for trained in TRAINED),
        partial(online, device),
        *(partial(throughput, device, shape, trained) for shape in SHAPES for trained in TRAINED),
    ]


def recorded(device: str, trained: str) -> Row:
    """A run ends by saving its weights and Adam's moments, so the full one has few layers."""
    layers, rate = {"LoRA": (sized(24, 2), 1e-3), "full": (sized(6, 2), 1e-4)}[trained]
    with saved(granite_shaped(device, torch.bfloat16, num_hidden_layers=layers)) as model:
        groups = _write_records(Path(model) / "rollouts.jsonl", layers)
        # Random weights cannot agree with Granite's recording, so the check of that is off.
        settings = [f"data.rollouts={model}/rollouts.jsonl", f"rollout.groups={groups}", "check.samples=0"]
        log, cost = _ten_steps(device, f"model.name={model}", f"optimizer.lr={rate}", *settings, *TRAINED[trained])
    first, last = log[0]["loss/total"], log[-1]["loss/total"]
    work = f"Ten steps of `train` on the Granite rollouts, {trained}, bf16, {layers} layers of Granite's shape"
    return Row.check(work, "the loss falls", f"from {first:.4f} to {last:.4f}; {cost}", last < first)


def online(device: str) -> Row:
    settings = ["sampler.embedded.precision=bf16", "check.summary=false", f"rollout.groups={sized(16, 2)}"]
    log, cost = _ten_steps(device, *settings)
    k3 = max(row["mismatch/k3"] for row in log)
    work = "Ten steps of the quick start with the embedded sampler, bf16"
    return Row.check(work, f"k3 under {MOST_K3:g}", f"at most {k3:.1e}; {cost}", k3 < MOST_K3)


def throughput(device: str, shape: str, trained: str) -> Row:
    label, build = SHAPES[shape]
    model = build(device, torch.bfloat16)
    rollouts = granite.fitted(granite.long_experiences(sized(32, 4), sized(1500, 24)), model.config)
    folder, budget = saved(model), sized(8192, 128)
    del model
    with folder as name, stepping(device, name, torch.bfloat16, *TRAINED[trained]) as (_, step):
        work = partial(step, rollouts, f"batch.micro_tokens={budget}")
        seconds = side_by_side({"step": work}, device, rounds=3)["step"]
        held = torch.cuda.memory_allocated(device) if torch.device(device).type == "cuda" else 0
        with measuring(device, memory=True) as reading:
            work()
    tokens, peak = sum(len(each.tokens) for each in rollouts), (held + reading.peak) / GIGABYTE
    measured = f"{tokens / seconds:,.0f} tokens a second ({duration(seconds)} a step), peak {peak:.1f} GB"
    return Row(f"{label}, {trained}, bf16, AdamW, {tokens:,} tokens in passes of {budget:,}", "", "", measured)


@contextmanager
def stepping(device: str, model: str, dtype: torch.dtype, *settings: str) -> Iterator[tuple[Policy, Step]]:
    """The trainer's policy, and `step(rollouts, *settings)`, which plans, learns and gives the reduced metrics.

    The learning rate is 0, so that every step does the same work.
    """
    shared = [f"model.name={model}", f"model.dtype={str(dtype).removeprefix('torch.')}", "optimizer.lr=0", *settings]
    shared += [f"data.rollouts={granite.ROLLOUTS}", "wandb.mode=disabled", "batch.skip_idle=false"]
    configured = cache(lambda *more: load_config(None, [*shared, *more]))

    def step(rollouts: Sequence[Experience], *more: str) -> dict[str, float]:
        config = configured(*more)
        rule = build_rule(config)
        groups = {group: list(members) for group, members in groupby(rollouts, lambda each: each.group)}
        updates, metrics = plan_updates(groups, config, rule, policy)
        metrics += policy.learn(updates, rule, step=0, observe=lambda *_: None, may_stop=lambda: None)
        return _sound(metrics.reduce())

    _choose(device)
    with accelerated(configured()) as accelerator:
        policy = Policy(configured(), accelerator, None, with_reference=False)
        yield policy, step


def _ten_steps(device: str, *settings: str) -> tuple[list[dict[str, float]], str]:
    """Each step's metrics, and what a step costs."""
    _choose(device)
    with tempfile.TemporaryDirectory() as folder:
        shared = [f"output_dir={folder}", f"steps={STEPS}", "model.dtype=bfloat16", "wandb.mode=disabled"]
        train(load_config(None, [*shared, *settings]))
        rows = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        log = [_sound(row) for row in rows if "train/updates" in row]
    assert len(log) == STEPS, f"only {len(log)} steps were logged"
    return log, f"{duration(statistics.median(row['time/step'] for row in log))} a step"


def _sound(metrics: Any) -> Any:
    """A step that was skipped, or that left the fast path, must not pass for a measurement."""
    assert metrics["train/updates"] == 1 and math.isfinite(metrics["loss/total"]), "the gradient was not finite"
    fallbacks = [key for key in metrics if key.startswith("fallback/") and metrics[key]]
    assert not fallbacks, f"the step fell back: {', '.join(fallbacks)}"
    return metrics


def _choose(device: str) -> None:
    """The trainer takes its device from the launcher's environment."""
    os.environ["ACCELERATE_USE_CPU"] = str(torch.device(device).type == "cpu")


def _write_records(file: Path, layers: int) -> int:
    """Copy the shipped records with their rewards and the routes of `layers` layers, and count them."""
    with lzma.open(granite.ROLLOUTS) as lines:
        records = [json.loads(line) for line in lines][: sized(None, 2)]
    experiences = iter(granite.experiences(layers))
    for record in records:
        record["rewards"] = []
        for choice, experience in zip(record["response"]["choices"], experiences, strict=False):
            np.save(routes := io.BytesIO(), experience.routed_experts.numpy().astype(np.uint8))
            choice["routed_experts"] = base64.b64encode(routes.getvalue()).decode()
            record["rewards"].append(experience.reward)
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return len(records)
