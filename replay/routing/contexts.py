"""The context managers that force and record routes."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.internals import in_backward, in_checkpoint
from replay.models.overrides import Override
from replay.routing.choice import Choice, Kept
from replay.routing.discovery import LayerStack, Routers, locate
from replay.routing.families import UnsupportedRouter
from replay.routing.run import SCORES_AT_ONCE, RoutingRun, Trace
from replay.routing.taps import Tap, tap_checkpoints, tap_routers
from replay.routing.verify import verify_copies, verify_on_first_call
from replay.transfer import to_device


@contextmanager
def force_routes(
    model: nn.Module, routes: Tensor, *, load_balancing: bool = False, aligned: bool = False
) -> Iterator[RoutingRun]:
    """Send each token to the given experts in every forward pass inside the block.

    Only the choice is fixed. The gate weights come from the model's router by its own rule, so the router learns.
    Backward may run inside the block or after it, with or without activation checkpointing. Like
    `torch.no_grad`, the block applies to the thread that opens it.

    Args:
        model: A transformers model, possibly inside PEFT, DDP, FSDP2 or torch.compile.
        routes: Expert ids `[B, S, L, K]` for `input_ids [B, S]`. L counts all layers, or only those with experts. A row
            of -1 keeps the router's own choice. Routes on the host are checked without waiting for the device.
        load_balancing: Keep what `load_balancing_loss` needs: every router's probabilities, with gradient.
        aligned: Skip the checks, for routes that came from `Routers.align` or from a `RoutingRun`.

    Raises:
        ReplayError: If the routes do not fit the model or the input, a router did not take them, or another thread
            has a block open on this model.
    """
    layers = locate(model)
    routers = layers.describe()
    forced = _checked(routes, routers, aligned)
    # Copied now, because a compiled forward pass could not pin the memory.
    run = RoutingRun(routers, None if forced is None else _near(layers.module, forced), load_balancing)
    if forced is not None and forced.device.type == "cpu":  # on a device, the answer would mean waiting for it
        run._forces_every_row = bool((forced.numpy()[:, :, routers.moe_layers, :1] >= 0).all())
    with _joined(layers, run):
        yield run
    if run._latest is None:
        warn_once("force_routes had no effect, because the model that it was given did not run in the block's thread.")


def record_routes(model: nn.Module, *, load_balancing: bool = False) -> AbstractContextManager[RoutingRun]:
    """Observe the routers. After each forward pass, `.routes [B, S, L, K]` holds the experts that ran.

    Blocks nest: with a `force_routes` inside or around it, this one records the forced routes.
    """
    layers = locate(model)
    return _joined(layers, RoutingRun(layers.describe(), None, load_balancing))


def _checked(routes: Tensor, routers: Routers, aligned: bool) -> Tensor | None:
    if routes is None:
        raise ReplayError("force_routes got routes=None, so none were recorded. Use record_routes, or neither.")
    routes = torch.as_tensor(routes)
    if routes.ndim != 4 or not len(routes):
        raise ReplayError(f"routes must have shape [batch, tokens, layers, K], not {[*routes.shape]}.")
    if not routers and not (routes.long() >= 0).any():
        return None
    if aligned:
        return routes.to(torch.int16)
    return torch.stack([routers.align(row, f"routes[{index}]") for index, row in enumerate(routes.cpu())])


def _near(decoder: nn.Module, routes: Tensor) -> Tensor:
    """Offloaded weights do not tell where the model computes, so those routes wait for the input's device."""
    device = next(decoder.parameters()).device
    return routes if device.type in ("cpu", "meta") else to_device(routes, device)


# For each model with a block open: its thread, and the override that nested blocks share.
_threads: dict[nn.Module, int] = {}
_open: dict[nn.Module, "_StackForward"] = {}


@contextmanager
def _joined(layers: LayerStack, run: RoutingRun) -> Iterator[RoutingRun]:
    if _threads.setdefault(layers.module, threading.get_ident()) != threading.get_ident():
        raise ReplayError(
            "Another thread is forcing or recording the routes of this model. Take turns with a lock, or give each "
            "thread its own copy of the model."
        )
    with ExitStack() as stack:
        if layers.module not in _open:
            stack.callback(_threads.pop, layers.module)
            _open[layers.module] = _StackForward(layers, stack)
            stack.callback(_open.pop, layers.module)
        runs = _open[layers.module].runs
        runs.append(run)
        stack.callback(runs.remove, run)
        yield run


class _StackForward(Override):
    """Gives each layer its routes before a forward pass, and checks afterwards that every layer took them."""

    def __init__(self, layers: LayerStack, stack: ExitStack) -> None:
        super().__init__(layers.module)
        self.runs: list[RoutingRun] = []
        self.taps = [Tap(site) for site in layers.sites]
        self.stack = stack
        unverified = verify_copies(layers.module, self.taps)
        stack.enter_context(self.installed())
        tap_routers(self.taps, stack)
        tap_checkpoints(self.taps, stack)
        verify_on_first_call(unverified, stack)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if in_backward():
            return self.original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            tap_checkpoints(self.taps, self.stack)  # checkpointing may have been switched on inside the block
        inputs = _model_input(self.module, args, kwargs)
        shape = (inputs.shape[0], inputs.shape[1])
        forced, choices = self._choices(shape, inputs.device)
        has_backward = torch.is_grad_enabled() or in_checkpoint()
        for tap, choice in zip(self.taps, choices, strict=True):
            tap.choice, choice.checkpoint_safe = choice, not has_backward
        try:
            output = self.original(*args, **kwargs)
        finally:
            for tap in self.taps:
                tap.choice = None
        for tap, choice in zip(self.taps, choices, strict=True):
            if choice.used is None:
                raise UnsupportedRouter(
                    f"{tap.site.name} did not run in this forward pass. A fused or quantised MoE block may bypass its "
                    "router: load the model without it. Apply PEFT and other wrappers before the `with` block."
                )
        trace = Trace(shape, forced, choices)
        for run in self.runs:
            run._latest = trace
        return output

    def _choices(self, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, list[Choice]]:
        """The forced ids `[M, N, K]` of the MoE layers, and a choice for each."""
        if not self.taps:
            return torch.empty(0, device=device), []
        site, forcing = self.taps[0].site, [run for run in self.runs if run._forced is not None]
        routes = forcing[-1]._forced if forcing else None
        if routes is None:
            forced = torch.full((len(self.taps), shape[0] * shape[1], site.top_k), -1, device=device)
        elif routes.shape[:2] == shape:
            by_layer = routes.to(device).flatten(0, 1).unbind(dim=1)
            forced = torch.stack([by_layer[tap.site.layer] for tap in self.taps]).long()
        else:
            raise ReplayError(
                f"The routes cover [batch, tokens] = {[*routes.shape[:2]]}, but the model's input is {[*shape]}. "
                "Give one row for each input token, with -1 where none was recorded, such as for the last token."
            )
        kept: Kept = "scores"
        if any(run._load_balancing for run in self.runs):
            kept = "gradient"
        # Launches cost nothing in a compiled graph and little beside large kernels, where memory matters more.
        elif torch.compiler.is_compiling() or forced[..., 0].numel() * site.num_experts > SCORES_AT_ONCE:
            kept = "entropy"
        if not forcing or (not torch.compiler.is_compiling() and forcing[-1]._forces_every_row):
            return forced, [Choice(layer, bool(forcing), kept) for layer in forced.unbind()]
        return forced, [Choice(*layer, kept) for layer in zip(forced.unbind(), (forced >= 0).unbind(), strict=True)]


def _model_input(decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Token ids `[B, S]` or embeddings `[B, S, D]`."""
    for value in (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), *args, *kwargs.values()):
        if isinstance(value, Tensor) and value.ndim >= 2:
            return value
    raise ReplayError(f"{type(decoder).__name__} got neither input_ids [batch, tokens] nor inputs_embeds.")
