"""What the doctor hands back: plain data, ready to print, render or store."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from torch import Tensor

from replay.diagnostics.doctor.text import finding_text, report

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
]
JSON_VERSION = 1


@dataclass(frozen=True)
class Finding:
    """An explanation that the data supports. `details` holds its fitted values, such as `{"temperature": 0.7}`."""

    cause: Cause
    evidence: str
    fix: str
    details: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return finding_text(self)


@dataclass(frozen=True)
class Estimate:
    """A mean over tokens with a 95% bootstrap interval over sequences. One sequence gives no interval."""

    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Remedy:
    """The mismatch left by one way of scoring: "nothing", "support", "routes", "both" or "fp32".

    With r = trainer / sampler probability, k1 is the mean of -log r and k3 the mean of r - 1 - log r.
    """

    name: str
    k1: Estimate
    k3: Estimate
    ratio_mean: Estimate


@dataclass(frozen=True)
class WorstToken:
    """`sample` indexes `Diagnosis.samples`, `position` that sample's tokens; `context` is the text before the token."""

    sample: int
    position: int
    text: str
    context: str
    sampler_logprob: float
    trainer_logprob: float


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

    @property
    def verdict(self) -> Literal["healthy", "findings", "too_few_tokens"]:
        return "findings" if self.findings else "too_few_tokens" if self.undecided else "healthy"

    @property
    def scored_tokens(self) -> int:
        return sum(int(sample.sampler_logprobs.isfinite().sum()) for sample in self.samples)

    def __str__(self) -> str:
        return report(self)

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
            "version": JSON_VERSION,
        }
