"""Small tensor helpers that every path shares."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Stands in for a logprob of -inf wherever it is multiplied by its probability of zero.
LOWEST = -1e30


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy without making the host wait: a copy from pageable memory would first drain the GPU's queue."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """`[len + 1]` boundaries of consecutive segments with these lengths."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]
