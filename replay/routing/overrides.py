"""Temporary replacements for a module's `forward` that leave no trace on the model or on copies of it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class Override:
    """A callable that stands in for the attribute `name` of one module, inside `installed()`."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module = module
        self.name = name
        # Under this name `inspect.signature` finds the original, which transformers relies on.
        self.__wrapped__: Callable[..., Any] = getattr(module, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.__wrapped__, memo)

    def look_past_own_kind(self) -> None:
        """Call the original, not an override of the same type that someone else has installed."""
        while isinstance(self.__wrapped__, type(self)):
            self.__wrapped__ = self.__wrapped__.__wrapped__

    @contextmanager
    def installed(self) -> Iterator[None]:
        attributes = vars(self.module)
        previous = attributes.get(self.name)
        attributes[self.name] = self
        try:
            yield
        finally:
            if attributes.get(self.name) is self:  # anything else is the user's, set in the meantime
                del attributes[self.name]
                if previous is not None:
                    attributes[self.name] = previous


def in_backward() -> bool:
    """Whether this forward pass is a checkpoint's second run."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """Whether this forward pass is a checkpoint's first run."""
    if torch.compiler.is_compiling():
        return False
    # Reentrant checkpoints are autograd Functions, whose forward also turns forward-mode differentiation off.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return True
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
