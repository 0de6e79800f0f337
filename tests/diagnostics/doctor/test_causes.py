"""Each cause, planted in a tiny model's rollouts, is named with no other beside it."""

from functools import cache

import pytest
import torch

from replay import Sampling
from replay.diagnostics import doctor
from tests.diagnostics.doctor.planting import NEUTRAL, causes, changed, perturbed, random_rows, rollouts, with_rows
from tests.models import tiny_model

slow = pytest.mark.slow
TOP_8 = Sampling(0.8, top_k=8)


class Pair:
    """A trainer, a sampler with the same weights, and healthy rollouts with and without masks."""

    def __init__(self, family, trainer_dtype, sampler_dtype):
        self.trainer, self.sampler = (tiny_model(family, dtype=dtype) for dtype in (trainer_dtype, sampler_dtype))
        self.masked, self.plain = self.sample(TOP_8, masks=True), self.sample()

    def sample(self, *args, **options):
        return rollouts(self.sampler, *args, **options)

    def finding(self, experiences, cause):
        diagnosis = doctor(self.trainer, experiences)
        assert causes(diagnosis) == [cause]
        return diagnosis.findings[0]


@pytest.fixture(
    params=[
        ("qwen3_moe", torch.float32, torch.bfloat16),
        pytest.param(("mixtral", torch.float32, torch.float32), marks=slow),
        pytest.param(("olmoe", torch.bfloat16, torch.bfloat16), marks=slow),
    ],
    ids=lambda param: param[0],
)
def pair(request):
    return cached_pair(*request.param)


cached_pair = cache(Pair)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"routed_experts": None},
        {"support": None, "logprob_kind": None},
        pytest.param({"logprobs": lambda each: each.bfloat16().float()}, marks=slow),
    ],
    ids=["replayed", "no routes", "no masks or label", "bf16 logprobs"],
)
def test_healthy_rollouts_get_no_finding(pair, fields):
    diagnosis = doctor(pair.trainer, changed(pair.masked, **fields))
    assert (diagnosis.verdict, diagnosis.logprob_kind) == ("healthy", "processed")


def test_a_few_tokens_are_too_few_to_tell(pair):
    diagnosis = doctor(pair.trainer, [pair.masked[0].truncate(pair.masked[0].prompt_length + 5)])
    assert (diagnosis.verdict, diagnosis.findings) == ("too_few_tokens", ())
    assert diagnosis.remedies[0].k1.low is None


@pytest.mark.parametrize("declared", [1.0, pytest.param(0.5, marks=slow), 0.75])
def test_a_wrong_temperature_is_fitted(pair, declared):
    finding = pair.finding(changed(pair.masked, sampling=Sampling(declared, top_k=8)), "temperature")
    assert finding.details["temperature"] == pytest.approx(0.8, abs=0.01)


def test_logprobs_divided_in_place_of_logits(pair):
    finding = pair.finding(changed(pair.plain, logprobs=lambda each: each / 0.6), "temperature")
    assert finding.details["logprob_divisor"] == pytest.approx(0.6, abs=0.01)


def test_the_draws_tell_raw_logprobs_from_a_temperature_that_was_ignored(pair):
    raw = [
        each
        for seed, temperature in enumerate((0.5, 1.0, 1.3))
        for each in pair.sample(Sampling(temperature), reports="raw", size=(4, 8, 16), seed=seed)
    ]
    assert "temperature" in pair.finding(raw, "raw_logprobs").evidence
    ignored = pair.finding(changed(pair.plain, sampling=Sampling(0.5)), "temperature")
    assert ignored.details["temperature"] == 1.0


@pytest.mark.parametrize("kind", ["raw", pytest.param("tempered", marks=slow)])
def test_an_unlabelled_kind_is_identified_and_a_right_label_is_no_finding(pair, kind):
    experiences = pair.sample(Sampling(0.7, top_p=0.9), reports=kind)
    diagnosis = doctor(pair.trainer, changed(experiences, logprob_kind=None))
    assert (causes(diagnosis), diagnosis.logprob_kind) == (["raw_logprobs"], kind)
    assert doctor(pair.trainer, changed(experiences, logprob_kind=kind)).verdict == "healthy"


@slow
def test_processed_logprobs_labelled_raw(pair):
    assert 'logprob_kind="processed"' in pair.finding(changed(pair.masked, logprob_kind="raw"), "temperature").fix


@pytest.mark.parametrize(
    ("cause", "setting"),
    [
        ("hidden_truncation", {"top_k": 20}),
        ("hidden_truncation", {"top_p": 0.9}),
        pytest.param("hidden_truncation", {"min_p": 0.1}, marks=slow),
        ("penalty", {"repetition_penalty": 1.2}),
        pytest.param("penalty", {"presence_penalty": 0.5}, marks=slow),
        pytest.param("penalty", {"frequency_penalty": 0.4}, marks=slow),
    ],
    ids=str,
)
def test_a_hidden_setting_is_fitted(pair, cause, setting):
    finding = pair.finding(pair.sample(Sampling(**setting), declared=NEUTRAL), cause)
    assert finding.details == pytest.approx(setting, rel=0.05)


def test_truncation_hidden_behind_raw_logprobs_shows_in_the_draws(pair):
    finding = pair.finding(pair.sample(Sampling(top_k=20), declared=NEUTRAL, reports="raw"), "hidden_truncation")
    assert finding.details["top_k"] == pytest.approx(20, abs=2)


@slow
def test_a_whole_generation_config_is_taken_apart(pair):
    actual = Sampling(0.7, top_k=20, top_p=0.8, repetition_penalty=1.1)
    diagnosis = doctor(pair.trainer, pair.sample(actual, declared=NEUTRAL))
    assert causes(diagnosis) == ["hidden_truncation", "penalty", "temperature"]


def test_shifted_logprobs(pair):
    early = changed(pair.masked, logprobs=lambda each: each.roll(-1))
    assert pair.finding(early, "logprobs_shifted").details == {"shift": -1}
    late_in_one = changed(pair.plain[:1], logprobs=lambda each: each.roll(1)) + pair.plain[1:]
    finding = pair.finding(late_in_one, "logprobs_shifted")
    assert finding.details == {"shift": 1}
    assert "1 of 8 sequences: sample 0" in finding.evidence


@pytest.mark.parametrize(("shift", "start"), [(1, 0), pytest.param(-2, 0, marks=slow), (-1, 18)])
def test_shifted_routes(pair, shift, start):
    shifted = changed(pair.masked, routed_experts=lambda each: torch.cat([each[:start], each.roll(shift, 0)[start:]]))
    assert pair.finding(shifted, "routes_shifted").details == pytest.approx({"shift": shift, "start": start}, abs=1.5)


@pytest.mark.parametrize("order", [[0, 2, 1], pytest.param([1, 2, 0], marks=slow)])
def test_layers_out_of_order_come_with_the_index_that_repairs_them(pair, order):
    finding = pair.finding(changed(pair.masked, routed_experts=lambda each: each[:, order]), "routes_layer_order")
    assert [order[source] for source in finding.details["order"]] == [0, 1, 2]


def test_routes_on_a_dense_layer_are_a_layer_order():
    model = tiny_model("deepseek_v3")
    moe_first = changed(rollouts(model, size=(2, 20, 16)), routed_experts=lambda each: each.clamp(min=0).roll(-1, 1))
    (finding,) = doctor(model, moe_first).findings
    assert (finding.cause, finding.details["order"][1:]) == ("routes_layer_order", [0, 1])


@pytest.mark.parametrize("start", [3, pytest.param(0, marks=slow), 19])
def test_a_block_of_random_routes_is_located(pair, start):
    finding = pair.finding(with_rows(pair.masked, 5, start, random_rows(16, 3, 2, 8)), "routes_span")
    (span,) = finding.details["spans"]
    assert span == {"sample": "sample 5", "start": pytest.approx(start, abs=1), "end": pytest.approx(start + 16, abs=1)}


@slow
def test_one_stale_row_many_times(pair):
    pair.finding(with_rows(pair.masked, 1, 4, pair.masked[1].routed_experts[2].expand(16, -1, -1)), "routes_span")


def test_relocated_expert_ids(pair):
    finding = pair.finding(changed(pair.masked, routed_experts=lambda each: (each + 3) % 8), "routes_span")
    assert finding.details["layers"] == [0, 1, 2]


@pytest.mark.parametrize("size", [0.02, pytest.param(0.2, marks=slow), 3.0])
def test_other_weights_and_no_setting_takes_the_blame(pair, size):
    pair.finding(rollouts(perturbed(pair.sampler, size), TOP_8, masks=True), "weights_differ")


@slow
def test_other_weights_in_part_of_a_file(pair):
    stale = rollouts(perturbed(pair.sampler, 0.2), TOP_8, masks=True, seed=1)[:2]
    finding = pair.finding(pair.masked + stale, "weights_differ")
    assert finding.details["samples"] == ["sample 8", "sample 9"]


def test_faults_in_routes_and_logprobs_are_both_named(pair):
    both = changed(pair.masked, routed_experts=lambda each: each.flip(1).roll(1, 0), sampling=Sampling(1.0, top_k=8))
    assert causes(doctor(pair.trainer, both)) == ["routes_layer_order", "routes_shifted", "temperature"]
