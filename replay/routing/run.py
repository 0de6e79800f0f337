"""What the routers did in a forward pass: routes, disagreement, metrics and the load-balancing loss."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.metrics import Metrics
from replay.routing.choice import Choice
from replay.routing.routers import Routers
from replay.transfer import to_device


class Trace:
    """One forward pass. All layers are processed together, and only when asked, to keep the pass itself cheap.

    N = B * S positions, M MoE layers.
    """

    def __init__(self, shape: tuple[int, int], device: torch.device, choices: Sequence[Choice]) -> None:
        self.shape = shape
        self.device = device
        self.choices = choices

    def stacked(self, field: str) -> Tensor:
        return torch.stack([getattr(choice, field).to(self.device) for choice in self.choices], dim=1)

    @cached_property
    def replayed(self) -> Tensor:
        """`[N, M]`"""
        return self.stacked("forced")[..., 0] >= 0

    @cached_property
    def used(self) -> Tensor:
        """`[N, M, K]`"""
        return torch.where(self.replayed[..., None], self.stacked("forced"), self.stacked("own"))

    @cached_property
    def disagreement(self) -> Tensor:
        """`[N, M]`"""
        return (self.used.sort().values != self.stacked("own").sort().values).any(dim=-1)


class RoutingRun:
    """What `force_routes` and `record_routes` yield. It describes the latest forward pass, also after the block ends.

    Each forward pass gives new tensors, so a decoding loop can collect `routes` step by step. Nothing here waits for
    the device.
    """

    def __init__(self, routers: Routers, forced: Tensor | None, load_balancing: bool) -> None:
        self._routers = routers
        self._forced = forced
        self._load_balancing = load_balancing
        self._latest: Trace | None = None

    @property
    def routes(self) -> Tensor:
        """int16 `[B, S, L, K]`: the experts that ran, and -1 on dense layers."""
        trace = self._trace
        if not self._routers:
            return torch.empty(*trace.shape, self._routers.num_layers, 0, dtype=torch.int16, device=trace.device)
        return self._on_all_layers(trace.used, -1).unflatten(0, trace.shape).clone()

    @property
    def disagreement(self) -> Tensor:
        """bool `[B, S, L]`: where the router would have chosen another set of experts than it was made to."""
        trace = self._trace
        if not self._routers:
            return torch.zeros(*trace.shape, self._routers.num_layers, dtype=torch.bool, device=trace.device)
        return self._on_all_layers(trace.disagreement, False).unflatten(0, trace.shape).clone()

    def metrics(self, weights: Tensor | None = None) -> Metrics:
        """The `routing/` metrics; none for a dense model.

        Args:
            weights: `[B, S]`, how many real tokens each position stands for: the attention mask of a padded batch, more
                than 1 in a shared prefix. By default every position counts once.
        """
        trace = self._trace
        weights = self._per_position(weights).flatten()
        if not self._routers:
            return Metrics()
        weights = weights[:, None]
        replayed, differing = (weights * trace.replayed).sum(dim=0), (weights * trace.disagreement).sum(dim=0)
        choices = weights.sum() * len(trace.choices)
        # A padded position may hold NaN, which a weight of zero would not remove.
        entropy = torch.where(weights > 0, weights * trace.stacked("entropy"), 0)
        by_layer = self._on_all_layers(torch.stack([differing, replayed]), 0)
        return (
            Metrics.mean("routing/replayed_share", replayed.sum(), choices)
            + Metrics.mean("routing/disagreement", differing.sum(), replayed.sum())
            + Metrics.means("routing/disagreement/layer_*", by_layer[0], by_layer[1])
            + Metrics.mean(
                "routing/token_disagreement",
                (weights * trace.disagreement.any(dim=1, keepdim=True)).sum(),
                (weights * trace.replayed.any(dim=1, keepdim=True)).sum(),
            )
            + Metrics.mean("routing/entropy", entropy.sum(), choices)
            + Metrics.table("routing/expert_counts", self._expert_counts(weights))
        )

    def load_balancing_loss(self, weights: Tensor | None = None, positions: Tensor | None = None) -> Tensor:
        """One loss per sequence: E · Σₑ fₑ · pₑ, averaged over MoE layers. It is 1 under even load, 0 without tokens.

        fₑ is the share of the sequence's assignments that really went to expert e, and pₑ the router's mean probability
        for e, which carries the gradient (Fedus et al. 2021; per sequence as in DeepSeek-V3). Sum the losses and divide
        by the step's number of sequences: then the result does not depend on how the step is split.

        Args:
            weights: `[B, S]`, 0 on padding, with one sequence in each row. With `positions`, of the same shape as they.
            positions: `[sequences, T]`, for inputs whose rows hold several sequences: the index of each sequence's
                tokens in the flattened input. Any valid index will do where the weight is 0.
        """
        trace = self._trace
        if not self._load_balancing:
            raise ReplayError("Pass load_balancing=True to force_routes or record_routes to get this loss.")
        weights = self._per_position(weights, None if positions is None else positions.shape)
        if positions is None:
            positions = torch.arange(weights.numel(), device=trace.device).view_as(weights)
        positions = to_device(positions, trace.device)
        shares = (weights / weights.sum(dim=1, keepdim=True).clamp(min=torch.finfo(weights.dtype).tiny))[..., None]
        loss = weights.new_zeros(len(weights))
        for layer, choice in enumerate(trace.choices):
            assert choice.probabilities is not None
            probabilities = choice.probabilities.to(trace.device)[positions]
            mean_probability = (shares * torch.where(shares > 0, probabilities, 0)).sum(dim=1)
            # Σₑ fₑ · pₑ is the mean of p over the assignments.
            assigned = trace.used[:, layer][positions].long()
            of_assigned = mean_probability.gather(1, assigned.flatten(1)).view(assigned.shape)
            loss = loss + (shares * of_assigned).mean(dim=2).sum(dim=1)
        return loss * self._routers.num_experts / max(len(trace.choices), 1)

    @property
    def _trace(self) -> Trace:
        if self._latest is None:
            raise ReplayError("No forward pass of this model has finished inside the `with` block, so no router ran.")
        return self._latest

    def _expert_counts(self, weights: Tensor) -> Tensor:
        """`[L, E]` from `weights [N, 1]`. `bincount` would wait for the device."""
        ids = self._trace.used.transpose(0, 1)
        counts = weights.new_zeros(len(ids), self._routers.num_experts)
        counts.scatter_add_(1, ids.flatten(1).long(), weights.expand(ids.shape[1:]).flatten().expand(len(ids), -1))
        return self._on_all_layers(counts[None], 0)[0]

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
