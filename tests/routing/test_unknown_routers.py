"""Remote code, families that do not exist yet, and `register_router`."""

from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.fsdp import fully_shard

from replay.errors import ReplayError
from replay.routing import (
    Routers,
    UnsupportedRouter,
    families,
    find_routers,
    force_routes,
    record_routes,
    register_router,
)
from tests.distributed import run_ranks
from tests.routing.helpers import (
    assert_identical,
    logits_of,
    loss_of,
    random_routes,
    random_tokens,
    take_gradients,
    watch_experts,
)
from tests.routing.remote_code import FusedExperts, TomorrowBlock, TomorrowRouter, XverseBlock, model_with

TOKENS = random_tokens()


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(families, "_registered", {})


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("renormalise", [False, True])
def test_xverse(renormalise, lora):
    model = model_with(partial(XverseBlock, renormalise))
    block, call = model.model.layers[1].mlp, {}
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["router"], init_lora_weights=False))
    assert find_routers(model) == Routers(num_layers=2, moe_layers=(0, 1), top_k=2, num_experts=8)
    routes = random_routes(model, TOKENS)
    block.register_forward_hook(lambda _, args, output: call.update(input=args[0], output=output))
    with force_routes(model, routes):
        logits_of(model, TOKENS)

    def by_formula(token, ids):
        weights = block.router(token).softmax(dim=0)[ids]
        weights = weights / weights.sum() if renormalise else weights
        return block.shared_experts(token) + sum(w * block.experts[e](token) for e, w in zip(ids, weights, strict=True))

    rows = zip(call["input"].flatten(0, 1), routes[:, :, 1].flatten(0, 1).tolist(), strict=True)
    expected = torch.stack([by_formula(token, ids) for token, ids in rows]).view_as(call["output"])
    torch.testing.assert_close(call["output"], expected)
    trained = [parameter for parameter in block.router.parameters() if parameter.requires_grad]
    actual, wanted = (torch.autograd.grad(x.sum(), trained, retain_graph=True) for x in (call["output"], expected))
    torch.testing.assert_close(actual, wanted)
    assert all(gradient.any() for gradient in actual)


class HomeMadeBlock(XverseBlock):
    """No attribute gives the number of experts, and the block reads an expert's weights."""

    def __init__(self):
        super().__init__()
        self.router = nn.Sequential(nn.Tanh(), self.router)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))

    def forward(self, hidden_states):
        return super().forward(hidden_states.to(self.experts[0].weight.dtype))


def test_a_home_made_block_needs_no_registration():
    model, counts = model_with(HomeMadeBlock), []
    routes = random_routes(model, TOKENS)
    for expert in model.model.layers[0].mlp.experts:
        expert.register_forward_pre_hook(lambda _, args: counts.append(len(args[0])))
    with force_routes(model, routes):
        logits_of(model, TOKENS)
    assert counts == routes[:, :, 0].flatten().bincount(minlength=8).tolist()


@pytest.mark.parametrize("block", [XverseBlock, TomorrowBlock])
@pytest.mark.parametrize("setting", ["plain", "autocast", "checkpointing", "reentrant"])
def test_the_check_on_first_use_leaves_no_trace(block, setting):
    def step(model):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=setting == "autocast"):
            loss = loss_of(model, TOKENS)
        loss.backward()
        return loss, take_gradients(model), model.state_dict(), torch.get_rng_state()

    stock, checked = model_with(block).train(), model_with(block).train()
    for model in (stock, checked) * (setting in ("checkpointing", "reentrant")):
        model.gradient_checkpointing_enable({"use_reentrant": setting == "reentrant"})
    with record_routes(checked):
        assert_identical(step(checked), step(stock))


def test_a_family_of_the_usual_pattern_is_checked_once_and_works():
    model = model_with(TomorrowBlock)
    routes, received, calls = random_routes(model, TOKENS), watch_experts(model), []
    model.model.layers[0].mlp.gate.register_forward_pre_hook(lambda *_: calls.append(1))
    for first_use in (True, False):
        calls.clear()
        with force_routes(model, routes):
            logits_of(model, TOKENS)
        assert (len(calls) > 1) == first_use
        assert_identical(received[0], routes[:, :, 0].flatten(0, 1).long())


class MasksByProduct(TomorrowRouter):
    def pick(self, scores):
        return (scores * (scores > scores.median(dim=1, keepdim=True).values)).topk(2)


class MasksInPlace(TomorrowRouter):
    def pick(self, scores):
        scores = scores.clone()
        scores.masked_fill_(scores < scores.median(dim=1, keepdim=True).values, -torch.inf)
        return scores.topk(2)


class IgnoresTheIds(TomorrowRouter):
    def pick(self, scores):
        return scores.topk(2).values, scores.argsort(descending=True)[:, :2]


class IgnoresTheWeights(TomorrowRouter):
    def pick(self, scores):
        return scores.sort(descending=True).values[:, :2] * torch.tensor([1, 0.5]), scores.topk(2).indices


class Sorts(TomorrowRouter):
    def pick(self, scores):
        weights, ids = scores.sort(descending=True)
        return weights[:, :2], ids[:, :2]


class XverseThatChoosesAgain(XverseBlock):
    def dispatch(self, flat, ids, weights):
        return super().dispatch(flat, self.router(flat).argsort(descending=True)[:, :2], weights)


class XverseWithAThreshold(XverseBlock):
    def dispatch(self, flat, ids, weights):
        return super().dispatch(flat, ids, weights * (weights > 1 / 8))


@pytest.mark.parametrize(
    ("block", "fault"),
    [
        (partial(TomorrowBlock, MasksByProduct), "weight of zero"),
        (partial(TomorrowBlock, MasksInPlace), "weight of zero"),
        (partial(TomorrowBlock, IgnoresTheIds), "did not receive the forced ids"),
        (partial(TomorrowBlock, IgnoresTheWeights), "weights follow the order"),
        (partial(TomorrowBlock, Sorts), "not intercepted"),
        (XverseThatChoosesAgain, "did not receive the forced ids"),
        (XverseWithAThreshold, "weight of zero"),
    ],
)
def test_a_router_that_would_be_silently_wrong_is_refused_every_time(block, fault):
    model = model_with(block)
    stock = logits_of(model, TOKENS)
    for _ in range(2):
        with pytest.raises(UnsupportedRouter, match=f"in layer 0 .*{fault}.*register_router"), record_routes(model):
            logits_of(model, TOKENS)
    assert_identical(logits_of(model, TOKENS), stock)


class Selector(nn.Module):
    """Unusual in its name, its attributes and its way to choose."""

    def __init__(self):
        super().__init__()
        self.keys, self.fan_out = nn.Parameter(torch.empty(8, 32)), 2

    def forward(self, flat):
        distances = torch.cdist(flat, self.keys)
        ids = distances.argsort()[:, : self.fan_out]
        return 1 / distances.gather(1, ids), ids


class OddBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.selector, self.experts = Selector(), FusedExperts()

    def forward(self, hidden_states):
        weights, ids = self.selector(hidden_states.flatten(0, 1))
        return self.experts(hidden_states.flatten(0, 1), ids, weights).view_as(hidden_states)


def replayable_selector(selector, choose, flat):
    distances = torch.cdist(flat, selector.keys)
    ids = choose(-distances)
    return 1 / distances.gather(1, ids), ids


def test_one_call_registers_an_odd_router():
    model = model_with(OddBlock)
    stock, received = logits_of(model, TOKENS), watch_experts(model)
    with pytest.raises(UnsupportedRouter, match=r"OddBlock has experts but no .*register_router"):
        find_routers(model)
    register_router(Selector, forward=replayable_selector)
    with pytest.raises(UnsupportedRouter, match=r"top_k=\.\.\."):
        find_routers(model)

    register_router(Selector, forward=replayable_selector, top_k=lambda selector: selector.fan_out, num_experts=8)

    with record_routes(model):
        assert_identical(logits_of(model, TOKENS), stock)
    routes = random_routes(model, TOKENS)
    with force_routes(model, routes):
        loss_of(model, TOKENS).backward()
    assert_identical(received[1], routes[:, :, 1].flatten(0, 1).long())
    assert take_gradients(model)["model.layers.1.mlp.selector.keys"].any()


def test_a_registration_can_vouch_for_a_router():
    model = model_with(XverseWithAThreshold)
    register_router(XverseWithAThreshold, num_experts=8, verify=False)
    routes = random_routes(model, TOKENS)
    with force_routes(model, routes) as run:
        logits_of(model, TOKENS)
    assert_identical(run.routes, routes)
    with pytest.raises(ReplayError, match=r"subclass of nn\.Module"):
        register_router(model.model.layers[0].mlp)


def test_layers_that_routes_cannot_describe_are_refused():
    model = model_with(TomorrowBlock)
    model.model.layers[0].mlp.gate.top_k = 3
    with pytest.raises(UnsupportedRouter, match=r"differ in .*\(2, 8\), \(3, 8\)"):
        find_routers(model)
    model.model.layers[1].second = TomorrowBlock()
    with pytest.raises(UnsupportedRouter, match=r"Layer 1 .* several routers \(mlp\.gate, second\.gate\)"):
        find_routers(model)


def sharded_gradients(rank):
    """Only rank 0 meets the router as a stranger, so any collective in the check would hang."""
    results = []
    for block in (XverseBlock, TomorrowBlock):
        plain, sharded = model_with(block), model_with(block)
        routes = random_routes(plain, TOKENS)
        with force_routes(plain, routes):
            loss_of(plain, TOKENS).backward()
        if rank == 1:
            with record_routes(sharded), torch.no_grad():
                logits_of(sharded, TOKENS)
        for layer in sharded.model.layers:
            if block is TomorrowBlock:
                fully_shard(layer.mlp.experts)
            fully_shard(layer)
        fully_shard(sharded)
        with force_routes(sharded, routes[rank : rank + 1]):
            loss_of(sharded, TOKENS[rank : rank + 1]).backward()
        gathered = {name: gradient.full_tensor() for name, gradient in take_gradients(sharded).items()}
        results.append((gathered, take_gradients(plain)))
    return results


def test_first_use_under_fsdp2():
    for sharded, plain in run_ranks(sharded_gradients)[0]:
        torch.testing.assert_close(sharded, plain)
