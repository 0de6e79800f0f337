"""A group's advantages, by the recipe's method or by a function of the user's."""

import math
from collections.abc import Sequence

import torch

import replay
from replay.errors import ReplayError
from replay.losses import Recipe
from replay.rollouts import Episode, Experience
from replay.rollouts.episodes import episode_numbers
from replay.values import brief
from trainers.config.schema import Config
from trainers.data.functions import user_function

KEYWORDS = ("rewards", "episodes")


def advantages_of(group: Sequence[Experience], config: Config, recipe: Recipe) -> list[float]:
    """One for each experience: that of its episode among the group's episodes."""
    episodes = Episode.from_experiences(group)
    rewards = torch.tensor([episode.reward for episode in episodes], dtype=torch.float64)
    if (reference := config.loss.advantages) and ":" in reference:
        values = _by_function(reference, rewards, episodes, config.reward.timeout)
    else:
        values = replay.group_advantages(rewards, [0] * len(episodes), method=recipe.advantages).tolist()
    return [values[number] for number in episode_numbers(group)]


def _by_function(reference: str, rewards: torch.Tensor, episodes: list[Episode], timeout: float | None) -> list[float]:
    function = user_function(reference, "loss.advantages")
    [result] = function.call_each([{"rewards": rewards, "episodes": episodes}], timeout)
    if isinstance(result, Exception):
        raise ReplayError(f"{reference} raised {result!r} on the rewards {brief(rewards.tolist())}.")
    try:
        values = list(map(float, result))
    except (TypeError, ValueError, RuntimeError, OverflowError):
        values = []
    if len(values) != len(episodes) or not all(map(math.isfinite, values)):
        raise ReplayError(
            f"{reference} returned {brief(values or result)} for the rewards {brief(rewards.tolist())}. It must return "
            "one finite number for each, also for a lone episode and for equal rewards."
        )
    return values
