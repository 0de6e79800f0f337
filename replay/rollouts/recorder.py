"""Record a stream while its consumer reads it as usual."""

from collections.abc import AsyncIterator, Collection, Iterator
from typing import Any

from replay.errors import ReplayError
from replay.rollouts.decoder import Decoder, Record
from replay.rollouts.experience import Experience, LogprobKind
from replay.rollouts.formats.streams import Assembler
from replay.sampling import Sampling


class Recorder:
    """Wraps a synchronous or asynchronous stream and passes its chunks through untouched.

        recorder = Recorder(client.chat.completions.create(**request), request=request)
        for chunk in recorder:          # or `async for`
            show(chunk)
        experiences = recorder.experiences()

    Chunks may be SDK or engine objects, dicts, lines or raw bytes. The other arguments are those of `decode`.
    As a context manager, the recorder closes the stream on exit.
    """

    def __init__(
        self,
        stream: Any,
        *,
        request: Any = None,
        config: Any = None,
        sampling: Sampling | None = None,
        logprob_kind: LogprobKind | None = None,
        require: Collection[Record] = (),
    ) -> None:
        self._stream, self._request = stream, request
        self._decoder = Decoder(config, sampling, logprob_kind, require)
        self._assembler = Assembler()
        self._chunks: Any = None
        self._error: ReplayError | None = None

    def experiences(self) -> list[Experience]:
        """What has passed so far. A choice that has not ended has `finish_reason="unfinished"`.

        A fault in the stream's data is raised here, so that it never interrupts the consumer.
        """
        if self._error is not None:
            raise self._error
        self._assembler.flush()
        experiences = self._decoder.decode_assembled(self._assembler, self._request)
        self._decoder.check_routes_are_uniform()
        return experiences

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._chunks is None:
            self._chunks = iter(self._stream)
        return self._record(next(self._chunks))

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        if self._chunks is None:
            self._chunks = aiter(self._stream)
        return self._record(await anext(self._chunks))

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self._stream, "close"):
            self._stream.close()

    async def __aenter__(self) -> "Recorder":
        return self

    async def __aexit__(self, *_: object) -> None:
        # Generators have aclose; the OpenAI SDK's streams have an asynchronous close.
        close = getattr(self._stream, "aclose", None) or getattr(self._stream, "close", None)
        if close is not None:
            await close()

    def _record(self, chunk: Any) -> Any:
        if self._error is None:
            try:
                self._assembler.add(chunk)
            except ReplayError as error:
                self._error = error
        return chunk
