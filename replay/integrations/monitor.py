"""`Monitor`: one call that sends a step's metrics to wandb and to a folder that `replay report` reads."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from replay.diagnostics.report.layout import LOG_RATIO_KEY, PROFILES, was_measured
from replay.diagnostics.report.runs import TOKENS_FILE, append_metrics, prepare_folder
from replay.diagnostics.report.snapshot import Snapshot, take_snapshot
from replay.diagnostics.tokens import Decode, ScoredTokens, decoder_of, token_texts
from replay.distributed import rank
from replay.errors import ReplayError
from replay.integrations.wandb.log import RunLog, Watch, histogram, views
from replay.metrics import Metrics, Reduced
from replay.rollouts import Batch, Experience
from replay.scoring import Scores


@dataclass(frozen=True)
class _Observed:
    """An experience without its routes and support, which are most of its memory."""

    origin: str | None
    reward: float | None
    tokens: Tensor
    prompt_length: int
    logprobs: Tensor
    has_route: Tensor | None

    @classmethod
    def of(cls, experience: Experience) -> "_Observed":
        routes = experience.routed_experts
        return cls(
            experience.origin,
            experience.reward,
            experience.tokens,
            experience.prompt_length,
            experience.logprobs.masked_fill(~experience.action_mask, torch.nan),
            None if routes is None else (routes[..., 0] >= 0).any(dim=1),
        )


class _Observation:
    """What is kept of a micro-batch until its step is logged. Only reading it waits for the device."""

    def __init__(self, batch: Batch, scores: Scores) -> None:
        if scores.logprobs.shape != batch.mask.shape:
            raise ReplayError(
                f"These scores are {list(scores.logprobs.shape)} but the batch is {list(batch.mask.shape)}. "
                "Pass the micro-batch that was scored."
            )
        self._samples = [_Observed.of(experience) for experience in batch.experiences]
        self._logprobs = scores.logprobs.detach()
        self._routing: tuple[Tensor, Tensor] | None = None
        if scores.routes is not None and scores.route_disagreement is not None and scores.routes.numel():
            has_router = scores.routes[..., 0].amax(dim=(0, 1)) >= 0
            self._routing = (scores.route_disagreement, has_router)

    def sequences(self, decode: Decode | None, first: int, replayed: bool) -> Iterator[ScoredTokens]:
        """Samples with no origin are numbered from `first`. `replayed` says whether their routes were forced."""
        logprobs = self._logprobs.cpu().double().numpy()
        for row, sample in enumerate(self._samples):
            yield ScoredTokens(
                origin=sample.origin or f"sample {first + row}",
                reward=sample.reward,
                prompt_length=sample.prompt_length,
                texts=partial(_texts, decode, sample.tokens),
                sampler=sample.logprobs.double().numpy(),
                trainer=logprobs[row, : len(sample.logprobs)],
                disagreement=partial(self._disagreement, row, sample.has_route if replayed else None),
            )

    def _disagreement(self, row: int, has_route: Tensor | None) -> np.ndarray | None:
        if self._routing is None or has_route is None:
            return None
        differs, has_router = self._routing
        table = differs[row, : len(has_route)].cpu().float()
        return table.masked_fill(~(has_route[:, None] & has_router.cpu()), torch.nan).numpy()


@dataclass
class _Step:
    """What the calls that share a step have brought. Where two bring the same thing, the later one counts."""

    number: int
    metrics: Reduced = field(default_factory=Reduced)
    observations: list[_Observation] = field(default_factory=list)

    def add(self, metrics: Reduced, observations: list[_Observation]) -> None:
        self.metrics.update(metrics)
        self.metrics.histograms.update(metrics.histograms)
        self.observations = observations or self.observations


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
    """

    def __init__(
        self, *, tokenizer: Any = None, output_dir: str | Path | None = None, run: Any = None, views_every: int = 20
    ) -> None:
        if not isinstance(views_every, int | Integral) or views_every < 1:
            raise ReplayError(f"views_every must be a whole number of steps, at least 1, not {views_every!r}.")
        if tokenizer is not None and not callable(getattr(tokenizer, "decode", None)):
            raise ReplayError(f"tokenizer needs a decode(ids) method, which a {type(tokenizer).__name__} lacks.")
        self._decode = decoder_of(tokenizer)
        self._folder = None if output_dir is None else Path(output_dir)
        self._folder_is_ready = False
        self._run = run
        self._run_log: RunLog | None = None
        self._views_every = views_every
        self._views_step: int | None = None
        self._watch = Watch()
        self._observations: list[_Observation] = []
        self._step: _Step | None = None
        self._observed: _Step | None = None
        self._unshown: _Step | None = None

    def observe(self, batch: Batch, scores: Scores) -> None:
        """Add a micro-batch's tokens to the next `log`. Keeps no graph and never waits for the device."""
        if rank() == 0:
            self._observations.append(_Observation(batch, scores))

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
            observations, self._observations = self._observations, []
            self._write(int(step), reduced, observations)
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

    def _write(self, number: int, metrics: Reduced, observations: list[_Observation]) -> None:
        if self._folder is not None:
            self._append(self._folder, number, metrics)
        step = self._merge(number, metrics, observations)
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

    def _append(self, folder: Path, number: int, metrics: Reduced) -> None:
        if not self._folder_is_ready:
            prepare_folder(folder)
            self._folder_is_ready = True
        append_metrics(folder, number, metrics)

    def _merge(self, number: int, metrics: Reduced, observations: list[_Observation]) -> _Step:
        if self._step is None or self._step.number != number:
            self._step = _Step(number)
        self._step.add(metrics, observations)
        if observations:
            self._observed = self._step
        if observations or LOG_RATIO_KEY in metrics.histograms or any(profile.read(metrics) for profile in PROFILES):
            self._unshown = self._step
        return self._step

    def _take_snapshot(self, step: _Step) -> Snapshot:
        """Save and return the tokens of the latest step that had any, since a caller need not observe every step."""
        self._unshown, self._views_step = None, step.number
        source = self._observed or step
        replayed = source.metrics.get("routing/replayed_share") != 0
        sequences: list[ScoredTokens] = []
        for observation in source.observations:
            sequences += observation.sequences(self._decode, len(sequences), replayed)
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
            self._run_log = RunLog(run)
        return self._run_log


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


def _texts(decode: Decode | None, tokens: Tensor, start: int, end: int) -> list[str]:
    return token_texts(decode, tokens[:end].tolist(), start, end)
