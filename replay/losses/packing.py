"""Packed tensors, laid out as the rows that the losses work on, and back."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts.tensors import sequence_bounds
from replay.transfer import to_device

if TYPE_CHECKING:
    from replay.logprobs import Members

PER_SEQUENCE = ("advantages", "staleness", "route_drift")


class Packing:
    """Where each token of an [N] or [1, N] tensor lies in [B, C], with one sequence to a row.

    It is worked out on the host, so `cu_seqlens` on a device costs one wait. Without `cu_seqlens`, nothing is packed
    and every method returns what it was given.
    """

    def __init__(self, cu_seqlens: Any, mask: Tensor) -> None:
        self._is_packed = cu_seqlens is not None
        if not self._is_packed:
            return
        if not isinstance(mask, Tensor) or mask.shape not in ((mask.numel(),), (1, mask.numel())):
            found = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
            raise ReplayError(f"With cu_seqlens, the mask must be a tensor [N] or [1, N], but it {found}.")
        bounds = sequence_bounds(cu_seqlens, mask.flatten())
        lengths = np.diff(bounds)
        self._packed_shape, self._shape = torch.Size(mask.shape), (len(lengths), int(lengths.max(initial=0)))
        shifts = np.arange(len(lengths)) * self._shape[1] - bounds[:-1]
        self._slots = to_device(np.arange(bounds[-1]) + shifts.repeat(lengths), mask.device)

    def rows(self, **tensors: Any) -> list[Any]:
        """Each as [B, C], with its gradient. None, and one value for each sequence, stay as they are."""
        return [self._as_rows(name, values) for name, values in tensors.items()]

    def members(self, members: "Members | None") -> "Members | None":
        """The members of packed tokens, as `token_logprobs` returns them."""
        # Those that `score` made belong to rows already, and `policy_loss` checks their shape.
        if not self._is_packed or members is None or getattr(members, "shape", ()) is not None:
            return members
        kept = slice(None) if len(self._slots) == self._packed_shape.numel() else members.rows < len(self._slots)
        parts: dict[str, Any] = {name: part[kept] for name, part in vars(members).items() if isinstance(part, Tensor)}
        parts["rows"] = self._slots[parts["rows"]]
        return replace(members, **parts)

    def pack(self, *tensors: Tensor) -> list[Tensor]:
        return [self._as_packed(rows) if self._is_packed else rows for rows in tensors]

    def _as_packed(self, rows: Tensor) -> Tensor:
        packed = rows.new_zeros(self._packed_shape.numel())
        packed[: len(self._slots)] = rows.flatten()[self._slots]
        return packed.view(self._packed_shape)

    def _as_rows(self, name: str, values: Any) -> Any:
        if not (self._is_packed and isinstance(values, Tensor)):
            return values
        sequences, width = self._shape
        if values.shape == self._packed_shape:
            tokens, slots = values.flatten()[: len(self._slots)], self._slots.to(values.device)
            return values.new_zeros(sequences * width).index_copy(0, slots, tokens).view(self._shape)
        if name in PER_SEQUENCE and values.shape in ((sequences,), (sequences, 1)):
            return values
        raise ReplayError(
            f"{name} has shape {list(values.shape)}, but the packed mask has {list(self._packed_shape)}, "
            f"and cu_seqlens holds {sequences} sequences."
        )
