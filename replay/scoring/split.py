"""Ulysses sequence parallelism (Jacobs et al. 2023): the ranks of a group divide a pack's slots.

Around attention they trade those for heads, so that each attends the whole pack with some of the heads.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from replay.distributed import gather_json, gather_parts, trade_parts, world_size
from replay.errors import ReplayError
from replay.models.wrappers import layer_config
from replay.rollouts import Experience
from replay.scoring.layouts import Layout, Pack


def dividing(group: Any) -> "dist.ProcessGroup | None":
    """`group`, if it has several ranks to divide a pack among."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ReplayError(
            f"sequence_group must be a process group that holds this rank, not a {type(group).__name__}. "
            'From a device mesh, pass mesh.get_group("NAME").'
        )
    return group if group is not None and world_size(group) > 1 else None


def why_not_split(config: Any, ranks: int, attention: str | None = None) -> str | None:
    """What a transformers config and an `attn_implementation` already say against dividing packs among `ranks`."""
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers, and only plain attention can be divided by heads"
    for number in range(getattr(config, "num_hidden_layers", None) or 1):
        if (heads := getattr(layer_config(config, number), "num_attention_heads", 0)) % ranks:
            return f"its {heads} attention heads cannot be divided among {ranks} ranks. Use a divisor of {heads}"
    if attention not in (None, "sdpa") and "flash" not in attention:
        return f'it runs {attention} attention. Load it with attn_implementation="sdpa" or FlashAttention'
    return None


def check_same_call(experiences: Sequence[Experience], options: Sequence[Any], group: "dist.ProcessGroup") -> None:
    """A collective. Ranks that disagree would hang in attention, or attend each other's unrelated tokens."""
    checksum = zlib.crc32(repr([options, [len(each.tokens) for each in experiences]]).encode())
    for experience in experiences:
        checksum = zlib.crc32(experience.tokens.numpy().tobytes() + experience.action_mask.numpy().tobytes(), checksum)
    if len(set(gather_json(checksum, group))) > 1:
        raise ReplayError(
            "The ranks of a sequence_group were given different batches or options. Each must pass the whole batch: "
            "deal batches out to sequence groups, not to ranks."
        )


@dataclass(frozen=True)
class SplitLayout(Layout):
    """One rank's part of a pack. `shape` is that of the part, and `slots` still count in the whole pack.

    Rank r takes every `ranks`-th slot from r on. Runs of slots would leave the head idle on the ranks with a prompt.

    Attributes:
        taken: the pack's slot for each of the part's. The part ends in copies of the highest position, which nothing
            reads: they make all parts equally long, and make a RoPE that looks at the length see the same everywhere.
    """

    whole: Layout
    taken: Tensor
    group: "dist.ProcessGroup"
    rank: int
    ranks: int

    @staticmethod
    def of(pack: Pack, group: "dist.ProcessGroup") -> "SplitLayout":
        whole, rank, ranks = Layout.packed(pack), group.rank(), group.size()
        taken = rank + ranks * torch.arange(math.ceil(len(pack) / ranks) + 1)
        taken = taken.masked_fill(taken >= len(pack), int(pack.positions.argmax()))
        return SplitLayout(taken[None].shape, whole.slots, whole, taken, group, rank, ranks)

    def cut(self, grid: Tensor) -> Tensor:
        """This rank's part of [1, N, ...]."""
        return grid[:, self.taken]

    def arrange(self, sequences: Sequence[Tensor], fill: int) -> Tensor:
        return self.cut(self.whole.arrange(sequences, fill))

    def own(self, slots: Tensor) -> Tensor:
        return torch.where(slots % self.ranks == self.rank, slots // self.ranks, -1)

    def own_table(self) -> Tensor:
        """It has the same shape on every rank."""
        width = max(int(torch.bincount(slots % self.ranks).max()) for slots in self.slots)
        rows = [places[places >= 0] for places in map(self.own, self.slots)]
        return pad_sequence([torch.zeros(width, dtype=torch.long), *rows], batch_first=True, padding_value=-1)[1:]

    def joined(self, grid: Tensor) -> Tensor:
        """A collective, without gradient."""
        return gather_parts(grid, self.group).movedim(0, 2).flatten(1, 2)[:, : self.whole.shape[1]]

    def tokens_per_slot(self) -> Tensor:
        counts = self.whole.tokens_per_slot()[:, self.rank :: self.ranks]
        return F.pad(counts, (0, self.shape[1] - counts.shape[1]))

    def by_heads(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """A collective: each of [1, heads, part, dim] to [1, this rank's heads, N, dim]."""
        if query.shape[1] % self.ranks:
            raise ValueError(f"{self.ranks} ranks cannot divide a layer's {query.shape[1]} attention heads")
        if (repeats := math.lcm(key.shape[1], self.ranks) // key.shape[1]) > 1:  # ranks that share a key head
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        states = (query, key, value)
        parcels = [
            rearrange(each, "1 (rank head) slot dim -> rank slot (head dim)", rank=self.ranks) for each in states
        ]
        arrived = rearrange(trade_parts(torch.cat(parcels, dim=2), self.group), "rank slot all -> (slot rank) all")
        columns = arrived[: self.whole.shape[1]].split([parcel.shape[2] for parcel in parcels], dim=1)
        return [
            rearrange(part.to(each.dtype).contiguous(), "slot (head dim) -> 1 head slot dim", dim=each.shape[3])
            for part, each in zip(columns, states, strict=True)
        ]

    def by_slots(self, attended: Tensor) -> Tensor:
        """The reverse."""
        padded = F.pad(attended, (0, 0, 0, self.ranks * self.shape[1] - attended.shape[2]))
        parcels = rearrange(padded, "1 head (slot rank) dim -> rank slot head dim", rank=self.ranks)
        # Stored slot by slot, which is how the layer reads it.
        arrived = rearrange(trade_parts(parcels, self.group), "rank slot head dim -> 1 slot (rank head) dim")
        return arrived.transpose(1, 2)
