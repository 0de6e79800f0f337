"""Write and read named tensors that may be sharded. The files are the same for any number of ranks."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from replay import distributed

_FILE_BYTES = 4 * 2**30


def gathered(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors on rank 0's host, one at a time. Every rank must exhaust this; the others are given nothing."""
    for name, tensor in tensors:
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if distributed.rank() == 0:
            yield name, whole.detach().cpu()


def write_tensors(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """A collective. Rank 0 holds one file's worth at a time."""
    part: dict[str, Tensor] = {}
    size = number = 0
    for name, tensor in gathered(tensors.items()):
        if part and size + tensor.nbytes > _FILE_BYTES:
            save_file(part, folder / f"{number:05d}.safetensors")
            part, size, number = {}, 0, number + 1
        part[name] = tensor.contiguous()
        size += tensor.nbytes
    if part:
        save_file(part, folder / f"{number:05d}.safetensors")


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                yield name, file.get_tensor(name)


def placed_like(parameter: torch.nn.Parameter, whole: Tensor) -> Tensor:
    """`whole`, sharded as `parameter` is. Needs no communication, since every rank has read it."""
    if isinstance(parameter, DTensor) and whole.shape == parameter.shape:
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole
