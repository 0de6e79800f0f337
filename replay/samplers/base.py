"""The samplers' interface and common part. It imports torch late, so that `--help` does not wait for it."""

from __future__ import annotations

import asyncio
import hashlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any, NamedTuple

from replay.errors import ReplayError, warn_once
from replay.samplers.config import SamplerConfig

if TYPE_CHECKING:
    from torch import nn

    from replay.metrics import Metrics
    from replay.rollouts import Experience, Sampling

_COUNTED = ("tokens", "failed_samples", "aborted_samples", "retries")
# So many losses with no success between them are a fault, not bad luck.
_MOST_LOSSES_IN_A_ROW = 64
_ONE_AT_A_TIME = Lock()


@dataclass(frozen=True, kw_only=True)
class Request:
    """One completion to draw. A group is several requests that differ in their seed."""

    prompt: Sequence[int]
    sampling: Sampling
    max_new_tokens: int
    seed: int
    routes_from: int = 0
    """First position whose route is wanted. After a turn of T tokens, T - 1 avoids fetching old routes again."""
    stop: Sequence[str] = ()
    """Strings that end the completion. The token that completes one stays in it, and `stop_reason` names the string."""
    group: int | str | None = None
    """Requests of one group go to one server, which has their prefix in its cache. Unset: those with one prompt do."""

    def __post_init__(self) -> None:
        if len(self.prompt) == 0:
            raise ReplayError("A prompt has no tokens. Drop empty prompts, or start each with a special token.")
        if self.max_new_tokens < 1:
            raise ReplayError(f"max_new_tokens is {self.max_new_tokens}; it must be at least 1.")
        if not 0 <= self.routes_from < len(self.prompt):
            raise ReplayError(f"routes_from is {self.routes_from}, outside a prompt of {len(self.prompt)} tokens.")
        if self.seed < 0:
            raise ReplayError(f"seed is {self.seed}; it must not be negative. `derive_seed` makes one from anything.")
        if isinstance(self.stop, str) or not all(isinstance(text, str) and text for text in self.stop):
            raise ReplayError(f"stop is {self.stop!r:.80}; it must be a list of strings, none of them empty.")


def derive_seed(*parts: int | str) -> int:
    """Make a seed that depends on `parts` alone, such as (run seed, step, prompt, sample, turn).

    With no generator state to save, a resumed run draws the same samples on any number of ranks.
    """
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1  # the engines take signed 64-bit seeds


class Sampler(AbstractContextManager["Sampler"]):
    """Draws completions from the weights that were last pushed to it. Call `generate` from one thread at a time."""

    version: int | None = None
    """The version of the weights last pushed. Samples carry it, as text, in `weight_versions`."""
    context_length: int | None = None
    """Most tokens in a prompt and its completion together, if there is a limit. A prompt that fills it is dropped."""
    transport: str | None = None
    """How weights reach the servers, if there are any: a value of `server.transport` other than auto."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> list[Experience | None]:
        """Draw one result per request, in order; `None` for a sample that was lost. Runs no collective."""

    async def sample(self, request: Request) -> Experience | None:
        """Draw one result, as `generate` does. Any number of tasks, on any threads' event loops, may wait at once."""

        def alone() -> Experience | None:
            with _ONE_AT_A_TIME:
                return self.generate([request])[0]

        return await asyncio.to_thread(alone)

    @abstractmethod
    def push(self, policy: nn.Module, version: int) -> None:
        """Load the policy's weights, whatever wraps or shards it. Every rank calls this.

        Sampling may be under way only if the schedule is continuous.
        """

    @abstractmethod
    def take_metrics(self) -> Metrics:
        """Return this rank's counts since the last call, always under the same keys."""

    def push_metrics(self) -> Metrics:
        """Describe the latest push to servers."""
        from replay.metrics import Metrics

        return Metrics()

    def close(self) -> None:
        """Release connections and files. Any thread may call this: it ends a `generate`, or a wait for a server."""

    def __exit__(self, *exception: object) -> None:
        self.close()


def build_sampler(
    config: SamplerConfig,
    policy: nn.Module,
    *,
    stop_token_ids: Collection[int],
    output_dir: Path | str | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> Sampler:
    """Build the sampler that `config` describes. Call it on every rank, and push weights before sampling.

    Args:
        policy: a transformers causal LM, bare or inside PEFT, DDP, FSDP2 or `torch.compile`.
        stop_token_ids: tokens that end a completion. The one that does stays in it.
        output_dir: the run's folder. Weights for a server are written under it unless `server.weights_dir` is set.
        tokenizer: lets the embedded sampler end a completion on a string. A server has its own.
        seed: decides the draws of `embedded.offset`, which scales them by the weights that `policy` has now.
    """
    if config.kind == "embedded":
        from replay.samplers.embedded import EmbeddedSampler

        return EmbeddedSampler(config, policy, stop_token_ids, tokenizer, seed)
    if output_dir is None:
        raise ReplayError(f"A {config.kind} sampler may send weights through the disk. Pass output_dir.")
    from replay.samplers.server import ServerSampler

    return ServerSampler(config, policy, stop_token_ids, Path(output_dir))


class Lost(NamedTuple):
    """Stands for a sample that could not be drawn. The run can do without it."""

    reason: str
    is_fault: bool = True


class EngineSampler(Sampler):
    """What the embedded and the server samplers share: it checks requests, and counts tokens and lost samples."""

    stops_on_strings = False

    def __init__(self, config: SamplerConfig, model_config: Any, stop_token_ids: Collection[int]) -> None:
        self._config = config
        self._stop_token_ids = sorted(stop_token_ids)
        self._model_config = model_config
        self._vocabulary_size: int = model_config.get_text_config().vocab_size
        self._counts: Counter[str] = Counter()
        self._counting = Lock()
        self._losses_in_a_row = 0

    @abstractmethod
    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]: ...

    def generate(self, requests: Sequence[Request]) -> list[Experience | None]:
        admitted = [self._admit(request) for request in requests]
        drawn = iter(self._draw([request for request in admitted if not isinstance(request, Lost)]))
        return [self._account(request if isinstance(request, Lost) else next(drawn)) for request in admitted]

    def take_metrics(self) -> Metrics:
        from replay.metrics import Metrics

        with self._counting:
            return sum((Metrics.sum(f"sampler/{name}", self._counts.pop(name, 0)) for name in _COUNTED), Metrics())

    def _count(self, name: str, amount: int = 1) -> None:
        with self._counting:
            self._counts[name] += amount

    def _admit(self, request: Request) -> Request | Lost:
        if self.version is None:
            raise ReplayError("The sampler has no weights yet. Call push(policy, version) before generate.")
        if request.stop and not self.stops_on_strings:
            raise ReplayError("To end a completion on a string, the sampler needs build_sampler(..., tokenizer=).")
        prompt = list(map(int, request.prompt))
        for token in (min(prompt), max(prompt), *dict(request.sampling.logit_bias)):
            if not 0 <= token < self._vocabulary_size:
                raise ReplayError(
                    f"A request holds token id {token}, but the model has {self._vocabulary_size} tokens. "
                    "Use the model's own tokenizer."
                )
        room = request.max_new_tokens if self.context_length is None else self.context_length - len(prompt)
        if room < 1:
            return Lost(f"its prompt fills the context of {self.context_length} tokens", is_fault=False)
        sampling = request.sampling
        if sampling.greedy:
            # The same draw, but its logprob is the true 0, and servers that return supports accept it.
            sampling = replace(sampling, temperature=1.0, top_k=1, top_p=1.0, min_p=0.0)
        return replace(request, prompt=prompt, sampling=sampling, max_new_tokens=min(request.max_new_tokens, room))

    def _account(self, result: Experience | Lost) -> Experience | None:
        if not isinstance(result, Lost):
            self._count("tokens", result.completion_length)
            self._losses_in_a_row = 0
            return result
        self._count("failed_samples")
        self._losses_in_a_row += result.is_fault
        if self._losses_in_a_row >= _MOST_LOSSES_IN_A_ROW:
            raise ReplayError(f"Lost {self._losses_in_a_row} samples in a row, the last because {result.reason}.")
        warn_once(f"A sample was dropped because {result.reason}. sampler/failed_samples counts such samples.")
        return None
