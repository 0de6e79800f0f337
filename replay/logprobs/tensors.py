"""Small tensor helpers that every path shares."""

import mmap
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replay import transfer

# Stands in for a logprob of -inf wherever it is multiplied by its probability of zero.
LOWEST = -1e30


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    return transfer.to_device(torch.as_tensor(values).contiguous(), device)


def sparse_zeros_like(tensor: Tensor) -> Tensor:
    """Zeros of which few will be overwritten. A mapping's pages are zeroed on first use; torch writes them all."""
    if tensor.device.type != "cpu" or not tensor.numel():
        return tensor.new_zeros(tensor.shape)
    return torch.frombuffer(mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY), dtype=tensor.dtype).view(
        tensor.shape
    )


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """`[len + 1]` boundaries of consecutive segments with these lengths."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def spans(total: int, step: int, first: int = 0) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(first, total, step)]
