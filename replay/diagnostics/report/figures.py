"""Plotly figures, as the plain data that plotly.js takes. A figure with nothing to draw is empty.

A trace's `meta` is the index of its run, by which the page hides and shows runs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from html import escape
from typing import Any

import numpy as np

from replay.diagnostics.remedies import Estimate
from replay.diagnostics.report.layout import Curve, Profile, denoised, is_share
from replay.diagnostics.report.runs import Run
from replay.diagnostics.report.snapshot import RouterMap
from replay.diagnostics.text import visible
from replay.metrics import Histogram

Figure = dict[str, Any]

MAX_POINTS = 1000
FEW_TOKENS = 30
# A lone bar would fill its plot.
_FEWEST_SLOTS = 3
_FEW_CELLS = 32
# On a scale that ends at the largest share, the ordinary scatter of a healthy run would look like a fault.
_LOWEST_FULL_HEAT = 0.5
_COLOURS = ("#2563eb", "#ea7317", "#0d9488", "#9333ea", "#db2777", "#65a30d", "#0891b2", "#a16207", "#475569")
_HEAT = [[0, "#f1f5fb"], [0.3, "#a8c5f2"], [0.65, "#3b6fd8"], [1, "#1e1b5e"]]
_GUIDE = {"color": "#94a3b8", "width": 1, "dash": "dot"}
_BOUND = {"color": "#dc2626", "width": 1, "dash": "dash"}
BINS = 61
_TAIL = 0.001


def colour(run_index: int) -> str:
    return _COLOURS[run_index % len(_COLOURS)]


def curve(panel: Curve, runs: Sequence[Run]) -> Figure:
    traces = [
        _line(index, run, key, dotted=key != panel.keys[0])
        for index, run in enumerate(runs)
        for key in panel.keys
        if key in run.series
    ]
    values = [value for trace in traces for value in trace["y"] if value is not None] or [0.0]
    y_axis = _value_axis(panel.keys[0])
    if panel.log_scale and 0 < min(values) * 20 < max(values):
        y_axis |= {"type": "log", "tickformat": ".0e", "dtick": 1}
    elif 0 <= min(values) == max(values):
        # Plotly would centre a constant on an axis from -1 to 1, where a learning rate looks like 0.
        top = 1.2 * max(values) or 1
        y_axis |= {"range": [-0.05 * top, top]}
    steps = [step for trace in traces for step in trace["x"]] or [0]
    x_axis = {"title": {"text": "step"}, "showgrid": False} | ({"dtick": 1} if max(steps) - min(steps) < 8 else {})
    # Only the healthy bounds that were crossed get a line, since one far from the data would flatten the curves.
    low, high = panel.entry.healthy
    crossed = [low] if low is not None and min(values) < low else []
    crossed += [high] if high is not None and max(values) > high else []
    lines = [{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y, "line": _BOUND} for y in crossed]
    return _figure(traces, x_axis, y_axis, shapes=lines, hovermode="x unified")


def profile(panel: Profile, runs: Sequence[Run]) -> Figure:
    traces = []
    for index, run in enumerate(runs):
        row = next(filter(panel.read, reversed(run.rows.values())), {})
        if buckets := panel.read(row):
            # The mean of a handful of tokens is often the tallest bar, and says the least.
            opacity = [0.3 if panel.tokens(row, label) < FEW_TOKENS - 0.5 else 1 for label in buckets]
            bars = {"x": [*map(_label, buckets)], "y": [denoised(panel.family, each) for each in buckets.values()]}
            traces.append(_trace(index, run, type="bar", **bars, marker={"color": colour(index), "opacity": opacity}))
    x_axis: dict[str, Any] = {"title": {"text": panel.axis}, "type": "category", "showgrid": False, "tickangle": 0}
    if panel.entry.labels:
        used = [label for label in map(_label, panel.entry.labels) if any(label in trace["x"] for trace in traces)]
        margin = max(1, _FEWEST_SLOTS - len(used) + 1) / 2
        x_axis |= {"categoryorder": "array", "categoryarray": used, "range": [-margin, len(used) - 1 + margin]}
    else:
        x_axis |= {"nticks": 12}
    y_axis = _value_axis(panel.family) | {"zeroline": True}
    return _figure(traces, x_axis, y_axis, hovermode="x unified", bargap=0.3, barcornerradius=2)


def log_ratios(runs: Sequence[Run]) -> Figure:
    stored = [run.snapshot.log_ratios if run.snapshot else None for run in runs]
    histograms = {index: each for index, each in enumerate(stored) if each and sum(each.counts) > 0}
    if not histograms:
        return {}
    limit = max(map(reach, histograms.values()))
    traces = []
    for index, histogram in histograms.items():
        counts, edges = even_bins(histogram, limit)
        points = {"x": ((edges[1:] + edges[:-1]) / 2).tolist(), "y": (counts / counts.sum()).tolist()}
        line = {"color": colour(index), "width": 1.5, "shape": "hvh"}
        traces.append(_trace(index, runs[index], **points, line=line, fill="tozeroy", fillcolor=colour(index) + "22"))
    floor = -math.log10(max(2 * sum(histogram.counts) for histogram in histograms.values()))
    y_axis = {"type": "log", "dtick": 1, "range": [floor, 0.05], "tickformat": "~p", "hoverformat": ".2~p"}
    x_axis = {"title": {"text": "log ratio"}, "hoverformat": ".3~g", "showgrid": False}
    return _figure(traces, x_axis, y_axis, hovermode="x unified")


def probabilities(runs: Sequence[Run]) -> Figure:
    traces = []
    for index, run in enumerate(runs):
        if run.snapshot and run.snapshot.pairs:
            sampler, trainer = np.exp(np.minimum(run.snapshot.pairs, 0)).T.tolist()
            marker = {"color": colour(index), "size": 4, "opacity": 0.5}
            points = {"x": [*map(_short, sampler)], "y": [*map(_short, trainer)], "mode": "markers"}
            hover = "sampler %{x:.3~g}<br>trainer %{y:.3~g}"
            traces.append(_trace(index, run, **points, marker=marker, hovertemplate=hover))
    # The widest cloud goes underneath, or it would hide the others.
    traces.sort(key=lambda trace: -np.abs(np.subtract(trace["x"], trace["y"])).mean())
    axes = ({"title": {"text": f"{side}'s probability"}, "range": [-0.02, 1.02]} for side in ("sampler", "trainer"))
    diagonal = {"type": "line", "x0": 0, "y0": 0, "x1": 1, "y1": 1, "line": _GUIDE}
    return _figure(traces, *axes, shapes=[diagonal])


def router_map(stored: RouterMap) -> Figure:
    shares = [share for row in stored.shares for share in row if share is not None]
    gap = 2 if max([len(stored.layers), *map(len, stored.shares)]) <= _FEW_CELLS else 0
    trace = {
        "type": "heatmap",
        "z": stored.shares,
        "x0": (stored.width - 1) / 2,
        "dx": stored.width,
        "y": stored.layers,
        "zmin": 0,
        "zmax": max([_LOWEST_FULL_HEAT, *shares]),
        "xgap": gap,
        "ygap": gap,
        "colorscale": _HEAT,
        "colorbar": {"tickformat": "~%", "thickness": 8, "outlinewidth": 0, "ypad": 0},
        "hoverongaps": False,
        "hovertemplate": "layer %{y}, position %{x}: %{z:.1%}<extra></extra>",
    }
    x_axis = {"title": {"text": "position, prompt included"}, "showgrid": False, "ticks": ""}
    y_axis = {"title": {"text": "layer"}, "type": "category", "showgrid": False, "ticks": "", "nticks": 12}
    return _figure([trace], x_axis, y_axis)


def layer_misses(
    layers: Sequence[int], missed: Sequence[float], rounding: Sequence[float], first: int | None
) -> Figure:
    """Bars for the server's misses, red from the `first` layer that parts, and a line for rounding's."""
    colours = [_BOUND["color"] if first is not None and layer >= first else "#7ba4f0" for layer in layers]
    line = {"color": "#0f172a", "width": 1.5, "dash": "dot"}
    traces = [
        {"type": "bar", "name": "server", "x": layers, "y": missed, "marker": {"color": colours}},
        {"type": "scatter", "name": "rounding", "x": layers, "y": rounding, "line": line},
    ]
    x_axis = {"title": {"text": "layer"}, "type": "category", "showgrid": False, "nticks": 12}
    y_axis = _value_axis("routing/disagreement")
    return _figure(traces if layers else [], x_axis, y_axis, hovermode="x unified", bargap=0.3, barcornerradius=2)


def interval_bars(estimates: Mapping[str, Estimate], key: str = "") -> Figure:
    """Bars with their intervals. `key` names the metric whose rounding noise is left out."""
    # JSON has no NaN, and one figure that does not parse would stop every plot on the page.
    estimates = {
        name: Estimate(*(part and denoised(key, part) for part in astuple(each)))
        for name, each in estimates.items()
        if all(math.isfinite(part or 0) for part in astuple(each))
    }
    names, values = [*map(_plain, estimates)], [each.value for each in estimates.values()]
    errors = {
        "array": [0 if each.high is None else each.high - each.value for each in estimates.values()],
        "arrayminus": [0 if each.low is None else each.value - each.low for each in estimates.values()],
    }
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": names,
        "x": values,
        "error_x": errors | {"color": "#0f172a", "thickness": 1, "width": 3},
        "marker": {"color": "#7ba4f0"},
        "hovertemplate": "%{x:.3~g}<extra></extra>",
    }
    y_axis = {"autorange": "reversed", "showgrid": False, "tickfont": {"size": 12, "color": "#0f172a"}}
    labels = [f"{name}  <b>{value:.3g}</b> " for name, value in zip(names, values, strict=True)]
    y_axis |= {"tickvals": names, "ticktext": labels}
    return _figure(
        [trace] if estimates else [], {"tickformat": ".3~g", "zeroline": True}, y_axis, bargap=0.35, barcornerradius=2
    )


def _thinned(series: dict[int, float]) -> list[int]:
    """Choose about `MAX_POINTS` steps at most: the lowest and highest of each stretch, so that no spike is lost."""
    if len(series) <= MAX_POINTS:
        return list(series)
    steps, values = list(series), np.array(list(series.values()))
    kept = {0, len(steps) - 1}
    for stretch in np.array_split(np.arange(len(steps)), MAX_POINTS // 2):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return [steps[index] for index in sorted(kept)]


def _line(index: int, run: Run, key: str, *, dotted: bool) -> dict[str, Any]:
    series = run.series[key]
    steps = _thinned(series)
    values = [_short(denoised(key, series[step])) if math.isfinite(series[step]) else None for step in steps]
    line = {"color": colour(index), "width": 1.6, "dash": "dot" if dotted else "solid"}
    mode = "lines" if len(steps) > 15 else "lines+markers"
    return _trace(index, run, x=steps, y=values, mode=mode, line=line, marker={"size": 5})


def _trace(index: int, run: Run, **settings: Any) -> dict[str, Any]:
    return {"type": "scatter", "name": _plain(run.name), "meta": index} | settings


def _figure(traces: list[dict[str, Any]], x_axis: dict[str, Any], y_axis: dict[str, Any], **layout: Any) -> Figure:
    return {"data": traces, "layout": {"xaxis": x_axis, "yaxis": y_axis, **layout}} if traces else {}


def _value_axis(key: str) -> dict[str, Any]:
    if is_share(key):
        return {"tickformat": ".3~p", "hoverformat": ".3~p", "rangemode": "tozero"}
    return {"tickformat": ".6~g", "hoverformat": ".4~g"}


def _label(bucket: str) -> str:
    """A bucket's name for an axis: 16-63 for `0016-0063`, which is padded so that keys sort."""
    bounds = [part.lstrip("0") or "0" for part in bucket.removesuffix("pct").split("-")]
    return _plain("-".join(bounds).replace("-up", "+") + ("%" if bucket.endswith("pct") else ""))


def _plain(text: str) -> str:
    """Escape a label. Plotly reads some HTML tags, links among them."""
    return escape(visible(text), quote=False)


def _short(value: float) -> float:
    return float(f"{value:.7g}")


def reach(histogram: Histogram) -> float:
    """How far from 0 all but the outermost tokens lie."""
    return max(abs(histogram.quantile(_TAIL)), abs(histogram.quantile(1 - _TAIL)), 1e-4)


def even_bins(histogram: Histogram, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Counts and edges in even bins from -`limit` to `limit`. The outer bins also hold everything beyond them."""
    edges = np.linspace(-limit, limit, BINS + 1)
    below = np.interp(edges, histogram.edges, np.cumsum([0, *histogram.counts]))
    below[[0, -1]] = 0, sum(histogram.counts)
    return np.diff(below), edges
