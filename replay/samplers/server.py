"""What sampling from vLLM and from SGLang have in common."""

import asyncio
from abc import abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from replay.distributed import on_main_rank
from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling, WeightSpan
from replay.routing import find_routers
from replay.samplers.base import EngineSampler, Lost, Request
from replay.samplers.config import SamplerConfig
from replay.samplers.connection import Connection, Transient
from replay.samplers.weights import Staging, stock_model


class Aborted(Transient):
    """The engine answered 200, but cut the sample short."""


class ServerSampler(EngineSampler):
    """Sends one request of token ids per sample. Every rank samples; rank 0 alone controls the server."""

    engine: ClassVar[str]
    default_url: ClassVar[str]
    generate_path: ClassVar[str]
    health_path: ClassVar[str]

    def __init__(
        self, config: SamplerConfig, policy: nn.Module, stop_token_ids: Collection[int], output_dir: Path
    ) -> None:
        super().__init__(config, stock_model(policy).config, stop_token_ids)
        self._wants_routes = config.routes and bool(find_routers(policy))
        self._staging = Staging(policy, config.server, output_dir)
        self._server = Connection(config.server, self.engine, self.default_url, lambda: self._counts.update(retries=1))
        try:
            self._inspect_server()
        except BaseException:
            self._server.close()
            raise

    @abstractmethod
    def _inspect_server(self) -> None:
        """Read the server's context length, and name any flag that it lacks, before weights are written."""

    @abstractmethod
    def _payload(self, request: Request) -> dict[str, Any]:
        """Build the body to send. Raises if this server cannot sample and record as asked."""

    @abstractmethod
    def _decode(self, request: Request, payload: dict[str, Any], reply: Any) -> Experience:
        """Read the reply. Raises `Aborted` for a sample that was cut short."""

    @abstractmethod
    def _load(self, folder: Path, label: str) -> None:
        """Pause, load, label, clear the prefix cache, resume.

        A failure or an interrupt leaves the server paused, as its weights may be half loaded. The next run resumes it.
        """

    def push(self, policy: nn.Module, version: int) -> None:
        self.version = None
        # This also waits for every rank: pausing would abort the samples of one that is still drawing.
        folder = self._staging.write(policy, version)
        on_main_rank(lambda: self._load(folder, str(version)))
        self._staging.keep_only(folder)
        self.version = version

    def close(self) -> None:
        self._server.close()
        self._staging.keep_only(None)

    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]:
        payloads = [self._payload(request) for request in requests]
        return self._server.run(self._draw_all(requests, payloads))

    async def _draw_all(self, requests: Sequence[Request], payloads: list[dict[str, Any]]) -> list[Experience | Lost]:
        tasks = [asyncio.create_task(self._draw_one(*pair)) for pair in zip(requests, payloads, strict=True)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _draw_one(self, request: Request, payload: dict[str, Any]) -> Experience | Lost:
        try:
            return await self._server.with_retries(self._attempt, request, payload)
        except Transient as error:
            try:
                await self._server.send(self.health_path, expect_json=False)
            except Transient:
                raise self._server.gave_up(error) from None
            return Lost(f"{self._server.name} failed every attempt: {error}")

    async def _attempt(self, request: Request, payload: dict[str, Any]) -> Experience:
        reply = await self._server.send(self.generate_path, payload)
        if not isinstance(reply, dict) or reply.get("error"):
            raise Transient(f"{self.generate_path} answered {self._server.quote(str(reply))}")
        try:
            experience = self._decode(request, payload, reply)
        except Aborted:
            self._counts["aborted_samples"] += 1
            raise
        if experience.finish_reason not in ("stop", "length"):
            raise Transient(f"the sample ended with {self._server.quote(str(experience.finish_reason))}")
        if self._wants_routes and experience.routed_experts is None:
            raise self._lacks_routes()
        return self._with_version(experience)

    def _with_version(self, experience: Experience) -> Experience:
        label = str(self.version)
        if not experience.weight_versions:
            return replace(experience, weight_versions=(WeightSpan(label, 0, experience.completion_length),))
        self._check_label(*(span.version for span in experience.weight_versions), expected=label)
        return experience

    def _check_label(self, *found: Any, expected: str) -> None:
        for label in found:
            if label != expected:
                raise ReplayError(
                    f"{self._server.name} is on weights {self._server.quote(str(label))}, but version {expected} "
                    "was pushed. It has restarted, another run is using it, or the URL leads to several servers."
                )

    def _wants_support(self, sampling: Sampling) -> bool:
        if not (self._config.support and sampling.truncates):
            return False
        if sampling.top_k is None:
            raise ReplayError(
                f"{self.engine} records the support only when top_k is set. Add a top_k that top_p and min_p rarely "
                "reach, such as 512, or set sampler.support=false."
            )
        return True

    def _sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Spell out every setting: an engine may fill an omitted one from the checkpoint's generation config."""
        return {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "logit_bias": {str(token): bias for token, bias in dict(sampling.logit_bias).items()} or None,
            "stop_token_ids": self._stop_token_ids,
            "n": 1,
        }

    def _lacks_routes(self) -> ReplayError:
        return ReplayError(
            f"{self._server.name} returns no routed experts. Start it with --enable-return-routed-experts, "
            "or set sampler.routes=false."
        )

    def _reload(self, folder: Path, path: str, body: dict[str, Any]) -> None:
        try:
            self._server.call(path, body)
        except ReplayError as error:
            raise ReplayError(
                "The weights did not load. The server must serve the policy's architecture and be able to read "
                f"{folder} (sampler.server.weights_dir). {error}"
            ) from None

    def _field(self, reply: Any, *path: str | int) -> Any:
        """Read a part of a reply that this engine always sends."""
        try:
            for step in path:
                reply = reply[step]
        except (LookupError, TypeError):
            raise ReplayError(
                f"A reply from {self._server.name} lacks {'.'.join(map(str, path))}. "
                f"Check that sampler.server.url leads to a recent {self.engine} server."
            ) from None
        return reply
