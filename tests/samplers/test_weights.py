import copy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from replay import ReplayError
from replay.samplers import SamplerConfig, build_sampler
from replay.samplers.weights import Replica, merged_weights
from tests.distributed import run_ranks
from tests.models import tiny_model
from tests.samplers.reference import gap, perturb, requests
from tests.samplers.servers import FakeVllm

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:Unsupported layer type")

ADAPTERS = {
    "attention": {"target_modules": ["q_proj", "v_proj"]},
    "dora": {"target_modules": ["o_proj"], "use_dora": True},
    "head and embedding": {"target_modules": ["lm_head", "embed_tokens"]},
    "experts and router": {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "gate.weight"],
    },
    "trainable tokens": {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]},
    "saved modules": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "post_attention_layernorm"]},
}
FP32 = SamplerConfig(embedded={"precision": "fp32"})


def adapted(name, **config):
    return perturb(get_peft_model(tiny_model(**config), LoraConfig(r=2, **ADAPTERS[name]))).eval()


@pytest.mark.parametrize("name", ADAPTERS)
def test_merged_weights_compute_what_the_adapted_policy_does_and_leave_it_alone(name):
    policy, stock, tokens = adapted(name), tiny_model(), torch.arange(3, 12)[None]
    state, expected = copy.deepcopy(policy.state_dict()), policy(tokens).logits
    assert (stock(tokens).logits - expected).abs().max() > 0.01
    for _ in range(2):  # a second push must not add the adapter again
        stock.load_state_dict(dict(merged_weights(policy)))
        torch.testing.assert_close(stock(tokens).logits, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(policy.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(policy(tokens).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_far_below_one_rounding_step_survives_on_average(dtype):
    policy = get_peft_model(tiny_model(hidden_size=256).to(dtype).float(), LoraConfig(r=2, target_modules=["o_proj"]))
    name, layer = "model.layers.0.self_attn.o_proj.weight", policy.get_base_model().model.layers[0].self_attn.o_proj
    base = layer.base_layer.weight.data
    base.copy_(1 + torch.rand_like(base).to(dtype) / 2).copy_(base.to(dtype))  # one step is `eps` throughout
    assert torch.equal(dict(merged_weights(policy, dtype))[name], base)

    layer.lora_B["default"].weight.data.normal_()
    layer.lora_B["default"].weight.data *= 0.4 * torch.finfo(dtype).eps / layer.get_delta_weight("default").abs().max()
    update = layer.get_delta_weight("default").detach()
    assert torch.equal((base + update).to(dtype), base.to(dtype))
    pushed = dict(merged_weights(policy, dtype))[name]
    assert torch.equal(pushed, pushed.to(dtype).float())
    assert torch.equal(pushed, dict(merged_weights(policy, dtype))[name])
    assert (pushed - base).abs().max() <= torch.finfo(dtype).eps
    assert float(((pushed - base) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.15)

    layer.lora_B["default"].weight.data *= 2  # Some weights pass the middle between two steps.
    assert ((dict(merged_weights(policy, dtype))[name] - pushed) * update >= 0).all()


def test_compile_and_checkpointing_wrappers_leave_no_trace_in_the_names():
    model = tiny_model()
    expected = model.state_dict()
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    torch.testing.assert_close(dict(merged_weights(torch.compile(model, backend="eager"))), expected, atol=0, rtol=0)


def test_adapters_that_pull_tied_weights_apart_work_embedded_and_are_refused_for_a_server(tmp_path):
    policy = adapted("head and embedding", tie_word_embeddings=True)
    sampler = build_sampler(FP32, policy, stop_token_ids=[])
    for version in range(2):
        sampler.push(perturb(policy), version)
        assert gap(policy, sampler.generate(requests())) < 1e-4
    with FakeVllm(tiny_model(tie_word_embeddings=True)) as server, served(server.url, policy, tmp_path) as sampler:
        with pytest.raises(ReplayError, match="Leave the head and the embedding out"):
            sampler.push(policy, 0)
        assert not server.paused


def test_learnt_prompts_are_refused():
    policy = get_peft_model(tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(ReplayError, match="Use LoRA"):
        build_sampler(FP32, policy, stop_token_ids=[])


def served(url, policy, folder):
    config = SamplerConfig(kind="vllm", server={"url": url, "weights_dtype": "float32", "retries": 0, "verify": False})
    return build_sampler(config, policy, stop_token_ids=[], output_dir=folder)


def sharded(policy):
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    stock = policy.get_base_model()
    for module in (*stock.model.layers, stock.lm_head, stock):
        fully_shard(module, reshard_after_forward=False, **options)
    with torch.no_grad():
        policy(torch.tensor([[1, 2]]))  # leaves gathered bf16 copies in place of the parameters
    return policy


def push_from_two_ranks(rank, url, broken_url, folder):
    gaps = []
    for version, (wrap, name) in enumerate([(DistributedDataParallel, "attention"), (sharded, "head and embedding")]):
        plain = adapted(name)
        policy = wrap(copy.deepcopy(plain))
        for sampler in (build_sampler(FP32, policy, stop_token_ids=[]), served(url, policy, folder)):
            with sampler:
                sampler.push(policy, version)
                gaps.append(gap(plain, sampler.generate(requests(max_new_tokens=2)[rank::2])))
    with served(broken_url, policy, folder) as sampler, pytest.raises(ReplayError, match="did not load"):
        sampler.push(policy, 2)
    with served(url, policy, folder / "file") as sampler, pytest.raises(ReplayError, match="Cannot write weights"):
        sampler.push(policy, 2)
    return gaps


def test_two_ranks_push_wrapped_and_sharded_adapters_once_and_fail_together(tmp_path):
    with FakeVllm(tiny_model()) as server, FakeVllm(tiny_model()) as broken:
        broken.replies["/collective_rpc"] = (500, "")
        (tmp_path / "file").touch()
        gaps = run_ranks(push_from_two_ranks, server.url, broken.url, tmp_path)
    assert torch.tensor(gaps).max() < 1e-4
    assert [path for path, _ in server.calls].count("/collective_rpc") == 2


def served_errors(replica, policy):
    replica.load(policy)
    served = replica.model.state_dict()
    return {name: served[name] - weight.detach() for name, weight in merged_weights(policy)}


def test_an_offset_is_a_fixed_normal_share_of_each_initial_weight():
    policy = tiny_model(tie_word_embeddings=True)
    initial, replica = copy.deepcopy(policy.state_dict()), Replica(policy, "fp32", offset=0.2, seed=1)
    errors = served_errors(replica, policy)
    shares = torch.cat([(errors[name] / weight)[weight != 0] for name, weight in initial.items()]) / 0.2
    assert [shares.mean(), shares.std(), (shares.abs() < 1).float().mean()] == pytest.approx([0, 1, 0.683], abs=0.03)
    assert torch.equal(errors["lm_head.weight"], errors["model.embed_tokens.weight"])
    same, other = (served_errors(Replica(policy, "fp32", 0.2, seed), policy) for seed in (1, 2))
    assert [torch.equal(each["lm_head.weight"], errors["lm_head.weight"]) for each in (same, other)] == [True, False]
    torch.testing.assert_close(policy.state_dict(), initial, rtol=0, atol=0)
    torch.testing.assert_close(served_errors(replica, perturb(policy)), errors, rtol=0, atol=1e-6)
