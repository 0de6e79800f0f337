"""Does each correction help? Trains a small MoE with the real loop, once for each sampler, arm and seed.

    python -m benchmarks.ablation --output runs/ablation

Prints the table of docs/ablation.md and draws its picture. Finished runs are reused, so it can be interrupted.
"""

import argparse
import json
import shutil
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.cipher import LENGTH, write_task
from trainers import load_config, train

SEEDS = (0, 1, 2)
STEPS = 70
SMOOTHING = 5
SHARED = f"""
    model.dtype=float32 optimizer.lr=1e-3 reward.functions=[benchmarks.cipher:right_digits]
    rollout.groups=8 rollout.group_size=8 rollout.max_new_tokens={LENGTH} rollout.top_k=0 rollout.top_p=0.9
    batch.skip_idle=false check.samples=0 evaluation.max_prompts=256 wandb.mode=disabled
"""
SAMPLERS = {
    "int4 weights": "sampler.embedded.precision=int4",
    "up to 8 steps stale": "sampler.embedded.precision=fp32 sampler.max_staleness=8",
}
# Each arm adds one thing to the one before. The last is the library's default loss, for comparison.
ARMS = {
    "no correction": "loss.preset=reinforce loss.weight=none replay.support=false replay.routes=false",
    "importance weights": "loss.preset=reinforce replay.support=false replay.routes=false",
    "+ support": "loss.preset=reinforce replay.routes=false",
    "+ routes": "loss.preset=reinforce",
    "+ score centering": "loss.preset=reinforce loss.centering=true",
    "PPO clip, both replays": "loss.preset=ppo",
}
CONTROL = "sampler.embedded.precision=fp32 loss.preset=reinforce"


class Outcome(NamedTuple):
    """The first axis is the seed."""

    rewards: np.ndarray  # [seeds, steps], each on prompts not seen before
    held_out: np.ndarray  # after the last step
    k3: np.ndarray  # mean over the steps


def run(output: Path, name: str, settings: str) -> Outcome:
    logs = [_train_once(output, name, settings, seed) for seed in SEEDS]
    return Outcome(
        np.array([[row["reward/mean"] for row in log] for log in logs]),
        np.array([log[-1]["eval/reward"] for log in logs]),
        np.array([np.mean([row["mismatch/k3"] for row in log]) for log in logs]),
    )


def _train_once(output: Path, name: str, settings: str, seed: int) -> list[dict[str, float]]:
    task = output / f"task-{seed}"
    if not (task / "test.jsonl").exists():
        write_task(task, seed)
    folder = output / "-".join([*"".join(char if char.isalnum() else " " for char in name).split(), str(seed)])
    if not (folder / "model").exists():
        print(f"{name}, seed {seed}", file=sys.stderr, flush=True)
        shutil.rmtree(folder, ignore_errors=True)  # resuming would resample a stale sampler's waiting batches
        inputs = {"model.name": "model", "data.prompts": "train.jsonl", "evaluation.prompts": "test.jsonl"}
        overrides = [f"{key}={task / file}" for key, file in inputs.items()] + [f"output_dir={folder}", f"seed={seed}"]
        # An evaluation pushes fresh weights, so there is none between the first step and the last.
        overrides += [f"{key}={STEPS}" for key in ("steps", "evaluation.every", "checkpoint.every")]
        with redirect_stdout(StringIO()):
            train(load_config(None, [*SHARED.split(), *settings.split(), *overrides]))
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "reward/mean" in row]


def table(results: dict[str, dict[str, Outcome]], control: Outcome) -> str:
    rows = [(sampler, arm, outcome) for sampler, arms in results.items() for arm, outcome in arms.items()]
    lines = ["| Sampler | Arm | Final reward | By seed | Mean reward | k3 |", "|---|---|---|---|---|---|"]
    for sampler, arm, outcome in [*rows, ("exact", "control", control)]:
        by_seed = ", ".join(f"{reward:.2f}" for reward in outcome.held_out)
        figures = f"{outcome.held_out.mean():.2f} | {by_seed} | {outcome.rewards.mean():.2f} | {outcome.k3.mean():.3f}"
        lines.append(f"| {sampler} | {arm} | {figures} |")
    return "\n".join(lines)


def plot(results: dict[str, dict[str, Outcome]], control: Outcome, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (sampler, arms) in zip(figure.subplots(1, len(results), sharey=True), results.items(), strict=True):
        for arm, outcome in arms.items():
            steps, rewards = _smoothed(outcome.rewards)
            (line,) = axes.plot(steps, rewards.mean(0), label=arm)
            axes.fill_between(steps, rewards.min(0), rewards.max(0), color=line.get_color(), alpha=0.1, linewidth=0)
        steps, rewards = _smoothed(control.rewards)
        axes.plot(steps, rewards.mean(0), "k--", linewidth=1, label="control: exact sampler")
        axes.set(title=f"Sampler: {sampler}", xlabel="step", ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("reward on new prompts")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def _smoothed(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    means = np.lib.stride_tricks.sliding_window_view(rewards, SMOOTHING, axis=1).mean(-1)
    return np.arange(means.shape[1]) + (SMOOTHING + 1) / 2, means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/ablation"), help="for the runs and ablation.png")
    output = parser.parse_args().output.resolve()
    control = run(output, "control", CONTROL)
    results = {
        sampler: {arm: run(output, f"{sampler}, {arm}", f"{ours} {theirs}") for arm, theirs in ARMS.items()}
        for sampler, ours in SAMPLERS.items()
    }
    plot(results, control, output / "ablation.png")
    print(table(results, control))


if __name__ == "__main__":
    main()
