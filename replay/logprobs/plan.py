"""Decides, from host data alone, which rows take which path and which logits each path must produce."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.transfer import to_device

if TYPE_CHECKING:
    from replay.rollouts import Support


@dataclass(frozen=True)
class Picks:
    """The logits that a path must report: P (row, vocabulary id) pairs, grouped into R rows, none of them empty."""

    rows: Tensor  # [R] ascending flat token indexes
    offsets: Tensor  # [R + 1]
    owners: Tensor  # [P] indexes into `rows`
    ids: Tensor  # [P]
    slots: Tensor  # [P] see `SupportPlan`
    host_offsets: np.ndarray

    def block(self, rows: slice) -> "Picks":
        """The picks of some consecutive rows."""
        bounds = slice(rows.start, rows.stop + 1)
        first, end = self.host_offsets[[rows.start, rows.stop]].tolist()
        per_pick = (self.owners[first:end] - rows.start, self.ids[first:end], self.slots[first:end])
        return Picks(self.rows[rows], self.offsets[bounds] - first, *per_pick, self.host_offsets[bounds] - first)

    def per_pick(self, of_rows: Tensor) -> Tensor:
        """`[R]` to `[P]`. On a CPU this is several times faster than indexing."""
        return of_rows.index_select(0, self.owners)

    def row_sums(self, values: Tensor) -> Tensor:
        """`[P]` to `[R]`. Deterministic, unlike `index_add`, and in float64 because the sum is sequential."""
        return torch.segment_reduce(values.double(), "sum", offsets=self.offsets, unsafe=True).to(values.dtype)


class SupportPlan:
    """Sorts N rows into three kinds: restricted to their support, free (a support of one), and full-vocabulary.

    Results land in a table of M + N slots: one per member of the support, then one per row for a sampled token that
    is not among its row's members.
    """

    def __init__(
        self, tokens: Tensor, support: "Support | None", restricts: np.ndarray, vocabulary: int, device: torch.device
    ) -> None:
        self.support, self._device = support, device
        self._member_ids = np.zeros(0, dtype=np.int32) if support is None else support.ids.numpy()
        self.counts = np.zeros(len(tokens), dtype=np.int64) if support is None else support.counts.long().numpy()
        self._offsets = offsets_of(self.counts)
        self.num_members, self.num_slots = len(self._member_ids), len(self._member_ids) + len(tokens)
        self.is_replayed = restricts & (self.counts > 0)
        self.full_rows = np.flatnonzero(~self.is_replayed)
        self._is_restricted = self.is_replayed & (self.counts > 1)

        self._sampled_slots = self.num_members + np.arange(len(tokens))
        if self.num_members or tokens.device.type == "cpu":
            tokens = tokens.cpu()
            self._check_ranges(tokens.numpy(), vocabulary)
            self._find_sampled(tokens.numpy())
        self.sampled_slots, self.device_counts = to_device(np.stack([self._sampled_slots, self.counts]), device)
        self.slot_ids = torch.cat([to_device(self._member_ids, device), to_device(tokens, device).long()])

        self.full = self._picks(self.full_rows) if len(self.full_rows) else None
        # With no work on either path, the restricted one runs on zero rows, which ties the result to the inputs' graph.
        rows = np.flatnonzero(self._is_restricted)
        self.restricted = self._picks(rows) if len(rows) or self.full is None else None

    @cached_property
    def member_rows(self) -> Tensor:
        return torch.repeat_interleave(self.device_counts, output_size=self.num_members)

    def restricted_id_counts(self) -> np.ndarray:
        """How many restricted rows hold each id, up to the largest id held."""
        return np.bincount(self._member_ids[np.repeat(self._is_restricted, self.counts)])

    def _picks(self, rows: np.ndarray) -> Picks:
        """The members of `rows`, each row followed by its sampled token if the members lack it."""
        counts = self.counts[rows]
        sizes = counts + (self._sampled_slots[rows] >= self.num_members)
        offsets = offsets_of(sizes)
        total = int(offsets[-1])
        device_offsets, slots = to_device(offsets, self._device), torch.arange(total, device=self._device)
        if len(rows) == len(self.counts) and total == self.num_members:  # all the members and nothing else
            all_rows = torch.arange(len(rows), device=self._device)
            return Picks(all_rows, device_offsets, self.member_rows, self.slot_ids[:total], slots, offsets)
        columns = np.stack([rows, sizes, self._offsets[rows] - offsets[:-1], self._offsets[rows + 1]])
        device_rows, device_sizes, shifts, ends = to_device(columns, self._device)
        owners = torch.repeat_interleave(device_sizes, output_size=total)
        slots += shifts.index_select(0, owners)
        if total > counts.sum():
            slots = torch.where(slots < ends[owners], slots, self.num_members + device_rows[owners])
        return Picks(device_rows, device_offsets, owners, self.slot_ids.index_select(0, slots), slots, offsets)

    def _check_ranges(self, tokens: np.ndarray, vocabulary: int) -> None:
        for name, ids in (("Sampled token", tokens), ("Support id", self._member_ids)):
            if len(ids) and (ids.min() < 0 or ids.max() >= vocabulary):
                index = np.flatnonzero((ids < 0) | (ids >= vocabulary))[0]
                row = index if ids is tokens else self._row_of(index)
                raise ReplayError(
                    f"{name} {ids[index]} in row {row} is outside the vocabulary of {vocabulary}. Check that the "
                    "rollouts come from this model, and pad with a valid id."
                )

    def _find_sampled(self, tokens: np.ndarray) -> None:
        found = np.flatnonzero(self._member_ids == np.repeat(tokens.astype(self._member_ids.dtype), self.counts))
        recorded = np.flatnonzero(self.counts)
        # A row's ids are distinct, so as many matches as rows means one in each.
        self._sampled_slots[recorded if len(found) == len(recorded) else self._row_of(found)] = found
        missing = np.flatnonzero(self.is_replayed & (self._sampled_slots >= self.num_members))
        if len(missing):
            row = missing[0]
            raise ReplayError(
                f"Sampled token {tokens[row]} in row {row} is not in its support of {self.counts[row]} ids, so it "
                "cannot have been drawn from it. Check that the support's rows line up with the tokens; if they are "
                "top logprobs, build the Support with replayed=False."
            )

    def _row_of(self, members: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._offsets, members, side="right") - 1


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """`[len + 1]` boundaries of consecutive segments with these lengths."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
