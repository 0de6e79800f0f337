"""Masked arithmetic shared by the losses and their metrics.

Masks are mostly 0/1 floats here: on a CPU, operations that read or write bools are several times slower. Work that
has no gradient is done in place where it can be, because a fresh buffer costs more than the arithmetic on it.
"""

import math

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
# Stands in for a live logprob of -inf, so that a zero weight times it is still zero.
MIN_LOGPROB = -1e4


def clean_logprobs(logprobs: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, logprobs.to(dtype), 0.0).clamp_(min=MIN_LOGPROB)


def row_sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def row_max(values: Tensor) -> Tensor:
    return values.amax(1, keepdim=True) if values.shape[1] else row_sum(values)


def within(values: Tensor, low: float | None, high: float | None) -> Tensor:
    """Both ends are included."""
    if low is None:
        return values <= (math.inf if high is None else high)
    return values >= low if high is None else (values >= low) & (values <= high)


def as_floats(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.ne(mask.detach(), 0, out=torch.empty_like(mask, dtype=dtype))


def dot(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten().dot(right.flatten())


def row_dot(values: Tensor, factor: Tensor) -> Tensor:
    """[B, 1]: the row sums of `values * factor`, without forming that product when `factor` is [B, 1]."""
    return row_sum(values) * factor if factor.shape[1] == 1 else row_sum(values * factor)


def least(values: Tensor, live: Tensor, scratch: Tensor) -> Tensor:
    """The least of values that are 0 where masked, or inf if none is live."""
    if not values.numel():
        return values.new_full((), math.inf)
    nan_where_masked = torch.div(values, live, out=scratch)
    return nan_where_masked.nan_to_num_(math.inf, math.inf, -math.inf).amin()


def greatest(values: Tensor) -> Tensor:
    """The greatest of values that are 0 where masked and never negative."""
    return values.amax() if values.numel() else values.sum()
