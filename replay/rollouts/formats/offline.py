"""vLLM's `RequestOutput`, read by its attributes and restated in the shape of its HTTP responses."""

from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.values import get


def is_request_output(value: Any) -> bool:
    return get(value, "outputs") is not None and get(value, "request_id") is not None


def as_response(output: Any) -> dict[str, Any]:
    if get(output, "encoder_prompt_token_ids"):
        raise ReplayError(
            "The sample comes from an encoder-decoder model (it has encoder_prompt_token_ids). "
            "Only decoder-only models can be replayed."
        )
    return {
        "object": "RequestOutput",
        "request_id": get(output, "request_id"),
        "finished": get(output, "finished"),
        "prompt_token_ids": get(output, "prompt_token_ids"),
        "mm_placeholders": get(output, "multi_modal_placeholders"),
        "assistant_tokens_mask": get(output, "assistant_tokens_mask"),
        "choices": [_as_choice(output, completion) for completion in get(output, "outputs")],
    }


def _as_choice(output: Any, completion: Any) -> dict[str, Any]:
    logprobs, mask = get(completion, "logprobs"), get(completion, "sampling_mask")
    routes, prompt_routes = get(completion, "routed_experts"), get(output, "prompt_routed_experts")
    return {
        "index": get(completion, "index"),
        "token_ids": list(get(completion, "token_ids", ())),
        "logprobs": None if logprobs is None else {"maps": list(logprobs)},
        "sampling_mask": get(mask, "token_ids", mask),
        "routed_experts": routes
        if routes is None or prompt_routes is None
        else np.concatenate([prompt_routes, routes]),
        **{name: get(completion, name) for name in ("finish_reason", "stop_reason", "weight_versions")},
    }
