"""The figures that the doctor shows whatever it finds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay.diagnostics.doctor.diagnosis import Estimate, Remedy, ScoredSample, WorstToken
from replay.diagnostics.doctor.passes import Scored
from replay.diagnostics.doctor.table import Table
from replay.rollouts import Experience

_RESAMPLES = 1000
_LARGEST_LOG_RATIO = 20.0
_WORST_TOKENS = 8
_CONTEXT_TOKENS = 12


def remedy(name: str, table: Table, trainer_logprobs: Tensor) -> Remedy:
    """Every remedy gets the same resamples, so their intervals move together."""
    log_ratio = (trainer_logprobs - table.sampler_logprobs()).double().clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
    tokens = torch.bincount(table.sample).numpy()
    draws = np.random.default_rng(0).integers(len(tokens), size=(_RESAMPLES, len(tokens)))

    def estimate(values: Tensor) -> Estimate:
        sums = torch.bincount(table.sample, weights=values).numpy()
        if len(tokens) == 1:
            return Estimate(float(values.mean()), None, None)
        low, high = np.quantile(sums[draws].sum(axis=1) / tokens[draws].sum(axis=1), [0.025, 0.975])
        return Estimate(float(values.mean()), float(low), float(high))

    return Remedy(name, estimate(-log_ratio), estimate(log_ratio.expm1() - log_ratio), estimate(log_ratio.exp()))


def disagreement_map(experience: Experience, scored: Scored) -> Tensor:
    """[T-1, L] 1 or 0 where a route was replayed, NaN elsewhere. The sample must have routes."""
    assert experience.routed_experts is not None and scored.disagreement is not None
    return scored.disagreement.float().masked_fill(experience.routed_experts[..., 0] < 0, torch.nan)


def scored_sample(experience: Experience, scored: Scored, trainer_logprobs: Tensor, tokenizer: Any) -> ScoredSample:
    ids, mask = tuple(experience.tokens.tolist()), experience.action_mask
    return ScoredSample(
        origin=str(experience.origin),
        token_ids=ids,
        texts=tuple(_text(token, tokenizer) for token in ids),
        prompt_length=experience.prompt_length,
        sampler_logprobs=experience.logprobs.float().masked_fill(~mask, torch.nan),
        trainer_logprobs=torch.full(mask.shape, torch.nan).masked_scatter(mask, trainer_logprobs),
        route_disagreement=None if experience.routed_experts is None else disagreement_map(experience, scored),
    )


def _text(token: int, tokenizer: Any) -> str:
    """A model's vocabulary is often padded beyond its tokenizer's."""
    if tokenizer is None or token >= len(tokenizer):
        return f"<{token}>"
    return tokenizer.decode([token], clean_up_tokenization_spaces=False)


def disagreement_by_layer(samples: Mapping[int, ScoredSample]) -> dict[int, float]:
    maps = [each.route_disagreement for each in samples.values() if each.route_disagreement is not None]
    shares = torch.cat(maps).nanmean(dim=0) if maps else torch.zeros(0)
    return {layer: float(share) for layer, share in enumerate(shares) if share.isfinite()}


def worst_tokens(samples: Mapping[int, ScoredSample]) -> tuple[WorstToken, ...]:
    """A token that several samples of a group drew after the same text is listed once."""
    ranked = []
    for index, sample in samples.items():
        gaps = (sample.trainer_logprobs - sample.sampler_logprobs).abs().nan_to_num(-1.0)
        values, places = gaps.topk(min(_WORST_TOKENS, len(gaps)))
        ranked += [(gap, index, place) for gap, place in zip(values.tolist(), places.tolist(), strict=True) if gap > 0]
    worst: dict[tuple[int, ...], WorstToken] = {}
    for _, index, place in sorted(ranked, key=lambda entry: -entry[0]):
        sample = samples[index]
        position = sample.prompt_length + place
        token = WorstToken(
            sample=index,
            position=position,
            text=sample.texts[position],
            context="".join(sample.texts[max(0, position - _CONTEXT_TOKENS) : position]),
            sampler_logprob=float(sample.sampler_logprobs[place]),
            trainer_logprob=float(sample.trainer_logprobs[place]),
        )
        worst.setdefault(sample.token_ids[: position + 1], token)
        if len(worst) == _WORST_TOKENS:
            break
    return tuple(worst.values())
