"""Choose, from a step's scored sequences, the little that a `Snapshot` keeps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replay.diagnostics.report.snapshot import Completion, RouterMap, Snapshot, Token, WorstToken
from replay.diagnostics.report.text import visible
from replay.metrics import Histogram

PAIRS = 2000
WORST_TOKENS = 20
COMPLETIONS = 6
COMPLETION_TOKENS = 400
CONTEXT_TOKENS = 24
MAP_COLUMNS = 128


@dataclass(frozen=True, eq=False)
class Scored:
    """One sequence of T tokens, C of them completion.

    Attributes:
        texts: gives the text of each token from one position up to another.
        sampler, trainer: [C] logprobs. A token where either is not finite is left out.
        disagreement: gives [T-1, L]: 0 or 1, and NaN where no route was replayed. Only one is held at a time.
    """

    origin: str
    reward: float | None
    prompt_length: int
    texts: Callable[[int, int], Sequence[str]]
    sampler: np.ndarray
    trainer: np.ndarray
    disagreement: Callable[[], np.ndarray | None]

    @cached_property
    def live(self) -> np.ndarray:
        return np.isfinite(self.sampler) & np.isfinite(self.trainer)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The absolute log ratios, and -1 for a token that is left out."""
        gaps = np.full(len(self.live), -1.0)
        gaps[self.live] = np.abs(self.trainer[self.live] - self.sampler[self.live])
        return gaps

    def context(self, position: int) -> str:
        return visible("".join(self.texts(max(0, position - CONTEXT_TOKENS), position)))


def take_snapshot(step: int, sequences: Sequence[Scored], log_ratios: Histogram | None) -> Snapshot:
    live = [sequence for sequence in sequences if sequence.live.any()]
    # Once a policy is sure of itself, a group is one completion many times over.
    distinct = list({(each.origin, each.sampler.tobytes()): each for each in live}.values())
    return Snapshot(
        step=step,
        log_ratios=log_ratios,
        pairs=_pairs(live) if live else [],
        router_map=_router_map(sequences),
        worst_tokens=_worst_tokens(distinct),
        completions=[_completion(sequence) for sequence in _worst_and_typical(distinct)],
    )


def _pairs(sequences: Sequence[Scored]) -> list[tuple[float, float]]:
    """An even sample, plus the worst tokens, which it would nearly always miss."""
    pairs = np.concatenate([np.stack([each.sampler, each.trainer], 1)[each.live] for each in sequences])
    worst = np.argsort(-np.abs(pairs[:, 1] - pairs[:, 0]), kind="stable")[:WORST_TOKENS]
    chosen = np.union1d(_evenly(len(pairs), PAIRS), worst)
    return [(_rounded(sampler), _rounded(trainer)) for sampler, trainer in pairs[chosen]]


def _worst_tokens(sequences: Sequence[Scored]) -> list[WorstToken]:
    candidates = [
        (sequence, int(index))
        for sequence in sequences
        for index in np.argsort(-sequence.gaps, kind="stable")[:WORST_TOKENS]
        if sequence.live[index]
    ]
    candidates.sort(key=lambda candidate: -candidate[0].gaps[candidate[1]])
    return [_worst_token(sequence, index) for sequence, index in candidates[:WORST_TOKENS]]


def _worst_token(sequence: Scored, index: int) -> WorstToken:
    position = sequence.prompt_length + index
    return WorstToken(
        origin=visible(sequence.origin),
        position=position,
        context=sequence.context(position),
        text=visible(sequence.texts(position, position + 1)[0]),
        sampler=_rounded(sequence.sampler[index]),
        trainer=_rounded(sequence.trainer[index]),
    )


def _worst_and_typical(sequences: Sequence[Scored]) -> list[Scored]:
    ranked = sorted(sequences, key=lambda sequence: -sequence.gaps.max())
    worst, others = ranked[: COMPLETIONS // 2], ranked[COMPLETIONS // 2 :]
    return worst + [others[index] for index in _evenly(len(others), COMPLETIONS - len(worst))]


def _completion(sequence: Scored) -> Completion:
    length = len(sequence.gaps)
    first = max(0, min(int(sequence.gaps.argmax()) - COMPLETION_TOKENS // 2, length - COMPLETION_TOKENS))
    indexes = range(first, min(length, first + COMPLETION_TOKENS))
    start = sequence.prompt_length + first
    tokens = [
        Token(
            text=visible(text),
            sampler=_rounded(sequence.sampler[index]) if sequence.live[index] else None,
            trainer=_rounded(sequence.trainer[index]) if sequence.live[index] else None,
        )
        for index, text in zip(indexes, sequence.texts(start, start + len(indexes)), strict=True)
    ]
    reward = sequence.reward if sequence.reward is not None and math.isfinite(sequence.reward) else None
    return Completion(
        origin=visible(sequence.origin), reward=reward, start=start, context=sequence.context(start), tokens=tokens
    )


def _router_map(sequences: Sequence[Scored]) -> RouterMap | None:
    rows = max((each.prompt_length + len(each.sampler) - 1 for each in sequences), default=0)
    width = max(1, math.ceil(rows / MAP_COLUMNS))
    sums = None
    for sequence in sequences:
        table = sequence.disagreement()
        if table is None or not len(table):
            continue
        if sums is None:
            sums = np.zeros((2, math.ceil(rows / width), table.shape[1]))
        starts = np.arange(0, len(table), width)
        sums[:, : len(starts)] += np.add.reduceat(np.stack([np.nan_to_num(table), ~np.isnan(table)]), starts, axis=1)
    if sums is None or not sums[1].any():
        return None
    differing, replayed = sums.transpose(0, 2, 1)
    layers = np.flatnonzero(replayed.any(axis=1)).tolist()
    shares = [
        [
            round(part / whole, 4) if whole else None
            for part, whole in zip(differing[layer], replayed[layer], strict=True)
        ]
        for layer in layers
    ]
    return RouterMap(layers=layers, width=width, shares=shares)


def _evenly(total: int, wanted: int) -> np.ndarray:
    return np.linspace(0, total, min(total, wanted), endpoint=False).astype(int)


def _rounded(logprob: float) -> float:
    return round(float(logprob), 6)
