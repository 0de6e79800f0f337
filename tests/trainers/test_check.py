"""The trainer's check of routes, on a model whose experts move the logprobs too little for the gap to notice."""

import warnings
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

import replay
from replay import ReplayError, ReplayWarning
from tests.diagnostics.doctor.planting import changed, moe, perturbed, quantised, rollouts, with_foreign_routes
from tests.distributed import run_ranks
from tests.trainers.runs import rows, run
from trainers import load_config
from trainers.check import AgreementCheck, compare_replays
from trainers.parallel import Ranks

slow = pytest.mark.slow
SIZE = (8, 32, 16)
SHAPES = [
    (8, 2, 0.0),
    *(pytest.param(each, marks=slow) for each in [(4, 1, 0.0), (64, 8, 0.0), (4, 3, 0.0), (16, 4, 0.4)]),
]


def gentle(shape, **options):
    model = moe(*shape, **options)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data *= 0.25
    return model


@cache
def sampled(shape=(8, 2, 0.0)):
    return gentle(shape), rollouts(gentle(shape, dtype=torch.bfloat16), size=SIZE)


def policy_of(model):
    return SimpleNamespace(
        model=model,
        device=torch.device("cpu"),
        tokenizer=None,
        ranks=Ranks(load_config(None, []), torch.device("cpu")),
        pads=lambda: False,
        arithmetic=torch.no_grad,
        score=lambda batch, **options: replay.score(model, batch, **options),
    )


def check_of(model, *settings):
    config = load_config(None, ["model.name=tiny", "data.rollouts=recording.parquet", *settings])
    return AgreementCheck(config, policy_of(model), None)


def reviewed(check, model, experiences):
    for batch in map(replay.collate, (experiences[:3], experiences[3:])):
        check.observe(batch, replay.score(model, batch))
    return check.review()["check/wrong_route_sequences"]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=slow)])
def test_a_faultless_recording_passes_quietly(shape, bits, capsys):
    model, honest = sampled(shape)
    honest = rollouts(quantised(model, bits), size=SIZE) if bits else honest
    check = check_of(model, "check.max_gap=9")
    with warnings.catch_warnings(action="error", category=ReplayWarning):
        check.run(honest, version=0)
        assert reviewed(check, model, honest) == 0
    assert "trainer agree" in capsys.readouterr().out


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("samples", "layers", "positions", "named"),
    [
        (range(8), 0, slice(None), "in layer 0"),
        ([2], 3, slice(None), "of sample 2 in layer 3"),
        pytest.param([6], slice(None), slice(None), "of sample 6", marks=slow),
        pytest.param([1], slice(None), slice(8, 24), "of sample 1", marks=slow),
    ],
    ids=["one layer", "one layer of one sample", "one sample", "one stretch"],
)
def test_wrong_routes_stop_the_run_and_are_located(shape, samples, layers, positions, named):
    model, honest = sampled(shape)
    spoilt = with_foreign_routes(honest, samples, layers, positions)
    with pytest.raises(ReplayError, match=rf"some recorded routes are wrong\. The routes at [^.]*{named}"):
        check_of(model).run(spoilt, version=0)
    check_of(model, "replay.routes=false").run(spoilt, version=0)


@slow
def test_a_wrong_layer_stops_a_quantised_recording_too():
    model, _ = sampled()
    spoilt = with_foreign_routes(rollouts(quantised(model, 4), size=SIZE), range(8), 1)
    with pytest.raises(ReplayError, match="in layer 1 "):
        check_of(model, "check.max_gap=9").run(spoilt, version=0)


def test_a_prompt_with_the_routes_of_older_weights_gives_a_warning():
    model, honest = sampled()
    with torch.no_grad():
        stale = replay.score(perturbed(model, 0.2), replay.collate(honest[:1]), routes=False).routes[0, :32]
    spoilt = changed(honest[:1], routed_experts=lambda each: torch.cat([stale, each[32:]])) + honest[1:]
    with pytest.warns(ReplayWarning, match="of sample 0 look stale.*prefix cache"):
        check_of(model).run(spoilt, version=0)


def test_wrong_routes_that_the_check_did_not_see_are_noticed_in_training():
    model, honest = sampled()
    check = check_of(model, "check.samples=2")
    check.run(honest[:2], version=0)
    spoilt = changed(with_foreign_routes(honest, [5], 2), origin="line 9")
    with pytest.warns(ReplayWarning, match="trained on wrong routes.*of line 9 in layer 2"):
        assert reviewed(check, model, spoilt) == 1
    assert reviewed(check, model, honest) == 0


def test_the_replay_table_is_the_doctors(capsys):
    model = moe(layers=2)
    experiences = rollouts(quantised(model, 4), replay.Sampling(0.8, top_k=8), masks=True, size=(4, 4, 8))
    compare_replays(policy_of(model), experiences, 8192)
    printed = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    for row, remedy in zip(printed, replay.doctor(model, experiences).remedies[:4], strict=True):
        assert (row[0], float(row[1])) == (remedy.name, pytest.approx(remedy.k1.value, abs=1e-4))


def check_on_ranks(rank):
    model, honest = sampled()
    spoilt, check = with_foreign_routes(honest, [3], 1), check_of(model)
    check.run(honest[:1] if rank == 0 else [], version=0)
    with warnings.catch_warnings(action="ignore"):
        count = reviewed(check, model, (honest if rank == 0 else spoilt)[:6])
    with pytest.raises(ReplayError, match="of sample 3 in layer 1"):
        check.run(spoilt[rank::2], version=0)
    return count


@slow
def test_all_ranks_learn_of_one_ranks_wrong_routes():
    assert run_ranks(check_on_ranks) == [1, 1]


def test_a_run_counts_wrong_routes_outside_the_checked_samples(shop, tmp_path):
    spoilt = with_foreign_routes(rollouts(shop.model, size=SIZE), [5], 1)
    rewarded = [replace(each, group=index // 2, reward=index % 2) for index, each in enumerate(spoilt)]
    settings = (*shop.with_rollouts(tmp_path / "r.parquet", rewarded), "rollout.groups=4", "check.samples=2", "steps=1")
    with pytest.warns(ReplayWarning, match="trained on wrong routes.*in layer 1"):
        run(tmp_path / "run", *settings)
    assert rows(tmp_path / "run")[0]["check/wrong_route_sequences"] == 1
