"""Half-precision matrix products at a usable speed on CPUs that have no instructions for them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from replay.models.internals import TorchDispatchMode, cpu_has_bf16, tree_map_only

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul", "_grouped_mm")
# With fewer rows than this, converting the weights costs more than the slow kernel does.
_FEWEST_ROWS = 4


def has_native_bf16(device: torch.device | str) -> bool:
    """Whether `device` multiplies bf16 matrices in hardware. Without that, torch is 6 to 100 times slower than fp32."""
    return torch.device(device).type != "cpu" or cpu_has_bf16()


def emulated_half_matmuls(device: torch.device | str) -> AbstractContextManager[Any]:
    """Compute half-precision products in fp32 and round the result, where `device` has no faster way.

    bf16 hardware also accumulates in fp32 and rounds once, so the numbers are those of a bf16 model. On a GPU or a
    recent CPU this does nothing. A backward pass is covered if it runs inside the context.
    """
    return nullcontext() if has_native_bf16(device) else _WidenedProducts()


class _WidenedProducts(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ not in _PRODUCTS or "out" in kwargs or not _worth_widening(func, args):
            return func(*args, **kwargs)
        if func.overloadpacket.__name__ == "_grouped_mm" and _is_rows_by_experts(args, kwargs):
            return _product_by_expert(*args[:3])
        dtype = args[0].dtype
        widened = tree_map_only(Tensor, lambda x: x.float() if x.dtype == dtype else x, args)
        if func.overloadpacket.__name__ == "_grouped_mm":
            widened = widened[:4]  # the fifth argument asks for the half-precision output type
            kwargs = {name: value for name, value in kwargs.items() if name != "out_dtype"}
        return func(*widened, **kwargs).to(dtype)


def _is_rows_by_experts(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return len(args) == 3 and not kwargs and (args[0].ndim, args[1].ndim) == (2, 3)


def _product_by_expert(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """One expert's widened weights stay in cache. Widening all at once costs more in fresh pages than the product."""
    result = rows.new_zeros(len(rows), weights.shape[2])
    for weight, (start, end) in zip(weights, pairwise([0, *ends.tolist()]), strict=True):
        if start < end:
            result[start:end] = rows[start:end].float() @ weight.float()
    return result


def _worth_widening(func: Any, args: Sequence[Any]) -> bool:
    if args[0].dtype not in _HALF_DTYPES or args[0].device.type != "cpu":
        return False
    if func.overloadpacket.__name__ != "mm":
        return True
    left, right = args[:2]
    is_dot_product_layout = left.stride(1) == 1 and right.stride(0) == 1
    return left.shape[0] >= _FEWEST_ROWS or not is_dot_product_layout
