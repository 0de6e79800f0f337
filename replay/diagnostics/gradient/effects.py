"""Sizes and angles of gradients with the sampling noise removed, from the products of independent parts of the data."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from replay.diagnostics.remedies import Estimate, resamples
from replay.diagnostics.text import as_setting, count, paragraph, visible

# With fewer parts, the bootstrap's intervals miss too often.
FEWEST_FOR_INTERVALS = 8


@dataclass(frozen=True)
class Effect:
    """The gradient of one way of training. Sizes are norms for a mean over tokens, and angles are in degrees.

    Attributes:
        drift: the size of the expected gradient if every advantage were 1.
        gradient: the size of the expected gradient. This and the rest are None without rewards that differ.
        drift_ratio: the one over the other. None where noise hides the gradient.
        turn: the angle between the expected gradient and the fully replayed one. None where noise hides either.
        batch_turn: that angle on these samples as they are, noise included: what one update on them would see.
    """

    name: str
    drift: Estimate
    gradient: Estimate | None = None
    drift_ratio: Estimate | None = None
    turn: Estimate | None = None
    batch_turn: Estimate | None = None


@dataclass(frozen=True)
class Gradient:
    """What `replay doctor --gradient` found.

    Attributes:
        effects: only those that the data allows.
        reference: the name of the fully replayed one, which the others turn from.
        recipe: the loss of the effect named "recipe", in words.
        settings: the trainer's config keys with the values to use. `advice` gives the reasons.
        parameters: how many were differentiated. `kept_parameters` of them, drawn at random, stand for all.
        parts: how many independent parts the samples were split into.
    """

    effects: tuple[Effect, ...]
    reference: str
    recipe: str
    settings: dict[str, Any]
    advice: tuple[str, ...]
    notes: tuple[str, ...]
    parameters: int
    kept_parameters: int
    parts: int
    sequences: int
    tokens: int

    def to_dict(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    def table(self) -> Iterator[str]:
        if self.effects:
            yield "Gradient of each way of training (sampling noise removed; 95% bootstrap intervals over groups)"
            yield f"  {'':11}{'drift':33}{'real gradient':33}drift / gradient"
            for each in self.effects:
                sizes = f"{cell(each.drift, '.2e'):33}{cell(each.gradient, '.2e'):33}"
                yield f"  {each.name:11}{sizes}{cell(each.drift_ratio, '.3f')}"
            if any(each.batch_turn for each in self.effects):
                yield f"\nDegrees by which each turns from `{self.reference}`"
                yield f"  {'':11}{'in expectation':33}on this batch, noise included"
            for each in self.effects:
                if each.batch_turn and each.name != self.reference:
                    yield f"  {each.name:11}{cell(each.turn, '.1f'):33}{cell(each.batch_turn, '.1f')}"
            yield "\n" + paragraph(
                f"Drift is the gradient of a constant reward, and zero when nothing is wrong. `recipe` is "
                f"{self.recipe}. Measured on {count(self.parameters, 'parameter')} and {count(self.tokens, 'token')} "
                f"in {count(self.parts, 'independent part')}."
            )
        yield from (paragraph(f"Note: {note}") for note in self.notes)

    def conclusion(self) -> Iterator[str]:
        yield "Settings to use"
        yield from (f"- {paragraph(sentence, '  ').lstrip()}" for sentence in self.advice)
        if self.settings:
            pairs = (f"{key}={as_setting(value)}" for key, value in self.settings.items())
            yield f"\n  {visible(' '.join(pairs))}"


def cell(estimate: Estimate | None, style: str) -> str:
    return "-" if estimate is None else estimate.text(style)


def estimate_effects(
    drifts: Mapping[str, Tensor], gradients: Mapping[str, Tensor], tokens: list[int], reference: str
) -> tuple[Effect, ...]:
    """From [parts, coordinates] sums over each part's `tokens`. `gradients` is empty without rewards."""
    products = _Products(tokens)

    def effect(name: str) -> Effect:
        drift = products.size(drifts[name])
        if not gradients:
            return Effect(name, _estimate(drift))
        own, replayed = gradients[name], gradients[reference]
        size = products.size(own)
        is_clear = _is_clear(size)
        return Effect(
            name,
            _estimate(drift),
            _estimate(size),
            _estimate(drift / size.clip(min=1e-30)) if is_clear else None,
            products.angle(own, replayed) if is_clear and _is_clear(products.size(replayed)) else None,
            products.angle(own, replayed, with_noise=True),
        )

    return tuple(map(effect, drifts))


class _Products:
    """Inner products of mean gradients. Each result holds the value for the data, then one for each resample.

    The parts' noise is independent, so it cancels in the product of two different parts, and adds up in a part's
    product with itself. Leaving those out removes it, as halving the samples would, but uses every pair.
    """

    def __init__(self, tokens: list[int]) -> None:
        parts = len(tokens)
        draws = resamples(parts)[: None if parts >= FEWEST_FOR_INTERVALS else 0]
        self._repeats = np.array([np.bincount(each, minlength=parts) for each in (range(parts), *draws)])
        self._token_pairs = np.outer(tokens, tokens)

    def size(self, sums: Tensor) -> np.ndarray:
        return np.sqrt(self._mean(sums, sums).clip(min=0))

    def angle(self, left: Tensor, right: Tensor, with_noise: bool = False) -> Estimate:
        across, *squares = (self._mean(*pair, with_noise) for pair in ((left, right), (left, left), (right, right)))
        lengths = np.sqrt(np.prod(np.clip(squares, 0, None), axis=0))
        cosines = np.divide(across, lengths, out=np.zeros_like(across), where=lengths > 0)
        return _estimate(np.degrees(np.arccos(cosines.clip(-1, 1))))

    def _mean(self, left: Tensor, right: Tensor, with_noise: bool = False) -> np.ndarray:
        pairs = np.stack([(left.double() @ right.double().T).numpy(), self._token_pairs])
        if not with_noise:
            pairs = pairs * (1 - np.eye(len(left)))
        products, tokens = np.einsum("ri,kij,rj->kr", self._repeats, pairs, self._repeats, optimize=True)
        return products / tokens.clip(min=1)


def _estimate(values: np.ndarray) -> Estimate:
    return Estimate.from_resamples(values[0], values[1:])


def _is_clear(sizes: np.ndarray) -> bool:
    return bool(_estimate(sizes).low)
