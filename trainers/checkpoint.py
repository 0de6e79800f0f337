"""Checkpoints, written in the background. A folder gets its final name only once all of it is on the disk.

checkpoints/step-000040/
    state.json   format version, progress, and the size and checksum of every other file
    model/       opens with `from_pretrained`
    optimizer/   a safetensors file from each rank, with its shards of the entries `parameter name/moment`

Format 1 differs only in that each entry of the optimiser is whole, which reads as a single shard.
"""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from replay import distributed
from replay.errors import ReplayError, warn_once
from replay.models.saving import explained_writes, flush, writing_weights
from trainers.snapshot import Stage

FORMAT = 2
_READABLE_FORMATS = (1, 2)
# A collective. Copies the policy to the hosts, and returns the stages that will write it to the given folder.
Snapshot = Callable[[Path], Sequence[Stage]]


@dataclass(frozen=True)
class Progress:
    """All that a run remembers besides tensors. Random state is not stored: each step seeds itself from `step`.

    Attributes:
        step: steps taken, which is also the policy's version.
        position: prompts or recorded groups taken from the data's order.
        data: a fingerprint of the data that `position` counts in. Older checkpoints have none.
        pending: positions before `position` that were overtaken, and are still to be trained on.
    """

    step: int = 0
    position: int = 0
    wandb_id: str | None = None
    data: str | None = field(default=None, compare=False)
    pending: tuple[int, ...] = ()

    def after(self, trained: Collection[int]) -> "Progress":
        """One step on, which trained on the groups at these positions."""
        position = max(self.position, max(trained) + 1)
        pending = {*self.pending, *range(self.position, position)}.difference(trained)
        return replace(self, step=self.step + 1, position=position, pending=tuple(sorted(pending)))


class Checkpoints:
    """Every rank calls each method, and must see the same folder."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self._run_folder = run_folder
        self._folder = run_folder / "checkpoints"
        self._keep = keep
        self._pending: Future[None] | None = None

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The block in which to save. It outlasts a save under way, unless the user insists with Ctrl-C."""
        distributed.on_every_rank(self._require_shared_folder)
        self._writer, waits = ThreadPoolExecutor(1, "checkpoint"), True
        with distributed.side_group() as self._group:
            try:
                yield
            except KeyboardInterrupt:
                waits = False
                raise
            finally:
                self._writer.shutdown(waits)

    def latest(self) -> tuple[Path | None, Progress]:
        """The newest checkpoint, verified. If it is damaged, the error names the last good one."""
        faults = []
        for checkpoint in reversed(saved_checkpoints(self._run_folder)):
            if fault := next(filter(None, distributed.gather_json(_find_damage(checkpoint))), None):
                faults.append(f"The checkpoint {checkpoint} is damaged ({fault}).")
            elif faults:
                raise ReplayError(f"{' '.join(faults)} The last good one is {checkpoint}: move the later ones away.")
            else:
                return checkpoint, read_progress(checkpoint)
        if faults:
            raise ReplayError(f"{' '.join(faults)} There is no good one: restore a copy, or choose another output_dir.")
        return None, Progress()

    def start(self, snapshot: Snapshot, progress: Progress) -> Path:
        """Begin a save, once the one before has ended. It returns when the policy is free to change."""
        self._wait()
        final = self._folder / f"step-{progress.step:06d}"
        if not distributed.on_main_rank(final.exists):
            # A name of its own, since a host's cache of a network folder may still lead from the last to its files.
            draft = self._folder / f"partial-{progress.step:06d}"
            distributed.on_main_rank(self._clear_drafts)
            with self._cleared_on_failure():
                stages = snapshot(draft)
            self._pending = self._writer.submit(self._write, stages, draft, final, progress)
        return final

    def raise_failure(self) -> None:
        """Raise the error of a save that has failed in the background, without waiting for one that has not."""
        has_failed = self._pending is not None and self._pending.done() and self._pending.exception() is not None
        if any(distributed.gather_json(has_failed)):
            self._wait()

    def save(self, snapshot: Snapshot, progress: Progress) -> Path:
        """Save and wait. The failure of an earlier save is only a warning, since this one would make up for it."""
        try:
            self._wait()
        except ReplayError as error:
            warn_once(str(error))
        final = self.start(snapshot, progress)
        self._wait()
        return final

    def export(self, checkpoint: Path) -> None:
        """Put the checkpoint's model at the top of the run's folder, where pruning never reaches."""
        draft, final = self._folder / "partial", self._run_folder / "model"

        def replace_model() -> None:
            self._clear_drafts()
            shutil.copytree(checkpoint / "model", draft, copy_function=_link_or_copy)
            if final.exists():
                self._discard(final)
            draft.rename(final)

        write_on_main_rank(self._folder, replace_model)

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def _require_shared_folder(self) -> None:
        if not self._run_folder.is_dir():
            raise ReplayError(
                f"Rank {distributed.rank()} does not see {self._run_folder}, where each rank writes its part of a "
                "checkpoint. Choose an output_dir that all hosts share."
            )

    def _write(self, stages: Sequence[Stage], draft: Path, final: Path, progress: Progress) -> None:
        """Runs on the writer's thread, so its collectives are those of the side group."""
        group, explained, written = self._group, explained_writes(draft), list[Path]()

        def own_checksums() -> list[tuple[str, str]]:
            return list(zip((path.relative_to(draft).as_posix() for path in written), _checksums(written), strict=True))

        with self._cleared_on_failure():
            for stage in stages:
                written += distributed.on_every_rank(explained(stage), group)
            shares = distributed.gather_json(distributed.on_every_rank(explained(own_checksums), group), group)
            checksums = dict(sorted(chain(*shares)))
            distributed.on_main_rank(explained(partial(self._commit, draft, final, progress, checksums)), group)

    @contextmanager
    def _cleared_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ReplayError:
            if distributed.rank() == 0:
                self._clear_drafts()  # It may be what has filled the disk.
            raise

    def _commit(self, draft: Path, final: Path, progress: Progress, checksums: dict[str, str]) -> None:
        state = {
            "format": FORMAT,
            **asdict(progress),
            "files": {name: (draft / name).stat().st_size for name in checksums},
            "xxh3_64": checksums,
        }
        (draft / "state.json").write_text(json.dumps(state, indent=1))
        for path in (*draft.rglob("*"), draft):
            flush(path)
        draft.rename(final)
        flush(self._folder)
        for old in saved_checkpoints(self._run_folder)[: -self._keep]:
            self._discard(old)

    def _clear_drafts(self) -> None:
        for draft in self._folder.glob("partial*"):
            shutil.rmtree(draft, ignore_errors=True)

    def _discard(self, folder: Path) -> None:
        """Delete a folder. It is renamed first, so that a crash cannot leave half of it under a trusted name."""
        doomed = self._folder / "discarded"
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def saved_checkpoints(run_folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = [path for path in run_folder.glob("checkpoints/step-*") if path.name[len("step-") :].isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name[len("step-") :]))


def read_progress(checkpoint: Path) -> Progress:
    state = _read_state(checkpoint)
    pending = tuple(map(int, state.get("pending", ())))
    return Progress(int(state["step"]), int(state["position"]), state["wandb_id"], state.get("data"), pending)


def fingerprint(name: str, items: int) -> str:
    """Identify data by its number of items and, for a file, a folder or a glob, by its bytes."""
    found = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    files = [file for path in map(Path, found) for file in ([path] if path.is_file() else _data_files(path))]
    return f"{items} items, {xxhash.xxh3_64_hexdigest(''.join(_checksums(files)).encode())}"


def write_on_main_rank(folder: Path, write: Callable[[], object]) -> None:
    """A collective. Rank 0 writes in `folder`, and a failure is raised on all ranks with its path."""

    def attempt() -> None:
        with writing_weights(folder):
            try:
                write()
            except Exception as error:  # tokenizers reports a failed write as a bare Exception.
                if type(error) is Exception:
                    raise OSError(error) from None
                raise

    distributed.on_main_rank(attempt)


def _read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / "state.json").read_bytes())
    if (found := state["format"]) not in _READABLE_FORMATS:
        raise ReplayError(f"{checkpoint} has format {found!r}, and the newest known is {FORMAT}. Upgrade replay-rl.")
    return state


def _find_damage(checkpoint: Path) -> str | None:
    """What is wrong with this rank's share of the files. Older checkpoints list sizes and no checksums."""
    try:
        state = _read_state(checkpoint)
        read_progress(checkpoint)
        if resized := [name for name, size in state["files"].items() if (checkpoint / name).stat().st_size != size]:
            return f"{resized[0]} has changed size"
        share = list(state.get("xxh3_64", {}))[distributed.rank() :: distributed.world_size()]
        found = zip(share, _checksums(checkpoint / name for name in share), strict=True)
        return next((f"{name} has changed" for name, checksum in found if checksum != state["xxh3_64"][name]), None)
    except ReplayError:
        raise
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        return f"state.json cannot be read: {error}"


def _checksums(files: Iterable[Path]) -> list[str]:
    def checksum(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(checksum, files))


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _data_files(folder: Path) -> list[Path]:
    """Without hidden files, and without the caches that `datasets` leaves beside a saved data set."""
    return [path for path in _files(folder) if "/." not in f"/{path.relative_to(folder)}" and not path.match("cache-*")]


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
