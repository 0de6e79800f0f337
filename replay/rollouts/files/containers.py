"""Open the binary files that trainers write, as plain data: torch.save, npz, safetensors and msgpack."""

import io
import math
import pickletools
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from replay.errors import ReplayError, warn_once
from replay.models.internals import allow_loading_jagged_tensors
from replay.rollouts.files.records import check_size
from replay.rollouts.formats.arrays import from_bytes

# Takes a file's path, and the most bytes to decompress.
Opener = Callable[[Path, int], Any]

_ZIP = b"PK\x03\x04"


def opener_for(start: bytes) -> Opener | None:
    """What opens the file that begins with `start`, if it is one of these kinds."""
    openers: dict[bytes, Opener] = {
        _ZIP + rb".{26}[^\0]*?data\.pkl": _open_torch,
        _ZIP + rb".{26}\w+\.npy": _open_npz,
        rb".{4}\0{4}\{": _open_safetensors,
        rb"([\x91-\x9f]|\xdc..|\xdd....)([\x99-\x9f]|\xdc\0)": _open_msgpack,  # an array of arrays of 9 fields or more
        rb"\x80[\x03-\x05].{,12}verl\.protocol": _open_data_proto,
    }
    return next((opener for pattern, opener in openers.items() if re.match(pattern, start[:1024], re.DOTALL)), None)


class Inert:
    """Takes the place of each class and function that a pickle names, and only keeps what it was called with."""

    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any) -> "Inert":
        inert = super().__new__(cls)
        inert.args = args
        return inert

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return "<a pickled object>"


def opened(value: Any, limit: int) -> Any:
    """The rows of a jagged tensor, or the data in a stand-in for a numpy value or a TensorDict. Others pass through."""
    match value:
        case Tensor(is_nested=True):
            return list(value.unbind())
        case Tensor() if value.nbytes > value.untyped_storage().nbytes():
            check_size(value.nbytes, limit, "An expanded tensor")
        case Inert(state=(1, tuple(shape), Inert(args=(str(kind), *_)), bool(fortran), bytes(data))):
            return from_bytes(data, kind, "An array").reshape(shape, order="F" if fortran else "C")
        case Inert(args=(Inert(args=(str(kind), *_)), bytes(data))):
            return from_bytes(data, kind, "A number", [1]).item()
        case Inert(args=({"leaves": dict(leaves)}, Tensor() as storage)):
            return {name: _leaf(opened(storage, limit), *place) for name, place in leaves.items()}
        case Inert(args=(_, {"_tensordict": dict(entries)})):
            return entries
        case Inert(args=(_, {"tensordicts": list(items)})) | Inert(state={"tensordicts": list(items)}):
            return [opened(item, limit) for item in items]
        case Inert(state={"non_tensordict": {"data": data}}):
            return data
    return value


def _leaf(storage: Tensor, dtype: str, shape: list[int], start: int, stop: int, _padding: int) -> Tensor:
    """One tensor of a consolidated TensorDict."""
    return storage[start:stop].view(vars(torch)[dtype.removeprefix("torch.")])[: math.prod(shape)].view(shape)


def _check_archive(file: Path | BinaryIO, limit: int) -> None:
    with zipfile.ZipFile(file) as archive:
        compressed = [entry for entry in archive.infolist() if entry.compress_type != zipfile.ZIP_STORED]
    check_size(sum(entry.file_size for entry in compressed), limit, "What is compressed in it")


def _open_torch(file: Any, limit: int) -> Any:
    _check_archive(file, limit)
    with file.open("rb") if isinstance(file, Path) else file as stream:
        stream.seek(0)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(stream)
        if of_compiler := [name for name in named if name.endswith("._DimRange")]:
            allow_loading_jagged_tensors()
        stream.seek(0)
        with torch.serialization.safe_globals([(Inert, name) for name in named if name not in of_compiler]):
            return torch.load(stream, map_location="cpu", weights_only=True)


def _open_data_proto(path: Path, limit: int) -> dict[str, Any]:
    """verl pickles its batch as the bytes of a torch.save file. They are found by reading opcodes, which runs none."""
    arguments = [argument for _, argument, _ in pickletools.genops(path.read_bytes())]
    if "pixel_values" in arguments:
        warn_once("A DataProto's images are pickled objects, which are not read. Its samples lack multi_modal_inputs.")
    for argument in arguments:
        if isinstance(argument, bytes) and argument.startswith(_ZIP):
            return {"tensordict": _open_torch(io.BytesIO(argument), limit)}
    raise ReplayError("This DataProto holds no torch.save data. Write it without VERL_DATAPROTO_SERIALIZATION_METHOD.")


def _open_npz(path: Path, limit: int) -> dict[str, Any]:
    _check_archive(path, limit)
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)


def _open_safetensors(path: Path, limit: int) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        # Its own loaders add "format".
        texts = {name: text for name, text in (file.metadata() or {}).items() if name != "format"}
        return texts | {name: file.get_tensor(name) for name in list(file.keys())}


def _open_msgpack(path: Path, limit: int) -> Any:
    import msgpack

    return msgpack.unpackb(path.read_bytes())
