"""Read arrays that travel as base64: vLLM's .npy, SGLang's bare int32 and prime-rl's packed object.

Each is a view of the decoded bytes, so a size that a payload claims never allocates anything.
"""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.routes import MAX_EXPERTS, NOT_RECORDED, check_expert_range, check_route_shape
from replay.values import as_list, brief, first, get, integer, integers

Base64 = str | bytes | bytearray | memoryview
_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_LIMIT = 1024
_NAME = "routed_experts"
_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_EXPERT_NAMES = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")


def from_base64(text: Any, name: str) -> bytes:
    import pybase64

    if not isinstance(text, Base64):
        raise ReplayError(f"{name} must be base64 text, not {brief(text)}.")
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError as error:
        raise ReplayError(f"{name} is not valid base64 ({error}). The payload was cut short or altered.") from None


def from_bytes(data: bytes | memoryview, dtype: Any, name: str, shape: Any = None) -> np.ndarray:
    dtype = np.dtype(dtype)
    sizes = [len(data) // dtype.itemsize] if shape is None else as_list(shape, f"The shape of {name}")[:8]
    sizes = [integer(size, f"Each dimension of {name}") for size in sizes]
    if math.prod(sizes) * dtype.itemsize != len(data):
        raise ReplayError(
            f"{name} holds {len(data):,} bytes, but {dtype.name} of shape {sizes} takes "
            f"{math.prod(sizes) * dtype.itemsize:,}. The payload was cut short or altered."
        )
    return np.frombuffer(data, dtype).reshape(sizes)


def unpack(value: Any, name: str, *dtypes: str) -> Any:
    """Read prime-rl's `{data, shape, dtype}`, or bare base64 as the first of `dtypes`. Other values pass through."""
    dtype, shape = dtypes[0], None
    if isinstance(value, Mapping):
        if value.get("dtype") not in dtypes or value.get("shape") is None:
            raise ReplayError(f"{name} needs data, a shape and a dtype of {' or '.join(dtypes)}, not {brief(value)}.")
        value, dtype, shape = value.get("data"), value["dtype"], value["shape"]
    elif not isinstance(value, Base64):
        return value
    return from_bytes(from_base64(value, name), np.dtype(dtype).newbyteorder("<"), name, shape)


def from_npy(data: bytes, name: str) -> np.ndarray:
    """The integer array in a .npy file. Other types are refused, and with them pickled objects."""
    header = io.BytesIO(data[:_NPY_HEADER_LIMIT])
    try:
        major, _ = np.lib.format.read_magic(header)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(header)
    except Exception as error:  # numpy passes on whatever Python's tokenizer and parser raise.
        raise ReplayError(f"{name} has a broken .npy header ({str(error)[:100]}).") from None
    if dtype.kind not in "iu":
        raise ReplayError(f"{name} must hold integers, but its .npy header says {brief(str(dtype))}.")
    array = from_bytes(memoryview(data)[header.tell() :], dtype, name, shape[::-1] if fortran_order else shape)
    return array.T if fortran_order else array


def counts_from_offsets(offsets: Any, rows: int, name: str) -> np.ndarray:
    offsets = integers(offsets, name).astype(np.int64)
    if len(offsets) != rows + 1 or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        raise ReplayError(f"{name} must be {rows + 1} strictly rising numbers from 0, for {rows} completion tokens.")
    return np.diff(offsets)


class ModelShape(NamedTuple):
    """What a transformers config, or its dict, says about routes. None where it is silent."""

    layers: int | None = None
    top_k: int | None = None
    experts: int | None = None

    @classmethod
    def of(cls, config: Any) -> "ModelShape":
        if config is None:
            return cls()
        text = config.get_text_config() if hasattr(config, "get_text_config") else get(config, "text_config", config)
        layers = _size(text, ("num_layer_visits", "num_hidden_layers", "n_layers", "num_layers"))
        if layers is None:
            raise ReplayError(f"config must be the model's transformers config or its dict, not {brief(config)}.")
        moe = get(text, "ffn_config", text)
        experts = _size(moe, _EXPERT_NAMES)
        if experts is not None:
            experts += _size(moe, ("zero_expert_num",)) or 0
        # On a dense model, `top_k` is the sampling setting.
        return cls(layers, _size(moe, (*_TOP_K_NAMES, "top_k") if experts else _TOP_K_NAMES), experts)

    def check(self, routes: np.ndarray, lowest: int = 0) -> None:
        """Check `routes` against this shape. Fewer layers pass, because the axis may count only the MoE layers."""
        _, layers, top_k = routes.shape
        if self.top_k not in (None, top_k) or layers > (self.layers or layers):
            raise ReplayError(
                f"{_NAME} has {layers} layers with {top_k} experts per token, but the config has {self.layers} with "
                f"{self.top_k}. The routes come from another model."
            )
        check_expert_range(routes, self.experts or MAX_EXPERTS, lowest)


def read_routes(payload: Any, prompt_length: int, num_tokens: int, start: int | None, model: ModelShape) -> np.ndarray:
    """[T-1, L, K] from a payload that begins at row `start`, which is None if no request says."""
    if isinstance(payload, Mapping):
        requested, start = start, integer(first(payload.get("start"), start, 0), f"The start of {_NAME}")
        if start > prompt_length:
            raise ReplayError(f"{_NAME} starts at row {start}, after the end of the {prompt_length} prompt tokens.")
        if requested not in (None, start):
            raise ReplayError(f"{_NAME} starts at row {start}, but the request asked for row {requested}.")
        payload = unpack(payload, _NAME, "uint8", "uint16", "int16", "int32")
    elif isinstance(payload, Base64):
        data = from_base64(payload, _NAME)
        payload = from_npy(data, _NAME) if data.startswith(_NPY_MAGIC) else _from_bare_int32(data, model)
    routes = integers(payload, _NAME, ndim=3)
    check_route_shape(num_tokens - 1, *routes.shape[1:])
    expected = num_tokens - 1 - (start or 0)
    if len(routes) != expected:
        raise ReplayError(
            f"{_NAME} has {len(routes)} rows, but {prompt_length} prompt and {num_tokens - prompt_length} completion "
            f"tokens from row {start or 0} need {expected}. Pass the request that produced the response: no response "
            "repeats its routed_experts_prompt_start (vLLM) or routed_experts_start_len (SGLang)."
        )
    model.check(routes)
    unrecorded = np.full((start or 0, *routes.shape[1:]), NOT_RECORDED, np.int16)
    return np.concatenate([unrecorded, routes], dtype=np.int16, casting="unsafe") if start else routes


def _from_bare_int32(data: bytes, model: ModelShape) -> np.ndarray:
    if model.layers is None or model.top_k is None:
        raise ReplayError(
            f"{_NAME} is not a .npy file, so it is SGLang's array, which has no shape. Pass config=, the MoE model's "
            "transformers config (--model on the command line)."
        )
    rows, remainder = divmod(len(data), 4 * model.layers * model.top_k)
    if remainder:
        raise ReplayError(
            f"{_NAME} holds {len(data):,} bytes, which is no whole number of int32 rows of {model.layers} layers with "
            f"{model.top_k} experts per token. The config is another model's, or the payload was cut short."
        )
    return from_bytes(data, "<i4", _NAME, [rows, model.layers, model.top_k])


def _size(config: Any, names: tuple[str, ...]) -> int | None:
    for name in names:
        if value := get(config, name):
            return integer(max(value) if isinstance(value, list | tuple) else value, f"The config's {name}", minimum=1)
    return None
