"""Temporary replacements for a module's `forward` that leave no trace on the model or on copies of it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from replay.models.internals import forward_attribute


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


class _Replacement(Override):
    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__(module, forward_attribute(module))
        self._forward = forward

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Run `forward` in place of the module's own, inside its hooks.

    Unlike a new hook, this also takes effect in a model that has already been compiled.
    """
    return _Replacement(module, forward).installed()


def own_forward(module: nn.Module) -> Any:
    """What `replaced_forward` would replace."""
    return getattr(module, forward_attribute(module))
