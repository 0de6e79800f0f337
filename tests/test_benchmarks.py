"""The benchmarks' runner, workloads and baseline. This module is also the benchmark that the runner is tried on."""

import math
import os
import threading
from functools import partial

import pytest
import torch

from benchmarks import ablation, granite, runner
from benchmarks.__main__ import main
from benchmarks.models import granite_shaped, qwen_shaped, saved
from benchmarks.timing import REHEARSAL, Row


def healthy(device, size):
    return Row(f"healthy {size}", "", "", device)


def runs_out_of_memory():
    yield Row("before the error", "", "", "")
    raise torch.OutOfMemoryError("tried to allocate\n2 GB")


def crashes():
    os._exit(7)


def hangs():
    yield Row("before the hang", "", "", "")
    threading.Event().wait()


def run(device):
    yield Row("plain", "", "", "")
    yield from (runs_out_of_memory, partial(healthy, device, 1), crashes, partial(healthy, device, 2))
    if os.environ.get("WITH_A_HANG"):
        yield from (hangs, partial(healthy, device, 3))


@pytest.mark.slow
def test_an_error_a_crash_or_a_hang_loses_only_its_own_row(monkeypatch):
    monkeypatch.setenv("WITH_A_HANG", "1")
    clock, rows = [0], []
    monkeypatch.setattr(runner.time, "monotonic", lambda: clock[0])
    for row in runner.Runner("cpu", math.inf, 10, package="tests").rows("test_benchmarks"):
        rows.append(row)
        if row.work == "before the hang":
            threading.Timer(0.5, clock.__setitem__, (0, 11)).start()
    assert [(row.work, row.measured) for row in rows if row.failed] == [
        ("test_benchmarks:runs_out_of_memory", "OutOfMemoryError: tried to allocate\n2 GB"),
        ("test_benchmarks:crashes", "the process ended with code 7"),
        ("test_benchmarks:hangs", "no result after 10 s"),
    ]
    kept = ["plain", "before the error", "healthy 1", "healthy 2", "before the hang", "healthy 3"]
    assert [row.work for row in rows if not row.failed] == kept


@pytest.mark.slow
def test_parts_are_chosen_by_name_and_none_runs_twice():
    rows = runner.Runner("cpu", math.inf, math.inf, package="tests").rows
    assert [row.work for row in rows("test_benchmarks:healthy-2")] == ["plain", "healthy 2"]
    assert [row.work for row in rows("test_benchmarks:healthy,typo")] == ["healthy 1", "test_benchmarks:typo"]


def test_what_the_time_does_not_allow_is_printed_and_saved(tmp_path, capsys):
    assert main(["scaling", "--device", "cpu", "--minutes", "0", "--output", str(tmp_path / "rows.md")]) == 0
    assert (tmp_path / "rows.md").read_text().endswith("| scaling |  |  | not run: out of time |  |\n")
    assert capsys.readouterr().out == (tmp_path / "rows.md").read_text()


def test_an_error_message_stays_in_its_cell():
    assert Row.failure("work", "a | b\nc").markdown() == "| work |  |  | a \\| b c | FAILED |"


def test_the_random_models_have_the_real_ones_sizes():
    assert granite_shaped("meta").num_parameters() == 1_334_628_352
    assert qwen_shaped("meta", num_hidden_layers=48).num_parameters() == 30_532_122_624


@pytest.mark.slow
def test_with_replay_off_both_sides_of_the_step_take_the_same_gradient(monkeypatch, tmp_path):
    """Ours runs twice inside TRL's loop, whose state in accelerate must not keep it from stepping."""
    from transformers import TrainerCallback

    from benchmarks.training import ADAPTERS, TRAINED, stepping
    from benchmarks.trl_baseline import Baseline, Settings

    monkeypatch.setenv(REHEARSAL, "1")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    model = granite_shaped("cpu", torch.float32, vocab_size=2000)
    rollouts = granite.fitted(granite.experiences()[:12], model.config)
    settings = ["replay.routes=false", "replay.support=false", "loss.anchor=old", "batch.micro_tokens=500"]
    ours, theirs = [], []

    class Turns(TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            model.load_state_dict(policy.model.state_dict())

        def on_pre_optimizer_step(self, *_, model, **__):
            theirs.append(float(torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad]).norm()))

        def on_step_end(self, *_, **__):
            ours.append(step(rollouts)["train/grad_norm"])

    with saved(model) as name, stepping("cpu", name, torch.float32, *TRAINED["LoRA"], *settings) as (policy, step):
        Baseline(model, ADAPTERS, rollouts).trainer(Settings(4), 2, str(tmp_path), Turns()).train()
    assert len(theirs) == 2 and theirs[0] > 0
    assert ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.real_model
def test_the_listed_rewards_are_the_reward_functions():
    from transformers import AutoTokenizer

    from replay.agents.chat import as_text
    from trainers.maths import correct

    tokenizer, rollouts = AutoTokenizer.from_pretrained(granite.MODEL), granite.experiences()
    replies = [as_text(tokenizer, each.tokens[each.prompt_length :]) for each in rollouts]
    assert correct(replies, [each.info["answer"] for each in rollouts]) == [each.reward for each in rollouts]


@pytest.mark.slow
def test_an_offset_sampler_ruins_an_uncorrected_run_and_not_a_corrected_one(tmp_path):
    uncorrected, corrected = (
        ablation.outcome(tmp_path, ("uncentred", "offset", arm), seed=0) for arm in (ablation.NONE, ablation.CURE)
    )
    assert max(uncorrected["served"], uncorrected["trainer"]) < 0.7 < 0.85 < corrected["served"]
