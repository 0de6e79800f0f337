"""What is known about particular router classes: which need a rule of their own, and which cannot be replayed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from replay.errors import ReplayError

Size = int | Callable[[Any], int] | None
Choose = Callable[..., Tensor]

REFUSED = {
    "DogeCDMoE": "doge picks experts by product keys, and its full forward pass mixes router logits across tokens",
    "Inkling2LoopTopKRouter": "inkling2_loop runs a layer several times per token, and routes have one row per layer",
}

# Second sets of experts in a layer, which the layer axis of a payload has no room for. They keep their own choice.
NOT_REPLAYED = frozenset({"JetMoeAttention"})

# A lookup table may name an expert twice for one token.
HASH_ROUTER = "DeepseekV4HashRouter"

# In transformers 5.17, Aria's experts are called with the router's logits, and get ids and weights from this method.
CHOICE_IN_EXPERTS = "route_tokens_to_experts"


class UnsupportedRouter(ReplayError):
    """The model has experts, but their routes can be neither forced nor recorded."""


@dataclass(frozen=True)
class Registration:
    forward: Callable[..., Any] | None = None
    top_k: Size = None
    num_experts: Size = None
    verify: bool = True


_registered: dict[type, Registration] = {}


def register_router(
    router_class: type[nn.Module],
    *,
    forward: Callable[..., Any] | None = None,
    top_k: Size = None,
    num_experts: Size = None,
    verify: bool = True,
) -> None:
    """Declare that `router_class`, or a subclass, is the module that chooses a layer's experts.

    Only needed for a router that is not found, or is refused, on its own.

    Args:
        router_class: The router, or the whole MoE block if the choice is made there.
        forward: For a router that does not choose by one `topk` over all experts. While routes are forced or recorded,
            `forward(module, choose, *args, **kwargs)` runs in place of the module's own. It must get its expert ids
            `[tokens, K]` from `choose(scores)`, where `scores [tokens, experts]` are logits, or from
            `choose(scores, own=ids)` if the router would not pick the K highest.
        top_k: Experts per token, or a function of the module, if no attribute or config field has a usual name for it.
        num_experts: The number of ids to choose from, in the same way.
        verify: Whether to check on first use that foreign routes reach the experts with non-zero weights.
    """
    if not (isinstance(router_class, type) and issubclass(router_class, nn.Module)):
        raise ReplayError(f"register_router takes a subclass of nn.Module, such as type(router), not {router_class!r}.")
    _registered[router_class] = Registration(forward, top_k, num_experts, verify)


def registrations() -> dict[type, Registration]:
    """A snapshot, by which a cache can tell that a router has been registered since."""
    return dict(_registered)


def registration(module: nn.Module) -> Registration | None:
    for cls in type(module).__mro__:
        if cls in _registered:
            return _registered[cls]
        if cls.__name__ in _RULES and cls.__module__.startswith("transformers.models."):
            return Registration(_RULES[cls.__name__])
    return None


def _sparsemixer(router: Any, choose: Choose, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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


def _token_hash(router: Any, choose: Choose, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DeepSeek-V4's first layers look their experts up by token id, and learn only the weights."""
    logits, _, looked_up = type(router).forward(router, hidden_states, input_ids)
    scores = router.score_fn(logits)
    ids = choose(scores, own=looked_up, affinities=scores)
    weights = scores.gather(1, ids)
    return logits, weights / (weights.sum(dim=-1, keepdim=True) + 1e-20) * router.routed_scaling_factor, ids


def _unsorted_gates(output: Any) -> Tensor:
    _, tokens, weights, counts, logits = output
    experts = torch.arange(len(counts)).repeat_interleave(torch.as_tensor(counts))
    return torch.zeros_like(logits).index_put((tokens, experts.to(tokens.device)), weights.to(logits.dtype))


# Forward passes for the stock routers that choose without a top-k.
_RULES: dict[str, Callable[..., Any]] = {"PhimoeTopKRouter": _sparsemixer, HASH_ROUTER: _token_hash}

# The gate weights `[N, E]` in the output of the routers whose experts are not called with ids and weights.
GATES_IN_OUTPUT: dict[str, Callable[[Any], Tensor]] = {
    "JetMoeTopKGating": _unsorted_gates,
    # Granite's routers in transformers 5.9, on which verl runs.
    **{f"GraniteMoe{kind}TopKGating": _unsorted_gates for kind in ("", "Hybrid", "Shared")},
    "Llama4Router": lambda output: output[0],
}
