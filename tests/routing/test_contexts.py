"""Forcing and recording on plain models: what reaches the experts, and what is left behind."""

import copy
import gc
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from replay.errors import ReplayError, ReplayWarning
from replay.routing import Routers, UnsupportedRouter, find_routers, force_routes, record_routes
from tests.families.catalog import build
from tests.models import tiny_model
from tests.routing.helpers import assert_identical, logits_of, random_routes, random_tokens, watch_experts

TOKENS = random_tokens()


@pytest.fixture
def model():
    return tiny_model()


def test_routes_reach_the_right_routers_whether_or_not_they_count_dense_layers():
    model = tiny_model(num_hidden_layers=4, mlp_only_layers=[0, 2])
    assert find_routers(model) == Routers(num_layers=4, moe_layers=(1, 3), top_k=2, num_experts=8)
    routes, received = random_routes(model, TOKENS), watch_experts(model)
    for payload in (routes, routes.clamp(min=0), routes[:, :, [1, 3]]):
        received.clear()
        with force_routes(model, payload) as run:
            logits_of(model, TOKENS)
        assert_identical(received, {layer: routes[:, :, layer].flatten(0, 1).long() for layer in (1, 3)})
        assert_identical(run.routes, routes)
    with pytest.raises(ReplayError, match="3 layers, but the model has 4, 2 of them"):
        force_routes(model, routes[:, :, 1:]).__enter__()


def test_padding_and_unrecorded_rows_keep_the_routers_own_choice(model):
    tokens = random_tokens(2, 40)
    present = torch.arange(40) < torch.tensor([[3], [7]])
    routes = random_routes(model, tokens).masked_fill(~present[..., None, None], -1)
    routes[1, 2:4] = -1
    received, own = watch_experts(model), {}
    for layer, block in enumerate(model.model.layers):
        block.mlp.gate.register_forward_hook(lambda _, __, out, layer=layer: own.update({layer: out[0].topk(2)[1]}))

    with force_routes(model, routes):
        padded = logits_of(model, tokens, attention_mask=present)

    for layer, ids in received.items():
        forced = routes[:, :, layer].flatten(0, 1)
        assert_identical(ids, torch.where(forced >= 0, forced, own[layer]))
        assert len(ids[~present.flatten()].unique()) > 2
    for row, length in enumerate((3, 7)):
        with force_routes(model, routes[row : row + 1, :length]):
            torch.testing.assert_close(logits_of(model, tokens[row : row + 1, :length])[0], padded[row, :length])


def test_left_padding_keeps_routes_on_their_tokens(model):
    routes = random_routes(model, TOKENS)
    with force_routes(model, routes):
        expected = logits_of(model, TOKENS)
    tokens = torch.nn.functional.pad(TOKENS, (3, 0))
    with force_routes(model, torch.nn.functional.pad(routes, (0, 0, 0, 0, 3, 0), value=-1)):
        padded = logits_of(model, tokens, attention_mask=tokens > 0, position_ids=(tokens > 0).cumsum(1) - 1)
    torch.testing.assert_close(padded[:, 3:], expected)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.int16, torch.int64], ids=str)
def test_more_than_256_experts(dtype):
    model = tiny_model(num_experts=512, num_hidden_layers=1, moe_intermediate_size=4)
    ids, received = torch.tensor([[0, 127], [128, 255], [256, 511]]), watch_experts(model)
    with force_routes(model, ids.view(1, 3, 1, 2).to(dtype).numpy()) as run:
        logits_of(model, TOKENS[:1, :3])
    assert_identical(received[0], ids)
    assert run.routes.flatten().tolist() == ids.flatten().tolist()


@pytest.mark.parametrize("name", ["qwen3_moe", "phimoe"])
def test_the_order_within_a_row_means_nothing(name):
    model = build(name)
    routes = random_routes(model, TOKENS)
    with force_routes(model, routes):
        expected = logits_of(model, TOKENS)
    with force_routes(model, routes.flip(-1)):
        torch.testing.assert_close(logits_of(model, TOKENS), expected)


def test_phimoe_follows_the_routes_in_training_mode_without_sampling():
    model = build("phimoe")
    with force_routes(model, random_routes(model, TOKENS)):
        assert_identical(logits_of(model.train(), TOKENS), logits_of(model.eval(), TOKENS))


def test_a_single_expert_group_is_not_mistaken_for_the_choice():
    model = tiny_model("glm4_moe", n_group=1)  # its top-2 inside the group has the shape of the choice
    routes, received = random_routes(model, TOKENS), watch_experts(model)
    logits_of(model, TOKENS)
    own = dict(received)
    with record_routes(model) as recording:
        logits_of(model, TOKENS)
    assert_identical({layer: recording.routes[:, :, layer].flatten(0, 1).long() for layer in own}, own)
    with force_routes(model, routes):
        logits_of(model, TOKENS)
    assert_identical(received[2], routes[:, :, 2].flatten(0, 1).long())


@pytest.mark.filterwarnings("error::replay.errors.ReplayWarning")
def test_hash_layers_that_were_not_captured_use_their_table():
    model = build("deepseek_v4")
    routes = random_routes(model, TOKENS)
    routes[:, :, 0] = 0
    with force_routes(model, routes) as run:
        logits_of(model, TOKENS)
    assert_identical(run.routes[:, :, 0].long(), model.model.layers[0].mlp.gate.tid2eid[TOKENS])
    assert_identical(run.routes[:, :, 1:], routes[:, :, 1:])


def test_decoding_with_a_cache_records_the_routes_of_a_full_pass(model):
    steps = []
    with record_routes(model) as run:
        with model.register_forward_hook(lambda *_: steps.append(run.routes)):
            tokens = model.generate(TOKENS, min_new_tokens=4, max_new_tokens=4)
        logits_of(model, tokens[:, :-1])
    assert [step.shape[1] for step in steps] == [7, 1, 1, 1]
    assert_identical(torch.cat(steps, dim=1), run.routes)


def test_prompt_embeddings_and_the_bare_decoder(model):
    routes = random_routes(model, TOKENS)
    with force_routes(model, routes):
        expected = logits_of(model, TOKENS)
        hidden = model.model(inputs_embeds=model.get_input_embeddings()(TOKENS)).last_hidden_state
    assert_identical(model.lm_head(hidden), expected)


def test_blocks_nest(model):
    outer, inner = random_routes(model, TOKENS, 1), random_routes(model, TOKENS, 2)
    with record_routes(model) as around, force_routes(model, outer):
        with force_routes(model, inner), record_routes(model) as within:
            logits_of(model, TOKENS)
        assert_identical((around.routes, within.routes), (inner, inner))
        logits_of(model, TOKENS)
        assert_identical((around.routes, within.routes), (outer, inner))


def test_two_models_keep_their_own_routes(model):
    other, bystander = tiny_model(seed=1), tiny_model(seed=2)
    stock = logits_of(bystander, TOKENS)
    routes = [random_routes(model, TOKENS, seed) for seed in (1, 2)]
    received = [watch_experts(model), watch_experts(other)]
    with force_routes(model, routes[0]), force_routes(other, routes[1]):
        logits_of(model, TOKENS)
        logits_of(other, TOKENS)
        assert_identical(logits_of(bystander, TOKENS), stock)
    assert_identical([ids[1] for ids in received], [r[:, :, 1].flatten(0, 1).long() for r in routes])


def test_the_model_is_stock_afterwards_even_if_the_pass_failed(model):
    model.gradient_checkpointing_enable()
    stock, attributes = logits_of(model, TOKENS), [dict(vars(module)) for module in model.modules()]
    keys = list(model.state_dict())
    with pytest.raises(IndexError), force_routes(model, random_routes(model, TOKENS)):
        assert list(model.state_dict()) == keys
        logits_of(model, TOKENS + 1000)
    assert [dict(vars(module)) for module in model.modules()] == attributes
    assert_identical(logits_of(model, TOKENS), stock)


def test_a_copy_made_inside_the_block_is_stock_and_independent(model):
    stock = logits_of(model, TOKENS)
    with force_routes(model, random_routes(model, TOKENS)):
        duplicate = copy.deepcopy(model)
        assert not torch.equal(logits_of(model, TOKENS), stock)
        assert_identical(logits_of(duplicate, TOKENS), stock)
    model.model.layers[0].mlp.gate.weight.data.normal_()
    assert_identical(logits_of(duplicate, TOKENS), stock)
    routes = random_routes(model, TOKENS)
    with force_routes(duplicate, routes) as run:
        logits_of(duplicate, TOKENS)
    assert_identical(run.routes, routes)


def test_nothing_keeps_a_model_alive():
    model = tiny_model()
    with force_routes(model, random_routes(model, TOKENS)) as run:
        logits_of(model, TOKENS)
    decoder = weakref.ref(model.model)
    del model
    gc.collect()
    assert decoder() is None
    assert run.routes.shape == (2, 7, 3, 2)


def test_a_dense_model_has_no_routes():
    model = tiny_model("llama")
    assert not find_routers(model)
    with record_routes(model, load_balancing=True) as run:
        logits_of(model, TOKENS)
    assert run.routes.shape == (2, 7, 2, 0)
    assert not run.disagreement.any()
    assert dict(run.metrics()) == {}
    assert run.load_balancing_loss().tolist() == [0, 0]
    with force_routes(model, run.routes):
        logits_of(model, TOKENS)
    with pytest.raises(ReplayError, match=r"no router was found.*routes=False"):
        force_routes(model, random_routes(tiny_model(), TOKENS)).__enter__()


def test_an_encoder_decoder_is_refused():
    with torch.device("meta"):
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("switch_transformers", num_layers=3))
    with pytest.raises(ReplayError, match="encoder-decoder"):
        find_routers(model)


def test_routes_must_line_up_with_the_input(model):
    routes = random_routes(model, TOKENS)
    for wrong in (routes[:, :-1], routes.transpose(0, 1)):
        with pytest.raises(ReplayError, match=r"the model's input is \[2, 7\]"), force_routes(model, wrong):
            logits_of(model, TOKENS)
    with pytest.raises(ReplayError, match=r"\[batch, tokens, layers, K\]"):
        force_routes(model, routes[0]).__enter__()
    with pytest.raises(ReplayError, match="routes=None"):
        force_routes(model, None).__enter__()


def test_a_router_that_is_bypassed_is_an_error(model):
    model.model.layers[1].mlp.forward = lambda hidden_states: hidden_states
    with pytest.raises(UnsupportedRouter, match="Qwen3MoeTopKRouter in layer 1 did not run"), record_routes(model):
        logits_of(model, TOKENS)


def test_a_router_that_a_kernel_has_replaced_is_an_error(model):
    gate = model.model.layers[2].mlp.gate

    def kernel(hidden_states):
        weights, ids = (hidden_states @ gate.weight.T).softmax(dim=-1).sort(descending=True)
        return None, weights[:, :2], ids[:, :2]

    gate.forward = kernel
    with pytest.raises(UnsupportedRouter, match="layer 2 was not intercepted"), record_routes(model):
        logits_of(model, TOKENS)
    assert gate.forward is kernel


def test_a_router_that_runs_twice_or_alone_is_an_error(model):
    block = model.model.layers[0].mlp
    with pytest.raises(ReplayError, match="called on its own"), record_routes(model):
        block(torch.zeros(2, 7, 32))
    block.register_forward_hook(lambda _, args, output: block.forward(*args))
    with pytest.raises(UnsupportedRouter, match="layer 0 ran twice"), record_routes(model):
        logits_of(model, TOKENS)


def test_a_router_that_sees_only_the_text_tokens_is_an_error():
    model = build("ernie4_5_vl_moe")
    with pytest.raises(UnsupportedRouter, match="only some of the tokens"), record_routes(model):
        model.model.language_model(TOKENS, moe_mm_token_type_ids=(TOKENS > 50).int())


def test_a_block_in_which_the_model_never_ran_says_so(model):
    with pytest.warns(ReplayWarning, match="had no effect"), force_routes(model, random_routes(model, TOKENS)) as run:
        logits_of(copy.deepcopy(model), TOKENS)
    with pytest.raises(ReplayError, match="No forward pass"):
        _ = run.routes
