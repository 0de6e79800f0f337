"""How a batch's tokens are arranged for one forward pass. Everything is planned on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from replay.rollouts import Experience
from replay.transfer import to_device


def input_tokens(experience: Experience) -> Tensor:
    """The tokens that the model reads: all but the last, which predicts nothing, unless it is the only one."""
    return experience.tokens[: max(len(experience.tokens) - 1, 1)]


@dataclass(frozen=True)
class Pack:
    """Sequences in one row. Each adds one segment to it: its tokens after those that an earlier sequence holds.

    Attributes:
        slots: for each sequence, where its tokens lie in the row.
        added: for each sequence, the length of its segment, which may be 0.
    """

    slots: list[np.ndarray]
    added: list[int]

    def __len__(self) -> int:
        return sum(self.added)

    @property
    def owners(self) -> np.ndarray:
        """The sequence that added each slot."""
        return np.repeat(np.arange(len(self.added)), self.added)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each slot's position in its sequences."""
        pairs = zip(self.slots, self.added, strict=True)
        return np.concatenate([np.arange(len(slots) - added, len(slots)) for slots, added in pairs])


def pack_apart(lengths: Sequence[int]) -> Pack:
    """Sequences one after another, sharing nothing."""
    return Pack(np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]), list(lengths))


def pack_shared(
    tokens: Sequence[np.ndarray], routes: Sequence[np.ndarray] | None = None, kinds: Sequence[int] | None = None
) -> Pack:
    """Share slots for as long as sequences of one kind agree in their `tokens` [T] and their `routes` [T, L, K]."""

    def agreement(ours: int, theirs: int, start: int) -> int:
        span = slice(start, min(len(tokens[ours]), len(tokens[theirs])))
        agreed = _leading_true(tokens[ours][span] == tokens[theirs][span])
        if routes is None:
            return agreed
        left, right = routes[ours][start:][:agreed], routes[theirs][start:][:agreed]
        same = (left == right).all(axis=(1, 2))
        # Routes are sets. Only the rows that differ as written are worth sorting.
        same[~same] = (np.sort(left[~same]) == np.sort(right[~same])).all(axis=(1, 2))
        return _leading_true(same)

    slots: list[np.ndarray] = []
    added: list[int] = []
    forks: dict[tuple[int, int, int], list[int]] = {}  # who began a segment, by kind, slot before it and first token
    for sequence, ids in enumerate(tokens):
        path, size = np.arange(0), sum(added)
        while len(path) < len(ids):
            fork = (kinds[sequence] if kinds else 0, path[-1] if len(path) else -1, ids[len(path)])
            for earlier in forks.setdefault(fork, []):
                if agreed := agreement(sequence, earlier, len(path)):
                    path = slots[earlier][: len(path) + agreed]
                    break
            else:
                forks[fork].append(sequence)
                break
        added.append(len(ids) - len(path))
        slots.append(np.concatenate([path, np.arange(size, size + added[-1])]))
    return Pack(slots, added)


def _leading_true(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


@dataclass(frozen=True)
class Layout:
    """A [rows, width] grid of slots, and for each sequence the flat indexes of the slots that hold its tokens."""

    shape: torch.Size
    slots: list[Tensor]

    @staticmethod
    def padded(lengths: Sequence[int]) -> "Layout":
        """Padding goes on the right, where causal attention never sees it, so the model needs no mask."""
        width = max(lengths)
        slots = [torch.arange(length) + row * width for row, length in enumerate(lengths)]
        return Layout(torch.Size([len(lengths), width]), slots)

    @staticmethod
    def packed(pack: Pack) -> "Layout":
        return Layout(torch.Size([1, len(pack)]), [torch.from_numpy(slots) for slots in pack.slots])

    def arrange(self, sequences: Sequence[Tensor], fill: int) -> Tensor:
        """Per-token tensors [T, ...] to [rows, width, ...]."""
        trailing = sequences[0].shape[1:]
        grid = sequences[0].new_full((self.shape.numel(), *trailing), fill)
        for slots, values in zip(self.slots, sequences, strict=True):
            grid.index_copy_(0, slots, values)
        return grid.view(*self.shape, *trailing)

    def by_sequence(self, grid: Tensor, width: int, fill: int) -> Tensor:
        """The reverse: [rows, width, ...] to [B, `width`, ...]."""
        values = grid.flatten(0, 1)
        with_fill = torch.cat([values, torch.full_like(values[:1], fill)])  # where slot -1 finds it
        return with_fill[to_device(F.pad(self.table, (0, width - self.table.shape[1]), value=-1), grid.device)]

    @cached_property
    def table(self) -> Tensor:
        """`slots` as [B, longest], padded with -1."""
        return pad_sequence(self.slots, batch_first=True, padding_value=-1)

    def own(self, slots: Tensor) -> Tensor:
        """Where `slots` lie in the grid that this process computes, and -1 for those that another one does."""
        return slots

    def own_table(self) -> Tensor:
        """Each sequence's slots in that grid, as [B, T], padded with -1."""
        return self.table

    def joined(self, grid: Tensor) -> Tensor:
        """The whole grid, from the one that this process computed."""
        return grid

    def tokens_per_slot(self) -> Tensor:
        """[rows, width]: 0 for padding, and more than 1 for a shared prefix."""
        return torch.from_numpy(np.bincount(np.concatenate(self.slots), minlength=self.shape.numel())).view(self.shape)
