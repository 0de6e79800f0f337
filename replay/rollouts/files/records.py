"""Split a text file into its records, one at a time, however it was compressed, encoded and laid out."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

from replay.errors import ReplayError
from replay.rollouts.formats.text import SSE_LINE, refuse_pickle
from replay.values import get, located

_BLOCK = 2**20
_BLANK = " \t\r\n\ufeff\x1a\x1e"
_RUNS = {"blank space": re.compile(f"[{_BLANK}]*"), "line": re.compile(".*"), "response": re.compile("(?s).*")}

# Where a record begins, and the record. A line is left as text, so that a broken one can be skipped.
Entry = tuple[str, Any]


def read_entries(file: BinaryIO, name: str, limit: int, whole: bool = False) -> Iterator[Entry]:
    """JSON Lines, a JSON array, pretty-printed values one after another, or one stream of server-sent events.

    Args:
        limit: the most bytes of text that one entry may take.
        whole: an array is one response, whose items find their prompts by their order.
    """
    from xopen import xopen

    with _reading(name):
        stream: Any = xopen(file, "rb", threads=0)
        start = stream.peek(8)[:8]
    with located(name):
        refuse_pickle(start)
    if start.startswith(b"PK\x03\x04"):
        raise ReplayError(f"{name} is a zip archive. Unpack it first.")
    # With surrogateescape, bytes that are not UTF-8 spoil only their own line.
    with io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape") as text:
        yield from _Scanner(text, name, limit).entries(whole)


def check_size(size: int, limit: int, what: str) -> None:
    if size > limit:
        raise ReplayError(
            f"{what} takes more than {limit:,} bytes, the limit for one record. If the file is sound, raise "
            "max_record_bytes (--max-record-bytes on the command line)."
        )


def is_stream_chunk(value: Any) -> bool:
    """Whether `value` is a bare piece of a stream, as opposed to a whole response or a record."""
    if not isinstance(value, Mapping):
        return False
    parts = value.get("choices") if "choices" in value else [value["meta_info"]] if "meta_info" in value else []
    return isinstance(parts, list) and any(not get(part, "finish_reason") or get(part, "delta") for part in parts)


class _Scanner:
    """A window that moves over the text, so that memory follows the longest record and not the file.

    Array items are parsed by `json` itself. ijson refuses the NaN and -Infinity that Python writes for logprobs,
    json-stream refuses half a surrogate pair in a token's text, and neither can say on which line an item begins.
    """

    def __init__(self, text: io.TextIOWrapper, name: str, limit: int) -> None:
        self._text, self._name, self._limit = text, name, limit
        self._window, self._position, self._line, self._bytes_taken = "", 0, 1, 0

    def entries(self, whole: bool) -> Iterator[Entry]:
        self._next_character()
        self._read_more()
        start = self._window[:_BLOCK]
        if SSE_LINE.match(start[:8].encode(errors="replace")) or (whole and start.startswith("[")):
            yield self._name, self._run("response")
        spans_lines = _spans_lines(start)
        while character := self._next_character():
            if spans_lines and character == "[":
                yield from self._array()
            else:
                yield self._place, self._value() if spans_lines else self._run("line").rstrip(_BLANK)

    @property
    def _place(self) -> str:
        return f"{self._name} line {self._line}"

    def _array(self) -> Iterator[Entry]:
        """Its items, unless they are the chunks of a stream, which make one entry together."""
        self._take(self._position + 1)
        start, first_place, number = self._bytes_taken, self._place, 0
        chunks: list[Any] = []
        while self._next_character() != "]":
            number += 1
            place, item = f"{self._place}, item {number}", self._value()
            if chunks or (number == 1 and is_stream_chunk(item)):
                chunks.append(item)
                check_size(self._bytes_taken - start, self._limit, f"{first_place}: the stream")
            else:
                yield place, item
            if self._next_character() == ",":
                self._take(self._position + 1)
            elif self._next_character() != "]":
                raise self._broken("expected ',' or ']' after an item")
        self._take(self._position + 1)
        if chunks:
            yield first_place, chunks

    def _value(self) -> Any:
        place, start = self._place, self._bytes_taken
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as error:
                cut = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                fault, position = error.msg.removesuffix(" at"), error.pos - self._position
            except (RecursionError, ValueError):
                raise self._broken("it is nested too deeply, or holds an endless number") from None
            held = _size(self._window[self._position :]) if cut else 0
            check_size(held, self._limit, f"{place}: the value")
            # Growing by a factor keeps the retries on a long value linear overall.
            if not (cut and self._read_more(min(3 * held, self._limit - held))):
                self._take(self._position + position)
                raise self._broken(fault)
        if re.search("[\udc80-\udcff]", self._take(end)):
            raise ReplayError(f"{place}: the text is not valid UTF-8. Save it as UTF-8.")
        check_size(self._bytes_taken - start, self._limit, f"{place}: the value")
        return value

    def _run(self, kind: str) -> str:
        """Take the blank space, the rest of the line or the rest of the text."""
        place, start, pieces = self._place, self._bytes_taken, []
        while True:
            pieces.append(self._take(_RUNS[kind].match(self._window, self._position).end()))  # type: ignore[union-attr]
            check_size(self._bytes_taken - start, self._limit, f"{place}: the {kind}")
            if self._position < len(self._window) or not self._read_more():
                return "".join(pieces)

    def _next_character(self) -> str:
        """Move to the next one that is not blank and return it, or "" at the end."""
        self._run("blank space")
        return self._window[self._position : self._position + 1]

    def _take(self, end: int) -> str:
        text, self._position = self._window[self._position : end], end
        self._line += text.count("\n")
        self._bytes_taken += _size(text)
        return text

    def _read_more(self, wanted: int = 0) -> bool:
        """Drop what was taken from the window, and add a block, or as many as hold more than `wanted` bytes."""
        pieces = [self._window[self._position :]]
        with _reading(self._place):
            while wanted >= 0 and (block := self._text.read(_BLOCK)):
                pieces.append(block)
                wanted -= _size(block)
        self._window, self._position = "".join(pieces), 0
        return len(pieces) > 1

    def _broken(self, cause: str) -> ReplayError:
        return ReplayError(f"{self._place}: broken JSON ({cause}). Was it cut short or edited?")


def _spans_lines(start: str) -> bool:
    """Whether a text that begins so holds an array or pretty-printed values, and not one value to a line."""
    line, _, rest = start.partition("\n")
    line, rest = line.rstrip(), rest.lstrip(_BLANK)
    if line.startswith("["):
        return not (line.endswith("]") and rest)
    return line.startswith("{") and not line.endswith("}") and bool(rest) and not rest.startswith("{")


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The decompressors share no error type.
        raise ReplayError(
            f"{place}: the file cannot be read to its end ({error}). It must be whole text, plain or compressed with "
            "gzip, xz, bzip2 or zstd. Was it cut short while it was written?"
        ) from None
