"""Print the table of docs/performance.md: `python -m benchmarks [NAME ...] [--device cuda]`."""

import argparse
import sys
from importlib import import_module

import torch

from benchmarks.timing import Row, table

BENCHMARKS = ("head", "size_rule", "corrections", "step", "scaling", "decode")
# Decoding runs on the host and needs more than the packages of a bare GPU image.
HOST_ONLY = ("decode",)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure replay beside its baselines.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}; choose from {', '.join(BENCHMARKS)}")

    rows = []
    for name in arguments.names or [each for each in BENCHMARKS if arguments.device == "cpu" or each not in HOST_ONLY]:
        print(f"Running {name} on {arguments.device}", file=sys.stderr)
        try:
            rows += import_module(f"benchmarks.{name}").run(arguments.device)
        except OSError as error:  # a model that cannot be downloaded should not cost the other results
            rows.append(Row.skipped(name, "", "", str(error).splitlines()[0]))
    print(table(rows))


if __name__ == "__main__":
    main()
