"""Say whether a run learned, by comparing stretches of its reward with the noise from step to step."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from replay.diagnostics.report.runs import Run

_KEYS = {"reward/mean": "Reward", "eval/reward": "Held-out reward"}
_SHORTEST_STRETCH, _STRETCHES = 3, 10
# A change counts at this many standard errors, and more in a short run, whose noise is itself uncertain.
_ERRORS, _ERRORS_IF_SHORT = 3.0, 12.0


@dataclass(frozen=True)
class Learning:
    verdict: str
    evidence: str
    tone: Literal["good", "bad", "idle"] = "idle"


def judge_learning(run: Run) -> Learning:
    finite = {key: {s: v for s, v in run.series.get(key, {}).items() if math.isfinite(v)} for key in _KEYS}
    if run.settings.get("data.rollouts"):  # Their rewards were fixed before the run began.
        finite["reward/mean"] = {}
    known = [(_KEYS[key], series) for key, series in finite.items() if series]
    if not known:
        return Learning("Learning was not measured", "The run logged no reward for samples of its own policy.")
    found = _judge(*known[0])
    held_out = "".join(f" {_ends(*each)}" for each in known[1:])
    return Learning(found.verdict, found.evidence + held_out, found.tone)


def _judge(name: str, series: dict[int, float]) -> Learning:
    steps, values = list(series), np.array(list(series.values()))
    width = max(_SHORTEST_STRETCH, len(values) // _STRETCHES)
    if len(values) < 2 * width:
        return Learning("Too early to tell", _ends(name, series))
    means = np.convolve(values, np.ones(width) / width, "valid")
    first, best, last = means[0], means.max(), means[-1]
    # Neighbouring steps differ by noise and hardly by the trend. The floor keeps a constant reward's rounding out.
    error = max(math.sqrt(np.mean(np.diff(values) ** 2) / width), 1e-9 * abs(best))
    margin = (_ERRORS + _ERRORS_IF_SHORT / len(values)) * error
    span = f"from {first:.3g} to {last:.3g} (means of {width} steps)"
    if best - first > margin and best - last > max(margin, (best - first) / 2):
        step = steps[int(means.argmax()) + width // 2]
        evidence = f"{name} rose from {first:.3g} to {best:.3g} near step {step}, then fell to {last:.3g}."
        return Learning("It learned, then collapsed", evidence, "bad")
    if last - first > margin:
        return Learning("It learned", f"{name} rose {span}.", "good")
    if first - last > margin:
        return Learning("It got worse", f"{name} fell {span}.", "bad")
    return Learning("No clear change", f"{name} went {span}, which noise could explain.")


def _ends(name: str, series: dict[int, float]) -> str:
    first, last = min(series), max(series)
    then = f" and {series[last]:.3g} at step {last}" if last != first else ""
    return f"{name} was {series[first]:.3g} at step {first}{then}."
