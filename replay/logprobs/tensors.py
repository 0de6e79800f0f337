"""Small tensor helpers that every path shares."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Stands in for a logprob of -inf wherever it is multiplied by its probability of zero.
LOWEST = -1e30


def compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """`[len + 1]` boundaries of consecutive segments with these lengths."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def spans(total: int, step: int, first: int = 0) -> list[slice]:
    """Cut the range from `first` to `total` into slices of `step`. The last may be shorter."""
    return [slice(start, min(start + step, total)) for start in range(first, total, step)]
