"""Find the module that chooses the experts in each decoder layer, and describe what routes fit the model."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.internals import children
from replay.models.wrappers import own_class, wrapped_by
from replay.rollouts.routes import check_routes
from replay.routing import families
from replay.routing.families import UnsupportedRouter
from replay.values import integers, located

_NOT_TEXT = re.compile(r"vision|visual|audio|talker|code2wav|^mtp")
_ROUTER_CLASS = re.compile(r"(Router|Gating|MoEGate|MoeGate)$")
_ROUTER_NAMES = ("gate", "router")
_OTHER_MODEL = "If they come from another model, load that one or pass routes=False."
_SIZE_NAMES = {
    "top_k": ("top_k", "topk", "moe_top_k", "moe_topk", "top_k_experts", "num_experts_per_tok"),
    # The first two also count ids that name no real expert: Zaya's "skip" and LongCat's identity experts.
    "num_experts": ("num_router_classes", "n_routed_experts", "num_experts", "num_local_experts", "out_features"),
}


@dataclass(frozen=True)
class Routers:
    """False for a dense model, whose `top_k` and `num_experts` are 0.

    Attributes:
        num_layers: Decoder layers, dense ones included.
        moe_layers: The indexes of those that have a router.
        num_experts: How many ids a router chooses from.
        hash_layers: The MoE layers that look experts up by token id.
    """

    num_layers: int
    moe_layers: tuple[int, ...]
    top_k: int
    num_experts: int
    hash_layers: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.moe_layers)

    def align(self, routed_experts: Tensor, origin: str) -> Tensor:
        """One sequence's routes `[N, all layers or MoE layers, K]` as int16 `[N, all layers, K]`.

        Dense layers become -1, and so do layers that the engine did not capture and left at zero.

        Raises:
            ReplayError: Quoting `origin`, if the routes cannot have come from this model.
        """
        with located(origin):
            self._check_shape(routed_experts)
            ids, moe = integers(routed_experts, "routes", ndim=3), list(self.moe_layers)
            layers = range(self.num_layers) if ids.shape[1] == self.num_layers else self.moe_layers
            dense = [column for column, layer in enumerate(layers) if layer not in moe]
            hashed = [layers.index(layer) for layer in self.hash_layers]
            at_zero = check_routes(ids, num_experts=self.num_experts, may_repeat=[*dense, *hashed])
            routes = np.full((len(ids), self.num_layers, self.top_k), -1, np.int16)
            routes[:, layers] = ids
            routes[:, [*dense, *(layers[column] for column in at_zero)]] = -1
            if filled := [layer for layer in dense if ids[:, layer].max(initial=0) > 0]:
                if empty := [layer for layer in moe if routes[:, layer].max() < 0]:
                    raise ReplayError(
                        f"routes name experts on dense layers {filled} and none on MoE layers {empty}, so their layer "
                        f"axis is not this model's. {_OTHER_MODEL}"
                    )
                warn_once(f"Routes name experts on layers {filled}, which are dense in this model. They are ignored.")
        if uncaptured := [layers[column] for column in at_zero if column not in (*dense, *hashed)]:
            warn_once(
                f"The engine left the routes of layers {uncaptured} at zero. Those routers keep their own choice, "
                "which lowers routing/replayed_share."
            )
        return torch.from_numpy(routes).to(routed_experts.device)

    def _check_shape(self, ids: Tensor) -> None:
        if not self:
            raise ReplayError(
                "routes were recorded, but no router was found in this model. Pass routes=False if it is "
                "meant to be dense, or name its router with replay.register_router."
            )
        if ids.ndim != 3 or ids.is_floating_point() or ids.dtype == torch.bool:
            raise ReplayError(f"routes must be integers [tokens, layers, K], not {ids.dtype} {[*ids.shape]}.")
        _, layers, top_k = ids.shape
        if layers not in (self.num_layers, len(self.moe_layers)):
            raise ReplayError(
                f"routes have {layers} layers, but the model has {self.num_layers}, "
                f"{len(self.moe_layers)} of them with experts. {_OTHER_MODEL}"
            )
        if top_k != self.top_k:
            raise ReplayError(f"routes have {top_k} experts per token, but the model uses {self.top_k}. {_OTHER_MODEL}")


@dataclass(frozen=True, eq=False)
class Site:
    """Where one layer chooses its experts.

    Attributes:
        scopes: The module whose forward pass makes the choice. Several if PEFT keeps copies, one of which runs.
        blocks: For each scope, what the check on first use runs: the module around it and the experts, if there is one.
        ancestors: Every module from the decoder down to the scopes, wrappers included.
        rule: A registered replacement for the scope's forward pass.
        verify: False if a registration waives the check on first use.
    """

    layer: int
    router_class: type
    scopes: tuple[nn.Module, ...]
    blocks: tuple[nn.Module, ...]
    ancestors: tuple[nn.Module, ...]
    top_k: int
    num_experts: int
    rule: Callable[..., Any] | None
    verify: bool

    @property
    def name(self) -> str:
        return f"{self.router_class.__name__} in layer {self.layer}"


@dataclass(frozen=True)
class LayerStack:
    """The module that holds the decoder layers, and the sites in them."""

    module: nn.Module
    num_layers: int
    sites: tuple[Site, ...]

    def describe(self) -> Routers:
        sizes = sorted({(site.top_k, site.num_experts) for site in self.sites}) or [(0, 0)]
        if len(sizes) > 1:
            raise UnsupportedRouter(
                f"The layers of {type(self.module).__name__} differ in (experts per token, experts): {sizes}. "
                "Routes need the same in every layer."
            )
        hash_layers = tuple(site.layer for site in self.sites if site.router_class.__name__ == families.HASH_ROUTER)
        return Routers(self.num_layers, tuple(site.layer for site in self.sites), *sizes[0], hash_layers)


@dataclass(frozen=True)
class _Found:
    """A router, with the real modules above it (`parents`) and those with their wrappers (`ancestors`)."""

    router: nn.Module
    path: str
    parents: tuple[nn.Module, ...]
    ancestors: tuple[nn.Module, ...]


# Wrapping or sharding a model moves its routers but changes none of these numbers.
_known: WeakKeyDictionary[nn.Module, Routers] = WeakKeyDictionary()


def find_routers(model: nn.Module) -> Routers:
    """Describe the routers of `model`, looking through PEFT, DDP, FSDP2 and torch.compile.

    Raises:
        UnsupportedRouter: If the model has experts whose routes cannot be replayed.
    """
    routers = _known.get(model) if isinstance(model, nn.Module) else None
    if not routers:  # a model that looked dense may have had its router registered since
        routers = _known[model] = locate(model).describe()
    return routers


def locate(model: nn.Module) -> LayerStack:
    """The text model's layers in `model` as it is now. Nothing is cached, because PEFT and others swap modules."""
    if not isinstance(model, nn.Module):
        raise ReplayError(f"Expected a model (an nn.Module), got a {type(model).__name__}.")
    stacks = [_stack(owner, layers) for owner, layers in _layer_lists(model)]
    routed = [stack for stack in stacks if stack.sites]
    if len(routed) > 1:
        names = " and ".join(type(stack.module).__name__ for stack in routed)
        raise UnsupportedRouter(f"{names} each have routers. Pass the submodule that the routes belong to.")
    return max(routed or stacks, key=lambda stack: stack.num_layers, default=LayerStack(model, 0, ()))


def _layer_lists(module: nn.Module) -> Iterator[tuple[nn.Module, Sequence[nn.Module]]]:
    if getattr(vars(module).get("config"), "is_encoder_decoder", False):
        raise ReplayError(f"{type(module).__name__} is an encoder-decoder model. Only decoders can be replayed.")
    for name, child in module.named_children():
        if _NOT_TEXT.search(name):
            continue
        if isinstance(child, nn.ModuleList | nn.Sequential):
            yield module, list(child)
        else:
            yield from _layer_lists(child)


def _stack(module: nn.Module, layers: Sequence[nn.Module]) -> LayerStack:
    found = [list(_routers_in(layer, "", (), (module,))) for layer in layers]
    sites = tuple(_site(index, copies, module) for index, copies in enumerate(found) if copies)
    return LayerStack(module, len(layers), sites)


def _routers_in(
    module: nn.Module, path: str, parents: tuple[nn.Module, ...], ancestors: tuple[nn.Module, ...]
) -> list[_Found]:
    if copies := wrapped_by(module):
        return [found for copy in copies for found in _routers_in(copy, path, parents, (*ancestors, module))]
    class_name = own_class(module).__name__
    if families.registration(module):
        return [_Found(module, path, parents, ancestors)]
    if class_name in families.REFUSED:
        raise UnsupportedRouter(f"Routes cannot be replayed on this model: {families.REFUSED[class_name]}.")
    if class_name in families.NOT_REPLAYED:
        return []
    named_like_one = path.rpartition(".")[2] in _ROUTER_NAMES and "experts" in children(parents[-1])
    if parents and (named_like_one or _ROUTER_CLASS.search(class_name)):
        return [_Found(module, path, parents, ancestors)]
    if not children(module):
        return []
    routers = [
        found
        for name, child in module.named_children()
        if name != "experts" and not _NOT_TEXT.search(name)
        for found in _routers_in(child, f"{path}.{name}", (*parents, module), (*ancestors, module))
    ]
    if not routers and "experts" in children(module):
        raise UnsupportedRouter(
            f"{class_name} has experts but no child that looks like a router. "
            "Name the class that chooses them with replay.register_router."
        )
    return routers


def _site(layer: int, copies: list[_Found], decoder: nn.Module) -> Site:
    first = copies[0]
    router_class = own_class(first.router)
    if len(paths := sorted({found.path.lstrip(".") for found in copies})) > 1:
        raise UnsupportedRouter(
            f"Layer {layer} of {type(decoder).__name__} has several routers ({', '.join(paths)}), "
            "but routes hold one row per layer."
        )
    registered = families.registration(first.router)
    in_a_block = len(first.parents) > 1
    chosen_in_block = in_a_block and not registered and not _calls_topk(router_class)
    shows_gates = router_class.__name__ in families.GATES_IN_OUTPUT
    blocks = {}
    for found in copies:
        scope = found.parents[-1] if chosen_in_block else found.router
        beside_experts = in_a_block and not shows_gates and "experts" in children(found.parents[-1])
        blocks[scope] = found.parents[-1] if beside_experts else scope
    return Site(
        layer=layer,
        router_class=own_class(next(iter(blocks))),
        scopes=tuple(blocks),
        blocks=tuple(blocks.values()),
        ancestors=tuple(dict.fromkeys(module for found in copies for module in found.ancestors)),
        top_k=_size("top_k", first, decoder),
        num_experts=_size("num_experts", first, decoder),
        rule=registered.forward if registered else None,
        verify=not registered or registered.verify,
    )


@cache
def _calls_topk(cls: type) -> bool:
    """Whether the class chooses experts itself. If it only computes logits, its block has to be watched instead."""
    methods = [inspect.unwrap(member) for base in cls.__mro__ for member in vars(base).values() if callable(member)]
    return any("topk" in method.__code__.co_names for method in methods if inspect.isfunction(method))


def _size(kind: str, found: _Found, decoder: nn.Module) -> int:
    if (declared := getattr(families.registration(found.router), kind, None)) is not None:
        return declared(found.router) if callable(declared) else declared
    block = found.parents[-1] if found.parents else None
    experts = getattr(block, "experts", None)
    for source in (found.router, block, experts, getattr(decoder, "config", None)):
        for name in _SIZE_NAMES[kind]:
            if type(size := getattr(source, name, None)) is int:
                return size
    if kind == "num_experts" and isinstance(experts, nn.ModuleList):
        return len(experts)
    raise UnsupportedRouter(
        f"Cannot tell {kind} for {own_class(found.router).__name__} from its attributes or the model's config. "
        f"Give it with replay.register_router(router_class, {kind}=...)."
    )
