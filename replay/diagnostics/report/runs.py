"""A run folder: `metrics.jsonl`, one object per line with a `step`, and optionally `tokens.json` and settings."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from replay.diagnostics.report.layout import is_healthy, was_measured
from replay.diagnostics.report.settings import Settings, read_settings
from replay.diagnostics.report.snapshot import Snapshot
from replay.errors import ReplayError, warn_once
from replay.io import atomic_file
from replay.metrics import describe

METRICS_FILE = "metrics.jsonl"
TOKENS_FILE = "tokens.json"
# A metric that was out of range at this share of its steps needs attention, even if it ends in range.
_OFTEN = 0.25


@dataclass(frozen=True, eq=False)
class Run:
    """One run as the report shows it. `rows` holds each step's metrics, in order of step."""

    name: str
    rows: dict[int, dict[str, float]]
    snapshot: Snapshot | None
    settings: Settings = field(default_factory=dict)

    @cached_property
    def series(self) -> dict[str, dict[int, float]]:
        """For each key, its value at the steps that measured it."""
        series: dict[str, dict[int, float]] = {}
        for step, row in self.rows.items():
            for key, value in row.items():
                if was_measured(key, row):
                    series.setdefault(key, {})[step] = value
        return series

    @cached_property
    def latest(self) -> dict[str, float]:
        return {key: next(reversed(values.values())) for key, values in self.series.items()}

    @cached_property
    def unhealthy(self) -> list[str]:
        """The keys whose latest value is outside their healthy range."""
        return [key for key in self.excursions if not is_healthy(key, self.latest[key])]

    @cached_property
    def needing_attention(self) -> list[str]:
        """The keys that end out of range or often were, and those for which once is too often."""

        def matters(key: str, steps: list[int]) -> bool:
            entry, series = describe(key), self.series[key]
            is_fault = (entry and entry.healthy == (None, 0)) or not all(math.isfinite(series[step]) for step in steps)
            return is_fault or key in self.unhealthy or len(steps) >= _OFTEN * len(series)

        return [key for key, steps in self.excursions.items() if matters(key, steps)]

    @cached_property
    def excursions(self) -> dict[str, list[int]]:
        """The steps at which each metric was outside its healthy range. Those that still are come first."""
        found = {key: [step for step in each if not is_healthy(key, each[step])] for key, each in self.series.items()}
        keys = sorted(found, key=lambda key: (is_healthy(key, self.latest[key]), -len(found[key])))
        return {key: found[key] for key in keys if found[key]}


def append_metrics(folder: Path, step: int, metrics: Mapping[str, float]) -> None:
    """Add a line. JSON has no NaN or infinity, so they are written as null."""
    row = {"step": step} | {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    path = folder / METRICS_FILE
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            if file.read() not in (b"", b"\n"):  # a killed run left half a line, which would spoil this one
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
            file.write(json.dumps(row).encode() + b"\n")
    except OSError as error:
        cure = "Free some space, or choose another output_dir."
        raise ReplayError(f"Cannot write {path}: {error.strerror}. {cure}") from error


def rewind(folder: Path, step: int) -> None:
    """Forget what was logged after `step`, which a resumed run will log again."""
    kept = [line.strip() + b"\n" for logged, _, line in read_metrics(folder) if logged <= step]
    with atomic_file(folder / METRICS_FILE) as file:
        file.writelines(kept)
    with suppress(ReplayError):
        if Snapshot.load(folder / TOKENS_FILE).step <= step:
            return
    (folder / TOKENS_FILE).unlink(missing_ok=True)


def read_metrics(folder: Path) -> Iterator[tuple[int, dict[str, float], bytes]]:
    """The step, the numbers and the text of each line, without blank lines or a last one that was cut short."""
    path = folder / METRICS_FILE
    try:
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    except OSError as error:
        raise ReplayError(f"Cannot read {path}: {error.strerror}.") from error
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield *_parse_row(line), line
        except (ValueError, OverflowError, RecursionError) as error:
            if line.endswith(b"\n"):
                raise ReplayError(f"{path} line {number}: {error}. Repair or delete that line.") from error
            warn_once(f"{path} ends in an unfinished line, which is left out.")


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
    rows: dict[int, dict[str, float]] = {}
    for step, row, _ in read_metrics(folder):
        # A step that goes back is a resumed run, which does the later steps again.
        while rows and next(reversed(rows)) > step:
            rows.popitem()
        rows.setdefault(step, {}).update(row)
    if not rows:
        raise ReplayError(f"{folder / METRICS_FILE} is empty. Wait until the run has logged its first step.")
    tokens = folder / TOKENS_FILE
    return Run(name, rows, Snapshot.load(tokens) if tokens.exists() else None, read_settings(folder))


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
