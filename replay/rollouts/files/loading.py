"""Read rollouts from files of any supported kind."""

import warnings
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import IO, Any, overload

from replay.errors import ReplayError, ReplayWarning
from replay.rollouts.decoder import Decoder, Record
from replay.rollouts.experience import Experience, LogprobKind, relabel
from replay.rollouts.files.paths import PathLike, find_files, request_beside
from replay.rollouts.files.records import Entry, is_stream_chunk, read_entries
from replay.rollouts.files.saved import SavedFile, is_saved
from replay.rollouts.formats.request import Request, media_in
from replay.rollouts.formats.text import parse_text
from replay.rollouts.formats.trinity import is_trinity
from replay.rollouts.groups import prompt_label
from replay.sampling import Sampling
from replay.values import brief, first, get, located

_RECORD_FIELDS = ("request", "response", "reward", "rewards", "group")


def load(
    path: PathLike | Iterable[PathLike],
    *,
    config: Any = None,
    sampling: Sampling | None = None,
    logprob_kind: LogprobKind | None = None,
    require: Collection[Record] = (),
    skip_bad: bool = False,
) -> "Rollouts":
    """The experiences in a file, a folder, a glob, or a list of those.

    Text files hold bare responses or records of `{"request", "response", "reward", "group", ...}`; a record's other
    fields go to `info`. They are decoded at once. Files written by `save` are memory-mapped and read on access.

    Args:
        config, sampling, logprob_kind, require: as for `decode`.
        skip_bad: leave out records that cannot be decoded, and list them in the result's `skipped`.
    """
    reader = Reader(path, config, sampling, logprob_kind, require, skip_bad)
    parts = [part if isinstance(part, Sequence) else list(part) for part in reader.files()]
    if reader.skipped:
        message = f"Skipped {len(reader.skipped)} bad record(s). The first: {reader.skipped[0]}"
        warnings.warn(message, ReplayWarning, stacklevel=2)
    return Rollouts(parts, tuple(reader.skipped))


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


class Reader:
    """Iterates over the experiences of some files while holding one record at a time.

    `uneven_routes` accepts a file in which only some samples have routes.
    """

    def __init__(
        self,
        path: PathLike | Iterable[PathLike],
        config: Any,
        sampling: Sampling | None,
        logprob_kind: LogprobKind | None,
        require: Collection[Record],
        skip_bad: bool,
        uneven_routes: bool = False,
    ) -> None:
        self.paths = find_files(path)
        self.skipped: list[str] = []
        self.bytes_read = self.experiences_read = 0
        self._settings, self._skip_bad = (config, sampling, logprob_kind, require), skip_bad
        self._uneven_routes, self._records_read = uneven_routes, 0

    def __iter__(self) -> Iterator[Experience]:
        for part in self.files():
            for experience in part:
                if isinstance(part, _FilledIn):
                    self.bytes_read += part.bytes_per_row
                self.experiences_read += 1
                yield experience

    def files(self) -> Iterator[Iterable[Experience]]:
        """Each file's experiences: a sequence for the saved form, and otherwise an iterator to use up at once."""
        for number, path in enumerate(self.paths):
            decoder, before = Decoder(*self._settings), self.bytes_read
            with _open(path) as file:
                start = file.peek(8)[:8]
                if is_saved(start):
                    yield _FilledIn(path, start, decoder, self.skipped if self._skip_bad else None)
                else:
                    yield self._read_text(file, path, number, decoder)
            self.bytes_read = before + path.stat().st_size

    def _read_text(self, file: IO[bytes], path: Path, number: int, decoder: Decoder) -> Iterator[Experience]:
        before, records_before = self.bytes_read, self._records_read
        request = None
        if request_path := request_beside(path):
            with _open(request_path) as request_file:
                request = request_file.read()
        for entry in read_entries(file, str(path), whole=request is not None):
            self._records_read += 1
            self.bytes_read = before + file.tell()
            try:
                yield from self._decode_entry(entry, request, number, decoder)
            except ReplayError as error:
                if not self._skip_bad:
                    raise
                self.skipped.append(str(error))
        if self._records_read == records_before and len(self.paths) == 1:
            raise ReplayError(f"{path} is empty.")
        if not self._uneven_routes:
            self._check_routes(decoder)

    def _check_routes(self, decoder: Decoder) -> None:
        try:
            decoder.check_routes_are_uniform()
        except ReplayError as error:
            if not self._skip_bad:
                raise
            warnings.warn(f'{error} To skip such records, pass require=["routes"].', ReplayWarning, stacklevel=2)

    def _decode_entry(self, entry: Entry, request: Any, file_number: int, decoder: Decoder) -> list[Experience]:
        with located(entry.place):
            record = _as_record(entry.value)
        response, request = record["response"], first(record.get("request"), request)
        experiences = decoder.decode(response, request, entry.place)
        with located(entry.place):
            rewards = _rewards(record, len(experiences))
            info = {name: value for name, value in record.items() if name not in _RECORD_FIELDS}
            for experience, reward in zip(experiences, rewards, strict=True):
                group = first(record.get("group"), self._group(experience, response, request, file_number))
                relabel(experience, reward=first(reward, experience.reward), group=group, info=experience.info | info)
        return experiences

    def _group(self, experience: Experience, response: Any, request: Any, file_number: int) -> str | int:
        if experience.group is not None:
            return experience.group if is_trinity(response) else f"{experience.group}-{self._records_read}"
        # A lone sample's siblings are in other records, so it takes the prompt to tell which belong together.
        media = [] if isinstance(request, list) else media_in(Request.read(request))
        return f"{prompt_label(experience, media)}-file-{file_number}"


class _FilledIn(Sequence[Experience]):
    """A saved file whose unknown settings are filled in from `load`'s arguments.

    Given a list for the errors of `skipped` rows, it reads every row once to find them.
    """

    def __init__(self, path: Path, start: bytes, decoder: Decoder, skipped: list[str] | None) -> None:
        self._saved, self._decoder = SavedFile(path, start), decoder
        self._rows: Sequence[int] = range(len(self._saved))
        if skipped is not None:
            self._rows = [row for row in self._rows if self._is_good(row, skipped)]
        self.bytes_per_row = path.stat().st_size // max(len(self), 1)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._decoder.fill_in(self._saved[self._rows[index]])

    def _is_good(self, row: int, skipped: list[str]) -> bool:
        try:
            self._decoder.fill_in(self._saved[row])
        except ReplayError as error:
            skipped.append(str(error))
            return False
        return True


def _open(path: Path) -> Any:
    try:
        return path.open("rb")
    except OSError as error:
        raise ReplayError(f"Cannot read {path}: {error.strerror}.") from None


def _as_record(value: Any) -> Mapping[str, Any]:
    if isinstance(value, str):
        events = parse_text(value)
        value = events[0] if len(events) == 1 and not value.startswith("data:") else value
    if is_stream_chunk(value):
        raise ReplayError(
            "This is one chunk of a stream, not a whole response. Save a stream as it came (data: lines), as one JSON "
            'array, or as a list under "response".'
        )
    if not isinstance(value, Mapping):
        return {"response": value}
    if "response" not in value:
        return {**{name: value.get(name) for name in _RECORD_FIELDS}, "response": value}
    if "custom_id" in value and (value.get("error") or get(value["response"], "body") is not None):
        return _from_batch_output(value)
    return value


def _from_batch_output(line: Mapping[str, Any]) -> Mapping[str, Any]:
    """The OpenAI batch format, which `vllm run-batch` also writes."""
    response = {"error": line["error"]} if line.get("error") else line["response"]["body"]
    return {**{name: value for name, value in line.items() if name not in ("id", "error")}, "response": response}


def _rewards(record: Mapping[str, Any], count: int) -> list[Any]:
    rewards = first(record.get("rewards"), record.get("reward"))
    if not isinstance(rewards, list):
        return [rewards] * count
    if len(rewards) != count:
        raise ReplayError(f"The record has {count} samples, but its rewards are {brief(rewards)}. Give one for each.")
    return rewards
