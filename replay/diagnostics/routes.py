"""Find the recorded routes that do not belong to their tokens. The doctor and the trainer's check both use this.

A recorded expert is *missed* if the trainer's router would not choose it. Rounding misses a few; unrelated routes miss
as many as *chance* does, which depends on the count of experts, top-k and how skewed the loads are. So each rate is
taken relative to chance. The evidence against some routes is the log-likelihood ratio of a high rate against the rate
in the rest of the data, and it must reach DECISIVE plus the logarithm of the number of places that were searched.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from replay.diagnostics.text import some
from replay.rollouts import Experience

# In nats: a likelihood ratio of 160,000.
DECISIVE = 12.0
_MOST_PER_TOKEN = 4.0
# A token that sits near a tie in one layer tends to in the next, and again wherever its text is repeated.
_INDEPENDENT_LAYERS = 8
_INDEPENDENT_REPEATS = 2
# How many times the usual rate a stretch may miss, from stale routes to unrelated ones.
_STALE_FACTORS = (6.0, 25.0)
_UNRELATED_FACTOR = 1e9
# The usual rate is taken to be at least this many experts a row, and at most this share of chance.
_FEWEST_MISSED, _MOST_NOISE = 0.02, 0.5
# Where more than this share of the routes is wrong, the others agree by luck and show nothing.
_NEARLY_ALL = 0.75
_NEAR_CHANCE, _AT_CHANCE = 0.7, 0.9
_STANDS_OUT = 2.5
_LAST_TOKENS = 4


@dataclass(frozen=True, eq=False)
class RouteComparison:
    """One sample's recorded routes against the routers' own choices, at T positions in L layers.

    Attributes:
        token_pairs: [T] a number for each token together with the one before it.
        missed: [T, L] the share of the recorded experts that are missed; 0 where none were recorded.
        chance: [T, L] what that share would be at a random position of the sample; 0 where none were recorded.
    """

    origin: str
    prompt_length: int
    top_k: int
    token_pairs: Tensor
    missed: Tensor
    chance: Tensor

    def without(self, spans: Sequence["Span"]) -> "RouteComparison":
        kept = torch.ones_like(self.missed)
        for span in spans:
            kept[span.start : span.end, span.layers or slice(None)] = 0
        return replace(self, missed=self.missed * kept, chance=self.chance * kept)


@dataclass(frozen=True)
class Span:
    """The routes of one sample from position `start` up to `end`, in `layers` or, if that is empty, in all of them.

    Attributes:
        missed, usual, chance: the share of experts missed here, in the rest of the data, and by unrelated routes.
        is_local: later tokens or layers of the sample agree again, which other weights would not allow.
        has_first_layer: noise grows with depth, and even coarse quantisation leaves that layer far from chance.
        is_proven: the evidence is decisive. Otherwise it is within DECISIVE / 2 of that.
    """

    sample: int
    origin: str
    start: int
    end: int
    layers: list[int]
    missed: float
    usual: float
    chance: float
    is_local: bool
    has_first_layer: bool
    is_proven: bool

    @property
    def is_unrelated(self) -> bool:
        return self.missed >= _NEAR_CHANCE * self.chance

    @property
    def stands_out(self) -> bool:
        return self.missed >= _STANDS_OUT * self.usual

    def __str__(self) -> str:
        layers = f" in layer{'s' * (len(self.layers) > 1)} {some(map(str, self.layers), ', ', 8)}"
        return f"positions {self.start} to {self.end - 1} of {self.origin}{layers if self.layers else ''}"


def misses(recorded: Tensor, own: Tensor) -> Tensor:
    """[T, L] the share of the recorded experts that the router would not choose; NaN where none were recorded."""
    is_missed = (recorded[..., :, None] != own[..., None, :]).all(dim=-1)
    return is_missed.float().mean(dim=-1).masked_fill((recorded[..., 0] < 0) | (own[..., 0] < 0), torch.nan)


def log_likelihood_ratio(missed: Tensor, rate: Tensor, against: Tensor) -> Tensor:
    """For each expert, how much better `rate` explains the share that was `missed` than the rate `against` does."""
    rate, against = rate.clamp(1e-4, 0.98), against.clamp(1e-4, 0.98)
    return missed * (rate / against).log() + (1 - missed) * ((1 - rate) / (1 - against)).log()


def compare_routes(experience: Experience, own: Tensor, disagreement: Tensor) -> RouteComparison:
    """Compare the record with `own` [T, L, K], from a pass without replay, and `disagreement` [T, L], from one with.

    A miss must show in both, because each has false alarms that the other lacks. Left to itself, a router that flips
    once changes the layers above. Forced onto wrong routes, the model passes wrong states on.
    """
    recorded, tokens = experience.routed_experts, experience.tokens[:-1].long()
    assert recorded is not None
    missed = misses(recorded, own)
    chosen, given = (routes.long().clamp(min=0).transpose(0, 1) for routes in (own, recorded))
    counts = torch.zeros(len(chosen), int(max(chosen.max(), given.max())) + 1)
    counts.scatter_add_(1, chosen.flatten(1), torch.ones(chosen.flatten(1).shape))
    chance = 1 - counts.gather(1, given.flatten(1)).view(given.shape).mean(dim=2).T / len(tokens)
    return RouteComparison(
        origin=str(experience.origin),
        prompt_length=experience.prompt_length,
        top_k=recorded.shape[-1],
        token_pairs=(tokens.roll(1) << 32) + tokens,
        missed=missed.nan_to_num() * disagreement,
        chance=chance * missed.isfinite(),
    )


def find_wrong_routes(samples: Mapping[int, RouteComparison]) -> list[Span]:
    """Find the spans of wrong routes. A first search sets suspects aside, to measure the usual rate without them."""
    if not samples:
        return []
    # A stale cache spoils prompts and a lagging capture completions; the cleaner of the two shows what is usual.
    prompts = _noise([(each, slice(each.prompt_length)) for each in samples.values()])
    completions = _noise([(each, slice(each.prompt_length, None)) for each in samples.values()])
    suspects = _search(samples, min(prompts, completions, key=lambda noise: float(noise.mean())), DECISIVE + 2)
    rest = [each.without([span for span in suspects if span.sample == key]) for key, each in samples.items()]
    noise = _noise([(each, slice(None)) for each in rest])
    left, given = (sum(each.chance.sum() for each in part) for part in (rest, samples.values()))
    if left < (1 - _NEARLY_ALL) * given:
        noise.fill_(_MOST_NOISE)
    return _search(samples, noise, DECISIVE + math.log(sum(each.missed.numel() for each in samples.values())))


def describe_spans(spans: Sequence[Span]) -> str:
    rates = [(span.missed, span.usual, span.chance) for span in spans]
    missed, usual, chance = np.average(rates, axis=0, weights=[span.end - span.start for span in spans])
    looks = "unrelated to their tokens" if all(span.is_unrelated for span in spans) else "stale"
    elsewhere = f"{usual:.1%} elsewhere and " if any(span.stands_out for span in spans) else ""
    return (
        f"The routes at {some(map(str, spans))} look {looks}: the routers would choose other experts for "
        f"{missed:.0%} of those recorded, against {elsewhere}{chance:.0%} by chance."
    )


def _noise(parts: Sequence[tuple[RouteComparison, slice]]) -> Tensor:
    """[L] the usual rate as a share of chance: the median of a layer and its neighbours."""
    missed = torch.stack([each.missed[positions].sum(dim=0) for each, positions in parts]).sum(dim=0).numpy()
    chance = torch.stack([each.chance[positions].sum(dim=0) for each, positions in parts]).sum(dim=0).numpy()
    known = np.flatnonzero(chance >= 1)
    if not len(known):
        return torch.full((len(chance),), _MOST_NOISE)
    # All layers together start from two misses at the highest rate, and each layer from two at the rate of all.
    prior = 2 / parts[0][0].top_k
    overall = (missed.sum() + prior) / (chance.sum() + prior / _MOST_NOISE)
    shares = np.pad((missed[known] + prior) / (chance[known] + prior / overall), 1, mode="reflect")
    medians = np.median([shares[:-2], shares[1:-1], shares[2:]], axis=0)
    return torch.tensor(np.interp(np.arange(len(chance)), known, medians)).float().clamp(max=_MOST_NOISE)


def _search(samples: Mapping[int, RouteComparison], noise: Tensor, threshold: float) -> list[Span]:
    """Find layers that are wrong throughout, which short samples can prove together, and then stretches of each."""
    missed, chance, token_pairs = (
        torch.cat([getattr(each, name) for each in samples.values()]) for name in ("missed", "chance", "token_pairs")
    )
    pooled = replace(next(iter(samples.values())), missed=missed, chance=chance, token_pairs=token_pairs)
    is_wrong = _Scan(pooled, noise).by_layer(most_noise=_MOST_NOISE).sum(dim=0) >= DECISIVE + math.log(len(noise))
    # Noise can tip a skewed layer towards one expert for most tokens, but leaves it measurably better than chance.
    expected, spread = chance.sum(dim=0), ((chance * (1 - chance)).sum(dim=0) / pooled.top_k).sqrt()
    is_wrong &= missed.sum(dim=0) >= (expected - 3 * spread).clamp(_NEAR_CHANCE * expected, _AT_CHANCE * expected)
    spans = []
    for key, each in samples.items():
        scan = _Scan(each, noise)
        is_cleared = (scan.by_layer().sum(dim=0) < -_MOST_PER_TOKEN) | ~scan.has_routes
        layers = is_wrong & ~is_cleared
        whole = [scan.span(key, 0, len(each.missed), layers, is_proven=True)] if layers.any() else []
        spans += whole
        if not whole or whole[0].layers:
            spans += _Scan(each.without(whole), noise).stretches(key, threshold)
    return spans


class _Scan:
    """The evidence against each route of one sample."""

    def __init__(self, sample: RouteComparison, noise: Tensor) -> None:
        self._sample, self._noise = sample, noise
        self.has_routes = sample.chance.any(dim=0)
        _, kinds, repeats = sample.token_pairs.unique(return_inverse=True, return_counts=True)
        self._weights = (_INDEPENDENT_REPEATS / repeats[kinds]).clamp(max=1)[:, None]

    def by_layer(self, most_noise: float = 1.0) -> Tensor:
        """[T, L] the evidence that one layer is unrelated. An honest one may be twice as noisy as its neighbours."""
        noise = (1 - (1 - self._noise) ** 2).clamp(max=most_noise)
        return self._weights * self._evidence(noise, _UNRELATED_FACTOR).clamp(max=_MOST_PER_TOKEN)

    def by_token(self, factor: float, layers: Tensor) -> Tensor:
        """[T, 1] the evidence that all of `layers` miss `factor` times the usual rate."""
        total = self._evidence(self._noise, factor)[:, layers].sum(dim=1, keepdim=True)
        independent = min(1, _INDEPENDENT_LAYERS / max(int(layers.sum()), 1))
        return self._weights * (total * independent).clamp(max=_MOST_PER_TOKEN)

    def stretches(self, key: int, threshold: float) -> Iterator[Span]:
        """Find disjoint stretches of wrong routes, the strongest first."""
        together = [self.by_token(factor, self.has_routes) for factor in (*_STALE_FACTORS, _UNRELATED_FACTOR)]
        candidates = torch.cat([self.by_layer(), *together], dim=1)
        is_free = torch.ones(len(candidates), 1, dtype=torch.bool)
        while True:
            evidence, start, end = best_stretch(candidates, is_free)
            if evidence < threshold - DECISIVE / 2:
                return
            layers = self._guilty_layers(start, end)
            # The rate that it really has places its edges more sharply than the one that found it.
            missed, usual, _ = self._rates(slice(start, end), layers)
            _, start, end = best_stretch(self.by_token(max(missed / usual, _STALE_FACTORS[0]), layers), is_free)
            is_free[start:end] = False
            yield self.span(key, start, end, layers, is_proven=evidence >= threshold)

    def span(self, key: int, start: int, end: int, layers: Tensor, *, is_proven: bool) -> Span:
        weights, length = self._sample.chance[start:end].sum(dim=0), len(self._sample.chance)
        named = layers.nonzero().flatten().tolist() if weights[layers].sum() <= _NEARLY_ALL * weights.sum() else []
        missed, usual, chance = self._rates(slice(start, end), layers if named else self.has_routes)
        from_first, stands_out = not named or not self.has_routes[: named[0]].any(), missed >= _STANDS_OUT * usual
        if named:
            others = self.has_routes & ~layers
            missed_there, _, chance_there = self._rates(slice(start, end), others)
            recovers = len(named) == 1 or bool(others[named[0] :].any() and others.sum() >= len(named))
            is_local = recovers and missed_there < _NEAR_CHANCE * chance_there and (stands_out or from_first)
        else:
            later = self._rates(slice(max(end, length - 8 * _LAST_TOKENS), None), self.has_routes)[0]
            is_local = stands_out and end <= length - _LAST_TOKENS and missed >= 2 * _STANDS_OUT * later
        return Span(key, self._sample.origin, start, end, named, missed, usual, chance, is_local, from_first, is_proven)

    def _guilty_layers(self, start: int, end: int) -> Tensor:
        """[L] the layers that look unrelated, or all layers if there is real evidence against the others too."""
        is_unrelated = self.by_layer()[start:end].sum(dim=0) > _MOST_PER_TOKEN
        others = self.by_token(_STALE_FACTORS[0], self.has_routes & ~is_unrelated)[start:end].sum()
        return is_unrelated if is_unrelated.any() and others < _MOST_PER_TOKEN else self.has_routes

    def _usual(self, noise: Tensor) -> Tensor:
        return (noise * self._sample.chance).clamp(min=_FEWEST_MISSED / self._sample.top_k)

    def _evidence(self, noise: Tensor, factor: float) -> Tensor:
        """[T, L] in nats, for `factor` times the usual rate, or chance if that is lower. 0 without a record."""
        sample, usual = self._sample, self._usual(noise)
        return sample.top_k * log_likelihood_ratio(sample.missed, sample.chance.clamp(usual, factor * usual), usual)

    def _rates(self, positions: slice, layers: Tensor) -> list[float]:
        """The mean of missed, usual and chance over the recorded routes there."""
        values = torch.stack([self._sample.missed, self._usual(self._noise), self._sample.chance])[:, positions]
        return values[:, layers & (values[2] > 0)].mean(dim=1).tolist()


def best_stretch(evidence: Tensor, is_free: Tensor) -> tuple[float, int, int]:
    """The largest sum over consecutive free positions in any column of `evidence` [T, columns], its start and end."""
    # A slight cost keeps positions without evidence off a stretch's ends.
    totals = torch.where(is_free, evidence.double() - 1e-6, -1e6).cumsum(dim=0)
    totals = torch.cat([torch.zeros_like(totals[:1]), totals])
    last, column = divmod(int((totals[1:] - totals.cummin(dim=0).values[:-1]).argmax()), evidence.shape[1])
    start = int(totals[: last + 1, column].argmin())
    return float(totals[last + 1, column] - totals[start, column]), start, last + 1
