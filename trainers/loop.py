"""The training loop. Each step is: push, check, collect, plan, update, log."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from accelerate.utils import set_seed

from replay import distributed
from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics, Reduced
from replay.rollouts import Batch
from replay.samplers import RunAhead, derive_seed
from replay.scoring import Scores
from trainers import quickstart
from trainers.buffer import Buffer
from trainers.check import AgreementCheck, compare_replays
from trainers.checkpoint import Checkpoints, fingerprint
from trainers.config.preflight import build_rule, preflight
from trainers.config.schema import Config
from trainers.data.sources import Groups, OnlineSource, RecordedSource
from trainers.parallel import accelerated, launcher_recomputes
from trainers.planning import plan_updates
from trainers.policy import Policy
from trainers.run.console import counting, say
from trainers.run.folder import claim_folder, keep_config, keep_samples
from trainers.run.signals import Stopped, StopRequest
from trainers.run.tracking import Tracker
from trainers.sizing.throughput import Throughput

_MOST_WASTED_STEPS = 3


@dataclass(frozen=True)
class Result:
    """`signal` is the number of the one that ended the run early, or 0. `all_skipped`: no gradient was finite."""

    output_dir: Path
    step: int
    signal: int = 0
    all_skipped: bool = False


def train(config: Config) -> Result:
    """Run `config` to its last step, or until a signal. Call it on every rank."""
    with ExitStack() as held:
        run = _Run(config, held)
        with run.stop.listening():
            with _followed_by(run.tracker.close):
                keep_config(config, run.folder)  # Only now, so that a resume with a mistake leaves the file as it was.
                with suppress(Stopped):
                    run.take_steps()
                if config.steps:
                    run.checkpoints.export(run.save())
                    say(f"The model of step {run.progress.step} is in {run.folder / 'model'}")
                stopped_by = run.stop.agreed()
            if not config.steps:
                return Result(run.folder, 0, stopped_by)
            if run.progress.step < config.steps:
                say(f"To continue: --config {run.folder / 'config.yaml'} resume=true")
                return Result(run.folder, run.progress.step, stopped_by)
            if config.check.summary:
                with suppress(Stopped):
                    run.summarise()
        return Result(run.folder, run.progress.step, all_skipped=run.skipped_steps > 0 and not run.has_updated)


class _Run:
    def __init__(self, config: Config, held: ExitStack) -> None:
        """Whatever is wrong with the settings, the model or the data is raised here, before any weight changes."""
        self.rule, self.stop = build_rule(config), StopRequest()
        preflight(config, self.rule.recipe)
        accelerator = held.enter_context(accelerated(config))
        self.folder = folder = claim_folder(config, held)
        self.checkpoints = Checkpoints(folder, config.checkpoint.keep)
        held.enter_context(self.checkpoints.writing())
        checkpoint, start = self.checkpoints.latest()
        say(f"Resuming {folder} after step {start.step}" if checkpoint else f"Writing to {folder}")
        if config.model.name is None:
            config = quickstart.prepare(config, folder, reuse=checkpoint is not None)
        if launcher_recomputes():
            recomputing = config.model.model_copy(update={"gradient_checkpointing": True})
            config = config.model_copy(update={"model": recomputing})
        self.config = config
        set_seed(derive_seed(config.seed, "weights") % 2**32)
        self.policy = Policy(config, accelerator, checkpoint, with_reference=self.rule.recipe.needs_ref_logprobs)
        self.source: RecordedSource | OnlineSource
        if config.data.rollouts:
            self.source = RecordedSource(config, self.policy, self.rule.recipe, start)
        else:
            self.source = OnlineSource(config, self.policy, folder, start)
            held.callback(self.source.close)
            if self.source.sampler.transport:
                say(f"Weights reach the sampler by {self.source.sampler.transport} (sampler.server.transport)")
        self.rollouts = self._schedule()
        held.enter_context(self.rollouts)
        name = str(config.data.rollouts or config.data.prompts if config.steps else config.evaluation.prompts)
        data = distributed.on_main_rank(lambda: fingerprint(name, self.source.order.size))
        if start.data not in (None, data):
            raise ReplayError(
                f"{name} has changed since {checkpoint} was saved, so the run would lose its place in the data. "
                'Restore it, or accept the change by setting "data" to null in that checkpoint\'s state.json.'
            )
        self.agreement = AgreementCheck(config, self.policy, folder)
        self.tracker = Tracker(config, accelerator, folder, start, self.policy.tokenizer)
        self.throughput = Throughput(config, self.policy.model)
        self.progress = replace(start, wandb_id=self.tracker.wandb_id, data=data)
        # An empty first step stops the run at once, since that is a mistake in the set-up.
        self.empty_steps, self.skipped_steps, self.has_updated = _MOST_WASTED_STEPS - 1, 0, False

    def _schedule(self) -> Buffer | RunAhead[tuple[Groups, Metrics]]:
        config, push, wait = self.config, self._push_and_check, self.stop.interruptibly
        if config.sampler.schedule == "continuous" and isinstance(self.source, OnlineSource):
            return Buffer(self.source.collect, push, config, wait)
        ahead = config.sampler.max_staleness
        return RunAhead(self.source.collect, push, wait=wait, max_staleness=ahead, steps=config.steps)

    def take_steps(self) -> None:
        if self.progress.step == 0 and (baseline := self._evaluate(0)):
            self.tracker.log(0, baseline)
        with counting("Training", self.progress.step, self.config.steps) as steps:
            for step in steps:
                self.stop.check()
                self._step(step)
                with self._saving_on_error(), self.throughput.timing("saving"):
                    self.checkpoints.raise_failure()
                    if (step + 1) % self.config.checkpoint.every == 0:
                        self.checkpoints.start(self.policy.snapshot, self.progress)

    def _push_and_check(self, version: int) -> None:
        with self.throughput.timing("pushing"):
            if isinstance(self.source, OnlineSource):
                sampler = self.source.sampler
                self.stop.cancellably(partial(sampler.push, self.policy.model, version), sampler.close)
            elif version > 0:
                return  # The policy has rightly moved away from the recording.
            if (check := self.config.check).samples:
                probe = partial(self.source.probe, version, check.samples, check.max_new_tokens)
                self.agreement.run(self.stop.interruptibly(probe), version)

    def _step(self, step: int) -> None:
        set_seed(derive_seed(self.config.seed, "step", step, distributed.rank()) % 2**32)
        began = time.perf_counter()
        with self._saving_on_error():
            with self.throughput.timing("waiting"):
                groups, metrics = self.rollouts.take(step)  # Calls `_push_and_check` if that is due, and then collects.
            metrics += self.agreement.metrics() + Metrics.max("time/rollouts", time.perf_counter() - began)
            metrics += self.source.sampler.push_metrics() if isinstance(self.source, OnlineSource) else Metrics()
            updates, planned = plan_updates(groups, self.config, self.rule, self.policy)
            self._stop_if_starved(is_empty=not updates)
            self._keep_rollouts(groups, step)

        with self.throughput.timing("learning"):
            learned = self.policy.learn(updates, self.rule, step, self._observe, self.stop.check)
        metrics += planned + learned + self.agreement.review() + self.throughput.report(updates, learned)
        metrics += Metrics.max("time/step", time.perf_counter() - began)
        in_turn = [(step, group) for group in range(self.config.rollout.groups)]
        places = self.rollouts.taken if isinstance(self.rollouts, Buffer) else in_turn
        self.progress = self.progress.after([self.source.order.position(*place) for place in places])

        with self._saving_on_error(), _followed_by(lambda: self._stop_if_stuck(self.tracker.log(step + 1, metrics))):
            metrics += self._evaluate(step + 1)

    def save(self) -> Path:
        return self.checkpoints.save(self.policy.snapshot, self.progress)

    def summarise(self) -> None:
        """Print the mismatch of a step's worth of samples, with and without each replay."""
        step, rollout = self.progress.step, self.config.rollout
        self.rollouts.sync(step)
        probe = partial(self.source.probe, step, rollout.groups * rollout.group_size, rollout.max_new_tokens)
        compare_replays(self.policy, self.stop.interruptibly(probe), self.config.batch.micro_tokens)

    def _observe(self, batch: Batch, scores: Scores) -> None:
        self.tracker.observe(batch, scores)
        self.agreement.observe(batch, scores)

    def _evaluate(self, step: int) -> Metrics:
        """Held-out reward of the policy that has taken `step` steps, if it is due."""
        is_due = step % self.config.evaluation.every == 0 or step == self.config.steps
        if not (is_due and self.config.evaluation.prompts and isinstance(self.source, OnlineSource)):
            return Metrics()
        self.rollouts.sync(step)
        groups, metrics = self.stop.interruptibly(partial(self.source.evaluate, step))
        if not self.config.steps:
            keep_samples([replace(e, group=row) for row in groups for e in groups[row]], self.folder / "rollouts")
        return metrics

    def _keep_rollouts(self, groups: Groups, step: int) -> None:
        if (every := self.config.checkpoint.rollouts_every) and step % every == 0:
            samples = [replace(each, group=f"{step + 1}/{n}") for n, group in groups.items() for each in group]
            keep_samples(samples, self.folder / "rollouts" / f"step-{step + 1:06d}")

    def _stop_if_starved(self, is_empty: bool) -> None:
        self.empty_steps = self.empty_steps + 1 if is_empty else 0
        advice = "Every sample was lost, dropped by a reward or an environment, or masked by rollout.mask_truncated."
        if self.empty_steps >= _MOST_WASTED_STEPS:
            raise ReplayError(f"There is nothing to learn from. {advice}")
        if is_empty:
            warn_once(f"A step made no update. {advice}")

    def _stop_if_stuck(self, logged: Reduced) -> None:
        if logged.get("train/updates"):
            self.skipped_steps, self.has_updated = 0, True
        elif logged.get("train/skipped_updates"):
            self.skipped_steps += 1
        if self.skipped_steps >= _MOST_WASTED_STEPS:
            raise ReplayError(
                f"Every update of the last {self.skipped_steps} steps was skipped, since no gradient was finite. "
                "Check the loss and the size of the rewards, or try a lower optimizer.lr or model.dtype=float32."
            )

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Save after an error that all ranks raise together between steps, such as a lost server or a failed check."""
        try:
            yield
        except ReplayError as error:
            if self.progress.step == 0:
                raise
            try:
                outcome = f"The run is saved in {self.save()}, and resume=true continues it."
            except ReplayError as second:
                outcome = f"The run could not be saved: {second}"
            raise ReplayError(f"{error}\n{outcome}") from None


@contextmanager
def _followed_by(action: Callable[[], object]) -> Iterator[None]:
    """Like `finally`, except that a failure of `action` never hides the block's own error."""
    try:
        yield
    except BaseException:
        try:
            action()
        except Exception as second:
            warn_once(str(second))
        raise
    action()
