"""The `replay` command.

A command's module is imported even for `--help`, so it must import torch and the rest of `replay` inside its function.
"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from replay.cli import doctor, record, rollouts
from replay.cli.terminal import plain_warnings, printable
from replay.errors import ReplayError

BAD_INPUT = 2

app = typer.Typer(
    name="replay",
    help="Inspect, convert and diagnose the rollouts of an inference engine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(doctor.doctor)
app.command()(rollouts.inspect)
app.command()(rollouts.convert)
app.command()(record.record)


@app.command()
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


@app.command()
def dashboard(
    entity: Annotated[str | None, typer.Option(help="The wandb user or team.")] = None,
    project: Annotated[str | None, typer.Option(help="The wandb project that the runs log to.")] = None,
    url: Annotated[str | None, typer.Option(help="Update this saved view instead of creating one.")] = None,
    name: Annotated[str | None, typer.Option(help="The view's name. Default for a new view: replay.")] = None,
) -> None:
    """Create a wandb workspace laid out for debugging mismatch, and print its URL."""
    try:
        from replay.integrations.wandb.workspace import save_workspace
    except ModuleNotFoundError as error:
        raise ReplayError(f"{error}. Install it with: pip install wandb-workspaces") from error
    print(printable(save_workspace(entity=entity, project=project, url=url, name=name)))


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends it with a plain message and exit status 2."""
    try:
        with plain_warnings():
            app(arguments, prog_name="replay")
    except ReplayError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
