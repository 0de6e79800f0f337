"""Move misplaced routes back and drop wrong ones, so that they cannot pass for a fault in the logprobs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from einops import einsum
from torch import Tensor

from replay.diagnostics.causes.passes import Pass, Runner, disagreement_of
from replay.diagnostics.routes import DECISIVE, Span, compare_routes, find_wrong_routes, log_likelihood_ratio, misses
from replay.rollouts import Experience
from replay.routing import Routers

SHIFTS = tuple(sign * size for size in range(1, 9) for sign in (1, -1))
_SUSPECT_MISS = 0.05
DECISIVE_DEVIATIONS = 4.5
_POSITIONS_FOR_LAYERS = 256
# The share of chance's misses that a layer in its right place is taken to have, and the most that it may have.
_FITTING, _FITS_AT_MOST = 0.25, 0.5

Routes = Mapping[int, Tensor]


@dataclass(frozen=True)
class Shift:
    """From position `start` on, a token's route was recorded `offset` rows later."""

    offset: int
    start: int

    def undo(self, routes: Tensor) -> Tensor:
        """Move the rows back. Some were lost or repeated where the shift sets in, so those are left unrecorded."""
        repaired = torch.cat([routes[: self.start], _moved(routes, self.offset)[self.start :]])
        if self.start:
            repaired[max(self.start - abs(self.offset), 0) : self.start + abs(self.offset)] = -1
        return repaired


@dataclass(frozen=True)
class Repair:
    """What was wrong with the routes. `scored` is the pass with all of it undone.

    Attributes:
        orders: for a sample, the recorded layer that belongs at each of the model's layers.
        rearranged: the pass before the proven spans were dropped, so with their disagreement still in it.
    """

    orders: dict[int, list[int]]
    shifts: dict[int, Shift]
    spans: list[Span]
    rearranged: Pass
    scored: Pass


def align(experience: Experience, routers: Routers) -> tuple[Experience, list[int]]:
    """The sample with its routes on the model's layer axis, and the recorded layer that each one came from.

    Routes that lie on dense layers, while as many MoE layers have none, are moved onto the MoE layers in order.
    Training refuses them; here they go on to be diagnosed.
    """
    routes, sources = experience.routed_experts, list(range(routers.num_layers))
    assert routes is not None
    filled = (routes.amax(dim=(0, 2)) > 0).nonzero().flatten().tolist()
    if routes.shape[1] == routers.num_layers and len(filled) == len(routers.moe_layers):
        routes = routes[:, filled]
        sources = _permutation(dict(zip(routers.moe_layers, filled, strict=True)), routers.num_layers)
    return replace(experience, routed_experts=routers.align(routes, str(experience.origin))), sources


def repair_routes(runner: Runner, sources: Mapping[int, list[int]], own: Pass, recorded: Pass) -> Repair:
    """Put layers and rows in their places, drop what is still wrong, and score the result.

    `sources` comes from `align`. `own` and `recorded` are the passes without and with the recorded routes.
    """
    routes = {key: given for key, each in own.items() if (given := each.experience.routed_experts) is not None}
    chosen = {key: each.routes for key, each in own.items() if key in routes and each.routes is not None}

    def rescored(title: str, keys: set[int]) -> Pass:
        edited = {key: replace(own[key].experience, routed_experts=routes[key]) for key in sorted(keys)}
        return runner.run(title, edited)

    orders = _find_layer_orders(routes, chosen)
    routes |= {sample: routes[sample][:, order] for sample, order in orders.items()}
    shifts = _find_shifts(routes, chosen)
    routes |= {sample: shift.undo(routes[sample]) for sample, shift in shifts.items()}
    rearranged = recorded | rescored("Scoring with the routes rearranged", {*orders, *shifts})

    differs = {key: disagreement_of(rearranged, [key]) == 1 for key in routes}
    spans = find_wrong_routes({k: compare_routes(rearranged[k].experience, chosen[k], differs[k]) for k in routes})
    proven = [span for span in spans if span.is_proven]
    for span in proven:
        routes[span.sample] = routes[span.sample].clone()
        # Where only some layers are wrong, few misses mark the edges, so those layers go altogether.
        routes[span.sample][(slice(None), span.layers) if span.layers else slice(span.start, span.end)] = -1
    scored = rearranged | rescored("Scoring without the wrong routes", {span.sample for span in proven})
    orders = {key: [layers[at] for at in orders.get(key, range(len(layers)))] for key, layers in sources.items()}
    orders = {key: order for key, order in orders.items() if order != sorted(order)}
    return Repair(orders, shifts, spans, rearranged, scored)


def _find_layer_orders(recorded: Routes, own: Routes) -> dict[int, list[int]]:
    """For each sample whose layers are out of order, the recorded layer that belongs at each of the model's."""
    counts = {sample: _layer_misses(routes, own[sample]) for sample, routes in _suspects(recorded, own).items()}
    common = _best_order(torch.stack(list(counts.values())).sum(dim=0), DECISIVE) if counts else None
    orders = {}
    for sample, each in counts.items():
        shares_it = common and _order_evidence(each, common) > 0
        if order := common if shares_it else _best_order(each, DECISIVE + math.log(len(counts))):
            orders[sample] = order
    return orders


def _find_shifts(recorded: Routes, own: Routes) -> dict[int, Shift]:
    """Find shifts that remove half of a sample's misses, and are decisive in one sample or in all together."""
    compared = {
        (sample, offset): _compare(routes, own[sample], offset)
        for sample, routes in _suspects(recorded, own).items()
        for offset in SHIFTS
    }
    proven = {
        offset
        for offset in SHIFTS
        if compared and _is_decisive(torch.cat([each for key, each in compared.items() if key[1] == offset], dim=1))
    }
    # What follows a turn's boundary can be shifted on its own.
    starts = {
        key: int((each[0] - each[1]).sum(dim=1).flip(0).cumsum(0).flip(0).argmax()) for key, each in compared.items()
    }
    decisive = {key for key, each in compared.items() if _is_decisive(each[:, starts[key] :])}
    proven |= {offset for _, offset in decisive}

    shifts: dict[int, tuple[float, Shift]] = {}
    for (sample, offset), each in compared.items():
        start = starts[sample, offset] if (sample, offset) in decisive else 0
        before, after = each[:, start:].sum(dim=(1, 2)).tolist()
        if offset in proven and after < before / 2 and before - after > shifts.get(sample, (0.0,))[0]:
            shifts[sample] = (before - after, Shift(offset, start if start > 2 * abs(offset) else 0))
    return {sample: shift for sample, (_, shift) in shifts.items()}


def _suspects(recorded: Routes, own: Routes) -> Routes:
    """The samples with a layer that misses enough experts to be worth searching."""
    return {key: each for key, each in recorded.items() if (misses(each, own[key]).nanmean(0) > _SUSPECT_MISS).any()}


def _moved(routes: Tensor, offset: int) -> Tensor:
    """Row t takes row t + `offset`, or is unrecorded where there is none."""
    source = torch.arange(len(routes)) + offset
    is_outside = (source < 0) | (source >= len(routes))
    return routes[source.clamp(0, len(routes) - 1)].masked_fill(is_outside[:, None, None], -1)


def _compare(recorded: Tensor, own: Tensor, offset: int) -> Tensor:
    """[2, T, L] the misses as recorded and after undoing the shift; 0 where either is unknown."""
    both = torch.stack([misses(recorded, own), misses(_moved(recorded, offset), own)])
    return both.masked_fill(both.isnan().any(dim=0), 0.0)


def _is_decisive(compared: Tensor) -> bool:
    """Whether half of the misses go, and a sign test over (token, layer) pairs rules out luck."""
    before, after = compared
    better, worse = int((after < before).sum()), int((after > before).sum())
    return bool(after.sum() < before.sum() / 2) and better - worse >= DECISIVE_DEVIATIONS * math.sqrt(better + worse)


def _layer_misses(recorded: Tensor, own: Tensor) -> Tensor:
    """[3, recorded layer, own layer]: summed over positions, the experts missed, those missed by chance, and all.

    The routes may be off by one token as well, so this is at the shift that fits best.
    """
    experts = int(max(recorded.max(), own.max())) + 1

    def indicators(routes: Tensor) -> Tensor:
        ids = routes[:_POSITIONS_FOR_LAYERS].long() + 1
        return torch.zeros(*ids.shape[:2], experts + 1).scatter_(2, ids, 1.0)[..., 1:]

    chosen, by_shift = indicators(own), []
    for offset in (0, 1, -1):
        given = indicators(_moved(recorded, offset))
        total = einsum(given.sum(dim=2), chosen.amax(dim=2), "token given, token own -> given own")
        common = einsum(given, chosen, "token given expert, token own expert -> given own")
        expected = einsum(given.sum(dim=0), chosen.mean(dim=0), "given expert, own expert -> given own")
        by_shift.append(torch.stack([total - common, total - expected, total]))
    return min(by_shift, key=lambda counts: float(_share_of_chance(counts).amin(dim=1).sum()))


def _share_of_chance(counts: Tensor) -> Tensor:
    """Misses over those expected by chance: about 1 for two unrelated layers, and near 0 for a true pair."""
    return (counts[0] + 1) / (counts[1] + 1)


def _best_order(counts: Tensor, threshold: float) -> list[int] | None:
    """Move each recorded layer that fits another place, and not its own, if that makes the whole record fit."""
    shares = _share_of_chance(counts)
    in_place, size = shares.diagonal(), len(shares)
    is_better = (shares < _FITS_AT_MOST) & (2 * shares < torch.minimum(in_place[:, None], in_place))
    moves: dict[int, int] = {}
    for source, layer in sorted(is_better.nonzero().tolist(), key=lambda pair: float(shares[*pair])):
        if source not in moves.values():
            moves.setdefault(layer, source)
    order = _permutation(moves, size)
    fits = _share_of_chance(counts[:, order, range(size)].sum(dim=1)) < _FITS_AT_MOST
    return order if fits and _order_evidence(counts, order) >= threshold + len(moves) * math.log(3 * size) else None


def _order_evidence(counts: Tensor, order: list[int]) -> float:
    """In nats, how much likelier the misses are if the layers belong in `order` than where they are."""
    missed, chance, total = counts
    rates = chance / total.clamp(min=1)
    # Two layers that do not belong together say nothing against an order, since one of them may just be wrong.
    fit = (total * log_likelihood_ratio(missed / total.clamp(min=1), _FITTING * rates, rates)).clamp(min=0)
    return float(fit[order, range(len(order))].sum() - fit.trace())


def _permutation(moves: Mapping[int, int], size: int) -> list[int]:
    """An order with `moves[layer]` at each of those layers. The layers that they displace take the places left free."""
    displaced = iter(sorted(moves.keys() - moves.values()))
    return [moves[at] if at in moves else next(displaced) if at in moves.values() else at for at in range(size)]
