import weakref
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replay
from replay import ReplayError, Sampling
from replay.errors import ReplayWarning
from replay.routing import record_routes
from replay.samplers import Request, SamplerConfig, build_sampler, decoding, derive_seed
from replay.samplers.weights import Replica, quantise
from tests.models import MOE_CONFIGS, tiny_model
from tests.samplers.reference import (
    PROMPTS,
    TRUNCATED,
    completion,
    gap,
    perturb,
    plain_logits,
    requests,
    support_rows,
)

# So many that sequences end at different steps.
STOP_TOKENS = range(0, 128, 5)
QUICK_FAMILIES = ["qwen3_moe", "granitemoe", "deepseek_v3", "gpt_oss", "qwen3_next", "llama", "gemma2", "mamba"]
UNREPLAYABLE = ["doge", "inkling2_loop_text"]
OTHER_FAMILIES = [family for family in MOE_CONFIGS if family not in QUICK_FAMILIES + UNREPLAYABLE]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def embedded(model, precision="fp32", *, batch_size=256, stop=STOP_TOKENS, **settings):
    config = SamplerConfig(embedded={"precision": precision, "batch_size": batch_size}, **settings)
    sampler = build_sampler(config, model, stop_token_ids=stop)
    sampler.push(model, 0)
    return sampler


def test_a_stop_string_ends_a_sample_on_the_token_that_completes_it(model):
    class Words:
        def decode(self, ids, *_, **__):
            return "".join(f" {token};" for token in ids).lstrip()

    sampler = build_sampler(SamplerConfig(), model, stop_token_ids=[], tokenizer=Words())
    sampler.push(model, 0)
    asked = requests(prompts=PROMPTS[:1] * 3, max_new_tokens=6)
    drawn = [completion(each).tolist() for each in sampler.generate(asked)]
    stops = [f"{drawn[0][2]}; {drawn[0][3]}", f" {drawn[1][0]};", f"{PROMPTS[0][-1]}; {drawn[2][0]};"]
    cut = sampler.generate([replace(each, stop=["absent", stop]) for each, stop in zip(asked, stops, strict=True)])
    assert [completion(each).tolist() for each in cut] == [drawn[0][:4], drawn[1][:1], drawn[2]]
    assert [(each.finish_reason, each.stop_reason) for each in cut] == [
        *(("stop", s) for s in stops[:2]),
        ("length", None),
    ]
    with pytest.raises(ReplayError, match="tokenizer="):
        embedded(model).generate([replace(asked[0], stop=["a"])])


@pytest.mark.parametrize("family", QUICK_FAMILIES + [pytest.param(f, marks=pytest.mark.slow) for f in OTHER_FAMILIES])
def test_cached_padded_decoding_records_what_a_plain_pass_computes(family):
    # A tiny sparse-attention indexer scores many keys 0, and how it breaks those ties depends on the input's shape.
    model = tiny_model(family, **({"index_topk": 64} if "index_topk" in MOE_CONFIGS.get(family, {}) else {}))
    experiences = embedded(model).generate(requests(prompts=PROMPTS * 2, max_new_tokens=6))
    assert gap(model, experiences) < 1e-4
    if family in MOE_CONFIGS:
        assert_routes_are_a_plain_passes(model, experiences)
    else:
        assert all(experience.routed_experts is None for experience in experiences)


class Tape(TorchDispatchMode):
    """A CUDA graph's twin. It repeats the recorded operations on the same memory, and runs no Python of the model's."""

    def __init__(self):
        super().__init__()
        self.operations, self.waited, self.replays = [], False, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.waited |= func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
        if isinstance(result, torch.Tensor | tuple) and not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for func, args, kwargs, result in self.operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                kept.copy_(new)
        return self.outputs


@pytest.fixture
def tapes(monkeypatch):
    made = []

    def captured(step, device):
        with Tape() as tape:
            tape.outputs = step()
        made.append(tape)
        if tape.waited:
            raise RuntimeError("it waits")
        return tape.replay

    monkeypatch.setattr(decoding, "may_capture", lambda device: True)
    monkeypatch.setattr(decoding, "captured", captured)
    monkeypatch.setattr(decoding, "_GRAPHED_STEPS", 16)
    return made


def of_varied_length(sampling=TRUNCATED, lengths=(50, 3, 21, 36, 1, 18, 44, 9)):
    asked = requests(sampling, prompts=PROMPTS * 2)
    return [replace(request, max_new_tokens=length) for request, length in zip(asked, lengths, strict=True)]


def assert_routes_are_a_plain_passes(model, experiences):
    for experience in experiences:
        with torch.no_grad(), record_routes(model) as run:
            model(experience.tokens[None, :-1])
        assert torch.equal(experience.routed_experts.sort().values, run.routes[0].sort().values.short())


def test_the_cache_stays_right_while_it_grows_and_rows_leave(model):
    experiences = embedded(model, stop=()).generate(of_varied_length())
    assert gap(model, experiences) < 1e-4
    assert_routes_are_a_plain_passes(model, experiences)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_steps_that_are_recorded_once_and_replayed_compute_what_a_plain_pass_does(family, tapes):
    model = tiny_model(family)
    experiences = embedded(model, stop=()).generate(of_varied_length())
    assert [tape.replays for tape in tapes] == [25, 16]
    assert gap(model, experiences) < 1e-4
    assert_routes_are_a_plain_passes(model, experiences)


def test_graphs_can_be_turned_off(model, tapes):
    sampler = build_sampler(
        SamplerConfig(embedded={"precision": "fp32", "cuda_graphs": False}), model, stop_token_ids=()
    )
    sampler.push(model, 0)
    assert gap(model, sampler.generate(requests(max_new_tokens=20))) < 1e-4
    assert not tapes


def test_a_step_that_waits_for_the_device_runs_without_a_graph_from_then_on(tapes):
    model = tiny_model("llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    sampler = embedded(model, stop=())
    with pytest.warns(ReplayWarning, match="without CUDA graphs.*it waits"):
        experiences = sampler.generate(of_varied_length())
    experiences += sampler.generate(requests(max_new_tokens=20))
    assert [(tape.waited, tape.replays) for tape in tapes] == [(True, 0)]
    assert gap(model, experiences) < 1e-4


def test_no_graph_outlives_its_batch_so_none_holds_memory_or_old_weights(tapes):
    policy = tiny_model()
    sampler = embedded(policy, stop=())
    for version in (1, 2):
        sampler.push(perturb(policy), version)
        assert gap(policy, sampler.generate(requests(max_new_tokens=20))) < 1e-4
        graph = weakref.ref(tapes.pop())
        assert not tapes
        assert graph() is None


@pytest.mark.parametrize(("family", "pads"), [("trocr", False), ("bart", False), ("gpt2", True), ("mamba", True)])
def test_only_models_that_take_padding_into_account_get_it(family, pads):
    shape = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 16, "d_model": 32}
    model = tiny_model(family, **({} if pads else shape))
    assert decoding.can_pad(model) == pads
    assert gap(model, embedded(model, stop=()).generate(requests())) < 1e-4


def test_finished_rows_do_not_run_past_a_table_of_positions():
    model = tiny_model("gpt2", max_position_embeddings=12)
    experiences = embedded(model, stop=()).generate(requests(prompts=[[4] * 10] + [[5]] * 9, max_new_tokens=99))
    assert {len(experience.tokens) for experience in experiences} == {12}
    assert gap(model, experiences) < 1e-4


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(frequency_penalty=0.5)])
def test_under_longrope_each_token_is_drawn_as_its_own_prefix_alone_would_draw_it(sampling):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [8.0] * 8}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=8)
    asked = requests(sampling, prompts=[[5], [5, 6, 7], [9] * 8, [7] * 20], max_new_tokens=8)
    for experience in embedded(model, stop=()).generate(asked):
        for index, logprob in enumerate(experience.logprobs):
            end = experience.prompt_length + index
            with torch.no_grad():
                logits = model(experience.tokens[None, :end]).logits[0, -1]
            logits -= sampling.frequency_penalty * completion(experience)[:index].bincount(minlength=128)
            assert abs(logits.log_softmax(0)[experience.tokens[end]] - logprob) < 1e-4


def test_ties_at_top_k_give_the_support_that_the_trainer_rebuilds():
    model = tiny_model()
    model.lm_head.weight.data = model.lm_head.weight.data[:32].repeat(4, 1)
    batch = replay.collate(embedded(model, support=False).generate(requests(Sampling(top_k=6))))
    scores = replay.score(model, batch, rebuild_support=True)
    assert (scores.logprobs - batch.sampler_logprobs)[batch.mask].abs().max() < 1e-4


def test_samples_end_at_their_first_stop_token_or_their_own_limit(model):
    asked = [replace(request, max_new_tokens=1 + request.seed % 6) for request in requests(prompts=PROMPTS * 6)]
    sampler = embedded(model)
    experiences = sampler.generate(asked)
    for request, experience in zip(asked, experiences, strict=True):
        *body, last = completion(experience).tolist()
        assert experience.tokens[: experience.prompt_length].tolist() == request.prompt
        assert not set(body) & set(STOP_TOKENS)
        assert experience.finish_reason == ("stop" if last in STOP_TOKENS else "length")
        assert last in STOP_TOKENS or len(body) + 1 == request.max_new_tokens
    assert {experience.finish_reason for experience in experiences} == {"stop", "length"}
    assert sampler.take_metrics()["sampler/tokens"] == sum(experience.completion_length for experience in experiences)
    assert set(sampler.take_metrics().values()) == {0}


def test_a_sample_depends_on_its_seed_and_not_on_its_batch_or_the_global_generator(model):
    asked = requests() + requests(Sampling(1.2))
    state = torch.get_rng_state()
    together = embedded(model, stop=()).generate(asked)
    assert torch.equal(torch.get_rng_state(), state)
    apart = embedded(model, stop=(), batch_size=1).generate(asked[::-1])[::-1]
    assert [sample.tokens.tolist() for sample in together] == [sample.tokens.tolist() for sample in apart]
    assert [sample.sampling for sample in together] == [request.sampling for request in asked]
    assert not torch.equal(together[0].tokens, together[2].tokens)


def test_derived_seeds_are_stable_and_tell_their_parts_apart():
    assert derive_seed(0, "train", 3) == 5684830522523107084
    assert len({derive_seed(1, 23), derive_seed(12, 3), derive_seed(1, 2, 3), derive_seed("1", 23)}) == 4


def test_top_logprobs_are_the_likeliest_tokens_and_restrict_nothing(model):
    for experience in embedded(model, top_logprobs=3).generate(requests(Sampling(0.7))):
        expected = (plain_logits(model, experience) / 0.7).log_softmax(-1).topk(3)
        assert not experience.support.replayed
        assert torch.equal(torch.stack(support_rows(experience.support)), expected.indices)
        torch.testing.assert_close(experience.support.logprobs, expected.values.flatten().float())


def test_recording_can_be_turned_off_without_changing_the_samples(model):
    full, bare = (embedded(model, routes=on, support=on).generate(requests()) for on in (True, False))
    for recorded, plain in zip(full, bare, strict=True):
        assert plain.routed_experts is None
        assert plain.support is None
        assert torch.equal(recorded.logprobs, plain.logprobs)


def test_greedy_takes_the_best_token_with_probability_one(model):
    for experience in embedded(model).generate(requests(Sampling(0.0))):
        assert torch.equal(completion(experience), plain_logits(model, experience).argmax(-1))
        assert not experience.logprobs.any()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.8, top_k=12, top_p=0.9, min_p=0.2),
        Sampling(repetition_penalty=1.5, frequency_penalty=0.4, presence_penalty=-2.0, logit_bias={7: 4.0}),
    ],
)
def test_score_finds_no_mismatch_in_fp32_even_when_it_rebuilds_the_support(model, sampling):
    batch = replay.collate(embedded(model, support=False).generate(requests(sampling, max_new_tokens=8)))
    scores = replay.score(model, batch, rebuild_support=True)
    assert (scores.logprobs - batch.sampler_logprobs)[batch.mask].abs().max() < 1e-4


def test_turns_join_without_a_gap_in_their_routes(model):
    sampler = embedded(model)
    (first,) = sampler.generate(requests(prompts=[[5, 6, 7]]))
    prompt = [*first.tokens.tolist(), 21, 22]
    (second,) = sampler.generate(requests(prompts=[prompt], routes_from=len(first.tokens) - 1))
    (whole,) = sampler.generate(requests(prompts=[prompt]))
    assert (second.routed_experts[: len(first.tokens) - 1] == -1).all()
    assert torch.equal(replay.join([first, second]).routed_experts, whole.routed_experts)


def test_mismatch_grows_as_precision_falls(model):
    asked = requests(Sampling(), prompts=PROMPTS * 2, max_new_tokens=3)
    gaps = {}
    for precision in ("fp32", "bf16", "int8", "int4"):
        experiences = embedded(model, precision, stop=()).generate(asked)
        gaps[precision] = torch.tensor([gap(model, [experience]) for experience in experiences]).median()
    assert gaps["fp32"] < 1e-5 < gaps["bf16"] < gaps["int8"] < gaps["int4"]


def test_the_sampler_lags_until_the_next_push():
    policy = tiny_model()
    sampler = embedded(policy)
    perturb(policy)
    stale = sampler.generate(requests())
    sampler.push(policy, 5)
    fresh = sampler.generate(requests())
    assert gap(policy, fresh) < 1e-4 < 0.05 < gap(policy, stale)
    assert replay.collate([stale[0], fresh[0]]).staleness(5)[:, 0].tolist() == [5, 0]


@pytest.mark.parametrize(("bits", "group"), [(4, 128), (8, 300)])
def test_quantised_weights_lie_on_the_nearest_point_of_their_groups_grid(bits, group):
    weight = torch.randn(2, 3, 300) * torch.logspace(-2, 2, 300)
    weight[0, 0] = 0
    rounded = quantise(weight, bits=bits, group=group)
    assert not rounded[0, 0].any()
    for original, part in zip(weight[1].split(group, -1), rounded[1].split(group, -1), strict=True):
        step = original.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
        assert ((part - original).abs() <= step * 0.5001).all()
        assert (part / step - (part / step).round()).abs().max() < 1e-4


def test_quantising_spares_what_quantised_checkpoints_spare():
    policy = tiny_model("deepseek_v3")
    replica = Replica(policy, "int4")
    replica.load(policy)
    original = policy.state_dict()
    changed = [name for name, w in replica.model.state_dict().items() if not torch.equal(w, original[name].to(w))]
    assert changed == [name for name in original if "_proj" in name]
    assert {w.dtype for name, w in replica.model.state_dict().items() if "correction_bias" in name} == {torch.float32}


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("family", ["minimax_m2", "ernie4_5_moe", "laguna"])
def test_routing_biases_reach_the_copy_exactly(family, precision):
    policy = tiny_model(family)
    biases = {name: bias.add_(16) for name, bias in policy.state_dict().items() if "correction_bias" in name}
    replica = Replica(policy, precision)
    replica.load(policy)
    assert biases
    torch.testing.assert_close({name: replica.model.state_dict()[name] for name in biases}, biases, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_an_adapter_on_a_router_that_is_kept_in_fp32_is_merged_without_rounding():
    lora = LoraConfig(r=2, target_modules=[], target_parameters=["mlp.gate.weight"])
    policy = perturb(get_peft_model(tiny_model("ernie4_5_moe"), lora))
    replica = Replica(policy, "int4")
    replica.load(policy)
    expected = policy.merge_and_unload().model.layers[1].mlp.gate.weight
    assert torch.equal(replica.model.model.layers[1].mlp.gate.weight, expected)


def test_the_context_length_shortens_one_sample_and_loses_another():
    sampler = embedded(tiny_model(max_position_embeddings=7), stop=())
    with pytest.warns(ReplayWarning, match="fills the context of 7"):
        shortened, lost = sampler.generate(requests(prompts=PROMPTS[:2], max_new_tokens=9))
    assert (len(shortened.tokens), shortened.finish_reason, lost) == (7, "length", None)
    assert sampler.take_metrics()["sampler/failed_samples"] == 1
    assert sampler.generate(requests(prompts=PROMPTS[1:2] * 64)) == [None] * 64, "a large group is no engine fault"


def test_a_diverged_model_loses_its_samples_and_then_stops_the_run():
    policy = tiny_model()
    policy.lm_head.weight.data[3] = torch.nan
    sampler = embedded(policy)
    with pytest.warns(ReplayWarning, match="not finite"):
        assert sampler.generate(requests()) == [None] * 4
    with pytest.raises(ReplayError, match=r"64 samples in a row.*not finite"):
        sampler.generate(requests(prompts=PROMPTS * 16))


def test_misuse_is_named(model):
    with pytest.raises(ReplayError, match="Call push"):
        build_sampler(SamplerConfig(), model, stop_token_ids=[]).generate(requests())
    with pytest.raises(ReplayError, match="needs a transformers causal LM"):
        build_sampler(SamplerConfig(), torch.nn.Linear(2, 2), stop_token_ids=[])
    with embedded(model) as sampler:
        assert sampler.generate([]) == []
        with pytest.raises(ReplayError, match="token id 5000"):
            sampler.generate(requests(prompts=[[1, 5000]]))
        with pytest.raises(ReplayError, match="has no match"):
            sampler.push(tiny_model(vocab_size=130), 1)
        sampler.push(model, 1)
    with pytest.raises(ReplayError, match="closed"):
        sampler.generate(requests())


@pytest.mark.parametrize("wrong", [{"prompt": []}, {"max_new_tokens": 0}, {"routes_from": 2}, {"seed": -1}])
def test_a_request_checks_its_fields(wrong):
    with pytest.raises(ReplayError, match=next(iter(wrong))):
        Request(**{"prompt": [1, 2], "sampling": TRUNCATED, "max_new_tokens": 1, "seed": 0, **wrong})
