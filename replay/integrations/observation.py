"""What a `Monitor` keeps of a micro-batch until the step is logged."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from replay.diagnostics.report.selection import Scored
from replay.diagnostics.report.text import token_texts
from replay.errors import ReplayError
from replay.rollouts import Batch, Experience

if TYPE_CHECKING:
    from replay.scoring import Scores


@dataclass(frozen=True)
class _Sample:
    """An experience without its routes and support, which are most of its memory."""

    origin: str | None
    reward: float | None
    tokens: Tensor
    prompt_length: int
    logprobs: Tensor
    has_route: Tensor | None

    @classmethod
    def of(cls, experience: Experience) -> "_Sample":
        routes = experience.routed_experts
        return cls(
            experience.origin,
            experience.reward,
            experience.tokens,
            experience.prompt_length,
            experience.logprobs.masked_fill(~experience.action_mask, torch.nan),
            None if routes is None else (routes[..., 0] >= 0).any(dim=1),
        )


class Observation:
    """Making one never waits for the device. Reading it does."""

    def __init__(self, batch: Batch, scores: "Scores") -> None:
        if scores.logprobs.shape != batch.mask.shape:
            raise ReplayError(
                f"These scores are {list(scores.logprobs.shape)} but the batch is {list(batch.mask.shape)}. "
                "Pass the micro-batch that was scored."
            )
        self._samples = [_Sample.of(experience) for experience in batch.experiences]
        self._logprobs = scores.logprobs.detach()
        self._routing: tuple[Tensor, Tensor] | None = None
        if scores.routes is not None and scores.route_disagreement is not None and scores.routes.numel():
            has_router = scores.routes[..., 0].amax(dim=(0, 1)) >= 0
            self._routing = (scores.route_disagreement, has_router)

    def sequences(self, decode: Callable[[list[int]], str] | None, first: int, replayed: bool) -> Iterator[Scored]:
        """Samples with no origin are numbered from `first`. `replayed` says whether their routes were forced."""
        logprobs = self._logprobs.cpu().double().numpy()
        for row, sample in enumerate(self._samples):
            yield Scored(
                origin=sample.origin or f"sample {first + row}",
                reward=sample.reward,
                prompt_length=sample.prompt_length,
                texts=partial(_texts, decode, sample.tokens),
                sampler=sample.logprobs.double().numpy(),
                trainer=logprobs[row, : len(sample.logprobs)],
                disagreement=partial(self._disagreement, row, sample.has_route if replayed else None),
            )

    def _disagreement(self, row: int, has_route: Tensor | None) -> np.ndarray | None:
        if self._routing is None or has_route is None:
            return None
        differs, has_router = self._routing
        table = differs[row, : len(has_route)].cpu().float()
        return table.masked_fill(~(has_route[:, None] & has_router.cpu()), torch.nan).numpy()


def _texts(decode: Callable[[list[int]], str] | None, tokens: Tensor, start: int, end: int) -> list[str]:
    return token_texts(decode, tokens[:end].tolist(), start, end)
