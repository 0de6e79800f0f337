"""Arrays that travel as base64. Each is a view of the decoded bytes, so a claimed size never allocates anything."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.values import as_list, brief, integer


@dataclass(frozen=True, repr=False)
class Decoded:
    """Base64 that the JSON reader has already decoded."""

    data: bytes


Base64 = str | bytes | bytearray | memoryview | Decoded
NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER_LIMIT = 1024


def from_base64(text: Any, name: str) -> bytes:
    import pybase64

    if isinstance(text, Decoded):
        return text.data
    if not isinstance(text, Base64):
        raise ReplayError(f"{name} must be base64 text, not {brief(text)}.")
    try:
        return pybase64.b64decode(text, validate=True)  # type: ignore[arg-type]  # It takes any buffer.
    except ValueError as error:
        raise ReplayError(f"{name} is not valid base64 ({error}). The payload was cut short or altered.") from None


def from_bytes(data: bytes | memoryview, dtype: Any, name: str, shape: Any = None) -> np.ndarray:
    dtype = np.dtype(dtype)
    sizes = [len(data) // dtype.itemsize] if shape is None else as_list(shape, f"The shape of {name}")[:8]
    sizes = [integer(size, f"Each dimension of {name}") for size in sizes]
    if math.prod(sizes) * dtype.itemsize != len(data):
        raise ReplayError(
            f"{name} holds {len(data):,} bytes, but {dtype.name} of shape {sizes} takes "
            f"{math.prod(sizes) * dtype.itemsize:,}. The payload was cut short or altered."
        )
    return np.frombuffer(data, dtype).reshape(sizes)


def from_packed(packed: Mapping, name: str, dtypes: tuple[str, ...]) -> np.ndarray:
    """prime-rl's `{data, shape, dtype}`."""
    dtype = packed.get("dtype")
    if dtype not in dtypes or packed.get("shape") is None:
        raise ReplayError(
            f"{name} needs data, a shape and a dtype of {' or '.join(dtypes)}, not {brief(dict(packed))}."
        )
    return from_bytes(from_base64(packed.get("data"), name), np.dtype(dtype).newbyteorder("<"), name, packed["shape"])


def unpack(value: Any, name: str, *dtypes: str) -> Any:
    """`value` itself unless it is packed or bare base64, which is read as the first of `dtypes`."""
    if isinstance(value, Mapping):
        return from_packed(value, name, dtypes)
    if isinstance(value, Base64):
        return from_bytes(from_base64(value, name), np.dtype(dtypes[0]).newbyteorder("<"), name)
    return value


def from_npy(data: bytes, name: str) -> np.ndarray:
    """Integers only, which also rules out pickled object arrays."""
    header = io.BytesIO(data[:_NPY_HEADER_LIMIT])
    try:
        major, _ = np.lib.format.read_magic(header)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(header)
    except Exception as error:  # numpy passes on whatever Python's tokenizer and parser raise.
        raise ReplayError(f"{name} has a broken .npy header ({str(error)[:100]}).") from None
    if dtype.kind not in "iu":
        raise ReplayError(f"{name} must hold integers, but its .npy header says {brief(str(dtype))}.")
    array = from_bytes(memoryview(data)[header.tell() :], dtype, name, shape[::-1] if fortran_order else shape)
    return array.T if fortran_order else array
