"""`replay report`."""

from pathlib import Path
from typing import Annotated

import typer

from replay.cli.terminal import printable
from replay.errors import ReplayError


def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="Output folders of training runs.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Default: report.html, in the run's folder or, for several runs, here."),
    ] = None,
) -> None:
    """Write one self-contained HTML file with the runs overlaid."""
    from replay.diagnostics.report import write_report

    if output is None:
        beside_the_run = len(run_dirs) == 1 and run_dirs[0].is_dir()
        output = (run_dirs[0] if beside_the_run else Path()) / "report.html"
    elif output.suffix.lower() not in (".html", ".htm"):
        raise ReplayError(f"--output must name an .html file, not {output}.")
    print(f"Wrote {printable(str(write_report(run_dirs, output)))}")
