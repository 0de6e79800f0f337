"""Top-k, top-p and min-p rebuilt from the trainer's logits, for rows whose mask was not recorded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.logprobs.sequences import SampledSequence, per_row
from replay.sampling import lowest_kept


@dataclass(frozen=True)
class Truncation:
    """Each row's filters, as host arrays. Build it with `for_sequences`.

    vLLM applies min-p, then top-k, then top-p to the renormalised remainder. SGLang measures all three on the whole
    distribution and intersects them. Either way the result is everything above one cut-off, so ties are all kept.
    """

    top_k: np.ndarray  # 0 is off
    top_p: np.ndarray
    min_p: np.ndarray
    from_sglang: np.ndarray

    @classmethod
    def for_sequences(cls, sequences: Iterable[SampledSequence | tuple[Any, ...]]) -> "Truncation | None":
        """Filters for all the sequences' rows, in order; `None` if no sequence was truncated."""
        listed = [SampledSequence(*sequence) for sequence in sequences]
        settings = [sequence.sampling for sequence in listed]
        if not any(sampling is not None and sampling.truncates for sampling in settings):
            return None
        return cls(
            top_k=per_row(listed, [0 if each is None else each.top_k or 0 for each in settings], np.int64),
            top_p=per_row(listed, [1.0 if each is None else each.top_p for each in settings], np.float64),
            min_p=per_row(listed, [0.0 if each is None else each.min_p for each in settings], np.float64),
            from_sglang=per_row(listed, [sequence.from_sglang for sequence in listed], np.bool_),
        )

    def __len__(self) -> int:
        return len(self.top_k)

    def __getitem__(self, rows: np.ndarray | slice) -> "Truncation":
        return Truncation(self.top_k[rows], self.top_p[rows], self.min_p[rows], self.from_sglang[rows])

    @property
    def active(self) -> bool:
        return bool(((self.top_k > 0) | (self.top_p < 1) | (self.min_p > 0)).any())

    def cutoffs(self, logits: Tensor) -> Tensor:
        """For tempered `logits [rows, V]`, a value per row that separates the kept logits from the dropped ones.

        It lies midway between the two, so that it still separates them when the logits are computed again in tiles of
        another shape and round differently.
        """
        kept = logits >= lowest_kept(logits, self.top_k, self.top_p, self.min_p, self.from_sglang)
        last_kept = logits.masked_fill(~kept, torch.inf).amin(1)
        first_dropped = logits.masked_fill(kept, -torch.inf).amax(1)
        midway = (last_kept + first_dropped) / 2
        return torch.where(midway < last_kept, midway, first_dropped)  # neighbouring floats have no value between them
