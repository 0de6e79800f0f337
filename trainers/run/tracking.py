"""Where a step's numbers go: metrics.jsonl, the HTML report, and the wandb run of accelerate's tracker."""

import json
import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from replay import distributed
from replay.diagnostics.report import write_report
from replay.diagnostics.report.runs import METRICS_FILE, TOKENS_FILE
from replay.errors import ReplayError
from replay.integrations.monitor import Monitor
from replay.io import write_atomically
from replay.metrics import Metrics, Reduced
from replay.rollouts import Batch
from replay.scoring import Scores
from trainers.checkpoint import Progress
from trainers.config.schema import Config
from trainers.run.console import say


class Tracker:
    """Every rank calls each method; rank 0 writes."""

    def __init__(self, config: Config, accelerator: Accelerator, folder: Path, start: Progress, tokenizer: Any) -> None:
        self._accelerator = accelerator
        self._folder = folder
        self._is_closed = False
        distributed.on_main_rank(lambda: _forget_after(folder, start.step))
        self.wandb_id: str | None = distributed.on_main_rank(lambda: self._start_wandb(config, folder, start.wandb_id))
        run = accelerator.get_tracker("wandb", unwrap=True) if accelerator.trackers else None
        self._monitor = Monitor(tokenizer=tokenizer, output_dir=folder, run=run)

    def observe(self, batch: Batch, scores: Scores) -> None:
        """A micro-batch of the step, scored before the step changed any weight."""
        self._monitor.observe(batch, scores)

    def log(self, step: int, metrics: Metrics) -> Reduced:
        return self._monitor.log(metrics, step)

    def close(self) -> None:
        """Finish the wandb run and write the report, once."""
        if self._is_closed:
            return
        self._is_closed = True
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


def _forget_after(folder: Path, step: int) -> None:
    """Steps past the checkpoint will be taken again. A crash may also have cut the last line short."""
    (folder / TOKENS_FILE).unlink(missing_ok=True)
    file = folder / METRICS_FILE
    lines = file.read_text().splitlines(keepends=True) if file.exists() and step else []
    write_atomically(file, "".join(line for line in lines if line.endswith("\n") and json.loads(line)["step"] <= step))
