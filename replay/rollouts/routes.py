"""The checks of recorded routes that need no model. `Routers.align` adds those that do."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from einops import rearrange
from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts.advice import how_to_get
from replay.values import integers, tensor

NOT_RECORDED = -1
MAX_EXPERTS = 2**15
MAX_LAYERS = 512
MAX_TOP_K = 64
MAX_ROUTE_IDS = 2**32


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
    # Comparing whole slots in pairs is some 20 times faster than sorting each row.
    slots = np.ascontiguousarray(rearrange(routes, "rows layers slots -> slots rows layers"))
    lowest, highest, repeats = slots.min(axis=0), slots.max(axis=0), np.zeros(routes.shape[:2], bool)
    for one, other in combinations(slots, 2):
        repeats |= one == other
    must_differ = ~np.isin(np.arange(routes.shape[1]), may_repeat)
    _refuse_rows(routes, (lowest < 0) & (highest >= 0), "mixes -1 with ids")
    _refuse_rows(routes, repeats & (highest > 0) & must_differ, "repeats an expert")
    zeros, captured = highest == 0, (highest > 0).any(axis=0)
    if zeros.any() and not captured.any():
        raise ReplayError(f"routed_experts is all zeros: the engine captured nothing. {how_to_get('routes')}")
    if place := _first(zeros & captured & must_differ):
        raise ReplayError(
            f"routed_experts row {place[0]}, layer {place[1]} is all zeros. No router repeats an expert, so the row "
            "was never written. Sample again, or mark such rows with -1."
        )
    return np.flatnonzero(zeros.any(axis=0) & ~captured).tolist()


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


def _refuse_rows(routes: np.ndarray, broken: np.ndarray, fault: str) -> None:
    if place := _first(broken):
        row, layer = place
        raise ReplayError(
            f"The route at position {row}, layer {layer} {fault}: routed_experts row {row}, layer {layer} is "
            f"{routes[place].tolist()}. A row is distinct expert ids, or all -1 where nothing was recorded. The "
            "routes are corrupt, or were read with another model's layer count and experts per token."
        )


def _first_outside(routes: np.ndarray, lowest: int, limit: int) -> tuple:
    in_range = not routes.size or lowest <= int(routes.min()) <= int(routes.max()) < limit
    return () if in_range else _first((routes < lowest) | (routes >= limit))


def _first(flags: np.ndarray) -> tuple:
    """The index of the first flag that is set, or ()."""
    return np.unravel_index(flags.argmax(), flags.shape) if flags.any() else ()
