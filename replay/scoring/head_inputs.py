"""One forward pass whose head can be evaluated many ways afterwards, to try explanations of a mismatch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from replay.metrics import Metrics
from replay.models.wrappers import is_distributed
from replay.rollouts import Batch
from replay.scoring.forward import run_forward
from replay.scoring.head import Head, LinearHead
from replay.scoring.planning import LayoutName


@dataclass(frozen=True)
class HeadInputs:
    """`head` has one row for each unmasked token of the batch, in row-major order. The rest is as in `Scores`."""

    head: Head
    routes: Tensor | None
    route_disagreement: Tensor | None
    metrics: Metrics


@torch.no_grad()
def head_inputs(model: nn.Module, batch: Batch, *, routes: bool = True, layout: LayoutName = "auto") -> HeadInputs:
    """Unlike `score`, this asks nothing of the batch's sampling settings or its kind of logprob."""
    may_be_gathered = is_distributed(model)

    def keep(head: Head) -> tuple[Head, list[Tensor]]:
        if isinstance(head, LinearHead):
            # FSDP frees the gathered weights as soon as the head has run.
            weight, bias = (
                None if tensor is None else tensor.detach().clone() if may_be_gathered else tensor.detach()
                for tensor in (head.weight, head.bias)
            )
            head = replace(head, weight=weight, bias=bias)  # type: ignore[arg-type]
        return head, []

    forward = run_forward(model, batch, keep, routes=routes, layout=layout)
    return HeadInputs(forward.result, forward.routes, forward.route_disagreement, forward.metrics)
