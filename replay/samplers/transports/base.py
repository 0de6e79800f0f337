"""What every transport does around sending its bytes."""

import hashlib
import re
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from replay.distributed import on_main_rank, rank
from replay.errors import ReplayError, warn_once
from replay.models.export import Export, empty_copy
from replay.models.loading import fp32_names
from replay.samplers.config import SamplerConfig
from replay.samplers.engines.base import Server
from replay.samplers.engines.sglang import Sglang
from replay.samplers.fleet import Fleet
from replay.samplers.weights import Weights, served_weights, stock_model

Source = Callable[[], Weights]
Checksums = dict[Server, dict[str, str]]

_QUANTISED = re.compile(r"(weight_scale(_inv|_2)?|weight_packed|qweight)$")
# An engine may hold these although the policy does not, and text never passes through them.
_BESIDE_THE_POLICY = re.compile(r"vision|visual|audio|projector|(^|\.)(mtp|draft)")


class Transport(ABC):
    """Brings the policy to every server that answers. All ranks build one and push together."""

    name: ClassVar[str]
    adapter: str | None = None
    """The name by which requests ask for the weights last pushed, if they need one."""

    def __init__(self, config: SamplerConfig, fleet: Fleet[Any], policy: nn.Module, output_dir: Path) -> None:
        self._config, self._fleet, self._leads = config, fleet, rank() == 0
        self._run_id: str = on_main_rank(lambda: f"replay-{secrets.token_hex(6)}")
        self._has_pushed = False
        run = output_dir.resolve()
        self._folder = run / "sampler_weights"
        if (shared := config.server.weights_dir) is not None:
            # Runs may share weights_dir. A resumed run finds its folder again and clears what a crash left there.
            self._folder = shared.expanduser().resolve() / f"{run.name}-{hashlib.sha256(bytes(run)).hexdigest()[:12]}"

    @classmethod
    @abstractmethod
    def obstacle(cls, server: Any, policy: nn.Module) -> str | None:
        """Why this transport cannot bring `policy` to `server`, and the cure."""

    @abstractmethod
    def _push(self, policy: nn.Module, label: str) -> int:
        """A collective. Send the weights to the receiving servers, and give the bytes that went to each."""

    def push(self, policy: nn.Module, label: str) -> tuple[list[int], int]:
        """A collective. Gives the numbers of the servers that now have the weights, and the bytes sent to each."""
        fleet = self._fleet
        on_main_rank(self._find_servers)  # This also waits for every rank: a pause would abort its samples.
        size = self._push(policy, label)
        self._has_pushed = True
        return on_main_rank(lambda: list(map(fleet.servers.index, fleet.receiving))), size

    def leave(self) -> None:  # noqa: B027 (most leave nothing on the servers)
        """Release what the servers hold for this run."""

    def delete_files(self, keep: tuple[str, ...] = ()) -> None:
        if self._leads:
            for old in self._folder.glob("version-*"):
                if old.name not in keep:
                    shutil.rmtree(old, ignore_errors=True)
            with suppress(OSError):  # it is not empty, or not there
                self._folder.rmdir()

    def _find_servers(self) -> None:
        """Offer the push to all that answer, including those that have come back."""
        fleet = self._fleet

        async def answers(server: Server) -> bool:
            if server in fleet.serving:
                return len(fleet.servers) == 1 or await server.is_alive()
            if is_alive := await server.is_alive():
                await server.take_over()
                await server.inspect()
            return is_alive

        fleet.receiving = list(fleet.servers)
        found = fleet.each(answers)
        for server in fleet.servers:
            if not found.get(server) and any(found.values()):
                warn_once(f"{server.name} is down. A later push tries it again. sampler/servers counts those in use.")
        fleet.receiving = [server for server in fleet.servers if found.get(server)] or list(fleet.serving)


class ModelTransport(Transport):
    """Replaces the servers' weights: pause, load, label, resume.

    A failure or an interrupt leaves them paused, as their weights may be half loaded. The next run resumes them.
    """

    def __init__(self, config: SamplerConfig, fleet: Fleet[Any], policy: nn.Module, output_dir: Path) -> None:
        super().__init__(config, fleet, policy, output_dir)
        for server in fleet.servers:
            if server.quantisation:
                raise _quantised(server, f"its quantization is {server.quote(str(server.quantisation))}")
        self._export = _layout(policy, getattr(torch, config.server.weights_dtype), fleet.servers[0])
        self._in_fp32 = fp32_names(policy)
        self._label: str | None = None
        self._current: list[Server] = []

    @abstractmethod
    def _send(self, source: Source, label: str, has_newcomers: bool) -> int:
        """A collective. Load `source()` on the receiving servers, calling `_pause` on rank 0 as late as possible.

        A newcomer has not had the last push. Gives the bytes sent to each server.
        """

    def _push(self, policy: nn.Module, label: str) -> int:
        def source() -> Weights:
            return served_weights(policy, self._export, self._in_fp32)

        previous, self._label = self._label, None
        has_newcomers = on_main_rank(lambda: self._sort_out(previous))
        if self._has_pushed or not self._config.server.verify:
            size = self._send(source, label, has_newcomers)
        else:
            size = self._send_and_verify(source, label)
        on_main_rank(lambda: self._fleet.each(lambda server: self._finish(server, label)) and None)
        self._label = label
        return size

    def _sort_out(self, previous: str | None) -> bool:
        labels = {} if previous is None else self._fleet.each(Server.label)
        self._current = [server for server, label in labels.items() if label == previous]
        return len(self._current) < len(self._fleet.receiving)

    def _keeps_samples(self, server: Server) -> bool:
        return self._config.schedule == "continuous" and server in self._current

    def _pause(self) -> None:
        self._fleet.each(lambda server: server.pause(self._keeps_samples(server)))

    async def _finish(self, server: Server, label: str) -> None:
        await server.set_label(label)
        if (found := await server.label()) != label:
            raise ReplayError(server.on_other_weights(found, label))
        await server.resume(self._keeps_samples(server))

    def _send_and_verify(self, source: Source, label: str) -> int:
        """Send other values first. A tensor whose checksum stays the same throughout is not reached by a push.

        Engines skip a name that they do not know, and report success. Their checksums are of fused and repacked
        shards, which the trainer cannot compute, and training leaves many tensors as they were.
        """
        fleet, unchanged = self._fleet, Checksums()
        keys = [key for keys in self._export.keys_in.values() for key in keys]

        def begin() -> bool:
            for server, sums in fleet.each(lambda server: server.checksums()).items():
                if scale := next(filter(_QUANTISED.search, sums), None):
                    raise _quantised(server, f"it holds {server.quote(scale.rpartition(':')[2])}")
                if not sums:
                    warn_once(
                        f"{server.name} gives no checksums, so only logprobs can show a tensor that a push missed."
                    )
                unchanged[server] = _owed(sums, keys)
            return any(unchanged.values())

        def compare() -> None:
            if any(unchanged.values()):
                for server, sums in fleet.each(lambda server: server.checksums()).items():
                    unchanged[server] = {name: old for name, old in unchanged[server].items() if sums.get(name) == old}

        def conclude() -> None:
            compare()
            for server in fleet.receiving:
                if names := sorted({name.rpartition(":")[2] for name in unchanged[server]}):
                    raise ReplayError(
                        f"A push leaves {len(names)} of the tensors of {server.name} as they were: "
                        f"{server.quote(', '.join(names[:4]))}. Check that it serves the policy's architecture, and "
                        "that the policy's checkpoint names them as the hub's does. If the policy rightly lacks them, "
                        "set sampler.server.verify=false."
                    )

        if not on_main_rank(begin):
            return self._send(source, label, has_newcomers=True)
        self._send(lambda: ((key, _altered(weight)) for key, weight in source()), f"{label}-altered", True)
        on_main_rank(compare)
        size = self._send(source, label, has_newcomers=False)
        on_main_rank(conclude)
        return size


def _layout(policy: nn.Module, dtype: torch.dtype, server: Server) -> Export:
    """The layout of the policy's own checkpoint, unless that has transformers' fused experts, which SGLang skips."""
    model = stock_model(policy)
    export = Export(model, dtype)
    if isinstance(server, Sglang) and export.keys_in == export.names_in:
        return Export(empty_copy(model, dtype, torch.device("meta")), dtype)  # The architecture's default.
    return export


def _owed(checksums: dict[str, str], keys: list[str]) -> dict[str, str]:
    """Those of an engine's tensors that a push of `keys` must reach: not its caches, tables and scales."""
    endings = ("weight", "bias", *{f".{key.rpartition('.')[2]}" for key in keys})
    sent = {match[0] for key in keys if (match := _BESIDE_THE_POLICY.search(key))}
    return {
        name: value
        for name, value in checksums.items()
        if name.endswith(endings)
        and ((match := _BESIDE_THE_POLICY.search(name.rpartition(":")[2])) is None or match[0] in sent)
    }


def _altered(weight: Tensor) -> Tensor:
    """Differs in every entry, in any precision. A table of integers is left alone, since it may hold indices."""
    return weight.abs().div_(16).add_(2**-10).add_(weight) if weight.is_floating_point() else weight


def _quantised(server: Server, sign: str) -> ReplayError:
    return ReplayError(
        f"{server.name} is quantised ({sign}), and a push holds no scales. Serve the model unquantised, or train "
        f"LoRA adapters and start the server with {server.adapter_flags}."
    )
