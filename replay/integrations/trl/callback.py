"""Hands each logged step to a `Monitor`, with the figures that TRL computes itself."""

from typing import Any

from transformers import TrainerCallback

from replay.integrations.monitor import Monitor
from replay.metrics import Reduced

# TRL's names for what the dashboards show under ours.
_SHARED_KEYS = {
    "reward": "reward/mean",
    "frac_reward_zero_std": "reward/equal_groups",
    "completions/mean_length": "rollout/length",
    "completions/clipped_ratio": "rollout/truncated",
    "grad_norm": "train/grad_norm",
    "learning_rate": "train/learning_rate",
    "step_time": "time/step",
    "eval_reward": "eval/reward",
    "eval_completions/mean_length": "eval/length",
}


class MonitorCallback(TrainerCallback):
    """The trainer sets `reduced` to the step's metrics before each log."""

    def __init__(self, monitor: Monitor) -> None:
        self.reduced = Reduced()
        self._monitor = monitor

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        reduced, self.reduced = self.reduced, Reduced()
        reduced.update({ours: logs[theirs] for theirs, ours in _SHARED_KEYS.items() if logs.get(theirs) is not None})
        if reduced:
            self._monitor.log(reduced, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.close()
