"""What a run shows on rank 0's terminal."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from replay import distributed
from replay.cli.terminal import printable

_COLUMNS = (
    ("reward", "reward/mean", ".3f"),
    ("k1", "mismatch/k1", "+.1e"),
    ("k3", "mismatch/k3", ".1e"),
    ("grad", "train/grad_norm", ".2e"),
    ("skipped updates", "train/skipped_updates", ".0f"),
    ("seconds", "time/step", ".1f"),
    ("held-out reward", "eval/reward", ".3f"),
)


def say(text: str) -> None:
    if distributed.rank() == 0:
        with suppress(OSError):  # A closed terminal or pipe must not cost the run its checkpoint.
            print(printable(text), flush=True)


def say_step(step: int, steps: int, values: Mapping[str, float]) -> None:
    values = {key: value for key, value in values.items() if value or key != "train/skipped_updates"}
    shown = [f"{label} {values[key]:{style}}" for label, key, style in _COLUMNS if key in values]
    say("  ".join([f"step {step:>{len(str(steps))}}/{steps}", *shown]))
    if not steps:  # The run only evaluates.
        say("\n".join(f"  {key:<32} {value:.4g}" for key, value in values.items() if key.startswith("eval/")))


@contextmanager
def counting(label: str, start: int, stop: int) -> Iterator[Any]:
    """`range(start, stop)`, with a progress bar under the printed lines where there is a terminal to show it."""
    console = Console()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=distributed.rank() > 0 or not console.is_terminal
    ) as bar:
        yield bar.track(range(start, stop), total=stop, completed=start, description=label)
