"""From per-token losses to one number, with denominators that count the whole optimiser step."""

from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
AGGREGATIONS = get_args(Aggregation)


@dataclass(frozen=True)
class Totals:
    """Counts over one optimiser step, as 0-d tensors. `totals` builds it.

    Attributes:
        tokens: Tokens in the denominator.
        sequences: Sequences with at least one of them.
        ranks: How many ranks the gradients will be averaged over.
        weight_sum: With `weight_count`, the mean importance weight. None unless a pre-pass measured it.
    """

    tokens: Tensor
    sequences: Tensor
    ranks: int = 1
    weight_sum: Tensor | None = None
    weight_count: Tensor | None = None


def count(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens and non-empty sequences."""
    return lengths.long().sum(), (lengths > 0).sum()


def aggregate(sums: Tensor, lengths: Tensor, step: Totals, mode: Aggregation, max_length: int) -> Tensor:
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
