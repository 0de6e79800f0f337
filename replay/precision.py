"""Computing in half precision: over fp32 master weights, and at a usable speed on CPUs that lack the instructions."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from replay.models.internals import CHECKPOINT_FUNCTIONS, TorchDispatchMode, cpu_has_bf16, own_parameters, tree_map_only
from replay.models.wrappers import layers_of

HALF_DTYPES = (torch.bfloat16, torch.float16)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul", "_grouped_mm")
# With fewer rows than this, converting the weights costs more than the slow kernel does.
_FEWEST_ROWS = 4


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    # torch 2.11 cannot trace `is_autocast_available`.
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def compute_in(model: nn.Module, dtype: torch.dtype, spared: Collection[Tensor] = ()) -> None:
    """Make every forward pass of `model` use `dtype` copies of its fp32 parameters, except those in `spared`.

    The model then computes as the stock one loaded in `dtype` does, and its gradients accumulate in fp32. Autocast
    would miss the experts' grouped product, and would round the routers that ask for fp32. Each layer casts its
    own parameters, so that activation checkpointing frees the copies and makes them again. Enable that first.
    """
    spared_ids = set(map(id, spared))
    layers = list(layers_of(model))
    in_layers = {module for layer in layers for module in layer.modules()}
    scopes = {layer: list(layer.modules()) for layer in layers}
    scopes[model] = [module for module in model.modules() if module not in in_layers]
    for scope, modules in scopes.items():
        slots = [
            (module, name)
            for module in modules
            for name, parameter in own_parameters(module).items()
            if parameter is not None and parameter.dtype == torch.float32 and id(parameter) not in spared_ids
        ]
        if slots:
            _Casts(slots, dtype).attach(scope)


class _Casts:
    """Sets cast copies as attributes. The parameters that they hide stay registered for DDP and the optimiser."""

    def __init__(self, slots: list[tuple[nn.Module, str]], dtype: torch.dtype) -> None:
        self._slots, self._dtype = slots, dtype
        self._depth = 0

    def attach(self, scope: nn.Module) -> None:
        scope.register_forward_pre_hook(self._show)
        scope.register_forward_hook(self._hide, always_call=True)
        # A layer is checkpointed inside its hooks, so they miss the second run.
        for name in vars(scope).keys() & CHECKPOINT_FUNCTIONS:
            vars(scope)[name] = partial(self._checkpointed, vars(scope)[name])

    def _checkpointed(
        self, checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        def with_casts(*args: Any, **kwargs: Any) -> Any:
            try:
                self._show()
                return forward(*args, **kwargs)
            finally:
                self._hide()

        return checkpoint(with_casts, *args, **kwargs)

    def _show(self, *_: Any) -> None:
        self._depth += 1
        for module, name in self._slots if self._depth == 1 else ():
            vars(module)[name] = own_parameters(module)[name].to(self._dtype)

    def _hide(self, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)  # this hook also runs when an earlier pre-hook raised
        for module, name in () if self._depth else self._slots:
            vars(module).pop(name, None)


def avoid_cudnn_attention() -> None:
    """cuDNN attention builds a plan, of up to a second, for each new shape, and rollouts seldom repeat one.

    The switch holds for the process, because activation checkpointing runs attention again during backward.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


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
        name = func.overloadpacket.__name__
        if name not in _PRODUCTS or "out" in kwargs or not _worth_widening(name, args):
            return func(*args, **kwargs)
        if name == "_grouped_mm":
            if len(args) == 3 and not kwargs and (args[0].ndim, args[1].ndim) == (2, 3):
                return _product_by_expert(*args)
            # `out_dtype`, the fifth argument, asks for half precision.
            args, kwargs = args[:4], {key: value for key, value in kwargs.items() if key != "out_dtype"}
        dtype = args[0].dtype
        return func(*tree_map_only(Tensor, lambda x: x.float() if x.dtype == dtype else x, args), **kwargs).to(dtype)


def _product_by_expert(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """One expert's widened weights stay in cache. Widening all at once costs more in fresh pages than the product."""
    result = rows.new_zeros(len(rows), weights.shape[2])
    for weight, (start, end) in zip(weights, pairwise([0, *ends.tolist()]), strict=True):
        if start < end:
            result[start:end] = rows[start:end].float() @ weight.float()
    return result


def _worth_widening(name: str, args: Sequence[Any]) -> bool:
    if args[0].dtype not in HALF_DTYPES or args[0].device.type != "cpu":
        return False
    if name != "mm":
        return True
    left, right = args[:2]
    is_dot_product_layout = left.stride(1) == 1 and right.stride(0) == 1
    return left.shape[0] >= _FEWEST_ROWS or not is_dot_product_layout
