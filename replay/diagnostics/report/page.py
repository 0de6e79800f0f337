"""Fill a template and write it out, with the styles, the scripts and plotly.js inside."""

import base64
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from replay.diagnostics.report.figures import colour
from replay.diagnostics.report.layout import as_text, healthy_range, is_healthy
from replay.diagnostics.report.runs import Run
from replay.diagnostics.report.text import visible
from replay.io import write_atomically

_LOWER, _HIGHER = "239 68 68", "37 99 235"


@dataclass(frozen=True)
class Tile:
    """A headline metric: each run's latest value, by the run's index."""

    title: str
    key: str
    values: dict[int, float]


def tiles(titles: dict[str, str], runs: Sequence[Run]) -> list[Tile]:
    every = [
        Tile(title, key, {index: run.last(key) for index, run in enumerate(runs) if key in run.series})
        for key, title in titles.items()
    ]
    return [tile for tile in every if tile.values]


def write_page(template: str, path: str | Path, **context: Any) -> Path:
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
        as_text=as_text, colour=colour, exp=_exp, healthy_range=healthy_range, is_healthy=is_healthy, tint=_tint
    )
    assets = files(__package__) / "templates"
    scripts = [get_plotlyjs(), (assets / "report.js").read_text(encoding="utf-8")]
    page = environment.get_template(template).render(
        style=(assets / "report.css").read_text(encoding="utf-8"), scripts=scripts, policy=_policy(scripts), **context
    )
    write_atomically(Path(path), page)
    return Path(path)


def _policy(scripts: Sequence[str]) -> str:
    """The browser runs these scripts and no others, and fetches nothing, whatever a model wrote."""
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{digest}'" for digest in digests)
    return f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:"


def _tint(log_ratio: float) -> str:
    """A fixed scale, full at a ratio of 2 or 1/2, so that colours compare between runs and reports."""
    strength = min(1.0, abs(log_ratio) / math.log(2)) ** 0.7
    return f"rgb({_LOWER if log_ratio < 0 else _HIGHER} / {0.7 * strength:.2f})"


def _exp(value: float) -> float:
    return math.exp(value) if value < 700 else math.inf
