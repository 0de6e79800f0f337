"""Read what RL frameworks make of a response: prime-rl's forms, Trinity's `Experience`, and the fields of our own."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError
from replay.rollouts.experience import Experience
from replay.rollouts.formats.arrays import ModelShape, counts_from_offsets, from_base64, from_bytes, unpack
from replay.rollouts.formats.draft import Draft
from replay.rollouts.formats.logprobs import (
    check_member_logprobs,
    check_not_positive,
    read_support,
    sampled_logprobs,
    top_logprobs,
)
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import Support, is_replayed
from replay.sampling import Sampling
from replay.values import any_tensor, as_mapping, brief, first, get, integer, integers, token_ids

_COMPACT_FORMAT = "u32-f32-le-v1"
_COMPACT_HIGHEST_LOGPROB = 1e-6
# The client asks for two candidates more than it wants: one that the sampled token may displace, and one
# that shows a tie across the cut.
_SPARE_CANDIDATES = 2
_KEPT_IN_INFO = ("messages", "tools", "prompt_text", "response_text", "metrics", "truncate_status")


def read_compact(compact: Any, completion: np.ndarray, support: Support | None) -> tuple[Any, Support | None]:
    """The sampled tokens' logprobs, and the support with its members' logprobs or else the top logprobs."""
    compact = as_mapping(compact, "compact_logprobs")
    if compact.get("format") != _COMPACT_FORMAT:
        raise ReplayError(f"compact_logprobs has format {brief(compact.get('format'))}, not {_COMPACT_FORMAT!r}.")
    counts = counts_from_offsets(compact.get("offsets"), len(completion), "The offsets of compact_logprobs")
    requested = integer(compact.get("num_top_logprobs"), "num_top_logprobs", minimum=-1)
    data = from_base64(compact.get("data"), "compact_logprobs")
    words = from_bytes(data, "<u4", "compact_logprobs", [2, counts.sum()])
    ids, logprobs = token_ids(words[0], "compact_logprobs"), words[1].view("<f4")
    if not (np.isfinite(logprobs) & (logprobs <= _COMPACT_HIGHEST_LOGPROB)).all():
        raise ReplayError("compact_logprobs holds a logprob that is positive or not finite.")
    if support is None:
        return _compact_top_logprobs(ids, logprobs, counts, completion, requested)
    if not (np.array_equal(ids, support.ids.numpy()) and np.array_equal(counts, support.counts.numpy())):
        raise ReplayError("compact_logprobs must list the same ids as sampling_mask, in the same order.")
    support = Support(ids, counts, logprobs)
    return sampled_logprobs(support, completion), support


def read_renderers_result(result: Mapping) -> Draft:
    completion = token_ids(result["completion_ids"], "completion_ids")
    logprobs = unpack(result.get("completion_logprobs"), "completion_logprobs", "float32")
    support = _result_support(result)
    if is_replayed(support) and support.logprobs is not None:
        logprobs = sampled_logprobs(support, completion, logprobs)
    elif support is not None:
        check_member_logprobs(support)
    media = result.get("multi_modal_data")
    return Draft(
        engine="vllm",
        endpoint="renderers",
        prompt=result.get("prompt_ids"),
        completion=completion,
        logprobs=logprobs,
        support=support,
        logprob_kind="processed" if is_replayed(support) else None,
        routes=result.get("routed_experts"),
        finish_reason=result.get("finish_reason"),
        weight_versions=result.get("weight_versions"),
        media={
            "placeholders": first(result.get("mm_placeholders"), get(media, "mm_placeholders")),
            "multi_modal_inputs": _forward_inputs(media) or None,
            "assistant_tokens_mask": result.get("assistant_tokens_mask"),
        },
    )


def _compact_top_logprobs(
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
    top = top_logprobs(candidates, len(ids) if requested < 0 else requested - _SPARE_CANDIDATES)
    if top is not None:
        check_member_logprobs(top)
    return sampled, top


def _result_support(result: Mapping) -> Support | None:
    if result.get("sampler_support") is not None:
        if get(result["sampler_support"], "replayed") is None:
            raise ReplayError(
                "sampler_support does not say whether it is a sampling mask or a head of top logprobs: set `replayed`."
            )
        return read_support(result["sampler_support"])
    # Older clients had a key for each of the two.
    if result.get("sampling_mask") is not None:
        return read_support(result["sampling_mask"])
    if result.get("completion_top_logprobs") is not None:
        return read_support(result["completion_top_logprobs"], replayed=False)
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


def is_trinity(value: Any) -> bool:
    return get(value, "tokens") is not None and get(value, "prompt_length") is not None


def is_own_record(value: Any) -> bool:
    """Whether `value` is a dict of `Experience`'s fields. Trinity's has the same tokens and prompt length."""
    return isinstance(value, Mapping) and is_trinity(value) and not {"eid", "truncate_status"} & value.keys()


def read_own_record(record: Mapping[str, Any], model: ModelShape) -> Experience:
    """A support is its fields or a list of rows, and the settings are a dict. Other keys go to `info`."""
    names = {field.name for field in fields(Experience)} - {"origin"}
    given: dict[str, Any] = {"logprobs": None} | {name: record[name] for name in names if record.get(name) is not None}
    if isinstance(support := record.get("support"), Mapping):
        given["support"] = Support(**support)
    elif isinstance(support, list):
        given["support"] = Support.from_rows(support)
    if isinstance(record.get("sampling"), Mapping):
        given["sampling"] = Sampling(**record["sampling"])
    others = {name: value for name, value in record.items() if name not in (*names, "origin")}
    given["routed_experts"] = _routes(record.get("routed_experts"), model)
    given["info"] = others | dict(as_mapping(record.get("info"), "info"))
    experience = Experience(**given)
    check_not_positive((experience.logprobs * experience.action_mask).numpy())
    return experience


def read_trinity(source: Any, model: ModelShape) -> Experience:
    tokens = token_ids(get(source, "tokens"), "tokens")
    prompt_length = integer(get(source, "prompt_length"), "prompt_length", minimum=1)
    status = get(source, "truncate_status")
    # Trinity stands a dummy in for an overlong prompt, with invented routes and logprobs.
    is_dummy = status == "prompt_truncated"
    logprobs = np.full(max(len(tokens) - prompt_length, 0), np.nan) if is_dummy else get(source, "logprobs")
    if logprobs is None or (not len(logprobs) and len(tokens) > prompt_length):
        raise ReplayError("This Trinity experience has no logprobs. Have its workflow ask the engine for them.")
    eid = get(source, "eid")
    task = get(eid, "tid", f"{get(eid, 'batch', '')}/{get(eid, 'task', '')}")
    info = {name: value for name in _KEPT_IN_INFO if (value := get(source, name))}
    return Experience(
        tokens=tokens,  # type: ignore[arg-type]
        prompt_length=prompt_length,
        logprobs=logprobs,  # type: ignore[arg-type]
        action_mask=get(source, "action_mask"),
        routed_experts=None if is_dummy else _routes(get(source, "routed_experts"), model),
        reward=get(source, "reward"),
        group=None if task == "/" else task,
        finish_reason=None if status is None else "length",
        multi_modal_inputs=get(source, "multi_modal_inputs"),
        info={**info, **as_mapping(get(source, "info"), "info")},
    )


def _routes(value: Any, model: ModelShape) -> Any:
    if value is None:
        return None
    routes = integers(value, "routed_experts", ndim=3)
    if routes.dtype == np.uint8 and (model.experts or 0) > 256:
        raise ReplayError(
            f"Trinity stored these routes as uint8, but the model has {model.experts} experts, so ids above 255 have "
            "wrapped. Decode the engine's response with replay.decode instead."
        )
    model.check(routes, lowest=NOT_RECORDED)
    return routes
