"""Fresh rollouts: prompts are played out against a sampler, and the episodes rewarded."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from replay import samplers
from replay.distributed import own_share
from replay.metrics import Metrics
from replay.rollouts import Experience, Sampling
from replay.samplers import Request, RunAhead, derive_seed
from trainers.config.schema import Config
from trainers.data.base import DataOrder, Groups, Source
from trainers.data.episodes import Player
from trainers.data.prompts import Prompt, Prompts
from trainers.data.rewards import Rewards, all_equal, describe_groups
from trainers.policy import Policy
from trainers.run.signals import StopRequest


class OnlineSource(Source):
    """Each rank samples whole groups. Seeds follow from the step and the group, not from the rank."""

    def __init__(
        self, config: Config, policy: Policy, folder: Path, first_step: int, first_position: int, stop: StopRequest
    ) -> None:
        data, held_out, rollout = config.data, config.evaluation, config.rollout
        tokenizer = policy.require_tokenizer()
        assert data.prompts is not None
        self._config = config
        self._policy = policy
        self._stop = stop
        self._first_step = first_step
        self._prompts = Prompts(data.prompts, data.split, data, tokenizer)
        self._held_out = Prompts(held_out.prompts, held_out.split, data, tokenizer) if held_out.prompts else None
        columns = set(self._prompts.columns) & set((self._held_out or self._prompts).columns)
        self._rewards = Rewards(config, columns, tokenizer)
        self.order = DataOrder(len(self._prompts), config, first_step, first_position)
        self._sampling = Sampling(rollout.temperature, rollout.top_k, rollout.top_p, min_p=rollout.min_p)
        stop_tokens = policy.stop_tokens()
        self._sampler = samplers.build_sampler(
            config.sampler, policy.model, stop_token_ids=stop_tokens, output_dir=folder
        )
        self._player = Player(config, self._sampler, tokenizer, stop_tokens, columns)
        self._ahead = RunAhead(
            self._produce,
            lambda version: stop.cancellably(lambda: self._sampler.push(policy.model, version), self._sampler.close),
            max_staleness=config.sampler.max_staleness,
            steps=config.steps,
            wait=stop.interruptibly,
        )

    def needs_weights(self, step: int) -> bool:
        """`RunAhead`'s schedule: every `max_staleness` steps, except where the last step is sampled already."""
        staleness, steps = self._config.sampler.max_staleness, self._config.steps
        is_due = not staleness or ((step - self._first_step) % staleness == 0 and step < steps - 1)
        return (is_due or step in (self._first_step, steps)) and self._sampler.version != step

    def push(self, version: int) -> None:
        self._ahead.sync(version)

    def probe(self, version: int, count: int, max_new_tokens: int) -> list[Experience]:
        def sample() -> list[Experience]:
            requests = [
                Request(
                    prompt=self._prompts[self.order.spare("probe", number)].tokens,
                    sampling=self._sampling,
                    max_new_tokens=min(max_new_tokens, self._config.rollout.max_new_tokens),
                    seed=derive_seed(self._config.seed, "probe", version, number),
                )
                for number in own_share(count)
            ]
            drawn = self._sampler.generate(requests)
            self._sampler.take_metrics()  # A step's counts are of its own rollouts.
            return [experience for experience in drawn if experience is not None]

        return self._stop.interruptibly(sample)

    def collect(self, step: int) -> tuple[Groups, Metrics]:
        return self._ahead.take(step)

    def evaluate(self, step: int) -> Metrics:
        return self._stop.interruptibly(lambda: self._evaluate(step))

    def close(self) -> None:
        self._ahead.close()
        self._sampler.close()

    def _produce(self, step: int) -> tuple[Groups, Metrics]:
        """Sample on this rank's device. On a new thread, Triton and a reward's `.cuda()` would take GPU 0."""
        device = self._policy.device
        with torch.accelerator.device_index(None if device.type == "cpu" else device.index):
            return self._sample_step(step)

    def _sample_step(self, step: int) -> tuple[Groups, Metrics]:
        rollout = self._config.rollout
        prompts = {group: self._prompts[self.order.item(step, group)] for group in own_share(rollout.groups)}
        groups, metrics = self._sample(prompts, rollout.group_size, self._sampling, step, ("train", step))
        metrics += describe_groups(groups.values()) + Metrics.sum("rollout/resampled_groups", 0)
        for attempt in range(rollout.resample_rounds):
            wasted = [group for group, members in groups.items() if all_equal(members)]
            prompts = {group: self._prompts[self.order.spare(step, group, attempt)] for group in wasted}
            again, more = self._sample(prompts, rollout.group_size, self._sampling, step, ("again", step, attempt))
            groups |= again
            metrics += more + Metrics.sum("rollout/resampled_groups", len(wasted))
        return groups, metrics + self._sampler.take_metrics()

    def _evaluate(self, step: int) -> Metrics:
        held_out, settings, sampling = self._held_out, self._config.evaluation, self._sampling
        assert held_out is not None
        if settings.temperature is not None:
            sampling = replace(sampling, temperature=settings.temperature)
        prompts = {row: held_out[row] for row in own_share(min(len(held_out), settings.max_prompts))}
        groups, _ = self._sample(prompts, settings.samples, sampling, step, ("evaluate",))
        self._sampler.take_metrics()
        samples = [experience for group in groups.values() for experience in group]
        return (
            Metrics.mean("eval/reward", sum(sample.reward or 0.0 for sample in samples), len(samples))
            + Metrics.mean("eval/length", sum(int(sample.action_mask.sum()) for sample in samples), len(samples))
            + Metrics.sum("eval/dropped_samples", len(prompts) * settings.samples - len(samples))
        )

    def _sample(
        self, prompts: Mapping[int, Prompt], size: int, sampling: Sampling, step: int, purpose: tuple[int | str, ...]
    ) -> tuple[Groups, Metrics]:
        slots = [(group, member) for group in prompts for member in range(size)]
        starts = [(prompts[group], derive_seed(self._config.seed, *purpose, group, member)) for group, member in slots]
        played, play_metrics = self._player.play(starts, sampling)
        finished = [(group, episode) for (group, _), episode in zip(slots, played, strict=True) if episode is not None]
        rewarded, reward_metrics = self._rewards([episode for _, episode in finished], step)
        groups: Groups = {group: [] for group in prompts}
        for (group, _), experience in zip(finished, rewarded, strict=True):
            if experience is not None:
                groups[group].append(experience)
        return groups, play_metrics + reward_metrics
