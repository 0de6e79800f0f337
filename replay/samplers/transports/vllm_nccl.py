"""vLLM's NCCL back ends, dense and sparse. Its own trainer half, from the installed package, moves the bytes."""

from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from functools import cached_property
from importlib.util import find_spec
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from replay.distributed import exchange, rank, world_size
from replay.errors import ReplayError
from replay.samplers.engines.vllm import Vllm
from replay.samplers.fleet import Fleet
from replay.samplers.transports.base import ModelTransport, Source
from replay.samplers.transports.rendezvous import buckets, explained_failures, first_ranks, in_background, listen
from replay.samplers.weights import Weights, consumed_on_main_rank

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Calls:
    """What vLLM's trainer half calls a client. Its own reaches one server, and sends no API key."""

    def __init__(self, fleet: Fleet[Vllm]) -> None:
        self.servers, self._fleet = list(fleet.receiving), fleet
        self.refusal: Future[None] = Future()

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        ranks, _ = first_ranks(self.servers)
        self._post("/init_weight_transfer_engine", lambda to: {"init_info": init_info | {"rank_offset": ranks[to]}})

    def start_weight_update(self) -> None:
        self._post("/start_weight_update", lambda _: {})

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("/update_weights", lambda _: {"update_info": update_info})

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("/finish_weight_update", lambda _: {})

    def _post(self, path: str, body: Any) -> None:
        try:
            self._fleet.client.results(self._fleet.start(lambda server: server.call(path, body(server), once=True)))
        except ReplayError as error:
            if not self.refusal.done():
                self.refusal.set_exception(error)
            raise


class _VllmTransport(ModelTransport):
    backend: ClassVar[str]
    _engine: Any = None
    _calls: _Calls

    @classmethod
    def obstacle(cls, server: Vllm, policy: nn.Module) -> str | None:
        if server.transfer_backend != cls.backend:
            return f"""Start {server.name} with --weight-transfer-config '{{"backend": "{cls.backend}"}}'."""
        if not find_spec("vllm") or not has_gpu():
            return "The trainer needs a GPU, and the servers' version of vllm (0.35 or later) in its environment."
        return None

    @abstractmethod
    def _trainer_half(self, **rendezvous: Any) -> Any:
        """Call vLLM's `trainer_init`."""

    def leave(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            self._fleet.tidy(self._calls.servers, "/shutdown_weight_transfer_engine", {})
            engine.shutdown()

    def _pause_and_connect(self, has_newcomers: bool) -> None:
        fleet = self._fleet
        self._pause()
        if self._engine is not None and not has_newcomers and self._calls.servers == fleet.receiving:
            return
        self.leave()
        # A run that died during a push has left its update open, and a second would be refused.
        fleet.tidy([server for server in fleet.receiving if server not in self._current], "/finish_weight_update", {})
        with listen(self._config.server, fleet.receiving[0]) as listener:
            host, port = listener.getsockname()[:2]
        self._calls, size = _Calls(fleet), first_ranks(fleet.receiving)[1]
        index = torch.accelerator.current_device_index() if torch.accelerator.is_available() else None

        def connect() -> Any:
            with torch.accelerator.device_index(index):
                return self._trainer_half(master_address=host, master_port=port, world_size=size, rank=0)

        (self._engine,) = fleet.client.results([in_background(connect)], unless=[self._calls.refusal])


class VllmBroadcast(_VllmTransport):
    name, backend = "broadcast", "nccl"
    _shapes: list[tuple[str, torch.dtype, tuple[int, ...]]] | None = None

    def _trainer_half(self, **rendezvous: Any) -> Any:
        from vllm.distributed.weight_transfer import ParamMeta, WeightSource, WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        transport = self

        class Served(WeightSource):
            @cached_property
            def metadata(self) -> list[Any]:
                return [ParamMeta(*entry) for entry in transport._shapes or ()]

            def iter_full(self) -> Weights:
                return transport._weights

        size = int(self._config.server.bucket_megabytes * 1e6)
        info = NCCLTrainerInitInfo(**rendezvous, packed=True, packed_buffer_size_bytes=size, packed_num_buffers=2)
        return WeightTransferTrainerFactory.trainer_init(info, client=self._calls, source=Served())

    def _send(self, source: Source, label: str, has_newcomers: bool) -> int:
        if self._shapes is None:  # The workers are told of all tensors before the first is sent.
            self._shapes = [(key, weight.dtype, tuple(weight.shape)) for key, weight in source()]
        self._weights = source()

        def broadcast() -> None:
            with explained_failures():
                self._pause_and_connect(has_newcomers)
                self._engine.send_weights()

        consumed_on_main_rank(self._weights, broadcast)
        return sum(dtype.itemsize * torch.Size(shape).numel() for _, dtype, shape in self._shapes)


class Patch(NamedTuple):
    """New `values` for the flattened tensor's entries at `indices`."""

    name: str
    indices: Tensor
    values: Tensor
    full_shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes


class Changes:
    """Finds the entries that differ from the last push. Each rank remembers its share of the tensors, on the host."""

    def __init__(self) -> None:
        self._last: dict[str, Tensor] = {}

    def patches(self, bucket: list[tuple[int, tuple[str, Tensor]]], everything: bool) -> list[Patch]:
        """A collective. On rank 0, the patches for a run of numbered weights: of all entries, if `everything`."""
        own = []
        for number, (key, weight) in bucket:
            if not weight.is_floating_point():  # It does not train, and vLLM marks the entries to keep with NaN.
                continue
            if weight.numel() > 2**31:
                raise ReplayError(f"{key} is too large for a sparse push's 32-bit indices. Use another transport.")
            values, is_kept_here = weight.flatten(), number % world_size() == rank()
            if everything and is_kept_here:
                self._last[key] = values.to("cpu", copy=True)
            if everything and rank() == 0:
                indices = torch.arange(len(values), dtype=torch.int32, device=values.device)
                own.append(Patch(key, indices, values, tuple(weight.shape)))
            elif not everything and is_kept_here:
                last, bits = self._last[key], _BITS[values.itemsize]
                changed = (values.view(bits) != last.to(values.device).view(bits)).nonzero().flatten()
                if len(changed):
                    own.append(patch := Patch(key, changed.int().cpu(), values[changed].cpu(), tuple(weight.shape)))
                    last[patch.indices] = patch.values
        parcels = [own] if everything else exchange([own] + [[]] * (world_size() - 1), [Patch])
        device = bucket[0][1][1].device
        return [
            patch._replace(indices=patch.indices.to(device), values=patch.values.to(device))
            for parcel in parcels
            for patch in parcel
        ]


class VllmSparse(_VllmTransport):
    """A server that has not had the last push gets every entry, and so the others do too."""

    name, backend = "sparse", "sparse_nccl"

    @cached_property
    def _changes(self) -> Changes:
        return Changes()

    def _trainer_half(self, **rendezvous: Any) -> Any:
        from vllm.distributed.weight_transfer import WeightTransferTrainerFactory
        from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseNCCLTrainerInitInfo

        return WeightTransferTrainerFactory.trainer_init(SparseNCCLTrainerInitInfo(**rendezvous), client=self._calls)

    def _send(self, source: Source, label: str, has_newcomers: bool) -> int:
        everything = has_newcomers or not self._has_pushed

        def chunks() -> Iterator[list[Patch]]:
            # With its indices, a whole tensor in bf16 takes three times its own bytes.
            for bucket in buckets(enumerate(source()), lambda item: item[1][1].nbytes * (1 + 2 * everything), config):
                yield self._changes.patches(bucket, everything)

        config, stream = self._config.server, chunks()

        def broadcast() -> int:
            from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

            sent = 0
            with explained_failures():
                self._pause_and_connect(has_newcomers)
                self._calls.start_weight_update()
                for patches in stream:
                    self._engine.send_weight_chunk([SparseWeightPatch(**patch._asdict()) for patch in patches])
                    sent += sum(patch.nbytes for patch in patches)
                    del patches  # before the next are gathered
                self._calls.finish_weight_update()
            return sent

        return consumed_on_main_rank(stream, broadcast)


def has_gpu() -> bool:
    return torch.cuda.is_available()
