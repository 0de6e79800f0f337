"""Checks and normal forms of the entry points' arguments."""

import math
from collections.abc import Sized
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.logprobs.tensors import to_device

if TYPE_CHECKING:
    from replay.rollouts import Support


def check_logits(logits: Tensor, tokens: Tensor) -> None:
    _check_rows("logits", "V", logits, tokens)


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> None:
    _check_rows("hidden", "D", hidden, tokens)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or not weight.is_floating_point():
        raise ReplayError(
            f"`weight` must be a floating-point [V, {hidden.shape[-1]}], like a Linear's, to match `hidden`; "
            f"got {weight.dtype} {list(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ReplayError(f"`bias` must be [{len(weight)}], one per row of `weight`; got {list(bias.shape)}.")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != hidden.device:
            raise ReplayError(f"`hidden` is on {hidden.device} but `{name}` is on {tensor.device}. Move one of them.")


def check_row_counts(tokens: Tensor, **per_row: Sized | None) -> None:
    for name, value in per_row.items():
        if value is not None and len(value) != tokens.numel():
            raise ReplayError(
                f"`{name}` has {len(value)} rows for {tokens.numel()} tokens of shape {list(tokens.shape)}. "
                "It needs one row per token, padding included."
            )


def restricted_rows(tokens: Tensor, support: "Support | None", restrict: bool, replayed: Tensor | None) -> np.ndarray:
    """Which rows' recorded members are a mask rather than a head."""
    if support is None or not restrict or replayed is None:
        return np.full(tokens.numel(), support is not None and restrict and support.replayed)
    flags = torch.as_tensor(replayed).reshape(-1)
    check_row_counts(tokens, replayed=flags)
    return flags.cpu().bool().numpy()


def inverse_temperatures(
    temperature: float | Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`[N]`. A tensor that is already on a GPU is not checked, as that would make the host wait."""
    if not isinstance(temperature, Tensor):
        _check_temperature(temperature)
        return torch.full((shape.numel(),), 1 / temperature, dtype=dtype, device=device)
    if temperature.device.type == "cpu" and temperature.numel():
        _check_temperature(temperature.min().item())
        _check_temperature(temperature.max().item())
    values = to_device(temperature.detach(), device).to(dtype).reciprocal()
    if values.shape in (shape, (shape.numel(),)):
        return values.reshape(-1)
    if values.numel() == 1 or values.shape in (shape[:-1], (*shape[:-1], 1)):
        return values.reshape(-1, 1).expand(shape[:-1].numel(), shape[-1]).reshape(-1)
    raise ReplayError(
        f"`temperature` has shape {list(values.shape)} for tokens of shape {list(shape)}. "
        "Give one number, one per sequence or one per token."
    )


def _check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ReplayError(
            f"`temperature` must be positive and finite; got {temperature}. A greedy token had probability 1: "
            "give it a support of one. Give padding a temperature of 1."
        )


def _check_rows(name: str, axis: str, values: Tensor, tokens: Tensor) -> None:
    if values.ndim < 2 or values.shape[:-1] != tokens.shape:
        raise ReplayError(
            f"`{name}` has shape {list(values.shape)} and `tokens` {list(tokens.shape)}. Expected [N, {axis}] and [N], "
            f"or [B, C, {axis}] and [B, C], already shifted so that each row predicts its token."
        )
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise ReplayError(f"`tokens` must hold integer ids; got {tokens.dtype}.")
    if not values.is_floating_point():
        raise ReplayError(f"`{name}` must be floating-point; got {values.dtype}.")
