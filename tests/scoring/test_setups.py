"""`score` under what people train with. Each set-up must give the plain run's gradients."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import replay
from replay.scoring import check, head_inputs
from tests.models import tiny_model
from tests.rollout_factory import completion_logprobs, dense_logprobs, gradients, sample_experiences, token_weights

CLOSE = {"atol": 5e-5, "rtol": 1e-4}


@pytest.fixture(scope="module")
def batch():
    return replay.collate(sample_experiences(tiny_model(seed=1)))


def assert_equals_dense(model, batch, scored=None, **options):
    scores = replay.score(model if scored is None else scored, batch, **options)
    actual, expected = gradients(model, scores.logprobs), dense_logprobs(model, batch)
    torch.testing.assert_close(scores.logprobs, expected.float(), **CLOSE)
    torch.testing.assert_close(actual, gradients(model, expected), **CLOSE)
    return scores, actual


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("layout", ["padded", "shared"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_interleaved_passes_and_backward_on_another_thread(batch, reentrant, layout):
    plain, model = tiny_model().train(), tiny_model().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (plain, model):
        first = replay.score(each, batch[:3], layout=layout).logprobs
        with torch.no_grad():
            replay.score(each, batch[1:5], layout=layout)
        second = replay.score(each, batch[3:], layout=layout).logprobs
        worker = threading.Thread(target=(second * token_weights(second)).sum().backward)
        worker.start()
        worker.join()
        (first * token_weights(first)).sum().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def with_lora(model, **options):
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"target_modules": ["q_proj"], "target_parameters": ["gate.weight"]}, "gate.lora_B"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.lora_B"),
        ({"target_modules": ["lm_head"], "lora_bias": True}, "lm_head.lora_B.default.bias"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "gate"]}, "lm_head.modules_to_save"),
    ],
)
@pytest.mark.parametrize("tied", [False, True])
def test_lora(batch, options, trained, tied):
    base = tiny_model(tie_word_embeddings=tied)
    before = replay.score(base, batch).logprobs
    model = with_lora(base, **options)
    scores, grads = assert_equals_dense(model, batch)
    assert scores.metrics["fallback/own_head"] == 0
    assert any(trained in name and grad.any() for name, grad in grads.items())
    with model.disable_adapter():
        torch.testing.assert_close(replay.score(model, batch).logprobs, before)
    # A merge would also change tied embeddings, and has nowhere to put an adapter's bias.
    if not tied and not options.get("lora_bias"):
        model.merge_adapter()
        torch.testing.assert_close(replay.score(model, batch).logprobs, scores.logprobs, **CLOSE)


class BansAToken(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, **inputs):
        output = self.inner(**inputs)
        output.logits = output.logits - 3.0 * (torch.arange(128) % 2)
        return output


class LearnsABias(torch.nn.Module):
    """Its logits equal the head's until the first update."""

    def __init__(self, model):
        super().__init__()
        self.inner, self.bias = model, torch.nn.Parameter(torch.zeros(128))

    def forward(self, **inputs):
        output = self.inner(**inputs)
        output.logits = self.bias + output.logits
        return output


class Normalised(torch.nn.Linear):
    def forward(self, hidden):
        return torch.nn.functional.linear(hidden, torch.nn.functional.normalize(self.weight))


def with_normalised_head(model):
    model.lm_head.__class__ = Normalised
    return model


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: with_lora(model, target_modules=["lm_head"], use_dora=True), "DoRA"),
        (with_normalised_head, "does not act as the matrix product"),
        (BansAToken, "not a known element-wise function"),
        (LearnsABias, "not a known element-wise function"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_odd_head_falls_back_to_the_models_own_logits(batch, change, reason):
    with pytest.warns(replay.ReplayWarning, match=reason):
        scores, _ = assert_equals_dense(change(tiny_model()), batch)
    assert scores.metrics["fallback/own_head"] == 1


def test_prompt_tuning_is_refused(batch):
    model = get_peft_model(tiny_model("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(replay.ReplayError, match="prompt tuning"):
        replay.score(model, batch, routes=False, layout="padded")


def test_a_softcap_is_followed_when_the_config_changes(batch):
    model = tiny_model("gemma2", final_logit_softcapping=2.0)
    batch = replay.collate(replace(experience, routed_experts=None) for experience in batch.experiences)
    capped, _ = assert_equals_dense(model, batch)
    model.config.final_logit_softcapping = 0.5
    assert not torch.allclose(assert_equals_dense(model, batch)[0].logprobs, capped.logprobs)


def test_only_a_number_that_the_model_reads_makes_score_probe_again(batch):
    model, passes = tiny_model("cohere", logit_scale=2.0), []
    batch = replay.collate(replace(experience, routed_experts=None) for experience in batch.experiences)
    model.step = model.config.step = 0
    replay.score(model, batch)
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    for step in (1, 2):
        model.step, model.config.step, model.last_loss = step, step, 1 / step
        replay.score(model, batch)
    assert len(passes) == 2
    model.logit_scale = 0.5
    assert_equals_dense(model, batch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_the_decoder_but_never_the_head(batch, dtype):
    model, hidden = tiny_model(), []
    exact = gradients(model, replay.score(model, batch).logprobs)
    model.model.norm.register_forward_hook(lambda _, __, output: hidden.append(output))
    with torch.autocast("cpu", dtype=dtype):
        logprobs = replay.score(model, batch[:1]).logprobs
        shared = replay.score(model, batch)
    assert (logprobs.dtype, shared.layout) == (torch.float32, "shared")

    logits = hidden[0][0].double() @ model.lm_head.weight.double().T
    torch.testing.assert_close(logprobs[0], completion_logprobs(logits, batch.experiences[0]).float())
    rounded = gradients(model, shared.logprobs)
    for name, grad in exact.items():
        assert (rounded[name] - grad).norm() < 16 * torch.finfo(dtype).eps * grad.norm(), name


def test_two_models_in_one_process(batch):
    policy = tiny_model()
    reference = copy.deepcopy(policy)
    with replay.force_routes(policy, batch.routes):
        policy(input_ids=batch.input_ids)
        own = replay.score(reference, batch, routes=False).logprobs
    torch.testing.assert_close(own, dense_logprobs(tiny_model(), batch, routes=False).float())


@pytest.mark.parametrize(
    "call",
    [
        lambda model, batch: replay.score(model, batch).logprobs,
        lambda model, batch: head_inputs(model, batch).head.logits(),
        lambda model, batch: check(model, batch.experiences),
    ],
)
def test_threads_take_turns_on_one_model(batch, call):
    """The second call starts in the middle of the first one's probe, and would outlast it."""
    model, reference, second, is_inside, is_done = tiny_model(), tiny_model(), [], threading.Event(), threading.Event()
    attributes = [set(vars(module)) for module in model.modules()]

    def interleave(*_):
        if threading.current_thread() is not threading.main_thread():
            is_inside.set()
            is_done.wait(0.02)
        elif not second:
            second.append(pool.submit(call, model, batch[3:]))
            assert not is_inside.wait(0.2)

    model.get_input_embeddings().register_forward_hook(interleave)
    with ThreadPoolExecutor(1) as pool:
        first = call(model, batch[:3])
        is_done.set()
    torch.testing.assert_close([first, second[0].result()], [call(reference, batch[:3]), call(reference, batch[3:])])
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_checkpoints_rerun_keeps_its_routes_while_another_thread_scores(batch):
    model, plain, second, is_inside, is_done = (
        tiny_model().train(),
        tiny_model(),
        [],
        threading.Event(),
        threading.Event(),
    )
    model.gradient_checkpointing_enable()
    other = replay.collate(replace(each, routed_experts=(each.routed_experts + 1) % 8) for each in batch.experiences)
    logprobs = replay.score(model, batch).logprobs

    def interleave(*_):
        if threading.current_thread() is not threading.main_thread():
            is_inside.set()
            is_done.wait(0.2)
        elif not second:
            second.append(pool.submit(replay.score, model, other))
            is_inside.wait(0.2)

    model.model.layers[-1].self_attn.register_forward_hook(interleave)
    with ThreadPoolExecutor(1) as pool:
        actual = gradients(model, logprobs)
        is_done.set()
    torch.testing.assert_close(actual, gradients(plain, replay.score(plain, batch).logprobs))
    torch.testing.assert_close(second[0].result().logprobs, replay.score(plain, other).logprobs)


@pytest.mark.parametrize("fullgraph", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_compile(batch, fullgraph):
    torch.compiler.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = tiny_model(num_hidden_layers=1)
    batch = replay.collate(replace(each, routed_experts=each.routed_experts[:, :1]) for each in batch.experiences)
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    assert_equals_dense(model, batch, compiled)
    assert_equals_dense(model, batch[[3, 4, 5, 0, 1, 2]], compiled)
    assert len(graphs) == 1


@pytest.mark.slow
def test_compile_with_inductor(batch):
    torch.compiler.reset()
    model = tiny_model()
    model.set_experts_implementation("batched_mm")
    assert_equals_dense(model, batch, torch.compile(model))
