"""What "works" means for a family's routers."""

import re
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from unittest.mock import patch

import pytest
import torch

from replay.routing import UnsupportedRouter, find_routers, force_routes, record_routes, verify
from replay.routing.discovery import locate
from replay.routing.taps import Tap
from tests.families.catalog import FAMILIES, MULTIMODAL_CONFIGS, REFUSED, build, shared
from tests.models import MOE_CONFIGS, restore_fp32_modules, skip_if_it_fails_in_bf16
from tests.routing.helpers import assert_identical, logits_of, loss_of, random_routes, random_tokens, take_gradients

TOKENS = random_tokens()
every_family = pytest.mark.parametrize("name", sorted(FAMILIES))


def test_the_catalog_is_complete():
    assert sorted([*FAMILIES, *REFUSED]) == sorted([*MOE_CONFIGS, *MULTIMODAL_CONFIGS])
    assert len(FAMILIES) >= 76


@every_family
def test_every_family_passes_the_check_on_a_copy(name):
    layers = locate(shared(name))
    assert all(site.verify for site in layers.sites)
    assert verify.verify_copies(layers.module, [Tap(site) for site in layers.sites]) == []


def masking_in_place(router, hidden_states):
    """DeepSeek-V2's rule with a group limit that replay cannot see through."""
    logits = hidden_states.flatten(0, -2) @ router.weight.T
    scores = logits.softmax(dim=-1).clone()
    scores.masked_fill_(scores < scores.median(dim=1, keepdim=True).values, 0)
    return logits, *scores.topk(router.top_k)


@pytest.mark.parametrize("name", ["deepseek_v2", "qwen3_moe"])
def test_a_change_in_transformers_that_would_zero_the_gates_is_refused(name, monkeypatch):
    with record_routes(shared(name)):
        logits_of(shared(name), TOKENS)
    model = build(name)
    router_class = locate(model).sites[0].router_class
    changed = wraps(router_class.forward)(lambda *args: masking_in_place(*args))
    monkeypatch.setattr(router_class, "forward", changed)
    with pytest.raises(UnsupportedRouter, match="weight of zero"), force_routes(model, random_routes(model, TOKENS)):
        logits_of(model, TOKENS)


def test_the_check_of_a_stock_model_fires_no_hook_and_draws_no_random_number():
    model, calls = build("qwen3_moe"), []
    model.model.layers[0].mlp.gate.register_forward_hook(lambda *_: calls.append(1))
    random_state = torch.get_rng_state()
    with record_routes(model):
        output = model(TOKENS, output_router_logits=True)
    assert (len(calls), len(output.router_logits)) == (1, 3)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_family(name):
    with pytest.raises(UnsupportedRouter, match=name.removesuffix("_text")):
        record_routes(build(name))


def logits_and_gradients(model):
    logits = logits_of(model, TOKENS)
    logits.float().square().mean().backward()
    return logits, take_gradients(model)


@every_family
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_own_routes_change_no_bit(name, dtype):
    model = shared(name) if dtype == torch.float32 else build(name, dtype)
    if dtype != torch.float32:
        skip_if_it_fails_in_bf16(name)
        restore_fp32_modules(model)
    stock = logits_and_gradients(model)
    with record_routes(model) as recording, torch.no_grad():
        logits_of(model, TOKENS)
    with force_routes(model, recording.routes) as run:
        assert_identical(logits_and_gradients(model), stock)
    assert not run.disagreement.any()


@every_family
def test_foreign_routes_reach_the_experts_with_the_familys_weights(name):
    model = shared(name)
    routes = random_routes(model, TOKENS)
    with watching(model) as calls, force_routes(model, routes) as run:
        loss = loss_of(model, TOKENS)

    assert_identical(run.routes, routes)
    assert tuple(calls) == find_routers(model).moe_layers
    for layer, call in calls.items():
        router, ids = call["router"], routes[:, :, layer].flatten(0, 1).long()
        received = weights_received(name, call, find_routers(model).num_experts)
        weights = FAMILIES[name].gating.weights(router, router_logits(name, call).double(), ids)
        expected = torch.zeros_like(received, dtype=torch.float64).scatter(1, ids, weights)
        torch.testing.assert_close(received.double(), expected, rtol=1e-4, atol=1e-6)

        matrix = next(parameter for parameter in router.parameters() if parameter.ndim == 2)
        direction = torch.randn_like(received)
        actual, wanted, from_loss = (
            torch.autograd.grad(value, matrix, retain_graph=True)[0]
            for value in ((received * direction).sum(), (expected * direction).sum(), loss)
        )
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=1e-4)
        assert from_loss.abs().max() > 0


@contextmanager
def watching(model):
    """Hooks on each layer's router and experts, found by name and without the code under test."""
    calls = {}
    with ExitStack() as stack:
        for path, router in model.named_modules():
            match = re.fullmatch(r"(.*\.(\d+)(\.[\w.]+)?)\.(gate|router)", path)
            if not match or re.search(r"router\.|attention|attn|vision", path) or not list(router.parameters()):
                continue
            block = model.get_submodule(match[1])
            if not hasattr(block, "experts") and not hasattr(block, "input_linear"):
                continue
            call = calls[int(match[2])] = {"router": router}
            hooks = [router.register_forward_hook(lambda _, args, out, c=call: c.update(input=args[0], output=out))]
            if hasattr(block, "experts"):
                hooks.append(block.experts.register_forward_pre_hook(lambda _, args, c=call: c.update(experts=args)))
            if choose := getattr(getattr(block, "experts", None), "route_tokens_to_experts", None):
                hooks.append(patch.object(block.experts, choose.__name__, partial(choosing_experts, choose, call)))
            for hook in hooks:
                stack.enter_context(hook)
        yield calls


def choosing_experts(choose, call, logits):
    """Aria's experts in transformers 5.17, which make their own ids and weights."""
    call["experts"] = (None, *(chosen := choose(logits)))
    return chosen


def router_logits(name, call):
    output, router = call["output"], call["router"]
    # Inkling returns no logits for its shared experts. What the others return depends on the version of transformers.
    if name.startswith(("inkling_text", "aria_text", "granitemoe", "longcat_flash")):
        return call["input"].flatten(0, -2) @ getattr(router, "classifier", router).weight.T
    if name == "gemma4_text":
        return output[0].log()
    return output if torch.is_tensor(output) else output[{"llama4_text": 1, "jetmoe": 4}.get(name, 0)]


def weights_received(name, call, num_experts):
    """`[N, E]`: the weight with which each expert gets each token."""
    dense = torch.zeros(TOKENS.numel(), num_experts)
    if name == "llama4_text":  # every expert gets every token, times its weight
        hidden = call["input"]
        scaled = call["experts"][0].view(num_experts, *hidden.shape)
        return ((scaled * hidden).sum(dim=-1) / hidden.square().sum(dim=-1)).T
    if name == "jetmoe":  # hands over the assignments sorted by expert
        _, tokens, weights, counts, _ = call["output"]
        return dense.index_put((tokens, torch.arange(num_experts).repeat_interleave(torch.tensor(counts))), weights)
    _, ids, weights = call["experts"]
    dense = dense.scatter_add(1, ids, weights.float())
    # In later versions of transformers, the block applies its identity experts itself and hands on no id of theirs.
    if name == "longcat_flash" and ids.max() < call["router"].num_experts:
        *_, weights, ids = call["output"]
        dense = dense.scatter_add(1, ids, weights * (ids >= call["router"].num_experts))
    return dense


@pytest.mark.slow
@every_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_gradients(name, reentrant):
    model = build(name).train()
    if not model.supports_gradient_checkpointing or (reentrant and name == "mistral_large4"):
        pytest.skip("the stock model cannot be checkpointed in this way")

    def gradients():
        torch.manual_seed(0)
        losses = []
        for seed in (1, 2):
            with force_routes(model, random_routes(model, TOKENS, seed)):
                losses.append(loss_of(model, TOKENS))
        sum(losses).backward()
        return take_gradients(model)

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(), expected)


@pytest.mark.slow
@every_family
def test_a_family_of_the_usual_pattern_would_pass_as_a_stranger(name, monkeypatch):
    model = build(name)
    routes = random_routes(model, TOKENS)
    with force_routes(model, routes):
        expected = logits_and_gradients(model)
    monkeypatch.setattr(verify, "_verified", set())
    monkeypatch.setattr(verify, "_STOCK_CODE", ())
    with force_routes(model, routes):
        assert_identical(logits_and_gradients(model), expected)
