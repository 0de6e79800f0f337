"""PEFT, autocast and torch.compile around a model whose routes are forced."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from replay.routing import find_routers, force_routes, record_routes
from tests.models import tiny_model
from tests.routing.helpers import assert_identical, logits_of, loss_of, random_routes, random_tokens, take_gradients

TOKENS = random_tokens()


def forced_gradients(model, routes, tokens=TOKENS):
    with force_routes(model, routes) as run:
        loss = loss_of(model, tokens)
    loss.backward()
    assert_identical(run.routes, routes)
    return take_gradients(model)


def by_hand(model, routes):
    """Pin the choice without the code under test: each `torch.topk` in turn gives a layer's routes."""
    layers = iter(find_routers(model).moe_layers)
    top_k = torch.topk

    def pinned(scores, *args, **kwargs):
        ids = routes[:, :, next(layers)].flatten(0, 1).long()
        return scores.gather(1, ids), ids

    torch.topk = pinned
    try:
        loss_of(model, TOKENS).backward()
    finally:
        torch.topk = top_k
    return take_gradients(model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("family", "lora", "trained"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj"]}, "q_proj.lora_B"),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["gate.weight"]}, "gate.lora_B"),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "experts.lora_B"),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}, "gate.modules_to_save"),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}, "modules_to_save.default.gate"),
        ("afmoe", {"target_modules": ["router.gate"]}, "router.gate.lora_B"),
    ],
)
def test_peft_applied_after_first_use(family, lora, trained, checkpointing):
    model = tiny_model(family).train()
    routers, routes = find_routers(model), random_routes(model, TOKENS)
    forced_gradients(model, routes)
    adapted = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **lora))
    assert find_routers(adapted) == routers
    expected = by_hand(adapted, routes)
    if checkpointing:
        adapted.gradient_checkpointing_enable()

    gradients = forced_gradients(adapted, routes)

    torch.testing.assert_close(gradients, expected)
    assert any(trained in name and gradient.any() for name, gradient in gradients.items())
    with adapted.disable_adapter(), force_routes(adapted, routes) as run:
        logits_of(adapted, TOKENS)
    assert_identical(run.routes, routes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype):
    model = tiny_model()
    routes = random_routes(model, TOKENS)
    with torch.autocast("cpu", dtype):
        expected = by_hand(model, routes)
    with torch.autocast("cpu", dtype):
        assert_identical(forced_gradients(model, routes), expected)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def compilable(layers=1):
    model = tiny_model(num_hidden_layers=layers).train()
    model.set_experts_implementation("batched_mm")
    return model


def test_one_compiled_graph_serves_all_routes_and_spares_ordinary_calls(compiler):
    model = compilable()
    compiled = torch.compile(copy.deepcopy(model), backend=compiler, fullgraph=True)
    stock = logits_of(compiled, TOKENS)
    for seed in (1, 2):
        routes = random_routes(model, TOKENS, seed)
        actual, expected = forced_gradients(compiled, routes), forced_gradients(model, routes)
        torch.testing.assert_close(list(actual.values()), list(expected.values()))
    assert_identical(logits_of(compiled, TOKENS), stock)
    assert compiler.frame_count == 2


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [None, "transformers", "wrapper"])
@pytest.mark.parametrize("part", ["model", "layers"])
def test_compile_with_two_forwards_before_the_backward(compiler, part, checkpointing):
    def gradients(model):
        loss = 0
        for seed in (1, 2):
            with force_routes(model, random_routes(model, TOKENS, seed), load_balancing=True) as run:
                loss = loss + loss_of(model, TOKENS) + run.load_balancing_loss().sum()
        with record_routes(model, load_balancing=True) as run:
            loss = loss + loss_of(model, TOKENS) + run.load_balancing_loss().sum()
        loss.backward()
        return list(take_gradients(model).values())

    model = compilable(layers=3)
    expected = gradients(model)
    for index, layer in enumerate(model.model.layers):
        if part == "layers":
            layer.compile(backend=compiler)
        if checkpointing == "wrapper":
            model.model.layers[index] = checkpoint_wrapper(layer)
    if checkpointing == "transformers":
        model.gradient_checkpointing_enable()
    if part == "model":
        model = torch.compile(model, backend=compiler)
    torch.testing.assert_close(gradients(model), expected)
    if not checkpointing:
        assert compiler.frame_count == {"model": 2, "layers": 1}[part]  # a whole model: one to force, one to record


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_checkpointing_in_a_full_graph(compiler, backend):
    model = compilable()
    routes = random_routes(model, TOKENS)
    expected = forced_gradients(model, routes)
    model.gradient_checkpointing_enable()
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        actual = forced_gradients(torch.compile(model, backend=backend, fullgraph=True), routes)
    torch.testing.assert_close(list(actual.values()), list(expected.values()))
