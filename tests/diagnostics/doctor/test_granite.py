"""Each cause planted in real vLLM rollouts, and the captures in which a real server had the fault."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import replay
from replay.diagnostics import doctor
from replay.scoring import head_inputs
from tests.diagnostics.doctor.planting import causes, changed, random_rows, with_rows
from tests.models import GRANITE, GRANITE_ROLLOUTS
from tests.rollouts.captures import capture

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def group():
    """One prompt's four samples are enough to decide every cause."""
    return replay.load(GRANITE_ROLLOUTS)[:4]


def captured(name, **left_out):
    request, response = capture(name)
    if left_out:
        request["sampling_params"] |= left_out
    return replay.decode(response, request=request)


def test_the_untouched_rollouts_are_healthy_and_every_remedy_helps(model):
    diagnosis = doctor(model, GRANITE_ROLLOUTS, fp32=True)
    k1, k3 = ({each.name: getattr(each, name).value for each in diagnosis.remedies} for name in ("k1", "k3"))
    assert (diagnosis.verdict, diagnosis.scored_tokens, diagnosis.logprob_kind) == ("healthy", 2761, "processed")
    assert k1["both"] < 0.003 < 0.02 < k1["nothing"]
    assert k3["fp32"] < k3["both"] < k3["routes"] < k3["nothing"]


@pytest.mark.parametrize("declared", [0.7, 1.15])
def test_a_wrong_temperature_is_fitted(model, group, declared):
    diagnosis = doctor(model, changed(group, sampling=lambda each: replace(each, temperature=declared)))
    assert causes(diagnosis) == ["temperature"]
    assert diagnosis.findings[0].details["temperature"] == pytest.approx(1.0, abs=0.03)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"support": None}, []),
        ({"support": None, "sampling": replay.Sampling()}, ["hidden_truncation"]),
        ({"logprobs": lambda each: each.roll(1)}, ["logprobs_shifted"]),
        ({"logprobs": lambda each: each.roll(-1)}, ["logprobs_shifted"]),
        ({"routed_experts": lambda each: each.roll(-1, 0)}, ["routes_shifted"]),
        ({"routed_experts": lambda each: each[:, [*range(10), 11, 10, *range(12, 24)]]}, ["routes_layer_order"]),
    ],
)
def test_a_spoilt_record_is_named(model, group, fields, expected):
    assert causes(doctor(model, changed(group, **fields))) == expected


def test_raw_logprobs_and_a_penalty_are_named(model, group):
    logits = head_inputs(model, replay.collate(group)).head.logits().split([len(each.logprobs) for each in group])
    raw, penalised = [], []
    for each, rows in zip(group, logits, strict=True):
        completion = each.tokens[each.prompt_length :]
        raw.append(replace(each, logprobs=replay.token_logprobs(rows.bfloat16(), completion).logprobs))
        for index, row in enumerate(rows):
            seen = each.tokens[: each.prompt_length + index].unique()
            row[seen] = torch.where(row[seen] > 0, row[seen] / 1.05, row[seen] * 1.05)
        logprobs = replay.token_logprobs(rows.bfloat16(), completion, support=each.support).logprobs
        penalised.append(replace(each, logprobs=logprobs))
    assert causes(doctor(model, raw)) == ["raw_logprobs"]
    assert causes(doctor(model, penalised)) == ["penalty"]


def test_a_block_of_random_routes_is_located(model, group):
    diagnosis = doctor(model, with_rows(group, 2, 16, random_rows(16, 24, 8, 32)))
    assert causes(diagnosis) == ["routes_span"]
    assert diagnosis.findings[0].details["spans"] == [{"sample": group[2].origin, "start": 16, "end": 32}]


def test_a_block_of_routes_from_other_weights_is_located(model):
    other = captured("weights/4_reloaded_cache_reset")[0].routed_experts
    diagnosis = doctor(model, with_rows(captured("weights/1_before"), 0, 32, other[32:64]))
    assert causes(diagnosis) == ["routes_span"]
    (span,) = diagnosis.findings[0].details["spans"]
    assert (span["start"], span["end"]) == pytest.approx((32, 64), abs=4)


@pytest.mark.parametrize(
    ("name", "left_out", "expected"),
    [
        ("raw/generate_t0.7_trunc", {}, ["raw_logprobs"]),
        ("raw/generate_t0.7_notrunc", {}, ["raw_logprobs"]),
        ("raw/completions_t0.7_trunc", {}, ["raw_logprobs"]),
        ("processed/generate_t0.7_trunc", {}, []),
        ("mask/generate_repetition_penalty", {}, []),
        ("mask/generate_repetition_penalty", {"repetition_penalty": 1.0}, ["penalty"]),
        ("weights/1_before", {}, []),
        ("weights/4_reloaded_cache_reset", {}, ["weights_differ"]),
    ],
)
def test_real_captures(model, name, left_out, expected):
    diagnosis = doctor(model, captured(name, **left_out))
    assert causes(diagnosis) == expected


def stopped_early(model, samples):
    diagnosis = doctor(model, samples, stop_early=True)
    return causes(diagnosis), len(diagnosis.samples) <= len(samples) // 2


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, []),
        ({"sampling": lambda each: replace(each, temperature=1.15)}, ["temperature"]),
        ({"logprobs": lambda each: each.roll(1)}, ["logprobs_shifted"]),
        ({"routed_experts": lambda each: each.roll(-1, 0)}, ["routes_shifted"]),
        ({"routed_experts": lambda each: each[:, [*range(10), 11, 10, *range(12, 24)]]}, ["routes_layer_order"]),
    ],
)
def test_a_first_look_settles_what_all_samples_share(model, fields, expected):
    assert stopped_early(model, changed(replay.load(GRANITE_ROLLOUTS), **fields)) == (expected, True)


def test_a_first_look_goes_on_while_a_hidden_truncation_is_a_close_call(model):
    samples = changed(replay.load(GRANITE_ROLLOUTS), support=None, sampling=replay.Sampling())
    assert stopped_early(model, samples) == (["hidden_truncation"], False)


def test_a_first_look_goes_on_when_one_sample_of_64_has_a_block_of_random_routes(model):
    samples = with_rows(list(replay.load(GRANITE_ROLLOUTS)), 41, 16, random_rows(16, 24, 8, 32))
    assert stopped_early(model, samples) == (["routes_span"], False)


def test_other_weights_are_named(model, group):
    """Last, because it spoils the model."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.model.layers:
        for weight in layer.self_attn.parameters():
            weight.data = weight + (0.05 * weight.std() * torch.randn(weight.shape, generator=generator)).to(weight)
    assert causes(doctor(model, group)) == ["weights_differ"]
    assert stopped_early(model, replay.load(GRANITE_ROLLOUTS)) == (["weights_differ"], True)
