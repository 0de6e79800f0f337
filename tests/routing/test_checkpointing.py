"""Under activation checkpointing, gradients equal the plain run's whatever the order of forwards and backwards."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from replay.errors import ReplayError
from replay.routing import force_routes, record_routes
from tests.models import tiny_model
from tests.routing.helpers import assert_identical, loss_of, random_routes, random_tokens, take_gradients, watch_experts

A, B, C = random_tokens(2, 7, seed=1), random_tokens(2, 7, seed=2), random_tokens(1, 5, seed=3)
both_kinds = pytest.mark.parametrize("reentrant", [False, True], ids=["non-reentrant", "reentrant"])


def forcing(model, tokens, **options):
    routes = random_routes(model, tokens, seed=int(tokens.sum()))
    routes[:, -1] = -1
    return force_routes(model, routes, **options)


def forced_loss(model, tokens):
    with forcing(model, tokens):
        return loss_of(model, tokens)


def inside_the_block(model):
    with forcing(model, A):
        loss_of(model, A).backward()


def interleaved_after_the_blocks(model):
    first = forced_loss(model, A)
    with torch.no_grad():
        forced_loss(model, C)
    forced_loss(model, B).backward()
    first.backward()


def one_backward_on_another_thread(model):
    loss = forced_loss(model, A) + forced_loss(model, B) + forced_loss(model, C)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


def inside_someone_elses_block(model):
    ordinary, forced = loss_of(model, A), forced_loss(model, A)
    with forcing(model, B):
        own = loss_of(model, B)
        ordinary.backward()
        forced.backward()
        own.backward()


def twice_through_one_graph(model):
    loss = forced_loss(model, A)
    loss.backward(retain_graph=True)
    loss.backward()


def with_the_load_balancing_loss(model):
    with forcing(model, A, load_balancing=True) as run:
        loss = loss_of(model, A)
    (loss + run.load_balancing_loss().sum()).backward()


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def wrap(module, reentrant):
    return checkpoint_wrapper(module, CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT)


def by_wrapping_layers(model, reentrant):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = wrap(layer, reentrant)


def by_nesting(model, reentrant):
    by_transformers(model, reentrant)
    for layer in model.model.layers:
        layer.mlp = wrap(layer.mlp, reentrant)


@both_kinds
@pytest.mark.parametrize("enable", [by_transformers, by_wrapping_layers, by_nesting])
@pytest.mark.parametrize(
    "step",
    [
        inside_the_block,
        interleaved_after_the_blocks,
        one_backward_on_another_thread,
        inside_someone_elses_block,
        twice_through_one_graph,
        with_the_load_balancing_loss,
    ],
)
def test_gradients_equal_the_plain_runs(step, enable, reentrant):
    model = tiny_model(num_hidden_layers=2).train()
    router_calls = []
    model.model.layers[0].mlp.gate.register_forward_pre_hook(lambda *_: router_calls.append(1))
    step(model)
    expected, plain_calls = take_gradients(model), len(router_calls)
    enable(model, reentrant)
    step(model)
    assert len(router_calls) > 2 * plain_calls
    torch.testing.assert_close(take_gradients(model), expected, rtol=1e-5, atol=1e-7)


@both_kinds
def test_switching_it_on_inside_the_block(reentrant):
    model = tiny_model().train()
    forced_loss(model, A).backward()
    expected = take_gradients(model)
    with forcing(model, A):
        by_transformers(model, reentrant)
        loss = loss_of(model, A)
    loss.backward()
    assert_identical(take_gradients(model), expected)
    assert isinstance(model.model.layers[0]._gradient_checkpointing_func, partial)


@both_kinds
def test_an_own_choice_is_held_when_the_second_run_would_choose_otherwise(reentrant):
    model = tiny_model().train()
    by_transformers(model, reentrant)
    received = watch_experts(model)
    with record_routes(model) as run:
        loss = loss_of(model, A)
    received.clear()
    model.model.layers[0].mlp.gate.weight.data.neg_()
    loss.backward()
    assert_identical(received[0], run.routes[:, :, 0].flatten(0, 1).long())


@both_kinds
def test_a_checkpoint_that_cannot_carry_routes_is_refused(reentrant):
    model = tiny_model().train()
    block = model.model.layers[1].mlp
    block.forward = partial(checkpoint, block.forward, use_reentrant=reentrant)
    with pytest.raises(ReplayError, match=r"layer 1 runs inside a direct call of torch\.utils\.checkpoint"):
        forced_loss(model, A)
    for without_backward in (torch.no_grad, torch.inference_mode):
        with without_backward():
            assert forced_loss(model, A).isfinite()


@both_kinds
def test_our_checkpoints_do_not_vouch_for_one_around_the_whole_model(reentrant):
    model = tiny_model().train()
    by_transformers(model, reentrant=False)
    with pytest.raises(ReplayError, match="direct call"), forcing(model, A):
        checkpoint(lambda scale: scale * loss_of(model, A), torch.ones((), requires_grad=True), use_reentrant=reentrant)
