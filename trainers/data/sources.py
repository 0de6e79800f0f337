"""Where a step's rollouts come from: a sampler or a recording. Each rank is given its own share of whole groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
import torch

import replay
from replay import scoring
from replay.distributed import gather_json, on_every_rank, own_share
from replay.errors import ReplayError, warn_once
from replay.losses import Recipe
from replay.metrics import Metrics
from replay.models.wrappers import language_model
from replay.rollouts import Experience, Sampling
from replay.rollouts.groups import group_of
from replay.samplers import Request, build_sampler, derive_seed
from trainers.checkpoint import Progress
from trainers.config.schema import Config
from trainers.data.chat import as_text
from trainers.data.episodes import Player
from trainers.data.prompts import Prompt, Prompts
from trainers.data.rewards import Episode, Rewards, all_equal, describe_groups
from trainers.policy import Policy
from trainers.run.console import say

# Rewarded experiences, by the group's number in the step. Numbers do not depend on the count of ranks.
Groups = dict[int, list[Experience]]

_CHUNK = 256
_UNFINISHED = ("abort", "nan", "unfinished")


class DataOrder:
    """Endless passes over `size` items. The item is a function of the position, so only the position is saved."""

    def __init__(self, size: int, config: Config, first_step: int, first_position: int) -> None:
        self.size = size
        self._config = config
        self._origin = first_position - first_step * config.rollout.groups

    def item(self, step: int, group: int) -> int:
        epoch, offset = divmod(self._origin + step * self._config.rollout.groups + group, self.size)
        return int(_permutation(self.size, self._config.seed, epoch)[offset]) if self._config.data.shuffle else offset


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)


class OnlineSource:
    """Plays prompts out against a sampler and rewards them. Seeds follow from the step and the group, not the rank."""

    def __init__(self, config: Config, policy: Policy, folder: Path, start: Progress) -> None:
        data, held_out, rollout = config.data, config.evaluation, config.rollout
        tokenizer, stop_tokens = policy.require_tokenizer(), policy.stop_tokens()
        self._config = config
        self._device = policy.device
        self._prompts = Prompts(str(data.prompts), data.split, data, tokenizer)
        self._held_out = Prompts(held_out.prompts, held_out.split, data, tokenizer) if held_out.prompts else None
        columns = set(self._prompts.columns) & set((self._held_out or self._prompts).columns)
        self._rewards = Rewards(config, columns, tokenizer)
        self._sampling = Sampling(rollout.temperature, rollout.top_k, rollout.top_p, min_p=rollout.min_p)
        self.order = DataOrder(len(self._prompts), config, start.step, start.position)
        self.sampler = build_sampler(config.sampler, policy.model, stop_token_ids=stop_tokens, output_dir=folder)
        self._player = Player(config, self.sampler, tokenizer, stop_tokens, columns)

    def probe(self, version: int, count: int, max_new_tokens: int) -> list[Experience]:
        """Samples of the weights last pushed, to measure mismatch on. Does not change what `collect` gives."""
        requests = [
            Request(
                prompt=self._random_prompt("probe", number).tokens,
                sampling=self._sampling,
                max_new_tokens=min(max_new_tokens, self._config.rollout.max_new_tokens),
                seed=derive_seed(self._config.seed, "probe", version, number),
            )
            for number in own_share(count)
        ]
        drawn = self.sampler.generate(requests)
        self.sampler.take_metrics()  # A step's counts are of its own rollouts.
        return [experience for experience in drawn if experience is not None]

    def collect(self, step: int) -> tuple[Groups, Metrics]:
        """The rollouts to train on in `step`, counted from 0."""
        rollout = self._config.rollout
        prompts = {group: self._prompts[self.order.item(step, group)] for group in own_share(rollout.groups)}
        groups, metrics = self._sample(prompts, rollout.group_size, self._sampling, step, ("train", step))
        metrics += describe_groups(groups.values()) + Metrics.sum("rollout/resampled_groups", 0)
        for attempt in range(rollout.resample_rounds):
            prompts = {group: self._random_prompt(step, group, attempt) for group in groups if all_equal(groups[group])}
            again, more = self._sample(prompts, rollout.group_size, self._sampling, step, ("again", step, attempt))
            groups |= again
            metrics += more + Metrics.sum("rollout/resampled_groups", len(prompts))
        return groups, metrics + self.sampler.take_metrics()

    def evaluate(self, step: int) -> Metrics:
        """Held-out reward of the weights last pushed."""
        held_out, settings, sampling = self._held_out, self._config.evaluation, self._sampling
        assert held_out is not None
        if settings.temperature is not None:
            sampling = replace(sampling, temperature=settings.temperature)
        prompts = {row: held_out[row] for row in own_share(min(len(held_out), settings.max_prompts))}
        groups, _ = self._sample(prompts, settings.samples, sampling, step, ("evaluate",))
        self.sampler.take_metrics()
        samples = [experience for group in groups.values() for experience in group]
        return (
            Metrics.mean("eval/reward", sum(sample.reward or 0.0 for sample in samples), len(samples))
            + Metrics.mean("eval/length", sum(int(sample.action_mask.sum()) for sample in samples), len(samples))
            + Metrics.sum("eval/dropped_samples", len(prompts) * settings.samples - len(samples))
        )

    def _random_prompt(self, *purpose: int | str) -> Prompt:
        return self._prompts[derive_seed(self._config.seed, *purpose) % len(self._prompts)]

    def _sample(
        self, prompts: Mapping[int, Prompt], size: int, sampling: Sampling, step: int, purpose: tuple[int | str, ...]
    ) -> tuple[Groups, Metrics]:
        slots = [(group, member) for group in prompts for member in range(size)]
        starts = [(prompts[group], derive_seed(self._config.seed, *purpose, group, member)) for group, member in slots]
        # On the thread that samples ahead, Triton and a reward's `.cuda()` would take GPU 0.
        with torch.accelerator.device_index(None if self._device.type == "cpu" else self._device.index):
            played, play_metrics = self._player.play(starts, sampling)
            finished = [(group, episode) for (group, _), episode in zip(slots, played, strict=True) if episode]
            rewarded, reward_metrics = self._rewards([episode for _, episode in finished], step)
        groups: Groups = {group: [] for group in prompts}
        for (group, _), experience in zip(finished, rewarded, strict=True):
            if experience is not None:
                groups[group].append(experience)
        return groups, play_metrics + reward_metrics


class RecordedSource:
    """Rollouts that were sampled earlier, all validated and rewarded before the first step.

    A group is the samples of one response, or those given one `group`.
    """

    def __init__(self, config: Config, policy: Policy, recipe: Recipe, start: Progress) -> None:
        self._config = config
        self._policy = policy
        self._experiences = on_every_rank(self._load)
        say(f"Checking and rewarding {len(self._experiences)} rollouts")
        with policy.arithmetic():
            # Its first call runs the model, so all ranks make that one together.
            scoring.check(policy.model, [], **policy.score_options)
        found = sorted(chain(*gather_json(on_every_rank(lambda: self._examine(recipe)))))
        groups: dict[str, dict[int, float | None]] = {}
        for index, label, reward in found:
            groups.setdefault(label, {})[index] = reward
        self._groups = list(groups.values())
        if all(reward is None for _, _, reward in found):
            raise ReplayError(f"No sample of {config.data.rollouts} got a finite reward. Check reward.functions.")
        if all(len(set(group.values()) - {None}) < 2 for group in self._groups):
            warn_once(
                f"No group of {config.data.rollouts} has two different rewards, so every advantage is 0. Samples "
                "are compared within a response; give records the same `group` to compare them across responses."
            )
        self.order = DataOrder(len(self._groups), config, start.step, start.position)

    def probe(self, version: int, count: int, max_new_tokens: int) -> list[Experience]:
        size = len(self._experiences)
        count = min(count, size)
        return [self._experiences[number * size // count] for number in own_share(count)]

    def collect(self, step: int) -> tuple[Groups, Metrics]:
        chosen = {g: self._groups[self.order.item(step, g)] for g in own_share(self._config.rollout.groups)}
        groups = {
            group: [replace(self._experiences[index], reward=r) for index, r in rewards.items() if r is not None]
            for group, rewards in chosen.items()
        }
        dropped = sum(map(len, chosen.values())) - sum(map(len, groups.values()))
        return groups, describe_groups(groups.values()) + Metrics.sum("reward/dropped_samples", dropped)

    def _load(self) -> Sequence[Experience]:
        data = self._config.data
        try:
            sampling = None if data.sampled_with is None else Sampling(**data.sampled_with)
        except TypeError as error:
            raise ReplayError(f"data.sampled_with takes the fields of replay.Sampling: {error}") from None
        options = data.model_dump(include={"logprob_kind", "max_record_bytes"})
        config = language_model(self._policy.model).config
        experiences = replay.load(str(data.rollouts), config=config, sampling=sampling, **options)
        if not len(experiences):
            raise ReplayError(f"{data.rollouts} holds no rollouts.")
        return experiences

    def _examine(self, recipe: Recipe) -> list[tuple[int, str, float | None]]:
        """Validate this rank's share against the model, and give each sample's index, group and reward."""
        has_rewards = any(experience.reward is not None for experience in self._experiences)
        rewards = None
        if self._config.reward.functions or not has_rewards:
            rewards = Rewards(self._config, self._experiences[0].info, self._policy.tokenizer)
        options = self._config.replay.model_dump(include={"routes", "support", "rebuild_support"})
        share = own_share(len(self._experiences))
        rows: list[tuple[int, str, float | None]] = []
        for start in range(0, len(share), _CHUNK):
            indexes = share[start : start + _CHUNK]
            chunk = [self._experiences[index] for index in indexes]
            scoring.check(self._policy.model, chunk, **options, **self._policy.score_options)
            if recipe.needs_members:
                _require_member_logprobs(chunk)
            rewarded = chunk if rewards is None else rewards(list(map(self._episode, chunk)), step=0)[0]
            rows += zip(indexes, (repr(group_of(each)) for each in chunk), map(_usable_reward, rewarded), strict=True)
        return rows

    def _episode(self, experience: Experience) -> Episode:
        tokenizer = self._policy.require_tokenizer()
        text = as_text(tokenizer, experience.tokens[experience.prompt_length :])
        if isinstance(messages := experience.info.get("messages"), list):
            return Episode(experience, messages, [{"role": "assistant", "content": text}], experience.info)
        prompt = as_text(tokenizer, experience.tokens[: experience.prompt_length])
        return Episode(experience, prompt, text, experience.info)


def _require_member_logprobs(experiences: Sequence[Experience]) -> None:
    for experience in experiences:
        logprobs = None if experience.support is None else experience.support.logprobs
        if experience.action_mask.any() and (logprobs is None or logprobs.isnan().any()):
            raise ReplayError(
                f"{experience.origin}: score centering and top-k DPPO need the sampler's logprob of every member of "
                "each support, and this sample lacks some. Record top logprobs, or choose another loss."
            )


def _usable_reward(experience: Experience | None) -> float | None:
    if experience is None or experience.reward is None or experience.finish_reason in _UNFINISHED:
        return None
    return experience.reward if math.isfinite(experience.reward) else None
