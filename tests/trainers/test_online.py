"""Runs that sample: from the embedded sampler, and from stand-ins for the servers."""

import signal
import threading
from dataclasses import replace

import pytest
import torch

import replay
from replay import ReplayError, ReplayWarning
from replay.metrics import Metrics, describe
from tests.models import tiny_model
from tests.rollout_factory import sample_experiences
from tests.samplers.servers import FakeSglang, FakeVllm
from tests.trainers.runs import rows, run, write_lines
from trainers.check import AgreementCheck


def test_reward_rises_and_is_evaluated_on_schedule(shop, tmp_path, capsys):
    held_out = f"evaluation={{prompts: {shop.folder / 'prompts.jsonl'}, every: 4, samples: 4}}"
    larger = ("steps=6", "rollout.group_size=8", "optimizer.lr=1e-2")
    run(tmp_path, *shop.online, *larger, held_out, "check={samples: 2, summary: true}")
    logged = rows(tmp_path)
    evaluations = {row["step"]: row["eval/reward"] for row in logged if "eval/reward" in row}
    assert list(evaluations) == [0, 4, 6] and evaluations[6] > evaluations[0] + 0.1
    assert all(row["mismatch/k3"] < 1e-9 and row["check/gap"] < 1e-5 for row in logged[1:]), "each step pushed"
    assert len({frozenset(key for key in row if not key.startswith("eval/")) for row in logged[1:]}) == 1
    assert all(describe(key) for key in logged[-1] if key != "step")
    lines = capsys.readouterr().out.split("k3 removed\n")[1].splitlines()[:4]
    table = {line.split()[0]: float(line.split()[1]) for line in lines}
    assert abs(table["both"]) < 1e-4 and table["nothing"] > 0.1


def always_again(reply):
    return "more"


def test_episodes_of_several_turns_replay_exactly(shop, tmp_path):
    ends_often = tiny_model(num_hidden_layers=2)
    ends_often.generation_config.eos_token_id = list(range(2, 80))
    ends_often.save_pretrained(tmp_path / "model")
    for file in (shop.folder / "model").glob("[tc][oh]*"):
        (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    turns = (f"rollout.environment={__name__}:always_again", "rollout.max_turns=3", "data.chat=true")
    run(tmp_path / "run", *shop.online, f"model.name={tmp_path / 'model'}", *turns, "steps=1")
    [row] = rows(tmp_path / "run")
    assert row["rollout/turns"] > 2 and row["routing/replayed_share"] == 1
    assert row["mismatch/k3"] < 1e-9 and row["routing/disagreement"] == 0


def equal_on_most_prompts(completion_ids, answer):
    return [sum(ids) if int(number) > 4 else 0 for ids, number in zip(completion_ids, answer, strict=True)]


def test_groups_with_equal_rewards_are_resampled(shop, tmp_path):
    reward = f"reward.functions=[{__name__}:equal_on_most_prompts]"
    settings = (*shop.online, reward, "steps=1", "data.shuffle=false", "checkpoint.rollouts_every=1")
    run(tmp_path, *settings, "rollout.resample_rounds=20")
    [row], saved = rows(tmp_path), replay.collate(replay.load(tmp_path / "rollouts"))
    assert (row["reward/equal_groups"], row["reward/mean"]) == (1, 0), "reward is reported for the first draw"
    assert row["rollout/resampled_groups"] >= 3 and len(saved) == 9
    assert all(saved.rewards[saved.groups == group].std() > 0 for group in range(3))
    assert (replay.score(shop.model, saved).logprobs - saved.sampler_logprobs).abs().max() < 1e-4


def fails_on_first_prompt(completion_ids, answer):
    return [sum(ids) / (int(number) - 1) for ids, number in zip(completion_ids, answer, strict=True)]


def test_dropped_samples_are_counted_and_a_run_with_nothing_else_stops(shop, tmp_path):
    settings = (*shop.online, f"reward.functions=[{__name__}:fails_on_first_prompt]", "data.shuffle=false", "steps=1")
    with pytest.warns(ReplayWarning, match="ZeroDivisionError"):
        run(tmp_path / "some", *settings)
    assert (rows(tmp_path / "some")[0]["reward/dropped_samples"], rows(tmp_path / "some")[0]["train/updates"]) == (3, 1)
    with pytest.raises(ReplayError, match="nothing to learn from"):
        run(tmp_path / "all", *settings, "rollout.groups=1")


def test_staleness_stays_within_its_bound_across_a_resume(shop, tmp_path):
    stale = ("sampler.max_staleness=2", "loss.reject=[{name: stale, max_age: 1}]", "checkpoint.rollouts_every=1")
    run(tmp_path, *shop.online, *stale, "steps=3")
    run(tmp_path, *shop.online, *stale, "steps=6", "resume=true")
    saved = [replay.collate(replay.load(folder)) for folder in sorted((tmp_path / "rollouts").iterdir())]
    ages = [int(batch.staleness(step).max()) for step, batch in enumerate(saved)]
    assert ages == [0, 1, 2, 0, 1, 2]
    assert [row["train/grad_norm"] == 0 for row in rows(tmp_path)] == [age > 1 for age in ages]


@pytest.mark.parametrize(("staleness", "versions"), [(0, [0, 1, 2, 3]), (2, [0, 2])])
def test_every_push_is_checked(shop, tmp_path, monkeypatch, staleness, versions):
    checked = []
    monkeypatch.setattr(AgreementCheck, "run", lambda _, samples, version: checked.append((version, len(samples))))
    run(tmp_path, *shop.online, "steps=4", "rollout.groups=1", "check.samples=1", f"sampler.max_staleness={staleness}")
    assert checked == [(version, 1) for version in versions]


def test_the_routes_of_training_samples_are_watched_too(shop, tmp_path, monkeypatch):
    seen, reviewed = [], []
    monkeypatch.setattr(AgreementCheck, "observe", lambda _, batch, scores: seen.extend(batch.experiences))
    monkeypatch.setattr(AgreementCheck, "review", lambda _: reviewed.append(len(seen)) or Metrics())
    run(tmp_path, *shop.recorded, "steps=2", "batch.skip_idle=false")
    assert reviewed == [8, 16]


def test_a_record_past_the_limit_is_refused(shop, tmp_path):
    path = write_lines(tmp_path / "r.jsonl", [{"response": "a" * 2000}])
    with pytest.raises(ReplayError, match="max_record_bytes"):
        run(tmp_path / "run", *shop.recorded, f"data.rollouts={path}", "data.max_record_bytes=1000")


def served(shop, server):
    return (*shop.online, f"sampler.kind={server.kind}", f"sampler.server.url={server.url}", "check.samples=4")


@pytest.mark.parametrize("kind", [FakeVllm, FakeSglang])
def test_a_lora_run_agrees_with_its_server_before_and_after_a_resume(shop, tmp_path, kind):
    lora = ("model.lora.rank=4", "optimizer.lr=2e-2", "rollout.groups=1", "check.max_gap=0.05")
    with kind(shop.model) as server:
        run(tmp_path, *served(shop, server), *lora, "steps=2")
        run(tmp_path, *served(shop, server), *lora, "steps=4", "resume=true")
        moved = (server.model.state_dict()[name] - weight for name, weight in shop.model.state_dict().items())
        assert max(change.abs().max() for change in moved) > 0.05
    assert [row["step"] for row in rows(tmp_path)] == [1, 2, 3, 4]
    assert all(row["check/gap"] < 0.02 for row in rows(tmp_path))


@pytest.mark.parametrize("kind", [FakeVllm, FakeSglang])
def test_a_server_that_ignores_weights_stops_the_run_with_a_checkpoint(shop, tmp_path, kind):
    with kind(shop.model, ignore_weights=True) as server, pytest.raises(ReplayError) as raised:
        run(tmp_path, *served(shop, server), "steps=9", "check.max_gap=9", "rollout.groups=1", "optimizer.lr=2e-3")
    assert "check.max_growth" in str(raised.value) and "did not load them" in str(raised.value)
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    assert checkpoint.name == f"step-{len(rows(tmp_path)):06d}" and len(rows(tmp_path)) < 4
    assert len(replay.load(tmp_path / "failed_check")) == 4


def test_a_server_with_another_model_stops_the_run_before_its_first_step(shop, tmp_path):
    with (
        FakeVllm(tiny_model(num_hidden_layers=2, seed=1), ignore_weights=True) as server,
        pytest.raises(ReplayError, match=r"disagree at policy version 0.*check\.max_gap"),
    ):
        run(tmp_path, *served(shop, server))
    assert not rows(tmp_path) and not (tmp_path / "checkpoints").exists()


def test_a_recording_with_unrelated_routes_of_the_right_shape_is_refused(shop, tmp_path):
    def scrambled(experience):
        return replace(experience, routed_experts=torch.rand(*experience.routed_experts.shape[:2], 8).topk(2).indices)

    settings = (*shop.with_rollouts(tmp_path / "r.parquet", list(map(scrambled, shop.experiences))), "steps=1")
    with pytest.raises(ReplayError, match="would choose other experts"):
        run(tmp_path / "run", *settings, "check.max_gap=9")
    assert run(tmp_path / "run", *settings, "replay.routes=false").step == 1


def test_a_failed_check_names_the_cause(shop, tmp_path):
    hotter = sample_experiences(shop.model, prompts=4, group_size=4, lengths=(16, 17), sampling=replay.Sampling(2.0))
    mislabelled = [replace(experience, sampling=replay.Sampling(0.8)) for experience in hotter]
    with pytest.raises(ReplayError, match=r"(?s)check\.max_gap.*\ntemperature"):
        run(tmp_path / "run", *shop.with_rollouts(tmp_path / "r.parquet", mislabelled))


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_signal_does_not_wait_for_a_server_that_hangs(shop, tmp_path, staleness):
    def hang_on_new_weights():
        if server.version == "1":
            server.faults.append("hang")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    settings = ("check.samples=0", "rollout.groups=1", "sampler.server.concurrency=1", "sampler.server.timeout=20")
    with FakeVllm(shop.model) as server:
        server.before_generate = hang_on_new_weights
        result = run(tmp_path, *served(shop, server), *settings, f"sampler.max_staleness={staleness}")
        assert [path for path, _ in server.calls][-2:] == ["/resume", server.generate_path], "nothing was sent again"
    # Sampling ahead, the second step's rollouts are there already, and the step may end before the signal comes.
    assert result.signal == signal.SIGTERM and 1 <= result.step <= 1 + staleness
    assert (tmp_path / f"checkpoints/step-{result.step:06d}").exists()
