"""`Routers`: the shape of a model's routing, and the check that a payload fits it."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.routing.discovery import Decoder, locate
from replay.routing.families import HASH_ROUTER, UnsupportedRouter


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
        self._check_shape(routed_experts, origin)
        has_every_layer = routed_experts.shape[1] == self.num_layers
        # torch has few kernels for uint16, and narrowing first would wrap a bad id into the valid range.
        ids = routed_experts if routed_experts.dtype.is_signed else routed_experts.long()
        self._check_range(ids, origin)
        routes = torch.full((len(ids), self.num_layers, self.top_k), -1, dtype=torch.int16, device=ids.device)
        moe = list(self.moe_layers)
        routes[:, moe] = (ids[:, moe] if has_every_layer else ids).to(torch.int16)
        if not len(ids):
            return routes
        uncaptured = self._uncaptured_layers(routes, origin)
        routes[:, uncaptured] = -1
        if has_every_layer:
            self._check_dense_layers(ids, routes, origin)
        self._check_rows(routes, origin)
        if unexpected := [layer for layer in uncaptured if layer not in self.hash_layers]:
            warn_once(
                f"The engine left the routes of layers {unexpected} at zero. Those routers keep their own choice, "
                "which lowers routing/replayed_share."
            )
        return routes

    def _check_shape(self, ids: Tensor, origin: str) -> None:
        if not self:
            raise ReplayError(
                f"{origin}: routes were recorded, but no router was found in this model. Pass routes=False if it is "
                "meant to be dense, or name its router with replay.register_router."
            )
        if ids.ndim != 3 or ids.is_floating_point() or ids.dtype == torch.bool:
            raise ReplayError(f"{origin}: routes must be integers [tokens, layers, K], not {ids.dtype} {[*ids.shape]}.")
        _, layers, top_k = ids.shape
        if layers not in (self.num_layers, len(self.moe_layers)):
            raise ReplayError(
                f"{origin}: routes have {layers} layers, but the model has {self.num_layers}, "
                f"{len(self.moe_layers)} of them with experts. {_OTHER_MODEL}"
            )
        if top_k != self.top_k:
            raise ReplayError(
                f"{origin}: routes have {top_k} experts per token, but the model uses {self.top_k}. {_OTHER_MODEL}"
            )

    def _check_range(self, ids: Tensor, origin: str) -> None:
        if ids.numel() and not -1 <= int(ids.min()) <= int(ids.max()) < self.num_experts:
            position, layer, column = ((ids < -1) | (ids.long() >= self.num_experts)).nonzero()[0].tolist()
            raise ReplayError(
                f"{origin}: expert id {int(ids[position, layer, column])} at position {position}, layer {layer} is out "
                f"of range for a model with {self.num_experts} experts. {_OTHER_MODEL} An engine that replicates "
                "experts for load balancing must report their logical ids."
            )

    def _uncaptured_layers(self, routes: Tensor, origin: str) -> list[int]:
        """With K = 1 a layer of zeros may be real, so it is kept."""
        if self.top_k == 1:
            return []
        highest = routes.amax(dim=0).amax(dim=-1)
        if highest.max() == 0:
            raise ReplayError(
                f"{origin}: the routes are all zeros, so the engine captured none. Check that it supports route "
                "capture for this model and MoE kernel, or pass routes=False."
            )
        return (highest == 0).nonzero().flatten().tolist()

    def _check_dense_layers(self, ids: Tensor, routes: Tensor, origin: str) -> None:
        dense = [layer for layer in range(self.num_layers) if layer not in self.moe_layers]
        filled = [layer for layer in dense if ids[:, layer].max() > 0]
        if not filled:
            return
        if empty := [layer for layer in self.moe_layers if routes[:, layer].max() < 0]:
            raise ReplayError(
                f"{origin}: routes name experts on dense layers {filled} and none on MoE layers {empty}, so their "
                f"layer axis is not this model's. {_OTHER_MODEL}"
            )
        warn_once(f"Routes name experts on layers {filled}, which are dense in this model. Those ids are ignored.")

    def _check_rows(self, routes: Tensor, origin: str) -> None:
        columns = routes.permute(2, 0, 1).contiguous()  # K(K-1)/2 comparisons of whole columns beat sorting each row
        recorded = columns.amax(dim=0) >= 0
        repeats = torch.zeros_like(recorded)
        for shift in range(1, self.top_k):
            repeats |= (columns[shift:] == columns[:-shift]).any(dim=0)
        repeats[:, list(self.hash_layers)] = False
        for broken, fault in ((columns.amin(dim=0) < 0, "mixes -1 with expert ids"), (repeats, "repeats an expert")):
            if (broken & recorded).any():
                position, layer = (broken & recorded).nonzero()[0].tolist()
                raise ReplayError(
                    f"{origin}: the route {routes[position, layer].tolist()} at position {position}, layer {layer} "
                    f"{fault}. A row holds {self.top_k} different ids, or only -1 if it was not recorded."
                )


_OTHER_MODEL = "If they come from another model, load that one or pass routes=False."

# Wrapping or sharding a model moves its routers but changes none of these numbers.
_known: WeakKeyDictionary[nn.Module, Routers] = WeakKeyDictionary()


def find_routers(model: nn.Module) -> Routers:
    """Describe the routers of `model`, looking through PEFT, DDP, FSDP2 and torch.compile.

    Raises:
        UnsupportedRouter: If the model has experts whose routes cannot be replayed.
    """
    routers = _known.get(model) if isinstance(model, nn.Module) else None
    if not routers:  # a model that looked dense may have had its router registered since
        routers = _known[model] = describe(locate(model))
    return routers


def describe(decoder: Decoder) -> Routers:
    sizes = sorted({(site.top_k, site.num_experts) for site in decoder.sites}) or [(0, 0)]
    if len(sizes) > 1:
        raise UnsupportedRouter(
            f"The layers of {type(decoder.module).__name__} differ in (experts per token, experts): {sizes}. "
            "Routes need the same in every layer."
        )
    return Routers(
        decoder.num_layers,
        tuple(site.layer for site in decoder.sites),
        *sizes[0],
        hash_layers=tuple(site.layer for site in decoder.sites if site.router_class.__name__ == HASH_ROUTER),
    )
