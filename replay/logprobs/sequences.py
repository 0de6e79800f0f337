"""How a sequence was sampled, in the plain form from which penalties and truncation are rebuilt."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from replay.errors import ReplayError

if TYPE_CHECKING:
    from replay.rollouts import Sampling

Integers = Tensor | np.ndarray | Sequence[int]


class SampledSequence(NamedTuple):
    """One sequence's share of the rows to score. Sequences are listed in the order of those rows.

    Attributes:
        tokens: `[T]` prompt and completion, on the host.
        prompt_length: How many of them are prompt.
        scored: The completion index of each of this sequence's rows.
        sampling: Its settings; `None` counts as neutral.
        engine: "vllm" or "sglang". `None` follows vLLM.
        turn_starts: For joined turns, the completion indexes at which a new request began to generate. The engine saw
            everything before that as prompt.
    """

    tokens: Integers
    prompt_length: int
    scored: Integers
    sampling: "Sampling | None"
    engine: str | None = None
    turn_starts: Integers = ()

    @property
    def from_sglang(self) -> bool:
        if self.engine not in ("vllm", "sglang", None):
            raise ReplayError(f"Unknown engine {self.engine!r}: its sampling rules must be 'vllm' or 'sglang'.")
        return self.engine == "sglang"


def per_row(sequences: Sequence[SampledSequence], values: Sequence[object], dtype: type) -> np.ndarray:
    """Repeat one value per sequence over that sequence's rows."""
    return np.repeat(np.array(values, dtype=dtype), [len(sequence.scored) for sequence in sequences], axis=0)
