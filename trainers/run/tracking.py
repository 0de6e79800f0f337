"""Where a step's numbers go: metrics.jsonl, the HTML report, and the wandb run of accelerate's tracker."""

import math
import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from replay import distributed
from replay.diagnostics.report import write_report
from replay.diagnostics.report.runs import METRICS_FILE, rewind
from replay.errors import ReplayError
from replay.integrations.monitor import Monitor
from replay.metrics import Metrics, Reduced
from trainers.checkpoint import Progress
from trainers.config.schema import Config
from trainers.run.console import say, say_step


class Tracker:
    """Logs metrics to the run folder, the console and wandb. Every rank calls each method, and rank 0 writes."""

    def __init__(self, config: Config, accelerator: Accelerator, folder: Path, start: Progress, tokenizer: Any) -> None:
        self._accelerator = accelerator
        self._folder = folder
        self._steps = config.steps
        # A run at step 0 also takes its evaluation before training again.
        distributed.on_main_rank(lambda: rewind(folder, start.step or -1))
        self.wandb_id: str | None = distributed.on_main_rank(lambda: self._start_wandb(config, folder, start.wandb_id))
        run = accelerator.get_tracker("wandb", unwrap=True) if accelerator.trackers else None
        self._monitor = Monitor(tokenizer=tokenizer, output_dir=folder, run=run, commit=True)
        self.observe = self._monitor.observe

    def log(self, step: int, metrics: Metrics) -> Reduced:
        """Reduce, store and print a step's metrics. A failed write is raised on all ranks."""
        values = metrics.reduce()
        if values.get("train/skipped_updates") and not values["train/updates"]:
            values["train/grad_norm"] = math.nan  # The mean of no finite norm would read as a gradient of 0.
        say_step(step, self._steps, values)
        return distributed.on_every_rank(lambda: self._monitor.log(values, step))

    def close(self) -> None:
        """Finish the wandb run and write the report."""
        self._monitor.close()
        # `end_training` would also destroy a process group that the caller may own.
        for tracker in self._accelerator.trackers:
            tracker.finish()
        if self._accelerator.is_main_process and (self._folder / METRICS_FILE).stat().st_size:
            say(f"The report is in {write_report(self._folder, self._folder / 'report.html')}")

    def _start_wandb(self, config: Config, folder: Path, run_id: str | None) -> str | None:
        if config.wandb.mode == "disabled":
            return run_id
        import wandb

        mode = "offline" if config.wandb.mode == "offline" else os.environ.get("WANDB_MODE", "online")
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
            say(f"There is no wandb login, so this run logs offline. To upload: wandb sync {folder}/wandb/offline-*")
        options = {
            "id": run_id,
            "resume": "allow" if run_id and mode == "online" else None,
            "mode": mode,
            "name": config.wandb.name or folder.name,
            "entity": config.wandb.entity,
            "dir": str(folder),
            "settings": wandb.Settings(console="off", silent=mode != "online"),
        }
        try:
            self._accelerator.init_trackers(config.wandb.project, config.model_dump(mode="json"), {"wandb": options})
        except wandb.errors.Error as error:
            raise ReplayError(f"wandb did not start: {error} Set wandb.mode=offline to run without it.") from None
        return self._accelerator.get_tracker("wandb", unwrap=True).id
