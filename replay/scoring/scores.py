"""`score`: the trainer's logprobs for a batch, under the routes and the support that the sampler used."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from replay.errors import ReplayError
from replay.logprobs import Logprobs, Members
from replay.metrics import Metrics
from replay.rollouts import Batch
from replay.scoring.forward import ForwardPass, run_forward
from replay.scoring.head import Head, tie
from replay.scoring.planning import LayoutName
from replay.scoring.targets import Targets
from replay.scoring.validation import distributions
from replay.transfer import to_device


@dataclass(frozen=True)
class Scores:
    """What `score` returns, the same in every layout. [B, C] tensors line up with `batch.mask`, 0 where it is false.

    Attributes:
        logprobs: [B, C] fp32 (float64 for a float64 model), with gradient.
        entropy: [B, C], of the distribution that was scored. It has gradient only under `entropy_grad=True`.
        members: both sides' logprobs of every member of a support or of the top logprobs. None without either.
        load_balancing_loss: [B], one loss per sequence, under `load_balancing=True`.
        layout: the one that was used.
    """

    logprobs: Tensor
    entropy: Tensor
    members: Members | None
    load_balancing_loss: Tensor | None
    metrics: Metrics = field(repr=False)
    layout: LayoutName
    _forward: ForwardPass[Any] = field(repr=False)

    @property
    def routes(self) -> Tensor | None:
        """[B, S, L, K]: the experts that ran, lined up with `batch.input_ids`. None for a dense model."""
        return self._forward.routes

    @property
    def route_disagreement(self) -> Tensor | None:
        """[B, S, L] bool: where the router's own choice differs from the route that it was made to take."""
        return self._forward.route_disagreement


def score(
    model: nn.Module,
    batch: Batch,
    *,
    routes: bool = True,
    support: bool = True,
    layout: LayoutName = "auto",
    entropy_grad: bool = False,
    rebuild_support: bool = False,
    load_balancing: bool = False,
) -> Scores:
    """Run the model once and score the batch's unmasked tokens under the settings they were sampled with.

    A model's first call also makes a few tiny forward passes to check its head and its attention. Under FSDP those
    are collectives, so every rank must make that call. Calls on one model from several threads take turns.

    Args:
        model: A stock transformers model. Pass the outermost wrapper (DDP, FSDP2, PEFT, `torch.compile`).
        routes: Force the recorded experts. Pass False for a reference model.
        support: Restrict the softmax to the recorded support, computing only the logits in it.
        layout: "padded"; "packed", end to end; "shared", which also computes common prefixes once; or "auto", the
            smallest that the model passes the checks for.
        entropy_grad: Give `entropy` a gradient.
        rebuild_support: Where sampling was truncated but no support was recorded, rebuild top-k, top-p and min-p
            from the trainer's logits.
        load_balancing: Also compute `load_balancing_loss`, from the experts that ran.

    Raises:
        ReplayError: Naming the sample, if it does not fit the model or its kind of logprob is ambiguous.
    """
    if not isinstance(batch, Batch):
        raise ReplayError(f"score takes a Batch, not a {type(batch).__name__}. Build one with replay.collate.")
    experiences = batch.experiences
    targets = Targets(experiences, distributions(experiences, support=support, rebuild_support=rebuild_support))
    options = targets.logprob_options()

    def compute(head: Head) -> tuple[Logprobs, list[Tensor]]:
        flat = head.logprobs(targets.tokens, entropy_grad=entropy_grad, **options)
        return flat, [flat.logprobs, flat.entropy, *([] if flat.members is None else [flat.members.logprobs])]

    forward = run_forward(model, batch, compute, routes=routes, layout=layout, load_balancing=load_balancing)
    flat, shape = forward.result, batch.mask.shape
    indexes = to_device(targets.flat_indexes(shape[1]), flat.logprobs.device)

    def padded(values: Tensor) -> Tensor:
        return tie(values.new_zeros(shape.numel()).index_copy(0, indexes, values).view(shape), forward.output)

    members = flat.members if len(indexes) else _no_members(flat.logprobs)
    if members is not None:
        tied = tie(members.logprobs, forward.output)
        members = replace(members, rows=indexes[members.rows], logprobs=tied, shape=tuple(shape))
    return Scores(
        logprobs=padded(flat.logprobs),
        entropy=padded(flat.entropy),
        members=members,
        load_balancing_loss=tie(forward.load_balancing_loss(), forward.output) if load_balancing else None,
        metrics=targets.metrics(flat) + forward.metrics,
        layout=forward.plan.name,
        _forward=forward,
    )


def _no_members(no_logprobs: Tensor) -> Members:
    """Empty members, so that a fully masked micro-batch can pass through a loss that needs them."""
    none, no_flags = no_logprobs.detach().long(), no_logprobs.detach().bool()
    return Members(none, none, no_logprobs, no_logprobs.detach(), no_flags, no_flags, has_sampler_logprobs=True)
