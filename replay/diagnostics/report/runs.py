"""A run folder: `metrics.jsonl`, one object per line with a `step`, and optionally `tokens.json`."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from replay.diagnostics.report.layout import was_measured
from replay.diagnostics.report.snapshot import Snapshot
from replay.errors import ReplayError, warn_once

METRICS_FILE = "metrics.jsonl"
TOKENS_FILE = "tokens.json"


@dataclass(frozen=True, eq=False)
class Run:
    """`rows` holds each step's metrics, in order of step."""

    name: str
    rows: dict[int, dict[str, float]]
    snapshot: Snapshot | None

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        """For each key, its value at the steps that measured it."""
        series: dict[str, dict[int, float]] = {}
        for step, row in self.rows.items():
            for key, value in row.items():
                if was_measured(key, row):
                    series.setdefault(key, {})[step] = value
        return series

    def last(self, key: str) -> float:
        return next(reversed(self.series[key].values()))


def append_metrics(folder: Path, step: int, metrics: Mapping[str, float]) -> None:
    """JSON has no NaN or infinity, so they are written as null."""
    row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    with (folder / METRICS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def prepare_folder(folder: Path) -> None:
    """Create it, or drop the half line that a killed run left, which would spoil the next one."""
    path = folder / METRICS_FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
    except OSError as error:
        raise ReplayError(f"Cannot write {path}: {error.strerror}. Choose another output_dir.") from error


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    folders = list(dict.fromkeys(_folder(Path(path)) for path in paths))
    if not folders:
        raise ReplayError("A report needs at least one run folder.")
    return [_read_run(folder, name) for folder, name in zip(folders, _names(folders), strict=True)]


def _folder(path: Path) -> Path:
    folder = path.parent if path.name == METRICS_FILE else path
    if (folder / METRICS_FILE).is_file():
        return folder.resolve()
    if not path.exists():
        raise ReplayError(f"{path} does not exist. Give the output folder of a run.")
    inside = sorted(found.parent for found in folder.glob(f"*/{METRICS_FILE}"))
    cure = f"Did you mean {inside[0]}?" if inside else "Give the output_dir of the trainer or of a replay.Monitor."
    raise ReplayError(f"{path} is not a run folder: it has no {METRICS_FILE}. {cure}")


def _names(folders: Sequence[Path]) -> list[str]:
    """As much of the end of each path as tells them all apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return ["/".join(folder.parts[-depth:]) for folder in folders]


def _read_run(folder: Path, name: str) -> Run:
    tokens = folder / TOKENS_FILE
    return Run(name, _read_rows(folder / METRICS_FILE), Snapshot.load(tokens) if tokens.exists() else None)


def _read_rows(path: Path) -> dict[int, dict[str, float]]:
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise ReplayError(f"Cannot read {path}: {error.strerror}.") from error
    rows: dict[int, dict[str, float]] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            step, row = _parse_row(line)
        except (ValueError, OverflowError, RecursionError) as error:
            if line.endswith(b"\n") or not rows:
                raise ReplayError(f"{path} line {number}: {error}. Repair or delete that line.") from error
            warn_once(f"{path} ends in an unfinished line, which is left out.")
            break
        # A step that goes back is a resumed run, which does the later steps again.
        while rows and next(reversed(rows)) > step:
            rows.popitem()
        rows.setdefault(step, {}).update(row)
    if not rows:
        raise ReplayError(f"{path} is empty. Wait until the run has logged its first step.")
    return rows


def _parse_row(line: bytes) -> tuple[int, dict[str, float]]:
    try:
        row = json.loads(line)
    except ValueError as error:
        raise ValueError("not valid JSON") from error
    if not isinstance(row, dict) or type(row.get("step")) is not int:
        raise ValueError('not an object with an integer "step"')
    step = row.pop("step")
    numbers = {key: math.nan if value is None else value for key, value in row.items()}
    return step, {key: float(value) for key, value in numbers.items() if isinstance(value, int | float)}
