"""What a model does to its logits after the head, such as Granite's division or Gemma's softcap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENT_WISE: dict[str, Callable[..., Any]] = {
    "mul": torch.mul,
    "rmul": torch.mul,
    "imul": torch.mul,
    "div": torch.div,
    "truediv": torch.div,
    "itruediv": torch.div,
    "add": torch.add,
    "radd": torch.add,
    "iadd": torch.add,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "clamp": torch.clamp,
}
_ARITHMETIC = {*_ELEMENT_WISE, "sub", "rsub", "isub"}
# A cast would undo the fp32 arithmetic, and a cut vocabulary shows in the shape of the model's logits.
_LEFT_OUT = {"float", "to", "type", "type_as", "contiguous", "clone", "getitem", "view", "view_as", "reshape"}


@dataclass(frozen=True)
class Step:
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class LogitTransform:
    """Element-wise steps with constant operands, so they apply to any selection of logits."""

    steps: tuple[Step, ...]

    def __call__(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step.function(logits, *step.args, **dict(step.kwargs))
        return logits


class TransformTracer(TorchFunctionMode):
    """Follows one tensor through a forward pass. It skips what it does not know, so check the result.

    No such check shows a learned scale that is still 1 or a bias that is still 0, hence `met_another_tensor`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.followed: Tensor | None = None
        self.met_another_tensor = False
        self._steps: list[Step] = []

    @property
    def transform(self) -> LogitTransform | None:
        return LogitTransform(tuple(self._steps)) if self._steps else None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [operand for operand in (*args, *kwargs.values()) if isinstance(operand, Tensor)]
        if not args or not any(tensor is self.followed for tensor in tensors) or not isinstance(result, Tensor):
            return result
        name = getattr(func, "__name__", "").strip("_")
        if name in _ARITHMETIC and len(tensors) > 1:
            self.met_another_tensor = True
        elif name in _LEFT_OUT and args[0] is self.followed:
            self.followed = result
        elif name in _ELEMENT_WISE and args[0] is self.followed:
            self._steps.append(Step(_ELEMENT_WISE[name], tuple(args[1:]), tuple(kwargs.items())))
            self.followed = result
        return result
