"""A diagnosis as plain text."""

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from replay.diagnostics.doctor.wording import count

if TYPE_CHECKING:
    from replay.diagnostics.doctor.diagnosis import Diagnosis, Estimate, Finding

_WIDTH = 110
_LAYERS_PER_LINE = 12
_CONTEXT_CHARACTERS = 48


def finding_text(finding: "Finding") -> str:
    return "\n".join([finding.cause, _paragraph(finding.evidence, "  "), _paragraph(f"Fix: {finding.fix}", "  ")])


def report(diagnosis: "Diagnosis") -> str:
    """The verdict comes last, where a terminal leaves the reader."""
    sections = (_overview, _remedies, _routers, _worst_tokens, _notes, _verdict)
    return "\n\n".join(text for section in sections if (text := "\n".join(section(diagnosis))))


def _overview(diagnosis: "Diagnosis") -> Iterator[str]:
    examined, total = len(diagnosis.samples), diagnosis.total_sequences
    sequences = count(total, "sequence") if examined == total else f"{examined:,} of {count(total, 'sequence')}"
    yield f"Examined {count(diagnosis.scored_tokens, 'sampled token')} in {sequences}."
    if diagnosis.logprob_kind:
        yield f"The sampler's logprobs are {diagnosis.logprob_kind}."
    if diagnosis.single_member_share:
        yield f"{diagnosis.single_member_share:.0%} of the tokens have a support of one, which dilutes every mean."


def _remedies(diagnosis: "Diagnosis") -> Iterator[str]:
    if not diagnosis.remedies:
        return
    yield "Mismatch left by each remedy (r = trainer / sampler; 95% bootstrap intervals over sequences)"
    yield f"  {'remedy':9}{'k1 = mean(-log r)':32}{'k3 = mean(r - 1 - log r)':34}{'mean r':>7}{'k3 removed':>12}"
    unremedied = diagnosis.remedies[0].k3.value
    for remedy in diagnosis.remedies:
        removed = f"{1 - remedy.k3.value / unremedied:.0%}" if remedy.k3.value < unremedied else "-"
        k1, k3 = _estimate(remedy.k1, " .4f"), _estimate(remedy.k3, ".2e")
        yield f"  {remedy.name:8} {k1:31} {k3:33} {remedy.ratio_mean.value:7.4f}{removed:>12}"


def _estimate(estimate: "Estimate", style: str) -> str:
    value = f"{estimate.value:{style}}"
    return value if estimate.low is None else f"{value} [{estimate.low:{style}}, {estimate.high:{style}}]"


def _routers(diagnosis: "Diagnosis") -> Iterator[str]:
    layers = list(diagnosis.router_disagreement.items())
    if not layers:
        return
    mean = sum(share for _, share in layers) / len(layers)
    yield f"Tokens whose router would choose other experts than were recorded: {mean:.1%}"
    for start in range(0, len(layers), _LAYERS_PER_LINE):
        line = layers[start : start + _LAYERS_PER_LINE]
        yield "  layer" + "".join(f"{layer:7}" for layer, _ in line)
        yield "       " + "".join(f"{share:7.1%}" for _, share in line)


def _worst_tokens(diagnosis: "Diagnosis") -> Iterator[str]:
    if diagnosis.worst_tokens:
        yield "Worst tokens"
        yield f"  {'sampler':>8}{'trainer':>9}  context and token"
    for token in diagnosis.worst_tokens:
        context = token.context[-_CONTEXT_CHARACTERS:]
        yield f"  {token.sampler_logprob:8.3f}{token.trainer_logprob:9.3f}  {context!r} -> {token.text!r}"
        yield f"  {'':19}{_plain(diagnosis.samples[token.sample].origin)}, position {token.position}"


def _notes(diagnosis: "Diagnosis") -> Iterator[str]:
    return (_paragraph(f"Note: {note}") for note in diagnosis.notes)


def _verdict(diagnosis: "Diagnosis") -> Iterator[str]:
    if diagnosis.findings:
        yield f"{count(len(diagnosis.findings), 'finding')}\n"
        yield "\n\n".join(map(finding_text, diagnosis.findings)) + "\n" * bool(diagnosis.undecided)
    elif not diagnosis.undecided:
        yield "Healthy: no finding. With everything recorded replayed, the mismatch is no more than rounding."
    yield from map(_paragraph, diagnosis.undecided)


def _paragraph(text: str, indent: str = "") -> str:
    """Flags and paths are never broken, so that they can be copied."""
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.indent(textwrap.fill(_plain(text), _WIDTH, **options), indent)  # type: ignore[arg-type]


def _plain(text: str) -> str:
    """File names come from outside, and must not reach a terminal as escape codes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
