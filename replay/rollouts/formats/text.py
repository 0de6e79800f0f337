"""JSON and server-sent events, as bytes or text, whole or in pieces."""

import gc
import json
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from replay.errors import ReplayError
from replay.rollouts.formats.arrays import Decoded, from_base64
from replay.values import brief

Text = str | bytes | bytearray | memoryview
DONE = object()
SSE_LINE = re.compile(rb"(data|event|id|retry|):")

# Inside a JSON string the quote would be escaped, so this begins an event however the stream was cut.
_NEW_EVENT = re.compile(rb'data: ?\{"\w')
_ROUTES = re.compile(rb'"routed_experts"\s*:\s*(?:\{\s*"data"\s*:\s*)?"')
_CUT_ABOVE = 2**16
_CUT_MARK = secrets.token_hex(8)


def parse_text(text: Text) -> list[Any]:
    """The events of a stream, or a JSON body as the only event."""
    data = _utf8(text)
    start = data[:1024].lstrip()
    if SSE_LINE.match(start):
        parser = EventParser()
        return [*parser.feed(data), *parser.close()]
    if start and not start.startswith((b"{", b"[")):
        raise ReplayError(
            f"Expected JSON or server-sent events, but found the text {start[:30].decode(errors='replace')!r}. "
            "Replay needs an engine's whole response, with its token ids and logprobs."
        )
    return [parse_json(data)]


def parse_json(data: bytes) -> Any:
    """Long base64 routes come back decoded: most of a response never becomes a Python string."""
    rest, blobs = _cut_routes(data)
    if blobs:
        try:
            value = _loads(rest)
            _restore_routes(value, blobs)
            if not blobs:
                return value
        except ReplayError:
            pass  # Parsing the whole text reports the error at its true position.
    return _loads(data)


class EventParser:
    """Takes a stream as raw pieces cut anywhere, or as lines that have lost their line ends."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def feed(self, piece: Text) -> Iterator[Any]:
        data = _encode(piece) if isinstance(piece, str) else bytes(piece)
        if self._pending and _NEW_EVENT.match(data):
            yield from self._flush()
        elif self._pending and (SSE_LINE.match(data) or data.startswith(b"{")):
            yield from self._flush_if_whole()
        for line in data.splitlines(keepends=True):
            self._pending.append(line)
            if line.endswith((b"\n", b"\r")):
                yield from self._flush()

    def close(self) -> Iterator[Any]:
        """A last event that was cut short is dropped, as the standard says. Its choice is then left unfinished."""
        yield from self._flush_if_whole()

    def _flush(self) -> list[Any]:
        line = b"".join(self._pending).strip().removeprefix(b"\xef\xbb\xbf")
        events = []
        if line.startswith(b"data:") or (line and not SSE_LINE.match(line)):
            body = line.removeprefix(b"data:").strip()
            if body:
                events.append(DONE if body == b"[DONE]" else parse_json(body))
        self._pending.clear()
        return events

    def _flush_if_whole(self) -> list[Any]:
        try:
            return self._flush()
        except ReplayError:
            return []


def _utf8(text: Text) -> bytes:
    if isinstance(text, str):
        return _encode(text.removeprefix("\ufeff"))
    data = bytes(text)
    refuse_pickle(data)
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else _encode(data.decode(encoding))
    except UnicodeError:
        raise ReplayError(f"The response is not text: it begins {brief(data[:20])}.") from None


def refuse_pickle(start: bytes) -> None:
    if start[:4] == b"TRXP" or start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise ReplayError(
            "This is pickled data, which can run code when it is read, so it is never opened here. If you trust it, "
            "load it with the tool that wrote it and pass the objects to replay.decode."
        )


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeError as error:
        column = getattr(error, "start", 0) + 1
        raise ReplayError(f"The text is not valid UTF-8 at column {column}. Save it as UTF-8.") from None


def _loads(data: bytes) -> Any:
    # As fast as orjson on responses, with a lower peak in memory, and it reads Python's NaN and -Infinity.
    from pydantic_core import from_json

    with collector_paused():
        with suppress(ValueError):
            return from_json(data, cache_strings="keys")
        # The standard library says where the fault is, and accepts half a surrogate pair in a token's text.
        try:
            return json.loads(data)
        except json.JSONDecodeError as error:
            raise ReplayError(describe_json_error(error, with_line=error.lineno > 1)) from None
        except RecursionError:
            raise ReplayError("The JSON is nested too deeply to be a response.") from None
        except ValueError as error:
            raise ReplayError(f"Broken JSON: {str(error)[:200]}.") from None


def describe_json_error(error: json.JSONDecodeError, with_line: bool) -> str:
    place = f"line {error.lineno}, column {error.colno}" if with_line else f"column {error.colno}"
    near = error.doc[max(0, error.pos - 12) : error.pos + 12]
    return f"Broken JSON at {place}, near {near!r}: {error.msg.removesuffix(' at')}. Was it cut short or edited?"


@contextmanager
def collector_paused() -> Iterator[None]:
    """A long response is a few containers per token and no cycles. Collecting among them doubles the parsing time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _cut_routes(data: bytes) -> tuple[bytes, dict[str, Decoded]]:
    kept: list[bytes | memoryview] = []
    blobs: dict[str, Decoded] = {}
    view, copied_to, position = memoryview(data), 0, 0
    while len(data) > _CUT_ABOVE and (match := _ROUTES.search(data, position)):
        start, position = match.end(), data.find(b'"', match.end())
        if position < 0:
            break
        if position - start <= _CUT_ABOVE:
            continue
        # What is not plain base64 stays in the text: it may hold JSON escapes, or its error needs a sample's name.
        with suppress(ReplayError):
            mark = f"{_CUT_MARK}{len(blobs)}"
            blobs[mark] = Decoded(from_base64(view[start:position], "routed_experts"))
            kept += [view[copied_to:start], mark.encode()]
            copied_to = position
    return (b"".join([*kept, view[copied_to:]]) if blobs else data), blobs


def _restore_routes(value: Any, blobs: dict[str, Decoded]) -> None:
    """Move each blob back to its mark. One that lay anywhere but in a response stays in `blobs`."""
    pending = [(value, False)]
    while pending:
        node, in_response = pending.pop()
        if isinstance(node, list):
            pending += [(item, in_response) for item in node]
        elif isinstance(node, dict):
            for key in ("routed_experts", "data"):
                if in_response and isinstance(node.get(key), str) and node[key] in blobs:
                    node[key] = blobs.pop(node[key])
            inner = ("response", "body", "choices", "meta_info", "sglext", *["routed_experts"] * in_response)
            pending += [(node[key], True) for key in inner if key in node]
