"""Put what was wrong with the routes into words, with the way to repair it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from replay.diagnostics.causes.passes import Pass, disagreement_map
from replay.diagnostics.causes.repair import Repair, Samples, Shift
from replay.diagnostics.diagnosis import Finding
from replay.diagnostics.routes import (
    Span,
    describe_spans,
)
from replay.diagnostics.text import count, origins, some, where
from replay.rollouts import Experience


def rearrangement_findings(repair: Repair, samples: Samples, recorded: Pass) -> Iterator[Finding]:
    def effect(chosen: list[int]) -> str:
        before, after = (
            torch.cat([disagreement_map(each[sample], scored[sample]) for sample in chosen]).nanmean()
            for each, scored in ((samples, recorded), (repair.samples, repair.scored))
        )
        return f"Undoing that lowers router disagreement from {before:.1%} to {after:.1%}.{where(chosen, samples)}"

    by_order, by_offset = defaultdict(list), defaultdict(list)
    for sample, order in repair.orders.items():
        by_order[tuple(order)].append(sample)
    for sample, shift in repair.shifts.items():
        by_offset[shift.offset].append(sample)
    for layers, chosen in by_order.items():
        yield _layer_order(list(layers), effect(chosen))
    for offset, chosen in by_offset.items():
        yield _shifted(offset, [repair.shifts[sample] for sample in chosen], effect(chosen))


def _layer_order(order: list[int], effect: str) -> Finding:
    moves = (f"{source} at {layer}" for layer, source in enumerate(order) if source != layer)
    return Finding(
        "routes_layer_order",
        f"The routes are filed under the wrong layers. Recorded layer at model layer: {some(moves, ', ', 6)}. {effect}",
        "The layer axis must follow the model's decoder layers, with dense layers all counted or all left out. Look "
        "for layer names sorted as text, or pipeline stages joined out of order. To repair these rollouts, use "
        f"routed_experts[:, {order}].",
        {"order": order},
    )


def _shifted(offset: int, shifts: list[Shift], effect: str) -> Finding:
    start = min(shift.start for shift in shifts)
    return Finding(
        "routes_shifted",
        f"Each token's route is recorded {count(abs(offset), 'row')} too {'late' if offset > 0 else 'early'}"
        f"{f', from position {start} on' if start else ''}: row t{offset:+d} holds the experts of token t. {effect}",
        "Row t of routed_experts belongs to input token t, and the last sampled token has no row. Check the code that "
        "pads, slices or joins routes, and that routed_experts_prompt_start (vLLM) or routed_experts_start_len "
        f"(SGLang) is passed on with the request. To repair these rollouts, move the rows by {-offset:+d} and fill "
        "the gap with -1.",
        {"shift": offset, "start": start},
    )


def span_finding(spans: Sequence[Span], misled: Sequence[int], samples: Samples) -> Finding:
    """`misled` are samples whose logprobs show that their routes are wrong, but not where."""
    evidence = [describe_spans(spans)] if spans else []
    if misled:
        evidence.append(
            f"The logprobs of {some(origins(misled, samples))} fit the model's own routes and not the recorded ones, "
            "so some of those are not the routes that the sampler took."
        )
    places: list[dict[str, Any]] = [
        {"sample": span.origin, "start": span.start, "end": span.end} | ({"layers": span.layers} if span.layers else {})
        for span in sorted(spans, key=lambda span: (span.sample, span.start))
    ]
    places += [{"sample": samples[key].origin, "start": 0, "end": len(samples[key].tokens) - 1} for key in misled]
    layers = {layer for span in spans for layer in span.layers or _routed_layers(samples[span.sample])}
    if any(span.is_local and not span.layers for span in spans) or not all(span.is_unrelated for span in spans):
        fix = (
            "Routes come from the cache along with a cached prefix. Clear it after every weight update (vLLM: POST "
            "/reset_prefix_cache; SGLang: POST /flush_cache) and turn off any external KV cache, or all prefix caching "
            "(--no-enable-prefix-caching; --disable-radix-cache). To repair these rollouts, set those rows to -1."
        )
    else:
        fix = (
            "The engine may report physical expert ids after load balancing (turn off --enable-eplb), a draft model "
            "may write into its capture buffer (turn off speculative decoding), or the routes were attached to the "
            "wrong samples. Until that is fixed, set those routes to -1 or score with routes=False."
        )
    return Finding("routes_span", " ".join(evidence), fix, {"spans": places, "layers": sorted(layers)})


def _routed_layers(experience: Experience) -> list[int]:
    assert experience.routed_experts is not None
    return (experience.routed_experts.amax(dim=(0, 2)) >= 0).nonzero().flatten().tolist()
