"""Choose the transport that a run asks for, or the best that its servers allow."""

from pathlib import Path
from typing import Any

from torch import nn

from replay.distributed import on_main_rank
from replay.errors import ReplayError
from replay.samplers.config import SamplerConfig
from replay.samplers.fleet import Fleet
from replay.samplers.transports.adapter import Adapter
from replay.samplers.transports.base import Transport
from replay.samplers.transports.disk import Disk
from replay.samplers.transports.sglang_broadcast import SglangBroadcast
from replay.samplers.transports.vllm_nccl import VllmBroadcast, VllmSparse

_BEST_FIRST: dict[str, list[type[Transport]]] = {
    "vllm": [Adapter, VllmSparse, VllmBroadcast, Disk],
    "sglang": [Adapter, SglangBroadcast, Disk],
}


def choose_transport(config: SamplerConfig, fleet: Fleet[Any], policy: nn.Module, output_dir: Path) -> Transport:
    """A collective."""
    offered, wanted = {kind.name: kind for kind in _BEST_FIRST[config.kind]}, config.server.transport

    def obstacle(name: str) -> str | None:
        if name not in offered:
            return f"{fleet.servers[0].engine} has none such. Choose from {', '.join(offered)}."
        return next(filter(None, (offered[name].obstacle(server, policy) for server in fleet.servers)), None)

    def choose() -> str:
        if wanted == "auto":
            return next(name for name in offered if obstacle(name) is None)
        if reason := obstacle(wanted):
            raise ReplayError(f"sampler.server.transport={wanted} cannot be used. {reason}")
        return wanted

    return offered[on_main_rank(choose)](config, fleet, policy, output_dir)
