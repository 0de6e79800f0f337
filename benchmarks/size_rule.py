"""Where gathering a support's members stops paying: the costs behind the size rule, and the rule at work."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import head_workloads as heads
from benchmarks.head import DENSE, against
from benchmarks.timing import Row, side_by_side, sized
from replay.logprobs import restricted
from replay.logprobs.plan import SupportPlan
from replay.rollouts import Support


def uniform_workload(rows: int, vocabulary: int, size: int, device: torch.device) -> heads.Workload:
    """No id is more common than another, which is the worst case for both ways."""
    draws = torch.rand(rows, vocabulary, generator=torch.Generator(device).manual_seed(0), device=device)
    ids = draws.topk(size, sorted=False).indices.cpu()
    return heads.workload(ids[:, 0], Support(ids.flatten(), [size] * rows), device, vocabulary)


def costs(device: torch.device) -> Iterator[Row]:
    """Time per gathered member over time per entry of a matrix product."""
    rows, vocabulary, size = sized((2048, 4096, 256) if device.type == "cpu" else (8192, 131_072, 512), (64, 512, 8))
    work = uniform_workload(rows, vocabulary, size, device)
    plan = SupportPlan(work.tokens, work.support, np.ones(rows, dtype=bool), vocabulary, device)
    upstream, inputs = torch.randn(rows * size, device=device), (work.hidden, work.weight, plan.restricted)

    def gathered() -> torch.Tensor:
        if device.type == "cuda":
            from replay.logprobs import kernels

            return kernels.member_logits(*inputs)
        with patch.object(restricted, "CPU_FORWARD_COST", 0):  # no id counts as common
            return restricted.GatheredLogits.apply(*inputs, plan.restricted_id_counts())

    def backward(values: torch.Tensor) -> None:
        torch.autograd.grad(values, [work.hidden, work.weight], upstream, retain_graph=True)

    forwards = {"gathered": gathered, "multiplied": partial(restricted.MultipliedLogits.apply, *inputs)}
    backwards = {name: partial(backward, forward()) for name, forward in forwards.items()}
    for direction, contenders, on_cpu in (
        ("forward", forwards, restricted.CPU_FORWARD_COST),
        ("backward", backwards, restricted.CPU_BACKWARD_COST),
    ):
        times = side_by_side(contenders, device, rounds=3)
        cost = times["gathered"] / times["multiplied"] * vocabulary / size
        measured = f"{cost:.0f} (the rule uses {on_cpu if device.type == 'cpu' else restricted.GPU_COST})"
        yield Row(f"Cost of a gathered member, {direction}", "one entry of a matmul", "", measured)


def width(share: int, device: torch.device) -> Row:
    """Our time includes checking the supports on the host and copying them. The baseline has its ids on the device."""
    rows, vocabulary = sized((512, 16_384) if device.type == "cpu" else (1024, 131_072), (32, 1024))
    work = uniform_workload(rows, vocabulary, vocabulary // share, device)
    return against(f"Supports of 1/{share} of the vocabulary", work, DENSE, heads.matmul_then_gather, 1)


def run(device: torch.device | str) -> Iterator[Callable[[], Row | Iterator[Row]]]:
    yield partial(costs, torch.device(device))
    for share in (256, 32, 8, 2):
        yield partial(width, share, torch.device(device))
