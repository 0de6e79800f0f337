"""Read what a request says and its response does not: the prompt, the sampling settings, the first route row."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.formats.text import parse_text
from replay.sampling import Sampling
from replay.values import as_mapping, brief, first, get, integer, located

_SETTINGS = tuple(field.name for field in fields(Sampling))
_FROM_CHECKPOINT = ("top_k", "top_p", "min_p", "repetition_penalty")
_PROMPT_KEYS = ("token_ids", "input_ids", "prompt_token_ids", "prompt_ids", "prompt")
_SWITCHES = {"routes": "return_routed_experts", "support": "return_sampling_mask"}
_CONSTRAINTS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("json_schema", "regex", "ebnf", "allowed_token_ids", "bad_words", "min_tokens", "min_new_tokens"),
)
_MEDIA_KEYS = ("content_parts", "features", "image_data", "video_data", "audio_data")
_VLLM_LOWEST_TEMPERATURE = 0.01


class RequestBody:
    """An HTTP body, the OpenAI SDK's keyword arguments or an engine's `SamplingParams`, seen from one sample."""

    def __init__(self, body: Any, sample_index: int = 0, out_of: int | None = None) -> None:
        """`out_of` is the number of samples in the response, where `sample_index` is only a place among them."""
        self.body, self._out_of = body, out_of
        params = get(body, "sampling_params")
        shared = params[0] if isinstance(params, list) and params else first(params, body)
        self._n = integer(get(shared, "n", 1), "The request's n", minimum=1)
        self._prompt_index = sample_index // self._n
        self._params = self._of_prompt(params, "sampling_params") if isinstance(params, list) else params

    @staticmethod
    def read(request: Any) -> Any:
        """The body of `request`, to be read once and shared by its samples."""
        if isinstance(request, str | bytes | bytearray):
            with located("The request"):
                request = first(*parse_text(request))
        if hasattr(request, "model_dump"):
            request = request.model_dump(exclude_unset=True)
        if isinstance(request, Mapping):
            request = request["body"] if "body" in request and "url" in request else request
            return {**request, **as_mapping(request.get("extra_body"), "extra_body")}
        if request is not None and not (hasattr(request, "temperature") or hasattr(request, "sampling_params")):
            raise ReplayError(f"request must be the body that was sent, or a SamplingParams, not {brief(request)}.")
        return request

    def setting(self, name: str) -> Any:
        return first(get(self._params, name), get(self.body, name))

    def prompt(self) -> Any:
        """The prompt's ids, if it was sent as ids."""
        for key in _PROMPT_KEYS:
            ids = get(self.body, key)
            if isinstance(ids, list | tuple) and ids and isinstance(ids[0], list | tuple | str):
                ids = self._of_prompt(ids, key)
            if ids is not None and not isinstance(ids, str):
                return ids
        return None

    def prompt_embeds(self) -> Any:
        embeds = first(get(self.body, "prompt_embeds"), get(self.body, "input_embeds"))
        if isinstance(embeds, list) and embeds and (isinstance(embeds[0], str | bytes) or np.ndim(embeds[0]) == 2):
            embeds = self._of_prompt(embeds, "prompt_embeds")
        if isinstance(embeds, str | bytes):
            raise ReplayError(
                "The request's prompt_embeds is a pickled tensor, which is never opened here. Put the tensor itself "
                'in the request that you pass to decode: {**request, "prompt_embeds": tensor}.'
            )
        return embeds

    def constraint(self) -> str | None:
        """A field that rules tokens out in a way that no `Sampling` describes."""
        if get(self.setting("response_format"), "type", "text") != "text":
            return "response_format"
        return next((name for name in _CONSTRAINTS if self.setting(name)), None)

    def first_route_row(self, prompt_length: int) -> int | None:
        start = first(self.setting("routed_experts_prompt_start"), self._per_prompt("routed_experts_start_len"))
        if start is None:
            return None
        start = integer(start, "The first route row of the request", minimum=-1)
        if start > prompt_length:
            raise ReplayError(
                f"The request asks for routes from row {start}, but the prompt has {prompt_length} tokens."
            )
        return prompt_length - 1 if start == -1 else start

    def asks_for(self, record: str) -> str | None:
        """The field that asked for "routes" or "support", even if misspelt or misplaced: engines ignore those."""
        if record == "routes" and self.setting("routed_experts_prompt_start"):
            return "routed_experts_prompt_start"
        for level in (self.body, self._params):
            for key, value in level.items() if isinstance(level, Mapping) else ():
                switched_on = value is True or (isinstance(value, list) and value[:1] == [True])
                if switched_on and difflib.get_close_matches(str(key)[:64], [_SWITCHES[record]], cutoff=0.8):
                    return str(key)
        return None

    def sampling(self, fallback: Sampling | None, engine: str, checkpoint_defaults: bool) -> Sampling | None:
        """The request's settings over `fallback`. None if neither settles the temperature."""
        stated = {name: value for name in _SETTINGS if (value := self.setting(name)) is not None}
        if fallback is None and "temperature" not in stated and (self._params is None or checkpoint_defaults):
            return None
        omitted = [name for name in _FROM_CHECKPOINT if name not in stated]
        if fallback is None and omitted and checkpoint_defaults:
            warn_once(
                f"A request leaves out {', '.join(omitted)}, which the server may have taken from the checkpoint's "
                "generation_config.json. They are taken as off. Send every sampling setting, or pass sampling=."
            )
        with located("The request"):
            sampling = replace(fallback or Sampling(), **stated)
        if engine == "vllm" and 0 < sampling.temperature < _VLLM_LOWEST_TEMPERATURE:
            return replace(sampling, temperature=_VLLM_LOWEST_TEMPERATURE)
        return sampling

    def _per_prompt(self, name: str) -> Any:
        value = get(self.body, name)
        return self._of_prompt(value, name) if isinstance(value, list) else value

    def _of_prompt(self, values: list | tuple, name: str) -> Any:
        if len(values) > 1 and self._out_of not in (None, len(values) * self._n):
            raise ReplayError(
                f"The request's {name} asks for {len(values) * self._n} samples, but there are {self._out_of}, so "
                "their prompts are unknown. Pass the whole list of results, or each with a request of its own."
            )
        if self._prompt_index >= len(values):
            raise ReplayError(
                f"The sample belongs to prompt {self._prompt_index}, but the request's {name} has {len(values)} "
                "entries. Is this the request that produced the response?"
            )
        return values[self._prompt_index]


def media_in(body: Any) -> list[Any]:
    """The images, clips and sounds of a request, in whatever form they were sent."""
    messages = get(body, "messages")
    contents = [get(message, "content") for message in messages] if isinstance(messages, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content]
    found = [part for part in parts if str(get(part, "type")).startswith(("image", "video", "audio", "input_audio"))]
    return found + [value for key in _MEDIA_KEYS if (value := get(body, key)) is not None]
