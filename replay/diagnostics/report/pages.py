"""Write the HTML pages, each with its styles, its scripts and plotly.js inside."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from torch.nn.utils.rnn import pad_sequence

from replay.diagnostics.diagnosis import Diagnosis
from replay.diagnostics.gradient.effects import Effect, Gradient, cell
from replay.diagnostics.report import figures, layout, settings
from replay.diagnostics.report.layout import MISMATCH, Curve, Panel, Profile, View, as_text, healthy_range
from replay.diagnostics.report.learning import judge_learning
from replay.diagnostics.report.runs import Run, read_runs
from replay.diagnostics.report.snapshot import take_snapshot
from replay.diagnostics.text import as_setting, count, visible
from replay.io import write_atomically
from replay.losses import correct
from replay.metrics import REGISTRY, Histogram, describe

if TYPE_CHECKING:  # It brings the HTTP client.
    from replay.diagnostics.probe import Probe

_NOTES = {
    View.LOG_RATIOS: "Share of tokens by log ratio. The outer bins include everything beyond them.",
    View.PROBABILITIES: "A dot for each sampled token. Below the diagonal, the trainer finds it less likely.",
    View.ROUTER_MAP: "How often the trainer's router would have chosen other experts. A dark band is a layer or a "
    "stretch of tokens whose recorded routes do not fit. Positions that few sequences reach look speckled.",
    View.WORST_TOKENS: "The largest gaps between sampler and trainer, each after the text that led to it.",
    View.COMPLETIONS: "Those with the worst tokens, then typical ones. Point at a token for its probabilities.",
}
_EFFECT_COLUMNS = {
    "drift": ("Drift", ".2e"),
    "gradient": ("Real gradient", ".2e"),
    "drift_ratio": ("Drift / gradient", ".3f"),
    "turn": ("Expected turn, degrees", ".1f"),
    "batch_turn": ("Turn on this batch", ".1f"),
}
_DASH = "Sampling noise is removed from all but the last column. A dash: noise hides it, or no rewards differ."
_FEWEST_FLAT_STEPS, _FP32_JITTER = 3, 1e-6
_LOWER, _HIGHER = "239 68 68", "37 99 235"


@dataclass(frozen=True)
class Card:
    """One panel of the page. `content` is a figure, or by each run's index a `field`, as tabs.

    A card with a `constant` has that value throughout, and gets a few words instead of a plot.
    """

    title: str
    note: str
    content: dict[Any, Any]
    size: Literal["small", "half", "tall", "wide", "full"] = "small"
    field: str | None = None
    keys: tuple[str, ...] = ()
    healthy: str = ""
    is_bad: bool = False
    constant: str = ""


# A section of the page: its title, its advice and its cards.
Block = tuple[str, str, list[Card]]


def write_report(run_dirs: Sequence[str | Path] | str | Path, path: str | Path) -> Path:
    """Write one HTML file with the runs overlaid, and return its path. The file needs no network to open."""
    runs = read_runs([run_dirs] if isinstance(run_dirs, str | Path) else run_dirs)
    blocks = [(section.title, section.advice, _cards(section.panels, runs)) for section in layout.SECTIONS]
    each = [run.settings for run in runs]
    opening = {
        "models": list(dict.fromkeys(filter(None, map(settings.model_name, each)))),
        "headlines": settings.headlines(each),
        "differing": settings.differing(each),
        "setting_keys": list({key: None for one in each for key in one}),
        "learning": list(map(judge_learning, runs)),
    }
    return _write_page("training.html", path, runs, blocks, others=_other_cards(runs), **opening)


def _other_cards(runs: Sequence[Run]) -> dict[str, list[Card]]:
    """Cards for every logged key that the layout leaves out, by the part before its slash."""
    shown = {key for panel in layout.PANELS if not isinstance(panel, View) for key in panel.keys}
    groups: dict[str, list[Panel]] = {}
    for panel in sorted({_default_panel(key) for run in runs for key in run.series}, key=lambda panel: panel.keys):
        if (key := panel.keys[0]) not in shown:
            groups.setdefault(key.partition("/")[0] if "/" in key else "other", []).append(panel)
    return {name: cards for name in sorted(groups) if (cards := _cards(groups[name], runs))}


def _default_panel(key: str) -> Curve | Profile:
    entry = describe(key)
    if entry is not None and (entry.labels or entry.key.endswith("layer_*")):
        return Profile(entry.meaning, entry.key, "bucket" if entry.labels else "layer")
    return Curve(key, (key,))


def write_doctor_report(diagnosis: Diagnosis, path: str | Path) -> Path:
    """Write one HTML file and return its path. The file needs no network to open."""
    runs = [_as_run(diagnosis)]
    bars = [
        Card(title, "", figures.interval_bars(estimates, key), "half")
        for title, key, estimates in (
            ("Bias (k1)", "mismatch/k1", {each.name: each.k1 for each in diagnosis.remedies}),
            ("Noise (k3)", "mismatch/k3", {each.name: each.k3 for each in diagnosis.remedies}),
        )
    ]
    advice = (
        "The mismatch left after replaying nothing, the recorded support, the recorded routes or both, and with the "
        "model in fp32 as well. The bar named trainer is from a dump's own logprobs. Whiskers are 95% bootstrap "
        "intervals over sequences."
    )
    scored = "everything recorded is replayed" if diagnosis.has_model else "the trainer's logprobs are the dump's"
    views = _cards([panel for panel in MISMATCH.panels if not isinstance(panel, Curve)], runs)
    server = getattr(diagnosis, "server", None)
    blocks = [
        *([_server_block(server)] if server else []),
        *([_gradient_block(diagnosis.gradient)] if diagnosis.gradient else []),
        ("What does each remedy remove?", advice, bars),
        (MISMATCH.title, f"Here and in the figures at the top, {scored}.", views),
    ]
    return _write_page("doctor.html", path, runs, blocks, diagnosis=diagnosis)


def _server_block(server: "Probe") -> Block:
    columns = ([getattr(each, name) for each in server.layers] for name in ("layer", "missed", "rounding"))
    layers, missed, rounding = columns
    note = "The share of the server's experts that the trainer's router would not choose. Dotted: from rounding alone."
    cards = [
        Card("Settings", "", {0: server.rows}, "half", "table"),
        Card("Missed experts", note, figures.layer_misses(layers, missed, rounding, server.first_layer), "half"),
    ]
    return "Does the server match?", f"{server.title}. {server.routes}", cards


def _gradient_block(gradient: Gradient) -> Block:
    def bars(field: str) -> figures.Figure:
        return figures.interval_bars({each.name: got for each in gradient.effects if (got := getattr(each, field))})

    def cells(effect: Effect) -> list[str]:
        found = ((getattr(effect, field), style) for field, (_, style) in _EFFECT_COLUMNS.items())
        return [effect.name, *(cell(estimate, style) for estimate, style in found)]

    rows = [["", *(title for title, _ in _EFFECT_COLUMNS.values())], *map(cells, gradient.effects)]
    turn = f"Degrees from the gradient of {gradient.reference}, noise included: what one update would see."
    cards = [
        Card("Drift", "The gradient of a constant reward. It is zero when nothing is wrong.", bars("drift"), "half"),
        Card("Turn on this batch", turn, bars("batch_turn"), "half"),
        Card("Each way of training", _DASH, {0: rows} if gradient.effects else {}, "full", "table"),
    ]
    advice = (
        f"Measured on {count(gradient.parameters, 'parameter')} and {count(gradient.tokens, 'token')}, with 95% "
        f"bootstrap intervals. The row named recipe is {gradient.recipe}."
    )
    return "What happens to the gradient?", advice, cards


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
    edges = REGISTRY[layout.LOG_RATIO_KEY].edges
    counts, _ = np.histogram((trainer - sampler)[mask].double().clamp(edges[0], edges[-1]).numpy(), edges)
    sequences = [sample.as_tokens() for sample in diagnosis.samples]
    return Run("rollouts", {0: metrics}, take_snapshot(0, sequences, Histogram(edges, tuple(counts.tolist()))))


def _cards(panels: Iterable[Panel], runs: Sequence[Run]) -> list[Card]:
    """A card for each panel that some run has data for."""
    return [card for panel in panels if (card := _card(panel, runs)).content]


def _card(panel: Panel, runs: Sequence[Run]) -> Card:
    if isinstance(panel, Curve):
        key, figure = panel.keys[0], figures.curve(panel, runs)
        is_bad = any(key in run.unhealthy for run in runs)
        looks: dict[str, Any] = {"healthy": healthy_range(key), "is_bad": is_bad, "constant": _constant(panel, figure)}
        return Card(panel.title, panel.meaning, figure, keys=panel.keys, **looks)
    if isinstance(panel, Profile):
        note = f"A pale bar rests on fewer than {figures.FEW_TOKENS} tokens." if panel.entry.labels else ""
        figure = figures.profile(panel, runs)
        return Card(panel.title, note, figure, keys=panel.keys, constant=_constant(panel, figure))
    if panel in (View.LOG_RATIOS, View.WORST_TOKENS) and all(map(_only_rounds, runs)):
        return Card(panel.value, "", {})
    if panel is View.LOG_RATIOS:
        return Card(panel.value, _NOTES[panel], figures.log_ratios(runs))
    if panel is View.PROBABILITIES:
        return Card(panel.value, _NOTES[panel], figures.probabilities(runs), "tall")
    field = panel.name.lower()
    tabs = {index: shown for index, run in enumerate(runs) if (shown := getattr(run.snapshot, field, None))}
    return Card(panel.value, _NOTES[panel], tabs, "wide" if panel is View.ROUTER_MAP else "full", field)


def _constant(panel: Curve | Profile, figure: figures.Figure) -> str:
    """The figure's one value, if a plot would add nothing to it."""
    key, traces = panel.keys[0], figure.get("data", [])
    values = {value for trace in traces for value in trace["y"]}
    if not values or None in values or not math.isclose(min(values), value := max(values), rel_tol=_FP32_JITTER):
        return ""
    is_flat = isinstance(panel, Curve) and max(len(trace["y"]) for trace in traces) >= _FEWEST_FLAT_STEPS
    return as_text(key, value) if is_flat or value == panel.entry.neutral else ""


def _only_rounds(run: Run) -> bool:
    if run.snapshot is None:
        return True
    worst, histogram = run.snapshot.worst_tokens, run.snapshot.log_ratios
    gaps = [each.trainer - each.sampler for each in worst] + [histogram.quantile(q) for q in (0, 1) if histogram]
    return all(abs(gap) < layout.ROUNDING for gap in gaps)


def _write_page(template: str, path: str | Path, runs: Sequence[Run], blocks: list[Block], **context: Any) -> Path:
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
    environment.globals.update(as_text=as_text, healthy_range=healthy_range, count=count, exp=_exp, tint=_tint)
    environment.globals.update(colour=figures.colour, router_figure=figures.router_map)
    environment.globals.update(as_setting=as_setting, describe=describe)
    filled = [(title, advice, [card for card in cards if card.content]) for title, advice, cards in blocks]
    context |= {"runs": runs, "blocks": [block for block in filled if block[2]]}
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
