"""What the routers did in a forward pass: routes, disagreement, metrics and the load-balancing loss."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor

from replay.distributed import add_parts
from replay.errors import ReplayError
from replay.metrics import Metrics
from replay.routing.choice import Choice, entropy, probabilities
from replay.routing.discovery import Routers
from replay.transfer import to_device

# The most router scores that are processed in one operation, or that wait for the metrics: 64 MB in fp32.
SCORES_AT_ONCE = 2**24


class Trace:
    """The choices of one forward pass, with N = B * S positions and M MoE layers, given `forced [M, N, K]`.

    All layers are processed together, and only when asked, to keep the pass itself cheap.
    """

    def __init__(self, shape: tuple[int, int], forced: Tensor, choices: Sequence[Choice]) -> None:
        self.shape = shape
        self.device = forced.device
        self.forced = forced
        self.choices = choices

    def stacked(self, field: str, choices: Sequence[Choice] | None = None) -> Tensor:
        """`[N, M, ...]`"""
        return torch.stack([getattr(choice, field).to(self.device) for choice in choices or self.choices], dim=1)

    @cached_property
    def disagreement(self) -> Tensor:
        """`[N, M]`"""
        used, own = (self.stacked(field).to(torch.int16).sort().values for field in ("used", "own"))
        return (used != own).any(dim=-1)

    def entropy(self) -> Tensor:
        """`[N]`, summed over the layers."""
        if self.choices[0].kept == "entropy":
            return self.stacked("entropy").sum(dim=1)
        with torch.no_grad():
            return torch.cat([entropy(part) for _, part in self.probabilities(self.forced.shape[1])], dim=1).sum(dim=1)

    def probabilities(self, rows: int) -> Iterator[tuple[list[Choice], Tensor]]:
        """Groups of m layers with their probabilities `[N, m, E]`, such that `[rows, m, E]` stays small."""
        for are_logits, group in groupby(self.choices, key=lambda choice: choice.are_logits):
            alike = list(group)
            assert alike[0].scores is not None
            size = max(1, SCORES_AT_ONCE // max(1, rows * alike[0].scores.shape[1]))
            for part in (alike[start : start + size] for start in range(0, len(alike), size)):
                yield part, probabilities(self.stacked("scores", part), are_logits)


class RoutingRun:
    """What `force_routes` and `record_routes` yield. It describes the latest forward pass, also after the block ends.

    Each forward pass gives new tensors, so a decoding loop can collect `routes` step by step. Nothing here waits for
    the device.
    """

    def __init__(self, routers: Routers, forced: Tensor | None, load_balancing: bool) -> None:
        self._routers = routers
        self._forced = forced
        self._forces_every_row = False
        self._load_balancing = load_balancing
        self._latest: Trace | None = None

    @property
    def routes(self) -> Tensor:
        """int16 `[B, S, L, K]`: the experts that ran, and -1 on dense layers."""
        trace = self._trace
        if not self._routers:
            return torch.empty(*trace.shape, self._routers.num_layers, 0, dtype=torch.int16, device=trace.device)
        return self._on_all_layers(trace.stacked("used").to(torch.int16), -1).unflatten(0, trace.shape)

    @property
    def disagreement(self) -> Tensor:
        """bool `[B, S, L]`: where the router would have chosen another set of experts than it was made to."""
        trace = self._trace
        if not self._routers:
            return torch.zeros(*trace.shape, self._routers.num_layers, dtype=torch.bool, device=trace.device)
        return self._on_all_layers(trace.disagreement, False).unflatten(0, trace.shape).clone()

    def metrics(self, weights: Tensor | None = None, *, group: "dist.ProcessGroup | None" = None) -> Metrics:
        """The `routing/` metrics; none for a dense model.

        Args:
            weights: `[B, S]`, how many real tokens each position stands for: the attention mask of a padded batch, more
                than 1 in a shared prefix. By default every position counts once.
            group: Ranks that each ran a part of the same sequences. All must call, and each gets the whole's metrics.
        """
        trace = self._trace
        weights = self._per_position(weights).flatten()
        if not self._routers:
            return Metrics()
        flags = torch.stack([trace.disagreement, trace.forced[..., 0].T >= 0])  # [2, N, M]: differs, is replayed
        by_layer = self._on_all_layers(add_parts((flags * weights[:, None]).sum(dim=1), group), 0)
        differing, replayed = by_layer.sum(dim=1)
        differing_tokens, replayed_tokens = add_parts((flags.any(dim=2) * weights).sum(dim=1), group)
        choices = add_parts(weights.sum(), group) * len(trace.choices)
        # A padded position may hold NaN, which a weight of zero would not remove.
        total_entropy = add_parts((trace.entropy() * weights).masked_fill(weights == 0, 0).sum(), group)
        return (
            Metrics.mean("routing/replayed_share", replayed, choices)
            + Metrics.mean("routing/disagreement", differing, replayed)
            + Metrics.means("routing/disagreement/layer_*", by_layer[0], by_layer[1])
            + Metrics.mean("routing/token_disagreement", differing_tokens, replayed_tokens)
            + Metrics.mean("routing/entropy", total_entropy, choices)
            + Metrics.table("routing/expert_counts", add_parts(self._expert_counts(weights), group))
        )

    def load_balancing_loss(
        self,
        weights: Tensor | None = None,
        positions: Tensor | None = None,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> Tensor:
        """One loss per sequence: E · Σₑ fₑ · pₑ, averaged over MoE layers. It is 1 under even load, 0 without tokens.

        fₑ is the share of the sequence's assignments that really went to expert e, and pₑ the router's mean probability
        for e, which carries the gradient (Fedus et al. 2021; per sequence as in DeepSeek-V3). Sum the losses and divide
        by the step's number of sequences: then the result does not depend on how the step is split.

        Args:
            weights: `[B, S]`, 0 on padding, with one sequence in each row. With `positions`, of the same shape as they.
            positions: `[sequences, T]`, for inputs whose rows hold several sequences: the index of each sequence's
                tokens in the flattened input. Any valid index will do where the weight is 0.
            group: As in `metrics`. Its ranks must pass `weights` of one shape.
        """
        trace = self._trace
        if not self._load_balancing:
            raise ReplayError("Pass load_balancing=True to force_routes or record_routes to get this loss.")
        weights = self._per_position(weights, None if positions is None else positions.shape)
        if positions is None:
            positions = torch.arange(weights.numel(), device=trace.device).view_as(weights)
        positions = to_device(positions, trace.device)
        shares = weights / add_parts(weights.sum(dim=1, keepdim=True), group).clamp(min=torch.finfo(weights.dtype).tiny)
        shares = shares[..., None, None]
        loss = weights.new_zeros(len(weights))
        for choices, of_layers in trace.probabilities(positions.numel()):
            mean_probability = add_parts((shares * torch.where(shares > 0, of_layers[positions], 0)).sum(dim=1), group)
            # Σₑ fₑ · pₑ is the mean of p over the assignments.
            assigned = rearrange(trace.stacked("used", choices)[positions], "b t m k -> b m (t k)")
            of_assigned = rearrange(mean_probability.gather(2, assigned), "b m (t k) -> b t m k", t=positions.shape[1])
            loss = loss + (shares * of_assigned).sum(dim=(1, 2, 3)) / self._routers.top_k
        return add_parts(loss, group) * self._routers.num_experts / max(len(trace.choices), 1)

    @property
    def _trace(self) -> Trace:
        if self._latest is None:
            raise ReplayError("No forward pass of this model has finished inside the `with` block, so no router ran.")
        return self._latest

    def _expert_counts(self, weights: Tensor) -> Tensor:
        """`[L, E]` from `weights [N]`. `bincount` would wait for the device."""
        ids = rearrange(self._trace.stacked("used"), "n m k -> k m n")
        counts = weights.new_zeros(*ids.shape[:2], self._routers.num_experts)
        counts = counts.scatter_add_(2, ids, weights.expand(ids.shape)).sum(dim=0, keepdim=True)
        return self._on_all_layers(counts, 0)[0]

    def _per_position(self, weights: Tensor | None, shape: Sequence[int] | None = None) -> Tensor:
        shape = tuple(shape or self._trace.shape)
        if weights is None:
            return torch.ones(shape, device=self._trace.device)
        if weights.shape != shape:
            raise ReplayError(f"weights must have shape {[*shape]}, one for each position, not {[*weights.shape]}.")
        return to_device(weights, self._trace.device).float()

    def _on_all_layers(self, values: Tensor, fill: int) -> Tensor:
        """Widen axis 1 from the MoE layers to all layers. Indexing by a list would copy it to the device and wait."""
        if len(self._routers.moe_layers) == self._routers.num_layers:
            return values
        by_layer = dict(zip(self._routers.moe_layers, values.unbind(dim=1), strict=True))
        dense = torch.full_like(values[:, 0], fill)
        return torch.stack([by_layer.get(layer, dense) for layer in range(self._routers.num_layers)], dim=1)
