"""The `replay` command.

A command's module is imported even for `--help`, so it must import torch and the rest of `replay` inside its function.
"""

import sys

import typer

from replay.cli import dashboard, doctor, report, rollouts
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
app.command()(report.report)
app.command()(dashboard.dashboard)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Bad input ends it with a plain message and exit status 2."""
    try:
        with plain_warnings():
            app(arguments, prog_name="replay")
    except ReplayError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
