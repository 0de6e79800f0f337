"""Putting misplaced routes right and dropping wrong ones, so that they cannot pass for a fault in the logprobs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from replay.diagnostics.doctor.passes import Pass, Runner
from replay.diagnostics.doctor.routes import Shift, find_layer_orders, find_shifts, find_unrelated_layers, misses
from replay.diagnostics.doctor.spans import Disagreements, Span, find_spans
from replay.rollouts import Experience
from replay.routing import Routers, find_routers


@dataclass(frozen=True)
class Repair:
    """What was wrong with the routes, and the samples and their pass with all of it undone.

    Attributes:
        orders: for a sample, the recorded layer that belongs at each of the model's layers.
        rearranged: the pass before the spans were dropped, so with their disagreement still in it.
    """

    orders: dict[int, list[int]]
    shifts: dict[int, Shift]
    unrelated_layers: list[int]
    spans: list[Span]
    rearranged: Pass
    samples: dict[int, Experience]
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
        for layer, source in zip(routers.moe_layers, filled, strict=True):
            sources[layer] = source
    return replace(experience, routed_experts=routers.align(routes, str(experience.origin))), sources


def repair_routes(
    runner: Runner,
    samples: Mapping[int, Experience],
    sources: Mapping[int, list[int]],
    own: Pass,
    recorded: Pass,
    columns: int,
) -> Repair:
    """`sources` comes from `align`. `own` and `recorded` are the passes without and with the recorded routes."""
    routes = {key: each.routed_experts for key, each in samples.items() if each.routed_experts is not None}
    if not routes:
        return Repair({}, {}, [], [], recorded, dict(samples), recorded)
    chosen = {sample: each.routes for sample, each in own.items() if sample in routes and each.routes is not None}

    def rescore(title: str, current: Pass, changed: set[int]) -> Pass:
        edited = {sample: replace(samples[sample], routed_experts=routes[sample]) for sample in sorted(changed)}
        return current | runner.run(title, edited, columns)

    orders = find_layer_orders(routes, chosen, find_routers(runner.model).num_experts)
    routes |= {sample: routes[sample][:, order] for sample, order in orders.items()}
    shifts = find_shifts(routes, chosen)
    routes |= {sample: shift.undo(routes[sample]) for sample, shift in shifts.items()}
    if unrelated := find_unrelated_layers(routes, chosen):
        routes = {sample: each.index_fill(1, torch.tensor(unrelated), -1) for sample, each in routes.items()}
    rearranged = rescore("Scoring with the routes rearranged", recorded, {*orders, *shifts, *(unrelated and routes)})

    spans = find_spans({key: _disagreements(samples[key], routes[key], chosen[key], rearranged, key) for key in routes})
    for span in spans:
        routes[span.sample] = routes[span.sample].index_fill(0, torch.arange(span.start, span.end), -1)
    return Repair(
        orders=_in_recorded_layers(orders, sources),
        shifts=shifts,
        unrelated_layers=unrelated,
        spans=spans,
        rearranged=rearranged,
        samples={key: replace(each, routed_experts=routes.get(key)) for key, each in samples.items()},
        scored=rescore("Scoring without the suspect routes", rearranged, {span.sample for span in spans}),
    )


def _disagreements(experience: Experience, routes: Tensor, own: Tensor, forced: Pass, sample: int) -> Disagreements:
    disagreement = forced[sample].disagreement
    assert disagreement is not None
    return Disagreements.of(misses(routes, own), disagreement, experience.prompt_length)


def _in_recorded_layers(orders: Mapping[int, list[int]], sources: Mapping[int, list[int]]) -> dict[int, list[int]]:
    combined = {
        sample: [layers[layer] for layer in orders.get(sample, range(len(layers)))]
        for sample, layers in sources.items()
    }
    return {sample: order for sample, order in combined.items() if order != list(range(len(order)))}
