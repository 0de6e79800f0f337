"""When does each correction matter? Trains configs/collapse.yaml once for each block, sampler, arm and seed.

    python -m benchmarks.ablation --output runs/ablation

Prints the tables of docs/ablation.md and draws its picture. Finished runs are reused, so it can be interrupted.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from replay.diagnostics.remedies import Estimate
from replay.diagnostics.report.runs import read_runs
from trainers import load_config, train
from trainers.tasks.cipher import prepare

CONFIG = Path(__file__).parents[1] / "configs" / "collapse.yaml"
SMOOTHING = 9
_UNOFFSET = "sampler.embedded.offset=0"
SAMPLERS = {
    "exact": _UNOFFSET,
    "offset": "",
    "int4": f"{_UNOFFSET} sampler.embedded.precision=int4",
    "stale": f"{_UNOFFSET} sampler.max_staleness=8",
}
# The config has every correction on.
ARMS = {
    "no correction": "loss.weight=none loss.centering=false replay.routes=false replay.support=false",
    "weights": "loss.centering=false replay.routes=false replay.support=false",
    "weights, routes": "loss.centering=false replay.support=false",
    "weights, centering": "replay.routes=false replay.support=false",
    "weights, centering, routes": "replay.support=false",
    "weights, support": "loss.centering=false replay.routes=false",
    "weights, centering, routes, support": "",
    "PPO clip, routes": "loss.preset=ppo loss.centering=false replay.support=false",
}
NONE, WEIGHTS, _, _, CURE, SUPPORT, ALL, PPO = ARMS
_MISMATCHED = ("offset", "int4", "stale")


class Block(NamedTuple):
    settings: str
    samplers: Sequence[str]
    arms: Sequence[str]


BLOCKS = {
    "uncentred": Block("", _MISMATCHED, list(ARMS)[:5]),
    "top-p": Block("rollout.top_p=0.9", ["offset"], [NONE, WEIGHTS, SUPPORT, ALL]),
    "centred": Block("loss.advantages=grpo", _MISMATCHED, [NONE, CURE, PPO]),
}
Cell = tuple[str, str, str]  # block, sampler, arm
Results = dict[Cell, dict[str, np.ndarray]]  # each array's first axis is the seed


def cells() -> Iterator[Cell]:
    for name, block in BLOCKS.items():
        yield name, "exact", SUPPORT if SUPPORT in block.arms else NONE
        yield from ((name, sampler, arm) for sampler in block.samplers for arm in block.arms)


def outcome(output: Path, cell: Cell, seed: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The rewards by step, mean k3, and the final reward of the served model and of the trainer's."""
    block, sampler, arm = cell
    kept = output / "-".join([*" ".join(cell).replace(",", "").split(), f"{seed}.json"])
    if not kept.exists():
        print(kept.stem, file=sys.stderr, flush=True)
        task = output / f"task-{seed}"
        if not (task / "prompts.jsonl").exists():
            shutil.rmtree(task, ignore_errors=True)
            prepare(task, seed)
        settings = [*BLOCKS[block].settings.split(), f"seed={seed}", *overrides]
        settings += [f"{key}={task / 'prompts.jsonl'}" for key in ("data.prompts", "evaluation.prompts")]
        with TemporaryDirectory() as scratch:
            differences = [*SAMPLERS[sampler].split(), *ARMS[arm].split(), f"model.name={task / 'model'}"]
            trained = _series(Path(scratch, "trained"), [*settings, *differences])
            alone = [_UNOFFSET, "steps=0", f"model.name={Path(scratch, 'trained', 'model')}"]
            evaluated = _series(Path(scratch, "evaluated"), [*settings, *alone])
        figures = {"rewards": trained["reward/mean"], "k3": np.mean(trained["mismatch/k3"])}
        figures |= {"served": trained["eval/reward"][-1], "trainer": evaluated["eval/reward"][-1]}
        kept.write_text(json.dumps(figures))
    return json.loads(kept.read_text())


def _series(folder: Path, settings: Sequence[str]) -> dict[str, list[float]]:
    with redirect_stdout(StringIO()):
        train(load_config(CONFIG, [*settings, f"output_dir={folder}"]))
    (run,) = read_runs([folder])
    return {key: list(series.values()) for key, series in run.series.items()}


def interval(values: np.ndarray, style: str = ".2f") -> str:
    return Estimate.of_mean(values).text(style)


def tables(results: Results) -> Iterator[str]:
    for name, block in BLOCKS.items():
        yield f"\n{name}\n\n| Sampler | Arm | Served | Trainer's | Gain, served | Lowest seed | Mean reward | k3 |"
        yield "|---" * 8 + "|"
        for (own, sampler, arm), each in results.items():
            if own == name:
                base = results.get((name, sampler, block.arms[0]), each)
                gain = "" if base is each else interval(each["served"] - base["served"], "+.2f")
                finals = [interval(each["served"]), interval(each["trainer"]), gain, f"{each['served'].min():.2f}"]
                means = [f"{each['rewards'].mean():.2f}", f"{each['k3'].mean():.3f}"]
                yield f"| {' | '.join([sampler, arm, *finals, *means])} |"
    yield "\n| Block | Sampler | Adding | To | Gain, served | Gain, mean reward |\n" + "|---" * 6 + "|"
    for (name, sampler, arm), each in results.items():
        before, _, added = arm.rpartition(", ")
        if base := results.get((name, sampler, before)):
            gains = each["served"] - base["served"], (each["rewards"] - base["rewards"]).mean(1)
            yield f"| {' | '.join([name, sampler, added, before, *(interval(gain, '+.3f') for gain in gains)])} |"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    titles = {"uncentred": "Rewards as advantages", "centred": "Group-centred advantages"}
    colours = {NONE: "#dc2626", WEIGHTS: "#d97706", CURE: "#2563eb"}
    for axes, (block, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for arm in (arm for arm in colours if arm in BLOCKS[block].arms):
            steps, rewards = _smoothed(results[block, "offset", arm]["rewards"])
            axes.plot(steps, rewards.T, color=colours[arm], alpha=0.25, linewidth=0.6)
            axes.plot(steps, rewards.mean(0), color=colours[arm], linewidth=2.2, label=arm)
        steps, rewards = _smoothed(results[block, "exact", NONE]["rewards"])
        axes.plot(steps, rewards.mean(0), "k--", linewidth=1, label="exact sampler")
        axes.set(title=title, xlabel="step", ylim=(0, 1.02))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("reward of the served model")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def _smoothed(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    means = np.lib.stride_tricks.sliding_window_view(rewards, SMOOTHING, axis=1).mean(-1)
    return np.arange(means.shape[1]) + (SMOOTHING + 1) / 2, means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/ablation"), help="for the figures and ablation.png")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(8), help="processes may share them out")
    options = parser.parse_args()
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    results: Results = {}
    for cell in cells():
        seeds = [outcome(output, cell, seed) for seed in options.seeds]
        results[cell] = {key: np.array([each[key] for each in seeds]) for key in seeds[0]}
    plot(results, output / "ablation.png")
    print("\n".join(tables(results)))


if __name__ == "__main__":
    main()
