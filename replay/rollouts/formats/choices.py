"""Read one choice of a response from vLLM, prime-rl or SGLang, whichever endpoint gave it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Engine
from replay.rollouts.formats.arrays import counts_from_offsets, unpack
from replay.rollouts.formats.draft import Draft, RequestBody
from replay.rollouts.formats.frameworks import read_compact
from replay.rollouts.formats.gaps import with_gaps
from replay.rollouts.formats.logprobs import (
    Candidates,
    Logprobs,
    read_logprobs,
    read_support,
    sampled_logprobs,
    top_logprobs,
    with_top_logprobs,
)
from replay.rollouts.support import Support
from replay.values import as_list, as_mapping, brief, expect, first, floats, get, integer, integers, token_ids

UNFINISHED = "unfinished"
_OLD_REASONS = {"finish_matched": "stop", "finish_length": "length", "finish_abort": "abort"}
_MASK, _MASK_LOGPROBS, _TOP = "output_token_sampling_mask", "output_token_sampling_logprobs", "output_top_logprobs"
_SGLANG_CHOICE_KEYS = ("meta_info", "matched_stop", "response_token_ids")


def read_choice(response: Mapping, choice: Mapping, request: RequestBody) -> Draft:
    from_sglang = "sglext" in response or get(response.get("metadata"), "weight_version") is not None
    engine: Engine = "sglang" if from_sglang or any(key in choice for key in _SGLANG_CHOICE_KEYS) else "vllm"
    extension = as_mapping(response.get("sglext"), "sglext")
    prompt = first(choice.get("prompt_token_ids"), response.get("prompt_token_ids"), extension.get("input_ids"))
    ids = _completion_ids(choice, extension)
    logprobs = read_logprobs(choice.get("logprobs"), ids)
    if logprobs is not None:
        logprobs = _without_echo(logprobs, first(prompt, request.prompt()), ids, request)
    finish_reason, stop_reason = read_finish(
        choice.get("finish_reason"), first(choice.get("stop_reason"), choice.get("matched_stop"))
    )
    texts = (choice.get("text"), get(choice.get("message"), "content"), choice.get("logprobs"))
    never_began = finish_reason in ("abort", UNFINISHED) and not any(texts)
    ids = first(ids, get(logprobs, "ids"), [] if never_began else None)
    if ids is None:
        cure = how_to_get("token ids", engine)
        raise ReplayError(f"The response has no token ids, and text is never tokenised again. {cure}")
    endpoint = _endpoint(response, choice)
    one_prompt = endpoint != "completions" or len(response["choices"]) == 1
    draft = Draft(
        engine=engine,
        endpoint=f"{endpoint} stream" if response.get("streamed") and endpoint != "generate" else endpoint,
        prompt=prompt,
        prompt_tokens=get(response.get("usage"), "prompt_tokens") if one_prompt else None,
        completion=token_ids(ids, "token_ids"),
        routes=choice.get("routed_experts"),
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        weight_versions=choice.get("weight_versions"),
        media={
            "placeholders": response.get("mm_placeholders"),
            "assistant_tokens_mask": first(choice.get("assistant_tokens_mask"), response.get("assistant_tokens_mask")),
        },
    )
    drops_logprobs = (engine, draft.endpoint) == ("sglang", "chat stream") and finish_reason != "nan"
    if drops_logprobs and logprobs is not None and len(logprobs.values) < len(ids):
        logprobs = read_logprobs(with_gaps(choice, ids, bool(request.setting("no_stop_trim"))), ids)
    _add_logprobs_and_support(draft, choice, logprobs)
    if engine == "sglang":
        _add_sglang_extensions(draft, response, choice, extension)
    return draft


def read_finish(reason: Any, matched: Any = None) -> tuple[Any, Any]:
    """Either engine's finish reason in one spelling, and the stop string or token that matched."""
    if isinstance(reason, Mapping):
        if reason.get("type") is None:
            raise ReplayError(f"The finish reason {brief(reason)} has no type.")
        reason, matched = reason["type"], reason.get("matched")
    if reason in (None, "", "None"):
        return UNFINISHED, None
    if matched == "NaN happened":
        # SGLang sampled an impossible id, replaced it with a stop token and called that a stop.
        return "nan", None
    reason = expect(reason, str, "finish_reason", "a string").strip().lower()
    return next((new for old, new in _OLD_REASONS.items() if reason.startswith(old)), reason), matched


def _endpoint(response: Mapping, choice: Mapping) -> str:
    kind = str(response.get("object"))
    if kind.startswith("chat") or "message" in choice or "delta" in choice:
        return "chat"
    return "completions" if kind == "text_completion" else "generate"


def _completion_ids(choice: Mapping, extension: Mapping) -> Any:
    ids = first(choice.get("token_ids"), choice.get("response_token_ids"))
    per_choice = as_list(extension.get("output_ids"), "sglext.output_ids")
    if ids is None and get(choice, "index", 0) < len(per_choice):
        return per_choice[choice["index"]]
    triples = get(choice.get("meta_info"), "output_token_logprobs")
    return ids if ids is not None or triples is None else _split_triples(triples, "output_token_logprobs")[1]


def _without_echo(logprobs: Logprobs, prompt: Any, ids: Any, request: RequestBody) -> Logprobs:
    """Drop the prompt's entries, which `echo` puts first and which begin with a null."""
    if prompt is None or not (request.setting("echo") or logprobs.values[:1] == [None]):
        return logprobs
    if ids is None:
        echoed = (logprobs.ids or [])[: len(prompt)] == list(prompt)
    else:
        echoed = len(logprobs.values) == len(prompt) + len(ids)
    return logprobs.without_first(len(prompt)) if echoed else logprobs


def _add_logprobs_and_support(draft: Draft, choice: Mapping, logprobs: Logprobs | None) -> None:
    if choice.get("sampling_mask") is not None:
        draft.support = read_support(choice["sampling_mask"])
        # vLLM refuses to start with sampling masks in any other logprobs mode.
        draft.logprob_kind = "processed"
    draft.logprobs = unpack(choice.get("completion_logprobs"), "completion_logprobs", "float32")
    if logprobs is not None and draft.finish_reason != "nan":
        logprobs.check_belong_to(draft.completion)
        draft.logprobs = logprobs.values
    if choice.get("compact_logprobs") is not None:
        draft.logprobs, draft.support = read_compact(choice["compact_logprobs"], draft.completion, draft.support)
    elif logprobs is not None and logprobs.candidates and len(logprobs.candidates) == len(draft.completion):
        draft.support = with_top_logprobs(draft.support, logprobs.candidates, draft.completion, logprobs.uncut)


def _add_sglang_extensions(draft: Draft, response: Mapping, choice: Mapping, extension: Mapping) -> None:
    if extension.get("routed_experts"):
        if len(response["choices"]) > 1:
            raise ReplayError(
                f"sglext holds the routes of one choice, but there are {len(response['choices'])}. Use /generate, or "
                'send "return_meta_info": true on chat, or n = 1.'
            )
        draft.routes = extension["routed_experts"]
    meta = as_mapping(choice.get("meta_info"), "meta_info")
    if read_finish(meta.get("finish_reason"))[0] == "nan":
        draft.finish_reason = "nan"
    draft.routes = first(meta.get("routed_experts") or None, draft.routes)
    draft.prompt_tokens = first(meta.get("prompt_tokens"), draft.prompt_tokens)
    draft.usual_kind, draft.retracted = "tempered", bool(meta.get("num_retractions"))
    if draft.finish_reason == "nan":
        draft.logprobs, draft.support = np.full(len(draft.completion), np.nan), None
    elif len(draft.completion):
        _add_sglang_logprobs(draft, meta)
    _add_weight_versions(draft, meta)
    if choice.get("index") == 0 and not draft.weight_versions:
        _add_weight_versions(draft, as_mapping(response.get("metadata"), "metadata"))


def _add_weight_versions(draft: Draft, meta: Mapping) -> None:
    if meta.get("weight_versions") is not None and len(draft.completion):
        draft.weight_versions = as_list(meta["weight_versions"], "weight_versions")
    elif meta.get("weight_version") is not None and not draft.weight_versions:
        draft.weight_versions = [(meta["weight_version"], 0, len(draft.completion))]
        if meta["weight_version"] != "default":
            warn_once(
                "SGLang reported only each sample's last weight version, so an update in mid-sample goes unseen. "
                "Newer versions report weight_versions."
            )
    prefill = {str(get(span, "version")) for span in as_list(meta.get("prefill_weight_versions"), "Prefill versions")}
    if draft.weight_versions and prefill - {str(get(span, "version")) for span in draft.weight_versions}:
        warn_once(
            "Some prompts were served from a cache that older weights filled, so their routes are stale. "
            "Call /flush_cache after each weight update."
        )


def _add_sglang_logprobs(draft: Draft, meta: Mapping) -> None:
    if meta.get("output_token_logprobs") is not None:
        triples = Logprobs(*_split_triples(meta["output_token_logprobs"], "output_token_logprobs"))
        triples.check_belong_to(draft.completion)
        draft.logprobs = triples.values
    if _add_sglang_support(draft, meta):
        return
    if meta.get("top_p_token_ids") is not None:
        offsets = unpack(meta.get("top_p_token_offsets"), "top_p_token_offsets", "int32")
        counts = counts_from_offsets(offsets, len(draft.completion), "top_p_token_offsets")
        draft.support = Support(unpack(meta["top_p_token_ids"], "top_p_token_ids", "int32"), counts)
        # slime's patch renormalises the sampled logprob over these ids.
        draft.usual_kind = "processed"
    elif candidates := _sglang_candidates(meta):
        draft.support = first(top_logprobs(candidates, max(map(len, candidates))), draft.support)


def _split_triples(triples: Any, name: str) -> tuple[list, list]:
    try:
        return [triple[0] for triple in as_list(triples, name)], [triple[1] for triple in triples or ()]
    except (TypeError, LookupError):
        raise ReplayError(f"{name} must hold [logprob, token id, text] triples, not {brief(triples)}.") from None


def _add_sglang_support(draft: Draft, meta: Mapping) -> bool:
    """Add the support, if there is one. Its logprobs replace `output_token_logprobs`, which ignores truncation."""
    if meta.get(_MASK) is not None:
        logprobs = as_list(meta.get(_MASK_LOGPROBS), _MASK_LOGPROBS) or None
        per_member = logprobs is not None and isinstance(logprobs[0], list | tuple)
        support = Support.from_rows(as_list(meta[_MASK], _MASK), logprobs if per_member else None)
    elif (ids := _flat(meta, f"{_MASK}_flat", "int32")) is not None:
        logprobs = _flat(meta, f"{_MASK_LOGPROBS}_flat", "float32")
        per_member = logprobs is not None and len(logprobs) != len(draft.completion)
        support = Support(ids, _flat(meta, f"{_MASK}_row_lengths", "int32"), logprobs if per_member else None)
    else:
        return False
    if meta.get(f"{_MASK}_length") not in (None, len(support)):
        raise ReplayError(f"{_MASK}_length is {brief(meta[f'{_MASK}_length'])}, but that mask has {len(support)} rows.")
    draft.support = support
    if logprobs is not None:
        draft.logprobs = sampled_logprobs(support, draft.completion) if per_member else logprobs
        draft.logprob_kind = "processed"
    return True


def _flat(meta: Mapping, name: str, dtype: str) -> Any:
    if meta.get(f"{name}_b64") is None:
        return meta.get(name)
    if meta.get(f"{name}_b64_dtype") not in (None, dtype):
        raise ReplayError(f"{name}_b64 must be {dtype}, not {brief(meta[f'{name}_b64_dtype'])}.")
    return unpack(meta[f"{name}_b64"], f"{name}_b64", dtype)


def _sglang_candidates(meta: Mapping) -> Candidates:
    if meta.get(_TOP):
        rows = (_split_triples(row, _TOP) for row in as_list(meta[_TOP], _TOP))
        return [dict(zip(ids, logprobs, strict=True)) for logprobs, ids in rows]
    ids = integers(first(_flat(meta, f"{_TOP}_idx_flat", "int32"), []), f"{_TOP}_idx_flat")
    if not len(ids):
        return []
    logprobs = floats(_flat(meta, f"{_TOP}_val_flat", "float32"), f"{_TOP}_val_flat")
    shape = integers(meta.get(f"{_TOP}_shape"), f"{_TOP}_shape").tolist()
    missing = integer(meta.get(f"{_TOP}_null_prefix") or 0, f"{_TOP}_null_prefix")
    if len(shape) != 2 or min(shape) < 1 or not shape[0] * shape[1] == len(ids) == len(logprobs) or missing > 2**20:
        raise ReplayError(f"{_TOP} has {len(ids)} ids and {len(logprobs)} values for shape {brief(shape)}.")
    flat_rows = zip(ids.reshape(shape).tolist(), logprobs.reshape(shape).tolist(), strict=True)
    return [*[{}] * missing, *(dict(zip(*row, strict=True)) for row in flat_rows)]
