"""The softmax over the whole vocabulary, one tile of logits at a time."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.logprobs.plan import Picks
from replay.logprobs.shaping import Shaping
from replay.logprobs.sources import LinearHead, Source, spread, tile_elements, tile_width
from replay.logprobs.tensors import LOWEST, spans, without_autocast
from replay.logprobs.tiles import GradientTerms, locate
from replay.logprobs.truncation import Truncation


class FullScores(NamedTuple):
    logprobs: Tensor  # [P]
    entropy: Tensor  # [R]
    sizes: Tensor  # [R]
    rescued: Tensor  # [P]: picks that the rebuilt truncation would have dropped


@dataclass(frozen=True)
class FullSoftmax:
    """Scores `picks` under a softmax over their whole rows, or over what `truncation` leaves of those.

    Backward computes each tile again, unless the head is frozen and each row has one pick and no entropy gradient.
    Then a row's gradient is its upstream gradient times a vector that forward can sum while it has the tile, which
    saves one matrix product in three.
    """

    source_type: type[Source]
    picks: Picks
    shaping: Shaping
    truncation: Truncation | None
    entropy_grad: bool
    tile_math: ModuleType  # `tiles` or `kernels.tiles`

    def __call__(self, *inputs: Tensor | None) -> FullScores:
        wanted = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in inputs]
        one_pass = wanted == [True, False, False] and len(self.picks.ids) == len(self.picks.rows)
        return FullScores(*_FullSoftmax.apply(self, one_pass and not self.entropy_grad, *inputs))


class _Sweep:
    """One pass over the tiles of a source."""

    def __init__(self, job: FullSoftmax, inputs: tuple[Any, ...]) -> None:
        self.job, self.picks, self.source = job, job.picks, job.source_type(job.picks.rows, *inputs)
        self.scale = job.shaping.inverse_temperature[job.picks.rows]
        self.tiles = spans(self.source.vocabulary, tile_width(len(self.scale), self.scale.device))

    def cutoffs(self) -> Tensor | None:
        """A cut-off depends on a whole row, so this is a pass of its own, a few rows at a time."""
        truncation, vocabulary = self.job.truncation, self.source.vocabulary
        if truncation is None or not truncation.active:
            return None
        found = []
        for span in spans(len(self.scale), min(max(4 * tile_elements(self.scale.device) // vocabulary, 1), 512)):
            logits = self.job.shaping.of_tile(self.source.whole_rows(span), self.picks.rows[span], slice(0, vocabulary))
            found.append(truncation[span].cutoffs(logits * self.scale[span, None]))
        return torch.cat(found)

    def read(self, columns: slice, cutoffs: Tensor | None, differentiable: bool) -> "_Tile":
        raw = self.source.tile(columns).detach()
        if differentiable and not self.job.shaping.is_identity:
            raw = raw.to(self.scale.dtype).requires_grad_()
        with torch.enable_grad():
            shaped = self.job.shaping.of_tile(raw, self.picks.rows, columns)
        logits = shaped.detach()
        if cutoffs is None:
            return _Tile(columns, raw, shaped, logits, None)
        local, inside = locate(self.picks, columns)
        is_pick = self.scale.new_zeros(logits.numel())
        is_pick.index_add_(0, self.picks.owners * logits.shape[1] + local, inside.to(is_pick.dtype))
        dropped = (logits * self.scale[:, None] <= cutoffs[:, None]) & (is_pick.view(logits.shape) == 0)
        return _Tile(columns, raw, shaped, logits.masked_fill(dropped, -torch.inf), dropped.sum(1))

    def gradient(self, tile: "_Tile", terms: GradientTerms) -> Tensor:
        """With respect to the tile as the source gave it."""
        dtype = tile.shaped.dtype if tile.raw.requires_grad else self.source.gradient_dtype
        grad = self.job.tile_math.tile_gradient(tile.logits, tile.columns, self.picks, terms, dtype)
        return torch.autograd.grad(tile.shaped, tile.raw, grad)[0] if tile.raw.requires_grad else grad

    def add_unpicked(self, unpicked: Tensor, tile: "_Tile", old_peak: Tensor, peak: Tensor) -> None:
        """Keep `unpicked [R, D]` the gradient of the sum of exp(s) over every logit but the pick, per unit of scale.

        Leaving the pick out avoids a cancellation when its probability is near 1.
        """
        assert isinstance(self.source, LinearHead)
        zeros = torch.zeros_like(peak)
        terms = GradientTerms(self.scale, peak, zeros, torch.ones_like(peak), None, zeros)
        unpicked.mul_(((old_peak - peak) * self.scale).exp()[:, None])
        self.source.add_weighted_rows(unpicked, tile.columns, self.gradient(tile, terms))

    def picked_gradient(self, grad_picks: Tensor) -> Tensor:
        """`[R, D]`: the gradient that flows through each row's one pick."""
        assert isinstance(self.source, LinearHead)
        head, ids = self.source, self.picks.ids
        weight = head.weight.index_select(0, ids).to(head.dtype)
        if not self.job.shaping.is_identity:
            raw = (head.states * weight).sum(1) + (0 if head.bias is None else head.bias[ids])
            with torch.enable_grad():
                shaped = self.job.shaping.of_picks(raw.requires_grad_(), self.picks)
            (grad_picks,) = torch.autograd.grad(shaped, raw, grad_picks)
        return weight.mul_(grad_picks[:, None])


class _Tile(NamedTuple):
    columns: slice
    raw: Tensor
    shaped: Tensor  # has a graph back to `raw` if that requires grad
    logits: Tensor  # shaped and truncated
    num_dropped: Tensor | None


class _FullSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: FullSoftmax, one_pass: bool, *inputs: Any) -> tuple[Tensor, ...]:
        sweep = _Sweep(job, inputs)
        picks, scale, cutoffs = job.picks, sweep.scale, sweep.cutoffs()
        moments = torch.stack([torch.full_like(scale, LOWEST), torch.zeros_like(scale), torch.zeros_like(scale)])
        picked = scale.new_full(picks.ids.shape, torch.nan)
        sizes = torch.full_like(picks.rows, sweep.source.vocabulary)
        unpicked = scale.new_zeros(len(scale), inputs[0].shape[1]) if one_pass else None
        for columns in sweep.tiles:
            tile, old_peak = sweep.read(columns, cutoffs, differentiable=one_pass), moments[0].clone()
            job.tile_math.fold_tile(tile.logits, columns, picks, scale, moments, picked)
            if tile.num_dropped is not None:
                sizes -= tile.num_dropped
            if unpicked is not None:
                sweep.add_unpicked(unpicked, tile, old_peak, moments[0])

        peak, total, weighted = moments
        log_total = total.log()
        entropy = log_total - weighted / total
        logprobs = (picked - peak[picks.owners]) * scale[picks.owners] - log_total[picks.owners]
        rescued = torch.zeros_like(picks.ids, dtype=torch.bool)
        if cutoffs is not None:
            rescued = picked * scale[picks.owners] <= cutoffs[picks.owners]

        ctx.job = job
        ctx.save_for_backward(unpicked, cutoffs, peak, log_total, entropy, logprobs, *inputs)
        ctx.mark_non_differentiable(sizes, rescued, *([] if job.entropy_grad else [entropy]))
        ctx.set_materialize_grads(False)
        return logprobs, entropy, sizes, rescued

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
        unpicked, cutoffs, peak, log_total, entropy, logprobs, *inputs = ctx.saved_tensors
        with without_autocast(peak.device):
            sweep = _Sweep(ctx.job, tuple(inputs))
            terms = _gradient_terms(sweep, peak, log_total, entropy, logprobs, grad_logprobs, grad_entropy)
            if unpicked is not None:
                grad = sweep.picked_gradient(terms.of_picks)
                grad.addcmul_(unpicked, (terms.constant * (-log_total).exp())[:, None])
                return None, None, spread(grad, sweep.picks.rows, inputs[0]), None, None
            sweep.source.start_backward(ctx.needs_input_grad[2:])
            for columns in sweep.tiles:
                grad = sweep.gradient(sweep.read(columns, cutoffs, differentiable=True), terms)
                sweep.source.add_gradient(columns, grad)
            return None, None, *sweep.source.gradients()


def _gradient_terms(
    sweep: _Sweep,
    peak: Tensor,
    log_total: Tensor,
    entropy: Tensor,
    logprobs: Tensor,
    grad_logprobs: Tensor | None,
    grad_entropy: Tensor | None,
) -> GradientTerms:
    owners, scale = sweep.picks.owners, sweep.scale
    of_picks = torch.zeros_like(logprobs) if grad_logprobs is None else grad_logprobs * scale[owners]
    constant, slope = -sweep.picks.row_sums(of_picks), None
    if grad_entropy is not None:
        slope = -grad_entropy * scale
        constant = constant + slope * entropy
        of_picks = of_picks + logprobs.exp() * logprobs.clamp(min=LOWEST) * slope[owners]
    return GradientTerms(scale, peak, log_total, constant, slope, of_picks + logprobs.exp() * constant[owners])
