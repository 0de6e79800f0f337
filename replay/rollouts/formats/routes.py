"""Routes on the wire: vLLM's .npy, SGLang's bare int32 and prime-rl's packed object."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.formats.arrays import NPY_MAGIC, Base64, from_base64, from_bytes, from_npy, from_packed
from replay.rollouts.routes import MAX_EXPERTS, check_expert_range, check_route_shape, pad_front
from replay.values import brief, first, get, integer, integers

_NAME = "routed_experts"
_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_EXPERT_NAMES = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")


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
        """A shorter layer axis may count only the MoE layers. That is settled against the model itself."""
        _, layers, top_k = routes.shape
        if self.top_k not in (None, top_k) or layers > (self.layers or layers):
            raise ReplayError(
                f"{_NAME} has {layers} layers with {top_k} experts per token, but the config has {self.layers} with "
                f"{self.top_k}. The routes come from another model."
            )
        if self.experts is not None or routes.dtype != np.uint8:
            check_expert_range(routes, self.experts or MAX_EXPERTS, lowest)


def read_routes(payload: Any, prompt_length: int, num_tokens: int, start: int | None, model: ModelShape) -> np.ndarray:
    """[T-1, L, K] from a payload that begins at row `start`, which is None if no request says."""
    if isinstance(payload, Mapping):
        start = _packed_start(payload, start, prompt_length)
        payload = from_packed(payload, _NAME, ("uint8", "uint16", "int16", "int32"))
    elif isinstance(payload, Base64):
        data = from_base64(payload, _NAME)
        payload = from_npy(data, _NAME) if data.startswith(NPY_MAGIC) else _from_bare_int32(data, model)
    routes = integers(payload, _NAME, ndim=3)
    check_route_shape(*routes.shape)
    expected = num_tokens - 1 - (start or 0)
    if len(routes) != expected:
        raise ReplayError(
            f"{_NAME} has {len(routes)} rows, but {prompt_length} prompt and {num_tokens - prompt_length} completion "
            f"tokens from row {start or 0} need {expected}. Pass the request that produced the response: no response "
            "repeats its routed_experts_prompt_start (vLLM) or routed_experts_start_len (SGLang)."
        )
    model.check(routes)
    return pad_front(routes, start or 0)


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


def _packed_start(payload: Mapping, requested: int | None, prompt_length: int) -> int:
    start = integer(first(payload.get("start"), requested, 0), f"The start of {_NAME}")
    if start > prompt_length:
        raise ReplayError(f"{_NAME} starts at row {start}, after the end of the {prompt_length} prompt tokens.")
    if requested not in (None, start):
        raise ReplayError(f"{_NAME} starts at row {start}, but the request asked for row {requested}.")
    return start


def _size(config: Any, names: tuple[str, ...]) -> int | None:
    for name in names:
        if value := get(config, name):
            return integer(max(value) if isinstance(value, list | tuple) else value, f"The config's {name}", minimum=1)
    return None
