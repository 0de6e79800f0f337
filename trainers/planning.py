"""From each rank's groups to each rank's micro-batches: advantages, updates, what to leave out, and balance."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import replay
from replay import distributed
from replay.distributed import gather_json, world_size
from replay.losses import Totals
from replay.metrics import Metrics
from replay.rollouts import Batch, Experience, Placeholder, Sampling, Support, WeightSpan
from replay.transfer import to_device
from trainers.batching import Item, deal
from trainers.config.objective import Objective
from trainers.config.schema import Config
from trainers.policy import Policy


@dataclass
class MicroBatch:
    """A filler has nothing to learn from. It gives a rank the same passes, and so collectives, as its peers."""

    batch: Batch
    advantages: Tensor
    is_filler: bool
    old_logprobs: Tensor | None = None
    ref_logprobs: Tensor | None = None


@dataclass(frozen=True)
class Update:
    """One optimiser update. `totals` counts the sequences that were left out too."""

    micro_batches: list[MicroBatch]
    totals: Totals


class _Sample(NamedTuple):
    experience: Experience
    advantage: float


class _Summary(NamedTuple):
    """What every rank learns about a sample. The sample itself goes only to the rank that runs it."""

    group: int
    member: int
    tokens: int
    loss_tokens: int
    has_advantage: bool


def plan_updates(
    groups: Mapping[int, Sequence[Experience]], config: Config, objective: Objective, policy: Policy
) -> tuple[list[Update], Metrics]:
    """A collective. Which groups share an update depends on their numbers alone, never on the count of ranks."""
    samples = {group: _with_advantages(members, config, objective) for group, members in groups.items() if members}
    everyone, device = _summaries(samples), policy.device
    updates, count = [], config.batch.minibatches
    ran_tokens = ran_sequences = 0
    for number in range(count):
        live = [summary for summary in everyone if summary.group % count == number and summary.loss_tokens]
        if not live:
            continue
        chosen = live
        if objective.skips_idle:
            # With no advantage anywhere, one group still runs, so that the step's mismatch is measured.
            chosen = [s for s in live if s.has_advantage] or [s for s in live if s.group == live[0].group]
        masks = [s.experience.action_mask for group in samples if group % count == number for s in samples[group]]
        totals = replay.totals([to_device(pad_sequence(masks, batch_first=True), device)] if masks else [])
        updates.append(Update(_distribute(chosen, samples, config.batch.micro_tokens, device), totals))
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
    samples = {number: [_Sample(experience, 0.0)] for number, experience in zip(numbers, experiences, strict=True)}
    return _distribute([each for each in _summaries(samples) if each.loss_tokens], samples, budget, policy.device)


def _with_advantages(group: Sequence[Experience], config: Config, objective: Objective) -> list[_Sample]:
    rewards = torch.tensor([experience.reward for experience in group], dtype=torch.float64)
    advantages = replay.group_advantages(rewards, [0] * len(group), method=objective.recipe.advantages).tolist()
    if config.rollout.mask_truncated:
        group = [_masked(each) if each.finish_reason == "length" else each for each in group]
    return list(map(_Sample, group, advantages))


def _masked(experience: Experience) -> Experience:
    return replace(experience, action_mask=torch.zeros_like(experience.action_mask))


def _summaries(samples: Mapping[int, Sequence[_Sample]]) -> list[_Summary]:
    own = [
        _Summary(group, member, len(experience.tokens), int(experience.action_mask.sum()), advantage != 0)
        for group, members in samples.items()
        for member, (experience, advantage) in enumerate(members)
    ]
    return sorted(_Summary(*fields) for shared in gather_json(own) for fields in shared)


def _distribute(
    chosen: Sequence[_Summary], samples: Mapping[int, Sequence[_Sample]], budget: int, device: torch.device
) -> list[MicroBatch]:
    hands = deal([Item(number, s.group, s.tokens) for number, s in enumerate(chosen)], budget, world_size())
    own = {number: samples[s.group][s.member] for number, s in enumerate(chosen) if s.group in samples}
    parcels = [{n: own[n] for numbers in hand for n in numbers if n in own} for hand in hands]
    classes = (_Sample, Experience, Placeholder, Sampling, Support, WeightSpan)
    received = {n: sample for parcel in distributed.exchange(parcels, classes) for n, sample in parcel.items()}
    return [_micro_batch([received[number] for number in numbers], device) for numbers in hands[distributed.rank()]]


def _micro_batch(samples: Sequence[_Sample], device: torch.device) -> MicroBatch:
    is_filler = not samples
    if is_filler:
        samples = [_Sample(Experience(tokens=[0, 0], prompt_length=1, logprobs=[0.0], action_mask=[False]), 0.0)]  # type: ignore[arg-type]
    batch = replay.collate(sample.experience for sample in samples).to(device)
    return MicroBatch(batch, to_device(torch.tensor([sample.advantage for sample in samples]), device), is_filler)
