"""A run's output folder: who may write there, and whether a resumed run is the same run."""

import fcntl
import itertools
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import replay
from replay import distributed
from replay.diagnostics.report.runs import METRICS_FILE
from replay.errors import ReplayError
from replay.io import write_atomically
from replay.rollouts import Experience
from trainers.config.load import dump_config, load_config
from trainers.config.schema import Config

_CONFIG_FILE = "config.yaml"
_LOCK_FILE = ".lock"
# With one of these changed, the checkpoint's weights, optimiser state or data position would mean something else.
_IDENTITY: dict[str, Any] = {
    "seed": True,
    "model": {"name", "revision", "freeze_router", "lora"},
    "data": {"rollouts", "prompts", "subset", "split", "shuffle"},
    "optimizer": {"name"},
}


@contextmanager
def claim_folder(config: Config) -> Iterator[Path]:
    """A collective. The run's folder, locked against other runs until the context ends or the process dies."""
    with ExitStack() as held:
        yield Path(distributed.on_main_rank(lambda: str(_claim(config, held))))


def keep_config(config: Config, folder: Path) -> None:
    """A collective. The file to resume from."""
    settled = config.model_copy(update={"output_dir": folder, "resume": False})
    distributed.on_main_rank(lambda: write_atomically(folder / _CONFIG_FILE, dump_config(settled)))


def keep_samples(experiences: Sequence[Experience], folder: Path) -> None:
    """A collective. One file for each rank, in a folder that `replay.load` opens as a whole."""

    def save() -> None:
        if experiences:
            folder.mkdir(parents=True, exist_ok=True)
            replay.save(experiences, folder / f"rank-{distributed.rank()}.parquet")

    # The step may have run before a crash, and on more ranks.
    distributed.on_main_rank(lambda: shutil.rmtree(folder, ignore_errors=True))
    distributed.on_every_rank(save)


def _claim(config: Config, held: ExitStack) -> Path:
    try:
        folder = (config.output_dir or _new_folder()).expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _LOCK_FILE).exists() and not _has_progress(folder):
            raise ReplayError(f"{folder} holds files that are not a run's. Choose a new or empty output_dir.")
        fcntl.flock(held.enter_context((folder / _LOCK_FILE).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ReplayError(f"Another run is writing to {folder}. Wait for it, or choose another output_dir.") from None
    except OSError as error:
        raise ReplayError(f"Cannot write to the output folder: {error}. Choose another output_dir.") from None
    # A run that failed before its first step has left nothing to protect.
    if _has_progress(folder):
        if (folder / "model").exists() and not any(folder.glob("checkpoints/step-*")):
            raise ReplayError(
                f"{folder} holds a model and no checkpoint to resume from, and a new run would replace that model. "
                "Choose another output_dir."
            )
        if not config.resume:
            raise ReplayError(f"{folder} holds a run. Continue it with resume=true, or choose another output_dir.")
        _check_same_run(config, folder)
    return folder


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def _has_progress(folder: Path) -> bool:
    metrics = folder / METRICS_FILE
    lines = metrics.read_text().splitlines() if metrics.exists() else []
    has_results = any(not line.startswith('{"step": 0,') for line in lines) or (folder / "model").exists()
    return (folder / _CONFIG_FILE).exists() and (has_results or any(folder.glob("checkpoints/step-*")))


def _check_same_run(config: Config, folder: Path) -> None:
    before, now = (_flat(each.model_dump(include=_IDENTITY)) for each in (load_config(folder / _CONFIG_FILE), config))
    if changed := [f"{key} was {before[key]!r} and is {now[key]!r}" for key in now if now[key] != before[key]]:
        raise ReplayError(
            f"{folder} holds a different run: {'; '.join(changed)}. Resume it with "
            f"--config {folder / _CONFIG_FILE} resume=true, or choose another output_dir."
        )


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
