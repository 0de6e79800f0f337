"""prime-rl's `compact_logprobs`, and the result dict of the `renderers` client."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError
from replay.rollouts.formats import members
from replay.rollouts.formats.arrays import from_base64, from_bytes, unpack
from replay.rollouts.formats.sample import Sample
from replay.rollouts.support import Support
from replay.values import any_tensor, as_mapping, brief, first, get, integer, token_ids

_COMPACT_FORMAT = "u32-f32-le-v1"
_COMPACT_HIGHEST_LOGPROB = 1e-6
# The client asks for two candidates more than the head it wants: one that the sampled token may displace, and one
# that shows a tie across the cut.
_SPARE_CANDIDATES = 2


def read_compact(compact: Any, completion: np.ndarray, mask: Support | None) -> tuple[Any, Support | None]:
    """The sampled tokens' logprobs, and the mask with its members' logprobs or else a head."""
    compact = as_mapping(compact, "compact_logprobs")
    if compact.get("format") != _COMPACT_FORMAT:
        raise ReplayError(f"compact_logprobs has format {brief(compact.get('format'))}, not {_COMPACT_FORMAT!r}.")
    counts = members.counts_from_offsets(compact.get("offsets"), len(completion), "The offsets of compact_logprobs")
    requested = integer(compact.get("num_top_logprobs"), "num_top_logprobs", minimum=-1)
    words = from_bytes(
        from_base64(compact.get("data"), "compact_logprobs"), "<u4", "compact_logprobs", [2, counts.sum()]
    )
    ids, logprobs = token_ids(words[0], "compact_logprobs"), words[1].view("<f4")
    if not (np.isfinite(logprobs) & (logprobs <= _COMPACT_HIGHEST_LOGPROB)).all():
        raise ReplayError("compact_logprobs holds a logprob that is positive or not finite.")
    if mask is None:
        return _compact_head(ids, logprobs, counts, completion, requested)
    if not (np.array_equal(ids, mask.ids.numpy()) and np.array_equal(counts, mask.counts.numpy())):
        raise ReplayError("compact_logprobs must list the same ids as sampling_mask, in the same order.")
    mask = Support(ids, counts, logprobs)
    return members.sampled_logprobs(mask, completion), mask


def read_result(result: Mapping) -> Sample:
    completion = token_ids(result["completion_ids"], "completion_ids")
    logprobs = unpack(result.get("completion_logprobs"), "completion_logprobs", "float32")
    support = _result_support(result)
    if support is not None and support.replayed and support.logprobs is not None:
        logprobs = members.sampled_logprobs(support, completion, logprobs)
    elif support is not None:
        members.check_member_logprobs(support)
    media = result.get("multi_modal_data")
    return Sample(
        engine="vllm",
        endpoint="renderers",
        prompt=result.get("prompt_ids"),
        completion=completion,
        logprobs=logprobs,
        support=support,
        logprob_kind="processed" if support is not None and support.replayed else None,
        routes=result.get("routed_experts"),
        finish_reason=result.get("finish_reason"),
        weight_versions=result.get("weight_versions"),
        extras={
            "placeholders": first(result.get("mm_placeholders"), get(media, "mm_placeholders")),
            "multi_modal_inputs": _forward_inputs(media) or None,
            "assistant_tokens_mask": result.get("assistant_tokens_mask"),
        },
    )


def _compact_head(
    ids: np.ndarray, logprobs: np.ndarray, counts: np.ndarray, completion: np.ndarray, requested: int
) -> tuple[list[float], Support | None]:
    sampled, candidates = [], []
    for position, (token, end, count) in enumerate(zip(completion.tolist(), counts.cumsum(), counts, strict=True)):
        pairs = list(zip(ids[end - count : end].tolist(), logprobs[end - count : end].tolist(), strict=True))
        row = dict(pairs)
        if token not in row:
            raise ReplayError(f"Row {position} of compact_logprobs lacks the sampled token, {token}.")
        if any(row[member] != logprob for member, logprob in pairs):
            raise ReplayError(f"Row {position} of compact_logprobs gives one token two different logprobs.")
        sampled.append(row[token])
        candidates.append(dict(list(row.items())[: None if requested < 0 else max(requested, 1)]))
    head = members.head_of(candidates, len(ids) if requested < 0 else requested - _SPARE_CANDIDATES)
    if head is not None:
        members.check_member_logprobs(head)
    return sampled, head


def _result_support(result: Mapping) -> Support | None:
    if result.get("sampler_support") is not None:
        if get(result["sampler_support"], "replayed") is None:
            raise ReplayError("sampler_support does not say whether it is a sampling mask or a head: set `replayed`.")
        return members.read_support(result["sampler_support"])
    # Older clients had a key for each of the two.
    if result.get("sampling_mask") is not None:
        return members.read_support(result["sampling_mask"])
    if result.get("completion_top_logprobs") is not None:
        return members.read_support(result["completion_top_logprobs"], replayed=False)
    return None


def _forward_inputs(media: Any) -> dict[str, torch.Tensor]:
    """The processor's outputs for each item, stacked as a model's forward takes them."""
    parts: dict[str, list[torch.Tensor]] = {}
    for items in as_mapping(get(media, "mm_items"), "multi_modal_data.mm_items").values():
        for item in items:
            for name, value in item.items():
                parts.setdefault(name, []).append(any_tensor(value, f"multi_modal_data's {brief(name)}"))
    try:
        return {name: torch.cat(tensors) for name, tensors in parts.items()}
    except RuntimeError as error:
        raise ReplayError(f"The items of multi_modal_data do not stack: {error}") from None
