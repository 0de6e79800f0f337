"""Put each cause into words: the evidence for it, and the setting to change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from replay.diagnostics.causes.hypothesis import TEMPERATURES, Hypothesis, could_be_drawn_from, predict, preference
from replay.diagnostics.causes.passes import Pass, Samples, disagreement_of
from replay.diagnostics.causes.repair import Repair
from replay.diagnostics.causes.rounding import Excess
from replay.diagnostics.causes.table import FILTERS, KINDS, PENALTIES, Table
from replay.diagnostics.diagnosis import Cause, Finding
from replay.diagnostics.routes import Span, describe_spans
from replay.diagnostics.text import count, some
from replay.rollouts.advice import how_to_get

# In nats. Raw logprobs are vLLM's default, so it takes a clear preference to say otherwise, or a slight one if
# someone has labelled them as something else.
_CLEAR_PREFERENCE, _SLIGHT_PREFERENCE = 3.0, 1.0
_DEFAULTS = (
    "A setting that a request leaves out comes from the checkpoint's generation_config.json, unless the server runs "
    "with --generation-config vllm (vLLM) or --sampling-defaults openai (SGLang)."
)


@dataclass(frozen=True)
class Case:
    """A hypothesis, the `members` of `samples` that it explains, and their rows."""

    hypothesis: Hypothesis
    members: list[int]
    table: Table
    samples: Samples

    @property
    def engine(self) -> str | None:
        return self.samples[self.members[0]].engine

    def declared(self, setting: str) -> str:
        if all(self.samples[sample].sampling is None for sample in self.members):
            return "none"
        return some(map(_value, self.table.declared(setting).unique().tolist()), ", ")

    def effect(self, *names: str) -> str:
        """A sentence on how far the departures called `names` lower the mismatch, all else being as fitted."""
        before, after = (
            (self.table.sampler_logprobs(each.shift or 0) - predict(self.table, each)).abs().nanmean()
            for each in (self.hypothesis.changed(**dict.fromkeys(names)), self.hypothesis)
        )
        return (
            f"Allowing for that lowers the mean |log ratio| of {count(len(self.table), 'token')} from {before:.3g} to "
            f"{after:.3g}.{_where(self.members, self.samples)}"
        )


def logprob_findings(case: Case) -> Iterator[Finding]:
    fitted = case.hypothesis.departures
    # A kind that is only shorthand for settings which the sampler never applied is reported as those settings.
    shorthand: tuple[str, ...] = ()
    if "kind" in fitted and KINDS.index(fitted["kind"]) > case.table.kind.min():
        yield _later_kind(case)
    elif "kind" in fitted and _settings_were_ignored(case):
        fitted, shorthand = _ignored_settings(case) | fitted, ("kind",)
    elif "kind" in fitted:
        yield _raw_logprobs(case)
    if "shift" in fitted:
        yield logprobs_shifted(fitted["shift"], case.effect("shift"))
    for names, describe in ((TEMPERATURES, _temperature), (FILTERS, _truncation), (PENALTIES, _penalty)):
        if values := {name: fitted[name] for name in names if name in fitted}:
            yield describe(case, values, case.effect(*values, *shorthand))


def doubt(case: Case) -> str | None:
    """A sentence if the drawn tokens cannot tell raw logprobs from ignored settings, which give the same values."""
    if case.hypothesis.kind != "raw" or case.table.truncated.any() or case.hypothesis.departures.keys() & FILTERS:
        return None
    if abs(preference(case.table.distinct(), case.hypothesis)) >= _CLEAR_PREFERENCE:
        return None
    return "Too few tokens to tell whether the logprobs are raw or the sampler ignored the declared settings."


def _settings_were_ignored(case: Case) -> bool:
    """Whether the tokens were drawn from the very distribution that the logprobs describe."""
    if case.hypothesis.departures.keys() & FILTERS:
        return True
    if case.table.truncated.any() or not _ignored_settings(case):
        return False
    rows = case.table.distinct()
    is_labelled = any(case.samples[sample].logprob_kind for sample in case.members)
    margin = _SLIGHT_PREFERENCE if is_labelled else _CLEAR_PREFERENCE
    return preference(rows, case.hypothesis) > margin and could_be_drawn_from(rows, case.hypothesis)


def _ignored_settings(case: Case) -> dict[str, float]:
    if case.hypothesis.kind != "raw":
        return {}
    neutral = {"temperature": 1.0} | ({} if case.engine == "sglang" else PENALTIES)
    return {name: value for name, value in neutral.items() if (case.table.declared(name) != value).any()}


def _raw_logprobs(case: Case) -> Finding:
    kind = case.hypothesis.kind
    skipped = [f"{name.replace('_', ' ')} ({case.declared(name)})" for name in _ignored_settings(case)]
    skipped += ["truncation"] if case.table.truncated.any() else []
    return raw_logprobs(
        kind,
        f"The logprobs are {kind}: they were taken before the sampler's {' and '.join(skipped) or 'logit bias'}, so "
        f"they are not the probabilities that the tokens were drawn with. {case.effect('kind')}",
    )


def raw_logprobs(kind: str | None, evidence: str) -> Finding:
    """`kind` is None where the data does not tell raw logprobs from tempered ones."""
    label = f'"{kind}"' if kind else '"raw" (vLLM) or "tempered" (SGLang)'
    return Finding(
        "raw_logprobs",
        evidence,
        "Start vLLM with --logprobs-mode processed_logprobs. On SGLang, leave SGLANG_RETURN_ORIGINAL_LOGPROB unset "
        f'and send "return_sampling_mask": true. To use these rollouts as they are, pass logprob_kind={label} to '
        "load or decode; their ratios then show the mismatch but are not exact importance weights.",
        {"logprob_kind": kind},
    )


def _later_kind(case: Case) -> Finding:
    kind, labelled = case.hypothesis.kind, KINDS[int(case.table.kind.min())]
    cause: Cause = "hidden_truncation" if case.table.truncated.any() else "penalty"
    if labelled == "raw" and (case.table.declared("temperature") != 1).any():
        cause = "temperature"
    return Finding(
        cause,
        f"The logprobs are labelled {labelled} but are {kind}: they include the declared settings, temperature "
        f"{case.declared('temperature')} among them. {case.effect('kind')}",
        f'Pass logprob_kind="{kind}" to load or decode.',
        {"logprob_kind": kind},
    )


def logprobs_shifted(shift: int, effect: str) -> Finding:
    return Finding(
        "logprobs_shifted",
        f"Each token's logprob is stored {count(abs(shift), 'position')} too {'late' if shift > 0 else 'early'}: "
        f"logprobs[j{shift:+d}] belongs to completion token j. {effect}",
        "logprobs[j] must be the logprob of completion token j, which the logits at position prompt_length + j - 1 "
        "predict. Look for an echoed prompt token, a dropped first or last token, or a next-token shift applied twice "
        f"or not at all. To repair these rollouts, move the logprobs by {-shift:+d} and fill the gap with NaN.",
        {"shift": shift},
    )


def _temperature(case: Case, values: dict[str, Any], effect: str) -> Finding:
    declared = case.declared("temperature")
    if divisor := values.get("logprob_divisor"):
        return Finding(
            "temperature",
            f"The logprobs were divided by a temperature of {divisor:.2f} after the softmax. {effect}",
            "Divide the logits, not the logprobs: log_softmax(logits / temperature).",
            {"temperature": divisor, "logprob_divisor": divisor},
        )
    factor = values.get("temperature_factor")
    fitted = factor * float(case.table.declared("temperature").median()) if factor else values["temperature"]
    found = f"{factor:.2f} times the declared temperature" if factor else f"temperature {fitted:.2f}"
    return Finding(
        "temperature",
        f"The sampler's logprobs fit {found} (declared: {declared}). {effect}",
        f'Send "temperature" in every request and keep the request with the response. {_DEFAULTS} To use these '
        f"rollouts, give them Sampling(temperature={fitted:.3g}).",
        {"temperature": fitted} | values,
    )


def _truncation(case: Case, values: dict[str, Any], effect: str) -> Finding:
    return Finding(
        "hidden_truncation",
        f"The logprobs are renormalised over a truncated support that fits {_settings(case, values)}. {effect}",
        f"{truncation_fix(case.engine)} To use these rollouts, give them Sampling({_arguments(values)}) and score "
        "with rebuild_support=True.",
        values,
    )


def truncation_fix(engine: str | None) -> str:
    return (
        f'Send "top_k": -1, "top_p": 1 and "min_p": 0 explicitly. {_DEFAULTS} If you want truncation, record its '
        f"support. {how_to_get('support', engine)}"
    )


def _penalty(case: Case, values: dict[str, Any], effect: str) -> Finding:
    counted = " It counts the output only, as SGLang does." if case.hypothesis.engine == "sglang" else ""
    return Finding(
        "penalty",
        f"The logprobs around repeated tokens fit {_settings(case, values)}.{counted} {effect}",
        f'Send "repetition_penalty": 1, "presence_penalty": 0 and "frequency_penalty": 0 explicitly. {_DEFAULTS} To '
        f"use these rollouts, give them Sampling({_arguments(values)}), which score then applies.",
        values,
    )


def narrowing_finding(rows: Table, engine: str | None, setting: str, value: float, nats: float) -> Finding:
    """The finding for tokens drawn from something narrower than was declared; see `find_narrowing`."""
    evidence = (
        f"The logprobs fit the declared settings, but the {count(len(rows), 'token')} were drawn from something "
        f"narrower: they are e^{nats:.0f} times likelier under"
    )
    show = "Start vLLM with --logprobs-mode processed_logprobs, so that the logprobs show what the sampler did."
    if setting == "temperature_factor":
        fitted = round(value * float(rows.declared("temperature").median()), 2)
        fix = f'Send "temperature" in every request. {_DEFAULTS} {show}'
        return Finding("temperature", f"{evidence} a temperature near {fitted:.2f}.", fix, {"temperature": fitted})
    values = {setting: int(value) if setting == "top_k" else round(value, 3)}
    fix = f"{truncation_fix(engine)} {show}"
    return Finding("hidden_truncation", f"{evidence} {_arguments(values)}.", fix, values)


def rearrangement_findings(repair: Repair, samples: Samples, recorded: Pass) -> Iterator[Finding]:
    def effect(chosen: list[int]) -> str:
        before, after = (disagreement_of(scored, chosen).nanmean() for scored in (recorded, repair.scored))
        return f"Undoing that lowers router disagreement from {before:.1%} to {after:.1%}.{_where(chosen, samples)}"

    by_order, by_offset = defaultdict(list), defaultdict(list)
    for sample, order in repair.orders.items():
        by_order[tuple(order)].append(sample)
    for sample, shift in repair.shifts.items():
        by_offset[shift.offset].append(sample)
    for layers, chosen in by_order.items():
        yield _layer_order(list(layers), effect(chosen))
    for offset, chosen in by_offset.items():
        yield routes_shifted(offset, min(repair.shifts[sample].start for sample in chosen), effect(chosen))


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


def routes_shifted(offset: int, start: int, effect: str) -> Finding:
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
    """The finding for wrong routes. The logprobs of the `misled` samples show that some are wrong, but not which."""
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
    layers = {layer for span in spans for layer in span.layers or _routed_layers(samples[span.sample].routed_experts)}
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


def _routed_layers(routes: Tensor | None) -> list[int]:
    return [] if routes is None else (routes.amax(dim=(0, 2)) >= 0).nonzero().flatten().tolist()


def weights_finding(chosen: list[int], samples: Samples, logprobs: Excess, routes: Excess, at_chance: bool) -> Finding:
    evidence = (
        f"No sampling setting explains the mismatch. Over {count(logprobs.count, 'informative token')} it is at "
        f"least {logprobs.ratio:.1f} times what bf16 rounding causes in this model."
    )
    if at_chance:
        evidence += " The recorded routes agree with the routers no better than chance."
    elif routes.count:
        evidence += (
            f" The routers disagree with {routes.observed:.1%} of the routes; rounding gives {routes.expected:.1%}."
        )
    return Finding(
        "weights_differ",
        evidence + _where(chosen, samples),
        "Give the doctor the checkpoint, revision and adapter that the engine served. In training, check that each "
        "weight push arrives, that waking the engine does not reload the weights on disk, and that a LoRA is merged "
        "exactly once. If the sampler is quantised or lags on purpose, correct for it with importance weights.",
        {"times_rounding": logprobs.ratio, "samples": origins(chosen, samples)},
    )


def origins(chosen: Iterable[int], samples: Samples) -> list[str]:
    return [str(samples[sample].origin) for sample in chosen]


def _where(chosen: Sequence[int], samples: Samples) -> str:
    """A sentence that names the chosen samples, or nothing if they are all that there are."""
    named = f" This holds for {len(chosen)} of {len(samples)} sequences: {some(origins(chosen, samples))}."
    return named if len(chosen) < len(samples) else ""


def _settings(case: Case, values: dict[str, Any]) -> str:
    return " and ".join(f"{name} {_value(value)} (declared: {case.declared(name)})" for name, value in values.items())


def _arguments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_value(value).replace('off', 'None')}" for name, value in values.items())


def _value(value: float) -> str:
    return "off" if value >= 1e6 else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
