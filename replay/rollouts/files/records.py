"""The JSON values in a file, one at a time, however it was compressed, encoded and laid out."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from replay.errors import ReplayError
from replay.rollouts.formats.text import SSE_LINE, refuse_pickle
from replay.values import get

_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_OTHER_ARCHIVES = {b"PK\x03\x04": "a zip archive or a torch.save file", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_BLOCK = 2**20
_BLANK = " \t\r\n\ufeff\x1a\x1e"
_NOT_BLANK = re.compile(f"[^{_BLANK}]")


class Entry(NamedTuple):
    """A line is left as text, so that a broken one can be skipped."""

    place: str
    value: Any


def read_entries(raw: IO[bytes], name: str, whole: bool = False) -> Iterator[Entry]:
    """JSON Lines, a JSON array, pretty-printed values one after another, or one stream of server-sent events.

    With `whole`, an array is one response, whose items find their prompts by their order.
    """
    place = name
    try:
        text = _as_text(raw, name)
        head = text.read(_BLOCK).lstrip(_BLANK)
        text.seek(0)
        if SSE_LINE.match(head[:8].encode(errors="replace")) or (whole and head.startswith("[")):
            yield Entry(name, text.read())
            return
        for entry in _Document(text, name).entries() if _spans_lines(head) else _lines(text, name):
            place = f"{name} after {entry.place.removeprefix(name).strip()}"
            yield entry
    except (OSError, EOFError, lzma.LZMAError, zlib.error, UnicodeError) as error:
        raise ReplayError(
            f"{place}: the file cannot be read ({error}). Was it cut short while it was written?"
        ) from None


def is_stream_chunk(value: Any) -> bool:
    """A bare piece of a stream, as opposed to a whole response or a record."""
    if not isinstance(value, Mapping):
        return False
    parts = value.get("choices") if "choices" in value else [value["meta_info"]] if "meta_info" in value else []
    return isinstance(parts, list) and any(not get(part, "finish_reason") or get(part, "delta") for part in parts)


def _as_text(raw: IO[bytes], name: str) -> io.TextIOWrapper:
    magic = _peek(raw)
    for start, kind in _OTHER_ARCHIVES.items():
        if magic.startswith(start):
            raise ReplayError(f"{name} is {kind}. Unpack it first; gzip, xz and bzip2 are read as they are.")
    stream = next((unpack(raw) for start, unpack in _DECOMPRESSORS.items() if magic.startswith(start)), raw)
    start = _peek(stream)
    try:
        refuse_pickle(start)
    except ReplayError as error:
        raise ReplayError(f"{name}: {error}") from None
    # With surrogateescape, bytes that are not UTF-8 spoil only their own line.
    return io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape")


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(8)
    stream.seek(0)
    return start


def _spans_lines(head: str) -> bool:
    line, _, rest = head.partition("\n")
    line, rest = line.rstrip(), rest.lstrip(_BLANK)
    if line.startswith("["):
        return not (line.endswith("]") and rest)
    return line.startswith("{") and not line.endswith("}") and bool(rest) and not rest.startswith("{")


def _lines(text: IO[str], name: str) -> Iterator[Entry]:
    for number, line in enumerate(text, 1):
        if line := line.strip(_BLANK):
            yield Entry(f"{name} line {number}", line)


class _Document:
    """Values that span lines. An array is read item by item, so that memory does not grow with the file."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1

    def entries(self) -> Iterator[Entry]:
        while start := self._next_character():
            if start == "[":
                yield from self._array()
            else:
                yield Entry(f"{self._name} line {self._line}", self._value())

    def _array(self) -> Iterator[Entry]:
        items = self._items()
        for place, item in enumerate(items):
            if place == 0 and is_stream_chunk(item.value):
                yield Entry(item.place, [item.value, *(chunk.value for chunk in items)])
            else:
                yield item

    def _items(self) -> Iterator[Entry]:
        self._advance(self._position + 1)
        number = 0
        while self._next_character() != "]":
            number += 1
            yield Entry(f"{self._name} line {self._line}, item {number}", self._value())
            if self._next_character() == ",":
                self._advance(self._position + 1)
            elif self._next_character() != "]":
                raise self._broken(self._line, "expected ',' or ']' after an item")
        self._advance(self._position + 1)

    def _value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_continue = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if not (may_continue and self._read_more()):
                    line = self._line + self._buffer.count("\n", self._position, error.pos)
                    raise self._broken(line, error.msg.removesuffix(" at")) from None
            except (RecursionError, ValueError):
                raise self._broken(self._line, "it is nested too deeply, or holds an endless number") from None
            else:
                if re.search("[\udc80-\udcff]", self._buffer[self._position : end]):
                    raise ReplayError(f"{self._name} line {self._line}: the text is not valid UTF-8. Save it as UTF-8.")
                self._advance(end)
                return value

    def _next_character(self) -> str:
        """The next one that is not blank, or "" at the end."""
        while (found := _NOT_BLANK.search(self._buffer, self._position)) is None:
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the retries on a long value linear overall.
        block = self._text.read(max(_BLOCK, len(self._buffer) - self._position))
        if block:
            self._buffer, self._position = self._buffer[self._position :] + block, 0
        return bool(block)

    def _broken(self, line: int, cause: str) -> ReplayError:
        return ReplayError(f"{self._name} line {line}: broken JSON ({cause}). Was it cut short or edited?")
