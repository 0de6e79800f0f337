"""Sends each row down its path and puts the results together."""

from dataclasses import dataclass

import torch
from torch import Tensor

from replay.logprobs import dots, tiles
from replay.logprobs.full import FullScores, FullSoftmax
from replay.logprobs.plan import Plan
from replay.logprobs.restricted import support_softmax
from replay.logprobs.results import Logprobs
from replay.logprobs.shaping import Shaping
from replay.logprobs.sources import GivenLogits, LinearHead, Source, unravel
from replay.logprobs.tensors import without_autocast
from replay.logprobs.truncation import Truncation


@dataclass(frozen=True)
class Scorer:
    """One call's checked arguments."""

    shape: torch.Size
    plan: Plan
    shaping: Shaping
    truncation: Truncation | None
    entropy_grad: bool
    use_kernels: bool

    def from_logits(self, logits: Tensor) -> Logprobs:
        with without_autocast(logits.device):
            restricted = None
            if self._has_restricted_path:
                picks = self.plan.restricted
                members = logits[(*unravel(picks.rows[picks.owners], self.shape), picks.ids)]
                restricted = self._softmax_of_members(members.to(self.shaping.inverse_temperature.dtype))
            return self._assemble(restricted, self._full(GivenLogits, logits))

    def from_head(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Logprobs:
        with without_autocast(hidden.device):
            restricted = self._restricted_from_head(hidden, weight, bias) if self._has_restricted_path else None
            return self._assemble(restricted, self._full(LinearHead, hidden, weight, bias))

    @property
    def _has_restricted_path(self) -> bool:
        """With no work on either path, this one runs on zero rows, which ties the result to the inputs' graph."""
        return len(self.plan.restricted_rows) > 0 or len(self.plan.full_rows) == 0

    def _restricted_from_head(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        picks = self.plan.restricted
        if self.use_kernels and 0 < len(picks.ids) * dots.GPU_COST <= len(picks.rows) * len(weight):
            from replay.logprobs.kernels import support as kernels

            if bias is None and self.shaping.is_identity:
                return kernels.member_scores(hidden, weight, picks, self.shaping.inverse_temperature[picks.rows])
            logits = kernels.member_logits(hidden, weight, picks)
        else:
            logits = dots.member_logits(hidden, weight, picks, self.plan.restricted_id_counts())
        return self._softmax_of_members(logits if bias is None else logits + bias.to(logits.dtype)[picks.ids])

    def _softmax_of_members(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        picks, shaping = self.plan.restricted, self.shaping
        return support_softmax(shaping.of_picks(logits, picks), shaping.inverse_temperature[picks.rows], picks)

    def _full(self, source_type: type[Source], *inputs: Tensor | None) -> FullScores | None:
        if not len(self.plan.full_rows):
            return None
        truncation = None if self.truncation is None else self.truncation[self.plan.full_rows]
        if self.use_kernels:
            from replay.logprobs.kernels import tiles as kernels
        tile_math = kernels if self.use_kernels else tiles
        return FullSoftmax(source_type, self.plan.full, self.shaping, truncation, self.entropy_grad, tile_math)(*inputs)

    def _assemble(self, restricted: tuple[Tensor, Tensor] | None, full: FullScores | None) -> Logprobs:
        """Rows that took neither path have a support of one, and keep their zeros."""
        plan = self.plan
        entropy = torch.zeros_like(self.shaping.inverse_temperature)
        table = entropy.new_zeros(plan.num_members + len(entropy))
        rescued = torch.zeros_like(table, dtype=torch.bool)
        sizes = plan.device_counts
        if restricted is not None:
            table = table.index_copy(0, plan.restricted.slots, restricted[0])
            entropy = entropy.index_copy(0, plan.restricted.rows, restricted[1])
        if full is not None:
            table = table.index_copy(0, plan.full.slots, full.logprobs)
            entropy = entropy.index_copy(0, plan.full.rows, full.entropy)
            sizes = sizes.index_copy(0, plan.full.rows, full.sizes)
            rescued = rescued.index_copy(0, plan.full.slots, full.rescued)
        return Logprobs(
            logprobs=table.index_select(0, plan.sampled_slots).view(self.shape),
            entropy=(entropy if self.entropy_grad else entropy.detach()).view(self.shape),
            members=plan.members(table),
            support_sizes=sizes.view(self.shape),
            sampled_added=rescued[plan.sampled_slots].view(self.shape),
            kernel_fallback=entropy.is_cuda and entropy.dtype == torch.float32 and not self.use_kernels,
        )
