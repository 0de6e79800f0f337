import asyncio
import json
import logging
import lzma
import os
import resource
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from pydantic import ValidationError
from safetensors.torch import load_file

import replay
from replay import ReplayError, Sampling
from replay.errors import ReplayWarning
from replay.routing import record_routes
from replay.samplers import SamplerConfig, connection
from replay.samplers.engines.vllm import Vllm
from replay.samplers.server import attach
from tests.models import GRANITE_ROLLOUTS, tiny_model
from tests.rollouts.captures import sglang_captures
from tests.samplers.reference import PROMPTS, completion, gap, perturb, plain_logits, requests
from tests.samplers.servers import FakeSglang, FakeVllm

both = pytest.mark.parametrize("fake", [FakeVllm, FakeSglang])
ONE = requests(prompts=PROMPTS[:1], max_new_tokens=2)
KEY = "sk-not-a-real-key"


@both
def test_samples_carry_the_pushed_weights_logprobs_routes_and_version(fake, model, connect):
    policy = tiny_model(seed=1)
    sampler = connect(fake(model), policy=policy)
    sampler.push(policy, 7)
    experiences = sampler.generate(requests(max_new_tokens=2))
    assert [sample.tokens[: sample.prompt_length].tolist() for sample in experiences] == PROMPTS
    assert gap(policy, experiences) < 1e-4
    for experience in experiences:
        with torch.no_grad(), record_routes(policy) as run:
            policy(experience.tokens[None, :-1])
        assert torch.equal(experience.routed_experts, run.routes[0].short())
        assert experience.weight_versions == (("7", 0, experience.completion_length),)
    batch = replay.collate(experiences)
    assert (replay.score(policy, batch).logprobs - batch.sampler_logprobs)[batch.mask].abs().max() < 1e-4


def test_a_real_vllm_reply_is_read_and_the_fake_sends_no_field_that_it_lacks(connect):
    with lzma.open(GRANITE_ROLLOUTS) as file:
        record = json.loads(file.readline())
    real = {**record["response"], "choices": record["response"]["choices"][:1]}
    choice = real["choices"][0]
    shape = {"vocab_size": 49155, "num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8}
    granite_shaped = tiny_model("granitemoe", intermediate_size=4, **shape)
    server = FakeVllm(tiny_model(), context_length=512)
    sampler = connect(server, policy=granite_shaped)
    _, imitation = server.generate(next(body for path, body in server.calls if path == server.generate_path), False)
    assert set(imitation) <= set(real)
    assert set(imitation["choices"][0]) <= set(choice)

    choice["weight_versions"][0]["version"] = "0"
    server.faults = [real]
    prompt = record["request"]["token_ids"]
    (experience,) = sampler.generate(requests(Sampling(1.0, 50, 0.95), prompts=[prompt], max_new_tokens=96))
    assert experience.tokens.tolist() == prompt + choice["token_ids"]
    assert experience.routed_experts.shape == (len(experience.tokens) - 1, 24, 8)
    assert experience.support.counts.tolist() == [len(row) for row in choice["sampling_mask"]]


@both
def test_neutral_settings_are_spelt_out_so_that_the_checkpoint_cannot_fill_them_in(fake, model, connect):
    server = fake(model, masks=False) if fake is FakeVllm else fake(model)
    experiences = connect(server, top_logprobs=3).generate(requests(Sampling(), max_new_tokens=2))
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    neutral |= {"presence_penalty": 0, "frequency_penalty": 0, "logit_bias": None, "stop_token_ids": [2]}
    assert neutral.items() <= server.calls[-1][1]["sampling_params"].items()
    assert gap(model, experiences) < 1e-4
    assert not any(experience.support.replayed for experience in experiences)


@both
def test_member_logprobs_cover_the_support(fake, model, connect):
    (experience,) = connect(fake(model), top_logprobs=12).generate(ONE)
    masses = [row.exp().sum() for row in experience.support.logprobs.split(experience.support.counts.tolist())]
    torch.testing.assert_close(torch.stack(masses), torch.ones(len(masses)))


@both
def test_greedy_evaluation_works_on_a_server_that_returns_masks(fake, model, connect):
    (experience,) = connect(fake(model)).generate(requests(Sampling(0.0), prompts=PROMPTS[:1]))
    assert torch.equal(completion(experience), plain_logits(model, experience).argmax(-1))


@both
def test_a_later_turn_fetches_only_new_routes(fake, model, connect):
    sampler = connect(fake(model))
    (first,) = sampler.generate(ONE)
    later = {"prompts": [[*first.tokens.tolist(), 21, 22]], "max_new_tokens": 2}
    second, whole = sampler.generate(requests(routes_from=len(first.tokens) - 1, **later) + requests(**later))
    assert (second.routed_experts[: len(first.tokens) - 1] == -1).all()
    assert torch.equal(replay.join([first, second]).routed_experts, whole.routed_experts)


@both
def test_what_is_not_wanted_is_not_kept(fake, model, connect):
    (experience,) = connect(fake(model), routes=False, support=False).generate(ONE)
    assert (experience.routed_experts, experience.support) == (None, None)
    assert experience.logprob_kind == ("processed" if fake is FakeVllm else "tempered")


@both
def test_a_dense_model_needs_no_routes(fake, connect):
    dense = tiny_model("llama")
    assert gap(dense, connect(fake(dense), policy=dense).generate(ONE)) < 1e-4


@both
def test_the_servers_context_length_shortens_one_sample_and_loses_another(fake, model, connect):
    sampler = connect(fake(model, context_length=5))
    with pytest.warns(ReplayWarning, match="fills the context"):
        shortened, lost = sampler.generate(requests(prompts=PROMPTS[:2]))
    assert (len(shortened.tokens), lost) == (5, None)
    assert sampler.context_length == 5


def test_requests_overlap_up_to_the_limit(model, connect):
    server, in_pairs = FakeVllm(model), threading.Barrier(2, timeout=60)
    sampler = connect(server, server={"concurrency": 2})
    before, arrived = len(server.calls), []
    server.before_generate = lambda: (arrived.append(len(server.calls) - before), in_pairs.wait())
    assert None not in sampler.generate(requests(max_new_tokens=1))
    assert max(arrived[:2]) == 2


@both
def test_a_stop_string_ends_a_sample_on_the_token_that_completes_it(fake, model, connect):
    sampler = connect(fake(model))
    (whole,) = sampler.generate(requests(prompts=PROMPTS[:1], max_new_tokens=4))
    first, second = completion(whole)[:2].tolist()
    stop = f"{first}><{second}"
    (cut,) = sampler.generate(requests(prompts=PROMPTS[:1], max_new_tokens=4, stop=["absent", stop]))
    assert (completion(cut).tolist(), cut.finish_reason, cut.stop_reason) == ([first, second], "stop", stop)
    assert len(cut.routed_experts) == len(cut.tokens) - 1


def test_independent_tasks_sample_at_once_and_closing_ends_their_wait(model, connect):
    server, together = FakeVllm(model), threading.Barrier(len(PROMPTS), timeout=60)
    sampler, asked = connect(server), requests(max_new_tokens=2)
    expected = [each.tokens.tolist() for each in sampler.generate(asked)]

    async def episodes():
        server.before_generate = together.wait
        assert [each.tokens.tolist() for each in await asyncio.gather(*map(sampler.sample, asked))] == expected
        server.faults, server.before_generate = ["hang"], sampler.close
        with pytest.raises(ReplayError, match="closed"):
            await sampler.sample(asked[0])

    asyncio.run(episodes())


# Faults while sampling


@both
def test_transient_faults_are_retried_counted_and_leave_no_trace_in_the_sample(fake, model, connect):
    server = fake(model)
    sampler = connect(server, server={"retries": 7})
    (clean,) = sampler.generate(ONE)
    server.faults = [503, "drop", "cut", "abort", 429, 500, {"error": {"message": "engine died"}}]
    (retried,) = sampler.generate(ONE)
    assert torch.equal(retried.tokens, clean.tokens)
    counts = {"tokens": 4, "retries": 7, "aborted_samples": 1, "failed_samples": 0}
    assert dict(sampler.take_metrics()) == {f"sampler/{name}": count for name, count in counts.items()}


@both
@pytest.mark.parametrize("fault", ["abort", 503])
def test_a_sample_that_keeps_failing_is_lost_alone(fake, fault, model, connect):
    server = fake(model)
    sampler = connect(server, server={"concurrency": 1})
    server.faults = [None, fault, fault, fault]
    with pytest.warns(ReplayWarning, match="failed every attempt"):
        results = sampler.generate(requests(max_new_tokens=1))
    assert [result is None for result in results] == [False, True, False, False]
    assert sampler.take_metrics()["sampler/failed_samples"] == 1


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
def test_a_sample_that_sglang_ended_for_nan_is_drawn_again(model, connect):
    server = FakeSglang(model)
    sampler = connect(server)
    sampler.generate(ONE)
    _, broken = server.generate(server.calls[-1][1], False)
    broken["meta_info"]["finish_reason"] = {"type": "stop", "matched": "NaN happened"}
    server.faults = [broken]
    assert sampler.generate(ONE)[0].finish_reason == "length"


def test_a_request_times_out(model):
    with FakeVllm(model) as server:
        server.faults = ["hang"]
        config = SamplerConfig(server={"url": server.url, "timeout": 0.05, "retries": 0}).server
        client = connection.Client(config, print)
        with pytest.raises(ReplayError, match=r"no reply in 0.05 s \(sampler.server.timeout\)"):
            client.run(Vllm(client, server.url, None).call, [(server.generate_path, {})])
        client.close()


@both
def test_a_server_that_has_died_stops_the_run(fake, model, connect):
    server = fake(model)
    sampler = connect(server)
    server.replies = dict.fromkeys([server.generate_path, "/health", "/model_info"], ("drop", None))
    with pytest.raises(ReplayError, match=f"Gave up on .* at {server.url} after 3 attempts"):
        sampler.generate(requests())


def test_a_refusal_is_not_retried_and_its_text_is_inert(model, connect):
    server = FakeVllm(model)
    sampler = connect(server)
    server.replies[server.generate_path] = (400, "bad \x1b[2J input")
    with pytest.raises(ReplayError, match=r"400: 'bad \\x1b\[2J input'"):
        sampler.generate(ONE)
    assert sampler.take_metrics()["sampler/retries"] == 0


def test_closing_ends_requests_that_another_thread_waits_for(model, connect):
    server, arrived = FakeVllm(model), threading.Event()
    sampler = connect(server)
    server.faults, server.before_generate = ["hang"], arrived.set
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(sampler.generate, ONE)
        assert arrived.wait(60)
        sampler.close()
        with pytest.raises(ReplayError, match="closed"):
            waiting.result(60)


@both
def test_a_server_that_restarted_with_its_first_weights_is_noticed(fake, model, connect):
    server = fake(model)
    sampler = connect(server)
    server.version = "default"
    with pytest.raises(ReplayError, match="on weights 'default', but version 0 was pushed"):
        sampler.generate(ONE)


# Pushing weights

PUSHES = {
    FakeVllm: "/pause /collective_rpc /update_weight_version /weight_info /reset_prefix_cache /resume",
    FakeSglang: "/pause_generation /update_weights_from_disk /update_weight_version /model_info /flush_cache "
    "/continue_generation",
}


@both
def test_every_push_pauses_loads_labels_clears_the_cache_and_resumes_before_the_next_request(fake, model, connect):
    server = fake(model)
    sampler = connect(server)
    server.calls.clear()
    for version in range(2):
        sampler.push(model, version)
        sampler.generate(ONE)
    each = [*PUSHES[fake].split(), server.generate_path]
    asks_for_the_label = "/weight_info" if fake is FakeVllm else "/model_info"
    assert [path for path, _ in server.calls] == [*each, asks_for_the_label, *each]


@pytest.mark.parametrize(
    ("fake", "path", "reply", "message"),
    [
        (FakeVllm, "/reset_prefix_cache", (200, {"success": False}), "/reset_prefix_cache failed"),
        (FakeVllm, "/update_weight_version", (200, {"success": True}), "on weights '0'"),
        (FakeVllm, "/collective_rpc", (500, ""), "be able to read .*version-1"),
        (FakeSglang, "/update_weights_from_disk", (200, {"success": False, "message": "No file"}), "load.*No file"),
        (FakeSglang, "/update_weight_version", (200, {"success": True}), "on weights '0'"),
        (FakeSglang, "/flush_cache", (400, "Flush cache failed."), "Flush cache failed"),
    ],
)
def test_a_failed_push_stops_sampling_and_the_next_run_recovers(fake, path, reply, message, model, connect):
    server = fake(model, ignore_weights=True)
    sampler = connect(server)
    server.replies[path] = reply
    with pytest.raises(ReplayError, match=message):
        sampler.push(model, 1)
    assert server.paused
    with pytest.raises(ReplayError, match="no weights"):
        sampler.generate(ONE)
    server.replies.clear()
    sampler = connect(server)
    sampler.push(model, 1)
    assert None not in sampler.generate(ONE)


@both
@pytest.mark.parametrize("ignores", [False, True])
def test_only_logprobs_tell_an_engine_that_ignores_weights_from_an_honest_one(fake, ignores, model, connect):
    policy = perturb(tiny_model())
    sampler = connect(fake(model, ignore_weights=ignores))
    sampler.push(policy, 1)
    experiences = sampler.generate(ONE)
    assert gap(policy, experiences) > 0.05 if ignores else gap(policy, experiences) < 1e-4


@both
def test_a_resumed_adapter_is_applied_once_however_often_it_is_pushed(fake, model, connect):
    policy = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).eval()
    sampler = connect(fake(model), policy=policy)
    for version in (40, 41):
        sampler.push(perturb(policy, 0.1), version)
        experiences = sampler.generate(ONE)
        assert gap(policy, experiences) < 1e-4 < 0.01 < gap(model, experiences)


def test_the_checkpoint_has_the_hubs_layout_and_only_the_latest_stays_on_disk(connect, tmp_path):
    policy, shared = tiny_model(tie_word_embeddings=True), tmp_path / "shared"
    (shared / "version-9").mkdir(parents=True)
    sampler = connect(FakeVllm(policy), policy=policy, server={"weights_dir": shared, "weights_dtype": "bfloat16"})
    sampler.push(policy, 0)
    sampler.push(policy, 1)
    (file,) = shared.glob("*/*/*.safetensors")
    weights = load_file(file)
    assert file.parent.name == "version-1"
    assert weights["model.layers.0.mlp.experts.1.up_proj.weight"].dtype == torch.bfloat16
    assert "lm_head.weight" not in weights
    sampler.close()
    assert [path.name for path in shared.iterdir()] == ["version-9"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_decides_routing_is_pushed_in_fp32(dtype, connect, tmp_path):
    policy = tiny_model("ernie4_5_moe")
    gate = policy.model.layers[1].mlp.gate
    connect(FakeVllm(policy, ignore_weights=True), policy=policy, server={"weights_dtype": dtype}).push(policy, 1)
    weights = load_file(next(tmp_path.glob("*/version-1/*.safetensors")))
    (bias,) = [each for name, each in weights.items() if ".1." in name and name.endswith("correction_bias")]
    torch.testing.assert_close(bias, gate.moe_statics.e_score_correction_bias, atol=0, rtol=0)
    torch.testing.assert_close(weights["model.layers.1.mlp.gate.weight"], gate.weight, atol=0, rtol=0)
    assert weights["model.layers.1.self_attn.q_proj.weight"].dtype == getattr(torch, dtype)


@both
def test_a_signal_interrupts_the_wait_for_a_server_that_is_slow_to_load(fake, model, connect, tmp_path):
    class Stop(BaseException):
        pass

    def stop(*_):
        raise Stop

    server, loaded = fake(model), threading.Event()
    sampler = connect(server)
    server.load = lambda folder: (signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1), loaded.wait(60))
    previous = signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(Stop):
            sampler.push(model, 1)
        assert sampler.version is None
        sampler.close()
    finally:
        signal.signal(signal.SIGUSR1, previous)
        loaded.set()
    assert [path for path, _ in server.calls[-2:]] == PUSHES[fake].split()[:2]
    assert not list(tmp_path.iterdir())


def test_closing_from_another_thread_ends_a_push_that_waits_for_the_server(model, connect):
    server, loaded = FakeVllm(model), threading.Event()
    sampler = connect(server)
    server.load = lambda folder: (sampler.close(), loaded.wait(60))
    with pytest.raises(ReplayError, match="closed"):
        sampler.push(model, 1)
    loaded.set()


def test_a_folder_that_cannot_be_written_is_named(model, connect, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ReplayError, match=r"Cannot write weights.*sampler.server.weights_dir"):
        connect(FakeVllm(model), server={"weights_dir": tmp_path / "file"}).push(model, 1)


def test_a_disk_that_fills_during_a_push_is_named_and_the_server_keeps_running(model, connect):
    server = FakeVllm(model)
    sampler = connect(server)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(ReplayError, match=r"Cannot write weights to .*version-1: .*File too large"):
            sampler.push(model, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not server.paused


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_pushed_files_follow_the_umask(umask, mode, model, connect, tmp_path):
    sampler = connect(FakeVllm(model, ignore_weights=True))
    previous = os.umask(umask)
    try:
        sampler.push(model, 1)
    finally:
        os.umask(previous)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("*/version-1/*")} == {mode}


# Server flags and the API key


@pytest.mark.parametrize(
    ("fake", "flags", "sampling", "named"),
    [
        (FakeVllm, {"routes": False}, None, "--enable-return-routed-experts"),
        (FakeSglang, {"routes": False}, None, "--enable-return-routed-experts"),
        (FakeVllm, {"dev_mode": False}, None, "VLLM_SERVER_DEV_MODE=1"),
        (FakeVllm, {"masks": False, "logprobs_mode": "raw_logits"}, None, "--logprobs-mode processed_logprobs"),
        (FakeVllm, {"masks": False, "logprobs_mode": "processed_logits"}, None, "--logprobs-mode processed_logprobs"),
        (FakeVllm, {"masks": False, "logprobs_mode": "raw_logprobs"}, Sampling(0.7), "--logprobs-mode processed"),
        (FakeVllm, {"masks": False}, Sampling(top_k=5), "Start it with --return-sampling-mask"),
        (FakeVllm, {}, Sampling(), "--return-sampling-mask, so it needs a top_k"),
        (FakeVllm, {}, Sampling(0.001, top_k=5), "at least 0.01"),
        (FakeSglang, {}, Sampling(top_p=0.9), "only when top_k is set"),
        (FakeSglang, {}, Sampling(top_k=100), "--sampling-mask-max-tokens"),
    ],
)
def test_a_missing_flag_is_named(fake, flags, sampling, named, model, connect):
    server = fake(model, **flags)
    if sampling is None:
        with pytest.raises(ReplayError, match=named):
            connect(server)
    else:
        sampler = connect(server)
        with pytest.raises(ReplayError, match=named):
            sampler.generate(requests(sampling))


def test_vllm_flags_that_show_only_in_a_status_are_named(model, connect):
    server = FakeVllm(model)
    with pytest.raises(ReplayError, match="--max-logprobs 50"):
        connect(server, top_logprobs=50)
    server.replies[server.generate_path] = (403, {"error": "Forbidden"})
    with pytest.raises(ReplayError, match="--enable-scale-out"):
        connect(server)


def test_raw_logprobs_will_do_when_nothing_changes_the_distribution(model, connect):
    sampler = connect(FakeVllm(model, masks=False, logprobs_mode="raw_logprobs"))
    assert gap(model, sampler.generate(requests(Sampling(), max_new_tokens=2))) < 1e-4


@both
def test_the_api_key_is_sent_and_never_shown(fake, model, connect, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    server, shown = fake(model, api_key=KEY), []
    for wrong in (f"{KEY}-expired", f"{KEY}\n{KEY}"):
        monkeypatch.setenv("SAMPLER_API_KEY", wrong)
        with pytest.raises(ReplayError, match=r"\$SAMPLER_API_KEY") as caught:
            connect(server)
        shown += traceback.format_exception(caught.value)
    monkeypatch.setenv("SAMPLER_API_KEY", f"{KEY}\n")
    (experience,) = connect(server).generate(ONE)
    assert KEY not in "".join([*shown, caplog.text, *capfd.readouterr(), repr(vars(experience))])


@pytest.mark.parametrize(("fake", "flags"), [(FakeVllm, {"dev_mode": False}), (FakeSglang, {"admin_key": None})])
def test_a_sampler_that_never_pushes_needs_no_control_of_the_server(fake, flags, model):
    with fake(model, **flags) as server, attach(SamplerConfig(server={"url": server.url}), model, [2]) as sampler:
        samples = sampler.generate(ONE)
    assert gap(model, samples) < 1e-4 and samples[0].weight_versions[0].version == "default"


def test_sglangs_two_keys_go_each_to_its_own_endpoints(model, connect, monkeypatch):
    monkeypatch.setenv("SAMPLER_API_KEY", KEY)
    sampler = connect(FakeSglang(model, api_key=KEY))
    sampler.push(model, 1)
    assert None not in sampler.generate(ONE)
    connect(FakeSglang(model, admin_key=KEY), server={"admin_key_env": "UNSET"}).push(model, 1)
    for admin_key in (None, "another"):
        with pytest.raises(ReplayError, match=r"--admin-api-key, and put that key in \$SAMPLER_ADMIN_KEY"):
            connect(FakeSglang(model, admin_key=admin_key))


@pytest.mark.parametrize("deterministic", [False, True])
def test_sglang_gets_seeds_only_where_they_cost_no_speed(deterministic, model, connect):
    server = FakeSglang(model, sampling_backend="flashinfer", enable_deterministic_inference=deterministic)
    connect(server).generate(ONE)
    assert ("sampling_seed" in server.calls[-1][1]["sampling_params"]) == deterministic


def test_the_sglang_stand_in_sends_no_field_that_a_real_one_lacks(model):
    with FakeSglang(model) as server:
        for name in ("generate_mask_support", "generate_top_logprobs"):
            real = sglang_captures()[name]
            request = real["request"] | {"input_ids": [5, 6], "routed_experts_start_len": 0}
            request["sampling_params"] |= {"stop_token_ids": [2], "max_new_tokens": 2}
            _, imitation = server.answer("/generate", request, None)
            assert set(imitation) <= set(real["response"])
            assert set(imitation["meta_info"]) <= set(real["response"]["meta_info"])


@pytest.mark.parametrize("url", ["http://127.0.0.1:1,localhost", "http://127.0.0.1:1, http://127.0.0.1:1/v1"])
def test_several_urls_must_each_be_one_and_differ(url):
    assert SamplerConfig(server={"url": ["http://a:1/", "http://b/v1"]}).server.urls == ["http://a:1", "http://b"]
    with pytest.raises(ValidationError):
        SamplerConfig(server={"url": url})


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://127.0.0.1", "http://user:secret@127.0.0.1"])
def test_a_url_needs_a_scheme_and_may_not_carry_credentials_into_the_saved_config(url):
    with pytest.raises(ValidationError):
        SamplerConfig(server={"url": url})
