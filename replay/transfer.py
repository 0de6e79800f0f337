"""Host-to-device copies that do not stall the GPU."""

import numpy as np
import torch
from torch import Tensor


def to_device(values: Tensor | np.ndarray, device: torch.device | str) -> Tensor:
    """Copy `values` to `device`, through pinned memory: a copy from pageable memory waits for all queued GPU work."""
    tensor = torch.as_tensor(values)
    if tensor.device.type == "cpu" and torch.device(device).type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
