"""Checkpoints. A folder gets its final name only once all of it is on the disk, so a crash leaves none half written.

checkpoints/step-000040/
    state.json   format version, progress, and the size and checksum of every other file
    model/       opens with `from_pretrained`
    optimizer/   safetensors, with one entry per `parameter name/moment`, the same for any number of ranks
"""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from replay import distributed
from replay.errors import ReplayError
from replay.models.saving import writing_weights

FORMAT = 1
_FILE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Progress:
    """All that a run remembers besides tensors. Random state is not stored: each step seeds itself from `step`.

    Attributes:
        step: steps taken, which is also the policy's version.
        position: prompts or recorded groups taken from the data's order.
        data: a fingerprint of the data that `position` counts in. Older checkpoints have none.
    """

    step: int = 0
    position: int = 0
    wandb_id: str | None = None
    data: str | None = field(default=None, compare=False)


class Checkpoints:
    """Every rank calls each method, and must see the same folder."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self._run_folder = run_folder
        self._folder = run_folder / "checkpoints"
        self._draft = self._folder / "partial"
        self._keep = keep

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

    def save(self, write: Callable[[Path], None], progress: Progress) -> Path:
        """`write` is a collective that fills a folder with the model and the optimiser's state."""
        final = self._folder / f"step-{progress.step:06d}"
        if not distributed.on_main_rank(final.exists):
            distributed.on_main_rank(self._clear_draft)
            try:
                write(self._draft)
                write_on_main_rank(self._folder, lambda: self._commit(final, progress))
            except ReplayError:
                self._clear_draft()  # It may be what has filled the disk.
                raise
        return final

    def export(self, checkpoint: Path) -> None:
        """Put the checkpoint's model at the top of the run's folder, where pruning never reaches."""
        final = self._run_folder / "model"

        def replace_model() -> None:
            self._clear_draft()
            shutil.copytree(checkpoint / "model", self._draft, copy_function=_link_or_copy)
            if final.exists():
                self._discard(final)
            self._draft.rename(final)

        write_on_main_rank(self._folder, replace_model)

    def _commit(self, final: Path, progress: Progress) -> None:
        files = {path.relative_to(self._draft).as_posix(): path for path in _files(self._draft)}
        state = {
            "format": FORMAT,
            **asdict(progress),
            "files": {name: path.stat().st_size for name, path in files.items()},
            "xxh3_64": dict(zip(files, _checksums(files.values()), strict=True)),
        }
        (self._draft / "state.json").write_text(json.dumps(state, indent=1))
        for path in (*self._draft.rglob("*"), self._draft):
            _flush(path)
        self._draft.rename(final)
        _flush(self._folder)
        for old in saved_checkpoints(self._run_folder)[: -self._keep]:
            self._discard(old)

    def _clear_draft(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)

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
    return Progress(int(state["step"]), int(state["position"]), state["wandb_id"], state.get("data"))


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


def gathered(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors on rank 0's host, one at a time. Every rank must exhaust this; the others are given nothing."""
    for name, tensor in tensors:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if distributed.rank() == 0:
            yield name, whole.detach().cpu().contiguous()


def write_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """A collective. Write tensors that may be sharded. Rank 0 holds one file's worth at a time."""
    parts: dict[int, list[tuple[str, Tensor]]] = {}
    offset = 0
    for name, tensor in tensors.items():
        parts.setdefault(offset // _FILE_BYTES, []).append((name, tensor))
        offset += tensor.numel() * tensor.element_size()
    for number, part in enumerate(parts.values()):
        write_on_main_rank(folder, partial(save_file, dict(gathered(part)), folder / f"{number:05d}.safetensors"))


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)


def placed_like(parameter: Tensor, whole: Tensor) -> Tensor:
    """`whole`, sharded as `parameter` is. Needs no communication, since every rank has read it."""
    if isinstance(parameter, DTensor) and whole.shape == parameter.shape:
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole


def _read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / "state.json").read_bytes())
    if (found := state["format"]) != FORMAT:
        raise ReplayError(f"{checkpoint} has format {found!r}, and this version reads {FORMAT}. Upgrade replay-rl.")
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
