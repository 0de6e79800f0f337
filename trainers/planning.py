"""Plans a step: computes advantages, divides groups among updates, and gives each rank its micro-batches."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

import replay
from replay import distributed
from replay.distributed import gather_json, world_size
from replay.metrics import Metrics
from replay.rollouts import Episode, Experience, Placeholder, Sampling, Support, WeightSpan
from replay.rollouts.episodes import episode_numbers
from replay.rollouts.experience import with_labels
from replay.scoring.media import has_media
from replay.step import MicroBatch, UpdateRule
from replay.transfer import to_device
from trainers.batching import Item, deal
from trainers.config.schema import Config
from trainers.data.advantages import advantages_of
from trainers.policy import Policy, Update


class _Rated(NamedTuple):
    experience: Experience
    advantage: float
    episode: int = 0  # within its group
    episode_tokens: int = 0  # that carry loss


class _Summary(NamedTuple):
    """What every rank learns about a sample. The sample itself goes only to the rank that runs it."""

    group: int
    member: int
    tokens: int
    loss_tokens: int
    has_advantage: bool
    has_media: bool
    episode: int


def plan_updates(
    groups: Mapping[int, Sequence[Experience]], config: Config, rule: UpdateRule, policy: Policy
) -> tuple[list[Update], Metrics]:
    """A collective. Which groups share an update depends on their numbers alone, never on the count of ranks."""
    samples = distributed.on_every_rank(  # A function of the user's may fail on one rank.
        lambda: {group: _with_advantages(members, config, rule) for group, members in groups.items() if members}
    )
    everyone = _summaries(samples)
    updates, count = [], config.batch.minibatches
    ran_tokens = ran_sequences = 0
    for number in range(count):
        live = [summary for summary in everyone if summary.group % count == number and summary.loss_tokens]
        if not live:
            continue
        chosen = live
        if config.batch.skip_idle and rule.ignores_zero_advantages:
            # With no advantage anywhere, one group still runs, so that the step's mismatch is measured.
            chosen = [s for s in live if s.has_advantage] or [s for s in live if s.group == live[0].group]
        masks = [mask for group in samples if group % count == number for mask in _episode_masks(samples[group])]
        totals = replay.totals([to_device(pad_sequence(masks, batch_first=True), policy.device)] if masks else [])
        totals = replace(totals, ranks=policy.ranks.layout.data)  # Each sample was counted where it was drawn, once.
        whole = rule.recipe.needs_whole_episodes
        updates.append(Update(_distribute(chosen, samples, config.batch.micro_tokens, policy, whole), totals))
        ran_tokens += sum(summary.loss_tokens for summary in chosen)
        ran_sequences += len(chosen)
    tokens = sum(summary.loss_tokens for summary in everyone)
    metrics = (
        Metrics.max("batch/tokens", tokens)
        + Metrics.max("batch/scored_share", ran_tokens / max(tokens, 1))
        + Metrics.max("batch/skipped_sequences", len(everyone) - ran_sequences)
    )
    return updates, metrics


def spread(experiences: Sequence[Experience], budget: int, policy: Policy) -> list[MicroBatch]:
    """A collective. Every rank's experiences as balanced micro-batches, for a pass that only measures."""
    numbers = range(distributed.rank(), len(experiences) * world_size(), world_size())
    samples = {number: [_Rated(experience, 0.0)] for number, experience in zip(numbers, experiences, strict=True)}
    return _distribute([each for each in _summaries(samples) if each.loss_tokens], samples, budget, policy)


def _with_advantages(group: Sequence[Experience], config: Config, rule: UpdateRule) -> list[_Rated]:
    advantages = advantages_of(group, config, rule.recipe)
    numbers, episodes = episode_numbers(group), Episode.from_experiences(group)
    is_masked = [config.rollout.mask_truncated and episode.truncated for episode in episodes]
    tokens = [0 if masked else episode.sampled_tokens for episode, masked in zip(episodes, is_masked, strict=True)]
    return [
        _Rated(replace(each, action_mask=each.action_mask & False) if is_masked[n] else each, advantage, n, tokens[n])
        for each, advantage, n in zip(group, advantages, numbers, strict=True)
    ]


def _episode_masks(group: Sequence[_Rated]) -> list[torch.Tensor]:
    """One row for each episode, so that `totals` counts those."""
    return [torch.ones(tokens, dtype=torch.bool) for tokens in {s.episode: s.episode_tokens for s in group}.values()]


def _summaries(samples: Mapping[int, Sequence[_Rated]]) -> list[_Summary]:
    own = [
        _Summary(group, member, len(each.tokens), int(each.action_mask.sum()), advantage != 0, has_media(each), n)
        for group, members in samples.items()
        for member, (each, advantage, n, _) in enumerate(members)
    ]
    return sorted(_Summary(*fields) for shared in gather_json(own) for fields in shared)


def _distribute(
    chosen: Sequence[_Summary],
    samples: Mapping[int, Sequence[_Rated]],
    budget: int,
    policy: Policy,
    whole: bool = False,
) -> list[MicroBatch]:
    padded = policy.pads() or any(summary.has_media for summary in chosen)
    (items, members), layout = _units(chosen, whole, padded), policy.ranks.layout
    hands = deal(items, budget * layout.sequence, layout.data, padded)
    hands = [[[number for unit in dealt for number in members[unit]] for dealt in hand] for hand in hands]
    # The ranks of a sequence group get the same hand, and each computes a part of it.
    hands = [hand for hand in hands for _ in range(layout.sequence)]
    own = {number: samples[s.group][s.member] for number, s in enumerate(chosen) if s.group in samples}
    # A reward may have put any object in `info`, and only plain data crosses ranks.
    own = {number: s._replace(experience=with_labels(s.experience, info={})) for number, s in own.items()}
    parcels = [{n: own[n] for numbers in hand for n in numbers if n in own} for hand in hands]
    classes = (_Rated, Experience, Placeholder, Sampling, Support, WeightSpan)
    received = {n: sample for parcel in distributed.exchange(parcels, classes) for n, sample in parcel.items()}
    return [
        _micro_batch([received[n] for n in numbers], [chosen[n].group for n in numbers], policy.device)
        for numbers in hands[distributed.rank()]
    ]


def _units(chosen: Sequence[_Summary], whole: bool, padded: bool) -> tuple[list[Item], list[list[int]]]:
    """What is dealt as one, and the numbers of its sequences: each alone, or with `whole` those of an episode."""
    together: dict[object, list[int]] = {}
    for number, summary in enumerate(chosen):
        together.setdefault((summary.group, summary.episode) if whole else number, []).append(number)
    items = []
    for unit, numbers in enumerate(together.values()):
        sizes = [chosen[number].tokens for number in numbers]
        items.append(Item(unit, chosen[numbers[0]].group, len(sizes) * max(sizes) if padded else sum(sizes)))
    return items, list(together.values())


def _micro_batch(samples: Sequence[_Rated], groups: Sequence[int], device: torch.device) -> MicroBatch:
    is_filler = not samples
    if is_filler:
        samples = [_Rated(Experience(tokens=[0, 0], prompt_length=1, logprobs=[0.0], action_mask=[False]), 0.0)]  # type: ignore[arg-type]
    batch = replay.collate(sample.experience for sample in samples).to(device)
    advantages = to_device(torch.tensor([sample.advantage for sample in samples]), device)
    micro = MicroBatch(batch, advantages, is_filler=is_filler)
    if any(sample.episode_tokens > sample.experience.action_mask.sum() for sample in samples):
        keys = [(group, sample.episode) for group, sample in zip(groups, samples, strict=True)]
        micro.episodes = list(map(keys.index, keys))
        micro.episode_tokens = to_device(torch.tensor([sample.episode_tokens for sample in samples]), device)
    return micro
