"""Parse JSON and server-sent events, given as bytes or text, whole or in pieces."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from replay.errors import ReplayError
from replay.values import brief

Text = str | bytes | bytearray | memoryview
DONE = object()
SSE_LINE = re.compile(rb"(data|event|id|retry|):")

# Inside a JSON string the quote would be escaped, so this begins an event however the stream was cut.
_NEW_EVENT = re.compile(rb'data: ?\{"\w')


def parse_text(text: Text) -> list[Any]:
    """The events of a stream, or a JSON body as the only event."""
    data = _encode(text.removeprefix("\ufeff")) if isinstance(text, str) else _transcode(bytes(text))
    start = data[:1024].lstrip()
    if SSE_LINE.match(start):
        parser = EventParser()
        return [*parser.feed(data), *parser.close()]
    if start and not start.startswith((b"{", b"[")):
        raise ReplayError(
            f"Expected JSON or server-sent events, but found the text {start[:30].decode(errors='replace')!r}. "
            "Replay needs an engine's whole response, with its token ids and logprobs."
        )
    return [_parse_json(data)]


class EventParser:
    """Parses server-sent events from raw pieces cut anywhere, or from lines that have lost their line ends."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []

    def feed(self, piece: Text) -> Iterator[Any]:
        data = _encode(piece) if isinstance(piece, str) else bytes(piece)
        if self._pending and _NEW_EVENT.match(data):
            yield from self._flush()
        elif self._pending and (SSE_LINE.match(data) or data.startswith(b"{")):
            yield from self.close()
        for line in data.splitlines(keepends=True):
            self._pending.append(line)
            if line.endswith((b"\n", b"\r")):
                yield from self._flush()

    def close(self) -> list[Any]:
        """The event that has had no line end, if it is whole. The standard drops one that was cut short."""
        try:
            return self._flush()
        except ReplayError:
            return []

    def _flush(self) -> list[Any]:
        line = b"".join(self._pending).strip().removeprefix(b"\xef\xbb\xbf")
        is_data = line.startswith(b"data:") or not SSE_LINE.match(line)
        body = line.removeprefix(b"data:").strip() if is_data else b""
        events = [DONE if body == b"[DONE]" else _parse_json(body)] if body else []
        self._pending.clear()
        return events


def refuse_pickle(start: bytes) -> None:
    if start[:4] == b"TRXP" or start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise ReplayError(
            "This is pickled data, which can run code when it is read, so it is never opened here. If you trust it, "
            "load it with the tool that wrote it and pass the objects to replay.decode, or its tensors to "
            "replay.from_tensors."
        )


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ReplayError(f"The text is not valid UTF-8 at column {error.start + 1}. Save it as UTF-8.") from None


def _transcode(data: bytes) -> bytes:
    refuse_pickle(data)
    encoding = json.detect_encoding(data)
    try:
        return data if encoding == "utf-8" else data.decode(encoding).encode()
    except UnicodeError:
        raise ReplayError(f"The response is not text: it begins {brief(data[:20])}.") from None


def _parse_json(data: bytes) -> Any:
    # orjson is no faster on responses, peaks at seven times the memory, and refuses Python's NaN and -Infinity.
    from pydantic_core import from_json

    with suppress(ValueError):
        return from_json(data, cache_strings="keys")
    # The standard library says where the fault is, and accepts half a surrogate pair in a token's text.
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        near, fault = error.doc[max(0, error.pos - 12) : error.pos + 12], error.msg.removesuffix(" at")
        raise ReplayError(f"Broken JSON at {place}, near {near!r}: {fault}. Was it cut short or edited?") from None
    except RecursionError:
        raise ReplayError("The JSON is nested too deeply to be a response.") from None
    except ValueError as error:
        raise ReplayError(f"Broken JSON: {str(error)[:200]}.") from None
