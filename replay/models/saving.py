"""Writing folders of safetensors files."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replay.errors import ReplayError


@contextmanager
def writing_weights(folder: Path, advice: str = "Free some space, or choose a writable folder.") -> Iterator[None]:
    """Make `folder` for a block that writes safetensors files in it or below it.

    A failed write becomes a `ReplayError` with the folder, the cause and `advice`. Afterwards the files have the mode
    that the umask gives: safetensors makes them 0600, which a server under another user cannot read.
    """
    from safetensors import SafetensorError

    try:
        folder.mkdir(parents=True, exist_ok=True)
        mode = _mode_of_new_files(folder)
        yield
        for file in folder.rglob("*.safetensors"):
            file.chmod(mode)
    except (OSError, SafetensorError) as error:
        raise ReplayError(f"Cannot write weights to {folder}: {error}. {advice}") from error


def _mode_of_new_files(folder: Path) -> int:
    """`os.umask` reads the mask only by changing it, for every thread."""
    probe = folder / f".{secrets.token_hex(8)}"
    probe.touch()
    mode = probe.stat().st_mode
    probe.unlink()
    return mode
