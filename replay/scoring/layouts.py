"""How a batch's tokens are arranged for one forward pass. Everything is planned on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from replay.scoring.prefix_tree import Pack
from replay.scoring.tree_attention import TreeAttention, TreeMask
from replay.transfer import to_device


@dataclass(frozen=True)
class Layout:
    """A [rows, width] grid of slots, and for each sequence the flat indexes of the slots that hold its tokens."""

    shape: torch.Size
    slots: list[Tensor]
    pack: Pack | None = None

    @staticmethod
    def padded(lengths: Sequence[int]) -> "Layout":
        """Padding goes on the right, where causal attention never sees it, so the model needs no mask."""
        width = max(lengths)
        slots = [torch.arange(length) + row * width for row, length in enumerate(lengths)]
        return Layout(torch.Size([len(lengths), width]), slots)

    @staticmethod
    def packed(pack: Pack) -> "Layout":
        return Layout(torch.Size([1, len(pack)]), [torch.from_numpy(slots) for slots in pack.slots], pack)

    def arrange(self, sequences: Sequence[Tensor], fill: int) -> Tensor:
        """Per-token tensors [T, ...] to [rows, width, ...]."""
        trailing = sequences[0].shape[1:]
        grid = sequences[0].new_full((self.shape.numel(), *trailing), fill)
        for slots, values in zip(self.slots, sequences, strict=True):
            grid.index_copy_(0, slots, values)
        return grid.view(*self.shape, *trailing)

    def by_sequence(self, grid: Tensor, width: int, fill: int) -> Tensor:
        """The reverse: [rows, width, ...] to [B, `width`, ...]."""
        slots, present = (to_device(tensor, grid.device) for tensor in self.slot_table)
        values = grid.flatten(0, 1)[slots]
        values.masked_fill_(~present.view(*present.shape, *[1] * (values.ndim - 2)), fill)
        result = values.new_full((len(values), width, *values.shape[2:]), fill)
        result[:, : values.shape[1]] = values
        return result

    @cached_property
    def slot_table(self) -> tuple[Tensor, Tensor]:
        """[B, longest] slots, and which of them are not padding."""
        table = pad_sequence(self.slots, batch_first=True, padding_value=-1)
        return table.clamp(min=0), table >= 0

    def tokens_per_slot(self) -> Tensor:
        """[rows, width]: 0 for padding, and more than 1 for a shared prefix."""
        return torch.bincount(torch.cat(self.slots), minlength=self.shape.numel()).view(self.shape)


def masked_pack_inputs(pack: Pack, config: Any, device: torch.device, dense: torch.dtype | None) -> dict[str, Any]:
    """Model arguments that keep a pack's sequences apart with an attention mask, written out in full if `dense`."""
    windows = attention_windows(config)
    masks = {}
    for window in set(windows.values()):
        attention = TreeAttention(pack, window, device)
        masks[window] = TreeMask.of(attention) if dense is None else attention.dense(dense)
    mask = masks.popitem()[1] if len(masks) == 1 else {kind: masks[window] for kind, window in windows.items()}
    return {"position_ids": to_device(torch.from_numpy(pack.positions)[None], device), "attention_mask": mask}


def bounded_pack_inputs(pack: Pack, device: torch.device) -> dict[str, Any]:
    """Model arguments that tell a variable-length attention kernel where an unshared pack's sequences begin."""
    bounds = to_device(torch.from_numpy(np.cumsum([0, *pack.branch_lengths], dtype=np.int32)), device)
    longest = max(pack.branch_lengths)
    return {
        "position_ids": to_device(torch.from_numpy(pack.positions)[None], device),
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def attention_windows(config: Any) -> dict[str, int | None]:
    """For each kind of layer, how far back it attends."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"]
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}
