"""The two places logits come from, read one vocabulary tile at a time, with the matching gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from replay.precision import compute_dtype

# Elements per tile: about a last-level cache on a CPU, and enough to fill a GPU for far longer than a launch takes.
CPU_TILE = 2**21
GPU_TILE = 2**26
# With fewer columns than this, the matrix products lose speed.
NARROWEST_TILE = 512
ALL = slice(None)


def tile_elements(device: torch.device) -> int:
    return CPU_TILE if device.type == "cpu" else GPU_TILE


def tile_width(rows: int, device: torch.device, at_least: int = 0) -> int:
    """The columns of a tile with this many rows, which holds the device's usual number of elements, or `at_least`."""
    return max(max(tile_elements(device), at_least) // max(rows, 1) // NARROWEST_TILE, 1) * NARROWEST_TILE


def spans(total: int, step: int, first: int = 0) -> list[slice]:
    """Cut the range from `first` to `total` into slices of `step`. The last may be shorter."""
    return [slice(start, min(start + step, total)) for start in range(first, total, step)]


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

    def tile(self, columns: slice, rows: slice = ALL) -> Tensor:
        """In the logits' own dtype, and possibly a view of them."""
        logits = self.logits[..., columns]
        return logits.flatten(0, -2) if self._all_rows and rows == ALL else logits[tuple(i[rows] for i in self._index)]

    def start_backward(self, needs_grad: Sequence[bool]) -> None:
        self._grad = (self.logits.new_empty if self._all_rows else self.logits.new_zeros)(self.logits.shape)

    def add_gradient(self, columns: slice, grad: Tensor, rows: slice = ALL) -> None:
        assert rows == ALL
        if self._all_rows:
            self._grad[..., columns] = grad.reshape(*self.logits.shape[:-1], -1)
        else:
            self._grad[..., columns][self._index] = grad.to(self._grad.dtype)

    def gradients(self) -> tuple[Tensor | None, ...]:
        return (self._grad,)


class ProjectedLogits:
    """`hidden[rows] @ weight.T + bias`, and its gradients."""

    def __init__(self, rows: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        self.rows, self.hidden, self.weight, self.bias = rows, hidden, weight, bias
        self.vocabulary = len(weight)
        self.dtype = compute_dtype(hidden, weight)
        # Tensor cores multiply half-precision operands exactly and add in fp32. Elsewhere the operands are widened.
        self.gradient_dtype = weight.dtype if weight.is_cuda and hidden.dtype == weight.dtype else self.dtype
        self.states = (hidden if len(rows) == len(hidden) else hidden.index_select(0, rows)).to(self.gradient_dtype)

    def tile(self, columns: slice, rows: slice = ALL) -> Tensor:
        states, weight = self.states[rows], self.weight[columns]
        if states.dtype != self.dtype:
            logits = torch.mm(states, weight.T, out_dtype=self.dtype)
        else:
            logits = states.new_empty(len(states), len(weight))
            for piece in self._pieces(weight):
                torch.mm(states, weight[piece].to(self.dtype).T, out=logits[:, piece])
        return logits if self.bias is None else logits.add_(self.bias[columns])

    def start_backward(self, needs_grad: Sequence[bool]) -> None:
        self._grad_states = torch.zeros_like(self.states, dtype=self.dtype) if needs_grad[0] else None
        self._grad_weight = self.weight.new_empty(self.weight.shape) if needs_grad[1] else None
        wants_bias = self.bias is not None and needs_grad[2]
        self._grad_bias = self.weight.new_zeros(self.vocabulary, dtype=self.dtype) if wants_bias else None

    def add_gradient(self, columns: slice, grad: Tensor, rows: slice = ALL) -> None:
        """Take in one tile's gradient. Every column must come, and its first rows first."""
        if self._grad_bias is not None:
            self._grad_bias[columns] += grad.sum(0, dtype=self.dtype)
        grad = grad.to(self.gradient_dtype)
        if self._grad_states is not None:
            self.add_weighted_rows(self._grad_states[rows], columns, grad)
        if self._grad_weight is not None:
            total, states, is_first = self._grad_weight[columns], self.states[rows], not rows.start
            for piece in self._pieces(total):
                part = total[piece]
                if part.dtype != states.dtype:
                    part = torch.empty_like(part, dtype=states.dtype) if is_first else part.to(states.dtype)
                # Unless it was widened, the sum is made in place and the assignment copies nothing.
                total[piece] = part.addmm_(grad[:, piece].T, states, beta=0 if is_first else 1)

    def add_weighted_rows(self, total: Tensor, columns: slice, coefficients: Tensor) -> None:
        """`total += coefficients @ weight[columns]`, without rounding the product."""
        coefficients, weight = coefficients.to(self.gradient_dtype), self.weight[columns]
        if coefficients.dtype != total.dtype:
            torch.addmm(total, coefficients, weight, out_dtype=total.dtype, out=total)
        else:
            for piece in self._pieces(weight):
                total.addmm_(coefficients[:, piece], weight[piece].to(total.dtype))

    def gradients(self) -> tuple[Tensor | None, ...]:
        grad_hidden = None if self._grad_states is None else spread(self._grad_states, self.rows, self.hidden)
        return grad_hidden, self._grad_weight, self._grad_bias

    def _pieces(self, weight: Tensor) -> list[slice]:
        """Rows of the head that have to be widened are taken a tile's worth at a time."""
        is_widened = weight.dtype != self.gradient_dtype
        return spans(len(weight), tile_width(weight.shape[1], weight.device)) if is_widened else [ALL]


def spread(grad_rows: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:
    """The gradient of all of `hidden`, from that of `hidden[rows]`."""
    grad_rows = grad_rows.to(hidden.dtype)
    return grad_rows if len(rows) == len(hidden) else torch.zeros_like(hidden).index_copy_(0, rows, grad_rows)


Source = GivenLogits | ProjectedLogits
