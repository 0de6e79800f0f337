"""Where a step's rollouts come from: a sampler or a recording. Each rank is given its own share of whole groups."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

import replay
from replay import scoring
from replay.agents.chat import as_text
from replay.agents.player import Played, Prompt
from replay.distributed import gather_json, on_every_rank, own_share
from replay.errors import ReplayError, warn_once
from replay.losses import Recipe
from replay.metrics import Metrics
from replay.models.wrappers import language_model
from replay.rollouts import Episode, Experience, Sampling
from replay.rollouts.episodes import episode_key
from replay.rollouts.groups import group_of
from replay.samplers import Request, build_sampler, derive_seed
from replay.values import located
from trainers.checkpoint import Progress
from trainers.config.schema import Config
from trainers.data.episodes import build_player
from trainers.data.evaluation import describe_evaluation
from trainers.data.prompts import Prompts, with_answer
from trainers.data.rewards import Rewards, all_equal, describe_groups
from trainers.policy import Policy
from trainers.run.console import say

# Rewarded experiences, by the group's number in the step. Numbers do not depend on the count of ranks.
# Those of one episode carry its id and its reward.
Groups = dict[int, list[Experience]]

_CHUNK = 256
_UNFINISHED = ("abort", "nan", "unfinished")


class DataOrder:
    """Endless passes over `size` items. The item is a function of the position, so only the position is saved."""

    def __init__(
        self, size: int, config: Config, first_step: int, first_position: int, pending: Sequence[int] = ()
    ) -> None:
        """The `pending` positions, which an earlier run left behind, come first."""
        self.size = size
        self._config = config
        self._first_step, self._first_position, self._pending = first_step, first_position, pending

    def position(self, step: int, group: int) -> int:
        number, pending = (step - self._first_step) * self._config.rollout.groups + group, self._pending
        return pending[number] if 0 <= number < len(pending) else self._first_position + number - len(pending)

    def item(self, step: int, group: int) -> int:
        epoch, offset = divmod(self.position(step, group), self.size)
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
        self._held_out = Prompts(held_out.prompts, held_out.split, data, tokenizer) if held_out.prompts else None
        trained_on = Prompts(str(data.prompts), data.split, data, tokenizer) if config.steps else None
        tables = [table for table in (trained_on, self._held_out) if table is not None]
        self._prompts = tables[0]
        columns = set(tables[0].columns) & set(tables[-1].columns)
        self._sampling = Sampling(rollout.temperature, rollout.top_k, rollout.top_p, min_p=rollout.min_p)
        self.order = DataOrder(len(self._prompts), config, start.step, start.position, start.pending)
        if 0 < start.step < config.steps and config.sampler.kind == "embedded" and config.sampler.embedded.offset:
            warn_once("sampler.embedded.offset is now scaled by the resumed weights, not by the initial ones.")
        self.sampler = build_sampler(
            config.sampler,
            policy.model,
            stop_token_ids=stop_tokens,
            output_dir=folder,
            tokenizer=tokenizer,
            seed=derive_seed(config.seed, "offset"),
        )
        with ExitStack() as held:
            held.enter_context(self.sampler)
            self._player = build_player(config, self.sampler, tokenizer, stop_tokens, columns, tables, self._device)
            held.callback(self._player.close)
            self._rewards = Rewards(config, columns, tokenizer, self._player)
            self.close = held.pop_all().close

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
        self._forget_counts()
        return [experience for experience in drawn if experience is not None]

    def collect(self, step: int, only: Sequence[int] = ()) -> tuple[Groups, Metrics]:
        """The rollouts to train on in `step`, counted from 0: this rank's groups, or `only` those."""
        rollout = self._config.rollout
        prompts = {group: self._prompts[self.order.item(step, group)] for group in only or own_share(rollout.groups)}
        groups, metrics = self._sample(prompts, rollout.group_size, self._sampling, step, ("train", step))
        metrics += describe_groups(groups.values()) + Metrics.sum("rollout/resampled_groups", 0)
        for attempt in range(rollout.resample_rounds):
            prompts = {group: self._random_prompt(step, group, attempt) for group in groups if all_equal(groups[group])}
            again, more = self._sample(prompts, rollout.group_size, self._sampling, step, ("again", step, attempt))
            groups |= again
            metrics += more + Metrics.sum("rollout/resampled_groups", len(prompts))
        return groups, metrics + self.sampler.take_metrics()

    def evaluate(self, step: int) -> tuple[Groups, Metrics]:
        """Held-out episodes of the weights last pushed, by their row."""
        held_out, settings, sampling = self._held_out, self._config.evaluation, self._sampling
        assert held_out is not None
        if settings.temperature is not None:
            sampling = replace(sampling, temperature=settings.temperature)
        prompts = {row: held_out[row] for row in own_share(min(len(held_out), settings.max_prompts))}
        groups, metrics = self._sample(prompts, settings.samples, sampling, step, ("evaluate",))
        self._forget_counts()
        return groups, metrics + describe_evaluation(groups.values(), settings)

    def _forget_counts(self) -> None:
        """A step's counts are of its own rollouts, unless those are sampled all the while and cannot be told apart."""
        if self._config.sampler.schedule == "batches":
            self.sampler.take_metrics()

    def _random_prompt(self, *purpose: int | str) -> Prompt:
        return self._prompts[derive_seed(self._config.seed, *purpose) % len(self._prompts)]

    def _sample(
        self, prompts: Mapping[int, Prompt], size: int, sampling: Sampling, step: int, purpose: tuple[int | str, ...]
    ) -> tuple[Groups, Metrics]:
        slots = [(group, member) for group in prompts for member in range(size)]
        starts = [(prompts[group], derive_seed(self._config.seed, *purpose, group, member)) for group, member in slots]
        evaluates = purpose[0] == "evaluate"
        # On the thread that samples ahead, Triton and a reward's `.cuda()` would take GPU 0.
        with torch.accelerator.device_index(None if self._device.type == "cpu" else self._device.index):
            played, play_metrics = self._player.play(starts, sampling, "eval" if evaluates else "rollout")
            finished = [(group, episode) for (group, _), episode in zip(slots, played, strict=True) if episode]
            episodes = [episode for _, episode in finished]
            rewarded, reward_metrics = self._rewards(episodes, step, "eval" if evaluates else "reward")
        groups: Groups = {group: [] for group in prompts}
        for (group, _), episode in zip(finished, rewarded, strict=True):
            groups[group] += episode.experiences if episode else ()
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
        if recipe.advantages != "reward" and all(len(set(group.values()) - {None}) < 2 for group in self._groups):
            warn_once(
                f"No group of {config.data.rollouts} has two different rewards, so every advantage is 0. Samples "
                "are compared within a response; give records the same `group` to compare them across responses."
            )
        self.order = DataOrder(len(self._groups), config, start.step, start.position, start.pending)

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
        unusable = ((g, index) for g, rewards in chosen.items() for index in rewards if rewards[index] is None)
        dropped = len({(group, episode_key(self._experiences[index], index)) for group, index in unusable})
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
        episodes: dict[object, list[int]] = {}
        has_rewards = False
        for index, each in enumerate(self._experiences):
            episodes.setdefault(episode_key(each, index), []).append(index)
            has_rewards |= each.reward is not None
        rewards = None
        if self._config.reward.functions or not has_rewards:
            rewards = Rewards(self._config, self._columns(self._experiences[0]), self._policy.tokenizer)
        options = self._config.replay.model_dump(include={"routes", "support", "rebuild_support"})
        members = list(episodes.values())
        share = [members[number] for number in own_share(len(members))]
        rows: list[tuple[int, str, float | None]] = []
        for start in range(0, len(share), _CHUNK):
            indexes = share[start : start + _CHUNK]
            chunk = [self._experiences[index] for index in chain(*indexes)]
            scoring.check(self._policy.model, chunk, **options, **self._policy.score_options)
            if recipe.needs_members:
                _require_member_logprobs(chunk)
            whole = Episode.from_experiences(chunk)
            rewarded = whole if rewards is None else rewards(list(map(self._as_played, whole)), step=0)[0]
            for own, episode, outcome in zip(indexes, whole, rewarded, strict=True):
                rows += [(index, repr(group_of(episode.experiences[0])), _usable_reward(outcome)) for index in own]
        return rows

    def _columns(self, experience: Experience) -> dict[str, Any]:
        with located(experience.origin):
            return with_answer(experience.info, self._config.data.answer_column)

    def _as_played(self, episode: Episode) -> Played:
        tokenizer, first = self._policy.require_tokenizer(), episode.experiences[0]
        columns = self._columns(first)
        texts = [as_text(tokenizer, each.tokens[each.prompt_length :]) for each in episode.experiences]
        if isinstance(messages := columns.get("messages"), list):
            replies = [{"role": "assistant", "content": text} for text in texts]
            recorded = columns.get("completion") if episode.id is not None else None  # `replay record` keeps it
            return Played(episode, messages, recorded if isinstance(recorded, list) else replies, columns)
        return Played(episode, as_text(tokenizer, first.tokens[: first.prompt_length]), "".join(texts), columns)


def _require_member_logprobs(experiences: Sequence[Experience]) -> None:
    for experience in experiences:
        logprobs = None if experience.support is None else experience.support.logprobs
        if experience.action_mask.any() and (logprobs is None or logprobs.isnan().any()):
            raise ReplayError(
                f"{experience.origin}: score centering and top-k DPPO need the sampler's logprob of every member of "
                "each support, and this sample lacks some. Record top logprobs, or choose another loss."
            )


def _usable_reward(episode: Episode | None) -> float | None:
    if episode is None or episode.reward is None or any(e.finish_reason in _UNFINISHED for e in episode.experiences):
        return None
    return episode.reward if math.isfinite(episode.reward) else None
