"""`Monitor`: one call that sends a step's metrics to wandb and to a folder that `replay report` reads."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from replay.diagnostics.report.layout import LOG_RATIO_KEY, PROFILES, was_measured
from replay.diagnostics.report.runs import TOKENS_FILE, append_metrics
from replay.diagnostics.report.settings import SETTINGS_FILE
from replay.diagnostics.report.snapshot import Snapshot, take_snapshot
from replay.diagnostics.text import Decode, ScoredTokens, decoder_of, token_texts
from replay.distributed import rank
from replay.errors import ReplayError
from replay.integrations.wandb.log import RunLog, Watch, histogram, views
from replay.io import write_atomically
from replay.metrics import Metrics, Reduced
from replay.rollouts import Batch, Experience
from replay.scoring import Scores


class _Observed:
    """What is kept of a scored sample until its step is logged. Only `tokens` waits for the device.

    That leaves out its routes and support, which are most of its memory. `has_router` [L] marks the MoE layers.
    """

    def __init__(self, sample: Experience, logprobs: Tensor, differs: Tensor | None, has_router: Tensor | None) -> None:
        self._origin, self._reward = sample.origin, sample.reward
        self._ids, self._prompt_length = sample.tokens, sample.prompt_length
        self._sampler = sample.logprobs.masked_fill(~sample.action_mask, torch.nan)
        self._trainer = logprobs[: sample.completion_length]
        self._routing: tuple[Tensor, ...] = ()
        if (routes := sample.routed_experts) is not None and differs is not None and has_router is not None:
            self._routing = differs[: len(routes)], (routes[..., 0] >= 0).any(dim=1, keepdim=True), has_router

    def tokens(self, decode: Decode | None, number: int, replayed: bool) -> ScoredTokens:
        """Describe the sample token by token. `number` names it if it has no origin; `replayed`: routes were forced."""
        return ScoredTokens(
            origin=self._origin or f"sample {number}",
            reward=self._reward,
            prompt_length=self._prompt_length,
            texts=lambda start, end: token_texts(decode, self._ids[:end].tolist(), start, end),
            sampler=self._sampler.double().numpy(),
            trainer=self._trainer.cpu().double().numpy(),
            disagreement=lambda: self._disagreement() if replayed and self._routing else None,
        )

    def _disagreement(self) -> np.ndarray:
        differs, has_route, has_router = (each.cpu() for each in self._routing)
        return torch.where(has_route & has_router, differs, torch.nan).numpy()


@dataclass
class _Step:
    """What the calls that share a step have brought. Where two bring the same thing, the later one counts."""

    number: int
    metrics: Reduced = field(default_factory=Reduced)
    observations: list[_Observed] = field(default_factory=list)


class Monitor:
    """Logs metrics, log-ratio histograms, mismatch by layer, position and probability, the worst tokens, and alerts.

    Create it and call it on every rank. Only the first rank writes, and the token views show that rank's share.
    As a context manager it closes itself.

    Args:
        tokenizer: Anything with `decode(ids)`. Without one, tokens are shown as ids.
        output_dir: A folder for `metrics.jsonl`, which is appended to, and `tokens.json`. None writes no files.
        run: A wandb run. None means `wandb.run` at the time of each call, and no wandb while there is none.
        views_every: Steps between the charts and token tables. They are also made at the first step, at a step that
            raises an alert, and by `close`.
        commit: Close each wandb row at once. By default it stays open for others who pass the same `step=` to
            `wandb.log`, whose values wandb would otherwise drop.
        settings: What the report opens with, as a dict that may be nested. Its key `model` names the model.
    """

    def __init__(
        self,
        *,
        tokenizer: Any = None,
        output_dir: str | Path | None = None,
        run: Any = None,
        views_every: int = 20,
        commit: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(views_every, int | Integral) or views_every < 1:
            raise ReplayError(f"views_every must be a whole number of steps, at least 1, not {views_every!r}.")
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
            raise ReplayError(f"tokenizer needs a decode(ids) method, which a {type(tokenizer).__name__} lacks.")
        self._settings = None if settings is None else _as_json(settings)  # until the first step is written
        self._decode = decoder_of(tokenizer)
        self._folder = None if output_dir is None else Path(output_dir)
        self._run, self._commit = run, commit
        self._run_log: RunLog | None = None
        self._views_every = views_every
        self._views_step: int | None = None
        self._watch = Watch()
        self._observations: list[_Observed] = []
        self._step: _Step | None = None
        self._observed: _Step | None = None  # the latest step with tokens
        self._unshown: _Step | None = None  # the latest step with something for the views, until they are made

    def observe(self, batch: Batch, scores: Scores) -> None:
        """Add a micro-batch's tokens to the next `log`. Keeps no graph and never waits for the device."""
        if scores.logprobs.shape != batch.mask.shape:
            raise ReplayError(
                f"These scores are {list(scores.logprobs.shape)} but the batch is {list(batch.mask.shape)}. "
                "Pass the micro-batch that was scored."
            )
        if rank() == 0:
            logprobs, routes, differs = scores.logprobs.detach(), scores.routes, scores.route_disagreement
            has_router = routes[..., 0].amax(dim=(0, 1)) >= 0 if routes is not None and routes.numel() else None
            for row, each in enumerate(batch.experiences):
                own = None if differs is None else differs[row]
                self._observations.append(_Observed(each, logprobs[row], own, has_router))

    def log(
        self, metrics: Mapping[str, float], step: int, *, batch: Batch | None = None, scores: Scores | None = None
    ) -> Reduced:
        """Log one step and return its plain numbers. Several calls may share a step.

        Args:
            metrics: A `Metrics`, which is reduced over all ranks here, or numbers that already were.
            batch, scores: A shorthand for calling `observe` first.
        """
        if not isinstance(step, int | Integral) or step < 0:
            raise ReplayError(f"step must be a whole number, at least 0, not {step!r}.")
        if batch is not None and scores is not None:
            self.observe(batch, scores)
        elif batch is not None or scores is not None:
            raise ReplayError("Pass both batch and scores, or neither.")
        reduced = _reduced(metrics)
        if rank() == 0:
            self._write(int(step), reduced)
        return reduced

    def close(self) -> None:
        """Make the views of the last step, if they are still due. Call it before the wandb run finishes."""
        if self._unshown is not None:
            step, run_log = self._unshown, self._wandb()
            snapshot = self._take_snapshot(step)
            if run_log:
                run_log.send(views(step.metrics, snapshot), step.number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _write(self, number: int, metrics: Reduced) -> None:
        if self._folder is not None:
            append_metrics(self._folder, number, metrics)
            if self._settings is not None:
                write_atomically(self._folder / SETTINGS_FILE, self._settings)
                self._settings = None
        step = self._merge(number, metrics)
        # A stand-in for what was not measured would be plotted as a perfect score, and would end an alert.
        measured = {key: value for key, value in metrics.items() if was_measured(key, step.metrics)}
        alert = self._watch.check(measured, number)
        is_due = self._views_step is None or not 0 < number - self._views_step < self._views_every
        snapshot = self._take_snapshot(step) if self._unshown is step and (alert or is_due) else None
        if run_log := self._wandb():
            charts = views(step.metrics, snapshot) if snapshot else {}
            run_log.send({**measured, **histogram(metrics), **charts}, number)
            if alert:
                run_log.run.alert(title=alert.title, text=alert.text, level="WARN")

    def _merge(self, number: int, metrics: Reduced) -> _Step:
        if self._step is None or self._step.number != number:
            self._step = _Step(number)
        step = self._step
        step.metrics.update(metrics)
        step.metrics.histograms.update(metrics.histograms)
        if self._observations:
            step.observations, self._observations = self._observations, []
            self._observed = self._unshown = step
        elif LOG_RATIO_KEY in metrics.histograms or any(profile.read(metrics) for profile in PROFILES):
            self._unshown = step
        return step

    def _take_snapshot(self, step: _Step) -> Snapshot:
        """Save and return the tokens of the latest step that had any, since a caller need not observe every step."""
        self._unshown, self._views_step = None, step.number
        source = self._observed or step
        replayed = source.metrics.get("routing/replayed_share") != 0
        sequences = [each.tokens(self._decode, number, replayed) for number, each in enumerate(source.observations)]
        snapshot = take_snapshot(source.number, sequences, source.metrics.histograms.get(LOG_RATIO_KEY))
        if self._folder is not None:
            snapshot.save(self._folder / TOKENS_FILE)
        return snapshot

    def _wandb(self) -> RunLog | None:
        # If nobody has imported wandb, there is no run.
        run = self._run if self._run is not None else getattr(sys.modules.get("wandb"), "run", None)
        if run is None or run.disabled:
            return None
        if self._run_log is None or self._run_log.run is not run:
            self._run_log = RunLog(run, self._commit)
        return self._run_log


def _as_json(settings: Mapping[str, Any]) -> str:
    try:
        return json.dumps({**settings}, indent=2, default=str) + "\n"
    except (TypeError, ValueError) as error:
        raise ReplayError(f"settings must be a dict with text as its keys, such as vars(args): {error}.") from error


def _reduced(metrics: Mapping[str, float]) -> Reduced:
    if isinstance(metrics, Metrics):
        return metrics.reduce()
    if not isinstance(metrics, Mapping):
        raise ReplayError(f"metrics must be a Metrics or a dict of numbers, not a {type(metrics).__name__}.")
    reduced = Reduced()
    vars(reduced).update(vars(metrics) if isinstance(metrics, Reduced) else {})
    for key, value in metrics.items():
        if not isinstance(key, str) or key == "step":
            raise ReplayError(f"A metric's key must be a string other than 'step', not {key!r}.")
        try:
            reduced[key] = float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ReplayError(f"Metric {key!r} must be one number, not a {type(value).__name__}.") from error
    return reduced
