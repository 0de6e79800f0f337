"""`Draft`, which each engine's reader makes of a sample, and how it becomes an `Experience`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Engine, Experience, LogprobKind, as_weight_spans
from replay.rollouts.formats.arrays import ModelShape, read_routes
from replay.rollouts.formats.logprobs import HIGHEST_LOGPROB, check_support
from replay.rollouts.formats.request import RequestBody, media_in
from replay.rollouts.routes import pad_front
from replay.rollouts.support import Support, is_replayed
from replay.sampling import Sampling
from replay.values import brief, first, floats, get, token_ids

UNFINISHED = "unfinished"
# Routes come with the end of a sample, so one that never reached its end may lack them.
CUT_OFF = (UNFINISHED, "abort", "error", "nan")


@dataclass(kw_only=True)
class Draft:
    """One sample, as far as its response tells. The request and the model's config supply the rest.

    Attributes:
        endpoint: samples of one endpoint of one server either all have routes or all lack them.
        checkpoint_defaults: this endpoint fills omitted sampling settings from generation_config.json.
        prompt_tokens: the engine's own count of the prompt, to check ids that come from the request.
        routes: still encoded.
        logprob_kind: set where the payload proves it. `usual_kind` is the engine's default, which a user can overrule.
        extras: further `Experience` fields, passed on as they are.
    """

    engine: Engine
    endpoint: str
    completion: np.ndarray
    checkpoint_defaults: bool = False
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
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def cut_off(self) -> bool:
        return not len(self.completion) or self.finish_reason in CUT_OFF


def to_experience(
    draft: Draft, request: RequestBody, model: ModelShape, fallback: Sampling | None, stated_kind: LogprobKind | None
) -> Experience:
    """Put `draft` together with its request, and check what holds for every engine."""
    embeds = request.prompt_embeds()
    prompt = _prompt(draft, request, embeds)
    _check_got_what_was_asked(draft, request)
    if is_replayed(draft.support):
        check_support(draft.support, draft.completion)
    sampling = request.sampling(fallback, draft.engine, draft.checkpoint_defaults)
    # Everything here is an array or a list, which an Experience takes as well as a tensor.
    fields: dict[str, Any] = {
        "tokens": np.concatenate([prompt, draft.completion]),
        "prompt_length": len(prompt),
        "logprobs": _logprobs(draft),
        "routed_experts": _routes(draft, request, len(prompt), model),
        "action_mask": _action_mask(draft),
        "support": draft.support,
        "sampling": sampling,
        "logprob_kind": _kind(draft, sampling, stated_kind),
        "finish_reason": draft.finish_reason,
        "stop_reason": draft.stop_reason,
        "weight_versions": draft.weight_versions,
        "engine": draft.engine,
        "prompt_embeds": embeds,
        **_media(draft, request),
    }
    experience = Experience(**fields)
    _warn_of_gaps(experience, request)
    return experience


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


def _kind(draft: Draft, sampling: Sampling | None, stated: LogprobKind | None) -> LogprobKind | None:
    if draft.logprob_kind is not None and stated not in (None, draft.logprob_kind):
        warn_once(f"logprob_kind={stated!r} is ignored for samples with a sampling mask, which proves them processed.")
    return draft.logprob_kind or stated or draft.usual_kind or settle_kind(sampling)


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


def _check_got_what_was_asked(draft: Draft, request: RequestBody) -> None:
    for record, present in (("routes", draft.routes is not None), ("support", is_replayed(draft.support))):
        if not present and not draft.cut_off and (field := request.asks_for(record)):
            cure = how_to_get(record, draft.engine)
            raise ReplayError(f"The request sets {brief(field)}, but the response has no {record}. {cure}")


def _logprobs(draft: Draft) -> np.ndarray:
    if draft.logprobs is None and len(draft.completion):
        raise ReplayError(f"The response has no logprobs. {how_to_get('logprobs', draft.engine)}")
    logprobs = floats(first(draft.logprobs, []), "logprobs")
    positive = np.isfinite(logprobs) & (logprobs > HIGHEST_LOGPROB)
    if positive.any():
        raise ReplayError(
            f"Completion token {positive.argmax()} has the logprob {logprobs[positive.argmax()]:.4g}, above 0. "
            "These may be logits: start vLLM with --logprobs-mode processed_logprobs."
        )
    return logprobs


def _action_mask(draft: Draft) -> np.ndarray | None:
    if draft.finish_reason not in ("nan", "error"):
        return None
    warn_once(f"The engine failed on some samples (finish_reason={draft.finish_reason!r}). They carry no loss.")
    return np.zeros(len(draft.completion), bool)


def _routes(draft: Draft, request: RequestBody, prompt_length: int, model: ModelShape) -> np.ndarray | None:
    if draft.routes is None or not len(draft.completion):
        return None
    num_tokens = prompt_length + len(draft.completion)
    routes = read_routes(draft.routes, prompt_length, num_tokens, request.first_route_row(prompt_length), model)
    spans = as_weight_spans(draft.weight_versions, len(draft.completion)) if draft.retracted else ()
    if len({span.version for span in spans}) < 2:
        return routes
    warn_once(
        "SGLang recomputed some samples after a weight update, so their earlier routes belong to other weights than "
        "their logprobs. Those rows count as not recorded. Pause with mode abort or in_place instead of retract."
    )
    recomputed = prompt_length + spans[-1].start - 1
    return pad_front(routes[recomputed:], recomputed)


def _media(draft: Draft, request: RequestBody) -> dict[str, Any]:
    """The fields about media. Engines send no pixels back, so the caller puts the tensors in the request."""
    sent = {
        "placeholders": get(get(request.body, "features"), "mm_placeholders"),
        "multi_modal_inputs": get(request.body, "multi_modal_inputs"),
        "is_token_ids": first(get(request.body, "is_token_ids"), get(request.body, "prompt_is_token_ids")),
        "assistant_tokens_mask": get(request.body, "assistant_tokens_mask"),
    }
    return {name: first(draft.extras.get(name), value) for name, value in sent.items()}
