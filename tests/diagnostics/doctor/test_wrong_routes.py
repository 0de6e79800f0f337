"""Wrong routes are found in any layer, sample or stretch, and nothing else takes the blame for them, or gives it."""

from dataclasses import replace
from functools import cache

import pytest
import torch

import replay
from replay.diagnostics import doctor
from replay.diagnostics.routes import compare_routes, find_wrong_routes
from tests.diagnostics.doctor.planting import (
    causes,
    changed,
    moe,
    perturbed,
    quantised,
    random_rows,
    rollouts,
    with_foreign_routes,
)
from tests.rollouts.captures import capture

slow = pytest.mark.slow
SIZE = (8, 32, 16)
SHAPES = [
    (8, 2, 0.0),
    *(pytest.param(each, marks=slow) for each in [(4, 1, 0.0), (64, 8, 0.0), (4, 3, 0.0), (16, 4, 0.4)]),
]


@cache
def sampled(shape):
    return moe(*shape), rollouts(moe(*shape, dtype=torch.bfloat16), size=SIZE)


@pytest.fixture(params=SHAPES, ids=str)
def case(request):
    return sampled(request.param)


def blamed(diagnosis):
    """The samples and layers that the finding about routes names."""
    (details,) = [finding.details for finding in diagnosis.findings if finding.cause == "routes_span"]
    return sorted({int(span["sample"].split()[1]) for span in details["spans"]}), details["layers"]


@pytest.mark.parametrize(("samples", "layer"), [([1, 5], 0), pytest.param([3], 2, marks=slow)])
def test_one_layer_of_a_few_samples(case, samples, layer):
    model, honest = case
    diagnosis = doctor(model, with_foreign_routes(honest, samples, layer))
    assert (causes(diagnosis), blamed(diagnosis)) == (["routes_span"], (samples, [layer]))


@slow
def test_a_stretch_of_one_layer():
    model, honest = sampled((8, 2, 0.0))
    (finding,) = doctor(model, with_foreign_routes(honest, [4], 1, slice(8, 32))).findings
    near = {"start": pytest.approx(8, abs=3), "end": pytest.approx(32, abs=3)}
    assert finding.details["spans"] == [{"sample": "sample 4", "layers": [1], **near}]


def test_a_random_last_layer_is_no_layer_order(case):
    model, honest = case
    noise = random_rows(47, 1, model.config.num_experts_per_tok, model.config.num_experts)
    diagnosis = doctor(model, changed(honest, routed_experts=lambda each: torch.cat([each[:, :-1], noise], dim=1)))
    assert (causes(diagnosis), blamed(diagnosis)) == (["routes_span"], (list(range(8)), [5]))


@slow
def test_an_order_is_a_permutation_even_where_a_layer_was_lost(case):
    model, honest = case
    diagnosis = doctor(model, changed(honest, routed_experts=lambda each: each[:, [0, 0, 1, 2, 3, 4]]))
    assert "weights_differ" not in causes(diagnosis)
    (order,) = [finding.details["order"] for finding in diagnosis.findings if finding.cause == "routes_layer_order"]
    assert order == [0, 2, 3, 4, 5, 1]


@pytest.mark.parametrize("size", [3.0, pytest.param(0.3, marks=slow)])
def test_other_weights_are_not_taken_for_wrong_routes(case, size):
    model, honest = case
    assert causes(doctor(perturbed(model, size), honest)) == ["weights_differ"]


@slow
def test_other_weights_in_two_samples_are_not_taken_for_wrong_routes(case):
    model, honest = case
    diagnosis = doctor(model, honest + rollouts(perturbed(model, 3.0), size=(2, 32, 16), seed=1))
    assert causes(diagnosis) == ["weights_differ"]
    assert diagnosis.findings[0].details["samples"] == ["sample 8", "sample 9"]


@slow
@pytest.mark.parametrize("bits", [6, 4])
def test_a_quantised_sampler_hides_no_wrong_layer_and_invents_none(case, bits):
    model, _ = case
    coarse = rollouts(quantised(model, bits), size=SIZE)
    assert causes(doctor(model, coarse)) == ["weights_differ"]
    diagnosis = doctor(model, with_foreign_routes(coarse, range(8), 0))
    assert (causes(diagnosis), blamed(diagnosis)[1]) == (["routes_span", "weights_differ"], [0])


def test_too_few_wrong_routes_to_locate_are_named_by_the_logprobs():
    model = moe()
    diagnosis = doctor(model, with_foreign_routes(rollouts(model, size=(4, 4, 24)), range(4), 0, slice(3, None, 5)))
    assert causes(diagnosis) == ["routes_span"]
    assert "fit the model's own routes" in diagnosis.findings[0].evidence


def test_evidence_that_falls_short_is_reported_as_undecided():
    model, honest = sampled((8, 2, 0.0))
    # The last layer's routes in the prompt move no logprob.
    diagnosis = doctor(model, with_foreign_routes(honest, [0], 5, slice(4, 10)))
    assert (diagnosis.verdict, "of sample 0 in layer 5" in diagnosis.undecided[0]) == ("too_few_tokens", True)


def test_one_tie_that_a_loop_repeats_is_no_evidence():
    model = moe(4, 1)
    (looping,) = changed(
        rollouts(model, size=(1, 200, 2)), tokens=lambda each: each.index_fill(0, torch.arange(200), 7)
    )
    with torch.no_grad():
        scores = replay.score(model, replay.collate([looping]), routes=False)
    routes = scores.routes[0, :201].clone()
    routes[:199, 5] = (routes[:199, 5] + 1) % 4
    tied = changed([looping], routed_experts=routes, logprobs=scores.logprobs[0])
    assert "routes_span" not in causes(doctor(model, rollouts(model, size=(2, 8, 16)) + tied))


def test_real_routes_of_slightly_older_weights_are_located_among_rounding():
    """Granite before and after a weight push: the stale rows miss 4% of their experts, and rounding 0.6%."""
    (fresh,), (older,) = (
        replay.decode(response, request=request)
        for request, response in map(capture, ("weights/1_before", "weights/4_reloaded_cache_reset"))
    )
    routes, own = fresh.routed_experts.clone(), fresh.routed_experts.clone()
    routes[32:64] = older.routed_experts[32:64]
    own[..., 0][torch.rand(own.shape[:2], generator=torch.Generator().manual_seed(0)) < 0.045] = 32
    everywhere = torch.ones(own.shape[:2], dtype=torch.bool)
    assert find_wrong_routes({0: compare_routes(fresh, own, everywhere)}) == []
    (span,) = find_wrong_routes({0: compare_routes(replace(fresh, routed_experts=routes), own, everywhere)})
    assert (span.start, span.end) == pytest.approx((32, 64), abs=4)
    assert span.is_proven and span.is_local and not span.is_unrelated
