"""The two places logits come from, read one vocabulary tile at a time, with the matching gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from replay.logprobs.tensors import compute_dtype, spans, sparse_zeros_like

# Elements per tile: about a last-level cache on a CPU, and enough to fill a GPU for far longer than a launch takes.
CPU_TILE = 2**21
GPU_TILE = 2**26
# With fewer columns than this, the matrix products lose speed.
NARROWEST_TILE = 512


def tile_elements(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else GPU_TILE


def tile_width(rows: int, device: torch.device) -> int:
    return max(tile_elements(device) // max(rows, 1) // NARROWEST_TILE, 1) * NARROWEST_TILE


def unravel(rows: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """`torch.unravel_index` without its blocking copy of `shape` to the device."""
    indexes = []
    for size in reversed(shape):
        indexes.append(rows % max(size, 1))
        rows = rows // max(size, 1)
    return tuple(reversed(indexes))


class GivenLogits:
    """Some rows of `logits [..., V]`. It never flattens them whole, which would copy a slice like `logits[:, :-1]`."""

    def __init__(self, rows: Tensor, logits: Tensor) -> None:
        self.logits = logits
        self.vocabulary = logits.shape[-1]
        self.dtype, self.gradient_dtype = compute_dtype(logits), logits.dtype
        self._index = unravel(rows, logits.shape[:-1])
        self._all_rows = len(rows) == logits.shape[:-1].numel()

    def tile(self, columns: slice) -> Tensor:
        """In the logits' own dtype, and possibly a view of them."""
        return self.logits[..., columns].flatten(0, -2) if self._all_rows else self.logits[..., columns][self._index]

    def whole_rows(self, rows: slice) -> Tensor:
        return self.logits[tuple(index[rows] for index in self._index)].to(self.dtype)

    def start_backward(self, needs_grad: Sequence[bool]) -> None:
        self._grad = (self.logits.new_empty if self._all_rows else self.logits.new_zeros)(self.logits.shape)

    def add_gradient(self, columns: slice, grad: Tensor) -> None:
        if self._all_rows:
            self._grad[..., columns] = grad.reshape(*self.logits.shape[:-1], -1)
        else:
            self._grad[..., columns][self._index] = grad.to(self._grad.dtype)

    def gradients(self) -> tuple[Tensor | None, ...]:
        return (self._grad,)


class LinearHead:
    """`hidden[rows] @ weight.T + bias`. A tile spans all the rows, so it finishes its part of the weight gradient.

    A tile's columns are a slice of the vocabulary or a tensor of distinct ids.
    """

    def __init__(self, rows: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.rows, self.hidden, self.weight, self.bias = rows, hidden, weight, bias
        self.vocabulary = len(weight)
        self.dtype = compute_dtype(hidden, weight)
        # Tensor cores multiply half-precision operands exactly and add in fp32. Elsewhere the operands are widened.
        self.gradient_dtype = weight.dtype if weight.is_cuda and hidden.dtype == weight.dtype else self.dtype
        self.states = (hidden if len(rows) == len(hidden) else hidden.index_select(0, rows)).to(self.gradient_dtype)

    def tile(self, columns: slice | Tensor, rows: slice = slice(None)) -> Tensor:
        states, weight = self.states[rows], self._weight_of(columns).T
        logits = states @ weight if states.dtype == self.dtype else torch.mm(states, weight, out_dtype=self.dtype)
        return logits if self.bias is None else logits.add_(self.bias[columns])

    def whole_rows(self, rows: slice) -> Tensor:
        tiles = spans(self.vocabulary, tile_width(self.weight.shape[1], self.weight.device))
        return torch.cat([self.tile(columns, rows) for columns in tiles], dim=1)

    def start_backward(self, needs_grad: Sequence[bool]) -> None:
        self._grad_states = torch.zeros_like(self.states, dtype=self.dtype) if needs_grad[0] else None
        self._grad_weight = sparse_zeros_like(self.weight) if needs_grad[1] else None
        self._grad_bias = torch.empty_like(self.bias) if self.bias is not None and needs_grad[2] else None

    def add_gradient(self, columns: slice | Tensor, grad: Tensor) -> None:
        if self._grad_bias is not None:
            self._grad_bias[columns] = grad.sum(0, dtype=self.dtype).to(self._grad_bias.dtype)
        grad = grad.to(self.gradient_dtype)
        if self._grad_weight is not None:
            self._grad_weight[columns] = (grad.T @ self.states).to(self.weight.dtype)
        if self._grad_states is not None:
            self.add_weighted_rows(self._grad_states, columns, grad)

    def add_weighted_rows(self, total: Tensor, columns: slice | Tensor, coefficients: Tensor) -> None:
        """`total += coefficients @ weight[columns]`, without rounding the product."""
        coefficients, weight = coefficients.to(self.gradient_dtype), self._weight_of(columns)
        if weight.dtype == total.dtype:
            total.addmm_(coefficients, weight)
        else:
            torch.addmm(total, coefficients, weight, out_dtype=total.dtype, out=total)

    def gradients(self) -> tuple[Tensor | None, ...]:
        grad_hidden = None if self._grad_states is None else spread(self._grad_states, self.rows, self.hidden)
        return grad_hidden, self._grad_weight, self._grad_bias

    def _weight_of(self, columns: slice | Tensor) -> Tensor:
        weight = self.weight[columns] if isinstance(columns, slice) else self.weight.index_select(0, columns)
        return weight.to(self.gradient_dtype)


def spread(grad_rows: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:
    """The gradient of all of `hidden`, from that of `hidden[rows]`."""
    grad_rows = grad_rows.to(hidden.dtype)
    return grad_rows if len(rows) == len(hidden) else torch.zeros_like(hidden).index_copy_(0, rows, grad_rows)


Source = GivenLogits | LinearHead
