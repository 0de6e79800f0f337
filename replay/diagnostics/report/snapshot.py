"""Choose, store and read `tokens.json`: the small sample of one step's tokens that the report shows."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from replay.diagnostics.text import ScoredTokens, visible, worst_tokens
from replay.errors import ReplayError
from replay.io import write_atomically
from replay.metrics import Histogram

VERSION = 1
PAIRS = 2000
WORST_TOKENS = 20
COMPLETIONS = 6
COMPLETION_TOKENS = 400
CONTEXT_TOKENS = 24
MAP_COLUMNS = 128


@dataclass(frozen=True)
class Token:
    """One token of a completion. The logprobs are None if it carries no loss."""

    text: str
    sampler: float | None = None
    trainer: float | None = None

    @property
    def log_ratio(self) -> float | None:
        return None if self.sampler is None or self.trainer is None else self.trainer - self.sampler


@dataclass(frozen=True)
class TokenInContext:
    """One of the worst tokens. `position` counts from the start of the prompt; `context` is the text before it."""

    origin: str
    position: int
    context: str
    text: str
    sampler: float
    trainer: float


@dataclass(frozen=True)
class Completion:
    """A completion, or a stretch of a long one. `start` is the position of its first token."""

    origin: str
    reward: float | None
    start: int
    context: str
    tokens: list[Token]

    @property
    def worst(self) -> Token | None:
        return max(self.tokens, key=lambda token: abs(token.log_ratio or 0), default=None)


@dataclass(frozen=True)
class RouterMap:
    """`shares[i][j]` is the disagreement in `layers[i]` over positions from `j * width`; None without routes there."""

    layers: list[int]
    width: int
    shares: list[list[float | None]]


@dataclass(frozen=True)
class Snapshot:
    """One step's tokens. `pairs` holds (sampler, trainer) logprobs. Only `log_ratios` covers every rank."""

    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    step: int
    log_ratios: Histogram | None
    pairs: list[tuple[float, float]]
    router_map: RouterMap | None
    worst_tokens: list[TokenInContext]
    completions: list[Completion]

    def __post_init__(self) -> None:
        if self.log_ratios and len(self.log_ratios.edges) != len(self.log_ratios.counts) + 1:
            raise ValueError("log_ratios needs one more edge than it has counts")

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        from pydantic import TypeAdapter, ValidationError

        cure = "Delete it to get a report without the token views."
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ReplayError(f"{path} cannot be read as JSON ({error}). {cure}") from error
        version = stored.get("version") if isinstance(stored, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise ReplayError(f"{path} has format version {version}; this release reads {VERSION}. Upgrade replay-rl.")
        try:
            return TypeAdapter(cls).validate_python(stored)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the top level"
            raise ReplayError(f"{path} is not a token sample: at {where}, {first['msg']}. {cure}") from error


def take_snapshot(step: int, sequences: Sequence[ScoredTokens], log_ratios: Histogram | None) -> Snapshot:
    live = [sequence for sequence in sequences if sequence.live.any()]
    # Once a policy is sure of itself, a group is one completion many times over.
    distinct = list({(each.origin, each.sampler.tobytes()): each for each in live}.values())
    return Snapshot(
        step=step,
        log_ratios=log_ratios,
        pairs=_pairs(live) if live else [],
        router_map=_router_map(sequences),
        worst_tokens=[
            TokenInContext(
                origin=visible(distinct[token.sample].origin),
                position=token.position,
                context=visible(token.context),
                text=visible(token.text),
                sampler=_rounded(token.sampler_logprob),
                trainer=_rounded(token.trainer_logprob),
            )
            for token in worst_tokens(distinct, WORST_TOKENS, CONTEXT_TOKENS)
        ],
        completions=[_completion(sequence) for sequence in _worst_and_typical(distinct)],
    )


def _pairs(sequences: Sequence[ScoredTokens]) -> list[tuple[float, float]]:
    """An even sample, plus the worst tokens, which it would nearly always miss."""
    pairs = np.concatenate([np.stack([each.sampler, each.trainer], 1)[each.live] for each in sequences])
    worst = np.argsort(-np.abs(pairs[:, 1] - pairs[:, 0]), kind="stable")[:WORST_TOKENS]
    chosen = np.union1d(_evenly(len(pairs), PAIRS), worst)
    return [(_rounded(sampler), _rounded(trainer)) for sampler, trainer in pairs[chosen]]


def _worst_and_typical(sequences: Sequence[ScoredTokens]) -> list[ScoredTokens]:
    ranked = sorted(sequences, key=lambda sequence: -sequence.gaps.max())
    worst, others = ranked[: COMPLETIONS // 2], ranked[COMPLETIONS // 2 :]
    return worst + [others[index] for index in _evenly(len(others), COMPLETIONS - len(worst))]


def _completion(sequence: ScoredTokens) -> Completion:
    """The stretch around the worst token."""
    length = len(sequence.gaps)
    first = max(0, min(int(sequence.gaps.argmax()) - COMPLETION_TOKENS // 2, length - COMPLETION_TOKENS))
    start, tokens = sequence.prompt_length + first, []
    for index, text in enumerate(sequence.texts(start, start + min(length, COMPLETION_TOKENS)), first):
        logprobs = _rounded(sequence.sampler[index]), _rounded(sequence.trainer[index])
        tokens.append(Token(visible(text), *logprobs) if sequence.live[index] else Token(visible(text)))
    reward = sequence.reward if sequence.reward is not None and math.isfinite(sequence.reward) else None
    return Completion(visible(sequence.origin), reward, start, visible(sequence.context(start, CONTEXT_TOKENS)), tokens)


def _router_map(sequences: Sequence[ScoredTokens]) -> RouterMap | None:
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
    shares = np.ma.divide(differing, replayed)[layers].round(4).tolist()  # None where none was replayed
    return RouterMap(layers=layers, width=width, shares=shares)


def _evenly(total: int, wanted: int) -> np.ndarray:
    return np.linspace(0, total, min(total, wanted), endpoint=False).astype(int)


def _rounded(logprob: float) -> float:
    return round(float(logprob), 6)
