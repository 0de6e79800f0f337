"""Each family's gate weights as a formula of the router's logits `[N, E]` and the chosen ids `[N, K]`.

These are written from the published rules, in float64, and share no code with transformers or with `replay`.
"""

from dataclasses import dataclass

import torch

SCORES = {
    "softmax": lambda logits: logits.exp() / logits.exp().sum(dim=1, keepdim=True),
    "sigmoid": lambda logits: 1 / (1 + (-logits).exp()),
    "sqrt-softplus": lambda logits: logits.exp().log1p().sqrt(),
}


@dataclass(frozen=True)
class Gating:
    """Choice biases and group limits only steer the choice, so they have no place here."""

    score: str
    renormalised: bool = True
    scale: float = 1.0

    def __str__(self):
        return self.score + ", renormalised" * self.renormalised + ", scaled" * (self.scale != 1)

    def weights(self, router, logits, ids):
        chosen = SCORES[self.score](logits).gather(1, ids)
        return self.scale * (chosen / chosen.sum(dim=1, keepdim=True) if self.renormalised else chosen)


class PerExpertScale:
    def __str__(self):
        return "softmax, renormalised, learned scale per expert"

    def weights(self, router, logits, ids):
        return Gating("softmax").weights(router, logits, ids) * router.per_expert_scale[ids]


class UnitNorm:
    def __str__(self):
        return "softmax, divided by its p-norm"

    def weights(self, router, logits, ids):
        chosen = logits.gather(1, ids).exp()
        return chosen / chosen.square().sum(dim=1, keepdim=True).sqrt()


@dataclass(frozen=True)
class WithSharedExperts:
    scale: float

    def __str__(self):
        return "sigmoid, renormalised together with the shared experts, scaled"

    def weights(self, router, logits, ids):
        scores = SCORES["sigmoid"](logits)
        chosen, shared = scores.gather(1, ids), scores[:, router.num_experts :]
        return self.scale * router.global_scale * chosen / (chosen.sum(1, keepdim=True) + shared.sum(1, keepdim=True))


class WithSkip:
    def __str__(self):
        return "softmax; the last id skips the experts"

    def weights(self, router, logits, ids):
        return SCORES["softmax"](logits).gather(1, ids) * (ids < logits.shape[1] - 1)


@dataclass(frozen=True)
class Sparsemixer:
    margin: float

    def __str__(self):
        return "sparsemixer"

    def weights(self, router, logits, ids):
        return torch.stack([self._row(row, pair) for row, pair in zip(logits, ids.tolist(), strict=True)])

    def _row(self, logits, pair):
        values = logits.tolist()
        left, weights = set(range(len(values))), {}
        for pick in sorted(pair, key=lambda expert: -values[expert]):
            top = max(values[expert] for expert in left)
            rivals = {e for e in left if top - values[e] <= self.margin * max(abs(values[e]), top)} | {pick}
            weights[pick] = logits[pick].exp() / logits[sorted(rivals)].exp().sum()
            left.remove(pick)
        return torch.stack([weights[expert] for expert in pair])
