import fcntl
import json
import os
import shutil
import signal
import sys
import tarfile

import pytest

from replay import ReplayError
from tests.models import DATA
from tests.trainers.runs import assert_same_weights, distance, mean_id, rows, run, untimed
from trainers import load_config, policy, snapshot, train
from trainers.checkpoint import Progress, read_progress


def noisy(completion_ids):
    """Uses Python's global generator, as a user's reward might."""
    import random

    return [random.random() + value for value in mean_id(completion_ids)]


@pytest.mark.parametrize(
    ("source", "setting"),
    [
        ("recorded", "rollout.groups=2"),
        ("recorded", "model.lora={rank: 4, target_parameters: [experts.down_proj]}"),
        ("online", f"reward.functions=[{__name__}:noisy]"),
        ("online", "model={dtype: bfloat16, lora: {rank: 4}}"),
    ],
)
def test_two_steps_and_two_more_are_four(shop, tmp_path, source, setting):
    settings = (*getattr(shop, source), setting, "optimizer.warmup_steps=3", "check.samples=0")
    run(tmp_path / "straight", *settings, "steps=4")
    run(tmp_path / "broken", *settings, "steps=2")
    assert distance(tmp_path / "broken", tmp_path / "straight") > 1e-4
    train(load_config(tmp_path / "broken/config.yaml", ["steps=4", "resume=true"]))
    assert_same_weights(tmp_path / "broken", tmp_path / "straight")
    assert list(map(untimed, rows(tmp_path / "broken"))) == list(map(untimed, rows(tmp_path / "straight")))
    assert read_progress(tmp_path / "broken/checkpoints/step-000004").step == 4


def test_a_crash_in_the_middle_of_a_save_costs_only_the_steps_since_the_last(shop, tmp_path, monkeypatch):
    settings = (*shop.recorded, "steps=6", "checkpoint={every: 2, keep: 1}")
    write, calls = snapshot.write_tensors, []

    def crash_on_second_save(*arguments, **metadata):
        calls.append(write(*arguments, **metadata))
        if len(calls) == 3:
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(snapshot, "write_tensors", crash_on_second_save)
        run(tmp_path / "crashed", *settings)
    with (tmp_path / "crashed/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "rew')
    run(tmp_path / "crashed", *settings, "resume=true")
    run(tmp_path / "straight", *settings)
    assert_same_weights(tmp_path / "crashed", tmp_path / "straight")
    assert [row["step"] for row in rows(tmp_path / "crashed")] == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in (tmp_path / "crashed/checkpoints").iterdir()] == ["step-000006"]


def signals_in_second_step(completion_ids, trainer_state):
    if trainer_state.global_step == 1 and (number := os.environ.pop("SIGNAL_TO_RAISE", None)):
        signal.raise_signal(int(number))
        pytest.fail("the reward was not cut short")
    return mean_id(completion_ids)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_gives_up_the_step_that_is_sampling_and_a_resume_takes_it_again(shop, tmp_path, monkeypatch, number):
    monkeypatch.setenv("SIGNAL_TO_RAISE", str(int(number)))
    handler, settings = signal.getsignal(number), (*shop.online, "steps=2")
    result = run(tmp_path / "run", *settings, f"reward.functions=[{__name__}:signals_in_second_step]")
    assert (result.step, result.signal) == (1, number) and signal.getsignal(number) is handler
    assert read_progress(tmp_path / "run/checkpoints/step-000001") == Progress(step=1, position=3)
    run(tmp_path / "run", *settings, "resume=true")
    run(tmp_path / "straight", *settings)
    assert_same_weights(tmp_path / "run", tmp_path / "straight")


@pytest.mark.parametrize(("during", "saved_step"), [("backward", 0), ("apply_gradient", 1)])
def test_a_signal_never_saves_half_a_step(shop, tmp_path, monkeypatch, during, saved_step):
    settings = (*shop.recorded, "steps=2", "batch={epochs: 2, micro_tokens: 1}")
    original = getattr(policy.Policy, during)
    with monkeypatch.context() as patch:
        patch.setattr(policy.Policy, during, lambda *given: signal.raise_signal(signal.SIGTERM) or original(*given))
        assert run(tmp_path / "run", *settings).step == saved_step
    run(tmp_path / "run", *settings, "resume=true")
    run(tmp_path / "straight", *settings)
    assert_same_weights(tmp_path / "run", tmp_path / "straight")


def test_a_resume_that_cannot_work_changes_nothing(shop, tmp_path):
    run(tmp_path, *shop.online, "steps=1")
    before = contents(tmp_path)
    with pytest.raises(ReplayError, match="no column 'typo'"):
        run(tmp_path, *shop.online, "resume=true", "data.prompt_column=typo")
    assert contents(tmp_path) == before
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    with pytest.raises(ReplayError, match="no checkpoint to resume from"):
        run(tmp_path, *shop.online, "resume=true", "steps=2")
    assert contents(tmp_path) == before


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_never_overwrites_anothers_output(shop, tmp_path):
    settings = (*shop.recorded, "steps=1")
    run(tmp_path / "run", *settings)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/config.yaml").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(ReplayError, match="resume=true"):
        run(tmp_path / "run", *settings)
    with pytest.raises(ReplayError, match="different run: seed was 0 and is 1"):
        run(tmp_path / "run", *settings, "resume=true", "seed=1")
    with pytest.raises(ReplayError, match="not a run's"):
        run(tmp_path / "notes", *settings, "resume=true")
    with pytest.raises(ReplayError, match="Cannot write"):
        run(tmp_path / "notes/config.yaml", *settings)
    with (tmp_path / "run/.lock").open() as lock, pytest.raises(ReplayError, match="Another run is writing"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(tmp_path / "run", *settings, "resume=true")
    assert contents(tmp_path) == before


def test_runs_without_an_output_dir_get_one_each(shop, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert [run("null", *shop.recorded, "steps=1").output_dir.name for _ in range(2)] == ["now", "now-2"]


def test_a_damaged_or_newer_checkpoint_is_refused(shop, tmp_path):
    run(tmp_path, *shop.recorded, "steps=1")
    checkpoint = tmp_path / "checkpoints/step-000001"
    os.truncate(checkpoint / "optimizer/00000.safetensors", 100)
    with pytest.raises(ReplayError, match=r"damaged.*00000\.safetensors"):
        run(tmp_path, *shop.recorded, "resume=true")
    (checkpoint / "state.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ReplayError, match="has format 3"):
        run(tmp_path, *shop.recorded, "resume=true")


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_still_resumes(tmp_path, monkeypatch, version):
    """The archive holds a model, rollouts, a run saved after step 1, and the weights that its step 2 gave."""
    with tarfile.open(DATA / f"checkpoint_v{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    train(load_config("run/config.yaml", ["output_dir=run", "resume=true", "steps=2", "parallel.experts=1"]))
    assert_same_weights(tmp_path / "run", tmp_path / "expected", atol=1e-5)


def test_with_no_login_wandb_logs_offline_says_so_once_and_resumes_the_same_run(shop, tmp_path, monkeypatch, capsys):
    import wandb

    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: prompt or verify)  # as it answers without a key
    monkeypatch.setattr(sys, "stdin", None)
    settings = (*shop.recorded, "wandb.mode=auto", f"output_dir={tmp_path}")
    train(load_config(None, [*settings, "steps=1"]))
    assert capsys.readouterr().out.count("logs offline") == 1
    train(load_config(None, [*settings, "steps=2", "resume=true"]))
    wandb.teardown()
    run_id = read_progress(tmp_path / "checkpoints/step-000002").wandb_id
    records = list(tmp_path.glob("wandb/offline-*/*.wandb"))
    assert {record.name for record in records} == {f"run-{run_id}.wandb"}
    assert all(b"mismatch/k3" in record.read_bytes() for record in records)
    assert "mismatch" in (tmp_path / "report.html").read_text()
