"""Saying what was wrong with the routes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from replay.diagnostics.doctor.diagnosis import Finding
from replay.diagnostics.doctor.passes import Pass
from replay.diagnostics.doctor.repair import Repair
from replay.diagnostics.doctor.routes import Shift
from replay.diagnostics.doctor.spans import Span
from replay.diagnostics.doctor.summary import disagreement_map
from replay.diagnostics.doctor.wording import count, origins, some, where
from replay.rollouts import Experience

Samples = Mapping[int, Experience]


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


def span_finding(spans: Sequence[Span], samples: Samples) -> Finding:
    lengths = [span.end - span.start for span in spans]
    rate = sum(span.rate * length for span, length in zip(spans, lengths, strict=True)) / sum(lengths)
    places = (f"positions {span.start} to {span.end - 1} of {samples[span.sample].origin}" for span in spans)
    looks = "unrelated to their tokens" if all(span.is_unrelated for span in spans) else "stale"
    return Finding(
        "routes_span",
        f"The routes at {some(places)} look {looks}: the routers disagree with {rate:.0%} of them, against "
        f"{spans[0].baseline:.0%} elsewhere.",
        "Routes come from the cache along with a cached prefix. Clear it after every weight update (vLLM: POST "
        "/reset_prefix_cache; SGLang: POST /flush_cache) and turn off any external KV cache, or all prefix caching "
        "(--no-enable-prefix-caching; --disable-radix-cache). To repair these rollouts, set those rows to -1.",
        {"spans": [{"sample": samples[span.sample].origin, "start": span.start, "end": span.end} for span in spans]},
    )


def unrelated_finding(layers: list[int], samples: Samples) -> Finding:
    routed = [sample for sample, each in samples.items() if each.routed_experts is not None]
    ends = [len(samples[sample].tokens) - 1 for sample in routed]
    spans = [{"sample": name, "start": 0, "end": end} for name, end in zip(origins(routed, samples), ends, strict=True)]
    return Finding(
        "routes_span",
        f"At all positions, 0 to {max(ends) - 1}, the routes of layers {some(map(str, layers), ', ', 8)} agree with "
        "the routers no better than chance, although the logprobs fit this model.",
        "The engine may report physical expert ids after load balancing (turn off --enable-eplb) or a stale capture "
        "buffer, or the routes were attached to the wrong samples. Until that is fixed, score with routes=False.",
        {"spans": spans, "layers": layers},
    )
