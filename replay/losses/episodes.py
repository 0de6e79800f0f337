"""An episode's sequences laid end to end as one row, so that whatever a loss does per row counts the episode."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.losses.checks import check_tensor
from replay.losses.packing import PER_SEQUENCE, Packing
from replay.transfer import to_device
from replay.values import brief

if TYPE_CHECKING:
    from replay.logprobs import Members

EpisodeIds = Tensor | Sequence[Hashable]


def numbered(episodes: EpisodeIds, sequences: int) -> np.ndarray:
    """Each sequence's episode, counted from 0 in order of appearance. None stands for an episode of its own."""
    numbers: dict[Hashable, int] = {}
    try:
        ids = episodes.tolist() if isinstance(episodes, Tensor) else episodes
        found = [numbers.setdefault(object() if each is None else each, len(numbers)) for each in ids]
    except TypeError:
        found = None
    if found is None or len(found) != sequences:
        raise ReplayError(f"episodes must hold one id for each of {sequences} sequences, not {brief(episodes)}.")
    return np.array(found, np.int64)


class EpisodeRows(Packing):
    """A `Packing` that goes on to join the rows of each episode. If any has several, that waits for the device once."""

    def __init__(self, cu_seqlens: Any, mask: Tensor, episodes: EpisodeIds | None) -> None:
        super().__init__(cu_seqlens, mask)
        self._joins = False
        if episodes is None:
            return
        (self._mask,) = super().rows(mask=mask)
        check_tensor("mask", self._mask, self._mask)
        rows, width = self._mask.shape
        numbers = numbered(episodes, rows)
        count = int(numbers.max(initial=-1)) + 1
        self._joins = count < rows
        if not self._joins:
            return
        # Only what follows a row's last token is cut, so an episode of one sequence keeps its positions.
        ends = (self._mask.bool().flip(1).cumsum(1) > 0).sum(1).cpu().numpy()
        filled, starts = np.zeros(count, np.int64), np.zeros(rows, np.int64)
        for row, number in enumerate(numbers):
            starts[row], filled[number] = filled[number], filled[number] + ends[row]
        self._joined = count, int(filled.max())
        row_of, column = np.nonzero(np.arange(width) < ends[:, None])
        self._source = to_device(row_of * width + column, mask.device)
        self._target = to_device(numbers[row_of] * self._joined[1] + starts[row_of] + column, mask.device)

    def rows(self, **tensors: Any) -> list[Any]:
        rows = super().rows(**tensors)
        return [self._join(*pair) for pair in zip(tensors, rows, strict=True)] if self._joins else rows

    def members(self, members: "Members | None") -> "Members | None":
        members = super().members(members)
        if not self._joins or members is None or getattr(members, "shape", ()) not in (None, self._mask.shape):
            return members  # `policy_loss` refuses those of another shape.
        slots = self._source.new_full((self._mask.numel(),), -1).index_copy(0, self._source, self._target)[members.rows]
        parts: dict[str, Any] = {name: part for name, part in vars(members).items() if isinstance(part, Tensor)}
        parts = {name: part[slots >= 0] for name, part in (parts | {"rows": slots}).items()}
        return replace(members, **parts, shape=self._joined)

    def pack(self, *tensors: Tensor) -> list[Tensor]:
        if self._joins:
            tensors = tuple(_moved(each, self._target, self._source, self._mask.shape) for each in tensors)
        return super().pack(*tensors)

    def _join(self, name: str, values: Any) -> Tensor | None:
        if values is None:
            return None
        check_tensor(name, values, self._mask, per_sequence=name in PER_SEQUENCE)
        per_token = (values[:, None] if values.ndim == 1 else values).expand(self._mask.shape)
        return _moved(per_token, self._source, self._target, self._joined)


def _moved(values: Tensor, source: Tensor, target: Tensor, shape: tuple[int, ...] | torch.Size) -> Tensor:
    return values.new_zeros(shape[0] * shape[1]).index_copy(0, target, values.flatten()[source]).view(shape)
