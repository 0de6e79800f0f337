"""The commands that users type, in processes of their own."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import replay
from tests.distributed import experts_or_shards, needs_expert_groups
from tests.models import GRANITE, GRANITE_ROLLOUTS
from tests.trainers.runs import ONE_SGD_STEP, assert_same_weights, rows, run
from trainers.cli import main
from trainers.tasks import maths

ROOT = Path(__file__).parents[2]
LAUNCH = (sys.executable, "-m", "accelerate.commands.launch")


def launch(*arguments, **environment):
    done = subprocess.run([*LAUNCH, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_bad_rollouts_are_reported_with_their_line_and_no_traceback(shop, tmp_path, capsys):
    (tmp_path / "broken.jsonl").write_text('{"response": \x1b[31m\n')
    status = main([*shop.recorded, f"data.rollouts={tmp_path / 'broken.jsonl'}", f"output_dir={tmp_path / 'run'}"])
    error = capsys.readouterr().err
    assert status == 2 and "error: " in error and "broken.jsonl line 1" in error
    assert "Traceback" not in error and "\x1b" not in error


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quick_start_raises_held_out_reward(tmp_path, seed):
    shown = launch("train.py", f"seed={seed}", f"output_dir={tmp_path}", HF_HUB_OFFLINE="1")
    logged = rows(tmp_path)
    print(seed, logged[0]["eval/reward"], logged[-1]["eval/reward"], shown[shown.index("Mismatch between") :])
    assert logged[-1]["eval/reward"] >= logged[0]["eval/reward"] + 0.3
    assert all(f"\n  {label} " in shown for label in ("nothing", "support", "routes", "both"))


@pytest.mark.slow
def test_the_launcher_gives_two_ranks_the_gradient_of_one(shop, tmp_path):
    two = ("--multi_gpu", "--num_processes", "2", "--main_process_port", "29631", "--gradient_accumulation_steps", "4")
    settings = (*shop.recorded, *ONE_SGD_STEP)
    launch(*two, "-m", "trainers", *settings, f"output_dir={tmp_path / 'two'}", ACCELERATE_USE_CPU="true")
    run(tmp_path / "one", *settings)
    assert_same_weights(tmp_path / "two", tmp_path / "one", atol=3e-6)


# Stalls once, at the given point, so that the test can kill it there.
STALLING = """
import pathlib, sys, time
from trainers import checkpoint, cli, policy
owner, name = {"step": (policy.Policy, "learn"), "save": (checkpoint.Checkpoints, "_commit")}[sys.argv[1]]
original, calls = getattr(owner, name), []
def stalling(*arguments):
    calls.append(name)
    if len(calls) == 3:
        pathlib.Path(sys.argv[2]).touch()
        time.sleep(600)
    return original(*arguments)
setattr(owner, name, stalling)
cli.main(sys.argv[3:])
"""


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.05)


@pytest.mark.slow
@pytest.mark.parametrize("during", ["step", "save"])
def test_a_killed_run_resumes_to_the_same_weights(shop, tmp_path, during):
    settings = (*shop.online, "steps=4", "checkpoint.every=1")
    command = [
        sys.executable,
        "-c",
        STALLING,
        during,
        tmp_path / "stalled",
        *settings,
        f"output_dir={tmp_path / 'run'}",
    ]
    with subprocess.Popen(command, cwd=ROOT) as process:
        wait_for(tmp_path / "stalled", process)
        process.kill()
    assert max(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == "step-000002"
    run(tmp_path / "run", *settings, "resume=true")
    run(tmp_path / "straight", *settings)
    assert_same_weights(tmp_path / "run", tmp_path / "straight")
    assert [row["step"] for row in rows(tmp_path / "run")] == [1, 2, 3, 4]


# Rank 1 stalls in the thread that saves step 8, with some of its files written.
STALLING_RANK = """
import os, pathlib, threading
from trainers import cli, snapshot
rank, write = os.environ["RANK"], snapshot.write_tensors
pathlib.Path(__file__).with_name(f"{rank}.pid").write_text(str(os.getpid()))
def stalling(tensors, file, **metadata):
    if rank == "1" and file.match("partial-000008/shards/*"):
        threading.Event().wait()
    write(tensors, file, **metadata)
snapshot.write_tensors = stalling
cli.run()
"""


@pytest.mark.slow
def test_the_quick_start_learns_on_four_ranks_is_killed_while_it_saves_and_resumes_on_two(tmp_path):
    (script := tmp_path / "stalling.py").write_text(STALLING_RANK)
    folder, launcher = tmp_path / "run", ("--main_process_port", "29632", "--num_processes")
    layout = f"parallel={{{experts_or_shards(2)}, sequence: 2}}"
    settings = (layout, "checkpoint.every=4", "steps=20", f"output_dir={folder}")
    command = [*LAUNCH, "--multi_gpu", *launcher, "4", script, *settings]
    environment = os.environ | {"ACCELERATE_USE_CPU": "true", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        wait_for(folder / "checkpoints/partial-000008", process)
        while (folder / "metrics.jsonl").read_text().count("\n") < 11:  # The loop goes on meanwhile.
            assert process.poll() is None
            time.sleep(0.05)
        for pid in [int(file.read_text()) for file in tmp_path.glob("*.pid")]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["partial-000008", "step-000004"]
    before = rows(folder)
    assert before[10]["eval/reward"] >= before[0]["eval/reward"] + 0.1

    again = ("train.py", "--config", folder / "config.yaml", "resume=true", "parallel.sequence=1")
    shown = launch("--config_file", "configs/accelerate/eight_gpus.yaml", *launcher, "2", *again)
    logged = rows(folder)
    assert "after step 4" in shown and [row["step"] for row in logged] == list(range(21))
    assert logged[-1]["eval/reward"] >= logged[0]["eval/reward"] + 0.15
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000016", "step-000020"]


@pytest.mark.slow
def test_sigterm_saves_and_sets_the_exit_status(shop, tmp_path):
    command = [
        sys.executable,
        "train.py",
        *shop.online,
        "steps=9999",
        "checkpoint.every=9999",
        f"output_dir={tmp_path}",
    ]
    with subprocess.Popen(command, cwd=ROOT) as process:
        wait_for(tmp_path / "tokens.json", process)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert (tmp_path / f"checkpoints/step-{len(rows(tmp_path)):06d}").exists()


SLOW_REWARD = """
import pathlib, time
def reward(completion_ids, trainer_state):
    if trainer_state.global_step == 2:
        pathlib.Path(__file__).with_name("stalled").touch()
        time.sleep(600)
    return [sum(ids) for ids in completion_ids]
"""


@pytest.mark.slow
def test_ctrl_c_in_a_long_step_saves_before_the_launcher_kills(shop, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_REWARD)
    settings = (f"reward.functions=[{tmp_path}/slow.py:reward]", "wandb.mode=offline", f"output_dir={tmp_path / 'run'}")
    with subprocess.Popen([*LAUNCH, "train.py", *shop.online, *settings], cwd=ROOT, start_new_session=True) as process:
        wait_for(tmp_path / "stalled", process)
        os.killpg(process.pid, signal.SIGINT)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]


@pytest.mark.real_model
@needs_expert_groups
def test_granite_learns_on_two_ranks_that_divide_its_experts(tmp_path):
    replay.save(list(replay.load(GRANITE_ROLLOUTS))[:24], tmp_path / "six-groups.parquet")
    settings = (f"data.rollouts={tmp_path / 'six-groups.parquet'}", "rollout.groups=6", "steps=2", "parallel.experts=2")
    two = ("--multi_gpu", "--num_processes", "2", "--main_process_port", "29633")
    print(
        launch(*two, "train.py", "--config", "configs/granite_recorded.yaml", *settings, f"output_dir={tmp_path}/run")
    )
    first, second = rows(tmp_path / "run")
    assert abs(first["mismatch/k1"]) < 0.01 and first["mismatch/k3"] < 2e-3 and first["routing/replayed_share"] == 1
    assert second["loss/total"] < first["loss/total"] - 1e-3


@pytest.mark.real_model
def test_granite_learns_to_prefer_its_rewarded_completions(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    launch("train.py", "--config", "configs/granite_recorded.yaml", f"output_dir={tmp_path}")
    first = rows(tmp_path)[0]
    assert abs(first["mismatch/k1"]) < 0.006 and first["mismatch/k3"] < 2e-3 and first["routing/replayed_share"] == 1

    batch, tokenizer = replay.collate(replay.load(GRANITE_ROLLOUTS)), AutoTokenizer.from_pretrained(GRANITE)
    texts = [tokenizer.decode(e.tokens[e.prompt_length :], skip_special_tokens=True) for e in batch.experiences]
    rewards = maths.correct(texts, [experience.info["answer"] for experience in batch.experiences])
    advantages = replay.group_advantages(rewards, batch.groups)
    batch, advantages = batch[advantages != 0], advantages[advantages != 0]
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    with torch.no_grad():
        after = replay.score(model, batch).logprobs.sum(1)
        model.disable_adapters()
        gains = after - replay.score(model, batch).logprobs.sum(1)
    print(f"rewarded {gains[advantages > 0].mean():+.3f}, others {gains[advantages < 0].mean():+.3f}")
    assert gains[advantages > 0].mean() > 0 > gains[advantages < 0].mean()
