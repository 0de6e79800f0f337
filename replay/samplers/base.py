"""What the training loop asks of a sampler."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from replay.errors import ReplayError

if TYPE_CHECKING:
    from torch import nn

    from replay.metrics import Metrics
    from replay.rollouts import Experience, Sampling


@dataclass(frozen=True, kw_only=True)
class Request:
    """One completion to draw. A group is several requests that differ in their seed."""

    prompt: Sequence[int]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    routes_from: int = 0
    """First position whose route is wanted. After a turn of T tokens, T - 1 avoids fetching old routes again."""

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise ReplayError("A prompt has no tokens. Drop empty prompts, or start each with a special token.")
        if self.max_new_tokens < 1:
            raise ReplayError(f"max_new_tokens is {self.max_new_tokens}; it must be at least 1.")
        if not 0 <= self.routes_from < len(self.prompt):
            raise ReplayError(f"routes_from is {self.routes_from}, outside a prompt of {len(self.prompt)} tokens.")
        if self.seed < 0:
            raise ReplayError(f"seed is {self.seed}; it must not be negative. `derive_seed` makes one from anything.")


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on `parts` alone, such as (run seed, step, prompt, sample, turn).

    With no generator state to save, a resumed run draws the same samples on any number of ranks.
    """
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1  # the engines take signed 64-bit seeds


class Sampler(ABC):
    """Draws completions from the weights that were last pushed to it. Use it from one thread at a time."""

    version: int | None = None
    """Of the weights last pushed. Samples carry it, as text, in `weight_versions`."""
    context_length: int | None = None
    """Most tokens in a prompt and its completion together, if there is a limit. A prompt that fills it is dropped."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Experience | None]:
        """One result per request, in order; `None` for a sample that was lost. Runs no collective."""

    @abstractmethod
    def push(self, policy: nn.Module, version: int) -> None:
        """Load the policy's weights, whatever wraps or shards it. Every rank calls this, with no sampling under way."""

    @abstractmethod
    def take_metrics(self) -> Metrics:
        """This rank's counts since the last call. Always the same keys."""

    def close(self) -> None:  # noqa: B027 (a sampler that holds nothing need not override this)
        """Release connections and files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
