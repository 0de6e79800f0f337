"""Two gloo ranks against one process. All runs share one launch, since a launch costs more than they do."""

import math
import os
import signal
from dataclasses import replace

import pytest

from replay import ReplayError
from replay.distributed import rank
from tests.distributed import experts_or_shards, run_ranks
from tests.trainers.runs import ONE_SGD_STEP, STEADY_ADAM, assert_same_weights, distance, mean_id, rows, run, untimed

NORMALISED = "loss={weight: {name: truncate, normalize: true}, kl: {coef: 0.1}, load_balancing: 0.1}"
EXPERTS = experts_or_shards(2)
LAYOUTS = {"fsdp": f"{EXPERTS}, sequence: 2", "fsdp_lora": EXPERTS, "fsdp_handed_over": EXPERTS}
COMPARED = ["uneven", "one_sequence", "some_routes", "normalised", "online", "fsdp", "fsdp_lora"]


def nan_on_rank_1(tokens):
    return tokens.logprobs * (math.nan if rank() else 1)


def signal_on_rank_1(completion_ids, trainer_state):
    if rank() and trainer_state.global_step == 1:
        signal.raise_signal(signal.SIGTERM)
    return mean_id(completion_ids)


def wrong_on_rank_1(completion_ids):
    return [] if rank() else mean_id(completion_ids)


def scenarios(shop, folder):
    samples = shop.experiences
    silent = [replace(e, action_mask=[False] * e.completion_length) for e in samples[1:]]
    lonely = (*shop.with_rollouts(folder / "lonely.parquet", [samples[0], *silent]), *ONE_SGD_STEP)
    mixed = [e if e.group == 0 else replace(e, routed_experts=None) for e in samples]
    two_steps = (*ONE_SGD_STEP, "steps=2", "optimizer.lr=0.05")
    half = (*shop.online, "model.dtype=bfloat16", "check.samples=1", "optimizer.lr=1e-5")
    return {
        "uneven": (*shop.recorded, *two_steps, "batch={micro_tokens: 20, minibatches: 2}"),
        "one_sequence": lonely,
        "some_routes": (*shop.with_rollouts(folder / "mixed.parquet", mixed), *ONE_SGD_STEP),
        "normalised": (*shop.recorded, *two_steps, NORMALISED, "batch.micro_tokens=20"),
        "online": (*shop.online, *two_steps, "check.samples=1", "checkpoint.rollouts_every=1"),
        "fsdp": (*shop.recorded, *ONE_SGD_STEP, NORMALISED, "batch.micro_tokens=20"),
        "fsdp_lora": (*shop.recorded, *two_steps, "model.lora.rank=4", "loss.kl.coef=0.1"),
        "fsdp_straight": (*half, "steps=2"),
        "fsdp_resumed": (*half, "steps=1"),
        "fsdp_resumed again": (*half, "steps=2", "resume=true"),
        "fsdp_handed_over": (*shop.recorded, "steps=1", STEADY_ADAM),
        "fsdp_check": (*shop.online, "check={samples: 1, max_gap: 1e-12}"),
        "nan": (*shop.recorded, "steps=1", f"loss.objective={__name__}:nan_on_rank_1"),
        "signal": (*shop.online, f"reward.functions=[{__name__}:signal_on_rank_1]"),
        "error_ahead": (*shop.online, f"reward.functions=[{__name__}:wrong_on_rank_1]", "sampler.max_staleness=2"),
        "error": (*shop.online, f"reward.functions=[{__name__}:wrong_on_rank_1]"),
    }


def run_all(_, folder, plans):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    outcomes = {}
    for name, settings in plans.items():
        layout = LAYOUTS.get(name, "shard: true" if name.startswith("fsdp") else "")
        try:
            outcomes[name] = run(folder / name.split()[0], *settings, f"parallel={{{layout}}}")
        except ReplayError as error:
            outcomes[name] = str(error)
    return outcomes


@pytest.fixture(scope="module")
def launched(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    plans = scenarios(shop, folder)
    outcomes = run_ranks(run_all, folder, plans)
    failed = [name for name in plans if isinstance(outcomes[0][name], str)]
    assert failed == ["fsdp_check", "error_ahead", "error"], outcomes[0]
    return folder, plans, outcomes


@pytest.mark.parametrize("name", COMPARED)
def test_two_ranks_give_the_weights_and_metrics_of_one(launched, tmp_path, name):
    folder, plans, _ = launched
    run(tmp_path, *plans[name])
    assert_same_weights(folder / name, tmp_path, atol=3e-6)
    for shared, alone in zip(rows(folder / name), rows(tmp_path), strict=True):
        assert untimed(shared) == pytest.approx(untimed(alone), rel=1e-3, abs=1e-5)
        assert alone["train/grad_norm"] > 0.01


def test_a_sharded_run_resumes_exactly_and_saves_its_fp32_weights(launched, shop):
    folder = launched[0]
    assert_same_weights(folder / "fsdp_resumed", folder / "fsdp_straight")
    assert 0 < distance(folder / "fsdp_straight", shop.folder) < 3e-5


def test_a_sharded_checkpoint_resumes_in_one_process(launched, shop, tmp_path):
    run(launched[0] / "fsdp_handed_over", *shop.recorded, "steps=2", STEADY_ADAM, "resume=true")
    run(tmp_path, *shop.recorded, "steps=2", STEADY_ADAM)
    assert_same_weights(launched[0] / "fsdp_handed_over", tmp_path, atol=1e-6)


def test_one_ranks_bad_gradient_skips_the_update_on_all(launched, shop):
    assert_same_weights(launched[0] / "nan", shop.folder)
    assert rows(launched[0] / "nan")[0]["train/skipped_updates"] == 1


def test_one_ranks_signal_or_error_stops_all(launched):
    for outcomes in launched[2]:
        assert (outcomes["signal"].step, outcomes["signal"].signal) == (1, signal.SIGTERM)
        assert "disagree at policy version 0" in outcomes["fsdp_check"]
        assert "returned 0 rewards" in outcomes["error"] and "returned 0 rewards" in outcomes["error_ahead"]
