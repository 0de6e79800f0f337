"""From an engine's response, whatever its form, to experiences."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from copy import copy
from typing import Any, Literal

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Experience, LogprobKind, check_choice, relabel
from replay.rollouts.formats import choices, prime, sglang, trinity
from replay.rollouts.formats.complete import complete, settle_kind
from replay.rollouts.formats.request import Request
from replay.rollouts.formats.routes import ModelShape
from replay.rollouts.formats.sample import CUT_OFF, UNFINISHED, Sample
from replay.rollouts.formats.streams import Assembler
from replay.rollouts.formats.text import Text, collector_paused, parse_text
from replay.rollouts.groups import label_siblings
from replay.sampling import Sampling
from replay.values import brief, first, get, located, untrusted

Record = Literal["routes", "support"]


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
    decoder.check_routes_are_uniform()
    return experiences


class Decoder:
    """Decodes the responses of one source with the same settings."""

    def __init__(
        self, config: Any, sampling: Sampling | None, logprob_kind: LogprobKind | None, require: Collection[Record]
    ) -> None:
        if sampling is not None and not isinstance(sampling, Sampling):
            raise ReplayError(f"sampling must be a replay.Sampling, not {brief(sampling)}.")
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
        experiences: list[Experience] = []
        for each, its_request in pairs:
            # A live stream can take minutes, which is too long to go without the garbage collector.
            with collector_paused() if isinstance(each, Text) else nullcontext():
                experiences += self.decode_assembled(_assemble(each, origin), its_request, origin, len(experiences))
        return experiences

    def decode_assembled(
        self, assembler: Assembler, request: Any, origin: str | None = None, before: int = 0
    ) -> list[Experience]:
        responses = [response for response in assembler.responses if _parts(response)]
        with located(origin), untrusted("The request"):
            requests = request if isinstance(request, list | tuple) else [request] * len(responses)
            if len(requests) != len(responses):
                raise ReplayError(f"There are {len(requests)} requests for {len(responses)} responses.")
            bodies = [Request.read(each) for each in requests]
        experiences: list[Experience] = []
        for response, body in zip(responses, bodies, strict=True):
            experiences += self._decode_response(response, body, origin, before + len(experiences), assembler.done)
        return experiences

    def fill_in(self, experience: Experience) -> Experience:
        """Apply this decoder's settings to an experience that needed no decoding."""
        self._check_required(experience)
        sampling = experience.sampling or self._sampling
        kind = experience.logprob_kind or self._logprob_kind
        if (sampling, kind) != (experience.sampling, experience.logprob_kind):
            relabel(experience, sampling=sampling, logprob_kind=kind or settle_kind(sampling))
        return experience

    def check_routes_are_uniform(self) -> None:
        """One endpoint of one server gives routes for all of its samples or for none, so a gap means they were lost."""
        if "routes" in self._require:
            return  # Each gap has been reported already.
        for (engine, endpoint, has_routes), origin in self._first_seen.items():
            if not has_routes and (engine, endpoint, True) in self._first_seen:
                cure = how_to_get("routes", engine)
                raise ReplayError(f"{origin}: routed_experts is missing, although other samples have it. {cure}")

    def _decode_response(
        self, response: Any, body: Any, origin: str | None, before: int, done: bool
    ) -> list[Experience]:
        if isinstance(response, Experience):
            # It has the attributes of Trinity's, but read as one it would lose its support and its settings.
            return [self.fill_in(copy(response))]
        response_id = first(get(response, "request_id"), get(response, "id"))
        source = origin or (None if response_id is None else f"response {str(response_id)[:80]}")
        experiences = []
        for place, part in enumerate(_parts(response)):
            where = ", ".join(filter(None, [source, f"sample {before + place}"]))
            with located(where), untrusted("The response"):
                experience = self._decode_part(response, part, body, place, where)
                if experience.finish_reason == UNFINISHED:
                    _report_unfinished(done)
            # Set last, so that an error quotes it only once.
            relabel(experience, origin=where)
            self._check_required(experience)
            experiences.append(experience)
        if not trinity.is_trinity(response):
            with located(source):
                _check_stream_is_whole(response, experiences)
            label_siblings(experiences, response_id)
        return experiences

    def _decode_part(self, response: Any, part: Any, body: Any, place: int, where: str) -> Experience:
        if trinity.is_trinity(response):
            experience = trinity.read_experience(part, self._model)
            kind = self._logprob_kind or settle_kind(self._sampling)
            relabel(experience, sampling=self._sampling, logprob_kind=kind)
            if experience.action_mask.any():
                self._first_seen.setdefault((None, "trinity", experience.routed_experts is not None), where)
            return experience
        if "index" in part:
            request = Request(body, part["index"])
        else:
            # Only events number SGLang's samples. A plain list has their order, which holds only if it is whole.
            request = Request(body, place, out_of=len(_parts(response)))
        sample = _read(response, part, request)
        if not sample.cut_off:
            self._first_seen.setdefault((sample.engine, sample.endpoint, sample.routes is not None), where)
        return complete(sample, request, self._model, self._sampling, self._logprob_kind)

    def _check_required(self, experience: Experience) -> None:
        if not experience.completion_length or experience.finish_reason in CUT_OFF:
            return
        has_mask = experience.support is not None and experience.support.replayed
        for record, present in (("routes", experience.routed_experts is not None), ("support", has_mask)):
            if record in self._require and not present:
                cure = how_to_get(record, experience.engine)
                raise ReplayError(f"{experience.origin}: the response has no {record}. {cure}")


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
    is_single = isinstance(response, Mapping) or hasattr(response, "model_dump") or trinity.is_trinity(response)
    if is_single or not isinstance(response, Iterable):
        return [response]
    return (chunk for each in response for chunk in (_chunks(each) if _is_http(each) else [each]))


def _is_http(response: Any) -> bool:
    return hasattr(response, "status_code") and hasattr(response, "content")


def _parts(response: Any) -> list[Any]:
    """One entry per sample."""
    if trinity.is_trinity(response) or get(response, "completion_ids") is not None:
        return [response]
    if "choices" in response:
        return [choice for _, choice in sorted(response["choices"].items())]
    return list(response["items"])


def _read(response: Mapping, part: Mapping, request: Request) -> Sample:
    if "completion_ids" in response:
        return prime.read_result(response)
    return choices.read_choice(response, part, request) if "choices" in response else sglang.read_item(part)


def _report_unfinished(stream_was_done: bool) -> None:
    if stream_was_done:
        raise ReplayError("The stream ended with [DONE], but this choice has no finish reason: part of it was lost.")
    warn_once('Some samples have no finish reason, so they were cut off. They have finish_reason="unfinished".')


def _check_stream_is_whole(response: Mapping, experiences: list[Experience]) -> None:
    """A chunk that goes missing takes its ids and its logprobs with it, so only the engine's own count shows it."""
    counted, held = response.get("final_token_count"), sum(each.completion_length for each in experiences)
    finished = not any(each.finish_reason in CUT_OFF for each in experiences)
    if finished and experiences[0].engine == "vllm" and isinstance(counted, int) and held < counted:
        raise ReplayError(
            f"The stream holds {held} tokens, but the engine counted {counted}. Chunks were lost, or a tool or "
            "reasoning parser held them back: pass all of them, or sample without streaming."
        )
