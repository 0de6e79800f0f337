"""The softmax over the whole vocabulary, one tile of logits at a time. Backward computes each tile again."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs.plan import Picks
from replay.logprobs.shaping import Shaping
from replay.logprobs.sources import Source, tile_elements, vocabulary_tiles
from replay.logprobs.tensors import LOWEST, spans, without_autocast
from replay.logprobs.truncation import Truncation


class FullScores(NamedTuple):
    logprobs: Tensor  # [P]
    entropy: Tensor  # [R]
    sizes: Tensor  # [R]
    rescued: Tensor  # [P]: picks that the rebuilt truncation would have dropped


@dataclass(frozen=True)
class FullSoftmax:
    """Scores `picks` under a softmax over their whole rows, or over what `truncation` leaves of those."""

    source_type: type[Source]
    picks: Picks
    shaping: Shaping
    truncation: Truncation | None

    def __call__(self, *inputs: Tensor | None) -> FullScores:
        return FullScores(*_FullSoftmax.apply(self, *inputs))

    def cutoffs(self, source: Source) -> Tensor | None:
        if self.truncation is None or not self.truncation.active:
            return None
        found = []
        step = max(8 * tile_elements(self.picks.rows.device) // source.vocabulary, 1)
        for span in spans(len(self.picks.rows), min(step, 512)):
            rows = self.picks.rows[span]
            logits = self.shaping.of_tile(source.whole_rows(span), rows, slice(0, source.vocabulary))
            scale = self.shaping.inverse_temperature[rows]
            found.append(self.truncation[span].cutoffs(logits * scale[:, None]))
        return torch.cat(found)

    def tiles(self, source: Source) -> list[slice]:
        return vocabulary_tiles(len(self.picks.rows), source.vocabulary, self.picks.rows.device)

    def locate(self, columns: slice) -> tuple[Tensor, Tensor]:
        """Each pick's flat index in a tile, and whether it is there at all. Selecting those that are would sync."""
        width, local = columns.stop - columns.start, self.picks.ids - columns.start
        return self.picks.owners * width + local.clamp(0, width - 1), (local >= 0) & (local < width)


class _FullSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: FullSoftmax, *inputs: Any) -> tuple[Tensor, ...]:
        picks, source = job.picks, job.source_type(job.picks.rows, *inputs)
        scale = job.shaping.inverse_temperature[picks.rows]
        cutoffs = job.cutoffs(source)
        moments = torch.stack([torch.full_like(scale, LOWEST), torch.zeros_like(scale), torch.zeros_like(scale)])
        picked = scale.new_full(picks.ids.shape, torch.nan)
        sizes = torch.full_like(picks.rows, source.vocabulary)
        for columns in job.tiles(source):
            logits = job.shaping.of_tile(source.tile(columns), picks.rows, columns).contiguous()
            index, inside = job.locate(columns)
            picked = torch.where(inside, logits.view(-1)[index], picked)
            if cutoffs is not None:
                sizes -= _truncate(logits, scale, cutoffs, index, inside).sum(1)
            update_moments(moments, logits, scale)

        peak, total, weighted = moments
        log_total = total.log()
        entropy = log_total - weighted / total
        logprobs = (picked - peak[picks.owners]) * scale[picks.owners] - log_total[picks.owners]
        rescued = torch.zeros_like(picks.ids, dtype=torch.bool)
        if cutoffs is not None:
            rescued = picked * scale[picks.owners] <= cutoffs[picks.owners]

        ctx.job = job
        ctx.save_for_backward(scale, cutoffs, peak, log_total, entropy, *inputs)
        ctx.mark_non_differentiable(sizes, rescued)
        ctx.set_materialize_grads(False)
        return logprobs, entropy, sizes, rescued

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_picks: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
        job: FullSoftmax = ctx.job
        scale, cutoffs, peak, log_total, entropy, *inputs = ctx.saved_tensors
        picks, source = job.picks, job.source_type(job.picks.rows, *inputs)
        grad_picks = scale.new_zeros(picks.ids.shape) if grad_picks is None else grad_picks * scale[picks.owners]
        # d/dz = p * (constant + slope * log p), and each pick adds its own upstream gradient.
        constant, slope = -picks.row_sums(grad_picks), None
        if grad_entropy is not None:
            slope = -grad_entropy * scale
            constant = constant + slope * entropy

        source.start_backward(ctx.needs_input_grad[1:])
        with without_autocast(scale.device):
            for columns in job.tiles(source):
                raw = source.tile(columns).requires_grad_(not job.shaping.is_identity)
                with torch.enable_grad():
                    shaped = job.shaping.of_tile(raw.clone() if raw.requires_grad else raw, picks.rows, columns)
                logits = shaped.detach().clone(memory_format=torch.contiguous_format) if raw.requires_grad else raw
                index, inside = job.locate(columns)
                if cutoffs is not None:
                    _truncate(logits, scale, cutoffs, index, inside)
                grad = softmax_gradient(logits, scale, peak, log_total, constant, slope)
                grad.view(-1).index_add_(0, index, torch.where(inside, grad_picks, 0.0))
                if raw.requires_grad:
                    (grad,) = torch.autograd.grad(shaped, raw, grad)
                source.add_gradient(columns, grad)
        return None, *source.gradients()


def _truncate(logits: Tensor, scale: Tensor, cutoffs: Tensor, index: Tensor, inside: Tensor) -> Tensor:
    """Drop, in place, what lies below each row's cut-off, except the picks. Returns what was dropped."""
    is_pick = torch.zeros_like(logits)
    is_pick.view(-1).index_add_(0, index, inside.to(logits.dtype))
    dropped = (logits * scale[:, None] <= cutoffs[:, None]) & (is_pick == 0)
    logits.masked_fill_(dropped, -torch.inf)
    return dropped


def update_moments(moments: Tensor, logits: Tensor, scale: Tensor) -> None:
    """Fold a tile into each row's running peak, sum of exp(s) and sum of s exp(s), with s = (logit - peak) * scale.

    Overwrites `logits`.
    """
    peak, total, weighted = moments
    new_peak = torch.maximum(peak, logits.amax(1))
    drop = (peak - new_peak) * scale
    shifted = logits.sub_(new_peak[:, None]).mul_(scale[:, None]).clamp_(min=LOWEST)
    exponentials = shifted.exp()
    weighted.copy_((weighted + drop * total) * drop.exp() + shifted.mul_(exponentials).sum(1))
    total.copy_(total * drop.exp() + exponentials.sum(1))
    peak.copy_(new_peak)


def softmax_gradient(
    logits: Tensor, scale: Tensor, peak: Tensor, log_total: Tensor, constant: Tensor, slope: Tensor | None
) -> Tensor:
    """`p * (constant + slope * log p)` for a tile. Overwrites `logits`."""
    logprobs = logits.sub_(peak[:, None]).mul_(scale[:, None]).sub_(log_total[:, None])
    if slope is None:
        return logprobs.exp_().mul_(constant[:, None])
    probabilities = logprobs.exp()
    return (
        logprobs.clamp_(min=LOWEST).mul_(probabilities).mul_(slope[:, None]).addcmul_(probabilities, constant[:, None])
    )
