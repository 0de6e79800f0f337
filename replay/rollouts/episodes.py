"""`Episode`: the sequences that earned one reward together."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from replay.errors import ReplayError
from replay.rollouts.experience import Experience, with_labels
from replay.rollouts.groups import group_of
from replay.sampling import Sampling
from replay.values import brief, first


@dataclass(frozen=True, eq=False)
class Episode:
    """One attempt at a task. It has several sequences if a turn's prompt did not begin with an earlier turn's tokens.

    Each experience is labelled with the id, the group and the reward, so `replay.save` keeps them.

    Attributes:
        id: None only for a lone experience that belongs to no named episode.
        group: shared by the episodes whose rewards are compared. None takes the first experience's, or its prompt.
    """

    id: str | int | None
    group: str | int | None
    reward: float | None
    experiences: Sequence[Experience]

    def __post_init__(self) -> None:
        members = _checked(self.experiences)
        if self.id is None and len(members) > 1:
            raise ReplayError("An episode of several experiences needs an id, which is what holds them together.")
        group = first(self.group, group_of(members[0]) if len(members) > 1 else members[0].group)
        labelled = tuple(with_labels(each, episode=self.id, group=group, reward=self.reward) for each in members)
        vars(self).update(experiences=labelled, group=labelled[0].group, reward=labelled[0].reward)

    @classmethod
    def from_turns(
        cls,
        turns: Iterable[Experience],
        *,
        id: str | int | None = None,
        group: str | int | None = None,
        reward: float | None = None,
    ) -> "Episode":
        """Join each turn to the sequence that its prompt continues, or else start a new sequence with it.

        The id defaults to a random one, and the reward to that of the last turn that has one.
        """
        sequences: list[Experience] = []
        for turn in (turns := _checked(turns)):
            add_turn(sequences, turn, continued(sequences, turn.tokens[: turn.prompt_length], turn.sampling))
        return cls(first(id, uuid.uuid4().hex), group, first(reward, *(t.reward for t in turns[::-1])), sequences)

    @classmethod
    def from_experiences(cls, experiences: Iterable[Experience]) -> list["Episode"]:
        """The episodes that `experiences` are labelled with, in order of appearance. One without is its own."""
        members = list(experiences)
        gathered: dict[int, list[Experience]] = {}
        for number, experience in zip(episode_numbers(members), members, strict=True):
            own = gathered.setdefault(number, [])
            if own and repr(own[0].reward) != repr(experience.reward):  # NaN equals NaN here
                raise ReplayError(
                    f"Episode {brief(experience.episode)} has the rewards {own[0].reward} and {experience.reward}. "
                    "An episode has one: give it to each of its experiences, or give them different ids."
                )
            own.append(experience)
        return [cls(own[0].episode, own[0].group, own[0].reward, own) for own in gathered.values()]

    @property
    def sampled_tokens(self) -> int:
        """How many tokens carry loss."""
        return sum(int(each.action_mask.sum()) for each in self.experiences)

    @property
    def truncated(self) -> bool:
        """Whether a length limit cut any of its sequences off."""
        return any(each.finish_reason == "length" for each in self.experiences)


def flattened(items: Iterable[Experience | Episode]) -> Iterator[Experience]:
    """`items`, with each episode's experiences in its place."""
    for item in items:
        yield from item.experiences if isinstance(item, Episode) else [item]


def episode_numbers(experiences: Sequence[Experience]) -> list[int]:
    """Each experience's episode, counted from 0 in order of appearance."""
    numbers: dict[object, int] = {}
    return [numbers.setdefault(episode_key(each, row), len(numbers)) for row, each in enumerate(experiences)]


def episode_key(experience: Experience, row: int) -> object:
    """What the sequences of an episode share. An id needs to be unique only in its group."""
    return row if experience.episode is None else (experience.group, experience.episode)


def continued(sequences: Sequence[Experience], prompt: torch.Tensor, sampling: Sampling | None) -> Experience | None:
    """The longest of `sequences` that `prompt` begins with, if any. One sequence has one set of sampling settings."""
    fitting = (s for s in sequences if s.sampling == sampling and torch.equal(s.tokens, prompt[: len(s.tokens)]))
    return max(fitting, key=lambda sequence: len(sequence.tokens), default=None)


def add_turn(sequences: list[Experience], turn: Experience, base: Experience | None) -> int:
    """Put `turn` into `sequences`, and return where. `base` is what `continued` gave before the turn was sampled."""
    from replay.rollouts.turns import join  # It needs batches, which need episodes.

    if base is not None and base in sequences:
        sequences[place := sequences.index(base)] = join([base, turn])
        return place
    if base is not None:  # Another turn has continued it meanwhile, and trains its tokens. This one needs its routes.
        turn = join([replace(base, action_mask=torch.zeros_like(base.action_mask)), turn])
    sequences.append(turn)
    return len(sequences) - 1


def _checked(experiences: Iterable[Experience]) -> list[Experience]:
    members = list(experiences) if isinstance(experiences, Iterable) else []
    if not members or not all(isinstance(each, Experience) for each in members):
        raise ReplayError(f"An episode takes a list of one or more experiences, not {brief(experiences)}.")
    return members
