"""The report on training runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from replay.diagnostics.report.cards import Block, cards
from replay.diagnostics.report.layout import PANELS, PROFILES, SECTIONS, Curve, Panel, Profile, is_healthy
from replay.diagnostics.report.page import tiles, write_page
from replay.diagnostics.report.runs import Run, read_runs
from replay.metrics import describe

_HEADLINES = {
    "mismatch/k1": "Bias (k1)",
    "mismatch/k3": "Noise (k3)",
    "mismatch/ratio_mean": "Mean ratio",
    "routing/disagreement": "Router disagreement",
    "reward/mean": "Reward",
    "eval/reward": "Held-out reward",
}


@dataclass(frozen=True)
class Excursion:
    """The steps at which one metric of a run was outside its healthy range."""

    key: str
    steps: list[int]
    ongoing: bool


def write_report(run_dirs: Sequence[str | Path] | str | Path, path: str | Path) -> Path:
    """Write one HTML file with the runs overlaid, and return its path. The file needs no network to open."""
    runs = read_runs([run_dirs] if isinstance(run_dirs, str | Path) else run_dirs)
    blocks = [Block(section.title, section.advice, cards(section.panels, runs)) for section in SECTIONS]
    return write_page(
        "training.html",
        path,
        runs=runs,
        tiles=tiles(_HEADLINES, runs),
        excursions=[_excursions(run) for run in runs],
        blocks=[block for block in blocks if block.cards],
        others=_other_blocks(runs),
    )


def _excursions(run: Run) -> list[Excursion]:
    """Those that last to the end come first."""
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
    blocks = [Block(name, "", cards([panels[key] for key in group], runs)) for name, group in groupby(keys, _section)]
    return [block for block in blocks if block.cards]


def _default_panel(key: str) -> tuple[str, Panel]:
    entry = describe(key)
    if entry is not None and (entry.labels or entry.key.endswith("layer_*")):
        return entry.key, Profile(entry.meaning, entry.key, "bucket" if entry.labels else "layer")
    return key, Curve(key, (key,))


def _section(key: str) -> str:
    return key.partition("/")[0] if "/" in key else "other"
