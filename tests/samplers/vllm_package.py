"""Stands in for the trainer's half of vLLM 0.35's weight transfer: its names and its calls, with lists for NCCL."""

import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

import torch

from replay.samplers.transports import vllm_nccl
from tests.samplers.servers import WIRES


class ParamMeta(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple


@dataclass
class SparseWeightPatch:
    name: str
    indices: torch.Tensor
    values: torch.Tensor
    full_shape: tuple


@dataclass(kw_only=True)
class SparseNCCLTrainerInitInfo:
    master_address: str
    master_port: int
    world_size: int
    rank: int


@dataclass(kw_only=True)
class NCCLTrainerInitInfo(SparseNCCLTrainerInitInfo):
    packed: bool
    packed_buffer_size_bytes: int
    packed_num_buffers: int


class WeightTransferTrainerFactory:
    @classmethod
    def trainer_init(cls, init_info, *, client, source=None):
        engine = cls()
        engine.client, engine.source = client, source
        engine.wires = WIRES[init_info.master_port] = {rank: [] for rank in range(1, init_info.world_size)}
        fields = {key: value for key, value in vars(init_info).items() if key != "rank"}
        client.init_weight_transfer_engine(fields | {"rank_offset": 1})
        return engine

    def send_weights(self):
        self.client.start_weight_update()
        tensors = [(name, each.clone()) for name, each in self.source.iter_full()]
        assert [(name, each.dtype, each.shape) for name, each in tensors] == self.source.metadata
        self._send(*zip(*tensors, strict=True))
        self.client.finish_weight_update()

    def send_weight_chunk(self, patches):
        assert all(each.indices.dtype == torch.int32 and each.indices.shape == each.values.shape for each in patches)
        if patches:
            self._send([each.name for each in patches], patches)

    def shutdown(self):
        self.wires.clear()

    def _send(self, names, items):
        for wire in self.wires.values():
            wire.append(items)
        self.client.update_weights({"names": list(names)})


def install(monkeypatch):
    root = "vllm.distributed.weight_transfer"
    for name in ("vllm", "vllm.distributed", root, f"{root}.nccl_engine", f"{root}.sparse_nccl_engine"):
        module = ModuleType(name)
        vars(module).update(globals(), WeightSource=object, __name__=name, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(vllm_nccl, "has_gpu", lambda: True)
