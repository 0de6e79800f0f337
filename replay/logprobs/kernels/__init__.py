"""Triton kernels. Only a GPU imports these modules, and only `self_check` decides that it may."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def launching_on(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the one that holds the head."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def with_contiguous_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
