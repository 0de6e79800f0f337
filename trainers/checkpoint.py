"""Checkpoints. A folder gets its final name only once all of it is on the disk, so a crash leaves none half written.

checkpoints/step-000040/
    state.json   format version, step, data position, wandb run, and the size of every other file
    model/       opens with `from_pretrained`
    optimizer/   safetensors, with one entry per `parameter name/moment`
"""

import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from replay import distributed
from replay.errors import ReplayError
from trainers.policy import Policy

FORMAT = 1


@dataclass(frozen=True)
class Progress:
    """All that a run remembers besides tensors. Random state is not stored: each step seeds itself from `step`.

    Attributes:
        step: steps taken, which is also the policy's version.
        position: prompts or recorded groups taken from the data's order.
    """

    step: int = 0
    position: int = 0
    wandb_id: str | None = None


class Checkpoints:
    """Every rank calls each method, and must see the same folder."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self._run_folder = run_folder
        self._folder = run_folder / "checkpoints"
        self._keep = keep

    def latest(self) -> tuple[Path | None, Progress]:
        saved = self._saved()
        return (saved[-1], read_progress(saved[-1])) if saved else (None, Progress())

    def save(self, policy: Policy, progress: Progress) -> Path:
        final, partial = self._folder / f"step-{progress.step:06d}", self._folder / "partial"
        if not distributed.on_main_rank(final.exists):
            distributed.on_main_rank(lambda: _make_empty(partial))
            policy.save(partial)
            distributed.on_main_rank(lambda: self._commit(partial, final, progress))
        return final

    def export(self, checkpoint: Path) -> None:
        """Put the checkpoint's model at the top of the run's folder, where pruning never reaches."""
        distributed.on_main_rank(lambda: self._export(checkpoint))

    def _export(self, checkpoint: Path) -> None:
        partial, final = self._folder / "partial", self._run_folder / "model"
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(checkpoint / "model", partial, copy_function=_link_or_copy)
        if final.exists():
            self._discard(final)
        partial.rename(final)

    def _commit(self, partial: Path, final: Path, progress: Progress) -> None:
        sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in _files(partial)}
        (partial / "state.json").write_text(
            json.dumps({"format": FORMAT, **asdict(progress), "files": sizes}, indent=1)
        )
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        partial.rename(final)
        _flush(self._folder)
        for old in self._saved()[: -self._keep]:
            self._discard(old)

    def _discard(self, folder: Path) -> None:
        """Renamed first, so that a crash cannot leave half of it under a name that is trusted."""
        doomed = self._folder / "discarded"
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))

    def _saved(self) -> list[Path]:
        numbered = [path for path in self._folder.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(numbered, key=lambda path: int(path.name.removeprefix("step-")))


def read_progress(checkpoint: Path) -> Progress:
    cure = "Move it away to resume from the one before."
    try:
        state = json.loads((checkpoint / "state.json").read_text())
        if (found := state["format"]) == FORMAT:
            progress = Progress(int(state["step"]), int(state["position"]), state["wandb_id"])
            resized = [name for name, size in state["files"].items() if (checkpoint / name).stat().st_size != size]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ReplayError(f"The checkpoint {checkpoint} is damaged ({error!r}). {cure}") from None
    if found != FORMAT:
        raise ReplayError(f"{checkpoint} has format {found!r}, and this version reads {FORMAT}. Upgrade replay-rl.")
    if resized:
        raise ReplayError(f"The checkpoint {checkpoint} is damaged ({resized[0]} has changed size). {cure}")
    return progress


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _make_empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
