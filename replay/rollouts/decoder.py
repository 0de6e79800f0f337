"""Decode an engine's response or stream, whatever its form, into experiences."""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Experience, LogprobKind, check_choice, with_labels
from replay.rollouts.formats.arrays import ModelShape
from replay.rollouts.formats.choices import UNFINISHED, read_choice
from replay.rollouts.formats.draft import RequestBody, settle_kind, to_experience
from replay.rollouts.formats.frameworks import (
    is_own_record,
    is_trinity,
    read_own_record,
    read_renderers_result,
    read_trinity,
)
from replay.rollouts.formats.streams import Assembler
from replay.rollouts.formats.text import Text, parse_text
from replay.rollouts.groups import group_siblings
from replay.rollouts.support import is_replayed
from replay.sampling import Sampling
from replay.values import brief, expect, first, get, located, untrusted

Record = Literal["routes", "support"]
# Routes come with the end of a sample, so one that never reached its end may lack them.
_CUT_OFF = (UNFINISHED, "abort", "error", "nan")


def decode(
    response: Any,
    *,
    request: Any = None,
    config: Any = None,
    sampling: Sampling | None = None,
    logprob_kind: LogprobKind | None = None,
    require: Collection[Record] = (),
) -> list[Experience]:
    """One experience per choice of `response`. The engine and the endpoint are detected.

    Args:
        response: a dict, JSON or server-sent events as text or bytes, an HTTP, SDK or engine object, the chunks of a
            stream, or a list of responses.
        request: what was sent. It supplies the sampling settings, the first route row and, if the response has none,
            the prompt ids. A list of responses may come with a list of requests.
        config: the model's transformers config. SGLang's routes have no shape without it; others are checked by it.
        sampling, logprob_kind: used where neither the request nor the response says.
        require: "routes" and "support" make it an error for a finished sample to lack them.

    Raises:
        ReplayError: for anything that could not be replayed as recorded. It names the sample, the cause and the cure.
    """
    decoder = Decoder(config, sampling, logprob_kind, require)
    experiences = decoder.decode(response, request)
    decoder.check_routes_are_even()
    return experiences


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
        experiences = self._decoder.decode_assembled([(self._assembler, self._request)])
        self._decoder.check_routes_are_even()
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


class Decoder:
    """Decodes the responses of one source with the same settings."""

    def __init__(
        self, config: Any, sampling: Sampling | None, logprob_kind: LogprobKind | None, require: Collection[Record]
    ) -> None:
        expect(sampling, Sampling, "sampling", "a replay.Sampling")
        check_choice(logprob_kind, LogprobKind, "logprob_kind")
        self._require = {require} if isinstance(require, str) else set(require)
        for record in self._require:
            check_choice(record, Record, "Each entry of require")
        self._model, self._sampling, self._logprob_kind = ModelShape.of(config), sampling, logprob_kind
        self._first_seen: dict[tuple[str | None, str, bool], str] = {}

    def decode(self, response: Any, request: Any, origin: str | None = None) -> list[Experience]:
        pairs = [(response, request)]
        if isinstance(response, list | tuple) and isinstance(request, list | tuple) and len(response) == len(request):
            pairs = list(zip(response, request, strict=True)) or pairs
        return self.decode_assembled(((_assemble(each, origin), sent) for each, sent in pairs), origin)

    def decode_assembled(self, pairs: Iterable[tuple[Assembler, Any]], origin: str | None = None) -> list[Experience]:
        """Decode each assembler's responses with its request, or with its list of one request for each."""
        experiences: list[Experience] = []
        for assembler, request in pairs:
            responses = [response for response in assembler.responses if _parts(response)]
            with located(origin), untrusted("The request"):
                requests = request if isinstance(request, list | tuple) else [request] * len(responses)
                if len(requests) != len(responses):
                    raise ReplayError(f"There are {len(requests)} requests for {len(responses)} responses.")
                bodies = [RequestBody.read(each) for each in requests]
            for response, body in zip(responses, bodies, strict=True):
                experiences += self._samples(response, body, origin, len(experiences), assembler.done)
        return experiences

    def fill_in(self, experience: Experience, request: RequestBody | None = None) -> Experience:
        """Check that `experience` has the records that were asked for, and give it the settings that it lacks."""
        present = {"routes": experience.routed_experts is not None, "support": is_replayed(experience.support)}
        finished = experience.completion_length and experience.finish_reason not in _CUT_OFF
        for record in (record for record in present if finished and not present[record]):
            if (field := request and request.asks_for(record)) or record in self._require:
                asked = f"the request sets {brief(field)}, but " if field else ""
                cure = how_to_get(record, experience.engine)
                raise ReplayError(f"{experience.origin}: {asked}the response has no {record}. {cure}")
        sampling, kind = experience.sampling or self._sampling, experience.logprob_kind or self._logprob_kind
        if (sampling, kind) == (experience.sampling, experience.logprob_kind):
            return experience
        return with_labels(experience, sampling=sampling, logprob_kind=kind or settle_kind(sampling))

    def check_routes_are_even(self) -> None:
        """Refuse a sample that lost its routes: one endpoint gives them for all samples or for none."""
        for (engine, endpoint, has_routes), origin in self._first_seen.items():
            # If routes are required, each gap has been reported already.
            if not has_routes and (engine, endpoint, True) in self._first_seen and "routes" not in self._require:
                cure = how_to_get("routes", engine)
                raise ReplayError(f"{origin}: routed_experts is missing, although other samples have it. {cure}")

    def _samples(self, response: Any, body: Any, origin: str | None, before: int, done: bool) -> list[Experience]:
        if isinstance(response, Experience):
            # It has the attributes of Trinity's, but read as one it would lose its support and its settings.
            return [self.fill_in(response)]
        response_id = first(get(response, "request_id"), get(response, "id"))
        source = origin or (None if response_id is None else f"response {str(response_id)[:80]}")
        parts, experiences = _parts(response), []
        for place, part in enumerate(parts):
            where = ", ".join(filter(None, [source, f"sample {before + place}"]))
            with located(where), untrusted("The response"):
                if is_own_record(response):
                    experience, endpoint, request = read_own_record(part, self._model), "record", None
                elif is_trinity(response):
                    experience, endpoint, request = read_trinity(part, self._model), "trinity", None
                else:
                    request = RequestBody(body, part.get("index"), place, len(parts))
                    draft = read_renderers_result(part) if part is response else read_choice(response, part, request)
                    experience = to_experience(draft, request, self._model, self._sampling, self._logprob_kind)
                    endpoint = draft.endpoint
                if experience.finish_reason == UNFINISHED:
                    if done:
                        raise ReplayError("[DONE] came, but this choice has no finish reason: chunks were lost.")
                    warn_once('Some samples were cut off before their end. They have finish_reason="unfinished".')
            if experience.action_mask.any() and experience.finish_reason not in _CUT_OFF:
                self._first_seen.setdefault((experience.engine, endpoint, experience.routed_experts is not None), where)
            # The origin is set last, so that an error quotes it only once.
            experiences.append(self.fill_in(with_labels(experience, origin=where), request))
        with located(source):
            _check_stream_is_whole(response, experiences)
        return group_siblings(experiences, response_id)


def _assemble(response: Any, origin: str | None) -> Assembler:
    assembler = Assembler()
    if hasattr(response, "__aiter__"):
        raise ReplayError("decode cannot wait for an asynchronous stream. Wrap it in replay.Recorder and iterate that.")
    with located(origin):
        for chunk in _chunks(response):
            assembler.add(chunk)
        assembler.flush()
        if not assembler.responses or not all(_parts(each) for each in assembler.responses):
            raise ReplayError("The response holds no samples.")
    return assembler


def _chunks(response: Any) -> Iterable[Any]:
    if _is_http(response):
        response = response.content
    if isinstance(response, Text):
        events = parse_text(response)
        return events[0] if len(events) == 1 and isinstance(events[0], list) else events
    is_single = isinstance(response, Mapping) or hasattr(response, "model_dump") or is_trinity(response)
    if is_single or not isinstance(response, Iterable):
        return [response]
    return (chunk for each in response for chunk in (_chunks(each) if _is_http(each) else [each]))


def _is_http(response: Any) -> bool:
    return hasattr(response, "status_code") and hasattr(response, "content")


def _parts(response: Any) -> list[Any]:
    """One entry per sample."""
    if is_trinity(response) or get(response, "completion_ids") is not None:
        return [response]
    return [choice for _, choice in sorted(response["choices"].items())]


def _check_stream_is_whole(response: Mapping, experiences: list[Experience]) -> None:
    """A chunk that goes missing takes its ids and its logprobs with it, so only the engine's own count shows it."""
    counted, held = get(response, "final_token_count"), sum(each.completion_length for each in experiences)
    finished = not any(each.finish_reason in _CUT_OFF for each in experiences)
    if finished and experiences[0].engine == "vllm" and isinstance(counted, int) and held < counted:
        raise ReplayError(
            f"The stream holds {held} tokens, but the engine counted {counted}. Chunks were lost, or a tool or "
            "reasoning parser held them back: pass all of them, or sample without streaming."
        )
