"""The softmax over the whole vocabulary, one tile of logits at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from replay.errors import warn_once
from replay.logprobs.plan import Picks
from replay.logprobs.shaping import Shaping, Truncation
from replay.logprobs.sources import ALL, ProjectedLogits, Source, spans, spread, tile_elements, tile_width
from replay.logprobs.tiles import LOWEST, GradientTerms, write_picks
from replay.precision import without_autocast

# Under a hint, rows go in blocks whose logits are kept. Six blocks hold under a tenth of a plain softmax's memory.
MOST_BLOCKS = 6
# In a smaller block, the hint and its check would cost a GPU more than the product that they save.
FEWEST_TILES_PER_BLOCK = 3

# From some picks and their logprobs, to the gradient that those logprobs will get.
Foresee = Callable[[Picks, Tensor], Tensor]


class FullScores(NamedTuple):
    logprobs: Tensor  # [P]
    entropy: Tensor  # [R], like the rest
    sizes: Tensor
    rescued: Tensor  # [P]: picks that the rebuilt truncation would have dropped
    peak: Tensor
    log_total: Tensor


@dataclass(frozen=True)
class FullSoftmax:
    """Scores `picks` under a softmax over their whole rows, or over what `truncation` leaves of those.

    Backward computes each tile again. Without an entropy gradient, two cases save that matrix product:

    - The head is frozen and each row has one pick. A row's gradient is then its upstream gradient times a vector that
      forward can sum while it has the tile.
    - `foresee` tells the upstream gradient. Forward then forms the gradients, and backward only checks it.
    """

    source_type: type[Source]
    picks: Picks
    shaping: Shaping
    truncation: Truncation | None
    entropy_grad: bool
    tile_math: ModuleType  # `tiles` or `kernels`
    foresee: Foresee | None

    def __call__(self, *inputs: Tensor | None) -> FullScores:
        may_form_early = torch.is_grad_enabled() and not self.entropy_grad
        early = [may_form_early and tensor is not None and tensor.requires_grad for tensor in inputs]
        return FullScores(*_FullSoftmax.apply(self, early, *inputs))

    def cutoffs(self, source: Source) -> Tensor | None:
        """The truncation's cut-offs `[R]`. Each depends on a whole row, so this is a pass of its own."""
        if self.truncation is None or not self.truncation.active:
            return None
        found, rows, columns = [], self.picks.rows, slice(0, source.vocabulary)
        for span in spans(len(rows), min(max(4 * tile_elements(rows.device) // source.vocabulary, 1), 512)):
            logits = self.shaping.of_tile(source.tile(columns, span), rows[span], columns)
            found.append(self.truncation[span].cutoffs(logits * self.shaping.inverse_temperature[rows[span], None]))
        return torch.cat(found)


class _FullSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: FullSoftmax, early: list[bool], *inputs: Any) -> tuple[Tensor, ...]:
        """`early` says which inputs' gradients may be formed here."""
        source, rows = job.source_type(job.picks.rows, *inputs), len(job.picks.rows)
        cutoffs, unpicked, ctx.job, ctx.foreseen = job.cutoffs(source), None, job, None
        blocks = rows * source.vocabulary // (FEWEST_TILES_PER_BLOCK * tile_elements(job.picks.rows.device))
        if early == [True, False, False] and len(job.picks.ids) == rows:
            unpicked = inputs[0].new_zeros(rows, inputs[0].shape[1], dtype=source.dtype)
        if unpicked is None and job.foresee is not None and any(early) and blocks:
            source.start_backward(early)
            step = -(-rows // min(blocks, MOST_BLOCKS))
            parts = [_Sweep(job, source, cutoffs, block).both_ways(job.foresee) for block in spans(rows, step)]
            foreseen, *fields = map(torch.cat, zip(*parts, strict=True))
            scores, ctx.foreseen = FullScores(*fields), (foreseen, source.gradients())
        else:
            sweep = _Sweep(job, source, cutoffs)
            scores = sweep.forward(sweep.raw_tiles(), unpicked)
        ctx.save_for_backward(unpicked, cutoffs, *scores, *inputs)
        ctx.mark_non_differentiable(*scores[2 if job.entropy_grad else 1 :])
        ctx.set_materialize_grads(False)
        return tuple(scores)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: Any) -> tuple[Any, ...]:
        unpicked, cutoffs, *saved = ctx.saved_tensors
        scores, inputs = FullScores(*saved[: len(FullScores._fields)]), saved[len(FullScores._fields) :]
        grad_logprobs = torch.zeros_like(scores.logprobs) if grad_logprobs is None else grad_logprobs
        if ctx.foreseen is not None:
            # The gradients are given away, so a second backward pass computes its own.
            (foreseen, gradients), ctx.foreseen = ctx.foreseen, None
            if torch.allclose(grad_logprobs, foreseen, rtol=64 * torch.finfo(foreseen.dtype).eps, atol=0):
                return None, None, *gradients
            del gradients
            warn_once(
                "`loss_hint` did not foresee the loss's gradient, so the head's gradient was computed again, which is "
                "slower than giving no hint. Hint the very loss that you call backward on, and only a per-token one."
            )
        with without_autocast(grad_logprobs.device):
            source = ctx.job.source_type(ctx.job.picks.rows, *inputs)
            sweep = _Sweep(ctx.job, source, cutoffs)
            terms = sweep.gradient_terms(scores, grad_logprobs, grad_entropy)
            if unpicked is not None:
                return None, None, sweep.frozen_head_gradient(unpicked, terms), None, None
            source.start_backward(ctx.needs_input_grad[2:])
            sweep.backward(sweep.raw_tiles(), terms)
            return None, None, *source.gradients()


class _Tile(NamedTuple):
    columns: slice
    raw: Tensor
    shaped: Tensor  # has a graph back to `raw` if that requires grad
    logits: Tensor  # shaped and truncated
    num_dropped: Tensor | int


class _Sweep:
    """Passes over the tiles of a source: over all its rows, or over one block of them."""

    def __init__(self, job: FullSoftmax, source: Source, cutoffs: Tensor | None, rows: slice = ALL) -> None:
        self.job, self.source, self.rows = job, source, rows
        self.picks = job.picks if rows == ALL else job.picks.block(rows)
        self.cutoffs = None if cutoffs is None else cutoffs[rows]
        self.scale = job.shaping.inverse_temperature[self.picks.rows]

    def raw_tiles(self) -> Iterator[tuple[slice, Tensor]]:
        for columns in spans(self.source.vocabulary, tile_width(len(self.scale), self.scale.device)):
            yield columns, self.source.tile(columns, self.rows)

    def forward(self, raw_tiles: Iterable[tuple[slice, Tensor]], unpicked: Tensor | None = None) -> FullScores:
        picks, scale = self.picks, self.scale
        moments = torch.stack([torch.full_like(scale, LOWEST), torch.zeros_like(scale), torch.zeros_like(scale)])
        picked = scale.new_full(picks.ids.shape, torch.nan)
        sizes = torch.full_like(picks.rows, self.source.vocabulary)
        for columns, raw in raw_tiles:
            tile, old_peak = self._shape(columns, raw, differentiable=unpicked is not None), moments[0].clone()
            self.job.tile_math.fold_tile(tile.logits, columns, picks, scale, moments, picked)
            sizes -= tile.num_dropped
            if unpicked is not None:
                self._add_unpicked(unpicked, tile, old_peak, moments[0])

        peak, total, weighted = moments
        log_total = total.log()
        logprobs = (picked - picks.per_pick(peak)) * picks.per_pick(scale) - picks.per_pick(log_total)
        rescued = torch.zeros_like(picks.ids, dtype=torch.bool)
        if self.cutoffs is not None:
            rescued = picked * picks.per_pick(scale) <= picks.per_pick(self.cutoffs)
        return FullScores(logprobs, log_total - weighted / total, sizes, rescued, peak.clone(), log_total)

    def backward(self, raw_tiles: Iterable[tuple[slice, Tensor]], terms: GradientTerms) -> None:
        for columns, raw in raw_tiles:
            grad = self._gradient(self._shape(columns, raw, differentiable=True), terms)
            self.source.add_gradient(columns, grad, self.rows)

    def both_ways(self, foresee: Foresee) -> tuple[Tensor, ...]:
        """Run forward and backward on the same tiles. Returns the foreseen gradient, then the scores."""
        raw_tiles = list(self.raw_tiles())
        scores = self.forward(raw_tiles)
        foreseen = foresee(self.picks, scores.logprobs)
        self.backward(raw_tiles, self.gradient_terms(scores, foreseen, None))
        return foreseen, *scores

    def gradient_terms(self, scores: FullScores, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> GradientTerms:
        picks, probabilities = self.picks, scores.logprobs.exp()
        of_picks = grad_logprobs * picks.per_pick(self.scale)
        constant, slope = -picks.row_sums(of_picks), None
        if grad_entropy is not None:
            slope = -grad_entropy * self.scale
            constant += slope * scores.entropy
            of_picks += probabilities * scores.logprobs.clamp(min=LOWEST) * picks.per_pick(slope)
        of_picks += probabilities * picks.per_pick(constant)
        return GradientTerms(self.scale, scores.peak, scores.log_total, constant, slope, of_picks)

    def frozen_head_gradient(self, unpicked: Tensor, terms: GradientTerms) -> Tensor:
        """The hidden states' gradient: what flows through each row's one pick, and through its other logits."""
        assert isinstance(self.source, ProjectedLogits)
        head, ids, grad_picks = self.source, self.picks.ids, terms.of_picks
        weight = head.weight.index_select(0, ids).to(head.dtype)
        if not self.job.shaping.is_identity:
            raw = (head.states * weight).sum(1) + (0 if head.bias is None else head.bias[ids])
            with torch.enable_grad():
                shaped = self.job.shaping.of_picks(raw.requires_grad_(), self.picks)
            (grad_picks,) = torch.autograd.grad(shaped, raw, grad_picks)
        grad = weight.mul_(grad_picks[:, None]).addcmul_(unpicked, (terms.constant * (-terms.log_total).exp())[:, None])
        return spread(grad, self.picks.rows, head.hidden)

    def _add_unpicked(self, unpicked: Tensor, tile: _Tile, old_peak: Tensor, peak: Tensor) -> None:
        """Keep `unpicked [R, D]` the gradient of the sum of exp(s) over every logit but the pick, per unit of scale.

        Leaving the pick out avoids a cancellation when its probability is near 1.
        """
        assert isinstance(self.source, ProjectedLogits)
        zeros = torch.zeros_like(peak)
        terms = GradientTerms(self.scale, peak, zeros, torch.ones_like(peak), None, zeros)
        unpicked.mul_(((old_peak - peak) * self.scale).exp()[:, None])
        self.source.add_weighted_rows(unpicked, tile.columns, self._gradient(tile, terms))

    def _shape(self, columns: slice, raw: Tensor, differentiable: bool) -> _Tile:
        raw = raw.detach()
        if differentiable and not self.job.shaping.is_identity:
            raw = raw.to(self.scale.dtype).requires_grad_()
        with torch.enable_grad():
            shaped = self.job.shaping.of_tile(raw, self.picks.rows, columns)
        logits = shaped.detach()
        if self.cutoffs is None:
            return _Tile(columns, raw, shaped, logits, 0)
        is_pick = write_picks(torch.ones_like(self.picks.ids, dtype=torch.bool), columns, self.picks)
        dropped = (logits * self.scale[:, None] <= self.cutoffs[:, None]) & ~is_pick
        return _Tile(columns, raw, shaped, logits.masked_fill(dropped, -torch.inf), dropped.sum(1))

    def _gradient(self, tile: _Tile, terms: GradientTerms) -> Tensor:
        """The gradient of the tile as the source gave it."""
        dtype = tile.shaped.dtype if tile.raw.requires_grad else self.source.gradient_dtype
        grad = self.job.tile_math.tile_gradient(tile.logits, tile.columns, self.picks, terms, dtype)
        return torch.autograd.grad(tile.shaped, tile.raw, grad)[0] if tile.raw.requires_grad else grad
