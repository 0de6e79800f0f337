"""`replay convert` and `replay inspect`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from replay.cli import options
from replay.cli.terminal import printable
from replay.errors import ReplayError
from replay.io import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from replay.rollouts import Experience
    from replay.rollouts.files.loading import Reader

Inputs = Annotated[list[Path], typer.Argument(metavar="IN...", help="Files, folders or globs of rollouts.")]
Model = Annotated[str | None, typer.Option(help="Hub name, folder or config.json. SGLang's routes need it.")]

_MOST_LISTED = 5


def convert(
    inputs: Inputs,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A .arrow file, a .parquet file or a folder.")],
    model: Model = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    logprob_kind: options.Kind = None,
    require: Annotated[
        list[str] | None, typer.Option(metavar="routes|support", help="Count a sample without this as bad.")
    ] = None,
    skip_bad: options.SkipBad = False,
    max_record_bytes: options.MaxRecordBytes = MAX_RECORD_BYTES,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")] = False,
) -> None:
    """Decode and validate rollouts, and save them as a Hugging Face dataset."""
    from replay.rollouts.files.loading import Reader
    from replay.rollouts.files.saved import save, saved_file

    target = saved_file(out)
    if target.exists() and not overwrite:
        raise ReplayError(f"{target} exists. Name another output, or pass --overwrite.")
    sampling = options.sampling_from(temperature, top_k, top_p, min_p)
    required: Any = require or ()
    config = options.config_from(model)
    reader = Reader(inputs, config, sampling, logprob_kind, required, skip_bad, max_record_bytes)
    if any(target.resolve() == path.resolve() for path in reader.paths):
        raise ReplayError(f"{target} is both an input and the output. Name an output outside the inputs.")
    save(_with_progress(reader, "Converting"), out)
    skipped = f" Skipped {len(reader.skipped):,} bad record(s)." if skip_bad else ""
    size = f"{target.stat().st_size / 1e6:,.2f} MB"
    print(printable(f"Saved {reader.experiences_read:,} experiences to {target} ({size}).{skipped}"))


def inspect(
    inputs: Inputs,
    model: Model = None,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    min_p: options.MinP = None,
    logprob_kind: options.Kind = None,
    skip_bad: options.SkipBad = False,
    max_record_bytes: options.MaxRecordBytes = MAX_RECORD_BYTES,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")] = False,
) -> None:
    """Show what rollouts hold, what they lack and which flag supplies it."""
    from replay.rollouts.files.loading import Reader
    from replay.rollouts.summary import summarise

    sampling = options.sampling_from(temperature, top_k, top_p, min_p)
    config = options.config_from(model)
    reader = Reader(inputs, config, sampling, logprob_kind, (), skip_bad, max_record_bytes, uneven_routes=True)
    summary = {**summarise(_with_progress(reader, "Reading")), "skipped": reader.skipped}
    print(json.dumps(summary, indent=2) if as_json else printable(_as_text(summary)))


def _with_progress(reader: "Reader", action: str) -> Iterator["Experience"]:
    """Yield the reader's experiences under a progress bar, then list the records that it skipped."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(action, total=sum(path.stat().st_size for path in reader.paths))
        for experience in reader:
            progress.update(task, completed=reader.bytes_read, description=f"{action} {reader.experiences_read:,}")
            yield experience
    if reader.skipped and not reader.experiences_read:
        raise ReplayError(f"All {len(reader.skipped):,} records are bad. The first: {reader.skipped[0]}")
    for message in reader.skipped[:_MOST_LISTED]:
        print(f"skipped: {printable(message)}", file=sys.stderr)
    if len(reader.skipped) > _MOST_LISTED:
        print(f"skipped: {len(reader.skipped) - _MOST_LISTED:,} more", file=sys.stderr)


def _as_text(summary: dict[str, Any]) -> str:
    total = summary["experiences"]
    rows = {
        "experiences": f"{total:,} in {summary['groups']:,} groups",
        "skipped records": summary["skipped"] and f"{len(summary['skipped']):,}",
        "tokens": f"{summary['tokens']:,}, of which {summary['completion_tokens']:,} completion and "
        f"{summary['loss_tokens']:,} with loss",
        "unusable logprobs": f"{summary['unusable_logprobs']:,}",
        "prompt length": _spread(summary["prompt_length"]),
        "completion length": _spread(summary["completion_length"]),
        "finish reasons": _tally(summary["finish_reasons"]),
        "engine": _tally(summary["engines"]),
        "sampling": _tally(summary["sampling"]),
        "logprob kind": _tally(summary["logprob_kinds"]),
        "weight versions": _tally(summary["weight_versions"]),
        "routes": summary["with_routes"]
        and f"{_tally(summary['route_shapes'])}; {summary['routes_recorded_share'] or 0:.1%} of positions",
        "support size": summary["support_size"]
        and f"{_spread(summary['support_size'])}; {summary['single_member_share']:.1%} have one member",
        "top logprobs": summary["with_head"] and f"{summary['with_head']:,} experiences",
        "media or embeddings": summary["with_media"] and f"{summary['with_media']:,} experiences",
        "mean reward": summary["mean_reward"] is not None and f"{summary['mean_reward']:.4g}",
    }
    lines = [f"{name:<20}{value}" for name, value in rows.items() if value]
    for gap in summary["missing"]:
        lines += ["", f"Missing {gap['what']} in {gap['experiences']:,} of {total:,} experiences.", f"  {gap['fix']}"]
    return "\n".join(lines)


def _spread(spread: dict[str, float] | None) -> str:
    return ", ".join(f"{name} {value:,.1f}".removesuffix(".0") for name, value in (spread or {}).items())


def _tally(counts: dict[str, int]) -> str:
    listed = [f"{' '.join(label[:80].split())} ({count:,})" for label, count in list(counts.items())[:_MOST_LISTED]]
    return ", ".join(listed) + (f" and {len(counts) - _MOST_LISTED:,} more" if len(counts) > _MOST_LISTED else "")
