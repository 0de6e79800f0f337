"""Whole runs with tools, on real samplers."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import torch

import replay
from replay.metrics import describe
from replay.models.loading import load_model, load_tokenizer
from replay.precision import emulated_half_matmuls
from replay.samplers import build_sampler
from tests.models import GRANITE
from tests.trainers.runs import rows, run
from trainers import load_config, train
from trainers.data.episodes import build_player
from trainers.data.prompts import Prompts
from trainers.tasks import lookup

ROOT = Path(__file__).parents[2]
WAYS = {
    "tools": [],
    "agent": ["rollout.tools=null", "reward.functions=null", "rollout.agent=trainers.tasks.lookup:agent"],
}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    lookup.prepare(folder := tmp_path_factory.mktemp("lookup"))
    return folder


def learn(task, output, *settings):
    train(load_config(task / "lookup.yaml", [f"output_dir={output}", "wandb.mode=disabled", *settings]))
    return rows(output)


def assert_exact(model, experiences):
    """Every single token, so every turn, has a k3 below 1e-6, with all its routes and supports."""
    batch = replay.collate(experiences)
    with torch.no_grad():
        scores = replay.score(model, batch)
    log_ratio = (scores.logprobs - batch.sampler_logprobs)[batch.mask].double()
    assert (log_ratio.expm1() - log_ratio).max() < 1e-6
    assert scores.metrics["routing/replayed_share"] == scores.metrics["support/replayed_share"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_small_moe_learns_a_task_that_needs_a_tool(task, tmp_path, way):
    before, *steps = learn(task, tmp_path, *WAYS[way], "checkpoint.rollouts_every=99", "batch.skip_idle=false")
    assert before["eval/reward"] < 0.6 and steps[-1]["eval/reward"] > 0.9 and steps[-1]["eval/turns"] > 1.9
    assert all(row["mismatch/k3"] < 1e-6 and row["mismatch/abs_log_ratio_max"] < 1e-3 for row in steps)
    assert all(describe(key) for key in steps[-1] if key != "step")
    assert_exact(load_model(str(task / "model"), dtype="float32"), replay.load(tmp_path / "rollouts"))
    trained = (f"model.name={tmp_path / 'model'}", "steps=0", "rollout.max_turns=1")
    assert learn(task, tmp_path / "without", *trained)[0]["eval/reward"] < 0.02


@contextmanager
def recording(model, folder, *options):
    command = [sys.executable, "-m", "replay.cli", "record", "--model", model, "--output", folder, "--port", "0"]
    with subprocess.Popen([*command, *options], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.kill()


def record_episode(url, number):
    key, word = httpx.post(f"{url}/episodes", json={"group": number % 2}).json()["key"], f"123{number % 2}"
    reward = lookup.agent(f"{url}/v1", key, [{"role": "user", "content": word}], lookup.look_up(word))
    httpx.post(
        f"{url}/episodes/end", json={"reward": reward}, headers={"Authorization": f"Bearer {key}"}
    ).raise_for_status()


@pytest.mark.slow
def test_what_the_command_records_survives_a_kill_replays_exactly_and_is_trained_on(task, tmp_path):
    folder = tmp_path / "episodes"
    with recording(task / "model", folder, "--precision", "fp32") as url, ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda number: record_episode(url, number), range(32)))
    experiences = replay.load(folder)
    assert len(replay.Episode.from_experiences(experiences)) == 32 and any(each.reward for each in experiences)
    assert_exact(load_model(str(task / "model"), dtype="float32"), experiences)
    settings = (f"model.name={task / 'model'}", f"data.rollouts={folder}", "steps=1", "rollout.groups=2")
    run(tmp_path / "run", *settings, "wandb.mode=disabled", "model.dtype=float32")
    [row] = rows(tmp_path / "run")
    assert row["train/grad_norm"] > 0 and row["reward/mean"] == sum(each.reward for each in experiences) / 32


@pytest.mark.real_model
def test_granite_calls_the_calculator_in_its_own_format():
    config = load_config(ROOT / "configs/granite_tools.yaml")
    model, words = load_model(GRANITE, dtype="bfloat16"), load_tokenizer(GRANITE)
    sampler, drawn = build_sampler(config.sampler, model, stop_token_ids=[0]), []
    sampler.push(model, 0)
    generate = sampler.generate
    sampler.generate = lambda requests: [drawn.append(each) or each for each in generate(requests)]
    prompts = Prompts(config.data.prompts, "train", config.data, words)
    player = build_player(config, sampler, words, [0], prompts.columns)
    played, metrics = player.play([(prompts[n // 2], n) for n in range(4)], replay.Sampling(0.7, 20))

    def is_complete(each):
        """Its last reply states what the calculator said. Whether it set the sum up rightly is for training."""
        results = [message["content"] for message in each.completion if message["role"] == "tool"]
        return any(result in each.completion[-1]["content"] for result in results)

    assert sum(map(is_complete, played)) >= 3 and metrics["rollout/tool_calls"] >= 3
    for each in played:
        [sequence] = each.episode.experiences
        ends = [turn for turn in drawn if torch.equal(turn.tokens, sequence.tokens[: len(turn.tokens)])]
        sampled = {turn.prompt_length: turn.tokens[turn.prompt_length :] for turn in ends}
        assert torch.equal(
            sequence.tokens[sequence.prompt_length :][sequence.action_mask], torch.cat([*sampled.values()])
        )
    batch = replay.collate(each.episode for each in played[:1])
    with torch.no_grad(), emulated_half_matmuls(batch.device):
        scores = replay.score(model, batch)
    gap = (scores.logprobs - batch.sampler_logprobs)[batch.mask].abs().mean()
    assert gap < 0.05 and scores.metrics["routing/replayed_share"] == 1
