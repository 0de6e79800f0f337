"""Put a sample together with its request, and check what holds for every engine."""

from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Experience, LogprobKind
from replay.rollouts.formats import members
from replay.rollouts.formats.request import Request, media_in
from replay.rollouts.formats.routes import ModelShape, read_routes
from replay.rollouts.formats.sample import Sample
from replay.rollouts.routes import pad_front
from replay.rollouts.spans import as_weight_spans
from replay.sampling import Sampling
from replay.values import brief, first, floats, get, token_ids


def complete(
    sample: Sample, request: Request, model: ModelShape, fallback: Sampling | None, stated_kind: LogprobKind | None
) -> Experience:
    embeds = request.prompt_embeds()
    prompt = _prompt(sample, request, embeds)
    _check_got_what_was_asked(sample, request)
    if sample.support is not None and sample.support.replayed:
        members.check_mask(sample.support, sample.completion)
    sampling = request.sampling(sample, fallback)
    # Everything here is an array or a list, which an Experience takes as well as a tensor.
    fields: dict[str, Any] = {
        "tokens": np.concatenate([prompt, sample.completion]),
        "prompt_length": len(prompt),
        "logprobs": _logprobs(sample),
        "routed_experts": _routes(sample, request, len(prompt), model),
        "action_mask": _action_mask(sample),
        "support": sample.support,
        "sampling": sampling,
        "logprob_kind": _kind(sample, sampling, stated_kind),
        "finish_reason": sample.finish_reason,
        "stop_reason": sample.stop_reason,
        "weight_versions": sample.weight_versions,
        "engine": sample.engine,
        "prompt_embeds": embeds,
        **_media(sample, request),
    }
    experience = Experience(**fields)
    _warn_of_gaps(experience, request)
    return experience


def _warn_of_gaps(experience: Experience, request: Request) -> None:
    if experience.unusable_logprobs:
        warn_once(
            "Some sampled tokens have a null, NaN, infinite or -9999 logprob. They are masked out and counted in "
            "Experience.unusable_logprobs."
        )
    has_mask = experience.support is not None and experience.support.replayed
    if experience.completion_length and not has_mask and (field := request.constraint()):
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
    """Where the sampler changed nothing, all kinds of logprob are the same."""
    return "processed" if sampling == Sampling() else None


def _kind(sample: Sample, sampling: Sampling | None, stated: LogprobKind | None) -> LogprobKind | None:
    if sample.logprob_kind is not None and stated not in (None, sample.logprob_kind):
        warn_once(f"logprob_kind={stated!r} is ignored for samples with a sampling mask, which proves them processed.")
    return sample.logprob_kind or stated or sample.usual_kind or settle_kind(sampling)


def _prompt(sample: Sample, request: Request, embeds: Any) -> np.ndarray:
    sent = request.prompt()
    ids = first(sample.prompt, sent, None if embeds is None else [0] * len(embeds))
    if ids is None:
        raise ReplayError(f"The prompt's token ids are unknown. {how_to_get('prompt ids', sample.engine)}")
    prompt = token_ids(ids, "The prompt")
    if not len(prompt):
        raise ReplayError("The prompt is empty, so nothing predicts the first completion token.")
    if sample.prompt is not None and embeds is None:
        _check_returned_prompt(prompt, sent, sample)
    # The number of route rows is a check of its own.
    if sample.routes is None and sample.prompt_tokens not in (None, 0, len(prompt)):
        raise ReplayError(
            f"The engine counted {brief(sample.prompt_tokens)} prompt tokens, but there are {len(prompt)} prompt ids. "
            "The request is another response's, the engine shortened the prompt or expanded media in it, or the model "
            f"is an encoder-decoder, which cannot be replayed. {how_to_get('prompt ids', sample.engine)}"
        )
    return prompt


def _check_returned_prompt(prompt: np.ndarray, sent: Any, sample: Sample) -> None:
    if sent is not None:
        # Expanded media and truncation change the length. There the engine's ids are the ones that it ran.
        sent = token_ids(sent, "The request's prompt")
        if len(sent) == len(prompt) and (sent != prompt).any():
            raise ReplayError(
                f"The response's prompt differs from the request's at position {(sent != prompt).argmax()}. "
                "Is this the request that produced the response?"
            )
    elif len(prompt) > 1 and sample.engine == "vllm" and not prompt.any():
        raise ReplayError(
            "The prompt ids are all 0, which is how vLLM reports a prompt of embeddings. "
            'Pass them with the request, as "prompt_embeds".'
        )
    elif len(prompt) > 1 and sample.engine == "sglang" and (prompt == 1).all():
        warn_once('Some prompts are all 1s, as SGLang reports embeddings. If so, pass the request with "input_embeds".')


def _check_got_what_was_asked(sample: Sample, request: Request) -> None:
    has_mask = sample.support is not None and sample.support.replayed
    for record, present in (("routes", sample.routes is not None), ("support", has_mask)):
        if not present and not sample.cut_off and (field := request.asks_for(record)):
            cure = how_to_get(record, sample.engine)
            raise ReplayError(f"The request sets {brief(field)}, but the response has no {record}. {cure}")


def _logprobs(sample: Sample) -> np.ndarray:
    if sample.logprobs is None and len(sample.completion):
        raise ReplayError(f"The response has no logprobs. {how_to_get('logprobs', sample.engine)}")
    logprobs = floats(first(sample.logprobs, []), "logprobs")
    positive = np.isfinite(logprobs) & (logprobs > members.HIGHEST_LOGPROB)
    if positive.any():
        raise ReplayError(
            f"Completion token {positive.argmax()} has the logprob {logprobs[positive.argmax()]:.4g}, above 0. "
            "These may be logits: start vLLM with --logprobs-mode processed_logprobs."
        )
    return logprobs


def _action_mask(sample: Sample) -> np.ndarray | None:
    if sample.finish_reason not in ("nan", "error"):
        return None
    warn_once(f"The engine failed on some samples (finish_reason={sample.finish_reason!r}). They carry no loss.")
    return np.zeros(len(sample.completion), bool)


def _routes(sample: Sample, request: Request, prompt_length: int, model: ModelShape) -> np.ndarray | None:
    if sample.routes is None or not len(sample.completion):
        return None
    num_tokens = prompt_length + len(sample.completion)
    routes = read_routes(sample.routes, prompt_length, num_tokens, request.first_route_row(prompt_length), model)
    spans = as_weight_spans(sample.weight_versions, len(sample.completion)) if sample.retracted else ()
    if len({span.version for span in spans}) < 2:
        return routes
    warn_once(
        "SGLang recomputed some samples after a weight update, so their earlier routes belong to other weights than "
        "their logprobs. Those rows count as not recorded. Pause with mode abort or in_place instead of retract."
    )
    recomputed = prompt_length + spans[-1].start - 1
    return pad_front(routes[recomputed:], recomputed)


def _media(sample: Sample, request: Request) -> dict[str, Any]:
    """Pixels never come back from an engine, so the caller puts the processor's tensors in the request."""
    sent = {
        "placeholders": get(get(request.body, "features"), "mm_placeholders"),
        "multi_modal_inputs": get(request.body, "multi_modal_inputs"),
        "is_token_ids": first(get(request.body, "is_token_ids"), get(request.body, "prompt_is_token_ids")),
        "assistant_tokens_mask": get(request.body, "assistant_tokens_mask"),
    }
    return {name: first(sample.extras.get(name), value) for name, value in sent.items()}
