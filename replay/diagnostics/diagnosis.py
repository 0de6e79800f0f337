"""The doctor's result, as data, as text and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from replay.diagnostics.gradient.effects import Gradient
from replay.diagnostics.remedies import Remedy, replay_table
from replay.diagnostics.text import (
    Decode,
    ScoredTokens,
    WorstToken,
    count,
    paragraph,
    token_texts,
    visible,
    worst_tokens,
)
from replay.rollouts import Experience

Cause = Literal[
    "temperature",
    "raw_logprobs",
    "hidden_truncation",
    "penalty",
    "logprobs_shifted",
    "routes_shifted",
    "routes_layer_order",
    "routes_span",
    "weights_differ",
    "large_mismatch",
    "routes_part",
    "rope_differs",
    "quantisation_differs",
]
JSON_VERSION = 1
_LAYERS_PER_LINE = 12
_CONTEXT_CHARACTERS = 48
_WORST_TOKENS, _CONTEXT_TOKENS = 8, 12


@dataclass(frozen=True)
class Finding:
    """An explanation that the data supports. `details` holds its fitted values, such as `{"temperature": 0.7}`."""

    cause: Cause
    evidence: str
    fix: str
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([self.cause, paragraph(self.evidence, "  "), paragraph(f"Fix: {self.fix}", "  ")])


@dataclass(frozen=True, eq=False)
class ScoredSample:
    """One sequence of T tokens, C of them completion, scored as declared with everything that it recorded replayed.

    Attributes:
        texts: each token's text, or its id in angle brackets where there is no tokenizer.
        sampler_logprobs, trainer_logprobs: [C], NaN for a token that carries no loss.
        route_disagreement: [T-1, L], 1 where the router's own choice differs from the record, 0 where it does not,
            and NaN where nothing was recorded. None for a sample without routes.
    """

    origin: str
    token_ids: tuple[int, ...]
    texts: tuple[str, ...]
    prompt_length: int
    sampler_logprobs: Tensor
    trainer_logprobs: Tensor
    route_disagreement: Tensor | None

    @classmethod
    def of(
        cls, sample: Experience, trainer: Tensor, disagreement: Tensor | None, decode: Decode | None
    ) -> "ScoredSample":
        ids = tuple(sample.tokens.tolist())
        texts = tuple(token_texts(decode, ids, 0, len(ids)))
        sampler = sample.logprobs.float().masked_fill(~sample.action_mask, torch.nan)
        return cls(str(sample.origin), ids, texts, sample.prompt_length, sampler, trainer, disagreement)

    def as_tokens(self) -> ScoredTokens:
        return ScoredTokens(
            origin=self.origin,
            reward=None,
            prompt_length=self.prompt_length,
            texts=lambda start, end: self.texts[start:end],
            sampler=self.sampler_logprobs.cpu().double().numpy(),
            trainer=self.trainer_logprobs.cpu().double().numpy(),
            disagreement=lambda: None if self.route_disagreement is None else self.route_disagreement.numpy(),
        )


def worst_of(samples: Sequence[ScoredSample]) -> tuple[WorstToken, ...]:
    worst = worst_tokens([each.as_tokens() for each in samples], _WORST_TOKENS, _CONTEXT_TOKENS)
    return tuple(token for token in worst if token.sampler_logprob != token.trainer_logprob)


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`str()` gives the report that `replay doctor` prints, and `to_dict()` what `--json` prints.

    Attributes:
        findings: empty for healthy data.
        undecided: one sentence for each question that there are too few tokens to settle.
        notes: what was assumed or left out.
        logprob_kind: the kind that the values fit ("raw", "tempered" or "processed"), or None if that is open.
        remedies: only those that the data and the model allow.
        router_disagreement: for each replayed layer, the share of tokens whose router would choose another set.
        single_member_share: the share of tokens whose recorded support has one member, and so no mismatch.
        total_sequences: how many were given; `samples` holds those that were examined.
        has_model: without one, only the data was examined, and no finding does not mean healthy.
        gradient: what the mismatch does to the gradient, if that was asked for.
    """

    findings: tuple[Finding, ...]
    undecided: tuple[str, ...]
    notes: tuple[str, ...]
    logprob_kind: str | None
    remedies: tuple[Remedy, ...]
    router_disagreement: dict[int, float]
    single_member_share: float
    worst_tokens: tuple[WorstToken, ...]
    samples: tuple[ScoredSample, ...]
    total_sequences: int
    has_model: bool = True
    gradient: Gradient | None = None

    @property
    def verdict(self) -> Literal["healthy", "findings", "too_few_tokens", "needs_model"]:
        if self.findings:
            return "findings"
        return "needs_model" if not self.has_model else "too_few_tokens" if self.undecided else "healthy"

    @property
    def scored_tokens(self) -> int:
        return sum(int(sample.sampler_logprobs.isfinite().sum()) for sample in self.samples)

    def __str__(self) -> str:
        """The report. Its verdict and any settings to use come last, so that they stay on the screen."""
        table = [replay_table(self.remedies)] if self.remedies else []
        notes = [paragraph(f"Note: {note}") for note in self.notes]
        effects, settings = (self.gradient.table(), self.gradient.conclusion()) if self.gradient else ((), ())
        measured = (_overview(self), table, _routers(self), _worst_tokens(self), effects)
        sections = (*measured, notes, _verdict(self), settings)
        return "\n\n".join(text for section in sections if (text := "\n".join(section)))

    def __repr__(self) -> str:
        return f"Diagnosis(verdict={self.verdict!r}, causes={[finding.cause for finding in self.findings]})"

    def to_dict(self) -> dict[str, Any]:
        """Everything but the per-token values, in JSON's types."""
        return {
            "findings": [asdict(finding) for finding in self.findings],
            "verdict": self.verdict,
            "undecided": list(self.undecided),
            "notes": list(self.notes),
            "logprob_kind": self.logprob_kind,
            "sequences": len(self.samples),
            "total_sequences": self.total_sequences,
            "tokens": self.scored_tokens,
            "single_member_share": self.single_member_share,
            "remedies": [asdict(remedy) for remedy in self.remedies],
            "router_disagreement": {str(layer): share for layer, share in self.router_disagreement.items()},
            "worst_tokens": [
                {**asdict(token), "sample": self.samples[token.sample].origin} for token in self.worst_tokens
            ],
            **({"gradient": self.gradient.to_dict()} if self.gradient else {}),
            "version": JSON_VERSION,
        }


def _overview(diagnosis: Diagnosis) -> Iterator[str]:
    examined, total = len(diagnosis.samples), diagnosis.total_sequences
    sequences = count(total, "sequence") if examined == total else f"{examined:,} of {count(total, 'sequence')}"
    yield f"Examined {count(diagnosis.scored_tokens, 'sampled token')} in {sequences}."
    if diagnosis.logprob_kind:
        yield f"The sampler's logprobs are {diagnosis.logprob_kind}."
    if diagnosis.single_member_share:
        yield f"{diagnosis.single_member_share:.0%} of the tokens have a support of one, which dilutes every mean."


def _routers(diagnosis: Diagnosis) -> Iterator[str]:
    layers = list(diagnosis.router_disagreement.items())
    if not layers:
        return
    mean = sum(share for _, share in layers) / len(layers)
    yield f"Tokens whose router would choose other experts than were recorded: {mean:.1%}"
    for start in range(0, len(layers), _LAYERS_PER_LINE):
        line = layers[start : start + _LAYERS_PER_LINE]
        yield "  layer" + "".join(f"{layer:7}" for layer, _ in line)
        yield "       " + "".join(f"{share:7.1%}" for _, share in line)


def _worst_tokens(diagnosis: Diagnosis) -> Iterator[str]:
    if diagnosis.worst_tokens:
        yield "Worst tokens"
        yield f"  {'sampler':>8}{'trainer':>9}  context and token"
    for token in diagnosis.worst_tokens:
        context = token.context[-_CONTEXT_CHARACTERS:]
        yield f"  {token.sampler_logprob:8.3f}{token.trainer_logprob:9.3f}  {context!r} -> {token.text!r}"
        yield f"  {'':19}{visible(diagnosis.samples[token.sample].origin)}, position {token.position}"


def _verdict(diagnosis: Diagnosis) -> Iterator[str]:
    if diagnosis.findings:
        yield f"{count(len(diagnosis.findings), 'finding')}\n"
        yield "\n\n".join(map(str, diagnosis.findings)) + "\n" * bool(diagnosis.undecided)
    elif not diagnosis.has_model:
        yield "No finding in the data alone. Pass --model to check the sampling settings, the routes and the weights."
    elif not diagnosis.undecided:
        examined, total = len(diagnosis.samples), diagnosis.total_sequences
        where = f" in {examined:,} of {total:,} sequences" if examined < total else ""
        yield paragraph(
            f"Healthy: no finding{where}. With everything recorded replayed, the mismatch is no more than rounding."
        )
    yield from map(paragraph, diagnosis.undecided)
