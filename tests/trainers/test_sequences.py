"""Training on episodes of several sequences."""

import os
from dataclasses import replace

import pytest
import torch

import replay
from replay import Episode
from tests.distributed import run_ranks
from tests.models import tiny_model
from tests.trainers.runs import ONE_SGD_STEP, ascii_tokenizer, assert_same_weights, distance, rows, run


def in_pieces(experience, name, count):
    """The same tokens, with each of `count` sequences training some of them."""
    turn = torch.arange(experience.completion_length) % count
    pieces = [replace(experience, action_mask=experience.action_mask & (turn == number)) for number in range(count)]
    return Episode(name, experience.group, experience.reward, pieces)


@pytest.fixture(scope="module")
def split(shop, tmp_path_factory):
    """Ids repeat between groups, and the episodes of one group have different counts of sequences."""
    episodes = [in_pieces(each, number % 3, 1 + number % 3) for number, each in enumerate(shop.experiences)]
    return shop.with_rollouts(tmp_path_factory.mktemp("split") / "episodes.parquet", episodes)


SEQUENCE_LEVEL = (
    "loss={preset: reinforce, weight: {level: sequence}, reject: [{name: veto}], aggregation: seq-mean-token-mean}"
)


@pytest.mark.parametrize(
    "settings",
    [
        ("loss={aggregation: seq-mean-token-mean, load_balancing: 0.1}", "batch.micro_tokens=1"),
        ("loss.preset=gspo", "batch.micro_tokens=1", "batch.epochs=2", "optimizer.lr=0.05"),
        (SEQUENCE_LEVEL, "rollout.groups=5", "replay.layout=padded", "batch.epochs=2", "optimizer.lr=0.05"),
    ],
    ids=["spread", "gspo", "groups drawn twice"],
)
def test_how_an_episode_is_cut_changes_no_weight(shop, split, tmp_path, settings):
    run(tmp_path / "whole", *shop.recorded, *ONE_SGD_STEP, *settings)
    run(tmp_path / "split", *split, *ONE_SGD_STEP, *settings)
    assert_same_weights(tmp_path / "whole", tmp_path / "split", atol=3e-6)
    assert distance(tmp_path / "whole", shop.folder) > 1e-3
    for key in ("reward/mean", "rollout/length", "batch/tokens"):
        assert rows(tmp_path / "split")[0][key] == pytest.approx(rows(tmp_path / "whole")[0][key])


def train_on_rank(number, folder, settings):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    run(folder, *settings)


@pytest.mark.slow
def test_two_ranks_train_episodes_as_one_does(shop, split, tmp_path):
    loss = "loss.aggregation=seq-mean-token-mean"
    run(tmp_path / "one", *shop.recorded, *ONE_SGD_STEP, loss)
    run_ranks(train_on_rank, tmp_path / "two", (*split, *ONE_SGD_STEP, loss, "batch.micro_tokens=30"))
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=3e-6)


def test_one_sequence_that_is_cut_off_masks_its_whole_episode(shop, tmp_path):
    episodes = [in_pieces(replace(each, finish_reason="stop"), n, 2) for n, each in enumerate(shop.experiences)]
    first, *others = [each for episode in episodes for each in episode.experiences]
    settings = shop.with_rollouts(tmp_path / "r.parquet", [replace(first, finish_reason="length"), *others])
    run(tmp_path / "run", *settings, "steps=1", "rollout.mask_truncated=true")
    assert rows(tmp_path / "run")[0]["batch/tokens"] == sum(episode.sampled_tokens for episode in episodes[1:])


def again(reply):
    return "more"


REWRITES_REPLIES = "{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}[a]"


def test_rendering_again_starts_a_sequence_at_each_break_and_replays_exactly(shop, tmp_path):
    model, words = tiny_model(num_hidden_layers=2), ascii_tokenizer()
    model.generation_config.eos_token_id = list(range(2, 128))
    words.chat_template = REWRITES_REPLIES
    model.save_pretrained(tmp_path / "model")
    words.save_pretrained(tmp_path / "model")
    turns = f"rollout={{environment: '{__name__}:again', max_turns: 3, history: render}}"
    settings = (f"model.name={tmp_path / 'model'}", "data.chat=true", turns, "checkpoint.rollouts_every=1", "steps=1")
    run(tmp_path / "run", *shop.online, *settings, "loss.preset=gspo")
    [row], episodes = rows(tmp_path / "run"), Episode.from_experiences(replay.load(tmp_path / "run/rollouts"))
    assert [len(each.experiences) for each in episodes] == [3] * 9 and row["rollout/prefix_breaks"] == 18
    assert row["batch/tokens"] == row["sampler/tokens"] and row["routing/replayed_share"] == 1
    assert row["mismatch/k3"] < 1e-9 and row["train/grad_norm"] > 0
