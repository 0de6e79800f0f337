"""Triton kernels for the softmax over a support and over a tile. Only `self_check` decides that they may be used.

The support's kernels fuse gather, dot product, softmax and entropy, and need no atomics for their gradients. A pointer
passed as `None` compiles its part of a kernel away. That is how the same kernels give bare logits, for a head whose
bias or transform must come between the dot product and the softmax. Triton launches on the current device, which need
not be the one that holds the head, hence `device_of`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs import tiles
from replay.logprobs.plan import Picks
from replay.logprobs.tiles import GradientTerms

LOWEST = tl.constexpr(tiles.LOWEST)
# A tile's row is read COLUMNS logits at a time, and its picks PICKS at a time.
COLUMNS = tl.constexpr(1024)
PICKS = tl.constexpr(32)
# A block is MEMBERS rows of a matrix by FEATURES of its columns: 32 values a thread, in 16-byte loads.
MEMBERS = tl.constexpr(8)
FEATURES = tl.constexpr(512)
# Most rows hold the commonest ids. Their long sums are cut into runs that separate programs add up first.
SHORTEST_RUN = 128
MOST_RUNS = 4096


def fold_tile(logits: Tensor, columns: slice, picks: Picks, scale: Tensor, moments: Tensor, picked: Tensor) -> None:
    """`tiles.fold_tile` in one read of the tile."""
    with torch.cuda.device_of(logits):
        fold_kernel[(len(logits),)](*_tile(logits, columns, picks), scale, *moments, picked)


def tile_gradient(logits: Tensor, columns: slice, picks: Picks, terms: GradientTerms, dtype: torch.dtype) -> Tensor:
    """`tiles.tile_gradient` in one read of the tile."""
    grad = logits.new_empty(logits.shape, dtype=dtype)
    with torch.cuda.device_of(logits):
        gradient_kernel[(len(logits),)](*_tile(logits, columns, picks), *terms, grad)
    return grad


def member_scores(hidden: Tensor, weight: Tensor, picks: Picks, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Logprobs `[P]` and entropies `[R]`, at inverse temperatures `scale [R]`."""
    return _Members.apply(hidden, weight, picks, scale)


def member_logits(hidden: Tensor, weight: Tensor, picks: Picks) -> Tensor:
    return _Members.apply(hidden, weight, picks, None)[0]


class _Members(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, picks: Picks, scale: Tensor | None) -> tuple[Any, ...]:
        logits = hidden.new_empty(picks.ids.shape, dtype=torch.float32)
        logprobs, entropy = (None, None) if scale is None else (torch.empty_like(logits), torch.empty_like(scale))
        operands = (*_matrix(hidden), *_matrix(weight), picks.rows, picks.offsets, picks.ids)
        with torch.cuda.device_of(hidden):
            forward_kernel[(len(picks.rows),)](*operands, scale, logits, logprobs, entropy, WIDTH=hidden.shape[1])
        ctx.picks = picks
        ctx.save_for_backward(hidden, weight, scale, logprobs, entropy)
        ctx.set_materialize_grads(False)
        return (logits, None) if scale is None else (logprobs, entropy)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_values: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, scale, logprobs, entropy = ctx.saved_tensors
        picks: Picks = ctx.picks
        grad_values = (
            torch.zeros_like(picks.ids, dtype=torch.float32) if grad_values is None else grad_values.contiguous()
        )
        grad_entropy = None if grad_entropy is None else grad_entropy.contiguous()
        grad_logits = grad_values if scale is None else torch.empty_like(grad_values)
        grad_hidden = hidden.new_zeros(hidden.shape) if ctx.needs_input_grad[0] else None
        operands = (*_matrix(weight), picks.rows, picks.offsets, picks.ids, scale, logprobs, entropy)
        with torch.cuda.device_of(hidden):
            backward_kernel[(len(picks.rows),)](
                *operands, grad_values, grad_entropy, grad_logits, grad_hidden, WIDTH=hidden.shape[1]
            )
            grad_weight = _weight_gradient(hidden, weight, picks, grad_logits) if ctx.needs_input_grad[1] else None
        return grad_hidden, grad_weight, None, None


def _matrix(matrix: Tensor) -> tuple[Tensor, int]:
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def _tile(logits: Tensor, columns: slice, picks: Picks) -> tuple[Any, ...]:
    return *_matrix(logits), columns.start, logits.shape[1], picks.offsets, picks.ids


def _weight_gradient(hidden: Tensor, weight: Tensor, picks: Picks, grad_logits: Tensor) -> Tensor:
    """Sorting by id gives every row of the result one writer and one order of addition."""
    vocabulary, width = weight.shape
    ids, order = picks.ids.int().sort(stable=True)
    offsets = torch.searchsorted(ids, torch.arange(vocabulary + 1, dtype=ids.dtype, device=ids.device))
    terms = (*_matrix(hidden), picks.rows[picks.owners[order]], grad_logits[order])
    run = max(SHORTEST_RUN, len(ids) // MOST_RUNS)
    runs, blocks = len(ids) // run, triton.cdiv(width, FEATURES.value)
    run_sums, grad_weight = grad_logits.new_empty(runs + 1, width), weight.new_empty(weight.shape)
    if runs:
        run_sums_kernel[(runs, blocks)](*terms, ids, run, run_sums, WIDTH=width)
    weight_gradient_kernel[(vocabulary,)](*terms, offsets, run, run_sums, grad_weight, WIDTH=width)
    return grad_weight


@triton.jit
def _fold_block(logits, scale, peak, total, weighted):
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
        peak, total, weighted = _fold_block(block, scale, peak, total, weighted)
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


@triton.jit
def _gather(table, stride, rows, live, feature, WIDTH: tl.constexpr):
    mask = live[:, None] & (feature < WIDTH)[None, :]
    return tl.load(table + rows[:, None] * stride + feature[None, :], mask, 0).to(tl.float32)


@triton.jit
def _weighted_sum(table, stride, rows, coefficients, first, end, feature, WIDTH: tl.constexpr):
    """The sum of `coefficients[i] * table[rows[i], feature]` for i from `first` to `end`."""
    total = tl.zeros([MEMBERS, FEATURES], tl.float32)
    while first < end:
        member = first + tl.arange(0, MEMBERS)
        live = member < end
        block = _gather(table, stride, tl.load(rows + member, live, 0), live, feature, WIDTH)
        total += block * tl.load(coefficients + member, live, 0)[:, None]
        first += MEMBERS
    return tl.sum(total, 0)


@triton.jit
def forward_kernel(
    hidden, hidden_stride, weight, weight_stride, rows, offsets, ids, scales, logits, logprobs, entropy,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """One program per row."""
    row = tl.program_id(0)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    hidden += tl.load(rows + row) * hidden_stride
    peak, total, weighted = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    first = start
    while first < end:
        member = first + tl.arange(0, MEMBERS)
        live = member < end
        member_ids = tl.load(ids + member, live, 0)
        products = tl.zeros([MEMBERS, FEATURES], tl.float32)
        for first_feature in range(0, WIDTH, FEATURES):
            feature = first_feature + tl.arange(0, FEATURES)
            state = tl.load(hidden + feature, feature < WIDTH, 0).to(tl.float32)
            products += _gather(weight, weight_stride, member_ids, live, feature, WIDTH) * state[None, :]
        dots = tl.sum(products, 1)
        tl.store(logits + member, dots, live)
        if scales is not None:
            padded = tl.where(live, dots, float("-inf"))
            peak, total, weighted = _fold_block(padded, tl.load(scales + row), peak, total, weighted)
        first += MEMBERS

    if scales is not None:
        scale, log_total = tl.load(scales + row), tl.log(total)
        tl.store(entropy + row, log_total - weighted / total)
        tl.debug_barrier()  # other threads stored these logits
        while start < end:
            each = start + tl.arange(0, MEMBERS)
            tl.store(logprobs + each, (tl.load(logits + each, each < end, 0) - peak) * scale - log_total, each < end)
            start += MEMBERS


@triton.jit
def _softmax_backward(row, start, end, scales, logprobs, entropy, grad_logprobs, grad_entropy, grad_logits):
    upstream = tl.zeros([MEMBERS], tl.float32)
    first = start
    while first < end:
        member = first + tl.arange(0, MEMBERS)
        upstream += tl.load(grad_logprobs + member, member < end, 0)
        first += MEMBERS
    upstream_sum, scale = tl.sum(upstream, 0), tl.load(scales + row)
    while start < end:
        each = start + tl.arange(0, MEMBERS)
        logprob = tl.load(logprobs + each, each < end, 0)
        grad = tl.load(grad_logprobs + each, each < end, 0) - tl.exp(logprob) * upstream_sum
        if grad_entropy is not None:
            surprise = tl.maximum(logprob, LOWEST) + tl.load(entropy + row)
            grad -= tl.exp(logprob) * surprise * tl.load(grad_entropy + row)
        tl.store(grad_logits + each, grad * scale, each < end)
        start += MEMBERS


@triton.jit
def backward_kernel(
    weight, weight_stride, rows, offsets, ids, scales, logprobs, entropy,
    grad_logprobs, grad_entropy, grad_logits, grad_hidden, WIDTH: tl.constexpr,
):  # fmt: skip
    """One program per row: the gradient of its members' logits, then that of its hidden state."""
    row = tl.program_id(0)
    start, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    if scales is not None:
        _softmax_backward(row, start, end, scales, logprobs, entropy, grad_logprobs, grad_entropy, grad_logits)
        tl.debug_barrier()  # other threads stored these gradients
    if grad_hidden is not None:
        destination = grad_hidden + tl.load(rows + row) * WIDTH
        for first_feature in range(0, WIDTH, FEATURES):
            feature = first_feature + tl.arange(0, FEATURES)
            total = _weighted_sum(weight, weight_stride, ids, grad_logits, start, end, feature, WIDTH)
            tl.store(destination + feature, total.to(grad_hidden.dtype.element_ty), feature < WIDTH)


@triton.jit
def run_sums_kernel(hidden, stride, rows, coefficients, ids, run, run_sums, WIDTH: tl.constexpr):
    """One program per run of sorted members and block of features. It works only if the run holds a single id."""
    index = tl.program_id(0).to(tl.int64)
    start = index * run
    if tl.load(ids + start) == tl.load(ids + start + run - 1):
        feature = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
        total = _weighted_sum(hidden, stride, rows, coefficients, start, start + run, feature, WIDTH)
        tl.store(run_sums + index * WIDTH + feature, total, feature < WIDTH)


@triton.jit
def weight_gradient_kernel(
    hidden, stride, rows, coefficients, offsets, run, run_sums, grad_weight, WIDTH: tl.constexpr
):
    """One program per id: the runs that lie wholly among its members, and the members before and after those."""
    token = tl.program_id(0).to(tl.int64)
    start, end = tl.load(offsets + token), tl.load(offsets + token + 1)
    first_run, end_run = (start + run - 1) // run, end // run
    before = tl.minimum(first_run * run, end)
    after = tl.maximum(end_run * run, before)
    for first_feature in range(0, WIDTH, FEATURES):
        feature = first_feature + tl.arange(0, FEATURES)
        total = tl.zeros([FEATURES], tl.float32)
        if start < before:
            total += _weighted_sum(hidden, stride, rows, coefficients, start, before, feature, WIDTH)
        first = first_run
        while first < end_run:
            runs = first + tl.arange(0, MEMBERS)
            total += tl.sum(_gather(run_sums, WIDTH, runs, runs < end_run, feature, WIDTH), 0)
            first += MEMBERS
        if after < end:
            total += _weighted_sum(hidden, stride, rows, coefficients, after, end, feature, WIDTH)
        tl.store(grad_weight + token * WIDTH + feature, total.to(grad_weight.dtype.element_ty), feature < WIDTH)
