"""Stopping early gives the findings of the whole examination."""

from dataclasses import replace

import pytest

import replay
from replay.diagnostics.causes import examination
from tests.diagnostics.doctor.planting import causes, changed, moe, perturbed, random_rows, rollouts, with_rows

SIZE = (64, 12, 24)
HOT = replay.Sampling(1.3)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return moe(layers=3)


@pytest.fixture(scope="module")
def healthy(model):
    return rollouts(model, size=SIZE)


def drawn(actual, **options):
    return lambda model, _: rollouts(model, actual, size=SIZE, **options)


def spoilt(**fields):
    return lambda _, healthy: changed(healthy, **fields)


def one_declared_cold(_, healthy):
    return [
        replace(each, sampling=replay.Sampling(0.4)) if number == 37 else each for number, each in enumerate(healthy)
    ]


def half_secretly_hot(model, healthy):
    return healthy[:32] + rollouts(model, HOT, declared=replay.Sampling(), size=(32, 12, 24), seed=1)


CASES = [
    (spoilt(), [], True),
    (spoilt(sampling=HOT), ["temperature"], True),
    (one_declared_cold, ["temperature"], False),
    (lambda _, healthy: with_rows(healthy, 41, 0, random_rows(24, 3, 2, 8)), ["routes_span"], False),
    pytest.param(half_secretly_hot, ["temperature"], False, marks=slow),
    pytest.param(spoilt(logprobs=lambda each: each.roll(1)), ["logprobs_shifted"], True, marks=slow),
    pytest.param(spoilt(routed_experts=lambda each: each.roll(1, 0)), ["routes_shifted"], True, marks=slow),
    pytest.param(spoilt(routed_experts=lambda each: each.flip(1)), ["routes_layer_order"], True, marks=slow),
    pytest.param(drawn(replay.Sampling(0.7), reports="raw"), ["raw_logprobs"], True, marks=slow),
    pytest.param(drawn(replay.Sampling(top_k=8), declared=replay.Sampling()), ["hidden_truncation"], True, marks=slow),
    pytest.param(
        drawn(replay.Sampling(repetition_penalty=1.3), declared=replay.Sampling()), ["penalty"], True, marks=slow
    ),
    pytest.param(lambda model, _: rollouts(perturbed(model, 0.2), size=SIZE), ["weights_differ"], True, marks=slow),
]


@pytest.mark.parametrize(("plant", "expected", "stops"), CASES)
def test_it_stops_only_where_the_rest_would_say_the_same(model, healthy, monkeypatch, plant, expected, stops):
    monkeypatch.setattr(examination, "_LARGE_MODEL", 0)
    samples = plant(model, healthy)
    early, whole = (replay.doctor(model, samples, stop_early=each) for each in (True, False))
    assert causes(early) == causes(whole) == expected
    assert (len(early.samples) < 64) == any("Stopped after" in note for note in early.notes) == stops
    assert len(whole.samples) == 64
