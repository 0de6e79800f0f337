"""`load`: find rollout files of any supported kind and read their experiences."""

import glob
import os
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, BinaryIO, overload

from replay.errors import ReplayError, ReplayWarning
from replay.io import MAX_RECORD_BYTES
from replay.rollouts.decoder import Decoder, Record
from replay.rollouts.experience import Experience, LogprobKind, with_labels
from replay.rollouts.files.containers import Opener, opener_for
from replay.rollouts.files.dumps import NAMED_DUMP, DumpReader, Read, holds_rollouts, reading
from replay.rollouts.files.records import check_size, is_stream_chunk, read_entries
from replay.rollouts.files.saved import MAGICS, PathLike, SavedFile
from replay.rollouts.formats.arrays import ModelShape
from replay.rollouts.formats.draft import RequestBody, media_in
from replay.rollouts.formats.frameworks import is_own_record, is_trinity
from replay.rollouts.formats.text import parse_text
from replay.rollouts.groups import prompt_label
from replay.sampling import Sampling
from replay.values import brief, first, get, located, untrusted

_RECORD_FIELDS = ("request", "response", "reward", "rewards", "group")
_READABLE = re.compile(r"\.(arrow|parquet|(jsonl?|ndjson|sse)(\.(gz|xz|bz2|zst))?)$", re.IGNORECASE)
_RESPONSE = re.compile(r"\.response\.(json|sse)$")
# Written beside the data by `datasets`, and slime's evaluations, which are sampled with other settings.
_SIDE_FILE = re.compile(r"(dataset_info|dataset_dict|state)\.json|cache-[0-9a-f]{16}\w*\.arrow|eval_[0-9]+\.pt")
_BESIDE_DUMPS = ("meta.json", "traces.jsonl")  # verl's and prime-rl's


def load(
    path: PathLike | Iterable[PathLike],
    *,
    config: Any = None,
    sampling: Sampling | None = None,
    logprob_kind: LogprobKind | None = None,
    require: Collection[Record] = (),
    skip_bad: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
) -> "Rollouts":
    """The experiences in a file, a folder, a glob, or a list of those.

    Text files hold bare responses, the fields of `Experience`, or records of `{"request", "response", "reward",
    "group", ...}`; a record's other fields go to `info`. They are decoded at once, as are the dumps of slime, miles,
    verl and prime-rl and files of `from_tensors`' arguments. Files written by `save` are memory-mapped and read on
    access. No pickled code is run.

    Args:
        config, sampling, logprob_kind, require: as for `decode`.
        skip_bad: leave out records that cannot be decoded, and list them in the result's `skipped`.
        max_record_bytes: refuse a file in which one record takes more than this once it is decompressed.
    """
    return Reader(path, config, sampling, logprob_kind, require, skip_bad, max_record_bytes).load()


class Rollouts(Sequence[Experience]):
    """What `load` returns. A slice of it, or its sum with another sequence, is a list.

    Attributes:
        skipped: the error of each record that `skip_bad` left out.
    """

    def __init__(self, parts: list[Sequence[Experience]], skipped: tuple[str, ...]) -> None:
        self._parts, self.skipped = parts, skipped
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Experience: ...
    @overload
    def __getitem__(self, index: slice) -> list[Experience]: ...
    def __getitem__(self, index: int | slice) -> Experience | list[Experience]:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        part = bisect_right(self._starts, chosen) - 1
        return self._parts[part][chosen - self._starts[part]]

    def __add__(self, other: Iterable[Experience]) -> list[Experience]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Experience]) -> list[Experience]:
        return [*other, *self]

    def __repr__(self) -> str:
        return f"Rollouts({len(self)} experiences, {len(self.skipped)} records skipped)"


@dataclass
class Reader:
    """Iterates over the experiences of some files while holding one record at a time.

    It takes the arguments of `load`. `uneven_routes` accepts a file in which only some samples have routes.
    """

    path: PathLike | Iterable[PathLike]
    config: Any = None
    sampling: Sampling | None = None
    logprob_kind: LogprobKind | None = None
    require: Collection[Record] = ()
    skip_bad: bool = False
    max_record_bytes: int = MAX_RECORD_BYTES
    uneven_routes: bool = False

    def __post_init__(self) -> None:
        if type(self.max_record_bytes) is not int or self.max_record_bytes < 1:
            raise ReplayError(f"max_record_bytes must be a positive integer, not {brief(self.max_record_bytes)}.")
        self.paths = _find_files(self.path)
        self.skipped: list[str] = []
        self.bytes_read = self.experiences_read = self._records_read = 0

    def __iter__(self) -> Iterator[Experience]:
        for experience in chain.from_iterable(self.files()):
            self.experiences_read += 1
            yield experience

    def load(self) -> Rollouts:
        """Decode the text files now and map the saved ones."""
        parts = [part if isinstance(part, Sequence) else list(part) for part in self.files()]
        if self.skipped:
            message = f"Skipped {len(self.skipped):,} bad record(s). The first: {self.skipped[0]}"
            warnings.warn(message, ReplayWarning, stacklevel=3)
        return Rollouts(parts, tuple(self.skipped))

    def files(self) -> Iterator[Iterable[Experience]]:
        """Each file's experiences: a sequence for the saved form, and otherwise an iterator to use up at once."""
        for number, path in enumerate(self.paths):
            decoder, before = Decoder(self.config, self.sampling, self.logprob_kind, self.require), self.bytes_read
            with _open(path) as file:
                if file.peek(4).startswith(MAGICS):
                    saved = SavedFile(path, self.max_record_bytes, decoder.fill_in)
                    if self.skip_bad:
                        saved.rows = [row for row in saved.rows if self._attempt(saved.__getitem__, row)]
                    yield saved
                elif opener := opener_for(file.peek()):
                    yield self._read_dump(path, opener, decoder)
                else:
                    yield self._read_text(file, path, number, decoder)
            self.bytes_read = before + path.stat().st_size

    def _read_dump(self, path: Path, opener: Opener, decoder: Decoder) -> Iterator[Experience]:
        def samples(read: Read, where: str) -> list[Experience]:
            with located(where), reading():
                found = read()
            origins = [where] if len(found) == 1 else [f"{where} sequence {number}" for number in range(len(found))]
            return [decoder.fill_in(with_labels(each, origin=at)) for each, at in zip(found, origins, strict=True)]

        reader = DumpReader(self.max_record_bytes, ModelShape.of(self.config), self.sampling, self.logprob_kind)
        with located(str(path)):
            records = reader.records(path, opener)
        for number, read in enumerate(records):
            yield from self._attempt(samples, read, f"{path} sample {number}" if len(records) > 1 else str(path)) or ()

    def _read_text(self, file: BinaryIO, path: Path, number: int, decoder: Decoder) -> Iterator[Experience]:
        before, records_before, request = self.bytes_read, self._records_read, None
        if request_path := _request_beside(path):
            check_size(request_path.stat().st_size, self.max_record_bytes, str(request_path))
            with _open(request_path) as request_file:
                request = request_file.read()
        for place, value in read_entries(file, str(path), self.max_record_bytes, whole=request is not None):
            self._records_read += 1
            self.bytes_read = before + file.tell()
            yield from self._attempt(self._decode_entry, place, value, request, number, decoder) or ()
        if self._records_read == records_before and len(self.paths) == 1:
            raise ReplayError(f"{path} is empty.")
        try:
            if not self.uneven_routes:
                decoder.check_routes_are_even()
        except ReplayError as gap:
            if not self.skip_bad:
                raise
            warnings.warn(f'{gap} To skip such records, pass require=["routes"].', ReplayWarning, stacklevel=2)

    def _attempt(self, read: Callable[..., Any], *arguments: Any) -> Any:
        """What `read` returns, or None if it fails and bad records are skipped."""
        try:
            return read(*arguments)
        except ReplayError as error:
            if not self.skip_bad:
                raise
            self.skipped.append(str(error))

    def _decode_entry(self, place: str, value: Any, request: Any, file: int, decoder: Decoder) -> list[Experience]:
        with located(place):
            record = _as_record(value)
        response, request = record["response"], first(record.get("request"), request)
        experiences = decoder.decode(response, request, place)
        info = {name: record[name] for name in record if name not in _RECORD_FIELDS}
        with located(place), untrusted("The record"):
            return [
                with_labels(
                    experience,
                    reward=first(reward, experience.reward),
                    group=first(record.get("group"), self._group(experience, response, request, file)),
                    info=experience.info | info,
                )
                for experience, reward in zip(experiences, _rewards(record, len(experiences)), strict=True)
            ]

    def _group(self, experience: Experience, response: Any, request: Any, file_number: int) -> str | int:
        if experience.group is not None:
            return experience.group if is_trinity(response) else f"{experience.group}-{self._records_read}"
        # A lone sample's siblings are in other records, so it takes the prompt to tell which belong together.
        media = [] if isinstance(request, list) else media_in(RequestBody.read(request))
        return f"{prompt_label(experience, media)}-file-{file_number}"


def _open(path: Path) -> Any:
    """Opened by descriptor: given a name, xopen would go by its extension, and a download named .gz may be plain."""
    try:
        return os.fdopen(os.open(path, os.O_RDONLY), "rb")
    except OSError as error:
        raise ReplayError(f"Cannot read {path}: {error.strerror}.") from None


def _as_record(value: Any) -> Mapping[str, Any]:
    if isinstance(value, str) and value.startswith(("{", "[")):
        (value,) = parse_text(value)
    if is_stream_chunk(value):
        raise ReplayError(
            "This is one chunk of a stream, not a whole response. Save a stream as it came (data: lines), as one JSON "
            'array, or as a list under "response".'
        )
    if not isinstance(value, Mapping):
        return {"response": value}
    if value.keys() >= {"input", "output", "score"} and "response" not in value:
        raise ReplayError(
            "This is verl's rollout_data_dir, which holds text without ids, logprobs or routes. Dump a step with "
            "skip.rollout_tq, or with the plugin replay.integrations.verl."
        )
    if "response" not in value or is_own_record(value):
        return {**{name: value.get(name) for name in _RECORD_FIELDS}, "response": value}
    if "custom_id" in value and (value.get("error") or get(value["response"], "body") is not None):
        # The OpenAI batch format, which `vllm run-batch` also writes.
        response = {"error": value["error"]} if value.get("error") else value["response"]["body"]
        return {name: each for name, each in value.items() if name not in ("id", "error")} | {"response": response}
    return value


def _rewards(record: Mapping[str, Any], count: int) -> list[Any]:
    rewards = first(record.get("rewards"), record.get("reward"))
    if not isinstance(rewards, list):
        return [rewards] * count
    if len(rewards) != count:
        raise ReplayError(f"The record has {count} samples, but its rewards are {brief(rewards)}. Give one for each.")
    return rewards


def _find_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """The files that `paths` name, in that order. In a folder or a glob, step-9 comes before step-10."""
    named = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not named:
        raise ReplayError("No rollout files were named.")
    return list(dict.fromkeys(file for path in named for file in _expand(Path(path).expanduser())))


def _expand(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        raise ReplayError(f"{path}: there is no such file or folder, and no name matches it as a pattern.")
    files = [file for match in matches for file in match.rglob("*") if _is_data(file, match)]
    files += [match for match in matches if _is_data(match, match.parent)]
    # A bare * also matches notes and logs, but a pattern such as *.log means what it says.
    if not (files := files or [match for match in matches if match.is_file()]):
        raise ReplayError(f"{path} holds no rollout files (.jsonl, .json, .sse, .arrow, .parquet or a trainer's dump).")
    dump_folders = {file.parent for file in files if NAMED_DUMP.fullmatch(file.name)}
    files = [file for file in files if not (file.name in _BESIDE_DUMPS and dump_folders & {*file.parents})]
    requests = {request for file in files if (request := _request_beside(file))}
    return sorted(set(files) - requests - {each.with_name("index.jsonl") for each in requests}, key=_natural_order)


def _is_data(file: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
    if hidden or _SIDE_FILE.fullmatch(file.name) or not file.is_file():
        return False
    return bool(_READABLE.search(file.name)) or holds_rollouts(file)


def _request_beside(path: Path) -> Path | None:
    """NAME.request.json, for a response that was saved alone as NAME.response.json or NAME.response.sse."""
    request = path.with_name(_RESPONSE.sub(".request.json", path.name))
    return request if request != path and request.is_file() else None


def _natural_order(path: Path) -> list[str]:
    return [re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), part) for part in path.parts] + [str(path)]
