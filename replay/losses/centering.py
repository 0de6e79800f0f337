"""Score centering: remove the gradient that a constant advantage would have under the sampler's distribution."""

import torch
from torch import Tensor

from replay.losses.inputs import Tokens, anchor, compare
from replay.losses.members import MIN_TAIL, LiveMembers
from replay.losses.objectives import Reinforce, Surrogate
from replay.losses.recipe import Recipe

# A head's tail is many rare tokens, not one common one. That matters to rules that look at probabilities.
_LOG_TAIL_TOKENS = 10.0


def centering_term(recipe: Recipe, t: Tokens, members: LiveMembers) -> Tensor:
    """`Σ_v sg(c_v)·log p_v` over each token's members, [B, C]. The loss gains the advantage times this.

    If `f_v` is the factor that the recipe would put on `∇log p_v` had member v been sampled, `c_v = q_v·f_v`, which is
    exact over a replayed support. Beyond a head, the sampler is taken to be the trainer rescaled to the sampler's tail
    mass. Since `Σ p_v·∇log p_v = 0` over the vocabulary, that tail can be written in terms of the head.
    """
    with torch.no_grad():
        own = _factor(recipe, members.logprobs, members.sampler_logprobs, members.spread(t.advantages))
        tail = (1 - members.total(members.probs)).clamp(min=MIN_TAIL)
        sampler_tail = (1 - members.total(members.sampler_probs)).clamp(min=MIN_TAIL)
        rare = _factor(
            recipe, tail.log() - _LOG_TAIL_TOKENS, sampler_tail.log() - _LOG_TAIL_TOKENS, t.advantages.expand_as(tail)
        )
        from_tail = members.spread(rare * sampler_tail / tail) * members.probs * ~members.replayed
        coefficients = members.sampler_probs * own - from_tail
    return members.total(coefficients * members.logprobs)


def _factor(recipe: Recipe, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """Runs the recipe's own objective and weight on each candidate, as a sequence of one token."""
    candidates = logprobs.reshape(-1, 1)
    mask = torch.ones_like(candidates, dtype=torch.bool)
    m = compare(candidates, sampler_logprobs.reshape(-1, 1), advantages.reshape(-1, 1), mask)
    t = anchor(candidates, m.sampler_logprobs, m.advantages, m.mask)
    surrogate = recipe.objective(t)
    assert isinstance(surrogate, Surrogate)
    factor = surrogate.scale * ~t.clamped
    if not isinstance(recipe.objective, Reinforce):
        factor = factor * t.ratio
    if recipe.weight is not None:
        factor = factor * recipe.weight(m)
    return factor.view_as(logprobs)
