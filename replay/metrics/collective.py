"""Exchange small amounts of plain data between ranks."""

import json
from typing import Any

import torch
import torch.distributed as dist


def world_size(group: "dist.ProcessGroup | None" = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def collective_device(group: "dist.ProcessGroup | None" = None) -> torch.device:
    """Where a tensor has to be for the group's back end to send it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or "cpu:" in dist.get_backend_config(group):
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def gather_json(value: Any, group: "dist.ProcessGroup | None" = None) -> list[Any]:
    """Every rank's `value`, in rank order. Unlike `all_gather_object`, this unpickles nothing."""
    ranks = world_size(group)
    if ranks == 1:
        return [value]
    device = collective_device(group)
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group=group)
    padded = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    gathered = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(gathered, padded, group=group)
    return [json.loads(part.cpu().numpy().tobytes()) for part in gathered]
