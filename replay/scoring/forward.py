"""One forward pass of the model, with routes forced and the head's work handed to the caller."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic

import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.models.internals import CHECKPOINT_FUNCTIONS
from replay.models.overrides import Override, replaced_forward
from replay.models.wrappers import forward_arguments, input_device, is_compiled, is_distributed, language_model
from replay.rollouts import Batch
from replay.routing import RoutingRun, UnsupportedRouter, find_routers, force_routes, record_routes
from replay.scoring.head import ComputedHead, Head, HeadTap, LinearHead, Result, select_slots
from replay.scoring.media import embedded_inputs
from replay.scoring.planning import LayoutName, Plan, plan_forward
from replay.scoring.probe import facts_about, lock_of
from replay.scoring.rope import rope_by_sequence, rope_lengths
from replay.scoring.validation import aligned_routes, check_inputs
from replay.transfer import to_device


@dataclass(frozen=True)
class ForwardPass(Generic[Result]):
    """What `run_forward` found. `output` stands for the model's logits, for tying gradients to."""

    result: Result
    output: Tensor
    plan: Plan
    run: RoutingRun | None
    width: int
    used_own_head: bool
    has_unseen_routers: bool

    @cached_property
    def routes(self) -> Tensor | None:
        return None if self.run is None else self.plan.layout.by_sequence(self.run.routes, self.width, -1)

    @cached_property
    def route_disagreement(self) -> Tensor | None:
        return None if self.run is None else self.plan.layout.by_sequence(self.run.disagreement, self.width, False)

    def load_balancing_loss(self) -> Tensor:
        slots, present = (to_device(tensor, self.output.device) for tensor in self.plan.layout.slot_table)
        if self.run is None:
            return torch.zeros(len(slots), device=slots.device)
        return self.run.load_balancing_loss(present, slots)

    @property
    def metrics(self) -> Metrics:
        fallbacks = Metrics.max("fallback/padded_layout", float(self.plan.had_to_pad))
        fallbacks += Metrics.max("fallback/own_head", float(self.used_own_head))
        fallbacks += Metrics.max("fallback/unseen_routers", float(self.has_unseen_routers))
        if self.run is None:
            return fallbacks
        return fallbacks + self.run.metrics(to_device(self.plan.layout.tokens_per_slot(), self.output.device))


def run_forward(
    model: nn.Module,
    batch: Batch,
    compute: Callable[[Head], tuple[Result, list[Tensor]]],
    *,
    routes: bool,
    layout: LayoutName,
    load_balancing: bool = False,
) -> ForwardPass[Result]:
    """Run the model, and call `compute` on its head at the positions that predict the batch's unmasked tokens.

    They come in row-major order. `compute` returns its result and the tensors in it that can carry gradient.
    """
    if not isinstance(routes, bool):
        raise ReplayError("routes is a switch, True or False. To replay routes of your own, use batch.with_routes.")
    experiences, stock, device = batch.experiences, language_model(model), input_device(model)
    with lock_of(model):
        check_inputs(model, experiences)
        forced, lengths = aligned_routes(model, experiences) if routes else None, rope_lengths(model, experiences)
        plan = plan_forward(model, experiences, forced, layout, kinds=lengths)
        predicting = [
            slots[experience.prompt_length - 1 :][: experience.completion_length][experience.action_mask]
            for experience, slots in zip(experiences, plan.layout.slots, strict=True)
        ]
        slots, shape = to_device(torch.cat(predicting), device), plan.layout.shape
        facts, head = facts_about(model), stock.get_output_embeddings()
        obstacle = facts.head.obstacle

        def compute_on_linear(linear: LinearHead) -> tuple[Result, list[Tensor]]:
            return compute(replace(linear.cut_to(facts.head.vocabulary), transform=facts.head.transform))

        with (
            _reruns_in_turn(model),
            _routing(model, None if forced is None else plan.layout.arrange(forced, -1), load_balancing) as run,
            rope_by_sequence(model, lengths, plan.layout),
            embedded_inputs(stock, experiences, plan.layout) as input_ids,
        ):
            inputs = forward_arguments(model, to_device(input_ids, device)) | plan.inputs
            if obstacle is None:
                tap = HeadTap(head, shape, slots, compute_on_linear, may_run_later=not is_distributed(model))
                with replaced_forward(head, tap.forward):
                    output = model(**inputs).logits
                result = tap.result()
            else:
                warn_once(f"{type(stock).__name__} computes all its logits, which takes memory, because {obstacle}.")
                logits = select_slots(model(**inputs).logits, shape, slots)
                result, _ = compute(ComputedHead(logits))
                output = logits.new_zeros(())  # the result already depends on the model's output

    width = max(len(experience.tokens) for experience in experiences)
    is_unseen = run is None and facts.routing_refusal is not None
    return ForwardPass(result, output, plan, run, width, obstacle is not None, is_unseen)


class _RerunInTurn(Override):
    """A checkpoint function whose second run, in backward, also holds the model's lock: it forces routes too."""

    lock: AbstractContextManager[Any]

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def locked(*args: Any, **kwargs: Any) -> Any:
            with self.lock:
                return function(*args, **kwargs)

        return self.original(locked, *args, **kwargs)


def _reruns_in_turn(model: nn.Module) -> ExitStack:
    stack = ExitStack()
    checkpoints = [
        _RerunInTurn(each, name) for each in model.modules() for name in CHECKPOINT_FUNCTIONS if name in vars(each)
    ]
    if checkpoints and not is_compiled(model):  # the compiler cannot trace a lock
        for checkpoint in checkpoints:
            checkpoint.lock = lock_of(model)
            stack.enter_context(checkpoint.installed())
    return stack


def _routing(
    model: nn.Module, forced: Tensor | None, load_balancing: bool
) -> AbstractContextManager[RoutingRun | None]:
    refusal = facts_about(model).routing_refusal  # before the batch has a say, because it may run the model
    if forced is not None:
        return force_routes(model, forced, load_balancing=load_balancing, aligned=True)
    if refusal is None:
        return record_routes(model, load_balancing=load_balancing) if find_routers(model) else nullcontext()
    if load_balancing:
        raise UnsupportedRouter(refusal)
    warn_once(f"Scoring goes on without routes or routing metrics. {refusal}")
    return nullcontext()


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

    def keep(head: Head) -> tuple[Head, list[Tensor]]:
        if isinstance(head, LinearHead):
            # FSDP frees the gathered weights as soon as the head has run.
            weight, bias = (
                None if tensor is None else tensor.detach().clone() if is_distributed(model) else tensor.detach()
                for tensor in (head.weight, head.bias)
            )
            head = replace(head, weight=weight, bias=bias)  # type: ignore[arg-type]
        return head, []

    forward = run_forward(model, batch, keep, routes=routes, layout=layout)
    return HeadInputs(forward.result, forward.routes, forward.route_disagreement, forward.metrics)
