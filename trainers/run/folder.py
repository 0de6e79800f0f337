"""A run's output folder: its lock, its config file, and the check that a resumed run is the same run."""

import itertools
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from operator import attrgetter
from pathlib import Path

from filelock import FileLock, Timeout

import replay
from replay import distributed
from replay.diagnostics.report.runs import read_metrics
from replay.errors import ReplayError
from replay.io import write_atomically
from replay.rollouts import Experience
from trainers.checkpoint import saved_checkpoints
from trainers.config.load import SETTINGS, dump_config, load_config
from trainers.config.schema import Config

_CONFIG_FILE = "config.yaml"
# With one of these changed, the checkpoint's weights, optimiser state or data position would mean something else.
_IDENTITY = re.compile(
    r"seed|optimizer\.name|model\.(name|revision|freeze_router|lora\..*)|data\.(rollouts|prompts|subset|split|shuffle)"
)


def claim_folder(config: Config, held: ExitStack) -> Path:
    """A collective. The run's folder, locked against other runs until `held` closes or the process dies."""
    return Path(distributed.on_main_rank(lambda: str(_claim(config, held))))


def keep_config(config: Config, folder: Path) -> None:
    """A collective. Write the config file to resume from."""
    settled = config.model_copy(update={"output_dir": folder, "resume": False})
    distributed.on_main_rank(lambda: write_atomically(folder / _CONFIG_FILE, dump_config(settled)))


def keep_samples(experiences: Sequence[Experience], folder: Path) -> None:
    """A collective. Write one file for each rank, in a folder that `replay.load` opens as a whole."""
    file = folder / f"rank-{distributed.rank()}.parquet"
    # The step may have run before a crash, and on more ranks.
    distributed.on_main_rank(lambda: shutil.rmtree(folder, ignore_errors=True))
    distributed.on_every_rank(lambda: replay.save(experiences, file) if experiences else None)


def _claim(config: Config, held: ExitStack) -> Path:
    try:
        folder = (config.output_dir or _new_folder()).expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        is_a_runs = (folder / ".lock").exists() or ((folder / _CONFIG_FILE).exists() and _has_progress(folder))
        if any(folder.iterdir()) and not is_a_runs:
            raise ReplayError(f"{folder} holds files that are not a run's. Choose a new or empty output_dir.")
        # filelock closes the lock in forked children, so a reward's orphan cannot keep it.
        held.enter_context(FileLock(folder / ".lock", blocking=False, preserve_lock_file=True))
    except Timeout:
        raise ReplayError(f"Another run is writing to {folder}. Wait for it, or choose another output_dir.") from None
    except OSError as error:
        raise ReplayError(f"Cannot write to the output folder: {error}. Choose another output_dir.") from None
    if _has_progress(folder):  # A run that failed before its first step has left nothing to protect.
        _check_resumes(config, folder)
    return folder


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        with suppress(FileExistsError):
            folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
            folder.mkdir(parents=True)
            break
    return folder


def _has_progress(folder: Path) -> bool:
    has_weights = saved_checkpoints(folder) or (folder / "model").exists()
    return bool(has_weights) or any(step > 0 for step, _, _ in read_metrics(folder))


def _check_resumes(config: Config, folder: Path) -> None:
    file = folder / _CONFIG_FILE
    if (folder / "model").exists() and not saved_checkpoints(folder):
        raise ReplayError(
            f"{folder} holds a model and no checkpoint to resume from, and a new run would replace that model. "
            "Choose another output_dir."
        )
    if not config.resume:
        raise ReplayError(f"{folder} holds a run. Continue it with resume=true, or choose another output_dir.")
    if not file.exists():
        raise ReplayError(
            f"{folder} holds a run, but not the {_CONFIG_FILE} that tells which. Write it again by adding "
            f"`--print-config > {file}` to that run's command, or choose another output_dir."
        )
    before = load_config(file)
    values = {key: (attrgetter(key)(before), attrgetter(key)(config)) for key in filter(_IDENTITY.fullmatch, SETTINGS)}
    if changed := [f"{key} was {old!r} and is {new!r}" for key, (old, new) in values.items() if old != new]:
        raise ReplayError(
            f"{folder} holds a different run: {'; '.join(changed)}. Resume it with "
            f"--config {file} resume=true, or choose another output_dir."
        )
