"""Trinity's `Experience`, read by its attributes."""

from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.experience import Experience
from replay.rollouts.formats.routes import ModelShape
from replay.rollouts.routes import NOT_RECORDED
from replay.values import as_mapping, get, integer, integers, token_ids

_KEPT_IN_INFO = ("messages", "tools", "prompt_text", "response_text", "metrics", "truncate_status")


def is_trinity(value: Any) -> bool:
    return get(value, "tokens") is not None and get(value, "prompt_length") is not None


def read_experience(source: Any, model: ModelShape) -> Experience:
    tokens = token_ids(get(source, "tokens"), "tokens")
    prompt_length = integer(get(source, "prompt_length"), "prompt_length", minimum=1)
    status = get(source, "truncate_status")
    # Trinity stands a dummy in for an overlong prompt, with invented routes and logprobs.
    is_dummy = status == "prompt_truncated"
    logprobs = np.full(max(len(tokens) - prompt_length, 0), np.nan) if is_dummy else get(source, "logprobs")
    if logprobs is None or (not len(logprobs) and len(tokens) > prompt_length):
        raise ReplayError("This Trinity experience has no logprobs. Have its workflow ask the engine for them.")
    info = {name: value for name in _KEPT_IN_INFO if (value := get(source, name))}
    return Experience(
        tokens=tokens,  # type: ignore[arg-type]
        prompt_length=prompt_length,
        logprobs=logprobs,  # type: ignore[arg-type]
        action_mask=get(source, "action_mask"),
        routed_experts=None if is_dummy else _routes(get(source, "routed_experts"), model),
        reward=get(source, "reward"),
        group=_task(get(source, "eid")),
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


def _task(eid: Any) -> str | None:
    task = get(eid, "tid", f"{get(eid, 'batch', '')}/{get(eid, 'task', '')}")
    return None if task == "/" else task
