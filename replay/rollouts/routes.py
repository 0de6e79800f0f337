"""The checks of recorded routes that need no model. `Routers.align` adds those that do."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts.advice import how_to_get
from replay.values import integers, tensor

NOT_RECORDED = -1
MAX_EXPERTS = 2**15
MAX_LAYERS = 512
MAX_TOP_K = 64
MAX_ROUTE_IDS = 2**32

# Several passes go over each block, so it should stay in the CPU's second-level cache.
_BLOCK_BYTES = 2**18


def check_routes(routes: Any, *, num_experts: int | None = None, may_repeat: Sequence[int] = ()) -> list[int]:
    """Check that each row of `routes` is K distinct expert ids or all -1, and return the layers left at zero.

    Engines fill a layer that they do not capture with zeros. With K = 1 zero is a real route, so none is returned.

    Args:
        routes: [N, L, K] integers of any width, as a tensor or an array.
        num_experts: how many experts the model has, if that is known.
        may_repeat: layers in which a row may name an expert twice, such as those that look routes up by token id.

    Raises:
        ReplayError: naming the first bad row.
    """
    routes = integers(routes, "routed_experts", ndim=3)
    check_route_shape(*routes.shape)
    if num_experts is None:
        check_expert_range(routes, MAX_EXPERTS, lowest=NOT_RECORDED)
    elif place := _first_outside(routes, NOT_RECORDED, num_experts):
        raise ReplayError(
            f"expert id {routes[place]} at position {place[0]}, layer {place[1]} is out of range for a model with "
            f"{num_experts} experts. If the routes come from another model, load that one or pass routes=False. An "
            "engine that replicates experts for load balancing must report their logical ids."
        )
    if routes.shape[2] == 1:
        return []
    narrow = routes.astype(np.int16) if routes.itemsize > 2 else routes
    return _check_rows(np.ascontiguousarray(narrow), np.isin(np.arange(routes.shape[1]), may_repeat))


def as_routes(values: Any, num_tokens: int) -> Tensor:
    """Checked routes as [T-1, L, K] int16."""
    routes = integers(values, "routed_experts", ndim=3)
    if len(routes) != num_tokens - 1:
        raise ReplayError(
            f"routed_experts has {len(routes)} rows, but {num_tokens} tokens need {num_tokens - 1}: one for each "
            "prompt and completion token but the last. Fill rows that were not recorded with -1."
        )
    check_routes(routes)
    return tensor(routes.astype(np.int16, copy=False))


def check_route_shape(rows: int, layers: int, top_k: int) -> None:
    if not (1 <= layers <= MAX_LAYERS and 1 <= top_k <= MAX_TOP_K and rows * layers * top_k <= MAX_ROUTE_IDS):
        raise ReplayError(
            f"routed_experts has shape {[rows, layers, top_k]}. It must be [tokens, layers, experts per token] with 1 "
            f"to {MAX_LAYERS} layers, 1 to {MAX_TOP_K} experts per token and at most {MAX_ROUTE_IDS:,} ids."
        )


def check_expert_range(routes: np.ndarray, num_experts: int, lowest: int = 0) -> None:
    """Check a payload's ids before they are narrowed to int16, which would wrap a bad one into range."""
    if place := _first_outside(routes, lowest, num_experts):
        raise ReplayError(
            f"routed_experts row {place[0]}, layer {place[1]} names expert {routes[place]}, outside 0 to "
            f"{num_experts - 1}. The routes are corrupt or come from another model."
        )


def pad_front(routes: np.ndarray, missing: int) -> np.ndarray:
    """Put `missing` rows that were not recorded in front of `routes`."""
    if not missing:
        return routes
    rows, layers, top_k = routes.shape
    check_route_shape(missing + rows, layers, top_k)
    check_expert_range(routes, MAX_EXPERTS, lowest=NOT_RECORDED)
    padded = np.full((missing + rows, layers, top_k), NOT_RECORDED, np.int16)
    padded[missing:] = routes
    return padded


def _first_outside(routes: np.ndarray, lowest: int, limit: int) -> tuple[int, ...] | None:
    if not routes.size or lowest <= int(routes.min()) <= int(routes.max()) < limit:
        return None
    wide = routes.astype(np.float64)  # holds every integer type's sign
    return tuple(map(int, np.unravel_index(np.argmax((wide < lowest) | (wide >= limit)), routes.shape)))


def _check_rows(routes: np.ndarray, may_repeat: np.ndarray) -> list[int]:
    """Sort only the rows of layers that a quick pass finds suspect. Returns the layers that hold only zeros and -1."""
    rows, layers, top_k = routes.shape
    has_route, has_zeros = np.zeros(layers, bool), np.zeros(layers, bool)
    step = max(1, _BLOCK_BYTES // (layers * top_k * routes.itemsize))
    for start in range(0, rows, step):
        block = routes[start : start + step]
        if block.max() < 0:
            continue
        suspect = _layers_with_repeats(block) if block.min() >= 0 else np.ones(layers, bool)
        has_route |= ~suspect
        rest = block[:, suspect]
        if not rest.any():  # Only layers without a router, as nearly always.
            has_zeros |= suspect
            continue
        ordered = np.sort(rest, axis=-1)
        lowest, highest = ordered[..., 0], ordered[..., -1]
        repeats = (highest > 0) & (ordered[..., 1:] == ordered[..., :-1]).any(axis=-1) & ~may_repeat[suspect]
        for broken, fault in (((lowest < 0) & (highest >= 0), "mixes -1 with ids"), (repeats, "repeats an expert")):
            if broken.any():
                row, column = np.argwhere(broken)[0]
                raise _bad_row(routes, start + row, np.flatnonzero(suspect)[column], fault)
        has_route[suspect] |= (highest > 0).any(axis=0)
        has_zeros[suspect] |= (highest == 0).any(axis=0)
    if has_zeros.any() and not has_route.any():
        raise ReplayError(f"routed_experts is all zeros: the engine captured nothing. {how_to_get('routes')}")
    for layer in np.flatnonzero(has_zeros & has_route & ~may_repeat):
        raise ReplayError(
            f"routed_experts row {np.argmin(routes[:, layer].any(axis=-1))}, layer {layer} is all zeros. No router "
            "repeats an expert, so the row was never written. Sample again, or mark such rows with -1."
        )
    return np.flatnonzero(has_zeros & ~has_route).tolist()


def _bad_row(routes: np.ndarray, row: int, layer: int, fault: str) -> ReplayError:
    return ReplayError(
        f"The route at position {row}, layer {layer} {fault}: routed_experts row {row}, layer {layer} is "
        f"{routes[row, layer].tolist()}. A row is distinct expert ids, or all -1 where nothing was recorded. The "
        "routes are corrupt, or were read with another model's layer count and experts per token."
    )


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
