"""`tokens.json`: a small sample of one step's tokens, which a run folder keeps for the report."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, Self

from replay.errors import ReplayError
from replay.io import write_atomically
from replay.metrics import Histogram

VERSION = 1


@dataclass(frozen=True)
class Token:
    """The logprobs are None for a token that carries no loss."""

    text: str
    sampler: float | None
    trainer: float | None

    @property
    def log_ratio(self) -> float | None:
        return None if self.sampler is None or self.trainer is None else self.trainer - self.sampler


@dataclass(frozen=True)
class WorstToken:
    """`position` counts from the start of the prompt. `context` is the text just before the token."""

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
    """`pairs` holds (sampler, trainer) logprobs. `log_ratios` covers every rank, the rest only the first."""

    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    step: int
    log_ratios: Histogram | None
    pairs: list[tuple[float, float]]
    router_map: RouterMap | None
    worst_tokens: list[WorstToken]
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
            raise ReplayError(
                f"{path} has format version {version}, and this release reads {VERSION}. Upgrade replay-rl."
            )
        try:
            return TypeAdapter(cls).validate_python(stored)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the top level"
            raise ReplayError(f"{path} is not a token sample: at {where}, {first['msg']}. {cure}") from error
