"""Measure replay beside its baselines, and print a Markdown table row by row."""

import argparse
import math
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.runner import Runner, exists
from benchmarks.timing import HEADER, REHEARSAL, describe_machine

DEFAULT = ("head", "size_rule", "corrections", "step", "sampler", "operations", "scaling", "decode", "agents")
FOR_A_GPU = ("checks", "training", "gpus")


def main(arguments: list[str] | None = None) -> int:
    """Returns 1 if a row failed. A missed target is no failure."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME[:PART,...]", help=f"default: {' '.join(DEFAULT)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes: shows that the code works, not how fast")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--row-seconds", type=float, default=math.inf, help="give up on a row after this long")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks.md"), help="rows are appended to it")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if not exists(name)]:
        parser.error(f"no benchmark is called {', '.join(unknown)}; choose from {', '.join(DEFAULT + FOR_A_GPU)}")
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; to try the code without one, pass --device cpu --rehearse")
    if options.rehearse:
        os.environ[REHEARSAL] = "1"
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")

    def report(line: str) -> None:
        print(line, flush=True)
        with options.output.open("a", encoding="utf-8") as file:
            print(line, file=file)

    runner, failed = Runner(options.device, 60 * options.minutes, options.row_seconds), False
    options.output.parent.mkdir(parents=True, exist_ok=True)
    report(f"\n{describe_machine(options.device)}\n\n{HEADER}")
    for name in options.names or filter(exists, DEFAULT):
        for row in runner.rows(name):
            report((replace(row, met=None) if options.rehearse else row).markdown())
            failed |= row.failed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
