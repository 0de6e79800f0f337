"""From per-token losses to one number, with denominators that count the whole optimiser step."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from replay.distributed import sum_over_ranks, world_size
from replay.errors import ReplayError

if TYPE_CHECKING:
    from replay.losses.correction import Correction

Aggregation = Literal["token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")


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


def totals(masks: "Tensor | Iterable[Tensor | Correction]", *, group: "dist.ProcessGroup | None" = None) -> Totals:
    """Count one optimiser step over its micro-batches and ranks. Every rank must call this, even with no masks.

    Pass the result to each `policy_loss` of the step and add up their gradients. The losses are already scaled for
    the averaging that DDP and FSDP do, so nothing may divide them again.

    Args:
        masks: This rank's [B, C] masks, one per micro-batch. A recipe that `needs_prepass` takes what `correct`
            returns for each micro-batch instead.
        group: The ranks that average their gradients. All of them by default.
    """
    parts = [_local(part) for part in ([masks] if isinstance(masks, Tensor) else masks)]
    measured = all(part.weight_sum is not None for part in parts)
    sums = torch.stack([_as_vector(part) for part in parts]).sum(0) if parts else torch.zeros(4, dtype=torch.float64)
    ranks = world_size(group)
    tokens, sequences, weight_sum, weight_count = sum_over_ranks(sums, group)
    if not measured:
        return Totals(tokens.long(), sequences.long(), ranks)
    return Totals(tokens.long(), sequences.long(), ranks, weight_sum, weight_count)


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


def _local(part: "Tensor | Correction") -> Totals:
    if isinstance(part, Tensor) and part.ndim == 2:
        return Totals(*count(part.bool().sum(1)))
    counts = getattr(part, "counts", None)
    if not isinstance(counts, Totals):
        found = f"shape {list(part.shape)}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
        raise ReplayError(f"totals takes one [B, C] mask (or one result of correct) per micro-batch, but got {found}.")
    return counts


def _as_vector(part: Totals) -> Tensor:
    values = (part.tokens, part.sequences, part.weight_sum, part.weight_count)
    return torch.stack([(torch.zeros_like(part.tokens) if value is None else value).double() for value in values])
