"""Put a fitted hypothesis about the logprobs into words, with the setting to change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from replay.diagnostics.causes.hypothesis import (
    FILTERS,
    PENALTIES,
    TEMPERATURES,
    Hypothesis,
    Narrowing,
    could_be_drawn_from,
    predict,
    preference,
)
from replay.diagnostics.causes.table import KINDS, Table
from replay.diagnostics.diagnosis import Cause, Finding
from replay.diagnostics.text import count, some, where
from replay.rollouts import Experience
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
    samples: Mapping[int, Experience]

    @property
    def is_unlabelled(self) -> bool:
        return all(self.samples[sample].logprob_kind is None for sample in self.members)

    @property
    def engine(self) -> str | None:
        return self.samples[self.members[0]].engine

    def declared(self, setting: str) -> str:
        if all(self.samples[sample].sampling is None for sample in self.members):
            return "none"
        return some(map(_value, self.table.declared(setting).unique().tolist()), ", ")

    def effect(self, *names: str) -> str:
        """What the departures called `names` are worth, all else being as fitted."""
        before, after = (
            (self.table.sampler_logprobs(each.shift or 0) - predict(self.table, each)).abs().nanmean()
            for each in (self.hypothesis.changed(**dict.fromkeys(names)), self.hypothesis)
        )
        return (
            f"Allowing for that lowers the mean |log ratio| of {count(len(self.table), 'token')} from {before:.3g} to "
            f"{after:.3g}.{where(self.members, self.samples)}"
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
        yield _shifted(case)
    for names, describe in ((TEMPERATURES, _temperature), (FILTERS, _truncation), (tuple(PENALTIES), _penalty)):
        if values := {name: fitted[name] for name in names if name in fitted}:
            yield describe(case, values, case.effect(*values, *shorthand))


def doubt(case: Case) -> str | None:
    """A sentence if the drawn tokens cannot tell raw logprobs from ignored settings, which give the same values."""
    if case.hypothesis.kind != "raw" or case.table.truncated.any() or _filters_were_fitted(case):
        return None
    if abs(preference(case.table.distinct(), case.hypothesis)) >= _CLEAR_PREFERENCE:
        return None
    return "Too few tokens to tell whether the logprobs are raw or the sampler ignored the declared settings."


def _filters_were_fitted(case: Case) -> bool:
    return any(name in case.hypothesis.departures for name in FILTERS)


def _settings_were_ignored(case: Case) -> bool:
    """Whether the tokens were drawn from the very distribution that the logprobs describe."""
    if _filters_were_fitted(case):
        return True
    if case.table.truncated.any() or not _ignored_settings(case):
        return False
    rows = case.table.distinct()
    margin = _CLEAR_PREFERENCE if case.is_unlabelled else _SLIGHT_PREFERENCE
    return preference(rows, case.hypothesis) > margin and could_be_drawn_from(rows, case.hypothesis)


def _ignored_settings(case: Case) -> dict[str, float]:
    if case.hypothesis.kind != "raw":
        return {}
    neutral = {"temperature": 1.0} | ({} if case.engine == "sglang" else PENALTIES)
    return {name: value for name, value in neutral.items() if (case.table.declared(name) != value).any()}


def _raw_logprobs(case: Case) -> Finding:
    kind = case.hypothesis.kind
    skipped = [f"{name.replace('_', ' ')} ({case.declared(name)})" for name in _ignored_settings(case)] + [
        "truncation"
    ] * bool(case.table.truncated.any())
    return Finding(
        "raw_logprobs",
        f"The logprobs are {kind}: they were taken before the sampler's {' and '.join(skipped) or 'logit bias'}, so "
        f"they are not the probabilities that the tokens were drawn with. {case.effect('kind')}",
        "Start vLLM with --logprobs-mode processed_logprobs. On SGLang, leave SGLANG_RETURN_ORIGINAL_LOGPROB unset "
        f'and send "return_sampling_mask": true. To use these rollouts as they are, pass logprob_kind="{kind}" to '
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


def _shifted(case: Case) -> Finding:
    shift = case.hypothesis.shift or 0
    return Finding(
        "logprobs_shifted",
        f"Each token's logprob is stored {count(abs(shift), 'position')} too {'late' if shift > 0 else 'early'}: "
        f"logprobs[j{shift:+d}] belongs to completion token j. {case.effect('shift')}",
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
        f"{_truncation_fix(case.engine)} To use these rollouts, give them Sampling({_arguments(values)}) and score "
        "with rebuild_support=True.",
        values,
    )


def _truncation_fix(engine: str | None) -> str:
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


def narrowing_finding(narrowing: Narrowing, temperature: float, engine: str | None) -> Finding:
    """The finding for tokens drawn from something narrower than the declared `temperature` and filters."""
    evidence = (
        f"The logprobs fit the declared settings, but the {count(narrowing.tokens, 'token')} were drawn from something "
        f"narrower: they are e^{narrowing.log_ratio:.0f} times likelier under"
    )
    show = "Start vLLM with --logprobs-mode processed_logprobs, so that the logprobs show what the sampler did."
    if narrowing.setting == "temperature_factor":
        fitted = round(narrowing.value * temperature, 2)
        fix = f'Send "temperature" in every request. {_DEFAULTS} {show}'
        return Finding("temperature", f"{evidence} a temperature near {fitted:.2f}.", fix, {"temperature": fitted})
    values = {narrowing.setting: int(narrowing.value) if narrowing.setting == "top_k" else round(narrowing.value, 3)}
    return Finding(
        "hidden_truncation", f"{evidence} {_arguments(values)}.", f"{_truncation_fix(engine)} {show}", values
    )


def _settings(case: Case, values: dict[str, Any]) -> str:
    return " and ".join(f"{name} {_value(value)} (declared: {case.declared(name)})" for name, value in values.items())


def _arguments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_value(value).replace('off', 'None')}" for name, value in values.items())


def _value(value: float) -> str:
    return "off" if value >= 1e6 else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
