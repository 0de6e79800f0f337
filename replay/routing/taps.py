"""Intercept the routers, in the forward pass and again when activation checkpointing reruns it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from replay.errors import ReplayError
from replay.models.internals import CHECKPOINT_FUNCTIONS, in_backward, in_checkpoint, tree_flatten, tree_unflatten
from replay.models.overrides import Override, override_behind
from replay.routing.choice import Choice, InterceptTopK
from replay.routing.discovery import Site
from replay.routing.families import UnsupportedRouter


class Tap:
    """A router's site, and the choice that its next call makes."""

    def __init__(self, site: Site, choice: Choice | None = None) -> None:
        self.site = site
        self.choice = choice


def tap_routers(taps: Sequence[Tap], stack: ExitStack) -> None:
    """Intercept the routers until `stack` closes."""
    for tap in taps:
        for scope in tap.site.scopes:
            stack.enter_context(_RouterForward(scope, tap).installed())


def tap_checkpoints(taps: Sequence[Tap], stack: ExitStack, inside: nn.Module | None = None) -> None:
    """Make the checkpoints around the routers, or those `inside` one module, carry their choices into backward."""
    below: dict[tuple[nn.Module, str], list[Tap]] = {}
    for tap in taps:
        first = 0 if inside is None else tap.site.ancestors.index(inside) + 1
        for module in tap.site.ancestors[first:]:
            for name in CHECKPOINT_FUNCTIONS:
                if name in vars(module):
                    below.setdefault((module, name), []).append(tap)
    for (module, name), inner_taps in below.items():
        if getattr(override_behind(vars(module)[name]), "taps", None) != inner_taps:
            stack.enter_context(_Checkpoint(module, name, inner_taps).installed())


class _RouterForward(Override):
    def __init__(self, module: nn.Module, tap: Tap) -> None:
        super().__init__(module)
        self.tap = tap

    def run(self, *args: Any, **kwargs: Any) -> Any:
        site, choice = self.tap.site, self.tap.choice
        if choice is None:
            if in_backward():  # of an ordinary forward pass, which has nothing to do with the open context
                return self.original(*args, **kwargs)
            raise ReplayError(f"{site.name} was called on its own. Routes apply to a forward pass of the whole model.")
        _check_call(site, choice)
        if site.rule is not None:
            output = site.rule(self.module, choice.choose, *args, **kwargs)
        else:
            with InterceptTopK(choice, site.num_experts):
                output = self.original(*args, **kwargs)
        _check_result(site, choice)
        return output


def _check_call(site: Site, choice: Choice) -> None:
    if choice.used is not None:
        raise UnsupportedRouter(f"{site.name} ran twice in one forward pass, but routes hold one row per layer.")
    if not choice.checkpoint_safe and in_checkpoint():
        raise ReplayError(
            f"{site.name} runs inside a direct call of torch.utils.checkpoint, which would rerun it in backward "
            "without its routes. Wrap the layers in torch's checkpoint_wrapper instead. The checkpointing switch of "
            "transformers works too, except on older remote code, which makes this call itself."
        )


def _check_result(site: Site, choice: Choice) -> None:
    if choice.used is None:
        raise UnsupportedRouter(
            f"{site.name} was not intercepted: it ran no top-{site.top_k} over {site.num_experts} experts. If a fused "
            "kernel has replaced it, load the model with use_kernels=False. If it chooses in another way, describe "
            "that with replay.register_router."
        )
    if choice.used.shape != choice.forced.shape:
        raise UnsupportedRouter(
            f"{site.name} made choices of shape {[*choice.used.shape]} where the input calls for "
            f"{[*choice.forced.shape]}. Routers that see only some of the tokens cannot be replayed."
        )


class _Checkpoint(Override):
    """A checkpoint function that ties the choices to the checkpointed call itself.

    Routes kept anywhere else are wrong once a second forward pass precedes the backward pass, or the context closes.
    """

    def __init__(self, module: nn.Module, name: str, taps: list[Tap]) -> None:
        super().__init__(module, name)
        self.taps = taps

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        waiting = [(tap.site, tap.choice) for tap in self.taps if tap.choice is not None and tap.choice.used is None]
        if not in_checkpoint():  # inside another checkpoint, that one decides whether the routes are carried
            for _, choice in waiting:
                choice.checkpoint_safe = True
        region = _Region(self.module, function, waiting)
        return region.unpack(self.original(region.run, *args, **kwargs))


class _Region:
    """A checkpointed function, with the choices that were made in its first run."""

    def __init__(self, module: nn.Module, function: Callable[..., Any], choices: list[tuple[Site, Choice]]) -> None:
        self.module = module
        self.function = function
        self.choices = choices
        self.has_run = False
        self.structure: Any = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_run:
            return self._rerun(*args, **kwargs)
        output = self.function(*args, **kwargs)
        self.has_run = True
        self.choices = [(site, choice) for site, choice in self.choices if choice.used is not None]
        return self._pack(output, [choice for _, choice in self.choices])

    def _rerun(self, *args: Any, **kwargs: Any) -> Any:
        pinned = [choice.pinned() for _, choice in self.choices]
        taps = [Tap(site, choice) for (site, _), choice in zip(self.choices, pinned, strict=True)]
        with ExitStack() as stack:
            tap_routers(taps, stack)
            tap_checkpoints(taps, stack, inside=self.module)
            return self._pack(self.function(*args, **kwargs), pinned)

    def _pack(self, output: Any, choices: list[Choice]) -> Any:
        """Only its outputs leave a reentrant checkpoint with a gradient, so the routers' scores join them."""
        scores = [choice.scores for choice in choices if choice.kept == "gradient"]
        if not scores:
            return output
        leaves, self.structure = tree_flatten((output, scores))
        return tuple(leaves)

    def unpack(self, packed: Any) -> Any:
        if self.structure is None:
            return packed
        output, scores = tree_unflatten(packed, self.structure)
        for (_, choice), tensor in zip(self.choices, scores, strict=True):
            choice.scores = tensor
        return output
