"""The softmax's work on one tile of logits, in plain torch. `kernels` has the last two functions in Triton.

With s = (logit - peak) * scale, a row's moments are its peak, the sum of exp(s) and the sum of s exp(s).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from replay.logprobs.plan import Picks

# Stands in for a logprob of -inf wherever it is multiplied by its probability of zero.
LOWEST = -1e30


class GradientTerms(NamedTuple):
    """A logit's gradient is `p * (constant + slope * log p)`, where `log p = (logit - peak) * scale - log_total`.

    A pick's gradient is given outright, as `of_picks [P]`. The other fields are `[R]`.
    """

    scale: Tensor
    peak: Tensor
    log_total: Tensor
    constant: Tensor
    slope: Tensor | None
    of_picks: Tensor


def locate(picks: Picks, columns: slice) -> Tensor:
    """Each pick's index in a flattened tile, or the tile's size if it lies elsewhere. Dropping those would sync."""
    width = columns.stop - columns.start
    places = (picks.ids - columns.start).add_(picks.owners, alpha=width)
    return places.masked_fill_((picks.ids < columns.start) | (picks.ids >= columns.stop), len(picks.rows) * width)


def read_picks(logits: Tensor, columns: slice, picks: Picks, picked: Tensor) -> None:
    """Copy the picks that the contiguous tile `logits` holds into `picked [P]`."""
    places, size = locate(picks, columns), logits.numel()
    inside = places < size
    torch.where(inside, logits.view(-1).index_select(0, places.clamp_(max=size - 1)), picked, out=picked)


def write_picks(values: Tensor, columns: slice, picks: Picks) -> Tensor:
    """A tile of zeros, with `values [P]` at the picks that it holds."""
    flat = values.new_zeros(len(picks.rows) * (columns.stop - columns.start) + 1)
    return flat.scatter_(0, locate(picks, columns), values)[:-1].view(len(picks.rows), -1)


def fold_tile(logits: Tensor, columns: slice, picks: Picks, scale: Tensor, moments: Tensor, picked: Tensor) -> None:
    """Add `logits [R, columns]` to `moments [3, R]`, and copy the picks that it holds into `picked [P]`."""
    shifted = scale.new_empty(logits.shape).copy_(logits)
    read_picks(shifted, columns, picks, picked)

    peak, total, weighted = moments
    new_peak = torch.maximum(peak, shifted.amax(1))
    drop = (peak - new_peak) * scale
    shifted.sub_(new_peak[:, None]).mul_(scale[:, None]).clamp_(min=LOWEST)
    exponentials = shifted.exp()
    weighted.copy_((weighted + drop * total) * drop.exp() + shifted.mul_(exponentials).sum(1))
    total.copy_(total * drop.exp() + exponentials.sum(1))
    peak.copy_(new_peak)


def tile_gradient(logits: Tensor, columns: slice, picks: Picks, terms: GradientTerms, dtype: torch.dtype) -> Tensor:
    # One spare element at the end takes the writes of the picks that lie in other tiles.
    flat = terms.scale.new_empty(logits.numel() + 1)
    grad = flat[:-1].view(logits.shape).copy_(logits)
    grad.sub_(terms.peak[:, None]).mul_(terms.scale[:, None]).sub_(terms.log_total[:, None])
    if terms.slope is None:
        grad.exp_().mul_(terms.constant[:, None])
    else:
        probabilities = grad.exp()
        grad.clamp_(min=LOWEST).mul_(probabilities).mul_(terms.slope[:, None])
        grad.addcmul_(probabilities, terms.constant[:, None])
    flat.scatter_(0, locate(picks, columns), terms.of_picks)
    return grad.to(dtype)
