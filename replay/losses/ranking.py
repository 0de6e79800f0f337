"""Parts that rank a whole step's tokens or sequences. Their cut-offs are found once, over micro-batches and ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from replay.distributed import concat_over_ranks, gather_json
from replay.errors import ReplayError
from replay.losses.checks import Checked, NonNegative, Positive
from replay.losses.inputs import Mismatch, Surrogate, Tokens
from replay.losses.reductions import MAX_LOG_RATIO, greatest


class Ranking(Checked, ABC):
    """Reads its cut-off from the `cutoffs` of what it is called on, under its class's name."""

    @abstractmethod
    def observe(self, m: Mismatch) -> Tensor:
        """One micro-batch's flat float64 values. A step's are laid end to end, in any order of micro-batches."""

    @abstractmethod
    def cutoff(self, observed: Tensor) -> Tensor: ...

    @property
    def name(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class M2PO(Ranking):
    """PPO, with the widest clip that holds the step's second moment of `log r` within `budget` (Zheng et al., 2025).

    The moment is over the tokens that PPO could clip, those with `A·log r > 0`, each counted at most at the bound.
    """

    budget: Positive = 0.04

    def observe(self, m: Mismatch) -> Tensor:
        log_ratio = (m.logprobs - m.anchor_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return torch.where(m.advantages * log_ratio > 0, log_ratio.abs(), 0.0).flatten().double()

    def cutoff(self, observed: Tensor) -> Tensor:
        """The bound on `|log r|`. As in the authors' code, it is one of the observed values."""
        sizes = observed.sort().values
        squares, allowed = sizes.square(), self.budget * sizes.count_nonzero().double()
        if_bound = squares.cumsum(0) + squares * torch.arange(len(sizes) - 1, -1, -1, device=sizes.device)
        return torch.where(squares.sum() > allowed, greatest(sizes * (if_bound < allowed)), math.inf)

    def __call__(self, t: Tokens) -> Surrogate:
        bound, sign = t.cutoffs[self.name].to(t.ratio.dtype), t.advantages.sign()
        # The token that set the bound is clipped, and must stay so when this pass rounds otherwise than the pre-pass.
        clipped = sign * t.log_ratio > bound * (1 - 1e-4)
        bounded = torch.where(clipped, (sign * bound).exp(), t.ratio)
        return Surrogate(-t.advantages * bounded, (~clipped).to(t.ratio.dtype), clipped)


@dataclass(frozen=True)
class RouteDrift(Ranking):
    """Drop the `share` of a step's sequences whose use of experts differs most from the sampler's (RDC).

    Short sequences drift more by chance, so `n` tokens scale a drift by `n / (n + smoothing)`, and sequences are ranked
    within the buckets of length that start at `edges`. A bucket's share is rounded up. Ties at the cut-off are kept.
    """

    share: NonNegative = 0.08
    smoothing: NonNegative = 512.0
    edges: Sequence[int] = (2048, 4096, 8192, 12288)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share >= 1:
            raise ReplayError(f"RouteDrift: share must be below 1, such as 0.08, but is {self.share!r}.")
        if not isinstance(self.edges, list | tuple) or not all(type(edge) is int and edge > 0 for edge in self.edges):
            raise ReplayError(f"RouteDrift: edges must be a list of lengths in tokens, but is {self.edges!r}.")
        object.__setattr__(self, "edges", tuple(self.edges))

    def observe(self, m: Mismatch) -> Tensor:
        return torch.cat([m.lengths.double(), self._drift(m)], 1).flatten()

    def cutoff(self, observed: Tensor) -> Tensor:
        """[buckets]: the greatest drift that is kept."""
        lengths, drift = observed.view(-1, 2).unbind(1)
        buckets = torch.arange(len(self.edges) + 1, device=observed.device)[:, None]
        inside = (self._bucket(lengths) == buckets) & (lengths > 0)
        ranked = torch.nn.functional.pad(drift * inside, (0, 1)).sort(descending=True).values
        return ranked.gather(1, (inside.sum(1, keepdim=True).double() * self.share).ceil().long())[:, 0]

    def __call__(self, m: Mismatch) -> Tensor:
        # Equal drifts are still ties after sums over different widths of padding.
        return self._drift(m) <= m.cutoffs[self.name][self._bucket(m.lengths)] * (1 + 1e-9)

    def _drift(self, m: Mismatch) -> Tensor:
        assert m.route_drift is not None
        return m.route_drift.double().sum(1, keepdim=True) / (m.lengths.double() + self.smoothing).clamp(min=1)

    def _bucket(self, lengths: Tensor) -> Tensor:
        return sum((lengths >= edge for edge in self.edges), torch.zeros_like(lengths, dtype=torch.int64))


def step_cutoffs(
    micro_batches: Sequence[Mapping[Ranking, Tensor]], group: "dist.ProcessGroup | None"
) -> dict[str, Tensor]:
    """A collective. A rank without micro-batches knows no recipe, so it asks the others what there is to gather."""
    parts = {part.name: part for observed in micro_batches for part in observed}
    names = {name for each in gather_json(list(parts), group) for name in each}
    cutoffs = {}
    for name in sorted(names):
        own = [values for observed in micro_batches for part, values in observed.items() if part.name == name]
        everyones = concat_over_ranks(torch.cat(own or [torch.zeros(0, dtype=torch.float64)]), group)
        if own:
            cutoffs[name] = parts[name].cutoff(everyones)
    return cutoffs
