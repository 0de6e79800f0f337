"""Temporary replacements for a module's `forward` that leave no trace on the model or on copies of it."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from replay.models.internals import call_attribute, forward_attribute

_installing = threading.Lock()


class _InThread(threading.local):
    """torch.compile can guard on this, which it cannot on a thread's id."""

    def __init__(self) -> None:
        # Not a default on the class, which torch.compile may read in place of the thread's own value.
        self.active = False


class Override:
    """Replaces the callable attribute `name` of one module by `run`, for the thread that is inside `installed()`.

    Other threads get what was there before. That includes autograd's, which run the backward pass on a GPU.
    """

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module = module
        self.name = name
        self._thread = _InThread()
        self._has_ended = False
        self.original: Callable[..., Any] = getattr(module, name)
        # A checkpoint's second run may happen inside a later block, whose override must not run as well.
        while type(earlier := override_behind(self.original)) is type(self):
            self.original = earlier.original

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self._thread.active else self._below(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Override":
        """A model that is copied inside a block gets an override that does nothing."""
        inert = Override.__new__(Override)
        inert._thread, inert._has_ended, inert._below = _InThread(), False, copy.deepcopy(self._below, memo)
        return inert

    @contextmanager
    def installed(self) -> Iterator[None]:
        attributes = vars(self.module)
        with _installing:
            self._below: Callable[..., Any] = getattr(self.module, self.name)
            self._was_on_instance = self.name in attributes
            # torch.compile recompiles for every new callable object, but not for a new object's bound method.
            attributes[self.name] = self.call
        self._thread.active = True
        try:
            yield
        finally:
            self._thread.active, self._has_ended = False, True
            # Threads end in any order, so the top override also removes the ended ones below it.
            with _installing:
                while (top := override_behind(attributes.get(self.name))) is not None and top._has_ended:
                    if top._was_on_instance:
                        attributes[self.name] = top._below
                    else:
                        del attributes[self.name]


def override_behind(attribute: Any) -> Any:
    """The `Override` that installed `attribute`, or `None`."""
    owner = getattr(attribute, "__self__", None)
    return owner if isinstance(owner, Override) else None


class _Replacement(Override):
    def __init__(self, module: nn.Module, name: str, forward: Callable[..., Any]) -> None:
        super().__init__(module, name)
        self._forward = forward

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)


def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    """Run `forward` in place of the module's own, inside its hooks, in this thread only.

    Unlike a new hook, this also takes effect in a model that has already been compiled.
    """
    return _Replacement(module, forward_attribute(module), forward).installed()


@contextmanager
def bypassed(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Like `replaced_forward`, but the module's hooks do not run either."""
    with _Replacement(module, call_attribute(module), forward).installed(), replaced_forward(module, forward):
        yield


def own_forward(module: nn.Module) -> Any:
    """What `replaced_forward` would replace."""
    return getattr(module, forward_attribute(module))
