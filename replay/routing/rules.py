"""Forward passes for the stock routers that choose their experts without a top-k."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Choose = Callable[..., Tensor]


def sparsemixer(router: Any, choose: Choose, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Phi-MoE's inference rule, in training mode too: its training rule samples experts, which no engine does.

    Each of the two picks is weighted by a softmax over the experts that score nearly as high as the best one left.
    """
    logits = type(router).forward(router, hidden_states)[0]
    best = logits.detach().max(dim=-1, keepdim=True).indices
    runner_up = logits.detach().scatter(-1, best, -torch.inf).max(dim=-1, keepdim=True).indices
    ids = choose(logits, own=torch.cat([best, runner_up], dim=-1))
    # The rule depends on the order of the picks, and a recorded row has none.
    ids = ids.gather(-1, logits.detach().gather(-1, ids).argsort(dim=-1, descending=True, stable=True))
    first, second = ids.split(1, dim=-1)
    margin = 2 * router.router_jitter_noise
    first_weight = _share_among_rivals(logits, logits, first, margin)
    second_weight = _share_among_rivals(logits, logits.scatter(-1, first, -torch.inf), second, margin)
    return logits, torch.cat([first_weight, second_weight], dim=-1), ids


def _share_among_rivals(logits: Tensor, remaining: Tensor, pick: Tensor, margin: float) -> Tensor:
    with torch.no_grad():
        top = remaining.amax(dim=-1, keepdim=True)
        far_behind = ((top - logits) / logits.abs().clamp(min=top) > margin).scatter(-1, pick, False)
    return remaining.masked_fill(far_behind, -torch.inf).softmax(dim=-1).gather(-1, pick)


def token_hash(router: Any, choose: Choose, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DeepSeek-V4's first layers look their experts up by token id, and learn only the weights."""
    logits, _, looked_up = type(router).forward(router, hidden_states, input_ids)
    scores = router.score_fn(logits)
    ids = choose(scores, own=looked_up, affinities=scores)
    weights = scores.gather(1, ids)
    return logits, weights / (weights.sum(dim=-1, keepdim=True) + 1e-20) * router.routed_scaling_factor, ids
