"""The command line of `train.py` and `python -m trainers`."""

import io
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from replay.cli.terminal import plain_warnings, printable
from replay.errors import ReplayError
from trainers.config.load import dump_config, load_config
from trainers.config.reference import help_text
from trainers.config.schema import Config

_DESCRIPTION = """\
Train a language model with reinforcement learning, replaying the sampler's routes and support.

\b
accelerate launch train.py                                   the quick start: no download, server or login
accelerate launch train.py --config FILE optimizer.lr=1e-5   a recipe, with a setting changed
accelerate launch train.py --config RUN/config.yaml resume=true
python train.py --config FILE --dry-run --gpus 8             the memory on each GPU, and settings that fit
"""
_EXIT_SECONDS = 5.0
_GPU_GIGABYTES = 80.0


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 when done, 2 for bad settings or data, and 128 + n after signal n."""
    app, given = typer.Typer(add_completion=False, rich_markup_mode=None), []
    epilog = "\b\n" + help_text().replace("\n\n", "\n\n\b\n")  # \b keeps a paragraph's lines as they are

    @app.command(help=_DESCRIPTION, epilog=epilog, context_settings={"help_option_names": ["-h", "--help"]})
    def parse(
        overrides: Annotated[list[str] | None, typer.Argument(help="key.sub=value, on top of the file's.")] = None,
        config: Annotated[str | None, typer.Option(metavar="FILE", help="A YAML file of settings.")] = None,
        print_config: Annotated[bool, typer.Option("--print-config", help="Print all settings and leave.")] = False,
        dry_run: Annotated[bool, typer.Option("--dry-run", help="Estimate the memory on each GPU and leave.")] = False,
        gpus: Annotated[int | None, typer.Option(metavar="N", min=1, help="How many train, for --dry-run.")] = None,
        gpu_memory: Annotated[
            float | None, typer.Option(metavar="GB", help=f"Of each GPU, for --dry-run. Default: {_GPU_GIGABYTES:g}.")
        ] = None,
    ) -> None:
        if not dry_run and (gpus, gpu_memory) != (None, None):
            raise typer.BadParameter(
                "--gpus and --gpu-memory go with --dry-run. A run gets its GPUs from the launcher."
            )
        if gpu_memory is not None and not gpu_memory > 0:
            raise typer.BadParameter("--gpu-memory takes a GPU's gigabytes, such as 80.")
        if dry_run and print_config:
            raise typer.BadParameter("Give --dry-run or --print-config, not both.")
        action = partial(_dry_run, gpus=gpus, gigabytes=gpu_memory or _GPU_GIGABYTES) if dry_run else _train
        given.append((_print_config if print_config else action, config, overrides or []))

    try:
        typer.main.get_command(app).main(arguments)
    except SystemExit:  # typer always raises this. After --help or a bad flag, it is the end.
        if not given:
            raise
    try:
        action, file, overrides = given[0]
        return action(load_config(file, overrides))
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


def _print_config(config: Config) -> int:
    print(dump_config(config), end="")
    return 0


def _dry_run(config: Config, gpus: int | None, gigabytes: float) -> int:
    from trainers.sizing.dry_run import dry_run

    if os.environ.get("RANK", "0") == "0":  # A launcher starts this on every rank.
        with plain_warnings():
            print(*map(printable, dry_run(config, gpus, gigabytes)), sep="\n")
    return 0


def _train(config: Config) -> int:
    from trainers.loop import train  # Takes seconds, which a typo should not have to wait for.
    from trainers.sizing.memory import explaining_out_of_memory

    _quieten_libraries()
    with plain_warnings(), explaining_out_of_memory(config):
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
