"""One forward pass of the model, with routes forced and the head's work handed to the caller."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.models.overrides import replaced_forward
from replay.models.wrappers import is_distributed, language_model
from replay.rollouts import Batch
from replay.routing import RoutingRun, UnsupportedRouter, find_routers, force_routes, record_routes
from replay.scoring.head import ComputedHead, Head, HeadTap, LinearHead, Result, select_slots
from replay.scoring.media import prompt_embeddings
from replay.scoring.planning import LayoutName, Plan, plan_forward
from replay.scoring.probe import facts_about
from replay.scoring.validation import aligned_routes, check_inputs
from replay.transfer import to_device


@dataclass(frozen=True)
class ForwardPass(Generic[Result]):
    """`result` is the caller's. `output` stands for the model's logits, for tying gradients to."""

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
    """`compute` gets the head at the positions that predict the batch's unmasked tokens, in row-major order.

    It returns its result and the tensors in it that can carry gradient.
    """
    if not isinstance(routes, bool):
        raise ReplayError("routes is a switch, True or False. To replay routes of your own, use batch.with_routes.")
    experiences, stock = batch.experiences, language_model(model)
    check_inputs(model, experiences)
    forced = aligned_routes(model, experiences) if routes else None
    plan = plan_forward(model, experiences, forced, layout)
    predicting = [
        slots[experience.prompt_length - 1 :][: experience.completion_length][experience.action_mask]
        for experience, slots in zip(experiences, plan.layout.slots, strict=True)
    ]
    slots = to_device(torch.cat(predicting), plan.inputs["input_ids"].device)
    facts, head = facts_about(model).head, stock.get_output_embeddings()

    def compute_on_linear(linear: LinearHead) -> tuple[Result, list[Tensor]]:
        return compute(replace(linear.cut_to(facts.vocabulary), transform=facts.transform))

    routing = _routing(model, None if forced is None else plan.layout.arrange(forced, -1), load_balancing)
    with routing as run, prompt_embeddings(stock.get_input_embeddings(), experiences, plan.layout):
        if facts.obstacle is None:
            tap = HeadTap(head, plan.layout.shape, slots, compute_on_linear, may_run_later=not is_distributed(model))
            with replaced_forward(head, tap.forward):
                output = model(**plan.inputs).logits
            result = tap.result()
        else:
            warn_once(f"{type(stock).__name__} computes all its logits, which takes memory, because {facts.obstacle}.")
            logits = select_slots(model(**plan.inputs).logits, plan.layout.shape, slots)
            result, _ = compute(ComputedHead(logits))
            output = logits.new_zeros(())  # the result already depends on the model's output

    width = max(len(experience.tokens) for experience in experiences)
    is_unseen = run is None and facts_about(model).routing_refusal is not None
    return ForwardPass(result, output, plan, run, width, facts.obstacle is not None, is_unseen)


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
