"""Reward episodes with functions in TRL's calling convention."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from replay.errors import ReplayError
from replay.metrics import Metrics
from replay.rollouts import Experience
from replay.rollouts.experience import with_labels
from replay.values import brief
from trainers.config.schema import Config
from trainers.data.chat import Messages, tagged_reply
from trainers.data.functions import UserFunction

MATHS = "trainers.tasks.maths:correct"
_LARGEST_FLOAT32 = 3e38
_DROPPED = "Such samples are dropped; reward/dropped_samples counts them."
_RERUN = "Such batches are rewarded again sample by sample; reward/failed_batches counts them."
_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra", "tagged_replies")


@dataclass(frozen=True)
class Episode:
    """An experience with the text that a reward reads: plain strings, or chat messages."""

    experience: Experience
    prompt: str | Messages
    completion: str | Messages
    columns: dict[str, Any]


class Rewards:
    """The weighted sum of the configured functions.

    A function returns one value for each completion. `None` means that it does not apply. A sample is dropped if a
    function raises, exits or times out on it, if its value is not a finite number, or if no function applies.
    """

    def __init__(self, config: Config, columns: Collection[str], tokenizer: Any = None) -> None:
        names = config.reward.functions or [MATHS]
        self._functions = [UserFunction(name, "reward.functions", config.reward.timeout) for name in names]
        self._tokenizer = tokenizer
        self._weights = config.reward.weights or [1.0] * len(self._functions)
        self._steps = config.steps
        for function in self._functions:
            function.check_keywords({*_KEYWORDS, *columns})

    def __call__(self, episodes: Sequence[Episode], step: int) -> tuple[list[Experience | None], Metrics]:
        """The experiences with their rewards, and `None` in place of those that are dropped."""
        parts: list[list[float]] = [[] for _ in episodes]
        metrics = Metrics.sum("reward/failed_batches", 0)
        for function, weight in zip(self._functions, self._weights, strict=True):
            values, logged = self._apply(function, episodes, step) if episodes else ([], Metrics())
            finite = [value for value in values if value is not None and math.isfinite(value)]
            metrics += logged + Metrics.mean(f"reward/function/{function.name}", sum(finite), len(finite))
            for own, value in zip(parts, values, strict=True):
                if value is not None:
                    own.append(weight * value)
        rewarded = [
            with_labels(episode.experience, reward=sum(own)) if own and abs(sum(own)) < _LARGEST_FLOAT32 else None
            for episode, own in zip(episodes, parts, strict=True)
        ]
        return rewarded, metrics + Metrics.sum("reward/dropped_samples", rewarded.count(None))

    def _apply(
        self, function: UserFunction, episodes: Sequence[Episode], step: int
    ) -> tuple[list[float | None], Metrics]:
        logged: list[Metrics] = []
        [result] = function.call_each([self._keywords(function, episodes, step, logged)])
        if not isinstance(result, Exception):
            return _numbers(function, result, len(episodes)), sum(logged, Metrics())
        # One bad sample must not cost the others their reward.
        logged = [Metrics.sum("reward/failed_batches", 1)]
        calls = [self._keywords(function, [episode], step, logged) for episode in episodes]
        results = function.call_each(calls) if len(calls) > 1 else [result]
        if not any(isinstance(each, Exception) for each in results):
            function.warn(f"raised {result!r} on a batch but on none of its samples", _RERUN)
        return [_numbers(function, each, 1)[0] for each in results], sum(logged, Metrics())

    def _keywords(
        self, function: UserFunction, episodes: Sequence[Episode], step: int, logged: list[Metrics]
    ) -> dict[str, Any]:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=True):
                episode.experience.info[column] = value

        names = dict.fromkeys(name for episode in episodes for name in episode.columns)
        keywords: dict[str, Any] = {name: [episode.columns.get(name) for episode in episodes] for name in names}
        if self._tokenizer is not None and "tagged_replies" in function.parameters:
            keywords.setdefault("tagged_replies", [tagged_reply(self._tokenizer, e.experience) for e in episodes])
        return keywords | {
            "prompts": [episode.prompt for episode in episodes],
            "completions": [episode.completion for episode in episodes],
            "completion_ids": [e.experience.tokens[e.experience.prompt_length :].tolist() for e in episodes],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._steps),
            "log_metric": lambda name, value: logged.append(Metrics.mean(f"reward/logged/{name}", float(value))),
            "log_extra": log_extra,
        }


def _numbers(function: UserFunction, result: Any, count: int) -> list[float | None]:
    """A call's outcome as `count` rewards, with NaN for a sample to drop."""
    if isinstance(result, Exception):
        function.warn(f"raised {result!r}", _DROPPED)
        return [math.nan] * count
    try:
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
    """Reward and length of a step's samples, before any is replaced, masked or left out."""
    samples = [experience for group in groups for experience in group]
    rewards = [experience.reward or 0.0 for experience in samples]
    lengths = [int(experience.action_mask.sum()) for experience in samples]
    truncated = sum(experience.finish_reason == "length" for experience in samples)
    return (
        Metrics.mean("reward/mean", sum(rewards), len(samples))
        + Metrics.min("reward/min", min(rewards, default=math.inf))
        + Metrics.max("reward/max", max(rewards, default=-math.inf))
        + Metrics.mean("reward/equal_groups", sum(map(all_equal, groups)), len(groups))
        + Metrics.mean("rollout/length", sum(lengths), len(samples))
        + Metrics.mean("rollout/truncated", truncated, len(samples))
    )
