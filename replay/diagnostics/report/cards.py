"""Turn the layout's panels into the cards of a page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from replay.diagnostics.report import figures
from replay.diagnostics.report.figures import Figure
from replay.diagnostics.report.layout import Curve, Panel, Profile, View, healthy_range, is_healthy
from replay.diagnostics.report.runs import Run

_NOTES = {
    View.LOG_RATIOS: "Share of tokens by log ratio. The outer bins include everything beyond them.",
    View.PROBABILITIES: "A dot for each sampled token. Below the diagonal, the trainer finds it less likely.",
    View.ROUTER_MAP: "How often the trainer's router would have chosen other experts. A dark band is a layer or a "
    "stretch of tokens whose recorded routes do not fit. Positions that few sequences reach look speckled.",
    View.WORST_TOKENS: "The largest gaps between sampler and trainer, each after the text that led to it.",
    View.COMPLETIONS: "Those with the worst tokens, then typical ones. Point at a token for its probabilities.",
}


@dataclass(frozen=True)
class Card:
    """`content` is a figure for all runs, or for the other kinds a tab for each run, by the run's index."""

    title: str
    note: str
    kind: Literal["figure", "router_map", "worst_tokens", "completions"]
    content: Figure | dict[int, Any]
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


def cards(panels: Iterable[Panel], runs: Sequence[Run]) -> list[Card]:
    """Panels that no run has data for are left out."""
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
