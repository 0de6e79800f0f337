"""Make an `Experience` from its two halves: a `Draft` of what the response says, and the request."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Engine, Experience, LogprobKind
from replay.rollouts.formats.arrays import ModelShape, read_routes
from replay.rollouts.formats.logprobs import check_not_positive, check_support
from replay.rollouts.formats.text import parse_text
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import Support, is_replayed
from replay.sampling import Sampling
from replay.values import as_mapping, brief, first, floats, get, integer, located, token_ids

_SETTINGS = tuple(setting.name for setting in fields(Sampling))
_FROM_CHECKPOINT = ("top_k", "top_p", "min_p", "repetition_penalty")
_PROMPT_KEYS = ("token_ids", "input_ids", "prompt_token_ids", "prompt_ids", "prompt")
_SWITCHES = {"routes": "return_routed_experts", "support": "return_sampling_mask"}
_CONSTRAINTS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("json_schema", "regex", "ebnf", "allowed_token_ids", "bad_words", "min_tokens", "min_new_tokens"),
)
_MEDIA_KEYS = ("content_parts", "features", "image_data", "video_data", "audio_data")
_VLLM_LOWEST_TEMPERATURE = 0.01


@dataclass(kw_only=True)
class Draft:
    """One sample, as far as its response tells. The request and the model's config supply the rest.

    Attributes:
        endpoint: samples of one endpoint of one server either all have routes or all lack them.
        prompt_tokens: the engine's own count of the prompt, to check ids that come from the request.
        routes: still encoded.
        logprob_kind: set where the payload proves it. `usual_kind` is the engine's default, which a user can overrule.
        retracted: SGLang computed the routes again in mid-sample.
        media: `Experience` fields that the request supplies if the response does not.
    """

    engine: Engine
    endpoint: str
    completion: np.ndarray
    prompt: Any = None
    prompt_tokens: Any = None
    logprobs: Any = None
    support: Support | None = None
    routes: Any = None
    logprob_kind: LogprobKind | None = None
    usual_kind: LogprobKind | None = None
    finish_reason: Any = None
    stop_reason: Any = None
    weight_versions: Any = None
    retracted: bool = False
    media: dict[str, Any] = field(default_factory=dict)


class RequestBody:
    """An HTTP body, the OpenAI SDK's keyword arguments or an engine's `SamplingParams`, seen from one sample."""

    def __init__(self, body: Any, index: int | None, place: int, samples: int) -> None:
        """A sample without an `index` is known by its `place` in the response, which holds only if none is missing."""
        self.body, self._out_of = body, samples if index is None else None
        params = get(body, "sampling_params")
        shared = params[0] if isinstance(params, list) and params else first(params, body)
        self._n = integer(get(shared, "n", 1), "The request's n", minimum=1)
        self._prompt_index = first(index, place) // self._n
        self._params = self._of_prompt(params, "sampling_params")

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

    def media(self) -> dict[str, Any]:
        """`Experience`'s fields about media. Engines send no pixels back, so the caller puts them in the request."""
        embeds = first(get(self.body, "prompt_embeds"), get(self.body, "input_embeds"))
        if isinstance(embeds, list) and embeds and (isinstance(embeds[0], str | bytes) or np.ndim(embeds[0]) == 2):
            embeds = self._of_prompt(embeds, "prompt_embeds")
        if isinstance(embeds, str | bytes):
            raise ReplayError(
                "The request's prompt_embeds is a pickled tensor, which is never opened here. Put the tensor itself "
                'in the request that you pass to decode: {**request, "prompt_embeds": tensor}.'
            )
        return {
            "prompt_embeds": embeds,
            "placeholders": get(get(self.body, "features"), "mm_placeholders"),
            "is_token_ids": first(get(self.body, "is_token_ids"), get(self.body, "prompt_is_token_ids")),
            **{name: get(self.body, name) for name in ("multi_modal_inputs", "assistant_tokens_mask")},
        }

    def constraint(self) -> str | None:
        """A field that rules tokens out in a way that no `Sampling` describes."""
        if get(self.setting("response_format"), "type", "text") != "text":
            return "response_format"
        return next((name for name in _CONSTRAINTS if self.setting(name)), None)

    def first_route_row(self, prompt_length: int) -> int | None:
        from_sglang = self._of_prompt(get(self.body, "routed_experts_start_len"), "routed_experts_start_len")
        start = first(self.setting("routed_experts_prompt_start"), from_sglang)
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

    def sampling(self, fallback: Sampling | None, engine: str, endpoint: str) -> Sampling | None:
        """The request's settings over `fallback`. None if neither settles the temperature."""
        checkpoint_defaults = endpoint.startswith(("chat", "completions") if engine == "vllm" else "chat")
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

    def _of_prompt(self, values: Any, name: str) -> Any:
        """This sample's entry, if `values` lists one per prompt."""
        if not isinstance(values, list | tuple):
            return values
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


def to_experience(
    draft: Draft, request: RequestBody, model: ModelShape, fallback: Sampling | None, stated_kind: LogprobKind | None
) -> Experience:
    """Put `draft` together with its request, and check what holds for every engine."""
    media = {name: first(draft.media.get(name), sent) for name, sent in request.media().items()}
    prompt = _prompt(draft, request, media["prompt_embeds"])
    tokens, routes, action_mask = np.concatenate([prompt, draft.completion]), None, None
    if is_replayed(draft.support):
        check_support(draft.support, draft.completion)
    if draft.routes is not None and len(draft.completion):
        routes = read_routes(draft.routes, len(prompt), len(tokens), request.first_route_row(len(prompt)), model)
    if draft.finish_reason in ("nan", "error"):
        warn_once(f"The engine failed on some samples (finish_reason={draft.finish_reason!r}). They carry no loss.")
        action_mask = np.zeros(len(draft.completion), bool)
    if draft.logprob_kind is not None and stated_kind not in (None, draft.logprob_kind):
        warn_once(f"logprob_kind={stated_kind!r} is ignored for samples with a sampling mask, which are processed.")
    sampling = request.sampling(fallback, draft.engine, draft.endpoint)
    # An Experience takes arrays as well as the tensors that its annotations name.
    arrays: Any = {"tokens": tokens, "logprobs": _logprobs(draft), "routed_experts": routes, "action_mask": action_mask}
    experience = Experience(
        prompt_length=len(prompt),
        support=draft.support,
        sampling=sampling,
        logprob_kind=draft.logprob_kind or stated_kind or draft.usual_kind or settle_kind(sampling),
        finish_reason=draft.finish_reason,
        stop_reason=draft.stop_reason,
        weight_versions=draft.weight_versions,
        engine=draft.engine,
        **arrays,
        **media,
    )
    _warn_of_gaps(experience, request)
    return _without_recomputed_routes(experience) if draft.retracted else experience


def _without_recomputed_routes(experience: Experience) -> Experience:
    if experience.routed_experts is None or len({span.version for span in experience.weight_versions}) < 2:
        return experience
    warn_once(
        "SGLang recomputed some samples after a weight update, so their earlier routes belong to other weights than "
        "their logprobs. Those rows count as not recorded. Pause with mode abort or in_place instead of retract."
    )
    routes = experience.routed_experts.clone()
    routes[: experience.prompt_length + experience.weight_versions[-1].start - 1] = NOT_RECORDED
    return replace(experience, routed_experts=routes)


def _warn_of_gaps(experience: Experience, request: RequestBody) -> None:
    if experience.unusable_logprobs:
        warn_once(
            "Some sampled tokens have a null, NaN, infinite or -9999 logprob. They are masked out and counted in "
            "Experience.unusable_logprobs."
        )
    if experience.completion_length and not is_replayed(experience.support) and (field := request.constraint()):
        warn_once(
            f"A request sets {field}, which rules tokens out, but no sampling mask says which. The trainer's softmax "
            f"will include them, which biases importance ratios. {how_to_get('support', experience.engine)}"
        )
    # `score` refuses placeholders without tensors, but most endpoints report none.
    if experience.multi_modal_inputs is None and experience.placeholders is None and media_in(request.body):
        warn_once(
            "A request holds media, but engines send no pixels back, so the trainer would see only placeholder ids. "
            "Add the processor's tensors to the request, as multi_modal_inputs."
        )


def settle_kind(sampling: Sampling | None) -> LogprobKind | None:
    """The kind of logprob that `sampling` implies: where the sampler changed nothing, all kinds are the same."""
    return "processed" if sampling == Sampling() else None


def _prompt(draft: Draft, request: RequestBody, embeds: Any) -> np.ndarray:
    sent = request.prompt()
    ids = first(draft.prompt, sent, None if embeds is None else [0] * len(embeds))
    if ids is None:
        raise ReplayError(f"The prompt's token ids are unknown. {how_to_get('prompt ids', draft.engine)}")
    prompt = token_ids(ids, "The prompt")
    if not len(prompt):
        raise ReplayError("The prompt is empty, so nothing predicts the first completion token.")
    if draft.prompt is not None and embeds is None:
        _check_returned_prompt(prompt, sent, draft)
    # The number of route rows is a check of its own.
    if draft.routes is None and draft.prompt_tokens not in (None, 0, len(prompt)):
        raise ReplayError(
            f"The engine counted {brief(draft.prompt_tokens)} prompt tokens, but there are {len(prompt)} prompt ids. "
            "The request is another response's, the engine shortened the prompt or expanded media in it, or the model "
            f"is an encoder-decoder, which cannot be replayed. {how_to_get('prompt ids', draft.engine)}"
        )
    return prompt


def _check_returned_prompt(prompt: np.ndarray, sent: Any, draft: Draft) -> None:
    if sent is not None:
        # Expanded media and truncation change the length. There the engine's ids are the ones that it ran.
        sent = token_ids(sent, "The request's prompt")
        if len(sent) == len(prompt) and (sent != prompt).any():
            raise ReplayError(
                f"The response's prompt differs from the request's at position {(sent != prompt).argmax()}. "
                "Is this the request that produced the response?"
            )
    elif len(prompt) > 1 and draft.engine == "vllm" and not prompt.any():
        raise ReplayError(
            "The prompt ids are all 0, which is how vLLM reports a prompt of embeddings. "
            'Pass them with the request, as "prompt_embeds".'
        )
    elif len(prompt) > 1 and draft.engine == "sglang" and (prompt == 1).all():
        warn_once('Some prompts are all 1s, as SGLang reports embeddings. If so, pass the request with "input_embeds".')


def _logprobs(draft: Draft) -> np.ndarray:
    if draft.logprobs is None and len(draft.completion):
        raise ReplayError(f"The response has no logprobs. {how_to_get('logprobs', draft.engine)}")
    logprobs = floats(first(draft.logprobs, []), "logprobs")
    check_not_positive(logprobs, "These may be logits: start vLLM with --logprobs-mode processed_logprobs.")
    return logprobs
