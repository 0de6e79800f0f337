"""The command line of `train.py` and `python -m trainers`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from replay.cli.terminal import plain_warnings, printable
from replay.errors import ReplayError
from trainers.config.load import dump_config, load_config
from trainers.config.reference import help_text

_DESCRIPTION = """\
Train a language model with reinforcement learning, replaying the sampler's routes and support.

  accelerate launch train.py                                   the quick start: no download, server or login
  accelerate launch train.py --config FILE optimizer.lr=1e-5   a recipe, with a setting changed
  accelerate launch train.py --config RUN/config.yaml resume=true
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 0 when done, 2 for bad settings or data, and 128 + n after signal n."""
    parser = argparse.ArgumentParser(
        description=_DESCRIPTION, epilog=help_text(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings")
    parser.add_argument("--print-config", action="store_true", help="print all settings as YAML and leave")
    parser.add_argument("overrides", nargs="*", metavar="key.sub=value", help="settings, on top of the file's")
    given = parser.parse_intermixed_args(arguments)
    try:
        config = load_config(given.config, given.overrides)
        if given.print_config:
            print(dump_config(config), end="")
            return 0
        from trainers.loop import train  # Takes seconds, which a typo should not have to wait for.

        _quieten_libraries()
        with plain_warnings():
            stopped_by = train(config).signal
    except ReplayError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 128 + stopped_by if stopped_by else 0


def run() -> None:
    """`main` as a whole process, which owns its process group."""
    status = main()
    distributed = sys.modules.get("torch.distributed")
    # After an error, other ranks may be waiting in a collective, and an orderly shutdown would wait with them.
    if status == 0 and distributed is not None and distributed.is_initialized():
        distributed.destroy_process_group()
    sys.exit(status)


def _quieten_libraries() -> None:
    """Their bars would break up the run's own, once for each rank and each checkpoint. Downloads keep theirs."""
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    downloads_show_bars = not are_progress_bars_disabled()
    logging.disable_progress_bar()
    if downloads_show_bars:
        enable_progress_bars()
