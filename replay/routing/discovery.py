"""Walk a model to its decoder layers and to the module in each that chooses the experts."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from replay.errors import ReplayError
from replay.models.wrappers import own_class, wrapped_by
from replay.routing import families
from replay.routing.families import UnsupportedRouter

_NOT_TEXT = re.compile(r"vision|visual|audio|talker|code2wav|^mtp")
_ROUTER_CLASS = re.compile(r"(Router|Gating|MoEGate|MoeGate)$")
_ROUTER_NAMES = ("gate", "router")
_SIZE_NAMES = {
    "top_k": ("top_k", "topk", "moe_top_k", "moe_topk", "top_k_experts", "num_experts_per_tok"),
    # The first two also count ids that name no real expert: Zaya's "skip" and LongCat's identity experts.
    "num_experts": ("num_router_classes", "n_routed_experts", "num_experts", "num_local_experts", "out_features"),
}


@dataclass(frozen=True, eq=False)
class Site:
    """Where one layer chooses its experts.

    Attributes:
        scopes: The module whose forward pass makes the choice. Several if PEFT keeps copies, one of which runs.
        blocks: For each scope, the smallest module that holds both it and the experts, short of the decoder layer.
        ancestors: Every module from the decoder down to the scopes, wrappers included.
        rule: A registered replacement for the scope's forward pass.
        trusted: Whether the check on first use can be skipped.
    """

    layer: int
    router_class: type
    scopes: tuple[nn.Module, ...]
    blocks: tuple[nn.Module, ...]
    ancestors: tuple[nn.Module, ...]
    top_k: int
    num_experts: int
    rule: Callable[..., Any] | None
    trusted: bool

    @property
    def name(self) -> str:
        return f"{self.router_class.__name__} in layer {self.layer}"


@dataclass(frozen=True)
class Decoder:
    module: nn.Module
    num_layers: int
    sites: tuple[Site, ...]


@dataclass(frozen=True)
class _Found:
    """A router, with the real modules above it (`parents`) and those with their wrappers (`ancestors`)."""

    router: nn.Module
    path: str
    parents: tuple[nn.Module, ...]
    ancestors: tuple[nn.Module, ...]


def locate(model: nn.Module) -> Decoder:
    """The text decoder of `model` as it is now. Nothing is cached, because PEFT and others swap modules."""
    if not isinstance(model, nn.Module):
        raise ReplayError(f"Expected a model (an nn.Module), got a {type(model).__name__}.")
    decoders = [_decoder(owner, layers) for owner, layers in _layer_stacks(model)]
    routed = [decoder for decoder in decoders if decoder.sites]
    if len(routed) > 1:
        names = " and ".join(type(decoder.module).__name__ for decoder in routed)
        raise UnsupportedRouter(f"{names} each have routers. Pass the submodule that the routes belong to.")
    return max(routed or decoders, key=lambda decoder: decoder.num_layers, default=Decoder(model, 0, ()))


def _layer_stacks(module: nn.Module) -> Iterator[tuple[nn.Module, Sequence[nn.Module]]]:
    if getattr(vars(module).get("config"), "is_encoder_decoder", False):
        raise ReplayError(f"{type(module).__name__} is an encoder-decoder model. Only decoders can be replayed.")
    for name, child in module.named_children():
        if _NOT_TEXT.search(name):
            continue
        if isinstance(child, nn.ModuleList | nn.Sequential):
            yield module, list(child)
        else:
            yield from _layer_stacks(child)


def _decoder(module: nn.Module, layers: Sequence[nn.Module]) -> Decoder:
    found = [list(_routers_in(layer, "", (), (module,))) for layer in layers]
    sites = tuple(_site(index, copies, module) for index, copies in enumerate(found) if copies)
    return Decoder(module, len(layers), sites)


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
    named_like_one = path.rpartition(".")[2] in _ROUTER_NAMES and "experts" in parents[-1]._modules
    if parents and (named_like_one or _ROUTER_CLASS.search(class_name)):
        return [_Found(module, path, parents, ancestors)]
    if not module._modules:
        return []
    routers = [
        found
        for name, child in module.named_children()
        if name != "experts" and not _NOT_TEXT.search(name)
        for found in _routers_in(child, f"{path}.{name}", (*parents, module), (*ancestors, module))
    ]
    if not routers and "experts" in module._modules:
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
    blocks = tuple(
        found.parents[-1] if in_a_block and "experts" in found.parents[-1]._modules else found.router
        for found in copies
    )
    scopes = tuple(found.parents[-1] if chosen_in_block else found.router for found in copies)
    if chosen_in_block:
        router_class, blocks = own_class(scopes[0]), scopes
    pairs = dict(zip(scopes, blocks, strict=True))
    return Site(
        layer=layer,
        router_class=router_class,
        scopes=tuple(pairs),
        blocks=tuple(pairs.values()),
        ancestors=tuple(dict.fromkeys(module for found in copies for module in found.ancestors)),
        top_k=_size("top_k", first, decoder),
        num_experts=_size("num_experts", first, decoder),
        rule=registered.forward if registered else None,
        trusted=not registered.verify if registered else router_class.__module__ in families.TESTED,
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
