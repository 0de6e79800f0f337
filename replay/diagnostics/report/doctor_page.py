"""The report on a diagnosis: its findings, then the panels that need no steps."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from torch.nn.utils.rnn import pad_sequence

from replay.diagnostics.report import figures
from replay.diagnostics.report.cards import Block, Card, cards
from replay.diagnostics.report.layout import MISMATCH, Curve
from replay.diagnostics.report.page import tiles, write_page
from replay.diagnostics.report.runs import Run
from replay.diagnostics.report.selection import Scored, take_snapshot
from replay.losses import correct

if TYPE_CHECKING:
    from replay.diagnostics.doctor.diagnosis import Diagnosis, Estimate, ScoredSample

_HEADLINES = {
    "mismatch/k1": "Bias (k1)",
    "mismatch/k3": "Noise (k3)",
    "mismatch/ratio_mean": "Mean ratio",
    "mismatch/beyond_2_share": "Beyond a ratio of 2",
    "routing/disagreement": "Router disagreement",
    "support/single_share": "Supports of one token",
}


def write_doctor_report(diagnosis: "Diagnosis", path: str | Path) -> Path:
    """Write one HTML file and return its path. The file needs no network to open."""
    runs = [_as_run(diagnosis)]
    panels = [panel for panel in MISMATCH.panels if not isinstance(panel, Curve)]
    blocks = [
        Block(
            "What does each remedy remove?",
            "The mismatch left after replaying nothing, the recorded support, the recorded routes or both, and with "
            "the model in fp32 as well. Whiskers are 95% bootstrap intervals over sequences.",
            _remedy_cards(diagnosis),
        ),
        Block(
            MISMATCH.title, "Here and in the figures at the top, everything recorded is replayed.", cards(panels, runs)
        ),
    ]
    return write_page(
        "doctor.html",
        path,
        diagnosis=diagnosis,
        runs=runs,
        tiles=tiles(_HEADLINES, runs),
        blocks=[block for block in blocks if block.cards],
    )


def _remedy_cards(diagnosis: "Diagnosis") -> list[Card]:
    # JSON has no NaN, and one figure that does not parse would stop every plot on the page.
    remedies = [each for each in diagnosis.remedies if math.isfinite(sum(_interval(each.k1) + _interval(each.k3)))]
    if not remedies:
        return []
    k1 = {remedy.name: _interval(remedy.k1) for remedy in remedies}
    k3 = {remedy.name: _interval(remedy.k3) for remedy in remedies}
    return [
        Card("Bias (k1)", "", "figure", figures.interval_bars(k1), "half"),
        Card("Noise (k3)", "", "figure", figures.interval_bars(k3), "half"),
    ]


def _interval(estimate: "Estimate") -> tuple[float, float, float]:
    if estimate.low is None or estimate.high is None:
        return estimate.value, estimate.value, estimate.value
    return estimate.value, estimate.low, estimate.high


def _as_run(diagnosis: "Diagnosis") -> Run:
    """A run of one step."""
    if not diagnosis.samples:
        return Run("rollouts", {0: {}}, None)
    sampler = pad_sequence([sample.sampler_logprobs for sample in diagnosis.samples], True, float("nan"))
    trainer = pad_sequence([sample.trainer_logprobs for sample in diagnosis.samples], True, float("nan"))
    mask = sampler.isfinite() & ~trainer.isnan()
    # This process's values. `reduce()` would wait for other ranks, which are not writing a report.
    metrics = correct(trainer, sampler, trainer.new_zeros(len(mask)), mask).metrics._read()
    metrics["support/single_share"] = diagnosis.single_member_share
    if by_layer := diagnosis.router_disagreement:
        metrics["routing/disagreement"] = sum(by_layer.values()) / len(by_layer)
        metrics.update({f"routing/disagreement/layer_{layer:02d}": share for layer, share in by_layer.items()})
    sequences = [_scored(sample) for sample in diagnosis.samples]
    return Run("rollouts", {0: metrics}, take_snapshot(0, sequences, metrics.histograms["mismatch/log_ratio"]))


def _scored(sample: "ScoredSample") -> Scored:
    table = sample.route_disagreement
    return Scored(
        origin=sample.origin,
        reward=None,
        prompt_length=sample.prompt_length,
        texts=lambda start, end: sample.texts[start:end],
        sampler=sample.sampler_logprobs.cpu().double().numpy(),
        trainer=sample.trainer_logprobs.cpu().double().numpy(),
        disagreement=lambda: None if table is None else table.cpu().float().numpy(),
    )
