"""The two places logits come from, read one vocabulary tile at a time, with the matching gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from replay.logprobs.tensors import compute_dtype, spans

# Elements per tile: about a last-level cache on a CPU, and enough to fill a GPU for far longer than a launch takes.
CPU_TILE = 2**21
GPU_TILE = 2**26
# With fewer columns than this, the matrix products lose speed.
NARROWEST_TILE = 512


def tile_elements(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else GPU_TILE


def vocabulary_tiles(rows: int, vocabulary: int, device: torch.device) -> list[slice]:
    return spans(vocabulary, max(tile_elements(device) // max(rows, 1) // NARROWEST_TILE, 1) * NARROWEST_TILE)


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
        self.dtype = self.gradient_dtype = compute_dtype(logits)
        self._index = unravel(rows, logits.shape[:-1])
        self._all_rows = len(rows) == logits.shape[:-1].numel()

    def tile(self, columns: slice) -> Tensor:
        values = self.logits[..., columns] if self._all_rows else self.logits[(*self._index, columns)]
        return values.to(self.dtype, memory_format=torch.contiguous_format, copy=True).flatten(0, -2)

    def whole_rows(self, rows: slice) -> Tensor:
        return self.logits[tuple(index[rows] for index in self._index)].to(self.dtype)

    def start_backward(self, needs_grad: Sequence[bool]) -> None:
        self._grad = (self.logits.new_empty if self._all_rows else self.logits.new_zeros)(self.logits.shape)

    def add_gradient(self, columns: slice, grad: Tensor) -> None:
        if self._all_rows:
            self._grad[..., columns] = grad.view(*self.logits.shape[:-1], -1)
        else:
            self._grad[(*self._index, columns)] = grad.to(self._grad.dtype)

    def gradients(self) -> tuple[Tensor | None, ...]:
        return (self._grad,)


class LinearHead:
    """`hidden[rows] @ weight.T + bias`. A tile spans all the rows, so it finishes its part of the weight gradient."""

    def __init__(self, rows: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.rows, self.hidden, self.weight, self.bias = rows, hidden, weight, bias
        self.vocabulary = len(weight)
        self.dtype = compute_dtype(hidden, weight)
        # Tensor cores multiply half-precision operands exactly and add in fp32. Elsewhere the operands are widened.
        self.gradient_dtype = weight.dtype if weight.is_cuda and hidden.dtype == weight.dtype else self.dtype
        self._states = (hidden if len(rows) == len(hidden) else hidden[rows]).to(self.gradient_dtype)

    def tile(self, columns: slice, rows: slice = slice(None)) -> Tensor:
        weight = self.weight[columns].to(self.gradient_dtype)
        logits = self._product(self._states[rows], weight.T)
        return logits if self.bias is None else logits.add_(self.bias[columns])

    def whole_rows(self, rows: slice) -> Tensor:
        tiles = vocabulary_tiles(self.weight.shape[1], self.vocabulary, self.weight.device)
        return torch.cat([self.tile(columns, rows) for columns in tiles], dim=1)

    def start_backward(self, needs_grad: Sequence[bool]) -> None:
        self._grad_states = torch.zeros_like(self._states, dtype=self.dtype) if needs_grad[0] else None
        self._grad_weight = self.weight.new_empty(self.weight.shape) if needs_grad[1] else None
        self._grad_bias = torch.empty_like(self.bias) if self.bias is not None and needs_grad[2] else None

    def add_gradient(self, columns: slice, grad: Tensor) -> None:
        if self._grad_bias is not None:
            self._grad_bias[columns] = grad.sum(0, dtype=self.dtype)
        grad = grad.to(self.gradient_dtype)
        if self._grad_weight is not None:
            self._grad_weight[columns] = grad.T @ self._states
        if self._grad_states is not None:
            self.add_weighted_rows(self._grad_states, columns, grad)

    def add_weighted_rows(self, total: Tensor, columns: slice, coefficients: Tensor) -> None:
        """`total += coefficients @ weight[columns]`."""
        weight = self.weight[columns].to(self.gradient_dtype)
        if self.gradient_dtype == self.dtype:
            total.addmm_(coefficients, weight)
        else:
            total += self._product(coefficients.to(self.gradient_dtype), weight)

    def gradients(self) -> tuple[Tensor | None, ...]:
        grad_hidden = None if self._grad_states is None else self.spread(self._grad_states)
        return grad_hidden, self._grad_weight, self._grad_bias

    def spread(self, grad_states: Tensor) -> Tensor:
        """The gradient of all of `hidden`, from that of these rows."""
        grad_states = grad_states.to(self.hidden.dtype)
        if len(self.rows) == len(self.hidden):
            return grad_states
        return torch.zeros_like(self.hidden).index_copy_(0, self.rows, grad_states)

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right if left.dtype == self.dtype else torch.mm(left, right, out_dtype=self.dtype)


Source = GivenLogits | LinearHead
