"""SGLang's `meta_info`, from /generate, the offline engine or a chat choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.errors import ReplayError, warn_once
from replay.rollouts.formats import members
from replay.rollouts.formats.arrays import unpack
from replay.rollouts.formats.logprobs import Logprobs
from replay.rollouts.formats.sample import UNFINISHED, Sample
from replay.rollouts.support import Support
from replay.values import as_list, as_mapping, brief, first, floats, get, integer, integers, token_ids

_OLD_REASONS = {"finish_matched": "stop", "finish_length": "length", "finish_abort": "abort"}
_MASK, _MASK_LOGPROBS = "output_token_sampling_mask", "output_token_sampling_logprobs"


def read_item(item: Mapping) -> Sample:
    """One result of /generate or `Engine.generate`."""
    meta = as_mapping(item["meta_info"], "meta_info")
    ids = first(item.get("output_ids"), get(_triples(meta), "ids"))
    finish_reason, stop_reason = read_finish(meta.get("finish_reason"))
    if ids is None and finish_reason != "abort":
        raise ReplayError(
            'The response has no token ids, and text is never tokenised again. Send "return_logprob": true.'
        )
    sample = Sample(
        engine="sglang",
        endpoint="generate",
        completion=token_ids(first(ids, []), "output_ids"),
        prompt=item.get("prompt_token_ids"),
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        extras={"assistant_tokens_mask": item.get("assistant_tokens_mask")},
    )
    add_meta_info(sample, meta)
    return sample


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


def add_meta_info(sample: Sample, meta: Mapping) -> None:
    sample.usual_kind = "tempered"
    sample.prompt_tokens = first(meta.get("prompt_tokens"), sample.prompt_tokens)
    sample.routes = first(meta.get("routed_experts") or None, sample.routes)
    sample.retracted = bool(meta.get("num_retractions"))
    add_weight_versions(sample, meta)
    if sample.finish_reason == "nan":
        sample.logprobs, sample.support = np.full(len(sample.completion), np.nan), None
    elif len(sample.completion):
        _add_logprobs(sample, meta)


def add_weight_versions(sample: Sample, meta: Mapping) -> None:
    if meta.get("weight_versions") is not None and len(sample.completion):
        sample.weight_versions = as_list(meta["weight_versions"], "weight_versions")
    elif meta.get("weight_version") is not None and not sample.weight_versions:
        sample.weight_versions = [(meta["weight_version"], 0, len(sample.completion))]
        if meta["weight_version"] != "default":
            warn_once(
                "SGLang reported only each sample's last weight version, so an update in mid-sample goes unseen. "
                "Newer versions report weight_versions."
            )
    prefill = {str(get(span, "version")) for span in as_list(meta.get("prefill_weight_versions"), "Prefill versions")}
    if sample.weight_versions and prefill - {str(get(span, "version")) for span in sample.weight_versions}:
        warn_once(
            "Some prompts were served from a cache that older weights filled, so their routes are stale. "
            "Call /flush_cache after each weight update."
        )


def _add_logprobs(sample: Sample, meta: Mapping) -> None:
    if (triples := _triples(meta)) is not None:
        triples.check_belong_to(sample.completion)
        sample.logprobs = triples.values
    if _add_mask(sample, meta):
        return
    if meta.get("top_p_token_ids") is not None:
        sample.support = _slime_mask(meta, len(sample.completion))
        # slime's patch renormalises the sampled logprob over these ids.
        sample.usual_kind = "processed"
    elif (head := _head(meta)) is not None:
        sample.support = head


def _triples(meta: Mapping) -> Logprobs | None:
    if meta.get("output_token_logprobs") is None:
        return None
    return Logprobs(*_split(meta["output_token_logprobs"], "output_token_logprobs"))


def _split(triples: Any, name: str) -> tuple[list, list]:
    try:
        return [triple[0] for triple in as_list(triples, name)], [triple[1] for triple in triples or ()]
    except (TypeError, LookupError):
        raise ReplayError(f"{name} must hold [logprob, token id, text] triples, not {brief(triples)}.") from None


def _add_mask(sample: Sample, meta: Mapping) -> bool:
    """The mask's own logprobs are the ones the tokens were drawn with; `output_token_logprobs` ignores truncation."""
    if meta.get(_MASK) is not None:
        logprobs = as_list(meta.get(_MASK_LOGPROBS), _MASK_LOGPROBS) or None
        per_member = logprobs is not None and isinstance(logprobs[0], list | tuple)
        mask = Support.from_rows(as_list(meta[_MASK], _MASK), logprobs if per_member else None)
    elif (ids := _flat(meta, f"{_MASK}_flat", "int32")) is not None:
        logprobs = _flat(meta, f"{_MASK_LOGPROBS}_flat", "float32")
        per_member = logprobs is not None and len(logprobs) != len(sample.completion)
        mask = Support(ids, _flat(meta, f"{_MASK}_row_lengths", "int32"), logprobs if per_member else None)
    else:
        return False
    if meta.get(f"{_MASK}_length") not in (None, len(mask)):
        raise ReplayError(f"{_MASK}_length is {brief(meta[f'{_MASK}_length'])}, but the mask has {len(mask)} rows.")
    sample.support = mask
    if logprobs is not None:
        sample.logprobs = members.sampled_logprobs(mask, sample.completion) if per_member else logprobs
        sample.logprob_kind = "processed"
    return True


def _flat(meta: Mapping, name: str, dtype: str) -> Any:
    if meta.get(f"{name}_b64") is None:
        return meta.get(name)
    if meta.get(f"{name}_b64_dtype") not in (None, dtype):
        raise ReplayError(f"{name}_b64 must be {dtype}, not {brief(meta[f'{name}_b64_dtype'])}.")
    return unpack(meta[f"{name}_b64"], f"{name}_b64", dtype)


def _slime_mask(meta: Mapping, rows: int) -> Support:
    offsets = unpack(meta.get("top_p_token_offsets"), "top_p_token_offsets", "int32")
    counts = members.counts_from_offsets(offsets, rows, "top_p_token_offsets")
    return Support(unpack(meta["top_p_token_ids"], "top_p_token_ids", "int32"), counts)


def _head(meta: Mapping) -> Support | None:
    candidates: members.Candidates
    if meta.get("output_top_logprobs"):
        rows = (_split(row, "output_top_logprobs") for row in as_list(meta["output_top_logprobs"], "Top logprobs"))
        candidates = [dict(zip(ids, logprobs, strict=True)) for logprobs, ids in rows]
    elif (ids := _flat(meta, "output_top_logprobs_idx_flat", "int32")) is not None:
        candidates = _flat_candidates(meta, integers(ids, "output_top_logprobs_idx_flat"))
    else:
        return None
    return members.head_of(candidates, max(map(len, candidates), default=0))


def _flat_candidates(meta: Mapping, ids: np.ndarray) -> members.Candidates:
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
    candidates: members.Candidates = [{}] * missing
    return candidates + [dict(zip(*row, strict=True)) for row in rows]
