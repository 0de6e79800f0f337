"""Where gathering a support's members stops paying: the costs behind the size rule, and the rule at work."""

from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import head_workloads as heads
from benchmarks.head import DENSE, against
from benchmarks.timing import Row, side_by_side, table
from replay.logprobs import dots
from replay.logprobs.plan import Plan
from replay.rollouts import Support


def uniform_workload(rows: int, vocabulary: int, size: int, device: torch.device) -> heads.Workload:
    """No id is more common than another, which is the worst case for both ways."""
    ids = torch.rand(rows, vocabulary, generator=torch.Generator().manual_seed(0)).topk(size, sorted=False).indices
    return heads.workload(ids[:, 0], Support(ids.flatten(), [size] * rows), device, vocabulary)


def costs(device: torch.device) -> Iterator[Row]:
    """Time per gathered member over time per entry of a matrix product."""
    rows, vocabulary, size = (2048, 4096, 256) if device.type == "cpu" else (8192, 131_072, 512)
    work = uniform_workload(rows, vocabulary, size, device)
    plan = Plan(work.tokens, work.support, np.ones(rows, dtype=bool), vocabulary, device)
    upstream = torch.randn(rows * size, device=device)

    def logits(gathered: bool) -> torch.Tensor:
        if gathered and device.type == "cuda":
            from replay.logprobs.kernels import support

            return support.member_logits(work.hidden, work.weight, plan.restricted)
        cost = 0 if gathered else 10**6
        with patch.multiple(dots, CPU_FORWARD_COST=cost, CPU_BACKWARD_COST=cost, GPU_COST=cost):
            return dots.member_logits(work.hidden, work.weight, plan.restricted, plan.restricted_id_counts())

    def backward(values: torch.Tensor) -> None:
        torch.autograd.grad(values, [work.hidden, work.weight], upstream, retain_graph=True)

    gathered, tiled = logits(True), logits(False)
    for direction, contenders, assumed in (
        ("forward", {"gathered": lambda: logits(True), "tiled": lambda: logits(False)}, dots.CPU_FORWARD_COST),
        (
            "backward",
            {"gathered": lambda: backward(gathered), "tiled": lambda: backward(tiled)},
            dots.CPU_BACKWARD_COST,
        ),
    ):
        times = side_by_side(contenders, device, rounds=3)
        cost = times["gathered"] / times["tiled"] * vocabulary / size
        in_use = assumed if device.type == "cpu" else dots.GPU_COST
        yield Row(
            f"Cost of a gathered member, {direction}",
            "one entry of a matmul",
            "",
            f"{cost:.0f} (the rule uses {in_use})",
        )


def widths(device: torch.device) -> Iterator[Row]:
    rows, vocabulary = (512, 16_384) if device.type == "cpu" else (1024, 131_072)
    for share in (256, 32, 8, 2):
        work = uniform_workload(rows, vocabulary, vocabulary // share, device)
        yield against(f"Supports of 1/{share} of the vocabulary", work, DENSE, heads.matmul_then_gather, 1)


def run(device: torch.device | str) -> list[Row]:
    return [*costs(torch.device(device)), *widths(torch.device(device))]


if __name__ == "__main__":
    print(table(run("cuda" if torch.cuda.is_available() else "cpu")))
