"""What the embedded and the server samplers do alike: admit requests, and account for the samples they lose."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import nn

from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.rollouts import Experience
from replay.samplers.base import Request, Sampler
from replay.samplers.config import SamplerConfig
from replay.samplers.weights import base_model

_COUNTED = ("tokens", "failed_samples", "aborted_samples", "retries")
# So many losses with no success between them are a fault, not bad luck.
_MOST_LOSSES_IN_A_ROW = 64


class Lost(Exception):
    """One sample could not be drawn, and the run can do without it."""


class _TooLong(Lost):
    """The data's doing, so any number of these says nothing about the engine."""


class EngineSampler(Sampler):
    """Subclasses draw the requests that fit the model, and set `context_length` if there is a limit."""

    def __init__(self, config: SamplerConfig, policy: nn.Module, stop_token_ids: Collection[int]) -> None:
        self._config = config
        self._stop_token_ids = sorted(stop_token_ids)
        self._model_config = base_model(policy).config
        self._vocabulary_size: int = self._model_config.get_text_config().vocab_size
        self._counts: Counter[str] = Counter()
        self._losses_in_a_row = 0

    @abstractmethod
    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]: ...

    def generate(self, requests: Sequence[Request]) -> list[Experience | None]:
        if self.version is None:
            raise ReplayError("The sampler has no weights yet. Call push(policy, version) before generate.")
        admitted = [self._admit(request) for request in requests]
        drawn = iter(self._draw([request for request in admitted if not isinstance(request, Lost)]))
        return [self._account(request if isinstance(request, Lost) else next(drawn)) for request in admitted]

    def take_metrics(self) -> Metrics:
        return sum((Metrics.sum(f"sampler/{name}", self._counts.pop(name, 0)) for name in _COUNTED), Metrics())

    def _admit(self, request: Request) -> Request | Lost:
        prompt = list(map(int, request.prompt))
        for token in (min(prompt), max(prompt), *dict(request.sampling.logit_bias)):
            if not 0 <= token < self._vocabulary_size:
                raise ReplayError(
                    f"A request holds token id {token}, but the model has {self._vocabulary_size} tokens. "
                    "Use the model's own tokenizer."
                )
        room = request.max_new_tokens if self.context_length is None else self.context_length - len(prompt)
        if room < 1:
            return _TooLong(f"its prompt fills the context of {self.context_length} tokens")
        sampling = request.sampling
        if sampling.greedy:
            # The same draw, but its logprob is the true 0, and servers that return masks accept it.
            sampling = replace(sampling, temperature=1.0, top_k=1, top_p=1.0, min_p=0.0)
        return replace(request, prompt=prompt, sampling=sampling, max_new_tokens=min(request.max_new_tokens, room))

    def _account(self, result: Experience | Lost) -> Experience | None:
        if isinstance(result, Experience):
            self._counts["tokens"] += result.completion_length
            self._losses_in_a_row = 0
            return result
        self._counts["failed_samples"] += 1
        self._losses_in_a_row += not isinstance(result, _TooLong)
        if self._losses_in_a_row >= _MOST_LOSSES_IN_A_ROW:
            raise ReplayError(f"The sampler lost {self._losses_in_a_row} samples in a row, the last because {result}.")
        warn_once(f"A sample was dropped because {result}. sampler/failed_samples counts such samples.")
        return None
