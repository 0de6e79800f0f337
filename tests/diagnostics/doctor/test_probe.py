import copy
import json

import pytest
import torch

import replay
from replay import ReplayError
from replay.diagnostics.probe import probe_server
from replay.samplers import connection
from tests.diagnostics.doctor.planting import causes, moe, perturbed, quantised, rollouts
from tests.models import tiny_model
from tests.samplers.servers import FakeSglang, FakeVllm

READING = {"/model_info", "/server_info", "/v1/models", "/generate", "/inference/v1/generate"}


@pytest.fixture(scope="module")
def model():
    return moe(layers=4)


@pytest.fixture(autouse=True)
def no_pause_between_attempts(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_DELAY", 0.0)


def probed(model, server, max_tokens=400, **options):
    with server:
        server.context_length = 256
        return probe_server(model, server.url, max_tokens=max_tokens, **options)


def spoilt(model, part):
    other = copy.deepcopy(model)
    module = other.model.get_submodule(part)
    module.load_state_dict(perturbed(module, 0.7).state_dict())
    return other


@pytest.mark.parametrize("engine", [FakeVllm, FakeSglang])
def test_a_server_that_only_rounds_is_healthy_and_is_left_as_it_was(model, engine):
    server = engine(copy.deepcopy(model).bfloat16().float())
    diagnosis = probed(model, server)
    assert (diagnosis.verdict, diagnosis.server.first_layer) == ("healthy", None)
    assert [remedy.name for remedy in diagnosis.remedies][:4] == ["nothing", "support", "routes", "both"]
    assert {path for path, _ in server.calls} <= READING
    result = json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))
    assert result == diagnosis.to_dict() and [each["layer"] for each in result["server"]["layers"]] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("part", "layer"),
    [
        ("layers.2.mlp.gate", 2),
        ("layers.1.mlp.experts", 2),  # Its own router comes before them.
        pytest.param("layers.1.self_attn", 1, marks=pytest.mark.slow),
    ],
)
def test_the_first_layer_whose_routes_part_is_named(model, part, layer):
    diagnosis = probed(model, FakeSglang(spoilt(model, part)))
    assert diagnosis.findings[0].cause == "routes_part"
    assert diagnosis.findings[0].details == {"layer": layer, "earliest_layer": layer}
    assert f"at layer {layer}." in str(diagnosis)
    assert [each.missed > 0 for each in diagnosis.server.layers[: layer + 1]] == [False] * layer + [True]


@pytest.mark.slow
def test_layers_are_numbered_with_the_dense_ones():
    model = moe(layers=4, mlp_only_layers=[0, 2])
    found = probed(model, FakeVllm(spoilt(model, "layers.2.mlp"))).server
    assert ([each.layer for each in found.layers], found.first_layer) == ([1, 3], 3)


@pytest.mark.slow
@pytest.mark.parametrize(("experts", "top_k", "skew"), [(8, 1, 0), (64, 8, 0), (128, 8, 1), (16, 2, 2)])
def test_a_bf16_server_is_not_blamed_whatever_the_router(experts, top_k, skew):
    model = moe(experts, top_k, skew)
    with FakeSglang(copy.deepcopy(model).bfloat16(), context_length=256) as server:
        found = probe_server(model, server.url, max_tokens=1024).server
    assert found.first_layer is None and any(each.missed for each in found.layers)


@pytest.mark.slow
def test_what_a_server_hides_still_shows_in_its_samples(model):
    diagnosis = probed(model, FakeVllm(quantised(model, 3), dev_mode=False))
    assert causes(diagnosis) == ["routes_part", "weights_differ"]
    assert not any(each.is_reported for each in diagnosis.server.settings)
    assert "VLLM_SERVER_DEV_MODE=1" in diagnosis.notes[0]


def test_a_reported_difference_is_a_finding_and_the_servers_text_stays_text(model):
    flags = {"json_model_override_args": '{"rope_theta": 1e6}', "quantization": "fp8\x1b[2J", "model_path": "\x1b[2J"}
    diagnosis = probed(model, FakeSglang(model, **flags), max_tokens=40)
    assert causes(diagnosis) == ["quantisation_differs", "rope_differs"]
    assert "\x1b" not in str(diagnosis) and "rope.rope_theta 1000000.0 (the model: 10000.0)" in str(diagnosis)


def test_vllm_reports_rope_only_among_its_overrides(model):
    yarn = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 10000, "factor": 4.0, "beta_fast": 32}}
    diagnosis = probed(model, FakeVllm(model, hf_overrides=yarn, kv_cache_dtype="fp8"), max_tokens=40)
    assert [list(each.details) for each in diagnosis.findings] == [
        ["rope.rope_type", "rope.factor"],
        ["kv_cache_dtype"],
    ]


def test_the_prompts_of_rollouts_are_sent_once_each_with_the_given_sampling(model):
    given, server = rollouts(model, size=(4, 9, 1)), FakeSglang(model)
    diagnosis = probed(model, server, rollouts=given, sampling=replay.Sampling(0.7))
    sent = [body for path, body in server.calls if path == "/generate"]
    assert sorted(body["input_ids"] for body in sent) == sorted(each.tokens[:9].tolist() for each in given[::2])
    assert {body["sampling_params"]["temperature"] for body in sent} == {0.7}
    assert not diagnosis.findings and not any("random" in note for note in diagnosis.notes)


def test_a_dense_model_on_a_vllm_with_its_default_flags():
    dense = tiny_model("llama")
    diagnosis = probed(dense, FakeVllm(dense, masks=False, logprobs_mode="raw_logprobs"), max_tokens=100)
    assert (diagnosis.verdict, diagnosis.server.layers) == ("healthy", ())
    assert any("Supports were not checked" in note and "--return-sampling-mask" in note for note in diagnosis.notes)


def test_a_server_without_routes_is_refused_with_both_cures(model):
    with FakeSglang(model, routes=False) as server:
        with pytest.raises(ReplayError, match="--enable-return-routed-experts, or pass --no-routes"):
            probe_server(model, server.url)
        assert probe_server(model, server.url, routes=False, max_tokens=1).server.routes == "No routes were compared."


def test_a_server_that_is_down_or_fails_every_sample(model):
    with FakeSglang(model) as server:
        server.faults = [500] * 100
        with pytest.warns(replay.ReplayWarning), pytest.raises(ReplayError, match="finished none of the samples"):
            probe_server(model, server.url, max_tokens=1)
        server.is_down = True
        with pytest.raises(ReplayError, match="that --url points to it"):
            probe_server(model, server.url)


def test_an_address_is_checked_before_any_request_and_never_repeated(model):
    with FakeSglang(model) as server, FakeSglang(model) as other:
        bare = server.url.removeprefix("http://")
        for url in (bare, f"http://me:secret@{bare}", f"{server.url},{other.url}", ""):
            with pytest.raises(ReplayError, match="Write --url as") as refusal:
                probe_server(model, url)
            assert "secret" not in str(refusal.value)
        assert not server.calls


def test_the_model_is_left_as_it_was(model):
    training, state = copy.deepcopy(model).train(), torch.get_rng_state()
    probed(training, FakeSglang(model), max_tokens=1)
    assert training.training and torch.equal(torch.get_rng_state(), state)
