"""How far the trainer's use of its experts has drifted from the sampler's, for the `RouteDrift` rule."""

import torch
from einops import rearrange
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.rollouts import Batch
from replay.rollouts.advice import how_to_get
from replay.routing import find_routers
from replay.scoring.scores import Scores
from replay.transfer import to_device


def route_drift(model: nn.Module, batch: Batch, scores: Scores) -> Tensor:
    """[B], from 0 to 1: the total variation between the two sides' counts of each expert, as a mean over MoE layers.

    It covers the positions that predict an unmasked token. `scores` come from `score(model, batch, routes=False)`.
    """
    if scores.routes is None:
        raise ReplayError("Route drift compares choices of experts, and this model has no router. Use another recipe.")
    if scores._forward.is_forced:
        raise ReplayError("Replayed routes cannot drift. Score with routes=False (replay.routes=false in the trainer).")
    routers, recorded = find_routers(model), []
    for number, experience in enumerate(batch.experiences):
        row = torch.full(scores.routes.shape[1:], -1, dtype=torch.int16)
        if experience.action_mask.any():
            origin = experience.origin or f"Sample {number}"
            if experience.routed_experts is None:
                cure = how_to_get("routes", experience.engine)
                raise ReplayError(f"{origin}: route drift needs the sampler's routes, and it has none. {cure}")
            predicting = experience.action_mask.nonzero()[:, 0] + experience.prompt_length - 1
            row[predicting] = routers.align(experience.routed_experts, origin)[predicting]
        recorded.append(row)
    return usage_distance(to_device(torch.stack(recorded), scores.routes.device), scores.routes, routers.num_experts)


def usage_distance(recorded: Tensor, own: Tensor, experts: int) -> Tensor:
    """[B] float64, from routes [B, S, L, K]. Only the slots that both sides hold count."""
    recorded, own = (rearrange(routes, "b s l k -> b l (s k)").long() for routes in (recorded, own))
    counted = ((recorded >= 0) & (own >= 0)).int()
    surplus = counted.new_zeros(*counted.shape[:2], experts)
    surplus.scatter_add_(2, recorded.clamp(min=0), counted).scatter_add_(2, own.clamp(min=0), -counted)
    return surplus.abs().sum((1, 2)).double() / (2 * counted.sum((1, 2))).clamp(min=1)
