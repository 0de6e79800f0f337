"""Gather stream events into whole responses. A plain response is a stream of one event."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.formats.arrays import from_base64, from_npy
from replay.rollouts.formats.choices import UNFINISHED, read_finish
from replay.rollouts.formats.frameworks import is_trinity
from replay.rollouts.formats.text import DONE, EventParser, Text
from replay.values import as_list, as_mapping, brief, first, get, integer, untrusted

_CHOICE_DELTAS = ("token_ids", "response_token_ids", "sampling_mask")
_META_DELTAS = (
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_sampling_mask",
    "output_token_sampling_logprobs",
)


class Assembler:
    """Merges events into responses. It never changes an event, and keeps one copy of a cumulative stream's tokens.

    Attributes:
        responses: in order of first appearance. SGLang's /generate results become the choices of one.
        done: the stream announced its end, so it was not merely closed early.
    """

    def __init__(self) -> None:
        self.done = False
        self._parser = EventParser()
        self._responses: list[Any] = []
        self._open: dict[str, dict] = {}
        self._items: list[dict] = []
        self._open_items: dict[str, dict] = {}

    @property
    def responses(self) -> list[Any]:
        items = sorted(self._items, key=lambda item: item.get("index", 0))
        return (
            [*self._responses, {"choices": dict(enumerate(map(_item_as_choice, items)))}] if items else self._responses
        )

    def add(self, chunk: Any) -> None:
        """Take an event, or a piece of a stream's text."""
        with untrusted("The response"):
            for event in self._parser.feed(chunk) if isinstance(chunk, Text) else [chunk]:
                self._add_event(event)

    def flush(self) -> None:
        """Take a last event that had no line end after it."""
        with untrusted("The response"):
            for event in self._parser.close():
                self._add_event(event)

    def _add_event(self, event: Any) -> None:
        if event is DONE:
            self.done = True
        elif is_trinity(event) or get(event, "completion_ids") is not None:
            self._responses.append(event)
        elif get(event, "outputs") is not None and get(event, "request_id") is not None:
            self._add_chunk(_from_request_output(event))
        elif hasattr(event, "model_dump"):
            self._add_event(event.model_dump(warnings=False))
        elif not isinstance(event, Mapping):
            raise ReplayError(f"This is no response of vLLM, SGLang, prime-rl or Trinity: {brief(event)}.")
        elif event.get("object") == "error" or first(event.get("error"), event.get("detail")) is not None:
            raise _engine_error(first(event.get("error"), event.get("detail"), event))
        elif event.get("choices") is not None:
            self._add_chunk(event)
        elif event.get("meta_info") is not None:
            self._add_item(event)
        elif self._open and event.keys() & {"sglext", "input_ids", "output_ids"}:
            _merge_extension(self._responses[-1], event.get("sglext", event))
        else:
            raise ReplayError(
                f"This is no response of vLLM, SGLang, prime-rl or Trinity: it has the keys {brief(list(event))}, "
                'and none of "choices", "meta_info" or "completion_ids".'
            )

    def _add_chunk(self, chunk: Mapping) -> None:
        choices = _by_index(chunk["choices"])
        key = str(first(chunk.get("request_id"), chunk.get("id")))
        if key not in self._open and self._joins_last_stream(choices):
            self._open[key] = self._responses[-1]
        response = self._open.get(key)
        if response is None or _is_another(response, choices):
            response = self._open[key] = {"choices": {}}
            self._responses.append(response)
        else:
            response["streamed"] = True
            if not choices and chunk.get("usage") is not None:
                response["final_token_count"] = get(chunk["usage"], "completion_tokens")
        for name, value in chunk.items():
            if name == "sglext":
                _merge_extension(response, value)
            elif name != "choices" and value is not None:
                response[name] = value
        for index, new in choices.items():
            choice = response["choices"].setdefault(index, {"index": index})
            if chunk.get("object") == "RequestOutput" and _repeats(choice, new):
                choice.clear()
            _merge_choice(choice, new)

    def _joins_last_stream(self, choices: dict[int, Mapping]) -> bool:
        """Whether these choices go on the last stream: SGLang's chat and completions give each an id of its own."""
        last = self._responses[-1] if self._responses else None
        held = last.get("choices") if isinstance(last, dict) else None
        from_sglang = any("matched_stop" in choice for choice in choices.values())
        return from_sglang and held is not None and held.keys().isdisjoint(choices)

    def _add_item(self, event: Mapping) -> None:
        meta = as_mapping(event["meta_info"], "meta_info")
        key = str(first(event.get("index"), meta.get("id")))
        item = self._open_items.get(key)
        if item is None or _is_finished(item["meta_info"]):
            item = self._open_items[key] = {"meta_info": {}}
            self._items.append(item)
        _merge_item(item, event, meta)
        if "index" in item:
            item["index"] = integer(item["index"], "index")


def _engine_error(error: Any) -> ReplayError:
    message, code = get(error, "message", error), get(error, "code")
    if message == "":
        message = "no message; see the server's log. vLLM's --return-sampling-mask needs temperature and top_k above 0"
    status = "" if code is None else f" {brief(code)}"
    text = message[:500] if isinstance(message, str) else brief(message)
    return ReplayError(f"The engine answered with error{status} instead of a sample: {text}")


def _by_index(choices: Any) -> dict[int, Mapping]:
    choices = [as_mapping(choice, "Each choice") for choice in as_list(choices, "choices")]
    indexed = {integer(get(choice, "index", place), "A choice's index"): choice for place, choice in enumerate(choices)}
    if len(indexed) != len(choices):
        raise ReplayError("Two choices of the response have the same index.")
    return indexed


def _is_finished(record: Mapping) -> bool:
    return read_finish(record.get("finish_reason"))[0] != UNFINISHED


def _is_another(response: Mapping, choices: dict[int, Mapping]) -> bool:
    """Whether `choices` begin another response with the same id: an ended choice gets tokens or another ending."""
    if response.get("finished") is False:
        return False  # An engine's output may repeat the choices that have ended while the others go on.
    ended = [(held, new) for index, new in choices.items() if _is_finished(held := response["choices"].get(index, {}))]
    return any(
        any(new.get(key) for key in (*_CHOICE_DELTAS, "logprobs", "message"))
        or (_is_finished(new) and "delta" not in new and new["finish_reason"] != held["finish_reason"])
        for held, new in ended
    )


def _repeats(choice: Mapping, new: Mapping) -> bool:
    """Whether `new` holds everything so far. vLLM's asynchronous engine yields that or deltas, and says nothing."""
    old_ids, new_ids = choice.get("token_ids", []), new["token_ids"]
    grew = len(new_ids) > len(old_ids) or new["finish_reason"] == "abort" or _is_finished(choice)
    first_maps = [get(record.get("logprobs"), "maps", [])[:1] for record in (choice, new)]
    return bool(grew and new_ids[: len(old_ids)] == old_ids and first_maps[0] == first_maps[1])


def _merge_choice(choice: dict, new: Mapping) -> None:
    if "matched_stop" in new and "delta" in new and (entries := get(new.get("logprobs"), "content")):
        # Only the text of SGLang's chat chunks shows where their logprobs belong.
        choice.setdefault("pieces", []).append((get(new["delta"], "content", ""), len(entries)))
    for name, value in new.items():
        if value is None:
            # SGLang's chat has this key where vLLM's has stop_reason.
            if name == "matched_stop":
                choice.setdefault(name, None)
        elif name in _CHOICE_DELTAS and isinstance(value, list | tuple):
            choice.setdefault(name, []).extend(value)
        elif name == "logprobs":
            for layout, entries in as_mapping(value, "logprobs").items():
                if entries is not None:
                    choice.setdefault(name, {}).setdefault(layout, []).extend(as_list(entries, f"logprobs.{layout}"))
        elif name == "routed_experts" and isinstance(value, str):
            choice[name] = value
            # Decoded now, the text is freed before the ids are widened. A fault is reported later, with its sample.
            with suppress(ReplayError):
                choice[name] = from_npy(from_base64(value, name), name)
        elif name == "delta":
            choice["message"] = {"content": get(choice.get("message"), "content") or get(value, "content")}
        elif name != "finish_reason" or _is_finished(new):
            choice[name] = value


def _merge_extension(response: dict, extension: Any) -> None:
    stated = {name: value for name, value in as_mapping(extension, "sglext").items() if value is not None}
    response.setdefault("sglext", {}).update(stated)


def _merge_item(item: dict, event: Mapping, meta: Mapping) -> None:
    """Add one of SGLang's events. Only `completion_tokens`, always the total, tells a cumulative one from a delta."""
    held = item["meta_info"]
    had = len(first(item.get("output_ids"), held.get("output_token_logprobs"), ()))
    arrived = len(as_list(first(event.get("output_ids"), meta.get("output_token_logprobs")), "output_ids"))
    total = integer(get(meta, "completion_tokens", arrived), "completion_tokens")
    aborted = read_finish(meta.get("finish_reason"))[0] == "abort"
    # An abort's closing event may repeat the last id, or have lost the tokens.
    nothing_new = (had > 0 and total == had) or (aborted and (not arrived or total < had))
    if not nothing_new and (total < had or total not in (arrived, had + arrived)):
        raise ReplayError(
            f"An event brings {arrived} tokens after {had}, but completion_tokens is {total}. "
            "Events of the stream were lost or repeated: pass all of them, in order."
        )
    for target, source, deltas in ((item, event, ("output_ids",)), (held, meta, _META_DELTAS)):
        for name, value in source.items():
            if value is None or name == "meta_info" or (name in deltas and nothing_new and name in target):
                continue
            if name in deltas and total != arrived:
                target.setdefault(name, []).extend(as_list(value, name))
            else:
                target[name] = list(as_list(value, name)) if name in deltas else value
    if had:
        held.pop("output_token_sampling_mask_length", None)


def _item_as_choice(item: Mapping) -> dict[str, Any]:
    kept = {name: item.get(name) for name in ("index", "meta_info", "prompt_token_ids", "assistant_tokens_mask")}
    return {**kept, "token_ids": item.get("output_ids"), "finish_reason": item["meta_info"].get("finish_reason")}


def _from_request_output(output: Any) -> dict[str, Any]:
    """Restate vLLM's `RequestOutput`, read by its attributes, in the shape of its HTTP responses."""
    if get(output, "encoder_prompt_token_ids"):
        raise ReplayError(
            "The sample comes from an encoder-decoder model (it has encoder_prompt_token_ids). "
            "Only decoder-only models can be replayed."
        )
    return {
        "object": "RequestOutput",
        "request_id": get(output, "request_id"),
        "finished": get(output, "finished"),
        "prompt_token_ids": get(output, "prompt_token_ids"),
        "mm_placeholders": get(output, "multi_modal_placeholders"),
        "assistant_tokens_mask": get(output, "assistant_tokens_mask"),
        "choices": [_as_choice(output, completion) for completion in get(output, "outputs")],
    }


def _as_choice(output: Any, completion: Any) -> dict[str, Any]:
    logprobs, support = get(completion, "logprobs"), get(completion, "sampling_mask")
    routes, prompt_routes = get(completion, "routed_experts"), get(output, "prompt_routed_experts")
    if routes is not None and prompt_routes is not None:
        routes = np.concatenate([prompt_routes, routes])
    return {
        "index": get(completion, "index"),
        "token_ids": list(get(completion, "token_ids", ())),
        "logprobs": None if logprobs is None else {"maps": list(logprobs)},
        "sampling_mask": get(support, "token_ids", support),
        "routed_experts": routes,
        **{name: get(completion, name) for name in ("finish_reason", "stop_reason", "weight_versions")},
    }
