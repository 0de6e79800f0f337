"""Decides, from host data alone, which rows take which path and which logits each path must produce."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.logprobs.results import Members
from replay.logprobs.tensors import offsets_of, to_device

if TYPE_CHECKING:
    from replay.rollouts import Support


@dataclass(frozen=True)
class Picks:
    """P (row, vocabulary id) pairs, grouped into R rows, none of them empty."""

    rows: Tensor  # [R] ascending flat token indexes
    offsets: Tensor  # [R + 1]
    owners: Tensor  # [P] indexes into `rows`
    ids: Tensor  # [P]
    slots: Tensor  # [P] see `Plan`

    def row_sums(self, values: Tensor) -> Tensor:
        """Deterministic, unlike `index_add`, and in float64 because the sum is sequential."""
        return torch.segment_reduce(values.double(), "sum", offsets=self.offsets, unsafe=True).to(values.dtype)


class Plan:
    """Sorts N rows into three kinds: restricted to their support, free (a support of one), and full-vocabulary.

    Results land in a table of M + N slots: one per member of the support, then one per row for a sampled token that
    is not among its row's members.
    """

    def __init__(
        self, tokens: Tensor, support: "Support | None", restricts: np.ndarray, vocabulary: int, device: torch.device
    ) -> None:
        self._support, self._device = support, device
        self._member_ids = np.zeros(0, dtype=np.int32) if support is None else support.ids.numpy()
        self.counts = np.zeros(len(tokens), dtype=np.int64) if support is None else support.counts.long().numpy()
        self._offsets = offsets_of(self.counts)
        self.num_members = len(self._member_ids)
        self.is_masked = restricts & (self.counts > 0)
        self.full_rows = np.flatnonzero(~self.is_masked)
        self.restricted_rows = np.flatnonzero(self.is_masked & (self.counts > 1))

        self._sampled_slots = self.num_members + np.arange(len(tokens))
        if self.num_members or tokens.device.type == "cpu":
            tokens = tokens.cpu()
            self._check_ranges(tokens.numpy(), vocabulary)
            self._find_sampled(tokens.numpy())
        self.sampled_slots, self.device_counts = to_device(np.stack([self._sampled_slots, self.counts]), device)
        self._slot_ids = torch.cat([to_device(self._member_ids, device).long(), to_device(tokens, device).long()])

    @cached_property
    def restricted(self) -> Picks:
        return self._picks(self.restricted_rows)

    @cached_property
    def full(self) -> Picks:
        return self._picks(self.full_rows)

    def restricted_id_counts(self) -> np.ndarray:
        """How many restricted rows hold each id, up to the largest id held."""
        return np.bincount(self._member_ids[np.repeat(self.is_masked & (self.counts > 1), self.counts)])

    def members(self, table: Tensor) -> Members | None:
        if self._support is None or not self.num_members:
            return None
        size, device, recorded = self.num_members, self._device, self._support.logprobs
        rows = torch.repeat_interleave(self.device_counts, output_size=size)
        return Members(
            rows=rows,
            ids=self._slot_ids[:size],
            logprobs=table[:size],
            sampler_logprobs=table.new_full((size,), torch.nan) if recorded is None else to_device(recorded, device),
            is_sampled=self._slot_ids[:size] == self._slot_ids[size:][rows],
            replayed=to_device(self.is_masked, device)[rows],
            has_sampler_logprobs=recorded is not None and not bool(recorded.isnan().any()),
        )

    def _picks(self, rows: np.ndarray) -> Picks:
        """The members of `rows`, each row followed by its sampled token if the members lack it."""
        counts = self.counts[rows]
        sizes = counts + (self._sampled_slots[rows] >= self.num_members)
        offsets = offsets_of(sizes)
        total = int(offsets[-1])
        columns = np.stack([rows, sizes, self._offsets[rows] - offsets[:-1], self._offsets[rows + 1]])
        device_rows, device_sizes, shifts, ends = to_device(columns, self._device)
        owners = torch.repeat_interleave(device_sizes, output_size=total)
        slots = torch.arange(total, device=self._device) + shifts[owners]
        if total > counts.sum():
            slots = torch.where(slots < ends[owners], slots, self.num_members + device_rows[owners])
        return Picks(device_rows, to_device(offsets, self._device), owners, self._slot_ids[slots], slots)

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
        missing = np.flatnonzero(self.is_masked & (self._sampled_slots >= self.num_members))
        if len(missing):
            row = missing[0]
            raise ReplayError(
                f"Sampled token {tokens[row]} in row {row} is not in its support of {self.counts[row]} ids, so it "
                "cannot have been drawn from it. Check that the support's rows line up with the tokens; if they are "
                "top-k heads, build the Support with replayed=False."
            )

    def _row_of(self, members: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._offsets, members, side="right") - 1
