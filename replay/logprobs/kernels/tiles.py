"""The two functions of `replay.logprobs.tiles`, each as one kernel that reads the tile once. One program per row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from replay.logprobs import tensors
from replay.logprobs.kernels import launching_on, with_contiguous_rows
from replay.logprobs.plan import Picks
from replay.logprobs.tiles import GradientTerms

LOWEST = tl.constexpr(tensors.LOWEST)
COLUMNS = tl.constexpr(1024)
PICKS = tl.constexpr(32)


def fold_tile(logits: Tensor, columns: slice, picks: Picks, scale: Tensor, moments: Tensor, picked: Tensor) -> None:
    logits = with_contiguous_rows(logits)
    with launching_on(logits):
        fold_kernel[(len(logits),)](
            logits, logits.stride(0), columns.start, logits.shape[1], picks.offsets, picks.ids, scale, *moments, picked
        )


def tile_gradient(logits: Tensor, columns: slice, picks: Picks, terms: GradientTerms, dtype: torch.dtype) -> Tensor:
    logits = with_contiguous_rows(logits)
    grad = logits.new_empty(logits.shape, dtype=dtype)
    with launching_on(logits):
        gradient_kernel[(len(logits),)](
            logits, logits.stride(0), columns.start, logits.shape[1], picks.offsets, picks.ids, *terms, grad
        )
    return grad


@triton.jit
def fold_block(logits, scale, peak, total, weighted):
    """A row's moments after one more block of logits, in which -inf marks padding."""
    new_peak = tl.maximum(peak, tl.max(logits, 0))
    drop = (peak - new_peak) * scale
    shifted = (logits - new_peak) * scale
    exponentials = tl.exp(shifted)
    weighted = (weighted + drop * total) * tl.exp(drop) + tl.sum(tl.maximum(shifted, LOWEST) * exponentials, 0)
    return new_peak, total * tl.exp(drop) + tl.sum(exponentials, 0), weighted


@triton.jit
def _picks_in_tile(ids, first, end, first_column, width):
    pick = first + tl.arange(0, PICKS)
    column = tl.load(ids + pick, pick < end, -1) - first_column
    return pick, column, (column >= 0) & (column < width)


@triton.jit
def fold_kernel(logits, stride, first_column, width, offsets, ids, scales, peaks, totals, weighteds, picked):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    scale = tl.load(scales + row)
    peak, total, weighted = tl.load(peaks + row), tl.load(totals + row), tl.load(weighteds + row)
    start = 0
    while start < width:
        column = start + tl.arange(0, COLUMNS)
        block = tl.where(column < width, tl.load(logits + column, column < width, 0).to(tl.float32), float("-inf"))
        peak, total, weighted = fold_block(block, scale, peak, total, weighted)
        start += COLUMNS
    tl.debug_barrier()  # every thread has read the old moments
    tl.store(peaks + row, peak)
    tl.store(totals + row, total)
    tl.store(weighteds + row, weighted)

    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    while first < end:
        pick, local, inside = _picks_in_tile(ids, first, end, first_column, width)
        tl.store(picked + pick, tl.load(logits + local, inside, 0).to(tl.float32), inside)
        first += PICKS


@triton.jit
def gradient_kernel(
    logits, stride, first_column, width, offsets, ids, scales, peaks, log_totals, constants, slopes, of_picks, grad
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    grad += row * width
    scale, peak, log_total = tl.load(scales + row), tl.load(peaks + row), tl.load(log_totals + row)
    constant = tl.load(constants + row)
    start = 0
    while start < width:
        column = start + tl.arange(0, COLUMNS)
        block = tl.where(column < width, tl.load(logits + column, column < width, 0).to(tl.float32), float("-inf"))
        logprobs = (block - peak) * scale - log_total
        probabilities = tl.exp(logprobs)
        values = probabilities * constant
        if slopes is not None:
            values += probabilities * tl.maximum(logprobs, LOWEST) * tl.load(slopes + row)
        tl.store(grad + column, values.to(grad.dtype.element_ty), column < width)
        start += COLUMNS

    tl.debug_barrier()  # the picks overwrite what other threads stored
    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    while first < end:
        pick, local, inside = _picks_in_tile(ids, first, end, first_column, width)
        tl.store(grad + local, tl.load(of_picks + pick, inside, 0).to(grad.dtype.element_ty), inside)
        first += PICKS
