"""What is reported of held-out episodes."""

from collections.abc import Collection, Sequence
from math import comb

from replay.metrics import Metrics
from replay.rollouts import Episode, Experience
from trainers.config.schema import EvaluationConfig


def describe_evaluation(groups: Collection[Sequence[Experience]], settings: EvaluationConfig) -> Metrics:
    """`groups` has one member for each prompt. An episode that was dropped has not passed."""
    by_prompt, samples = list(map(Episode.from_experiences, groups)), settings.samples
    episodes = [episode for group in by_prompt for episode in group]
    metrics = (
        Metrics.mean("eval/reward", sum(episode.reward or 0.0 for episode in episodes), len(episodes))
        + Metrics.mean("eval/length", sum(episode.sampled_tokens for episode in episodes), len(episodes))
        + Metrics.mean("eval/truncated", sum(episode.truncated for episode in episodes), len(episodes))
        + Metrics.sum("eval/dropped_samples", len(groups) * samples - len(episodes))
    )
    passed = [sum((episode.reward or 0.0) >= settings.pass_reward for episode in group) for group in by_prompt]
    for k in sorted({*(settings.pass_at or [*(2**n for n in range(samples.bit_length())), samples])}):
        metrics += Metrics.mean(f"eval/pass@{k}", sum(pass_at(k, count, samples) for count in passed), len(passed))
    return metrics


def pass_at(k: int, passed: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (Chen et al., 2021)."""
    return 1 - comb(samples - passed, k) / comb(samples, k)
