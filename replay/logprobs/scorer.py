"""Sends each row down its path, and puts the results together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.logprobs import restricted, tiles
from replay.logprobs.full import Foresee, FullScores, FullSoftmax
from replay.logprobs.plan import Picks, SupportPlan
from replay.logprobs.shaping import Shaping, Truncation
from replay.logprobs.sources import GivenLogits, ProjectedLogits, Source, unravel
from replay.precision import without_autocast
from replay.transfer import to_device


@dataclass(frozen=True)
class Members:
    """Every member of every recorded support or list of top logprobs, in recorded order. All tensors are `[M]`."""

    rows: Tensor  # the token that it belongs to, as a flat index into the tokens' shape; ascending
    ids: Tensor
    logprobs: Tensor  # the trainer's, with gradient, under the distribution that scored the row
    sampler_logprobs: Tensor  # NaN where none was recorded
    is_sampled: Tensor  # top logprobs may lack the sampled token
    replayed: Tensor  # its row's softmax ran over the members alone, and not over the vocabulary
    has_sampler_logprobs: bool  # for every member; reading this does not wait for the device
    shape: tuple[int, ...] | None = None  # the [B, C] that `rows` index, if `score` made them; `policy_loss` checks it


@dataclass(frozen=True)
class Logprobs:
    """Scores of sampled tokens. Every tensor has the tokens' shape."""

    logprobs: Tensor  # with gradient; fp32, or float64 for float64 inputs
    entropy: Tensor  # of the distribution that was scored; with gradient only under `entropy_grad=True`
    members: Members | None  # None when no row has a support or top logprobs
    support_sizes: Tensor  # how many ids the softmax ran over
    sampled_added: Tensor  # where a rebuilt truncation would have dropped the sampled token
    kernel_fallback: bool = False  # a GPU ran without the Triton kernels: they are missing or failed their self-check


@dataclass(frozen=True)
class Scorer:
    """One call's checked arguments."""

    shape: torch.Size
    plan: SupportPlan
    shaping: Shaping
    truncation: Truncation | None
    entropy_grad: bool
    use_kernels: bool

    def from_logits(self, logits: Tensor) -> Logprobs:
        with without_autocast(logits.device):
            over_supports = None
            if (picks := self.plan.restricted) is not None:
                members = logits[(*unravel(picks.rows[picks.owners], self.shape), picks.ids)]
                over_supports = self._softmax_of_members(members.to(self.shaping.inverse_temperature.dtype), picks)
            return self._assemble(over_supports, self._full(GivenLogits, None, logits))

    def from_head(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss_hint: Callable[[Tensor], Tensor] | None = None
    ) -> Logprobs:
        foresee = None if loss_hint is None else partial(self._foreseen_gradient, loss_hint)
        with without_autocast(hidden.device):
            picks = self.plan.restricted
            over_supports = None if picks is None else self._restricted(hidden, weight, bias, picks)
            return self._assemble(over_supports, self._full(ProjectedLogits, foresee, hidden, weight, bias))

    @property
    def _kernels(self) -> ModuleType:
        return import_module("replay.logprobs.kernels")  # only a GPU needs Triton

    def _restricted(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, picks: Picks) -> tuple[Tensor, Tensor]:
        if restricted.is_wide(picks, len(weight)):
            logits = restricted.MultipliedLogits.apply(hidden, weight, picks)
        elif not (self.use_kernels and len(picks.ids)):
            logits = restricted.GatheredLogits.apply(hidden, weight, picks, self.plan.restricted_id_counts())
        elif bias is None and self.shaping.is_identity:
            return self._kernels.member_scores(hidden, weight, picks, self.shaping.inverse_temperature[picks.rows])
        else:
            logits = self._kernels.member_logits(hidden, weight, picks)
        return self._softmax_of_members(logits if bias is None else logits + bias.to(logits.dtype)[picks.ids], picks)

    def _softmax_of_members(self, logits: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
        logits, scale = self.shaping.of_picks(logits, picks), self.shaping.inverse_temperature[picks.rows]
        return restricted.SupportSoftmax.apply(logits, scale, picks) if len(logits) else (logits, logits)

    def _full(self, source_type: type[Source], foresee: Foresee | None, *inputs: Tensor | None) -> FullScores | None:
        if (picks := self.plan.full) is None:
            return None
        truncation = None if self.truncation is None else self.truncation[self.plan.full_rows]
        tile_math = self._kernels if self.use_kernels else tiles
        return FullSoftmax(source_type, picks, self.shaping, truncation, self.entropy_grad, tile_math, foresee)(*inputs)

    def _foreseen_gradient(self, loss_hint: Callable[[Tensor], Tensor], picks: Picks, logprobs: Tensor) -> Tensor:
        """The gradient that the hinted loss gives to some picks' `logprobs`."""
        with torch.enable_grad():
            logprobs = logprobs.detach().requires_grad_()
            table = logprobs.new_zeros(self.plan.num_slots).index_copy(0, picks.slots, logprobs)
            loss = loss_hint(table.index_select(0, self.plan.sampled_slots).view(self.shape))
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ReplayError("`loss_hint` must return the loss as one number in a tensor, with its gradient attached.")
        return torch.autograd.grad(loss, logprobs, materialize_grads=True)[0]

    def _assemble(self, over_supports: tuple[Tensor, Tensor] | None, full: FullScores | None) -> Logprobs:
        """Rows that took neither path have a support of one, and keep their zeros."""
        plan, sizes = self.plan, self.plan.device_counts
        entropy = torch.zeros_like(self.shaping.inverse_temperature)
        table = entropy.new_zeros(plan.num_slots)
        rescued = torch.zeros_like(table, dtype=torch.bool)
        for picks, scores in ((plan.restricted, over_supports), (plan.full, full)):
            if picks is not None and scores is not None:
                table.scatter_(0, picks.slots, scores[0])
                entropy.scatter_(0, picks.rows, scores[1])
        if plan.full is not None and full is not None:
            sizes = sizes.index_copy(0, plan.full.rows, full.sizes)
            rescued.index_copy_(0, plan.full.slots, full.rescued)
        return Logprobs(
            logprobs=table.index_select(0, plan.sampled_slots).view(self.shape),
            entropy=(entropy if self.entropy_grad else entropy.detach()).view(self.shape),
            members=self._members(table),
            support_sizes=sizes.view(self.shape),
            sampled_added=rescued[plan.sampled_slots].view(self.shape),
            kernel_fallback=entropy.is_cuda and entropy.dtype == torch.float32 and not self.use_kernels,
        )

    def _members(self, table: Tensor) -> Members | None:
        plan, size, device = self.plan, self.plan.num_members, table.device
        if plan.support is None or not size:
            return None
        rows, recorded = plan.member_rows, plan.support.logprobs
        return Members(
            rows=rows,
            ids=plan.slot_ids[:size],
            logprobs=table[:size],
            sampler_logprobs=table.new_full((size,), torch.nan) if recorded is None else to_device(recorded, device),
            is_sampled=torch.zeros_like(table, dtype=torch.bool).index_fill_(0, plan.sampled_slots, True)[:size],
            replayed=to_device(plan.is_replayed, device).index_select(0, rows),
            has_sampler_logprobs=recorded is not None and not bool(recorded.isnan().any()),
        )
