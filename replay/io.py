"""Write files that appear whole or not at all, and bound what is read from one at a time."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from replay.errors import ReplayError

# A sample of 32k tokens with routes for 48 layers takes 21 MB from vLLM and 67 MB from SGLang.
MAX_RECORD_BYTES = 2**29


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` when the block ends well. Readers see the old one until then."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    made_folder = not path.parent.exists()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ReplayError(f"Cannot write {path}: {error.strerror or error}. Choose a writable path.") from error
    finally:
        with suppress(OSError):
            partial.unlink()
            if made_folder:
                path.parent.rmdir()


def write_atomically(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())
