"""Experiences side by side, as the padded tensors that a loss takes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError, warn_once
from replay.rollouts.advice import how_to_get
from replay.rollouts.episodes import Episode, episode_numbers, flattened
from replay.rollouts.experience import Experience
from replay.rollouts.groups import group_of
from replay.rollouts.routes import NOT_RECORDED
from replay.transfer import to_device
from replay.values import brief, located


@dataclass(frozen=True, eq=False)
class Batch:
    """B experiences, right-padded. C is the longest completion and S the longest whole sequence.

    Attributes:
        experiences: stay on the host, so reading a length never waits for a device.
        sampler_logprobs: [B, C], 0 wherever `mask` is false.
        mask: [B, C] bool, the tokens that carry loss.
        rewards: [B], NaN for a sample that has none.
        groups: [B] int64 group ids, counted from 0 in order of first appearance.
    """

    experiences: tuple[Experience, ...]
    sampler_logprobs: Tensor
    mask: Tensor
    rewards: Tensor
    groups: Tensor

    @property
    def device(self) -> torch.device:
        return self.mask.device

    @cached_property
    def episodes(self) -> list[int]:
        """Each row's episode, counted from 0 in this batch, for the `episodes` of advantages and losses."""
        return episode_numbers(self.experiences)

    @cached_property
    def input_ids(self) -> Tensor:
        """[B, S] int64, padded with 0."""
        return to_device(_pad([experience.tokens for experience in self.experiences], 0), self.device)

    @cached_property
    def attention_mask(self) -> Tensor:
        """[B, S] int64."""
        return to_device(_pad([torch.ones_like(experience.tokens) for experience in self.experiences], 0), self.device)

    @cached_property
    def routes(self) -> Tensor | None:
        """[B, S, L, K] int16, lined up with `input_ids` and -1 where not recorded. None if no sample has routes."""
        shape = route_shape(self.experiences, "Sample")
        if shape is None:
            return None
        routes = torch.full((len(self), self._longest, *shape), NOT_RECORDED, dtype=torch.int16)
        for row, experience in zip(routes, self.experiences, strict=True):
            if experience.routed_experts is not None:
                row[: len(experience.routed_experts)] = experience.routed_experts
            elif experience.completion_length:
                cure = how_to_get("routes", experience.engine)
                warn_once(f"Some samples of a batch have no routes, so the router's own choice stands there. {cure}")
        return to_device(routes, self.device)

    def to(self, device: torch.device | str | int) -> "Batch":
        """The batch on `device`. Copies to a GPU go through pinned memory and do not block."""
        tensors = (self.sampler_logprobs, self.mask, self.rewards, self.groups)
        return Batch(self.experiences, *(to_device(tensor, torch.device(device)) for tensor in tensors))

    def with_routes(self, routes: Tensor) -> "Batch":
        """The batch with `routes` [B, S, L, K] as its record, such as the trainer's own from an old-policy pass."""
        if routes.ndim != 4 or routes.shape[:2] != (len(self), self._longest):
            raise ReplayError(
                f"routes must be [{len(self)}, {self._longest}, layers, experts per token], lined up with "
                f"batch.input_ids, not {list(routes.shape)}."
            )
        experiences = tuple(
            replace(experience, routed_experts=row[: len(experience.tokens) - 1].clone())
            for experience, row in zip(self.experiences, routes.cpu(), strict=True)
        )
        return replace(self, experiences=experiences)

    def staleness(self, current_version: int) -> Tensor:
        """[B, C] int64: how many weight versions before `current_version` each token was sampled. 0 where unknown."""
        ages = torch.zeros(self.mask.shape, dtype=torch.int64)
        for row, experience in zip(ages, self.experiences, strict=True):
            if experience.completion_length and not experience.weight_versions:
                cure = how_to_get("weight versions", experience.engine)
                warn_once(f"Some samples have no weight versions, so they count as fresh. {cure}")
            with located(experience.origin):
                for span in experience.weight_versions:
                    row[span.start : span.end] = current_version - span.step
        if (ages < 0).any():
            warn_once("Some samples carry a weight version newer than the current one, so they count as fresh.")
        return to_device(ages.clamp(min=0), self.device)

    def __len__(self) -> int:
        return len(self.experiences)

    def __getitem__(self, rows: slice | Sequence[int] | Tensor) -> "Batch":
        """A micro-batch, padded to its own longest completion. It keeps its group ids and shares no padded memory."""
        index = np.arange(len(self))[rows if isinstance(rows, slice) else torch.as_tensor(rows).tolist()]
        if index.ndim != 1:
            raise TypeError("A Batch takes a slice or a list of rows. For one experience, use batch.experiences[i].")
        if not len(index):
            raise ReplayError("A batch needs at least one experience, but no rows were selected.")
        experiences = tuple(self.experiences[row] for row in index)
        width = max(experience.completion_length for experience in experiences)
        chosen = to_device(torch.tensor(index.tolist()), self.device)
        tensors = (self.sampler_logprobs[:, :width], self.mask[:, :width], self.rewards, self.groups)
        return Batch(experiences, *(tensor.index_select(0, chosen) for tensor in tensors))

    def __repr__(self) -> str:
        return f"Batch(size={len(self)}, longest_completion={self.mask.shape[1]}, device='{self.device}')"

    @property
    def _longest(self) -> int:
        return max(len(experience.tokens) for experience in self.experiences)


def collate(experiences: Iterable[Experience | Episode]) -> Batch:
    """A batch of `experiences` in the order given. Those without a `group` are grouped by identical prompts."""
    members = tuple(flattened(experiences))
    if not members:
        raise ReplayError("A batch needs at least one experience, but none were given.")
    for member in members:
        if not isinstance(member, Experience):
            raise ReplayError(
                f"collate takes experiences, not {brief(member)}. decode returns a list of them for each response: "
                "flatten the lists."
            )
    if any(member.sampling is not None and member.sampling.greedy for member in members):
        warn_once(
            "A batch holds greedy samples. Their logprobs are not the probabilities they were drawn with, so no "
            "importance ratio against them is valid. Sample with temperature > 0 for training."
        )
    mask = _pad([member.action_mask for member in members], False)
    logprobs = _pad([member.logprobs for member in members], 0.0).masked_fill_(~mask, 0.0)
    rewards = [torch.nan if member.reward is None else member.reward for member in members]
    ids: dict[str | int, int] = {}
    groups = torch.tensor([ids.setdefault(group_of(member), len(ids)) for member in members])
    return Batch(members, logprobs, mask, torch.tensor(rewards, dtype=torch.float32), groups)


def route_shape(experiences: Sequence[Experience], noun: str) -> tuple[int, ...] | None:
    """The (L, K) that the experiences share, or None if none has routes. An error calls each of them a `noun`."""
    shape = None
    for number, experience in enumerate(experiences):
        own = shape if experience.routed_experts is None else tuple(experience.routed_experts.shape[1:])
        if shape not in (None, own):
            raise ReplayError(
                f"{numbered(experience, noun, number)}: its routes have (layers, experts per token) = {own}, but "
                f"earlier ones have {shape}. All must come from one model."
            )
        shape = own
    return shape


def numbered(experience: Experience, noun: str, number: int) -> str:
    return f"{noun} {number}" + (f" ({experience.origin})" if experience.origin else "")


def _pad(rows: list[Tensor], fill: float) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=fill)
