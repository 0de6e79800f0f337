"""Sampling from vLLM or SGLang servers."""

import asyncio
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import nn

from replay.distributed import on_every_rank
from replay.errors import ReplayError
from replay.metrics import Metrics
from replay.rollouts import Experience, WeightSpan
from replay.routing import find_routers
from replay.samplers.base import EngineSampler, Lost, Request
from replay.samplers.config import SamplerConfig
from replay.samplers.connection import Client, Transient
from replay.samplers.engines.base import FIRST_LABEL, Server, Wanted
from replay.samplers.engines.sglang import Sglang
from replay.samplers.engines.vllm import Vllm
from replay.samplers.fleet import Fleet
from replay.samplers.transports.base import Transport
from replay.samplers.transports.choice import choose_transport
from replay.samplers.weights import stock_model

_CANCELLING_SECONDS = 0.25


class _Gone(ReplayError):
    """The server has died, or has lost the weights."""


class _Served(NamedTuple):
    """What a request needs to know of the last push. `number` counts pushes from 0."""

    number: int
    adapter: str | None


class ServerSampler(EngineSampler):
    """Sends one request of token ids per sample. Every rank samples; rank 0 alone controls the servers."""

    stops_on_strings = True
    _transport: Transport | None = None

    def __init__(
        self, config: SamplerConfig, policy: nn.Module, stop_token_ids: Collection[int], output_dir: Path | None
    ) -> None:
        """Without `output_dir`, it samples from the weights that the servers have, and changes nothing there."""
        super().__init__(config, stock_model(policy).config, stop_token_ids)
        self._wants_routes = config.routes and bool(find_routers(policy))
        self._labels: list[str] = []
        self._served, self._pushed = _Served(0, None), Metrics()
        # Apart, so that the check after a push does not queue behind the episodes that are under way.
        self._task_slots, self._batch_slots = (asyncio.Semaphore(config.server.concurrency) for _ in range(2))
        self._client = client = Client(config.server, self._count)
        try:
            engine = Vllm if config.kind == "vllm" else Sglang
            wanted = Wanted(config, self._model_config, self._stop_token_ids, self._wants_routes)
            servers: list[Server] = [engine(client, url, wanted) for url in config.server.urls or [engine.default_url]]
            self._fleet, each = Fleet(client, servers), [(server,) for server in servers]
            if output_dir is None:
                client.run(engine.inspect, each)
                self.version = 0
            else:
                on_every_rank(lambda: [client.run(step, each) for step in (engine.take_over, engine.inspect)])
                self._transport = choose_transport(config, self._fleet, policy, output_dir)
                self.transport = self._transport.name
        except BaseException:
            client.close()
            raise
        self.context_length = min(server.context_length for server in servers)

    def push(self, policy: nn.Module, version: int) -> None:
        if self._transport is None:
            raise ReplayError("This sampler leaves the server's weights alone. `build_sampler` gives one that pushes.")
        began, fleet = time.perf_counter(), self._fleet
        self._labels.append(str(version))  # Before any server has it, since a sample may come back with it at once.
        try:
            reached, size = self._transport.push(policy, str(version))
        except BaseException:
            self.version = None
            raise
        self._served = _Served(len(self._labels) - 1, self._transport.adapter)
        fleet.serve_from([fleet.servers[number] for number in reached])
        self.version = version
        self._pushed = (
            Metrics.max("time/push", time.perf_counter() - began)
            + Metrics.max("sampler/pushed_bytes", size)
            + Metrics.min("sampler/servers", len(reached))
        )

    def push_metrics(self) -> Metrics:
        return self._pushed

    async def sample(self, request: Request) -> Experience | None:
        admitted = self._admit(request)
        if isinstance(admitted, Lost):
            return self._account(admitted)
        return self._account(await self._client.run_async(self._draw_one, admitted, self._task_slots))

    def close(self) -> None:
        if self._transport is not None:
            with suppress(ReplayError):  # It was closed before.
                self._transport.leave()
        self._client.close()
        if self._transport is not None:
            self._transport.delete_files()

    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]:
        return self._client.run(self._draw_one, [(request, self._batch_slots) for request in requests])

    async def _draw_one(self, request: Request, slots: asyncio.Semaphore) -> Experience | Lost:
        fleet, group = self._fleet, hash(tuple(request.prompt)) if request.group is None else request.group
        # The slot is held through the pauses between attempts, so an overloaded server gets fewer requests.
        async with slots:
            while True:
                server = fleet.pick(group)
                fleet.load[server] += 1
                try:
                    return await self._client.with_retries(self._attempt, server, request)
                except Transient as error:
                    if await server.is_alive():
                        return Lost(f"{server.name} failed every attempt: {error}")
                    fleet.leave_out(server, server.gave_up(error))
                except _Gone as error:
                    fleet.leave_out(server, error)
                except asyncio.CancelledError:
                    # Requests are cancelled one by one, and the next in line must not be sent in between.
                    await asyncio.sleep(_CANCELLING_SECONDS)
                    raise
                finally:
                    fleet.load[server] -= 1

    async def _attempt(self, server: Server, request: Request) -> Experience:
        served = self._served
        payload = server.payload(request, served.adapter)
        if self._config.schedule == "continuous":
            payload["cache_salt"] = str(served.number)  # A push that keeps samples cannot clear the prefix cache.
        try:
            reply = await server.send(server.generate_path, payload)
        except Transient as error:
            if self._fleet.serving != [server] and not await server.is_alive():
                raise _Gone(f"{server.name} is down: {error}.") from None
            raise
        except ReplayError as error:
            if served.adapter is not None and served.adapter in str(error):
                raise _Gone(f"{server.name} has lost the adapter, so it has probably restarted.") from None
            raise
        if not isinstance(reply, dict) or reply.get("error"):
            raise Transient(f"{server.generate_path} answered {server.quote(str(reply))}")
        if server.field(reply, *server.finish_field) == "abort":
            self._count("aborted_samples")
            raise Transient("the engine aborted the sample")
        experience = server.decode(reply, request=payload, sampling=request.sampling)
        if experience.finish_reason not in ("stop", "length"):
            raise Transient(f"the sample ended with {server.quote(str(experience.finish_reason))}")
        if self._wants_routes and experience.routed_experts is None:
            raise server.lacks_routes()
        return experience if self._transport is None else self._labelled(experience, server, served)

    def _labelled(self, experience: Experience, server: Server, served: _Served) -> Experience:
        """Check the server's labels: each must be that of the push before the request, or of one since."""
        labels = self._labels[served.number :] or [str(self.version)]
        for span in experience.weight_versions:
            if span.version not in (labels if served.adapter is None else [FIRST_LABEL]):
                raise _Gone(server.on_other_weights(span.version, labels[0]))
        if experience.weight_versions and served.adapter is None:
            return experience
        # A sample stays on the adapter that it began with. Without labels, its first version bounds every token's age.
        return replace(experience, weight_versions=(WeightSpan(labels[0], 0, experience.completion_length),))


def attach(config: SamplerConfig, model: nn.Module, stop_token_ids: Collection[int]) -> ServerSampler:
    """A sampler of the weights that `server.url` serves, whichever engine that is. `model` needs no weights."""
    client, kind = Client(config.server.model_copy(update={"retries": 0}), lambda _: None), "sglang"
    try:
        server = Sglang(client, config.server.urls[0], Wanted(config, model.config, (), routes=False))
        client.run(server.call, [(server.health_path,)])
    except ReplayError:  # vLLM has no such path. If the server is down, the next call says so.
        kind = "vllm"
    finally:
        client.close()
    return ServerSampler(config.model_copy(update={"kind": kind}), model, stop_token_ids, None)
