"""From what a user names (files, folders, globs) to the files to read."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from replay.errors import ReplayError

PathLike = str | os.PathLike[str]

_READABLE = re.compile(r"\.(arrow|parquet|(jsonl?|ndjson|sse)(\.(gz|xz|bz2|zst))?)$", re.IGNORECASE)
_RESPONSE = re.compile(r"\.response\.(json|sse)$")
# Written beside the data by `datasets`.
_SIDE_FILE = re.compile(r"(dataset_info|dataset_dict|state)\.json|cache-[0-9a-f]{16}\w*\.arrow")


def find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """In the order named. Within a folder or a glob, numbers sort by value: step-9 comes before step-10."""
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not named:
        raise ReplayError("No rollout files were named.")
    return list(dict.fromkeys(file for path in named for file in _expand(Path(path).expanduser())))


def request_beside(path: Path) -> Path | None:
    """NAME.request.json, for a response that was saved alone as NAME.response.json or NAME.response.sse."""
    request = path.with_name(_RESPONSE.sub(".request.json", path.name))
    return request if request != path and request.is_file() else None


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if path.is_dir():
        found = _data_under(path)
        if not found:
            raise ReplayError(f"{path} holds no rollout files (.jsonl, .json, .sse, .arrow or .parquet).")
        return _without_companions(found)
    matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207  # It may be absolute.
    if not matches:
        raise ReplayError(f"{path}: there is no such file or folder, and no name matches it as a pattern.")
    files = [file for match in matches for file in (_data_under(match) if match.is_dir() else [match])]
    # A bare * also matches notes and logs, but a pattern such as *.log means what it says.
    found = [file for file in files if _is_data(file, file.parent)] or [file for file in files if file.is_file()]
    if not found:
        raise ReplayError(f"{path} matches no rollout files.")
    return _without_companions(found)


def _data_under(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if _is_data(file, folder)]


def _is_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    return bool(_READABLE.search(file.name)) and not _SIDE_FILE.fullmatch(file.name) and not hidden and file.is_file()


def _without_companions(files: list[Path]) -> list[Path]:
    requests = {request for file in files if (request := request_beside(file))}
    companions = requests | {request.with_name("index.jsonl") for request in requests}
    return sorted(set(files) - companions, key=_natural_order)


def _natural_order(path: Path) -> list[str]:
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), part) for part in path.parts] + [str(path)]
