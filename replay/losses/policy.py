"""`policy_loss`: objective, weight, rejection, penalties and aggregation, put together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from replay.errors import ReplayError
from replay.losses.aggregation import Totals, aggregate
from replay.losses.checks import check_tensor
from replay.losses.correction import Correction, apply_rules, checked_mismatch, mean_weight
from replay.losses.episodes import EpisodeIds, EpisodeRows
from replay.losses.inputs import MIN_TAIL, LiveMembers, Surrogate, Tokens, anchor, compare, live_members
from replay.losses.measures import member_metrics, objective_metrics
from replay.losses.objectives import ReferenceKL, Reinforce
from replay.losses.recipe import Recipe, as_recipe, normalizes, shrinks
from replay.losses.reductions import clean_logprobs, row_sum
from replay.metrics import Metrics

if TYPE_CHECKING:
    from replay.logprobs import Members

_MEASURE_ONLY = ReferenceKL(coef=0.0)
# Beyond top logprobs lie many rare tokens, not one common one. That matters to rules that look at probabilities.
_LOG_TAIL_TOKENS = 10.0


@dataclass(frozen=True)
class LossOutput:
    """What `policy_loss` returns. From packed tensors, [B, C] is their shape."""

    loss: Tensor  # the scalar to call `backward` on
    metrics: Metrics  # the mismatch, and what each part of the recipe did
    per_token: Tensor  # [B, C] losses before aggregation, without gradient
    weights: Tensor  # [B, C] importance weights, 0 where masked
    keep: Tensor  # [B, C] bool, the live tokens that passed every rejection rule


def policy_loss(
    logprobs: Tensor,
    sampler_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    recipe: Recipe | str = "ppo",
    old_logprobs: Tensor | None = None,
    members: "Members | None" = None,
    totals: Totals | None = None,
    ref_logprobs: Tensor | None = None,
    full_logprobs: Tensor | None = None,
    entropy: Tensor | None = None,
    staleness: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    episodes: EpisodeIds | None = None,
    episode_tokens: Tensor | None = None,
    route_drift: Tensor | None = None,
) -> LossOutput:
    """A policy-gradient loss and its metrics. By default PPO, clipped at 0.2 against the sampler, as a token mean.

    Arithmetic is float32, or float64 for float64 `logprobs`. Masked slots may hold anything. A live log ratio beyond
    ±20 is clamped and its token has no gradient. A live token whose sampler logprob is not finite has no loss. Both
    are counted. With no live token the loss is a 0 that still has a gradient. Nothing here waits for a device or for
    another rank.

    Args:
        logprobs: [B, C], the trainer's, with gradient.
        sampler_logprobs: [B, C], under the distribution that the tokens were really drawn from.
        advantages: [B] or [B, C].
        mask: [B, C], non-zero on the tokens to learn from.
        recipe: A `Recipe`, or the name of one in `replay.losses.PRESETS`.
        old_logprobs: [B, C], the trainer's before this batch's updates. The objective's ratio is then taken against
            them, and weights, rejection and metrics compare them with the sampler's.
        members: `Scores.members`, for score centering, top-k DPPO and the exact divergence metrics.
        totals: The step's counts, from `totals`. None says that this call is the whole step.
        ref_logprobs: [B, C], the reference model's, over the same tokens as the policy's that they are compared with.
        full_logprobs: [B, C], the trainer's over the whole vocabulary, with gradient, for `kl.over="vocabulary"`.
        entropy: [B, C], with gradient, for the entropy bonus.
        staleness: [B] or [B, C], the weight versions between sampling and now.
        cu_seqlens: [B + 1] offsets of packed sequences, whose per-token tensors are [N] or [1, N]. It is read on the
            host. Without it, a packed row counts as one sequence.
        episodes: [B] ids, read on the host, such as `batch.episodes`. Sequences with one id count as one sequence.
        episode_tokens: [B], in place of `episodes` where those are spread over several calls: the tokens under the
            masks of each sequence's whole episode. It needs `totals` that count episodes.
        route_drift: [B], from `replay.scoring.route_drift`, for the `RouteDrift` rule.
    """
    recipe, packing = as_recipe(recipe), EpisodeRows(cu_seqlens, mask, episodes)
    logprobs, sampler_logprobs, mask = packing.rows(logprobs=logprobs, sampler_logprobs=sampler_logprobs, mask=mask)
    advantages, entropy = packing.rows(advantages=advantages, entropy=entropy)
    extras = packing.rows(staleness=staleness, route_drift=route_drift)
    old_logprobs, ref_logprobs = packing.rows(old_logprobs=old_logprobs, ref_logprobs=ref_logprobs)
    (full_logprobs,), members = packing.rows(full_logprobs=full_logprobs), packing.members(members)
    m = checked_mismatch(recipe, logprobs, sampler_logprobs, advantages, mask, old_logprobs, *extras)
    if members is not None:
        _check_members(members, logprobs)
    _check_anchor(recipe, old_logprobs, members)
    _check_reference(recipe, logprobs, ref_logprobs, full_logprobs)
    _check_entropy(recipe, logprobs, entropy)
    correction, m = apply_rules(recipe, m, totals)
    step = correction.counts if totals is None else totals

    t = anchor(
        logprobs,
        m,
        correction.keep if shrinks(recipe) else m.mask,
        None if members is None else live_members(members, m.mask, m.live.dtype),
    )
    policy, policy_metrics = _policy_term(recipe, t, correction, step)
    per_token, penalty_metrics = _add_penalties(policy, recipe, t, ref_logprobs, full_logprobs, entropy)
    lengths = row_sum(t.mask) if shrinks(recipe) else m.given
    if episode_tokens is not None:
        lengths = _checked_episode_tokens(episode_tokens, recipe, lengths, episodes, totals)
    loss = aggregate(row_sum(per_token), lengths, step, recipe.aggregation, recipe.max_length)
    if recipe.reject:
        # A NaN from the trainer fails every rule's comparison, so rejection would hide it. This adds 0 or NaN.
        loss = loss + (m.logprobs.sum() + m.trainer_logprobs.sum()).clamp(0, 0)

    # The shares of one step add up to 1, so the key reads as that step's loss, and as a mean over several steps.
    share = correction.counts.tokens.to(loss.dtype) / step.tokens.clamp(min=1)
    metrics = correction.metrics + member_metrics(t.members) + policy_metrics + penalty_metrics
    metrics = metrics + Metrics.mean("loss/total", loss, share)
    return LossOutput(
        loss * step.ranks, metrics, *packing.pack(per_token.detach(), correction.weights, correction.keep)
    )


def _policy_term(recipe: Recipe, t: Tokens, correction: Correction, step: Totals) -> tuple[Tensor, Metrics]:
    surrogate = recipe.objective(t)
    if not isinstance(surrogate, Surrogate):
        check_tensor("The result of the objective", surrogate, t.logprobs)
        surrogate = Surrogate(surrogate, torch.ones_like(t.ratio), torch.zeros_like(t.mask))
    loss = surrogate.loss * correction.weights
    centering = None
    if recipe.centering:
        assert t.members is not None
        centering = _centering_term(recipe, t, t.members)
        loss = loss + t.advantages * (centering / mean_weight(step) if normalizes(recipe) else centering)
    return torch.where(correction.keep, loss, 0.0), objective_metrics(t, surrogate, correction.keep, centering)


def _add_penalties(
    loss: Tensor,
    recipe: Recipe,
    t: Tokens,
    ref_logprobs: Tensor | None,
    full_logprobs: Tensor | None,
    entropy: Tensor | None,
) -> tuple[Tensor, Metrics]:
    metrics = sum((Metrics.mean(f"loss/reference_kl{end}", 0, 0) for end in ("", "_support", "_vocabulary")), Metrics())
    if ref_logprobs is not None:
        kl = _MEASURE_ONLY if recipe.kl is None else recipe.kl
        policy = t
        if full_logprobs is not None:
            full = clean_logprobs(full_logprobs, t.mask, loss.dtype)
            policy = replace(t, logprobs=torch.where(t.clamped, full.detach(), full))
        estimates = kl(policy, clean_logprobs(ref_logprobs.detach(), t.mask, loss.dtype))
        measured = estimates.sum(), t.mask.sum()
        for key in ("loss/reference_kl", f"loss/reference_kl_{kl.over}"):
            metrics += Metrics.mean(key, *measured)
        if kl.coef:
            loss = loss + kl.coef * estimates
    if recipe.ratio_penalty:
        loss = loss + recipe.ratio_penalty * t.log_ratio.square()
    if recipe.needs_entropy and entropy is not None:
        loss = loss - recipe.entropy_bonus * torch.where(t.mask, entropy.to(loss.dtype), 0.0)
    return loss, metrics


def _check_members(members: "Members", logprobs: Tensor) -> None:
    if not hasattr(members, "has_sampler_logprobs"):
        raise ReplayError(f"members must be what score returns as .members, but is a {type(members).__name__}.")
    if members.shape is not None and members.shape != tuple(logprobs.shape):
        raise ReplayError(
            f"members belong to scores of shape {list(members.shape)}, but logprobs has shape {list(logprobs.shape)}. "
            "Take both from the same score call, and slice or pad the batch rather than its scores."
        )


def _checked_episode_tokens(
    tokens: Tensor, recipe: Recipe, lengths: Tensor, episodes: EpisodeIds | None, totals: Totals | None
) -> Tensor:
    if recipe.needs_whole_episodes:
        raise ReplayError("This recipe reads whole sequences. Keep each episode in one call, and pass episodes=.")
    if episodes is not None or totals is None:
        raise ReplayError("episode_tokens takes the place of episodes, and needs totals(masks, episodes=...).")
    check_tensor("episode_tokens", tokens, lengths, per_sequence=True)
    return tokens.reshape(-1, 1).to(lengths.dtype)


def _check_anchor(recipe: Recipe, old_logprobs: Tensor | None, members: "Members | None") -> None:
    if recipe.needs_old_logprobs and old_logprobs is None:
        raise ReplayError(
            f"{type(recipe.objective).__name__} already takes its ratio against the sampler, so a weight would count "
            "the mismatch twice. Pass old_logprobs (with one update per batch, logprobs.detach()), use "
            "objective=Reinforce(), or replace the weight with a rejection rule such as RatioBand."
        )
    if not recipe.needs_members:
        return
    setting = "centering=True" if recipe.centering else "Top-k DPPO"
    if old_logprobs is not None:
        raise ReplayError(f"{setting} is anchored on the sampler's member logprobs. Leave out old_logprobs.")
    if members is None or not members.has_sampler_logprobs:
        raise ReplayError(
            f"{setting} needs the sampler's logprob of every member of each token's support or top logprobs. Ask the "
            "engine for them and pass members=scores.members."
        )


def _check_reference(recipe: Recipe, logprobs: Tensor, ref_logprobs: Tensor | None, full: Tensor | None) -> None:
    is_full = recipe.kl is not None and recipe.kl.over == "vocabulary"
    reference = f"score(reference, batch, routes=False{', support=False' * is_full}).logprobs"
    if ref_logprobs is not None:
        check_tensor("ref_logprobs", ref_logprobs, logprobs)
    elif recipe.needs_ref_logprobs:
        raise ReplayError(f"The recipe's kl needs ref_logprobs: {reference}.")
    if full is not None:
        check_tensor("full_logprobs", full, logprobs)
        if not is_full:
            raise ReplayError('Only a kl with over="vocabulary" reads full_logprobs. Set that, or leave them out.')
    lacks_gradient = full is not None and recipe.needs_full_logprobs and logprobs.requires_grad > full.requires_grad
    if lacks_gradient or (is_full and ref_logprobs is not None and full is None):
        raise ReplayError(
            "A kl over the vocabulary needs full_logprobs with gradient: score(model, batch, full_logprobs=True)"
            f".full_logprobs. The reference's must be over the vocabulary too: {reference}."
        )


def _check_entropy(recipe: Recipe, logprobs: Tensor, entropy: Tensor | None) -> None:
    if entropy is not None:
        check_tensor("entropy", entropy, logprobs)
    if recipe.needs_entropy and (entropy is None or (logprobs.requires_grad and not entropy.requires_grad)):
        raise ReplayError("entropy_bonus needs entropy with gradient: score(model, batch, entropy_grad=True).entropy.")


def _centering_term(recipe: Recipe, t: Tokens, members: LiveMembers) -> Tensor:
    """`Σ_v sg(c_v)·log p_v` over each token's members, [B, C]. The loss gains the advantage times this.

    If `f_v` is the factor that the recipe would put on `∇log p_v` had member v been sampled, `c_v = q_v·f_v`, which is
    exact over a replayed support. Beyond top logprobs, the sampler is taken to be the trainer rescaled to the sampler's
    tail mass. Since `Σ p_v·∇log p_v = 0` over the vocabulary, that tail can be written in terms of the members.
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
    t = anchor(candidates, m, m.mask)
    surrogate = recipe.objective(t)
    assert isinstance(surrogate, Surrogate)
    factor = surrogate.scale * ~t.clamped
    if not isinstance(recipe.objective, Reinforce):
        factor = factor * t.ratio
    if recipe.weight is not None:
        factor = factor * recipe.weight(m)
    return factor.view_as(logprobs)
