"""The tokens that the sampler could have drawn at each position."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.values import brief, first, floats, integers, tensor, token_ids


@dataclass(frozen=True, eq=False, init=False)
class Support:
    """Ragged rows of token ids, one row per token, held on the host.

    Attributes:
        ids: [M] int32, the rows laid end to end. Order within a row means nothing.
        counts: [rows] int32 row lengths. An empty row was not recorded, and stands for the whole vocabulary.
        logprobs: [M] the sampler's logprob of each member (NaN where not recorded), or None.
        replayed: True for the exact set sampled from. False for top logprobs, which never restrict a softmax.
    """

    ids: Tensor
    counts: Tensor
    logprobs: Tensor | None
    replayed: bool

    def __init__(self, ids: Any, counts: Any, logprobs: Any = None, replayed: bool = True) -> None:
        ids, counts = token_ids(ids, "The support"), integers(counts, "The support's counts")
        if ((counts < 0) | (counts > len(ids))).any() or counts.sum() != len(ids):
            raise ReplayError(
                f"The support has {len(ids)} ids, but its counts {brief(counts[:8].tolist())} add up to "
                f"{counts.sum()}. Counts are row lengths, not offsets."
            )
        if logprobs is not None:
            logprobs = tensor(floats(logprobs, "The support's logprobs"))
            if len(logprobs) != len(ids):
                raise ReplayError(f"The support has {len(ids)} ids but {len(logprobs)} logprobs.")
        if not isinstance(replayed, bool | np.bool_):
            raise ReplayError(
                f"replayed must be True (the set sampled from) or False (top logprobs), not {brief(replayed)}."
            )
        keys = member_rows(counts.astype(np.int64)) << 32 | ids
        if (keys[1:] < keys[:-1]).any():  # Wide rows mostly come in order.
            keys.sort()
        if (repeated := keys[1:][keys[1:] == keys[:-1]]).size:
            row, token = divmod(int(repeated[0]), 2**32)
            raise ReplayError(f"Row {row} of the support holds token {token} twice; a row is a set of distinct ids.")
        ids, counts = tensor(ids.astype(np.int32)), tensor(counts.astype(np.int32))
        vars(self).update(ids=ids, counts=counts, logprobs=logprobs, replayed=bool(replayed))

    @classmethod
    def from_rows(cls, rows: Iterable[Any], logprobs: Iterable[Any] | None = None, replayed: bool = True) -> "Support":
        """From one list, array or tensor of ids per token, and optionally of logprobs in the same layout."""
        ids, counts = _flatten_rows(rows, "The support")
        if logprobs is None:
            return cls(ids, counts, None, replayed)
        values, value_counts = _flatten_rows(logprobs, "The support's logprobs")
        if value_counts != counts:
            raise ReplayError("The support's logprobs must have the same row lengths as its ids.")
        return cls(ids, counts, values, replayed)

    @classmethod
    def empty(cls, rows: int) -> "Support":
        """Rows that were not recorded."""
        return cls._of_valid(torch.zeros(0, dtype=torch.int32), torch.zeros(rows, dtype=torch.int32), None, True)

    @classmethod
    def concat(cls, supports: Iterable["Support"]) -> "Support":
        """The rows of each in turn. The result is `replayed` only if every part that has members is."""
        parts = [cls.empty(0), *supports]
        logprobs = None
        if any(part.logprobs is not None for part in parts):
            logprobs = torch.cat([first(part.logprobs, torch.full(part.ids.shape, torch.nan)) for part in parts])
        replayed = all(part.replayed for part in parts if len(part.ids))
        ids, counts = torch.cat([part.ids for part in parts]), torch.cat([part.counts for part in parts])
        return cls._of_valid(ids, counts, logprobs, replayed)

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, rows: slice) -> "Support":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("A Support takes a slice of consecutive rows, such as support[2:5].")
        start = int(self.counts[: rows.indices(len(self))[0]].sum())
        members = slice(start, start + int(self.counts[rows].sum()))
        # Copies, because a view would keep the whole support alive and be serialised with it.
        logprobs = None if self.logprobs is None else self.logprobs[members].clone()
        return self._of_valid(self.ids[members].clone(), self.counts[rows].clone(), logprobs, self.replayed)

    def __repr__(self) -> str:
        known = self.logprobs is not None
        return f"Support(rows={len(self)}, members={len(self.ids)}, logprobs={known}, replayed={self.replayed})"

    @classmethod
    def _of_valid(cls, ids: Tensor, counts: Tensor, logprobs: Tensor | None, replayed: bool) -> "Support":
        """Build one from parts of valid supports, without the checks, which would cost a sort per micro-batch."""
        support = object.__new__(cls)
        vars(support).update(ids=ids, counts=counts, logprobs=logprobs, replayed=replayed)
        return support


def is_replayed(support: Support | None) -> TypeGuard[Support]:
    """Whether `support` holds the sets that were sampled from, and not only top logprobs."""
    return support is not None and support.replayed


def _flatten_rows(rows: Any, name: str) -> tuple[Any, list[int]]:
    """The rows end to end, and their lengths."""
    try:
        rows = list(rows)
        counts = list(map(len, rows))
        if rows and isinstance(rows[0], Tensor):
            return torch.cat([torch.as_tensor(row).cpu() for row in rows if len(row)] or rows[:1]), counts
        if not set(map(type, rows)) & {str, bytes, dict}:
            return list(chain.from_iterable(rows)), counts
    except TypeError:
        pass
    raise ReplayError(f"{name} must be a list with one list per token, not {brief(rows)}.")


def member_rows(counts: np.ndarray) -> np.ndarray:
    """[M] the row that each member belongs to."""
    return np.repeat(np.arange(len(counts)), counts)


def check_holds_sampled(support: Support, completion: np.ndarray) -> None:
    counts = support.counts.numpy()
    lacking = counts > 0
    lacking[member_rows(counts)[support.ids.numpy() == np.repeat(completion, counts)]] = False
    if lacking.any():
        row = lacking.argmax()
        raise ReplayError(
            f"Completion token {row} (id {completion[row]}) is outside its recorded support, so the rows do not belong "
            "to these tokens. If they are top logprobs rather than the set sampled from, set replayed=False."
        )
