"""Check on first use that an untested router really follows foreign routes.

Replaying a router's own routes proves little: one that ignores them passes too. So its block runs a few extra times,
with every token sent to the experts that it likes least. No expert runs, so no expert-parallel collective does, and the
check happens inside the real call, where FSDP has already gathered the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from replay.models.overrides import Override
from replay.routing.choice import Choice
from replay.routing.families import UnsupportedRouter
from replay.routing.taps import Tap

# Small inputs flatten the router's distribution, so that its least liked experts' weights do not underflow in fp16.
_INPUT_SCALE = 1 / 16
# A stand-in expert's output must show beside the shared experts' in half precision.
_MARKER = 1024.0

_verified: WeakSet[nn.Module] = WeakSet()


def verify_on_first_use(taps: Sequence[Tap], stack: ExitStack) -> None:
    """Check the first layer of each untested router class when it next runs."""
    first_of_class = {tap.site.router_class: tap for tap in reversed(taps) if not tap.site.trusted}
    for tap in first_of_class.values():
        if not any(block in _verified for block in tap.site.blocks):
            for block in tap.site.blocks:
                stack.enter_context(_VerifiedForward(block, tap).installed())


class _VerifiedForward(Override):
    def __init__(self, block: nn.Module, tap: Tap) -> None:
        super().__init__(block)
        self.tap = tap
        self.pending = True

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.pending and self.tap.choice is not None:
            self._verify(args, kwargs)
        return self.original(*args, **kwargs)

    @torch._disable_dynamo
    def _verify(self, args: Any, kwargs: Any) -> None:
        def call() -> Any:
            scaled = tree_map_only(Tensor, _scaled_copy, (args, kwargs))
            return self.original(*scaled[0], **scaled[1])

        if fault := _Probe(self.module, self.tap, call).fault():
            raise UnsupportedRouter(
                f"{self.tap.site.name} is an untested router, and failed the check with foreign routes: {fault}. Give "
                "its rule with replay.register_router(router_class, forward=...), or pass verify=False there if you "
                "have checked it yourself."
            )
        self.pending = False
        _verified.add(self.module)


def _scaled_copy(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num() * _INPUT_SCALE if tensor.is_floating_point() else tensor


class _Watcher(Choice):
    """Finds the experts that the first token scores lowest. A group limit, if there is one, has masked them."""

    least_liked: Tensor | None = None

    def choose(self, scores: Tensor, own: Tensor | None = None, *, affinities: Tensor | None = None) -> Tensor:
        self.least_liked = scores.reshape(-1, scores.shape[-1])[0].argsort()[: self.forced.shape[-1]]
        return super().choose(scores, own, affinities=affinities)


class _Probe:
    def __init__(self, block: nn.Module, tap: Tap, call: Callable[[], Any]) -> None:
        assert tap.choice is not None
        self.block, self.tap, self.call = block, tap, call
        self.unforced = torch.full_like(tap.choice.forced, -1)
        self.experts = block._modules.get("experts")

    def fault(self) -> str | None:
        watcher = _Watcher(self.unforced)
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
        forced = ids.to(self.unforced).expand_as(self.unforced)
        if not isinstance(self.experts, nn.ModuleList):
            return _read_gates(self._run(Choice(forced)), forced.long(), self.tap.site.num_experts)
        baseline = self._run(Choice(forced))[0]

        def effect_of(marked: set[int]) -> Tensor:
            change = self._run(Choice(forced), marked)[0].float() - baseline.float()
            return change.reshape(len(forced), -1).abs().amax(dim=1)

        if effect_of(set(range(len(self.experts))) - set(ids.tolist())).any():
            return None
        return torch.stack([effect_of({expert}) for expert in ids.tolist()], dim=1)

    def _run(self, choice: Choice, marked: set[int] | None = None) -> list[Tensor]:
        """The tensors that a fused experts module is called with, or else the ones that the block returns."""
        seen: list[Any] = []

        def stop_here(module: nn.Module, args: Any, kwargs: Any) -> None:
            seen.append((args, kwargs))
            raise _ReachedExperts

        with ExitStack() as stack, suppress(_ReachedExperts):
            stack.enter_context(_without_side_effects(self.block, self.unforced.device))
            stack.callback(setattr, self.tap, "choice", self.tap.choice)
            self.tap.choice = choice
            if isinstance(self.experts, nn.ModuleList):
                stack.callback(setattr, self.block, "experts", self.experts)
                outputs = [_MARKER * (expert in (marked or ())) for expert in range(len(self.experts))]
                self.block.experts = nn.ModuleList(map(_ConstantExpert, self.experts, outputs))
            elif self.experts is not None:
                stack.enter_context(self.experts.register_forward_pre_hook(stop_here, prepend=True, with_kwargs=True))
            seen.append(self.call())
        return [leaf for leaf in tree_leaves(seen) if isinstance(leaf, Tensor)]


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


class _ConstantExpert(nn.Module):
    def __init__(self, expert: nn.Module, value: float) -> None:
        super().__init__()
        vars(self).update(_expert=expert, _value=value)

    def __getattr__(self, name: str) -> Any:
        """A block may read an expert's weights, to learn their dtype or device."""
        return getattr(vars(self).get("_expert"), name)

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full_like(hidden_states, self._value)


@contextmanager
def _without_side_effects(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Leave random state, load counters, autocast's cache and selective checkpointing's op counts as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in block.buffers()]
    caching = torch.is_autocast_cache_enabled()
    # A weight that autocast caches under no_grad would get no gradient in the real pass.
    torch.set_autocast_cache_enabled(False)
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type), _disable_current_modes():
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
