"""An experience as one row of the saved form. docs/storage.md describes the columns."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from replay.errors import ReplayError
from replay.rollouts.experience import Experience
from replay.rollouts.formats.arrays import from_bytes
from replay.rollouts.routes import NOT_RECORDED, check_route_shape
from replay.rollouts.support import Support
from replay.sampling import Sampling
from replay.values import brief

FORMAT_VERSION = 1
VERSION_COLUMN = "replay_format_version"

# A type in brackets is a list of it.
COLUMNS: dict[str, str | list[str]] = {
    VERSION_COLUMN: "int32",
    "tokens": ["int32"],
    "prompt_length": "int32",
    "logprobs": ["float32"],
    "action_mask": ["bool"],
    "routed_experts": "large_binary",
    "route_dtype": "string",
    "route_layers": "int32",
    "route_top_k": "int32",
    "route_recorded": "large_binary",
    "support_ids": ["int32"],
    "support_counts": ["int32"],
    "support_logprobs": ["float32"],
    "support_replayed": "bool",
    "reward": "float64",
    "logprob_kind": "string",
    "finish_reason": "string",
    "engine": "string",
    "origin": "string",
    "sampling": "string",
    "group": "string",
    "stop_reason": "string",
    "weight_versions": "string",
    "placeholders": "string",
    "info": "large_string",
    "tensors": "large_binary",
}
_PLAIN = ("prompt_length", "reward", "logprob_kind", "finish_reason", "engine", "origin")
_ARRAYS = ("tokens", "logprobs", "action_mask")
_JSON = ("group", "stop_reason", "weight_versions", "placeholders", "info")
_TENSORS = ("prompt_embeds", "is_token_ids", "assistant_tokens_mask")
_MEDIA_PREFIX = "multi_modal_inputs."
_ROUTE_DTYPES = {"uint8": "u1", "int16": "<i2"}


def to_row(experience: Experience) -> dict[str, Any]:
    row = {name: getattr(experience, name) for name in _PLAIN}
    row |= {name: getattr(experience, name).numpy() for name in _ARRAYS}
    row |= {name: _to_json(getattr(experience, name), name) for name in _JSON}
    row["sampling"] = _to_json(experience.sampling and asdict(experience.sampling), "sampling")
    row["tensors"] = _pack_tensors(experience)
    if (support := experience.support) is not None:
        row |= {
            "support_ids": support.ids.numpy(),
            "support_counts": support.counts.numpy(),
            "support_logprobs": None if support.logprobs is None else support.logprobs.numpy(),
            "support_replayed": support.replayed,
        }
    if experience.routed_experts is not None:
        row |= _pack_routes(experience.routed_experts.numpy())
    return {VERSION_COLUMN: FORMAT_VERSION, **row}


def from_row(row: dict[str, Any]) -> Experience:
    """The file may have been edited, so the experience is validated like any other."""
    check_version(row[VERSION_COLUMN])
    fields = {name: row[name] for name in (*_PLAIN, *_ARRAYS) if name != "origin"}
    fields |= {name: json.loads(row[name]) for name in _JSON if row[name] is not None}
    if row["sampling"] is not None:
        fields["sampling"] = Sampling(**json.loads(row["sampling"]))
    if row["support_counts"] is not None:
        parts = (row[f"support_{name}"] for name in ("ids", "counts", "logprobs", "replayed"))
        fields["support"] = Support(*parts)
    if row["routed_experts"] is not None:
        fields["routed_experts"] = _unpack_routes(row)
    return Experience(**fields, **_unpack_tensors(row["tensors"]))


def check_version(version: Any) -> None:
    if version != FORMAT_VERSION:
        raise ReplayError(
            f"The file has format version {brief(version)}, and this release reads version {FORMAT_VERSION}. "
            "Upgrade replay-rl."
        )


def _pack_routes(routes: np.ndarray) -> dict[str, Any]:
    """Rows that were not recorded take one bit, which frees all 256 values of a byte for experts."""
    recorded = routes[..., 0] != NOT_RECORDED
    complete = recorded.all()
    ids = routes if complete else routes[recorded]
    dtype = "uint8" if ids.max(initial=0) < 256 else "int16"
    return {
        "routed_experts": ids.astype(_ROUTE_DTYPES[dtype]).tobytes(),
        "route_dtype": dtype,
        "route_layers": routes.shape[1],
        "route_top_k": routes.shape[2],
        "route_recorded": None if complete else np.packbits(recorded).tobytes(),
    }


def _unpack_routes(row: dict[str, Any]) -> np.ndarray:
    rows, layers, top_k = len(row["tokens"]) - 1, row["route_layers"], row["route_top_k"]
    check_route_shape(rows, layers, top_k)
    dtype = _ROUTE_DTYPES[row["route_dtype"]]
    if row["route_recorded"] is None:
        return from_bytes(row["routed_experts"], dtype, "routed_experts", [rows, layers, top_k])
    bits = from_bytes(row["route_recorded"], "u1", "route_recorded", [(rows * layers + 7) // 8])
    recorded = np.unpackbits(bits, count=rows * layers).view(bool).reshape(rows, layers)
    ids = from_bytes(row["routed_experts"], dtype, "routed_experts", [np.count_nonzero(recorded), top_k])
    routes = np.full((rows, layers, top_k), NOT_RECORDED, np.int16)
    routes[recorded] = ids
    return routes


def _pack_tensors(experience: Experience) -> bytes | None:
    tensors = {name: value for name in _TENSORS if (value := getattr(experience, name)) is not None}
    tensors |= {_MEDIA_PREFIX + name: value for name, value in (experience.multi_modal_inputs or {}).items()}
    if not tensors:
        return None
    from safetensors.torch import save

    # safetensors refuses tensors that share memory.
    return save({name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()})


def _unpack_tensors(data: memoryview | None) -> dict[str, Any]:
    if data is None:
        return {}
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        tensors = load(bytes(data))
    except SafetensorError as error:
        raise ReplayError(f"The tensors column is corrupt ({error}).") from None
    media = {name.removeprefix(_MEDIA_PREFIX): tensors[name] for name in tensors if name.startswith(_MEDIA_PREFIX)}
    return {"multi_modal_inputs": media, **{name: tensors.get(name) for name in _TENSORS}}


def _to_json(value: Any, name: str) -> str | None:
    try:
        return None if value is None else json.dumps(value, default=_as_plain_data)
    except (TypeError, ValueError, RecursionError) as error:
        raise ReplayError(f"{name} cannot be saved, because it is not JSON data ({error}).") from None


def _as_plain_data(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
