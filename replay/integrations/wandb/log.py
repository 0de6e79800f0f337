"""Send one step's metrics and views to a wandb run. Importing this does not import wandb, which takes seconds."""

import math
from collections.abc import Mapping
from typing import Any

from replay.diagnostics.report.bins import even_bins, reach
from replay.diagnostics.report.layout import PROFILES, Profile
from replay.diagnostics.report.snapshot import Snapshot
from replay.metrics import Reduced

STEP_KEY = "step"
LOG_RATIO_KEY = "mismatch/log_ratio"
WORST_TOKENS_KEY = "views/worst_tokens"
_WORST_COLUMNS = ["step", "log_ratio", "sampler_prob", "trainer_prob", "context", "token", "position", "sample"]


def chart_key(profile: Profile) -> str:
    return "views/" + profile.family.removesuffix("_*").replace("/", "_")


class RunLog:
    """Shares a run with whatever else logs to it: the user's own calls, or a trainer's callback."""

    def __init__(self, run: Any) -> None:
        self.run = run
        self._defined = {STEP_KEY}
        run.define_metric(STEP_KEY, hidden=True)

    def send(self, values: Mapping[str, Any], step: int) -> None:
        for key in values.keys() - self._defined:
            self.run.define_metric(key, step_metric=STEP_KEY)
        self._defined.update(values)
        row = {**values, STEP_KEY: step}
        # wandb drops a row whose step is behind its own counter. So the row is left open for others who log this
        # step, and once the counter has run ahead, only our own key says which step a row belongs to.
        if getattr(self.run.settings, "mode", None) == "shared" or self.run.step > step:
            self.run.log(row)
        else:
            self.run.log(row, step=step, commit=False)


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
