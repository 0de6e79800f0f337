"""The command line of `train.py` and `python -m trainers`."""

import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import typer

from replay.cli.terminal import plain_warnings, printable
from replay.errors import ReplayError
from trainers.config.load import dump_config, load_config
from trainers.config.reference import help_text

_DESCRIPTION = """\
Train a language model with reinforcement learning, replaying the sampler's routes and support.

\b
accelerate launch train.py                                   the quick start: no download, server or login
accelerate launch train.py --config FILE optimizer.lr=1e-5   a recipe, with a setting changed
accelerate launch train.py --config RUN/config.yaml resume=true
"""
_EXIT_SECONDS = 5.0


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 when done, 2 for bad settings or data, and 128 + n after signal n."""
    app, given = typer.Typer(add_completion=False, rich_markup_mode=None), []
    epilog = "\b\n" + help_text().replace("\n\n", "\n\n\b\n")  # \b keeps a paragraph's lines as they are

    @app.command(help=_DESCRIPTION, epilog=epilog, context_settings={"help_option_names": ["-h", "--help"]})
    def parse(
        overrides: Annotated[list[str] | None, typer.Argument(help="key.sub=value, on top of the file's.")] = None,
        config: Annotated[str | None, typer.Option(metavar="FILE", help="A YAML file of settings.")] = None,
        print_config: Annotated[bool, typer.Option("--print-config", help="Print all settings and leave.")] = False,
    ) -> None:
        given.append((config, overrides or [], print_config))

    try:
        typer.main.get_command(app).main(arguments)
    except SystemExit:  # typer always raises this. After --help or a bad flag, it is the end.
        if not given:
            raise
    try:
        return _train(*given[0])
    except ReplayError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def run() -> None:
    """`main` as a whole process, which owns its process group."""
    status = 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A printed config is YAML, whatever the locale.
    try:
        status = main()
        distributed = sys.modules.get("torch.distributed")
        # After an error, other ranks may be waiting in a collective, and an orderly shutdown would wait with them.
        if status == 0 and distributed is not None and distributed.is_initialized():
            distributed.destroy_process_group()
    finally:
        # Python waits for every thread and child before it exits, and a reward may have left one hanging.
        deadline = threading.Timer(_EXIT_SECONDS, _exit_now, [status])
        deadline.daemon = True
        deadline.start()
    sys.exit(status)


def _train(file: str | None, overrides: list[str], print_config: bool) -> int:
    config = load_config(file, overrides)
    if print_config:
        print(dump_config(config), end="")
        return 0
    from trainers.loop import train  # Takes seconds, which a typo should not have to wait for.

    _quieten_libraries()
    with plain_warnings():
        result = train(config)
    if result.all_skipped:
        raise ReplayError("Every update was skipped, since no gradient was finite. The weights have not changed.")
    return 128 + result.signal if result.signal else 0


def _exit_now(status: int) -> None:
    for child in multiprocessing.active_children():
        child.kill()
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def _quieten_libraries() -> None:
    """Hide their progress bars, which would break up the run's own. Downloads keep theirs."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    downloads_show_bars = not are_progress_bars_disabled()
    logging.disable_progress_bar()
    if downloads_show_bars:
        enable_progress_bars()
