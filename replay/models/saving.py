"""Writing folders of safetensors files."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from replay.errors import ReplayError

_FREE_SPACE = "Free some space, or choose a writable folder."


def write_tensors(tensors: Mapping[str, Tensor], file: Path, **metadata: str) -> None:
    """Write a safetensors file that other users can read, as far as the umask lets them."""
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, file, {"format": "pt", **metadata})
    file.chmod(_mode_of_new_files(file.parent))
    flush(file)  # Here, since another host could not do it for this one.


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def explained_writes(folder: Path, advice: str = _FREE_SPACE) -> Iterator[None]:
    """A failed write in the block becomes a `ReplayError` with the folder, the cause and `advice`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ReplayError(f"Cannot write weights to {folder}: {error}. {advice}") from error


@contextmanager
def writing_weights(folder: Path, advice: str = _FREE_SPACE) -> Iterator[None]:
    """Make `folder` for a block in which some library writes safetensors files, with `explained_writes`.

    Afterwards the files have the mode that the umask gives: safetensors makes them 0600, which a server under another
    user cannot read.
    """
    with explained_writes(folder, advice):
        folder.mkdir(parents=True, exist_ok=True)
        mode = _mode_of_new_files(folder)
        yield
        for file in folder.rglob("*.safetensors"):
            file.chmod(mode)


def _mode_of_new_files(folder: Path) -> int:
    """`os.umask` reads the mask only by changing it, for every thread."""
    probe = folder / f".{secrets.token_hex(8)}"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return mode
