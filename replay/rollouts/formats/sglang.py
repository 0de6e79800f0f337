"""SGLang's `meta_info`, from /generate, the offline engine or a chat choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.formats.arrays import unpack
from replay.rollouts.formats.draft import UNFINISHED, Draft
from replay.rollouts.formats.logprobs import Candidates, Logprobs, counts_from_offsets, sampled_logprobs, top_logprobs
from replay.rollouts.support import Support
from replay.values import as_list, as_mapping, brief, first, floats, get, integer, integers, token_ids

_OLD_REASONS = {"finish_matched": "stop", "finish_length": "length", "finish_abort": "abort"}
_MASK, _MASK_LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"


def read_item(item: Mapping) -> Draft:
    """One result of /generate or `Engine.generate`."""
    meta = as_mapping(item["meta_info"], "meta_info")
    ids = first(item.get("output_ids"), get(_triples(meta), "ids"))
    finish_reason, stop_reason = read_finish(meta.get("finish_reason"))
    if ids is None and finish_reason != "abort":
        raise ReplayError(
            'The response has no token ids, and text is never tokenised again. Send "return_logprob": true.'
        )
    draft = Draft(
        engine="sglang",
        endpoint="generate",
        completion=token_ids(first(ids, []), "output_ids"),
        prompt=item.get("prompt_token_ids"),
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        extras={"assistant_tokens_mask": item.get("assistant_tokens_mask")},
    )
    add_meta_info(draft, meta)
    return draft


def read_finish(reason: Any, matched: Any = None) -> tuple[Any, Any]:
    """The finish reason and what matched."""
    if isinstance(reason, Mapping):
        if reason.get("type") is None:
            raise ReplayError(f"The finish reason {brief(reason)} has no type.")
        reason, matched = reason["type"], reason.get("matched")
    if reason in (None, "", "None"):
        return UNFINISHED, None
    if matched == "NaN happened":
        # SGLang sampled an impossible id, replaced it with a stop token and called that a stop.
        return "nan", None
    if not isinstance(reason, str):
        raise ReplayError(f"finish_reason must be a string, not {brief(reason)}.")
    reason = reason.strip().lower()
    return next((new for old, new in _OLD_REASONS.items() if reason.startswith(old)), reason), matched


def add_meta_info(draft: Draft, meta: Mapping) -> None:
    draft.usual_kind = "tempered"
    draft.prompt_tokens = first(meta.get("prompt_tokens"), draft.prompt_tokens)
    draft.routes = first(meta.get("routed_experts") or None, draft.routes)
    draft.retracted = bool(meta.get("num_retractions"))
    add_weight_versions(draft, meta)
    if draft.finish_reason == "nan":
        draft.logprobs, draft.support = np.full(len(draft.completion), np.nan), None
    elif len(draft.completion):
        _add_logprobs(draft, meta)


def add_weight_versions(draft: Draft, meta: Mapping) -> None:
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


def _add_logprobs(draft: Draft, meta: Mapping) -> None:
    if (triples := _triples(meta)) is not None:
        triples.check_belong_to(draft.completion)
        draft.logprobs = triples.values
    if _add_support(draft, meta):
        return
    if meta.get("top_p_token_ids") is not None:
        draft.support = _slime_support(meta, len(draft.completion))
        # slime's patch renormalises the sampled logprob over these ids.
        draft.usual_kind = "processed"
    elif (top := _read_top_logprobs(meta)) is not None:
        draft.support = top


def _triples(meta: Mapping) -> Logprobs | None:
    if meta.get("output_token_logprobs") is None:
        return None
    return Logprobs(*_split(meta["output_token_logprobs"], "output_token_logprobs"))


def _split(triples: Any, name: str) -> tuple[list, list]:
    try:
        return [triple[0] for triple in as_list(triples, name)], [triple[1] for triple in triples or ()]
    except (TypeError, LookupError):
        raise ReplayError(f"{name} must hold [logprob, token id, text] triples, not {brief(triples)}.") from None


def _add_support(draft: Draft, meta: Mapping) -> bool:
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


def _slime_support(meta: Mapping, rows: int) -> Support:
    offsets = unpack(meta.get("top_p_token_offsets"), "top_p_token_offsets", "int32")
    counts = counts_from_offsets(offsets, rows, "top_p_token_offsets")
    return Support(unpack(meta["top_p_token_ids"], "top_p_token_ids", "int32"), counts)


def _read_top_logprobs(meta: Mapping) -> Support | None:
    candidates: Candidates
    if meta.get("output_top_logprobs"):
        rows = (_split(row, "output_top_logprobs") for row in as_list(meta["output_top_logprobs"], "Top logprobs"))
        candidates = [dict(zip(ids, logprobs, strict=True)) for logprobs, ids in rows]
    elif (ids := _flat(meta, "output_top_logprobs_idx_flat", "int32")) is not None:
        candidates = _flat_candidates(meta, integers(ids, "output_top_logprobs_idx_flat"))
    else:
        return None
    return top_logprobs(candidates, max(map(len, candidates), default=0))


def _flat_candidates(meta: Mapping, ids: np.ndarray) -> Candidates:
    logprobs = floats(_flat(meta, "output_top_logprobs_val_flat", "float32"), "output_top_logprobs_val_flat")
    shape = integers(meta.get("output_top_logprobs_shape"), "output_top_logprobs_shape").tolist()
    missing = integer(meta.get("output_top_logprobs_null_prefix") or 0, "output_top_logprobs_null_prefix")
    if not len(ids):
        return []
    if len(shape) != 2 or min(shape) < 1 or not shape[0] * shape[1] == len(ids) == len(logprobs) or missing > 2**20:
        raise ReplayError(
            f"The flat top logprobs hold {len(ids)} ids and {len(logprobs)} values for shape {brief(shape)}."
        )
    rows = zip(ids.reshape(shape).tolist(), logprobs.reshape(shape).tolist(), strict=True)
    candidates: Candidates = [{}] * missing
    return candidates + [dict(zip(*row, strict=True)) for row in rows]
