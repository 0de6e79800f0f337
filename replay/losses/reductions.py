"""Masked arithmetic shared by the losses and their metrics."""

import math

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0
# Stands in for a live logprob of -inf, so that a zero weight times it is still zero.
MIN_LOGPROB = -1e4


def clean_logprobs(logprobs: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, logprobs.to(dtype), 0.0).clamp(min=MIN_LOGPROB)


def row_sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def row_max(values: Tensor) -> Tensor:
    return values.amax(1, keepdim=True) if values.shape[1] else row_sum(values)


def within(values: Tensor, low: float | None, high: float | None) -> Tensor:
    """Both ends are included."""
    if low is None:
        return values <= (math.inf if high is None else high)
    return values >= low if high is None else (values >= low) & (values <= high)


def extremes(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest live value; inf and -inf when there is none."""
    if not values.numel():
        return values.new_full((), math.inf), values.new_full((), -math.inf)
    return torch.where(mask, values, math.inf).amin(), torch.where(mask, values, -math.inf).amax()


def bucket_of(values: Tensor, starts: tuple[float, ...]) -> Tensor:
    """How many of `starts` each value has reached. `torch.bucketize` would need them copied to the device first."""
    index = torch.zeros_like(values, dtype=torch.uint8)
    for start in starts:
        index += (values >= start).to(torch.uint8)
    return index.long()


def bucket_sums(values: Tensor, index: Tensor, buckets: int) -> Tensor:
    """[buckets]. Each row is summed on its own first, which runs in parallel and does not depend on the split."""
    return values.new_zeros(values.shape[0], buckets).scatter_add_(1, index, values).sum(0)
