"""One model in two threads: a block belongs to the thread that opened it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from replay.errors import ReplayError
from replay.models.overrides import replaced_forward
from replay.routing import force_routes, record_routes
from tests.models import tiny_model
from tests.routing.helpers import assert_identical, logits_of, loss_of, random_routes, random_tokens, take_gradients
from tests.routing.remote_code import TomorrowBlock, XverseBlock, model_with

TOKENS = random_tokens()


@pytest.fixture
def model():
    model = tiny_model()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    attributes = [dict(vars(module)) for module in model.modules()]
    yield model
    assert [dict(vars(module)) for module in model.eval().modules()] == attributes


@pytest.fixture
def other():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def forced_logits(model, seed):
    with force_routes(model, random_routes(model, TOKENS, seed)):
        return logits_of(model, TOKENS)


def test_a_second_thread_is_refused_at_once_and_may_try_again_later(model, other):
    expected = [forced_logits(model, seed) for seed in (1, 2)]
    with force_routes(model, random_routes(model, TOKENS, 1)):
        for attempt in (lambda: forced_logits(model, 2), record_routes(model).__enter__):
            with pytest.raises(ReplayError, match="Another thread"):
                other.submit(attempt).result()
        assert_identical(logits_of(model, TOKENS), expected[0])
    assert_identical(other.submit(forced_logits, model, 2).result(), expected[1])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_ordinary_pass_in_another_thread_is_stock_and_is_not_recorded(other, compiled):
    model = tiny_model(num_hidden_layers=1)
    model.set_experts_implementation("batched_mm")
    stock, routes = logits_of(model, TOKENS), random_routes(model, TOKENS)
    if compiled:
        torch.compiler.reset()
        model = torch.compile(model, backend="eager", fullgraph=True)
    with force_routes(model, routes) as run:
        assert not torch.allclose(logits_of(model, TOKENS), stock)
        torch.testing.assert_close(other.submit(logits_of, model, TOKENS).result(), stock)
    assert_identical(run.routes, routes)


@pytest.mark.parametrize("block", [XverseBlock, TomorrowBlock])
def test_another_thread_keeps_the_real_experts_while_remote_code_is_checked(block, other):
    model, seen, mine = model_with(block), [], threading.get_ident()
    stock, mlp = logits_of(model, TOKENS), model.model.layers[0].mlp

    def run_beside(*_):
        if threading.get_ident() == mine:
            seen.append(other.submit(logits_of, model, TOKENS).result())

    with next(mlp.children()).register_forward_pre_hook(run_beside):
        forced_logits(model, 1)
    assert len(seen) > 1
    assert_identical(seen, [stock] * len(seen))


def test_a_block_may_open_in_the_middle_of_another_threads_backward(model, other):
    def forced_loss():
        with force_routes(model, random_routes(model, TOKENS, 1)):
            return loss_of(model, TOKENS)

    forced_loss().backward()
    gradients, logits = take_gradients(model), forced_logits(model, 2)
    model.train()
    loss, paused, resume = forced_loss(), threading.Event(), threading.Event()

    def pause_the_second_run(*_):
        if not paused.is_set():
            paused.set()
            assert resume.wait(60)

    with model.model.layers[1].mlp.register_forward_pre_hook(pause_the_second_run):
        backward = other.submit(loss.backward)
        assert paused.wait(60)
        with force_routes(model, random_routes(model, TOKENS, 2)), torch.no_grad():
            assert_identical(logits_of(model, TOKENS), logits)
            resume.set()
            backward.result()
            assert_identical(logits_of(model, TOKENS), logits)
    assert_identical(take_gradients(model), gradients)


def test_replaced_forwards_of_two_threads_end_in_any_order(model, other):
    head, mine, theirs = model.lm_head, ExitStack(), ExitStack()
    mine.enter_context(replaced_forward(head, lambda _: "mine"))
    other.submit(theirs.enter_context, replaced_forward(head, lambda _: "theirs")).result()
    assert (head(None), other.submit(head, None).result()) == ("mine", "theirs")
    mine.close()
    assert head(torch.ones(32)).shape == (128,)
    other.submit(theirs.close).result()
