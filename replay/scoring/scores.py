"""`score`: the trainer's logprobs for a batch, under the routes and the support that the sampler used."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from replay.distributed import world_size
from replay.errors import ReplayError, warn_once
from replay.logprobs import Logprobs, Members
from replay.metrics import Metrics
from replay.models.overrides import replaced_forward
from replay.models.wrappers import forward_arguments, input_device, is_distributed, language_model
from replay.rollouts import Batch
from replay.routing import RoutingRun, UnsupportedRouter, find_routers, force_routes, record_routes
from replay.scoring.head import ComputedHead, Head, HeadTap, LinearHead, as_linear, select_slots, tie
from replay.scoring.media import embedded_inputs
from replay.scoring.planning import LayoutName, Plan, plan_forward
from replay.scoring.probe import head_facts, lock_of, routing_refusal
from replay.scoring.rope import rope_forwards, rope_lengths
from replay.scoring.split import check_same_call, dividing
from replay.scoring.targets import Targets
from replay.scoring.validation import aligned_routes, check_inputs, distributions
from replay.transfer import to_device


class _Joined(NamedTuple):
    """What a routing run gives, for all the slots of a sequence group."""

    routes: Tensor
    disagreement: Tensor


class _Forward(NamedTuple):
    output: Tensor  # stands for the model's logits, for tying gradients to
    plan: Plan
    run: RoutingRun | None
    width: int
    metrics: Metrics
    joined: _Joined | None
    is_forced: bool

    def by_sequence(self, name: str, fill: int) -> Tensor | None:
        """A tensor of the routing run, lined up with the batch's `input_ids`."""
        source = self.joined or self.run
        return None if source is None else self.plan.layout.by_sequence(getattr(source, name), self.width, fill)


@dataclass(frozen=True)
class Scores:
    """What `score` returns, the same in every layout. [B, C] tensors line up with `batch.mask`, 0 where it is false.

    Attributes:
        logprobs: [B, C] fp32 (float64 for a float64 model), with gradient.
        entropy: [B, C], of the distribution that was scored. It has gradient only under `entropy_grad=True`.
        members: both sides' logprobs of every member of a support or of the top logprobs. None without either.
        load_balancing_loss: [B], one loss per sequence, under `load_balancing=True`.
        layout: the one that was used.
        full_logprobs: [B, C], `logprobs` without support or truncation, under `full_logprobs=True`.
    """

    logprobs: Tensor
    entropy: Tensor
    members: Members | None
    load_balancing_loss: Tensor | None
    metrics: Metrics = field(repr=False)
    layout: LayoutName
    _forward: _Forward = field(repr=False)
    full_logprobs: Tensor | None = None

    @cached_property
    def routes(self) -> Tensor | None:
        """[B, S, L, K]: the experts that ran, lined up with `batch.input_ids`. None for a dense model."""
        return self._forward.by_sequence("routes", -1)

    @cached_property
    def route_disagreement(self) -> Tensor | None:
        """[B, S, L] bool: where the router's own choice differs from the route that it was made to take."""
        return self._forward.by_sequence("disagreement", False)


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
    full_logprobs: bool = False,
    loss_hint: Callable[[Tensor], Tensor] | None = None,
    sequence_group: "dist.ProcessGroup | None" = None,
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
        full_logprobs: Also score over the whole vocabulary, for a reference KL that sees beyond the support. Where
            there is a support, that is a second pass of the head, and `loss_hint` goes unused.
        loss_hint: The loss that you will call backward on, from the [B, C] `logprobs`. See `linear_logprobs`.
        sequence_group: Ranks that divide the batch's tokens (Ulysses sequence parallelism). Each passes the same batch,
            gets the whole result and calls backward on the same loss. Average the gradients over all ranks, and give
            `totals` and `Metrics.reduce` a group that holds one rank of each sequence group.

    Raises:
        ReplayError: Naming the sample, if it does not fit the model or its kind of logprob is ambiguous.
    """
    if not isinstance(batch, Batch):
        raise ReplayError(f"score takes a Batch, not a {type(batch).__name__}. Build one with replay.collate.")
    experiences, shape, group = batch.experiences, batch.mask.shape, dividing(sequence_group)
    if group is not None:
        options = [routes, support, layout, entropy_grad, rebuild_support, load_balancing, torch.is_grad_enabled()]
        check_same_call(experiences, [*options, full_logprobs], group)
    targets = Targets(experiences, distributions(experiences, support=support, rebuild_support=rebuild_support))
    indexes = to_device(targets.flat_indexes(shape[1]), input_device(model))
    whole = targets.over_vocabulary() if full_logprobs else None
    loss_hint = loss_hint if whole is None else None
    computed: list[tuple[Logprobs, Logprobs | None, Tensor]] = []

    def padded(values: Tensor, places: Tensor = indexes) -> Tensor:
        return values.new_zeros(shape.numel()).index_copy(0, places.to(values.device), values).view(shape)

    def compute(head: Head, is_own: Tensor) -> list[Tensor]:
        own, hint = targets, loss_hint and (lambda logprobs: loss_hint(padded(logprobs)))
        if group is not None:
            own = targets.part(is_own)
            places = to_device(own.flat_indexes(shape[1]), indexes.device)
            # Backward adds up the gradients that all the group's ranks find for these rows.
            hint = loss_hint and (lambda logprobs: world_size(group) * loss_hint(padded(logprobs, places)))
        flat = head.logprobs(own.tokens, entropy_grad=entropy_grad, loss_hint=hint, **own.logprob_options())
        full = None if whole is None else head.logprobs(own.tokens, **whole.part(is_own).logprob_options())
        computed.append((flat, full, is_own))
        return [flat.logprobs, flat.entropy, *(each.logprobs for each in (flat.members, full) if each is not None)]

    forward = _run_forward(model, batch, compute, routes, layout, load_balancing, group)
    (flat, full, is_own), output = computed[-1], forward.output
    if group is not None:
        flat = targets.joined(flat, is_own, group)
        flat = flat if entropy_grad else replace(flat, entropy=flat.entropy.detach())
        full = None if whole is None or full is None else whole.joined(full, is_own, group)
    members = flat.members if len(indexes) else _no_members(flat.logprobs)
    if members is not None:
        rows = indexes.to(members.rows.device)[members.rows]
        members = replace(members, rows=rows, logprobs=tie(members.logprobs, output), shape=tuple(shape))
    imbalance = torch.zeros(len(batch), device=output.device) if load_balancing else None
    if load_balancing and forward.run is not None:
        slots = to_device(forward.plan.layout.own_table(), output.device)
        imbalance = tie(forward.run.load_balancing_loss(slots >= 0, slots.clamp(min=0), group=group), output)
    logprobs, entropy = tie(padded(flat.logprobs), output), tie(padded(flat.entropy), output)
    metrics = targets.metrics(flat) + forward.metrics
    unrestricted = tie(padded(full.logprobs), output) if full else logprobs if full_logprobs else None
    return Scores(logprobs, entropy, members, imbalance, metrics, forward.plan.name, forward, unrestricted)


def _no_members(no_logprobs: Tensor) -> Members:
    """Empty members, so that a fully masked micro-batch can pass through a loss that needs them."""
    none, no_flags = no_logprobs.detach().long(), no_logprobs.detach().bool()
    return Members(none, none, no_logprobs, no_logprobs.detach(), no_flags, no_flags, has_sampler_logprobs=True)


@dataclass(frozen=True)
class HeadInputs:
    """`head` has one row for each unmasked token of the batch, in row-major order. The rest is as in `Scores`."""

    head: Head
    routes: Tensor | None
    route_disagreement: Tensor | None
    metrics: Metrics


@torch.no_grad()
def head_inputs(model: nn.Module, batch: Batch, *, routes: bool = True, layout: LayoutName = "auto") -> HeadInputs:
    """Run the model once and keep its head's inputs, to evaluate in many ways, as the doctor does.

    Unlike `score`, this asks nothing of the batch's sampling settings or its kind of logprob.
    """
    kept: list[Head] = []

    def keep(head: Head, _: Tensor) -> list[Tensor]:
        if isinstance(head, LinearHead):
            hold = Tensor.clone if is_distributed(model) else Tensor.detach  # FSDP frees the weights after the head
            head = replace(head, weight=hold(head.weight), bias=None if head.bias is None else hold(head.bias))
        kept.append(head)
        return []

    forward = _run_forward(model, batch, keep, routes, layout, load_balancing=False)
    used, disagreement = forward.by_sequence("routes", -1), forward.by_sequence("disagreement", False)
    return HeadInputs(kept[-1], used, disagreement, forward.metrics)


def _run_forward(
    model: nn.Module,
    batch: Batch,
    compute: Callable[[Head, Tensor], list[Tensor]],
    routes: bool,
    layout: LayoutName,
    load_balancing: bool,
    group: "dist.ProcessGroup | None" = None,
) -> _Forward:
    """Run the model, and call `compute` (see `HeadTap`) on the head's rows for the batch's unmasked tokens.

    In a sequence group, the head has some of those rows. `compute` also gets a flag for each token, which says so.
    """
    if not isinstance(routes, bool):
        raise ReplayError("routes is a switch, True or False. To replay routes of your own, use batch.with_routes.")
    experiences, stock, device = batch.experiences, language_model(model), input_device(model)
    with lock_of(model), ExitStack() as stack:
        check_inputs(model, experiences, group)
        forced, lengths = aligned_routes(model, experiences) if routes else None, rope_lengths(model, experiences)
        plan = plan_forward(model, experiences, forced, layout, kinds=lengths, group=group)
        predicting = [
            slots[experience.prompt_length - 1 :][: experience.completion_length][experience.action_mask]
            for experience, slots in zip(experiences, plan.layout.slots, strict=True)
        ]
        is_own = (places := plan.layout.own(torch.cat(predicting))) >= 0
        slots, shape = to_device(places[is_own], device), plan.layout.shape
        facts, refusal, head = head_facts(model), routing_refusal(model), stock.get_output_embeddings()

        def compute_from(hidden: Tensor) -> list[Tensor]:
            linear = as_linear(head, select_slots(hidden, shape, slots)).cut_to(facts.vocabulary)
            return compute(replace(linear, transform=facts.transform), is_own)

        arranged = None if forced is None else plan.layout.arrange(forced, -1)
        run = stack.enter_context(_routing(model, arranged, refusal, load_balancing))
        input_ids, forwards = embedded_inputs(stock, experiences, plan.layout)
        for module, forward in (forwards | (rope_forwards(model, lengths, plan.layout) if lengths else {})).items():
            stack.enter_context(replaced_forward(module, forward))
        inputs = forward_arguments(model, to_device(input_ids, device)) | plan.inputs
        if facts.obstacle is None:
            tap = HeadTap(compute_from, may_run_later=not is_distributed(model))
            with replaced_forward(head, tap.forward):
                output = model(**inputs).logits
            tap.finish()
        else:
            warn_once(f"{type(stock).__name__} computes all its logits, which takes memory, because {facts.obstacle}.")
            compute(ComputedHead(logits := select_slots(model(**inputs).logits, shape, slots)), is_own)
            output = logits.new_zeros(())  # the results already depend on the model's output

    metrics = Metrics.max("fallback/padded_layout", float(plan.had_to_pad))
    metrics += Metrics.max("fallback/own_head", float(facts.obstacle is not None))
    metrics += Metrics.max("fallback/unseen_routers", float(run is None and refusal is not None))
    joined = None
    if run is not None:
        metrics += run.metrics(to_device(plan.layout.tokens_per_slot(), output.device), group=group)
        if group is not None:  # now, so that reading a field of the scores is never a collective
            joined = _Joined(plan.layout.joined(run.routes), plan.layout.joined(run.disagreement))
    width = max(len(experience.tokens) for experience in experiences)
    return _Forward(output, plan, run, width, metrics, joined, forced is not None)


def _routing(
    model: nn.Module, forced: Tensor | None, refusal: str | None, load_balancing: bool
) -> AbstractContextManager[RoutingRun | None]:
    if forced is not None:
        return force_routes(model, forced, load_balancing=load_balancing, aligned=True)
    if refusal is None:
        return record_routes(model, load_balancing=load_balancing) if find_routers(model) else nullcontext()
    if load_balancing:
        raise UnsupportedRouter(refusal)
    warn_once(f"Scoring goes on without routes or routing metrics. {refusal}")
    return nullcontext()
