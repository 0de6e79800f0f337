import asyncio
import copy
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import replay
from replay import ReplayError, ReplayWarning
from replay.samplers import SamplerConfig, build_sampler
from replay.samplers.transports.vllm_nccl import Changes
from tests.distributed import run_ranks
from tests.models import tiny_model
from tests.samplers import vllm_package
from tests.samplers.reference import PROMPTS, gap, perturb, requests
from tests.samplers.servers import FakeSglang, FakeVllm

ONE = requests(prompts=PROMPTS[:1], max_new_tokens=2)
ALL = requests(prompts=[[5], [6], [7], [8]], max_new_tokens=1)
SERVERS = {
    "vllm disk": (FakeVllm, {}),
    "vllm broadcast": (FakeVllm, {"backend": "nccl", "workers": 2}),
    "vllm sparse": (FakeVllm, {"backend": "sparse_nccl"}),
    "vllm adapter": (FakeVllm, {"backend": "nccl", "adapter_rank": 4}),
    "sglang disk": (FakeSglang, {"dp_size": 2}),
    "sglang broadcast": (FakeSglang, {}),
    "sglang adapter": (FakeSglang, {"adapter_rank": 4}),
}
QUICK = ("sglang broadcast", "vllm adapter")
each_transport = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in SERVERS]
)
both = pytest.mark.parametrize("fake", [FakeVllm, FakeSglang])
pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    vllm_package.install(monkeypatch)


def started(name, model):
    fake, options = SERVERS[name]
    return fake(model, **options)


def with_lora(model, **settings):
    settings = {"r": 2, "lora_alpha": 5, "use_rslora": True, "target_modules": ["q_proj", "o_proj"], **settings}
    return get_peft_model(copy.deepcopy(model), LoraConfig(**settings)).eval()


def policy_for(name, model):
    return with_lora(model) if "adapter" in name else copy.deepcopy(model)


def count(server, path):
    return [called for called, _ in server.calls].count(path)


@each_transport
def test_auto_takes_the_best_and_a_server_that_comes_back_gets_the_weights(name, model, serve):
    policy, servers = policy_for(name, model), [started(name, model) for _ in range(2)]
    sampler = serve(*servers, policy=policy, server={"bucket_megabytes": 0.1})
    assert sampler.transport == name.split()[1]

    def push_and_sample(version):
        if version is not None:
            sampler.push(perturb(policy, 0.1), version)
        for server in servers:
            server.calls.clear()
        samples = sampler.generate(ALL)
        assert gap(policy, samples) < 1e-4 < 0.01 < gap(model, samples)
        assert {sample.weight_versions for sample in samples} == {((str(sampler.version), 0, 1),)}
        return [count(server, server.generate_path) for server in servers]

    assert push_and_sample(0) == [2, 2]
    servers[1].is_down = True
    with pytest.warns(ReplayWarning, match=f"{servers[1].url} is down"):
        assert push_and_sample(None) == [4, 0]
        assert push_and_sample(1) == [4, 0]
    assert sampler.push_metrics()["sampler/servers"] == 1
    servers[1].restart()
    assert push_and_sample(2) == [2, 2]
    servers[0].restart()  # so quickly that only its answers show it
    with pytest.warns(ReplayWarning, match="restarted"):
        assert push_and_sample(None)[1] == 4
    assert push_and_sample(3) == [2, 2]
    sampler.close()
    assert not any(server.groups or server.adapters or server.paused for server in servers)


def test_a_group_stays_on_one_server_and_new_groups_go_to_the_least_busy(model, serve):
    servers = [FakeVllm(model) for _ in range(3)]
    sampler = serve(*servers, server={"verify": False})
    sampler.push(model, 0)
    arrived = threading.Barrier(12, timeout=60)
    for server in servers:
        server.calls.clear()
        server.before_generate = arrived.wait
    prompts = [[5]] * 4 + [[6]] * 2 + [[7]] * 2 + [[8]] * 2
    later_turns = requests(prompts=[[9], [9, 10]], max_new_tokens=1, group="episode")
    sampler.generate(requests(prompts=prompts, max_new_tokens=1) + later_turns)
    firsts = [Counter(body["token_ids"][0] for _, body in server.calls) for server in servers]
    assert [each.total() for each in firsts] == [4, 4, 4]
    assert sum(map(len, firsts)) == 5


@each_transport
def test_a_sample_that_spans_a_push_keeps_what_each_token_was_drawn_with(name, model, serve):
    policy, server = policy_for(name, model), started(name, model)
    sampler = serve(server, policy=policy, server={"verify": False}, stop=[], schedule="continuous", max_staleness=1)
    sampler.push(perturb(policy), 0)
    (request,) = requests(prompts=PROMPTS[:1], max_new_tokens=5)
    (old,) = sampler.generate([request])
    halfway, pushed = threading.Event(), threading.Event()
    server.before_token = lambda _, drawn: drawn == 2 and (halfway.set(), pushed.wait(60))
    with ThreadPoolExecutor(1) as pool:
        spanning = pool.submit(asyncio.run, sampler.sample(request))
        assert halfway.wait(60)
        sampler.push(perturb(policy, 0.3), 1)
        pushed.set()
        sample = spanning.result(60)
    kept = 5 if "adapter" in name else 2
    assert sample.weight_versions == (("0", 0, kept), ("1", kept, 5))[: 1 + (kept < 5)]
    assert torch.equal(sample.logprobs[:kept], old.logprobs[:kept])
    assert torch.equal(sample.support[:kept].ids, old.support[:kept].ids)
    assert torch.equal(sample.routed_experts[: 2 + kept], old.routed_experts[: 2 + kept])
    assert torch.equal(sample.logprobs, old.logprobs) == (kept == 5)
    assert replay.collate([sample]).staleness(1).tolist() == [[1] * kept + [0] * (5 - kept)]

    assert gap(policy, sampler.generate([request])) < 1e-4
    salts = [body["cache_salt"] for path, body in server.calls if path == server.generate_path and "cache_salt" in body]
    assert salts[0] == salts[1] != salts[2]


@pytest.mark.parametrize("name", ["vllm broadcast", "sglang disk"])
def test_a_tensor_that_the_engine_skips_fails_the_first_push_although_it_has_not_changed(name, model, serve):
    server = started(name, model)
    server.skipped, server.info["extra"] = "layers.1.self_attn.k_norm", {"visual.proj.weight": torch.ones(2)}
    with pytest.raises(ReplayError, match=r"leaves 1 of the tensors .*layers\.1\.self_attn\.k_norm\.weight"):
        serve(server).push(model, 0)
    assert server.paused
    torch.testing.assert_close(server.model.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("transport", ["disk", "broadcast"])
def test_a_checkpoint_with_fused_experts_reaches_sglang(transport, model, serve, tmp_path):
    tiny_model(seed=1).save_pretrained(tmp_path / "fused", save_original_format=False)
    policy = AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    sampler = serve(FakeSglang(model), policy=policy, server={"transport": transport})
    sampler.push(policy, 0)
    assert gap(policy, sampler.generate(ONE)) < 1e-4


def test_a_bucket_of_mixed_types_keeps_the_routers_in_fp32(serve):
    server, policy = FakeSglang(tiny_model("ernie4_5_moe")), tiny_model("ernie4_5_moe", seed=1)
    serve(server, policy=policy, server={"weights_dtype": "bfloat16", "verify": False}).push(policy, 0)
    for name, sent in policy.state_dict().items():
        is_exact = sent.ndim == 1 or ".mlp.gate." in name
        assert torch.equal(server.model.state_dict()[name], sent if is_exact else sent.bfloat16().float()), name


def test_a_broadcast_holds_two_buckets_and_the_tensor_at_hand(serve):
    policy = tiny_model("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=24)
    server = FakeSglang(tiny_model("llama"), ignore_weights=True)
    settings = {"weights_dtype": "bfloat16", "verify": False, "bucket_megabytes": 0.25}
    sampler = serve(server, policy=policy, server=settings)
    with torch.profiler.profile(profile_memory=True) as recording:  # It follows this thread, and not the server's.
        sampler.push(policy, 0)
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert sampler.push_metrics()["sampler/pushed_bytes"] > 5e6
    assert 0.25e6 < peak <= 2 * 0.25e6 + 2 * 128 * 256


def test_a_sparse_push_sends_the_entries_that_changed(model, serve):
    policy, server = copy.deepcopy(model), started("vllm sparse", model)
    sampler = serve(server, policy=policy, server={"weights_dtype": "bfloat16"})
    sampler.push(policy, 0)
    head, experts = policy.lm_head.weight.data, policy.model.layers[1].mlp.experts.gate_up_proj.data
    head[3, 4] += 1
    head[5] = head[5].bfloat16().float() * (1 + 1e-4)  # too little for bf16
    experts[2, -1, :2] = 7
    for version, entries in ((1, 3), (2, 0)):
        sampler.push(policy, version)
        assert sampler.push_metrics()["sampler/pushed_bytes"] == entries * (4 + 2)
        assert torch.equal(server.model.lm_head.weight, head.bfloat16().float())
        assert torch.equal(server.model.model.layers[1].mlp.experts.gate_up_proj, experts.bfloat16().float())


@both
def test_a_load_that_times_out_is_not_sent_again(fake, model, connect):
    server, over = fake(model), threading.Event()
    sampler = connect(server, server={"timeout": 1})
    server.load = lambda folder: over.wait(60)
    with pytest.raises(ReplayError, match=r"did not load.*no reply in 1 s"):
        sampler.push(model, 1)
    over.set()
    assert count(server, "/collective_rpc") + count(server, "/update_weights_from_disk") == 1


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("sglang broadcast", "/update_weights_from_distributed"),
        ("sglang broadcast", "/end_weight_update"),
        ("vllm broadcast", "/init_weight_transfer_engine"),
        ("vllm sparse", "/update_weights"),
    ],
)
def test_a_refused_broadcast_fails_at_once_and_the_next_run_recovers(name, path, model, serve):
    server, policy = started(name, model), tiny_model(seed=1)
    server.replies[path] = (400, {"success": False, "message": "No room"})
    with pytest.raises(ReplayError, match=r"not broadcast.*transport=disk.*No room"):
        serve(server, server={"verify": False}).push(policy, 0)
    assert server.paused
    server.replies.clear()
    sampler = serve(server, server={"verify": False})
    sampler.push(policy, 0)
    assert gap(policy, sampler.generate(ONE)) < 1e-4


@both
def test_a_quantised_server_takes_only_adapters(fake, model, serve):
    with pytest.raises(ReplayError, match=r"is quantised .*fp8.*--enable-lora"):
        serve(fake(model, quantization="fp8"))
    server = fake(model, extra={"model.layers.0.self_attn.o_proj.weight_scale_inv": torch.ones(1)})
    with pytest.raises(ReplayError, match=r"is quantised .*weight_scale_inv"):
        serve(server).push(model, 0)
    assert not server.paused
    assert serve(fake(model, quantization="fp8", adapter_rank=2), policy=with_lora(model)).transport == "adapter"


@pytest.mark.parametrize(
    ("name", "transport", "lora", "cure"),
    [
        ("vllm disk", "broadcast", None, '--weight-transfer-config \'{"backend": "nccl"}\''),
        ("vllm broadcast", "sparse", None, '"sparse_nccl"'),
        ("sglang broadcast", "sparse", None, "Choose from adapter, broadcast, disk"),
        ("sglang disk", "broadcast", None, "list all their URLs"),
        ("sglang broadcast", "adapter", {}, "--enable-lora"),
        ("vllm adapter", "adapter", {"r": 8}, "for a rank of 8"),
        ("vllm adapter", "adapter", None, "plain LoRA"),
        ("vllm adapter", "adapter", {"use_dora": True}, "plain LoRA"),
        ("vllm adapter", "adapter", {"modules_to_save": ["norm"]}, "plain LoRA"),
        ("vllm adapter", "adapter", {"target_modules": ["lm_head"]}, "plain LoRA"),
        ("vllm adapter", "adapter", {"target_parameters": ["experts.down_proj"]}, "plain LoRA"),
    ],
)
def test_a_transport_that_cannot_be_used_names_the_cure(name, transport, lora, cure, model, serve):
    policy, server = model if lora is None else with_lora(model, **lora), started(name, model)
    with pytest.raises(ReplayError, match=f"transport={transport} cannot be used") as raised:
        serve(server, policy=policy, server={"transport": transport})
    assert cure in str(raised.value)
    assert serve(server, policy=policy).transport != transport


def test_adapters_are_not_added_to_weights_that_a_run_has_replaced(model, serve):
    server = started("sglang adapter", model)
    server.version = "12"
    assert serve(server, policy=with_lora(model)).transport == "broadcast"


def test_only_adapters_that_samples_may_still_use_stay_loaded(model, serve, tmp_path):
    policy, server = with_lora(model), started("vllm adapter", model)
    sampler = serve(server, policy=policy, schedule="continuous", max_staleness=1)
    for version in range(3):
        sampler.push(policy, version)
    assert [name.split("-")[1] for name in server.adapters] == ["1", "2"]
    assert sorted(folder.name for folder in (tmp_path / "sampler_weights").iterdir()) == list(server.adapters)
    assert not count(server, "/pause")


def push_from_shards(rank, urls, folder):
    gaps = []
    for transport, url in urls.items():
        plain = perturb(with_lora(tiny_model()) if transport == "adapter" else tiny_model())
        policy, mesh = copy.deepcopy(plain), init_device_mesh("cpu", (2,))
        stock = policy.get_base_model() if transport == "adapter" else policy
        for module in (*stock.model.layers, stock):
            fully_shard(module, mesh=mesh)
        server = {"url": url, "weights_dtype": "float32", "bucket_megabytes": 0.05, "admin_key_env": "UNSET"}
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("SAMPLER_API_KEY", "key")
            config = SamplerConfig(kind="sglang", server=server)
            with build_sampler(config, policy, stop_token_ids=[], output_dir=folder) as sampler:
                if transport == "refused":
                    with pytest.raises(ReplayError, match="No room"):
                        sampler.push(policy, 0)
                    continue
                assert sampler.transport == transport
                sampler.push(policy, 0)
                gaps.append(gap(plain, sampler.generate(ONE)))
                torch.distributed.barrier()

    changes, weights = Changes(), [(name, torch.zeros(2, 3)) for name in "abc"]
    whole = changes.patches(list(enumerate(weights)), everything=True)
    weights[1][1][1, 2] = weights[2][1][0, 1] = 5
    patches = [(each.name, each.indices.tolist()) for each in changes.patches(list(enumerate(weights)), False)]
    return max(gaps), len(whole), sorted(patches), sorted(changes._last)


@pytest.mark.slow
def test_two_ranks_stream_from_their_shards_and_fail_together(model, tmp_path):
    with (
        FakeSglang(model, admin_key="key") as whole,
        FakeSglang(model, admin_key="key", adapter_rank=2) as adapting,
        FakeSglang(model, admin_key="key") as broken,
    ):
        broken.replies["/update_weights_from_distributed"] = (400, "No room")
        urls = {"refused": broken.url, "broadcast": whole.url, "adapter": adapting.url}
        first, second = run_ranks(push_from_shards, urls, tmp_path)
    assert max(first[0], second[0]) < 1e-4
    assert first[1:] == (3, [("b", [5]), ("c", [1])], ["a", "c"])
    assert second[1:] == (0, [], ["b"])
