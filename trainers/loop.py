"""The training loop: take rollouts, plan the updates, learn, evaluate, log, save.

A source hides where rollouts come from. A live one pushes the weights and checks the sampler before it samples.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from accelerate.utils import set_seed

from replay import distributed
from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.samplers import derive_seed
from trainers import quickstart
from trainers.check import compare_replays
from trainers.checkpoint import Checkpoints, Progress
from trainers.config.objective import Objective, build_objective
from trainers.config.preflight import preflight
from trainers.config.schema import Config
from trainers.data.base import Rollouts, Source
from trainers.data.online import OnlineSource
from trainers.data.recorded import RecordedSource
from trainers.learner import Learner
from trainers.parallel import accelerated
from trainers.planning import plan_updates
from trainers.policy import Policy
from trainers.run.console import counting, say, say_step
from trainers.run.folder import claim_folder, keep_config, keep_samples
from trainers.run.signals import Stopped, StopRequest
from trainers.run.tracking import Tracker

_MOST_EMPTY_STEPS = 3


@dataclass(frozen=True)
class Result:
    """`signal` is the number of the one that ended the run early, or 0."""

    output_dir: Path
    step: int
    signal: int = 0


@dataclass
class _Run:
    config: Config
    folder: Path
    objective: Objective
    policy: Policy
    source: Source
    tracker: Tracker
    checkpoints: Checkpoints
    progress: Progress
    stop: StopRequest


def train(config: Config) -> Result:
    """Run `config` to its last step, or until a signal. Call it on every rank."""
    with _set_up(config) as run, run.stop:
        with suppress(Stopped):
            _take_steps(run)
        run.checkpoints.export(run.checkpoints.save(run.policy, run.progress))
        say(f"The model of step {run.progress.step} is in {run.folder / 'model'}")
        if run.progress.step < config.steps:
            say(f"To continue: --config {run.folder / 'config.yaml'} resume=true")
            return Result(run.folder, run.progress.step, run.stop.agreed())
        run.tracker.close()
        if config.check.summary:
            with suppress(Stopped):
                compare_replays(run.policy, run.source.peek(run.progress.step), config.batch.micro_tokens)
        return Result(run.folder, run.progress.step)


def _take_steps(run: _Run) -> None:
    config, start = run.config, run.progress.step
    learner = Learner(config, run.objective, run.policy, run.tracker.observe, run.stop)
    last_useful_step = start - _MOST_EMPTY_STEPS
    if start == 0 and (baseline := run.source.evaluate(0)):
        say_step(0, config.steps, run.tracker.log(0, baseline))

    with counting("Training", start, config.steps) as steps:
        for step in steps:
            run.stop.check()
            set_seed(derive_seed(config.seed, "step", step, distributed.rank()) % 2**32)
            began = time.perf_counter()
            with _saving_on_error(run):
                rollouts = run.source.take(step)
                sampled = time.perf_counter()
                updates, metrics = plan_updates(rollouts.groups, config, run.objective, run.policy)
                last_useful_step = step if updates else last_useful_step
                _check_not_starved(empty_steps=step - last_useful_step)
                _keep_rollouts(run, rollouts, step)

            metrics += rollouts.metrics + learner.learn(updates, step)
            metrics += Metrics.max("time/rollouts", sampled - began)
            metrics += Metrics.max("time/step", time.perf_counter() - began)
            position = run.progress.position + config.rollout.groups
            run.progress = replace(run.progress, step=step + 1, position=position)

            with _saving_on_error(run):
                try:
                    metrics += run.source.evaluate(step + 1)
                finally:
                    say_step(step + 1, config.steps, run.tracker.log(step + 1, metrics))
            if (step + 1) % config.checkpoint.every == 0:
                run.checkpoints.save(run.policy, run.progress)


@contextmanager
def _set_up(config: Config) -> Iterator[_Run]:
    """Whatever is wrong with the settings, the model or the data is raised here, before any weight changes."""
    given, objective, stop = config, build_objective(config), StopRequest()
    preflight(config, objective.recipe)
    with accelerated(config) as accelerator, claim_folder(config) as folder:
        checkpoints = Checkpoints(folder, config.checkpoint.keep)
        checkpoint, start = distributed.on_every_rank(checkpoints.latest)
        say(f"Resuming {folder} after step {start.step}" if checkpoint else f"Writing to {folder}")
        if config.model.name is None:
            config = quickstart.prepare(config, folder, reuse=checkpoint is not None)
        set_seed(derive_seed(config.seed, "weights") % 2**32)
        policy = Policy(config, accelerator, checkpoint, with_reference=objective.recipe.needs_ref_logprobs)
        source: Source
        if config.data.rollouts:
            source = RecordedSource(config, policy, folder, start.step, start.position)
        else:
            source = OnlineSource(config, policy, folder, start.step, start.position, stop)
        with closing(source), closing(Tracker(config, accelerator, folder, start, policy.tokenizer)) as tracker:
            keep_config(given, folder)  # Only now, so that a resume with a mistake in it leaves the file as it was.
            progress = replace(start, wandb_id=tracker.wandb_id)
            yield _Run(config, folder, objective, policy, source, tracker, checkpoints, progress, stop)


@contextmanager
def _saving_on_error(run: _Run) -> Iterator[None]:
    """For errors that all ranks raise together between two steps, such as a lost server or a failed check."""
    try:
        yield
    except ReplayError as error:
        if run.progress.step == 0:
            raise
        saved = run.checkpoints.save(run.policy, run.progress)
        raise ReplayError(f"{error}\nThe run is saved in {saved}, and resume=true continues it.") from None


def _check_not_starved(empty_steps: int) -> None:
    """Stops at once if a process's first step is empty, since that is a mistake in the set-up."""
    advice = "Every sample was lost, dropped by a reward or an environment, or masked by rollout.mask_truncated."
    if empty_steps >= _MOST_EMPTY_STEPS:
        raise ReplayError(f"There is nothing to learn from. {advice}")
    if empty_steps:
        warn_once(f"A step made no update. {advice}")


def _keep_rollouts(run: _Run, rollouts: Rollouts, step: int) -> None:
    every = run.config.checkpoint.rollouts_every
    if every and step % every == 0:
        folder = run.folder / "rollouts" / f"step-{step + 1:06d}"
        samples = [replace(each, group=f"{step + 1}/{n}") for n, group in rollouts.groups.items() for each in group]
        keep_samples(samples, folder)
