"""What the records show without a model: how they fit each other, and the trainer's logprobs if a dump has them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from replay.diagnostics.causes import findings as wording
from replay.diagnostics.causes.repair import DECISIVE_DEVIATIONS, SHIFTS
from replay.diagnostics.causes.table import MAX_SHIFT
from replay.diagnostics.diagnosis import Diagnosis, Finding, ScoredSample, worst_of
from replay.diagnostics.remedies import Remedy, measure_remedy, sequence_sums
from replay.diagnostics.text import count, decoder_of
from replay.errors import ReplayError
from replay.metrics import REGISTRY
from replay.rollouts import Experience
from replay.rollouts.experience import TRAINER_LOGPROBS
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.summary import summarise
from replay.rollouts.support import is_replayed
from replay.values import floats, located

_LOGPROB_SHIFTS = [shift for shift in SHIFTS if abs(shift) <= MAX_SHIFT]
_FEWEST = 24
_CERTAIN = -1e-4  # the lowest logprob that counts as probability 1
_SMALLEST_BIAS = 1e-3
_HEALTHY_K3 = REGISTRY["mismatch/k3"].healthy[1] or 0.0
# How many pairs of tokens it takes before routes that ignore the tokens are suspect.
_PAIRS_TO_DOUBT = 200


def examine_records(samples: Sequence[Experience], tokenizer: Any, total: int) -> Diagnosis:
    decode = decoder_of(tokenizer)
    shown = [ScoredSample.of(each, trainer_logprobs(each), None, decode) for each in samples]
    sampler = _end_to_end([each.sampler_logprobs.numpy() for each in shown], np.nan)
    trainer = _end_to_end([each.trainer_logprobs.numpy() for each in shown], np.nan)
    alone = _end_to_end([has_support_of_one(each) for each in samples], False)
    as_drawn = [np.full(each.completion_length, each.logprob_kind in (None, "processed")) for each in samples]

    remedy, routes = trainer_remedy(samples), _RoutesByToken(samples)
    findings = list(_supports_of_one(sampler, alone & _end_to_end(as_drawn, False)))
    if remedy is not None and not findings:
        findings += _against_trainer(sampler, trainer, remedy, samples)
    undecided = list(routes.doubts())
    if remedy is not None and not findings and remedy.k3.value > _HEALTHY_K3:
        undecided.append(f"k3 is {remedy.k3.value:.3g}, above the healthy {_HEALTHY_K3:g}, but too few tokens show it.")
    notes = [
        f"Missing {gap['what']} in {count(gap['experiences'], 'sequence')}. {gap['fix']}"
        for gap in summarise(samples)["missing"]
    ]
    if remedy is None:
        notes.append("The trainer's logprobs are not in the data, so the mismatch itself was not measured.")
    return Diagnosis(
        findings=(*findings, *routes.findings()),
        undecided=tuple(undecided),
        notes=tuple(notes),
        logprob_kind="processed" if alone.sum() >= _FEWEST and (sampler[alone] > _CERTAIN).all() else None,
        remedies=() if remedy is None else (remedy,),
        router_disagreement={},
        single_member_share=float(alone.sum() / np.isfinite(sampler).sum()),
        worst_tokens=worst_of(shown),
        samples=tuple(shown),
        total_sequences=total,
        has_model=False,
    )


def trainer_logprobs(experience: Experience) -> torch.Tensor:
    """[C] as a dump holds them. NaN where it has none, and on tokens without loss."""
    values = np.full(experience.completion_length, np.nan, np.float32)
    if (stored := experience.info.get(TRAINER_LOGPROBS)) is not None:
        with located(experience.origin):
            if len(values := floats(stored, TRAINER_LOGPROBS)) != experience.completion_length:
                raise ReplayError(
                    f"{TRAINER_LOGPROBS} has {len(values)} entries for {experience.completion_length} completion "
                    "tokens. It needs one for each."
                )
    return torch.tensor(values).float().masked_fill(~experience.action_mask, torch.nan)


def trainer_remedy(samples: Sequence[Experience]) -> Remedy | None:
    """The mismatch that the trainer itself saw, over the samples that have its logprobs."""
    log_ratios = [trainer_logprobs(each) - each.logprobs for each in samples]
    sums = [sequence_sums(known) for each in log_ratios if len(known := each[~each.isnan()])]
    return measure_remedy("trainer", sums) if sums else None


def _supports_of_one(sampler: np.ndarray, alone: np.ndarray) -> Iterator[Finding]:
    """The only token that could be drawn had probability 1."""
    if not (uncertain := int((sampler[alone] < _CERTAIN).sum())):
        return
    evidence = f"Of {count(int(alone.sum()), 'token')} with a support of one, {uncertain:,} have a logprob below 0."
    for shift in _LOGPROB_SHIFTS:
        moved = np.roll(sampler, -shift)[alone]
        if np.isfinite(moved).sum() >= _FEWEST and not (moved < _CERTAIN).any():
            yield wording.logprobs_shifted(shift, f"{evidence} Allowing for the shift, none has.")
            return
    yield wording.raw_logprobs(None, f"The logprobs were taken before truncation. {evidence}")


def _against_trainer(
    sampler: np.ndarray, trainer: np.ndarray, remedy: Remedy, samples: Sequence[Experience]
) -> Iterator[Finding]:
    """If the tokens were drawn as the sampler's logprobs say, mean r is 1 and k1 is positive under any weights."""
    log_ratios = (trainer - sampler).astype(np.float64).clip(-20, 20)
    gaps = {shift: np.abs(trainer - np.roll(sampler, -shift)).clip(max=2) for shift in (0, *_LOGPROB_SHIFTS)}
    shift = min(gaps, key=lambda each: _mean(gaps[each], default=np.inf))
    k1, k3, ratio = remedy.k1.value, remedy.k3.value, remedy.ratio_mean.value
    measured = f"Over {count(int(np.isfinite(log_ratios).sum()), 'token')}, k1 is {k1:.3g} and k3 is {k3:.3g}."
    if _mean(gaps[shift]) < _mean(gaps[0]) / 2 and _is_positive(gaps[0] - gaps[shift]):
        yield wording.logprobs_shifted(
            shift,
            f"Allowing for that lowers the mean gap to the trainer's logprobs from {_mean(gaps[0]):.3g} to "
            f"{_mean(gaps[shift]):.3g}. The trainer's may be off the other way instead: only the model can tell.",
        )
    elif k1 > 1.5 * k3 and ratio < 1 - _SMALLEST_BIAS and _is_positive(-np.expm1(log_ratios)):
        has_support = any(is_replayed(each.support) for each in samples)
        yield Finding(
            "hidden_truncation",
            f"The mean ratio is {ratio:.4f}, so the sampler could not draw {1 - ratio:.1%} of the probability that the "
            f"trainer counts: it truncates, and the trainer's softmax does not. {measured}",
            "Restrict the trainer's softmax to the recorded support, as replay.score does."
            if has_support
            else wording.truncation_fix(samples[0].engine),
            {"ratio_mean": ratio},
        )
    elif k1 < -_SMALLEST_BIAS and _is_positive(log_ratios):
        yield wording.raw_logprobs(
            None,
            "The trainer finds the drawn tokens likelier than the sampler's logprobs say, so those were taken before "
            f"the temperature or the truncation that the tokens were drawn with. {measured}",
        )
    elif k3 > _HEALTHY_K3 and _is_positive(np.abs(log_ratios)):
        yield Finding(
            "large_mismatch",
            f"The trainer's logprobs are far from the sampler's. {measured} A healthy k3 is at most {_HEALTHY_K3:g}.",
            "Pass --model, with the weights that the engine served, to find the cause.",
            {"k3": k3},
        )


class _RoutesByToken:
    """Pairs of occurrences of one token between different neighbours.

    The first router sees mostly the token itself, so a pair's routes agree best in the rows that belong to it.
    """

    def __init__(self, samples: Sequence[Experience]) -> None:
        routed = [
            (each.tokens.numpy(), each.routed_experts.numpy()) for each in samples if each.routed_experts is not None
        ]
        routed = [(tokens, routes) for tokens, routes in routed if routes.shape[2] == routed[0][1].shape[2]]
        self._overlaps = dict.fromkeys((0, *SHIFTS), np.zeros(0))
        if routed:
            tokens = _end_to_end([tokens[:-1] for tokens, _ in routed], -1)
            rows = _end_to_end(
                [routes[:, (routes > 0).any(axis=(0, 2)).argmax()] for _, routes in routed], NOT_RECORDED
            )
            pairs = _pairs(tokens)
            self._overlaps = {shift: _overlap(*rows[pairs + shift]) for shift in self._overlaps}
        self._means = {shift: _mean(each) for shift, each in self._overlaps.items()}
        self._by_chance = sorted(self._means, key=self._means.__getitem__)[len(self._means) // 2]
        self._best = max(self._means, key=self._means.__getitem__)

    def findings(self) -> Iterator[Finding]:
        best, own, chance = (self._means[shift] for shift in (self._best, 0, self._by_chance))
        if best - chance > 2 * (own - chance) and self._exceeds(self._best, 0):
            evidence = (
                f"Two occurrences of a token share {best:.0%} of their first layer's experts in those rows, and "
                f"{own:.0%} in their own."
            )
            yield wording.routes_shifted(self._best, 0, evidence)

    def doubts(self) -> Iterator[str]:
        pairs = int(np.isfinite(self._overlaps[0]).sum())
        if pairs >= _PAIRS_TO_DOUBT and not self._exceeds(self._best, self._by_chance):
            yield (
                f"In {count(pairs, 'pair')} of equal tokens, the first layer's routes agree no more than their "
                "neighbours' do. They may belong to other samples."
            )

    def _exceeds(self, shift: int, other: int) -> bool:
        return _is_positive(self._overlaps[shift] - self._overlaps[other])


def _pairs(tokens: np.ndarray) -> np.ndarray:
    """[2, N] positions. Repeated text, such as a group's prompt, counts once."""
    contexts = np.stack([tokens, np.roll(tokens, 1), np.roll(tokens, -1)], axis=1)
    places = np.random.default_rng(0).permutation(np.unique(contexts, axis=0, return_index=True)[1])
    places = places[np.argsort(tokens[places], kind="stable")]
    pairs = places[: len(places) // 2 * 2].reshape(-1, 2).T
    is_pair = ((contexts[pairs[0]] == contexts[pairs[1]]) == [True, False, False]).all(axis=1)
    return pairs[:, is_pair & (tokens[pairs[0]] >= 0)]


def _overlap(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The share of experts that two [N, K] have in common. NaN where either was not recorded."""
    shared = (one[:, :, None] == other[:, None, :]).any(axis=2).mean(axis=1)
    return np.where((one[:, 0] >= 0) & (other[:, 0] >= 0), shared, np.nan)


def has_support_of_one(experience: Experience) -> np.ndarray:
    support, mask = experience.support, experience.action_mask.numpy()
    return mask & (is_replayed(support) and support.counts.numpy() == 1)


def _end_to_end(sequences: list[np.ndarray], fill: Any) -> np.ndarray:
    """With a gap after each, so that no shift reaches from one into the next."""
    gap = np.full((max(SHIFTS), *sequences[0].shape[1:]), fill, sequences[0].dtype)
    return np.concatenate([part for each in sequences for part in (each, gap)])


def _mean(values: np.ndarray, default: float = 0.0) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) >= _FEWEST else default


def _is_positive(values: np.ndarray) -> bool:
    """Whether the mean of the finite values is above 0 beyond doubt."""
    known = values[np.isfinite(values)]
    return len(known) >= _FEWEST and bool(known.mean() * len(known) ** 0.5 > DECISIVE_DEVIATIONS * known.std())
