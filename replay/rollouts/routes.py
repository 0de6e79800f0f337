"""What can be checked about recorded routes without knowing the model."""

from typing import Any

import numpy as np
from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts.advice import how_to_get
from replay.values import integers, tensor

NOT_RECORDED = -1
MAX_EXPERT_ID = 2**15 - 1
MAX_LAYERS = 512
MAX_TOP_K = 64
MAX_ROUTE_IDS = 2**32

# Several passes go over each block, so it should stay in the CPU's second-level cache.
_BLOCK_BYTES = 2**18


def as_routes(values: Any, num_tokens: int) -> Tensor:
    """[T-1, L, K] int16. The checks run before the ids are widened, while there are half as many bytes to read."""
    routes = integers(values, "routed_experts", ndim=3)
    if len(routes) != num_tokens - 1:
        raise ReplayError(
            f"routed_experts has {len(routes)} rows, but {num_tokens} tokens need {num_tokens - 1}: one for each "
            "prompt and completion token but the last. Fill rows that were not recorded with -1."
        )
    check_route_shape(*routes.shape)
    if routes.dtype != np.uint8:
        check_expert_range(routes, MAX_EXPERT_ID + 1, lowest=NOT_RECORDED)
    if routes.dtype.itemsize > 2:
        routes = routes.astype(np.int16)
    _check_rows_are_sets(np.ascontiguousarray(routes))
    return tensor(routes.astype(np.int16, copy=False))


def check_route_shape(rows: int, layers: int, top_k: int) -> None:
    if not (1 <= layers <= MAX_LAYERS and 1 <= top_k <= MAX_TOP_K and rows * layers * top_k <= MAX_ROUTE_IDS):
        raise ReplayError(
            f"routed_experts has shape {[rows, layers, top_k]}. It must be [tokens, layers, experts per token] with 1 "
            f"to {MAX_LAYERS} layers, 1 to {MAX_TOP_K} experts per token and at most {MAX_ROUTE_IDS:,} ids."
        )


def check_expert_range(routes: np.ndarray, num_experts: int, lowest: int = 0) -> None:
    if routes.size and (int(routes.max()) >= num_experts or (routes.dtype.kind == "i" and routes.min() < lowest)):
        wide = routes.astype(np.int64)
        row, layer, slot = np.unravel_index(np.argmax((wide < lowest) | (wide >= num_experts)), routes.shape)
        raise ReplayError(
            f"routed_experts row {row}, layer {layer} names expert {routes[row, layer, slot]}, outside 0 to "
            f"{num_experts - 1}. The routes are corrupt or come from another model."
        )


def pad_front(routes: np.ndarray, missing: int) -> np.ndarray:
    """Mark the first `missing` positions as not recorded."""
    if not missing:
        return routes
    rows, layers, top_k = routes.shape
    check_route_shape(missing + rows, layers, top_k)
    check_expert_range(routes, MAX_EXPERT_ID + 1, lowest=NOT_RECORDED)
    padded = np.full((missing + rows, layers, top_k), NOT_RECORDED, np.int16)
    padded[missing:] = routes
    return padded


def _check_rows_are_sets(routes: np.ndarray) -> None:
    """Each row is K distinct ids or all -1. Engines fill a layer that has no router with zeros throughout."""
    rows, layers, top_k = routes.shape
    if top_k == 1:
        return
    has_route, first_zero_row = np.zeros(layers, bool), np.full(layers, rows)
    step = max(1, _BLOCK_BYTES // (layers * top_k * routes.itemsize))
    for start in range(0, rows, step):
        block = routes[start : start + step]
        odd = _layers_with_repeats(block)
        if block.dtype.kind == "i" and block.min() < 0:
            if block.max() < 0:
                continue
            odd[:] = True
        has_route |= ~odd
        if odd.any():
            routed, zero_row = _classify_rows(block[:, odd], start, np.flatnonzero(odd), none=rows)
            has_route[odd] |= routed
            first_zero_row[odd] = np.minimum(first_zero_row[odd], zero_row)
    _check_zeros_fill_whole_layers(has_route, first_zero_row, rows)


def _layers_with_repeats(block: np.ndarray) -> np.ndarray:
    """[L] bool. Comparing the flat block with itself K-1 times, shifted, is some 20 times faster than sorting rows."""
    _, layers, top_k = block.shape
    flat, equal = block.reshape(-1), np.zeros(block.size, bool)
    by_position = equal.view(np.uint8).reshape(-1, layers * top_k)
    if layers * top_k % 8 == 0:
        by_position = by_position.view(np.uint64)
    found = np.zeros((layers, top_k), np.uint8)
    for shift in range(1, top_k):
        np.equal(flat[:-shift], flat[shift:], out=equal[:-shift])
        seen = np.bitwise_or.reduce(by_position, axis=0).view(np.uint8).reshape(layers, top_k)
        # The last `shift` slots were compared with the next row.
        found[:, :-shift] |= seen[:, :-shift]
    return np.asarray(found.any(axis=1))


def _classify_rows(block: np.ndarray, start: int, layers: np.ndarray, none: int) -> tuple[np.ndarray, np.ndarray]:
    """Per layer: whether it holds a real route, and its first all-zero row (or `none`). Anything else raises."""
    if not block.any():
        return np.zeros(len(layers), bool), np.full(len(layers), start)
    ordered = np.sort(block, axis=-1)
    lowest, highest = ordered[..., 0], ordered[..., -1]
    zero = (lowest == 0) & (highest == 0)
    routed = (lowest >= 0) & (ordered[..., 1:] != ordered[..., :-1]).all(axis=-1)
    broken = ~(zero | routed | (highest < 0))
    if broken.any():
        row, column = np.argwhere(broken)[0]
        raise ReplayError(
            f"routed_experts row {start + row}, layer {layers[column]} is {block[row, column].tolist()}. A row is "
            "distinct expert ids, or all -1 where nothing was recorded. The routes are corrupt, or were read with "
            "another model's layer count and experts per token."
        )
    return routed.any(axis=0), np.where(zero.any(axis=0), start + zero.argmax(axis=0), none)


def _check_zeros_fill_whole_layers(has_route: np.ndarray, first_zero_row: np.ndarray, rows: int) -> None:
    has_zeros = first_zero_row < rows
    if has_zeros.any() and not has_route.any():
        raise ReplayError(f"routed_experts is all zeros: the engine captured nothing. {how_to_get('routes')}")
    if (has_zeros & has_route).any():
        layer = int(np.argmax(has_zeros & has_route))
        raise ReplayError(
            f"routed_experts row {first_zero_row[layer]}, layer {layer} is all zeros although that layer has a "
            "router: the row was never written. Sample again, or mark rows that were not recorded with -1."
        )
