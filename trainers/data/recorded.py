"""Rollouts that were sampled earlier. All are validated and rewarded before the first step."""

import math
from collections.abc import Sequence
from dataclasses import replace

import replay
from replay import distributed, scoring
from replay.distributed import gather_json, own_share
from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.models.wrappers import language_model
from replay.rollouts import Experience, Sampling
from replay.rollouts.groups import group_of
from trainers.config.objective import build_objective
from trainers.config.schema import Config
from trainers.data.base import DataOrder, Episode, Groups, Source
from trainers.data.chat import as_text
from trainers.data.rewards import Rewards, describe_groups
from trainers.policy import Policy
from trainers.run.console import say

_CHUNK = 256
_UNFINISHED = ("abort", "nan", "unfinished")


class RecordedSource(Source):
    """A group is the samples of one response, or those given one `group`. Each step takes the next `rollout.groups`."""

    def __init__(self, config: Config, policy: Policy, first_step: int, first_position: int) -> None:
        self._config = config
        self._policy = policy
        self._experiences = distributed.on_every_rank(self._load)
        say(f"Checking and rewarding {len(self._experiences)} rollouts")
        with policy.arithmetic():
            scoring.check(policy.model, [])  # Its first call runs the model, so all ranks make that one together.
        found = sorted(row for shared in gather_json(distributed.on_every_rank(self._examine)) for row in shared)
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
        self.order = DataOrder(len(self._groups), config, first_step, first_position)

    def needs_weights(self, step: int) -> bool:
        return step == 0  # Later, the policy has rightly moved away from the recording.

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
        config = language_model(self._policy.model).config
        experiences = replay.load(str(data.rollouts), config=config, sampling=sampling, logprob_kind=data.logprob_kind)
        if not len(experiences):
            raise ReplayError(f"{data.rollouts} holds no rollouts.")
        return experiences

    def _examine(self) -> list[tuple[int, str, float | None]]:
        """Validate this rank's share against the model, and give each sample's index, group and reward."""
        has_rewards = any(experience.reward is not None for experience in self._experiences)
        rewards = None
        if self._config.reward.functions or not has_rewards:
            rewards = Rewards(self._config, self._experiences[0].info, self._policy.tokenizer)
        options = self._config.replay.model_dump(include={"routes", "support", "rebuild_support"})
        needs_members = build_objective(self._config).recipe.needs_members
        share = own_share(len(self._experiences))
        rows: list[tuple[int, str, float | None]] = []
        for start in range(0, len(share), _CHUNK):
            indexes = share[start : start + _CHUNK]
            chunk = [self._experiences[index] for index in indexes]
            scoring.check(self._policy.model, chunk, **options)
            if needs_members:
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
