"""Check once for each model that its routers really follow foreign routes.

Replaying a router's own routes proves little: one that ignores them passes too. So one block of each router class runs
a few extra times, with every token sent to the experts that it likes least. No routed expert runs.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from replay.models import internals
from replay.models.overrides import Override, bypassed
from replay.models.wrappers import own_class, wrapped_by
from replay.routing.choice import Choice
from replay.routing.families import CHOICE_IN_EXPERTS, GATES_IN_OUTPUT, UnsupportedRouter
from replay.routing.taps import Tap, tap_routers

# Small inputs flatten the router's distribution, so that its least liked experts' weights do not underflow in fp16.
_INPUT_SCALE = 1 / 16
# A stand-in expert's output must show beside the shared experts' in half precision.
_MARKER = 1024.0
_STOCK_CODE = ("transformers.models.", "transformers.activations", "torch.nn.modules.")
_TOKENS = 3

_verified: WeakSet[nn.Module] = WeakSet()


def verify_copies(decoder: nn.Module, taps: Sequence[Tap]) -> list[Tap]:
    """Check blocks of stock code on copies with random weights, and return the taps that still need a check.

    A copy is on the host and has no hooks, so this needs no collective and no compiled graph or recorder notices it.
    """
    first_of_class = {tap.site.router_class: tap for tap in reversed(taps) if tap.site.verify}
    unverified = [tap for tap in first_of_class.values() if not any(block in _verified for block in tap.site.blocks)]
    for tap in unverified:
        # Code that we cannot copy or call gets its verdict from the real block, as does a copy that fails.
        with suppress(Exception), torch.device("cpu"), _without_side_effects(nn.Module(), torch.device("cpu")):
            if _fault_of_copy(tap, decoder.config.hidden_size) is None:  # type: ignore[union-attr, arg-type]
                _verified.update(tap.site.blocks)
    return [tap for tap in unverified if tap.site.blocks[0] not in _verified]


def verify_on_first_call(taps: Sequence[Tap], stack: ExitStack) -> None:
    """Check the real blocks inside their next call, when their arguments are known and FSDP has gathered them."""
    for tap in taps:
        for block in tap.site.blocks:
            stack.enter_context(_VerifiedForward(block, tap).installed())


def _fault_of_copy(tap: Tap, width: int) -> str | None:
    torch.default_generator.manual_seed(0)
    copies: dict[nn.Module, nn.Module] = {}
    block = _random_copy(tap.site.blocks[0], copies)
    scope = copies[tap.site.scopes[0]]
    copied = Tap(replace(tap.site, scopes=(scope,)), Choice(torch.full((_TOKENS, tap.site.top_k), -1), False))
    hidden = torch.randn((1, _TOKENS, width) if "experts" in internals.children(block) else (_TOKENS, width))
    by_token = "input_ids" in inspect.signature(block.forward).parameters
    options = {"input_ids": torch.zeros(1, _TOKENS, dtype=torch.long)} if by_token else {}
    with ExitStack() as stack:
        tap_routers([copied], stack)
        return _Probe(block, copied, lambda: block(hidden.clone(), **options)).fault()


def _random_copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """`module` without wrappers, hooks or experts, with new weights. `copies` fills with the copy of each module."""
    while inner := wrapped_by(module):
        module = inner[0]
    if not module.forward.__module__.startswith(_STOCK_CODE):
        raise NotImplementedError("A kernel or remote code may need the real weights and device.")
    copy: nn.Module = object.__new__(own_class(module))
    copies[module] = copy
    nn.Module.__init__(copy)
    vars(copy).update({name: _random_like(x) for name, x in internals.own_attributes(module).items()}, training=False)
    for name, child in module.named_children():
        if name in ("experts", "shared_expert", "shared_experts", "shared_mlp"):
            copy.add_module(name, empty := nn.Module())
            kept = {key: getattr(child, key, None) for key in ("num_experts", CHOICE_IN_EXPERTS)}
            vars(empty).update(kept, forward=partial(_constant, 0.0))
        else:
            copy.add_module(name, _random_copy(child, copies))
    return copy


def _random_like(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    return torch.randn(tensor.shape) / tensor.shape[-1] ** 0.5 if tensor.ndim > 1 else torch.ones(tensor.shape)


class _VerifiedForward(Override):
    def __init__(self, block: nn.Module, tap: Tap) -> None:
        super().__init__(block)
        self.tap = tap
        self.pending = True

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.pending and self.tap.choice is not None:
            self._verify(args, kwargs)
        return self.original(*args, **kwargs)

    @internals.never_compiled
    def _verify(self, args: Any, kwargs: Any) -> None:
        def scaled(tensor: Tensor) -> Tensor:
            return tensor.nan_to_num() * _INPUT_SCALE if tensor.is_floating_point() else tensor

        def call() -> Any:
            copies = internals.tree_map_only(Tensor, scaled, (args, kwargs))
            return self.original(*copies[0], **copies[1])

        if fault := _Probe(self.module, self.tap, call).fault():
            raise UnsupportedRouter(
                f"{self.tap.site.name} failed the check with foreign routes: {fault}. If a fused kernel has replaced "
                "it, load the model with use_kernels=False. Otherwise give its rule with replay.register_router("
                "router_class, forward=...), or pass verify=False there if you have checked it yourself."
            )
        self.pending = False
        _verified.update(self.tap.site.blocks)


class _Watcher(Choice):
    """Finds the experts that the first token scores lowest. A group limit, if there is one, has masked them."""

    least_liked: Tensor | None = None
    real_experts: int | None = None  # ids past them, such as Zaya's "skip", are not handed on

    def choose(self, scores: Tensor, own: Tensor | None = None, *, affinities: Tensor | None = None) -> Tensor:
        self.least_liked = scores.flatten(0, -2)[0, : self.real_experts].argsort()[: self.forced.shape[1]]
        return super().choose(scores, own, affinities=affinities)


class _Probe:
    """Runs a block by `call`, with stand-ins for its experts, and reads what they receive."""

    def __init__(self, block: nn.Module, tap: Tap, call: Callable[[], Any]) -> None:
        assert tap.choice is not None
        self.block, self.tap, self.call = block, tap, call
        self.unforced = torch.full_like(tap.choice.forced, -1)
        self.experts = internals.children(block).get("experts")

    def fault(self) -> str | None:
        watcher = _Watcher(self.unforced, False)
        watcher.real_experts = getattr(self.experts, "num_experts", None)
        self._run(watcher)
        if watcher.least_liked is None:
            return "it was not intercepted, as no top-k over all experts ran before the experts did"
        ids = watcher.least_liked
        gates, reordered = self._gates(ids), self._gates(ids.flip(0))
        if gates is None or reordered is None:
            return "the experts did not receive the forced ids"
        if not (gates.isfinite() & (gates != 0)).all():
            return "a forced expert got a weight of zero or NaN, as if the router's own choice still masked it"
        if not torch.allclose(gates, reordered.flip(1), rtol=0.05, atol=0):
            return "the weights follow the order of the ids rather than the experts that they name"
        return None

    def _gates(self, ids: Tensor) -> Tensor | None:
        """The weights `[N, K]` of `ids` when all tokens are sent there. `None` if any other expert is used."""
        forced = ids.to(self.unforced).repeat(len(self.unforced), 1)
        if not isinstance(self.experts, nn.ModuleList):
            return _read_gates(self._run(Choice(forced, True)), forced, self.tap.site.num_experts)
        baseline = self._run(Choice(forced, True))[0]

        def effect_of(marked: set[int]) -> Tensor:
            change = self._run(Choice(forced, True), marked)[0].float() - baseline.float()
            return change.reshape(len(forced), -1).abs().amax(dim=1)

        if effect_of(set(range(len(self.experts))) - set(ids.tolist())).any():
            return None
        return torch.stack([effect_of({expert}) for expert in ids.tolist()], dim=1)

    def _run(self, choice: Choice, marked: Collection[int] = ()) -> list[Tensor]:
        """The tensors that a fused experts module is called with, or else the ones that the block returns."""
        seen: list[Any] = []

        def stop_here(*args: Any, **kwargs: Any) -> None:
            choose = getattr(self.experts, CHOICE_IN_EXPERTS, None)
            seen.append(choose(args[1]) if choose and len(args) == 2 else (args, kwargs))
            raise _ReachedExperts

        with ExitStack() as stack, suppress(_ReachedExperts):
            stack.enter_context(_without_side_effects(self.block, self.unforced.device))
            stack.callback(setattr, self.tap, "choice", self.tap.choice)
            self.tap.choice = choice
            if isinstance(self.experts, nn.ModuleList):
                for index, expert in enumerate(self.experts):
                    if expert is not None:  # under expert parallelism, another rank holds it
                        stack.enter_context(bypassed(expert, partial(_constant, _MARKER * (index in marked))))
            elif self.experts is not None:
                stack.enter_context(bypassed(self.experts, stop_here))
            read = GATES_IN_OUTPUT.get(self.tap.site.router_class.__name__)
            seen.append(read(self.call()) if read else self.call())
        return [leaf for leaf in internals.tree_leaves(seen) if isinstance(leaf, Tensor)]


def _read_gates(tensors: list[Tensor], forced: Tensor, num_experts: int) -> Tensor | None:
    """Routing is handed on as ids and weights `[N, K]`, or as weights `[N, E]` that are zero for all other experts."""
    tokens, top_k = forced.shape

    def of_width(width: int, floating: bool) -> list[Tensor]:
        fitting = [tensor for tensor in tensors if tensor.numel() == tokens * width]
        return [t.reshape(tokens, width).to(forced.device) for t in fitting if t.is_floating_point() == floating]

    for ids in of_width(top_k, floating=False):
        for weights in of_width(top_k, floating=True):
            if torch.equal(ids.long().sort().values, forced.sort().values):
                return weights.float().gather(1, (forced[..., None] == ids[:, None]).long().argmax(dim=-1))
    for weights in of_width(num_experts, floating=True):
        if not weights.scatter(1, forced, 0).any():
            return weights.float().gather(1, forced)
    return None


class _ReachedExperts(Exception):
    pass


def _constant(value: float, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.full_like(hidden_states, value)


@contextmanager
def _without_side_effects(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Leave random state, load counters, autocast's cache and selective checkpointing's op counts as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    caching = torch.is_autocast_cache_enabled()
    # A weight that autocast caches under no_grad would get no gradient in the real pass.
    torch.set_autocast_cache_enabled(False)
    random_state = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    try:
        with torch.no_grad(), random_state, internals.without_dispatch_modes():
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
