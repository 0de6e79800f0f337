"""SGLang's broadcast: a second torch process group, of rank 0 and the servers' workers."""

import secrets
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.models.wrappers import input_device
from replay.samplers.engines.sglang import Sglang
from replay.samplers.fleet import Fleet
from replay.samplers.transports.base import ModelTransport, Source
from replay.samplers.transports.rendezvous import buckets, explained_failures, first_ranks, in_background, listen
from replay.samplers.weights import Weights, consumed_on_main_rank, stock_model


class SglangBroadcast(ModelTransport):
    """One bucket travels and is loaded while the next is gathered."""

    name = "broadcast"
    _group: "_Group | None" = None

    @classmethod
    def obstacle(cls, server: Sglang, policy: nn.Module) -> str | None:
        if not server.is_one_replica:
            return f"{server.name} has --dp-size or --pp-size. Start each replica alone, and list all their URLs."
        if server.device not in ("cpu", "cuda"):
            return f"{server.name} runs on {server.quote(str(server.device))}, and a broadcast needs CUDA or a CPU."
        return None

    def _push(self, policy: nn.Module, label: str) -> int:
        self._device = input_device(stock_model(policy))
        return super()._push(policy, label)

    def leave(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.dissolve()

    def _send(self, source: Source, label: str, has_newcomers: bool) -> int:
        weights = source()

        def broadcast() -> int:
            try:
                with explained_failures():
                    return self._broadcast(weights, has_newcomers)
            except ReplayError:
                with suppress(ReplayError):
                    self.leave()
                raise

        return consumed_on_main_rank(weights, broadcast)

    def _broadcast(self, weights: Weights, has_newcomers: bool) -> int:
        fleet, config = self._fleet, self._config.server
        self._pause()
        if self._group is None or has_newcomers or self._group.servers != fleet.receiving:
            self.leave()
            # A run that died during a push has left its update open, and a second would be refused.
            fleet.tidy([server for server in fleet.receiving if server not in self._current], "/end_weight_update", {})
            self._group = _Group(fleet, self._device)
            self._group.form()
        group, sent = self._group, 0
        fleet.client.results(fleet.start(lambda server: server.call("/begin_weight_update", {}, once=True)))
        for bucket in buckets(weights, lambda item: item[1].nbytes, config):
            sent += group.send(bucket)
        group.finish()
        fleet.client.results(fleet.start(lambda server: server.call("/end_weight_update", {}, once=True)))
        return sent


class _Group:
    """Built by hand, since `init_process_group` would replace the trainer's own."""

    def __init__(self, fleet: Fleet[Sglang], device: torch.device) -> None:
        self.servers, self._fleet = list(fleet.receiving), fleet
        self._name = f"replay-{secrets.token_hex(6)}"
        uses_nccl = device.type == "cuda" and all(server.device == "cuda" for server in self.servers)
        self._backend, self._device = ("nccl", device) if uses_nccl else ("gloo", torch.device("cpu"))
        self._group: Any = None
        self._buffer: Tensor | None = None
        self._connecting: list[Future[Any]] = []
        self._in_flight: tuple[Any, list[Future[Any]]] | None = None

    def form(self) -> None:
        client, (ranks, size) = self._fleet.client, first_ranks(self.servers)
        listener, timeout = listen(client.config, self.servers[0]), timedelta(seconds=client.config.timeout)
        host, port = listener.getsockname()[:2]
        store: Any = dist.TCPStore(
            host, port, size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        for prefix in (self._name, f"{self._name}/", f"{self._device.type}/"):  # as the workers' torch wraps theirs
            store = dist.PrefixStore(prefix, store)
        body = {"master_address": host, "master_port": port, "world_size": size}
        body |= {"group_name": self._name, "backend": self._backend}

        async def join(server: Sglang) -> None:
            await server.call("/init_weights_update_group", body | {"rank_offset": ranks[server]}, once=True)

        joining = self._fleet.start(join)
        if self._backend == "gloo":
            joining.append(in_background(lambda: dist.ProcessGroupGloo(store, 0, size, timeout)))
            self._group = client.results(joining)[-1]
            return
        self._group = dist.ProcessGroupNCCL(store, 0, size, dist.ProcessGroupNCCL.Options())
        # A worker connects as it joins if its own group is bound to a device, and otherwise at the first broadcast.
        self._connecting = [in_background(lambda: self._group.eager_connect_single_device(self._device))]
        client.results(joining)

    def send(self, bucket: list[tuple[str, Tensor]]) -> int:
        """Begin to broadcast the tensors' bytes as one, and give their number."""
        self._wait()
        bucket.sort(key=lambda item: -item[1].itemsize)  # Each must start on a multiple of its item size.
        sizes = [tensor.nbytes for _, tensor in bucket]
        if self._buffer is None or len(self._buffer) < sum(sizes):
            self._buffer = None
            size = max(sum(sizes), int(self._fleet.client.config.bucket_megabytes * 1e6))
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        flat = self._buffer[: sum(sizes)]
        for (_, tensor), place in zip(bucket, flat.split(sizes), strict=True):
            place.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        body = {
            "names": [name for name, _ in bucket],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
            "shapes": [list(tensor.shape) for _, tensor in bucket],
            "group_name": self._name,
            "load_format": "flattened_bucket",
            "flush_cache": False,
        }
        replies = self._fleet.start(lambda server: server.call("/update_weights_from_distributed", body, once=True))
        if self._connecting:
            self._fleet.client.results([self._connecting.pop()], unless=replies)
        self._in_flight = self._group.broadcast(flat, 0), replies
        return len(flat)

    def finish(self) -> None:
        self._wait()
        self._buffer = None

    def dissolve(self) -> None:
        self._fleet.tidy(self.servers, "/destroy_weights_update_group", {"group_name": self._name})
        if self._backend == "nccl" and self._group is not None:
            self._group.abort()

    def _wait(self) -> None:
        if self._in_flight is not None:
            (work, replies), self._in_flight = self._in_flight, None
            self._fleet.client.results(replies)  # First, since a server that has refused receives nothing.
            work.wait()
