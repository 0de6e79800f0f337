"""Reward episodes with functions in TRL's calling convention."""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from replay.agents.chat import tagged_reply
from replay.agents.functions import UserFunction
from replay.agents.player import Played, Player
from replay.errors import ReplayError
from replay.metrics import Metrics
from replay.rollouts import Episode, Experience
from replay.values import brief
from trainers.config.schema import Config
from trainers.data.functions import user_function

MATHS = "trainers.tasks.maths:correct"
_LARGEST_FLOAT32 = 3e38
_DROPPED = "Such samples are dropped; reward/dropped_samples counts them."
_RERUN = "Such batches are rewarded again sample by sample; reward/failed_batches counts them."
_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "tagged_replies")


class Rewards:
    """The weighted sum of the configured functions, and of what the `player`'s environment or agent returned.

    A function returns one value for each completion. `None` means that it does not apply. A sample is dropped if a
    function raises, exits or times out on it, if its value is not a finite number, or if no function applies.
    """

    def __init__(
        self, config: Config, columns: Collection[str], tokenizer: Any = None, player: Player | None = None
    ) -> None:
        self._rewarder = None if player is None else player.rewarder
        self._has_objects = player is not None and player.has_objects
        names = config.reward.functions or ([] if self._rewarder else [MATHS])
        self._functions = [user_function(name, "reward.functions") for name in names]
        self._tokenizer = tokenizer
        self._weights = config.reward.weights or [1.0] * len(self._functions)
        self._steps, self._timeout = config.steps, config.reward.timeout
        for function in self._functions:
            function.check_keywords({*_KEYWORDS, *columns, *["environments"] * self._has_objects})

    def __call__(
        self, episodes: Sequence[Played], step: int, section: str = "reward"
    ) -> tuple[list[Episode | None], Metrics]:
        """The episodes with their rewards, or `None` for those that are dropped. `section` starts the metrics' keys."""
        parts: list[list[float]] = [[] for _ in episodes]
        metrics = Metrics.sum("reward/failed_batches", 0)
        logged: list[tuple[str, float]] = []
        terms = []
        for function, weight in zip(self._functions, self._weights, strict=True):
            values, has_failed = self._apply(function, episodes, step, logged) if episodes else ([], False)
            metrics += Metrics.sum("reward/failed_batches", int(has_failed))
            terms.append((function.name, weight, values))
        if self._rewarder is not None:
            terms.append((self._rewarder.name, 1.0, [_own_reward(self._rewarder, each) for each in episodes]))
        measured = sum((Metrics.mean(f"{section}/logged/{name}", value) for name, value in logged), Metrics())
        for name, weight, values in terms:
            finite = [value for value in values if value is not None and math.isfinite(value)]
            measured += Metrics.mean(f"{section}/function/{name}", sum(finite), len(finite))
            for own, value in zip(parts, values, strict=True):
                if value is not None:
                    own.append(weight * value)
        rewarded = [
            replace(played.episode, reward=sum(own)) if own and abs(sum(own)) < _LARGEST_FLOAT32 else None
            for played, own in zip(episodes, parts, strict=True)
        ]
        metrics += Metrics.sum("reward/dropped_samples", rewarded.count(None))
        return rewarded, (measured + metrics if section == "reward" else measured)

    def _apply(
        self, function: UserFunction, episodes: Sequence[Played], step: int, logged: list[tuple[str, float]]
    ) -> tuple[list[float | None], bool]:
        """Each episode's value, and whether the call on all of them failed."""
        own: list[tuple[str, float]] = []
        [result] = function.call_each([self._keywords(function, episodes, step, own)], self._timeout)
        if not isinstance(result, Exception):
            logged += own
            return _numbers(function, result, len(episodes)), False
        # One bad sample must not cost the others their reward.
        calls = [self._keywords(function, [episode], step, logged) for episode in episodes]
        results = function.call_each(calls, self._timeout) if len(calls) > 1 else [result]
        if not any(isinstance(each, Exception) for each in results):
            function.warn(f"raised {result!r} on a batch but on none of its samples", _RERUN)
        return [_numbers(function, each, 1)[0] for each in results], True

    def _keywords(
        self, function: UserFunction, episodes: Sequence[Played], step: int, logged: list[tuple[str, float]]
    ) -> dict[str, Any]:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for played, value in zip(episodes, values, strict=True):
                for experience in played.episode.experiences:
                    experience.info[column] = value

        names = dict.fromkeys(name for episode in episodes for name in episode.columns)
        keywords: dict[str, Any] = {name: [episode.columns.get(name) for episode in episodes] for name in names}
        if self._tokenizer is not None and "tagged_replies" in function.parameters:
            keywords.setdefault("tagged_replies", [tagged_reply(self._tokenizer, e.experience) for e in episodes])
        if self._has_objects:
            keywords["environments"] = [episode.environment for episode in episodes]
        return keywords | {
            "prompts": [episode.prompt for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [_completion_ids(played.episode) for played in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._steps),
            "log_metric": lambda name, value: logged.append((name, float(value))),
            "log_extra": log_extra,
        }


def _completion_ids(episode: Episode) -> list[int]:
    return [token for each in episode.experiences for token in each.tokens[each.prompt_length :].tolist()]


def _own_reward(rewarder: UserFunction, played: Played) -> float | None:
    try:
        return _numbers(rewarder, [played.own_reward], 1)[0]
    except ReplayError:
        raise ReplayError(f"{rewarder.reference} gave the reward {brief(played.own_reward)}. Give a number.") from None


def _numbers(function: UserFunction, result: Any, count: int) -> list[float | None]:
    """A call's outcome as `count` rewards, with NaN for a sample to drop."""
    if isinstance(result, Exception):
        function.warn(f"raised {result!r}", _DROPPED)
        return [math.nan] * count
    try:
        if isinstance(result, Mapping | Set | str | bytes):  # iterable, but not over the rewards in order
            raise TypeError
        values = [None if value is None else _as_float(value) for value in result]
    except (TypeError, ValueError):
        raise ReplayError(f"{function.reference} must return a list of numbers, not {brief(result)}.") from None
    if len(values) != count:
        raise ReplayError(f"{function.reference} returned {len(values)} rewards for {count} completions.")
    if any(value is not None and not math.isfinite(value) for value in values):
        function.warn("returned a value that is not finite in float32", _DROPPED)
    return values


def _as_float(value: Any) -> float:
    try:
        return float(value) if abs(float(value)) < _LARGEST_FLOAT32 else math.nan
    except OverflowError:
        return math.nan


def all_equal(group: Sequence[Experience]) -> bool:
    """Whether the group's rewards say nothing about which completion is better."""
    return len({experience.reward for experience in group}) <= 1


def describe_groups(groups: Collection[Sequence[Experience]]) -> Metrics:
    """Reward and length of a step's episodes, before any is replaced, masked or left out."""
    samples = [episode for group in groups for episode in Episode.from_experiences(group)]
    rewards = [episode.reward or 0.0 for episode in samples]
    lengths = [episode.sampled_tokens for episode in samples]
    truncated = sum(episode.truncated for episode in samples)
    return (
        Metrics.mean("reward/mean", sum(rewards), len(samples))
        + Metrics.min("reward/min", min(rewards, default=math.inf))
        + Metrics.max("reward/max", max(rewards, default=-math.inf))
        + Metrics.mean("reward/equal_groups", sum(map(all_equal, groups)), len(groups))
        + Metrics.mean("rollout/length", sum(lengths), len(samples))
        + Metrics.mean("rollout/truncated", truncated, len(samples))
    )
