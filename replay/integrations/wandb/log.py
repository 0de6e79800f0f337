"""Send one step's metrics, views and alerts to a wandb run. Importing this does not import wandb, which is slow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.diagnostics.report.figures import even_bins, reach
from replay.diagnostics.report.layout import LOG_RATIO_KEY, PROFILES, Profile, as_text, healthy_range, is_healthy
from replay.diagnostics.report.snapshot import Snapshot
from replay.metrics import Reduced

STEP_KEY = "step"
WORST_TOKENS_KEY = "views/worst_tokens"
_WORST_COLUMNS = ["step", "log_ratio", "sampler_prob", "trainer_prob", "context", "token", "position", "sample"]
# A metric that hovers at a bound would otherwise send a message every other step.
QUIET_STEPS = 20
_LISTED = 12
_LONGEST_TITLE = 64


def chart_key(profile: Profile) -> str:
    return "views/" + profile.family.removesuffix("_*").replace("/", "_")


class RunLog:
    """Logs to a run that others may log to as well: the user's own calls, or a trainer's callback."""

    def __init__(self, run: Any, commit: bool) -> None:
        self.run, self._commit = run, commit
        self._last = (-1, -1)  # wandb's step of our latest row, and our own
        self._defined = {STEP_KEY}
        run.define_metric(STEP_KEY, hidden=True)

    def send(self, values: Mapping[str, Any], step: int) -> None:
        for key in values.keys() - self._defined:
            self.run.define_metric(key, step_metric=STEP_KEY)
        self._defined.update(values)
        row = {**values, STEP_KEY: step}
        if self._commit or self._ignores_steps():
            self.run.log(row)
            return
        # wandb drops a row whose `step=` is behind its own counter. So ours stays open while closing it would move
        # the counter past this step or the next, which others may still log. Only our own key says whose row it is.
        place = max(self.run.step, step)
        place += self._last[0] == place and self._last[1] != step
        self._last, stays_open = (place, step), place <= step + 1
        self.run.log(row, step=place, commit=not stays_open)
        if stays_open:
            self.run.summary.update({key: value for key, value in row.items() if isinstance(value, int | float)})

    def _ignores_steps(self) -> bool:
        """Whether wandb ignores `step=`, so that the next step's numbers would overwrite an open row."""
        import wandb

        return bool(wandb.patched["tensorboard"]) or getattr(self.run.settings, "mode", None) == "shared"


def histogram(metrics: Reduced) -> dict[str, Any]:
    import wandb

    counted = metrics.histograms.get(LOG_RATIO_KEY)
    if counted is None or not any(counted.counts):
        return {}
    return {LOG_RATIO_KEY: wandb.Histogram(np_histogram=even_bins(counted, reach(counted)))}


def views(metrics: Mapping[str, float], snapshot: Snapshot) -> dict[str, Any]:
    """A bar chart for each profile that holds something, and the table of the worst tokens."""
    import wandb

    logged = {}
    for profile in PROFILES:
        if buckets := profile.read(metrics):
            table = wandb.Table(columns=["bucket", "value"], data=[list(bucket) for bucket in buckets.items()])
            logged[chart_key(profile)] = wandb.plot.bar(table, "bucket", "value", title=profile.title)
    rows = [
        [
            snapshot.step,
            token.trainer - token.sampler,
            math.exp(min(token.sampler, 0)),
            math.exp(min(token.trainer, 0)),
            token.context,
            token.text,
            token.position,
            token.origin,
        ]
        for token in snapshot.worst_tokens
    ]
    if rows:
        logged[WORST_TOKENS_KEY] = wandb.Table(columns=_WORST_COLUMNS, data=rows)
    return logged


@dataclass(frozen=True)
class Alert:
    title: str
    text: str


class Watch:
    """Gives one alert a step for unhealthy metrics. A metric can alert again after `QUIET_STEPS` inside its range."""

    def __init__(self) -> None:
        self._last_unhealthy: dict[str, int] = {}
        self._unhealthy_now: set[str] = set()

    def check(self, metrics: Mapping[str, float], step: int) -> Alert | None:
        unhealthy = [key for key, value in metrics.items() if not is_healthy(key, value)]
        news = [key for key in unhealthy if self._is_news(key, step)]
        self._last_unhealthy.update(dict.fromkeys(unhealthy, step))
        self._unhealthy_now = self._unhealthy_now - set(metrics) | set(unhealthy)
        if not news:
            return None
        others = f" and {len(news) - 1} more" if len(news) > 1 else ""
        lines = [_describe(key, metrics[key]) for key in news[:_LISTED]]
        return Alert(f"Unhealthy: {news[0]}{others}"[:_LONGEST_TITLE], "\n".join([f"At step {step}:", *lines]))

    def _is_news(self, key: str, step: int) -> bool:
        if key not in self._last_unhealthy:
            return True
        return key not in self._unhealthy_now and step - self._last_unhealthy[key] > QUIET_STEPS


def _describe(key: str, value: float) -> str:
    healthy = healthy_range(key)
    return f"{key} is {as_text(key, value)}" + (f" (healthy: {healthy})" if healthy else "")
