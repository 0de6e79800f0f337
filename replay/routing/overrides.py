"""Temporary replacements for a module's `forward` that leave no trace on the model or on copies of it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class Override:
    """Stands in for the callable attribute `name` of one module, inside `installed()`. Subclasses define `run`."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module = module
        self.name = name
        self.original: Callable[..., Any] = getattr(module, name)
        # A checkpoint's second run may happen inside a later block, whose override must not run as well.
        while type(earlier := override_behind(self.original)) is type(self):
            self.original = earlier.original

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        """A model that is copied inside a block gets an override that does nothing."""
        inert = Override.__new__(Override)
        inert.original = copy.deepcopy(self.original, memo)
        return inert

    @contextmanager
    def installed(self) -> Iterator[None]:
        attributes = vars(self.module)
        previous = attributes.get(self.name)
        # torch.compile recompiles for every new callable object, but not for a new object's bound method.
        attributes[self.name] = self.call
        try:
            yield
        finally:
            if override_behind(attributes.get(self.name)) is self:  # anything else is the user's, set meanwhile
                del attributes[self.name]
                if previous is not None:
                    attributes[self.name] = previous


def override_behind(attribute: Any) -> Any:
    owner = getattr(attribute, "__self__", None)
    return owner if isinstance(owner, Override) else None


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
