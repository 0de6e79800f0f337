"""Are the recorded routes right, but in the wrong place? They are compared with the trainer's own choices."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_SHIFTS = tuple(sign * size for size in range(1, 9) for sign in (1, -1))
_SUSPECT_MISS = 0.05
_DECISIVE_DEVIATIONS = 4.5
_POSITIONS_FOR_LAYERS = 256
_NEAR_CHANCE = 0.8
_CLEAR_MISS = 0.2

Routes = Mapping[int, Tensor]


@dataclass(frozen=True)
class Shift:
    """From position `start` on, a token's route was recorded `offset` rows later."""

    offset: int
    start: int

    def undo(self, routes: Tensor) -> Tensor:
        """Rows were lost or repeated where the shift sets in, so those around it are left unrecorded."""
        repaired = torch.cat([routes[: self.start], _moved(routes, self.offset)[self.start :]])
        if self.start:
            repaired[max(self.start - abs(self.offset), 0) : self.start + abs(self.offset)] = -1
        return repaired


def misses(recorded: Tensor, own: Tensor) -> Tensor:
    """[T, L] the share of the recorded experts that the router would not choose; NaN where none were recorded."""
    is_missed = (recorded[..., :, None] != own[..., None, :]).all(dim=-1)
    return is_missed.float().mean(dim=-1).masked_fill((recorded[..., 0] < 0) | (own[..., 0] < 0), torch.nan)


def pooled_misses(recorded: Routes, own: Routes) -> Tensor:
    return torch.cat([misses(routes, own[sample]) for sample, routes in recorded.items()])


def chance_misses(own: Routes) -> Tensor:
    """[L] between unrelated tokens. Popular experts make this lower than for uniformly random routes."""
    return pooled_misses({sample: routes.roll(len(routes) // 2, 0) for sample, routes in own.items()}, own).nanmean(0)


def find_layer_orders(recorded: Routes, own: Routes, experts: int) -> dict[int, list[int]]:
    """For each sample whose layers are out of order, the recorded layer that belongs at each of the model's."""
    matches = {
        sample: _layer_matches(routes, own[sample], experts) for sample, routes in _suspects(recorded, own).items()
    }
    if not matches:
        return {}
    chance = chance_misses(own)
    common = _best_order(torch.stack(list(matches.values())).sum(dim=0), chance)
    orders = {}
    for sample, counts in matches.items():
        order = common if common and _order_fits(counts, common, chance) else _best_order(counts, chance)
        if order:
            orders[sample] = order
    return orders


def find_shifts(recorded: Routes, own: Routes) -> dict[int, Shift]:
    """A shift counts if it removes half of the misses, and one sample or all together make that decisive."""
    compared = {
        (sample, offset): _compare(routes, own[sample], offset)
        for sample, routes in _suspects(recorded, own).items()
        for offset in _SHIFTS
    }
    proven = {
        offset
        for offset in _SHIFTS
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


def find_unrelated_layers(recorded: Routes, own: Routes) -> list[int]:
    """The layers whose routes, over all samples, agree with the router little more than chance would."""
    missed = pooled_misses(recorded, own)
    is_unrelated = missed.nanmean(dim=0) >= (_NEAR_CHANCE * chance_misses(own)).clamp(min=_CLEAR_MISS)
    return (is_unrelated & (missed.nansum(dim=0) >= _DECISIVE_DEVIATIONS)).nonzero().flatten().tolist()


def _suspects(recorded: Routes, own: Routes) -> Routes:
    return {
        sample: routes
        for sample, routes in recorded.items()
        if (misses(routes, own[sample]).nanmean(dim=0) > _SUSPECT_MISS).any()
    }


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
    """Half of the misses go, and a sign test over (token, layer) pairs rules out luck."""
    before, after = compared
    better, worse = int((after < before).sum()), int((after > before).sum())
    return bool(after.sum() < before.sum() / 2) and better - worse >= _DECISIVE_DEVIATIONS * math.sqrt(better + worse)


def _layer_matches(recorded: Tensor, own: Tensor, experts: int) -> Tensor:
    """[shifts, 2, recorded layer, own layer]: the summed share of experts in common, and the number of positions.

    The routes may be off by one token as well.
    """

    def indicators(routes: Tensor) -> Tensor:
        by_layer = routes[:_POSITIONS_FOR_LAYERS].transpose(0, 1).long()
        return torch.zeros(*by_layer.shape[:2], experts + 1).scatter_(2, by_layer + 1, 1.0)[..., 1:]

    chosen, matches = indicators(own), []
    for offset in (0, 1, -1):
        given = indicators(_moved(recorded, offset))
        common = given.flatten(1) @ chosen.flatten(1).T / recorded.shape[-1]
        matches.append(torch.stack([common, given.amax(dim=2) @ chosen.amax(dim=2).T]))
    return torch.stack(matches)


def _miss_matrix(matches: Tensor, chance: Tensor) -> tuple[Tensor, Tensor]:
    """At the shift that fits best: the mean misses, as at chance for a layer with no record, and their positions."""
    common, positions = matches.unbind(dim=1)
    missed = torch.where(positions > 0, 1 - common / positions, chance.nan_to_num(0.0))
    best = missed.amin(dim=1).sum(dim=1).argmin()
    return missed[best], positions[best]


def _best_order(matches: Tensor, chance: Tensor) -> list[int] | None:
    missed, positions = _miss_matrix(matches, chance)
    layers, in_place = torch.arange(len(missed)), missed.diagonal()
    lowest, source = missed.min(dim=0)
    is_better = lowest < in_place / 2
    # The difference of two shares has a standard deviation of at most about one half.
    deviations = ((in_place - lowest) * 2 * positions[source, layers].sqrt())[is_better]
    if deviations.sum() < _DECISIVE_DEVIATIONS * math.sqrt(max(len(deviations), 1)):
        return None
    return torch.where(is_better, source, layers).tolist()


def _order_fits(matches: Tensor, order: list[int], chance: Tensor) -> bool:
    missed, _ = _miss_matrix(matches, chance)
    moved = [layer for layer, source in enumerate(order) if source != layer]
    return bool(missed[[order[layer] for layer in moved], moved].sum() < missed[moved, moved].sum() / 2)
