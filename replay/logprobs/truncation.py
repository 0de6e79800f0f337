"""Top-k, top-p and min-p rebuilt from the trainer's logits, for rows whose mask was not recorded."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.logprobs.sequences import SampledSequence, per_row
from replay.logprobs.tensors import to_device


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
        vocabulary = logits.shape[1]
        top_k = np.where(self.top_k > 0, np.minimum(self.top_k, vocabulary), vocabulary)
        needs_ranks = (self.top_k > 0) | (self.top_p < 1)
        ranked = logits.topk(int(top_k[needs_ranks].max(initial=1)), dim=1).values

        def column(values: np.ndarray) -> Tensor:
            return to_device(values, logits.device)[:, None]

        peak = ranked[:, :1]
        kth = ranked.gather(1, column(np.minimum(top_k, ranked.shape[1]) - 1))
        lowest = torch.where(column(self.top_k > 0), kth, -torch.inf)
        lowest = torch.maximum(lowest, peak + column(self.min_p).log().to(logits.dtype))

        in_base = (logits >= lowest) | column(self.from_sglang)
        base_mass = (logits - peak).exp_().mul_(in_base).sum(1, keepdim=True)
        mass = ((ranked - peak).exp() / base_mass).cumsum(1, dtype=torch.float64)
        top_p = column(self.top_p)
        # The engines differ only when the mass before a token equals top-p exactly: SGLang keeps that token.
        last_rank = torch.where(column(self.from_sglang), mass <= top_p, mass < top_p).sum(1, keepdim=True)
        nucleus_edge = ranked.gather(1, last_rank.clamp(max=ranked.shape[1] - 1))
        lowest = torch.where(top_p < 1, torch.maximum(lowest, nucleus_edge), lowest)

        kept = logits >= lowest
        last_kept = logits.masked_fill(~kept, torch.inf).amin(1)
        first_dropped = logits.masked_fill(kept, -torch.inf).amax(1)
        midway = (last_kept + first_dropped) / 2
        return torch.where(midway < last_kept, midway, first_dropped)  # neighbouring floats have no value between them
