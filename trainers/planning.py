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
from replay.rollouts import Experience, Placeholder, Sampling, Support, WeightSpan
from replay.rollouts.experience import with_labels
from replay.scoring.media import has_media
from replay.step import MicroBatch, UpdateRule
from replay.transfer import to_device
from trainers.batching import Item, deal
from trainers.config.schema import Config
from trainers.policy import Policy, Update


class _Rated(NamedTuple):
    experience: Experience
    advantage: float


class _Summary(NamedTuple):
    """What every rank learns about a sample. The sample itself goes only to the rank that runs it."""

    group: int
    member: int
    tokens: int
    loss_tokens: int
    has_advantage: bool
    has_media: bool


def plan_updates(
    groups: Mapping[int, Sequence[Experience]], config: Config, rule: UpdateRule, policy: Policy
) -> tuple[list[Update], Metrics]:
    """A collective. Which groups share an update depends on their numbers alone, never on the count of ranks."""
    samples = {group: _with_advantages(members, config, rule) for group, members in groups.items() if members}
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
        masks = [s.experience.action_mask for group in samples if group % count == number for s in samples[group]]
        totals = replay.totals([to_device(pad_sequence(masks, batch_first=True), policy.device)] if masks else [])
        totals = replace(totals, ranks=policy.ranks.layout.data)  # Each sample was counted where it was drawn, once.
        updates.append(Update(_distribute(chosen, samples, config.batch.micro_tokens, policy), totals))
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
    rewards = torch.tensor([experience.reward for experience in group], dtype=torch.float64)
    advantages = replay.group_advantages(rewards, [0] * len(group), method=rule.recipe.advantages).tolist()
    if config.rollout.mask_truncated:
        group = [replace(each, action_mask=each.action_mask & (each.finish_reason != "length")) for each in group]
    return list(map(_Rated, group, advantages))


def _summaries(samples: Mapping[int, Sequence[_Rated]]) -> list[_Summary]:
    own = [
        _Summary(group, member, len(each.tokens), int(each.action_mask.sum()), advantage != 0, has_media(each))
        for group, members in samples.items()
        for member, (each, advantage) in enumerate(members)
    ]
    return sorted(_Summary(*fields) for shared in gather_json(own) for fields in shared)


def _distribute(
    chosen: Sequence[_Summary], samples: Mapping[int, Sequence[_Rated]], budget: int, policy: Policy
) -> list[MicroBatch]:
    padded = policy.pads() or any(summary.has_media for summary in chosen)
    items, layout = [Item(number, s.group, s.tokens) for number, s in enumerate(chosen)], policy.ranks.layout
    # The ranks of a sequence group get the same hand, and each computes a part of it.
    hands = [
        hand for hand in deal(items, budget * layout.sequence, layout.data, padded) for _ in range(layout.sequence)
    ]
    own = {number: samples[s.group][s.member] for number, s in enumerate(chosen) if s.group in samples}
    # A reward may have put any object in `info`, and only plain data crosses ranks.
    own = {number: _Rated(with_labels(each, info={}), advantage) for number, (each, advantage) in own.items()}
    parcels = [{n: own[n] for numbers in hand for n in numbers if n in own} for hand in hands]
    classes = (_Rated, Experience, Placeholder, Sampling, Support, WeightSpan)
    received = {n: sample for parcel in distributed.exchange(parcels, classes) for n, sample in parcel.items()}
    return [
        _micro_batch([received[number] for number in numbers], policy.device) for numbers in hands[distributed.rank()]
    ]


def _micro_batch(samples: Sequence[_Rated], device: torch.device) -> MicroBatch:
    is_filler = not samples
    if is_filler:
        samples = [_Rated(Experience(tokens=[0, 0], prompt_length=1, logprobs=[0.0], action_mask=[False]), 0.0)]  # type: ignore[arg-type]
    batch = replay.collate(sample.experience for sample in samples).to(device)
    advantages = to_device(torch.tensor([sample.advantage for sample in samples]), device)
    return MicroBatch(batch, advantages, is_filler=is_filler)
