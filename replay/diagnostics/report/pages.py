"""Write the HTML pages, each with its styles, its scripts and plotly.js inside."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.nn.utils.rnn import pad_sequence

from replay.diagnostics.diagnosis import Diagnosis
from replay.diagnostics.remedies import Estimate
from replay.diagnostics.report import figures
from replay.diagnostics.report.layout import (
    LOG_RATIO_KEY,
    MISMATCH,
    PANELS,
    PROFILES,
    SECTIONS,
    Curve,
    Panel,
    Profile,
    View,
    as_text,
    healthy_range,
    is_healthy,
)
from replay.diagnostics.report.runs import Run, read_runs
from replay.diagnostics.report.snapshot import take_snapshot
from replay.diagnostics.text import visible
from replay.io import write_atomically
from replay.losses import correct
from replay.metrics import REGISTRY, Histogram, describe

_HEADLINES = {"mismatch/k1": "Bias (k1)", "mismatch/k3": "Noise (k3)", "mismatch/ratio_mean": "Mean ratio"}
_TRAINING_HEADLINES = {
    "routing/disagreement": "Router disagreement",
    "reward/mean": "Reward",
    "eval/reward": "Held-out reward",
}
_DOCTOR_HEADLINES = {
    "mismatch/beyond_2_share": "Beyond a ratio of 2",
    "routing/disagreement": "Router disagreement",
    "support/single_share": "Supports of one token",
}
_NOTES = {
    View.LOG_RATIOS: "Share of tokens by log ratio. The outer bins include everything beyond them.",
    View.PROBABILITIES: "A dot for each sampled token. Below the diagonal, the trainer finds it less likely.",
    View.ROUTER_MAP: "How often the trainer's router would have chosen other experts. A dark band is a layer or a "
    "stretch of tokens whose recorded routes do not fit. Positions that few sequences reach look speckled.",
    View.WORST_TOKENS: "The largest gaps between sampler and trainer, each after the text that led to it.",
    View.COMPLETIONS: "Those with the worst tokens, then typical ones. Point at a token for its probabilities.",
}
_LOWER, _HIGHER = "239 68 68", "37 99 235"


@dataclass(frozen=True)
class Card:
    """`content` is a figure for all runs, or for the other kinds a tab for each run, by the run's index."""

    title: str
    note: str
    kind: Literal["figure", "router_map", "worst_tokens", "completions"]
    content: figures.Figure | dict[int, Any]
    size: Literal["small", "half", "tall", "wide", "full"] = "small"
    keys: tuple[str, ...] = ()
    healthy: str = ""
    unhealthy: bool = False


@dataclass(frozen=True)
class Block:
    """A section of the page."""

    title: str
    advice: str
    cards: list[Card]


@dataclass(frozen=True)
class Tile:
    """A headline metric: each run's latest value, by the run's index."""

    title: str
    key: str
    values: dict[int, float]


@dataclass(frozen=True)
class Excursion:
    """The steps at which one metric of a run was outside its healthy range."""

    key: str
    steps: list[int]
    ongoing: bool


def write_report(run_dirs: Sequence[str | Path] | str | Path, path: str | Path) -> Path:
    """Write one HTML file with the runs overlaid, and return its path. The file needs no network to open."""
    runs = read_runs([run_dirs] if isinstance(run_dirs, str | Path) else run_dirs)
    blocks = [Block(section.title, section.advice, _cards(section.panels, runs)) for section in SECTIONS]
    extras = {"excursions": [_excursions(run) for run in runs], "others": _other_blocks(runs)}
    return _write_page("training.html", path, runs, _TRAINING_HEADLINES, blocks, **extras)


def _excursions(run: Run) -> list[Excursion]:
    """The run's unhealthy metrics, those that last to the end first."""
    found = []
    for key, series in run.series.items():
        if steps := [step for step, value in series.items() if not is_healthy(key, value)]:
            found.append(Excursion(key, steps, ongoing=steps[-1] == next(reversed(series))))
    return sorted(found, key=lambda excursion: (not excursion.ongoing, -len(excursion.steps)))


def _other_blocks(runs: Sequence[Run]) -> list[Block]:
    """Every logged key that the layout leaves out, by the part before its slash."""
    shown = {key for panel in PANELS if isinstance(panel, Curve) for key in panel.keys}
    shown |= {profile.family for profile in PROFILES}
    panels = {key: panel for run in runs for logged in run.series for key, panel in [_default_panel(logged)]}
    keys = sorted(panels.keys() - shown, key=lambda key: (_section(key), key))
    blocks = [Block(name, "", _cards([panels[key] for key in group], runs)) for name, group in groupby(keys, _section)]
    return [block for block in blocks if block.cards]


def _default_panel(key: str) -> tuple[str, Panel]:
    entry = describe(key)
    if entry is not None and (entry.labels or entry.key.endswith("layer_*")):
        return entry.key, Profile(entry.meaning, entry.key, "bucket" if entry.labels else "layer")
    return key, Curve(key, (key,))


def _section(key: str) -> str:
    return key.partition("/")[0] if "/" in key else "other"


def write_doctor_report(diagnosis: Diagnosis, path: str | Path) -> Path:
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
            MISMATCH.title, "Here and in the figures at the top, everything recorded is replayed.", _cards(panels, runs)
        ),
    ]
    return _write_page("doctor.html", path, runs, _DOCTOR_HEADLINES, blocks, diagnosis=diagnosis)


def _remedy_cards(diagnosis: Diagnosis) -> list[Card]:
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


def _interval(estimate: Estimate) -> tuple[float, float, float]:
    if estimate.low is None or estimate.high is None:
        return estimate.value, estimate.value, estimate.value
    return estimate.value, estimate.low, estimate.high


def _as_run(diagnosis: Diagnosis) -> Run:
    """The diagnosis as a run of one step."""
    if not diagnosis.samples:
        return Run("rollouts", {0: {}}, None)
    sampler = pad_sequence([sample.sampler_logprobs for sample in diagnosis.samples], True, float("nan"))
    trainer = pad_sequence([sample.trainer_logprobs for sample in diagnosis.samples], True, float("nan"))
    mask = sampler.isfinite() & ~trainer.isnan()
    # This process's values. `reduce()` would wait for other ranks, which are not writing a report.
    metrics = dict(correct(trainer, sampler, trainer.new_zeros(len(mask)), mask).metrics)
    metrics["support/single_share"] = diagnosis.single_member_share
    if by_layer := diagnosis.router_disagreement:
        metrics["routing/disagreement"] = sum(by_layer.values()) / len(by_layer)
        metrics.update({f"routing/disagreement/layer_{layer:02d}": share for layer, share in by_layer.items()})
    edges = REGISTRY[LOG_RATIO_KEY].edges
    counts, _ = np.histogram((trainer - sampler)[mask].double().clamp(edges[0], edges[-1]).numpy(), edges)
    sequences = [sample.as_tokens() for sample in diagnosis.samples]
    return Run("rollouts", {0: metrics}, take_snapshot(0, sequences, Histogram(edges, tuple(counts.tolist()))))


def _cards(panels: Iterable[Panel], runs: Sequence[Run]) -> list[Card]:
    """A card for each panel that some run has data for."""
    return [card for panel in panels if (card := _card(panel, runs)).content]


def _card(panel: Panel, runs: Sequence[Run]) -> Card:
    if isinstance(panel, Curve):
        key = panel.keys[0]
        return Card(
            panel.title,
            panel.meaning,
            "figure",
            figures.curve(panel, runs) or {},
            keys=panel.keys if panel.title != key else (),
            healthy=healthy_range(key),
            unhealthy=any(key in run.series and not is_healthy(key, run.last(key)) for run in runs),
        )
    if isinstance(panel, Profile):
        note = f"A pale bar rests on fewer than {figures.FEW_TOKENS} tokens." if panel.entry.labels else ""
        return Card(panel.title, note, "figure", figures.profile(panel, runs) or {}, keys=(panel.family,))
    return _view(panel, runs)


def _view(view: View, runs: Sequence[Run]) -> Card:
    title, note = view.value, _NOTES[view]
    snapshots = {index: run.snapshot for index, run in enumerate(runs) if run.snapshot}
    match view:
        case View.LOG_RATIOS:
            return Card(title, note, "figure", figures.log_ratios(runs) or {})
        case View.PROBABILITIES:
            return Card(title, note, "figure", figures.probabilities(runs) or {}, "tall")
        case View.ROUTER_MAP:
            maps = {index: figures.router_map(each.router_map) for index, each in snapshots.items() if each.router_map}
            return Card(title, note, "router_map", maps, "wide")
        case View.WORST_TOKENS:
            worst = {index: each.worst_tokens for index, each in snapshots.items() if each.worst_tokens}
            return Card(title, note, "worst_tokens", worst, "full")
        case View.COMPLETIONS:
            shown = {index: each.completions for index, each in snapshots.items() if each.completions}
            return Card(title, note, "completions", shown, "full")


def _write_page(
    template: str, path: str | Path, runs: Sequence[Run], headlines: dict[str, str], blocks: list[Block], **context: Any
) -> Path:
    import jinja2
    from plotly.offline import get_plotlyjs

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        as_text=as_text, colour=figures.colour, exp=_exp, healthy_range=healthy_range, is_healthy=is_healthy, tint=_tint
    )
    tiles = [
        Tile(title, key, values)
        for key, title in (_HEADLINES | headlines).items()
        if (values := {index: run.last(key) for index, run in enumerate(runs) if key in run.series})
    ]
    context |= {"runs": runs, "tiles": tiles, "blocks": [block for block in blocks if block.cards]}
    assets = files(__package__) / "templates"
    scripts = [get_plotlyjs(), (assets / "report.js").read_text(encoding="utf-8")]
    page = environment.get_template(template).render(
        style=(assets / "report.css").read_text(encoding="utf-8"), scripts=scripts, policy=_policy(scripts), **context
    )
    write_atomically(Path(path), page)
    return Path(path)


def _policy(scripts: Sequence[str]) -> str:
    """A content security policy: run these scripts and no others, and fetch nothing, whatever a model wrote."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:"


def _tint(log_ratio: float) -> str:
    """A token's colour. The scale is fixed, full at a ratio of 2 or 1/2, so that runs and reports compare."""
    strength = min(1.0, abs(log_ratio) / math.log(2)) ** 0.7
    return f"rgb({_LOWER if log_ratio < 0 else _HIGHER} / {0.7 * strength:.2f})"


def _exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf
