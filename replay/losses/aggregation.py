"""From per-token losses to one number, with denominators that count the whole optimiser step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


@dataclass(frozen=True)
class Totals:
    """Counts over one optimiser step, as 0-d tensors. `totals` builds it."""

    tokens: Tensor  # in the denominator
    sequences: Tensor  # with at least one of those tokens
    ranks: int = 1  # that the gradients will be averaged over
    weight_sum: Tensor | None = None  # over `weight_count`, the mean importance weight; None without a pre-pass
    weight_count: Tensor | None = None
    cutoffs: Mapping[str, Tensor] = field(default_factory=dict)  # of the parts that rank the step, by name


def count(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and non-empty sequences."""
    return lengths.long().sum(), (lengths > 0).sum()


def aggregate(sums: Tensor, lengths: Tensor, step: Totals, mode: Aggregation, max_length: float) -> Tensor:
    """This micro-batch's share of the step's loss, from each sequence's summed loss and token count."""
    if mode == "token-sum":
        return sums.sum()
    if mode == "token-mean":
        return sums.sum() / step.tokens.clamp(min=1)
    if mode == "seq-mean-token-mean":
        sums = sums / lengths.clamp(min=1)
    elif mode == "seq-mean-token-sum-norm":
        sums = sums / max_length
    return sums.sum() / step.sequences.clamp(min=1)
