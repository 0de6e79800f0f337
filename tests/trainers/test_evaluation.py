"""Runs that only evaluate, answers at a path, and advantages of the user's."""

from itertools import combinations

import datasets
import pytest

import replay
from replay import ReplayError
from replay.metrics import describe
from tests.trainers.runs import ONE_SGD_STEP, assert_same_weights, distance, mean_id, rows, run, write_lines
from tests.trainers.test_episodes import open_prompts
from trainers import load_config
from trainers.data.evaluation import pass_at


@pytest.mark.parametrize("passed", range(6))
@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_share_of_subsets_that_pass(k, passed):
    subsets = list(combinations([True] * passed + [False] * (5 - passed), k))
    assert pass_at(k, passed, 5) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def is_even(completion_ids, log_metric):
    log_metric("called", 1)
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


def test_a_run_of_no_steps_only_evaluates(shop, tmp_path, capsys):
    held_out = f"evaluation={{prompts: {shop.folder / 'prompts.jsonl'}, samples: 3}}"
    rewards = f"reward={{functions: [{__name__}:is_even, tests.trainers.runs:mean_id], weights: [1, 0]}}"
    assert run(tmp_path, *shop.online, "steps=0", "data.prompts=null", held_out, rewards).step == 0
    [row], saved = rows(tmp_path), replay.load(tmp_path / "rollouts")
    even = [[each.tokens[each.prompt_length] % 2 == 0 for each in saved if each.group == n] for n in range(7)]
    assert len(saved) == 21 and 0 < row["eval/pass@1"] < row["eval/pass@2"] < row["eval/pass@3"]
    assert [row["eval/pass@1"], row["eval/function/is_even"]] == pytest.approx([row["eval/reward"]] * 2)
    assert row["eval/pass@3"] == pytest.approx(sum(map(any, even)) / 7)
    each_own = mean_id([each.tokens[each.prompt_length :].tolist() for each in saved])
    assert row["eval/function/mean_id"] == pytest.approx(sum(each_own) / 21) and row["eval/logged/called"] == 1
    assert all(key == "step" or (key.startswith("eval/") and describe(key)) for key in row)
    assert not (tmp_path / "model").exists() and not (tmp_path / "checkpoints").exists()
    assert "eval/pass@3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "message"),
    [(["steps=0"], "evaluation.prompts"), (["evaluation.pass_at=[4]"], "pass@4 needs that many")],
)
def test_an_evaluation_that_cannot_be_made_is_refused(settings, message):
    with pytest.raises(ReplayError, match=message):
        load_config(None, ["model.name=m", "data.prompts=p", *settings])


@pytest.mark.parametrize(
    ("path", "row"),
    [
        ("reward_model.ground_truth", {"reward_model": {"style": "rule", "ground_truth": "72"}}),  # verl's
        ("label", {"label": "72", "answer": "other"}),  # slime's
        ("metadata.answers.1", {"metadata": '{"answers": ["7", "72"]}'}),
        ("a.b", {"a.b": "72", "a": "other"}),
    ],
)
@pytest.mark.parametrize("form", ["to_json", "to_parquet"])
def test_the_answer_comes_from_a_path(tmp_path, path, row, form):
    file = tmp_path / f"rows.{form.removeprefix('to_')}"
    getattr(datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": "?"}], **row}] * 2), form)(str(file))
    prompts = open_prompts(file, answer_column=path)
    assert prompts[0].columns == {**row, "answer": "72"} and prompts.columns.count("answer") == 1


@pytest.mark.parametrize(
    ("path", "message"),
    [("reward.truth", "no column for .* It has: info"), ("info.truth", "row 2: .*no 'truth' in"), ("info.no", "row 1")],
)
def test_a_path_that_a_row_lacks_is_refused_at_the_start(tmp_path, path, message):
    file = write_lines(tmp_path / "p.jsonl", [{"prompt": "a", "info": {"truth": 1}}, {"prompt": "b", "info": {}}])
    with pytest.raises(ReplayError, match=message):
        open_prompts(file, answer_column=path)


def centred(rewards, episodes):
    assert [episode.reward for episode in episodes] == rewards.tolist()
    return rewards - rewards.mean()


def standardised(rewards):
    return (rewards - rewards.mean()) / rewards.std()


def test_a_function_computes_the_advantages(shop, tmp_path):
    for name, method in (("own", f"{__name__}:centred"), ("same", "dr_grpo"), ("other", "grpo")):
        run(tmp_path / name, *shop.recorded, *ONE_SGD_STEP, f"loss.advantages={method}")
    assert_same_weights(tmp_path / "own", tmp_path / "same", atol=1e-7)
    assert distance(tmp_path / "own", tmp_path / "other") > 1e-3
    with pytest.raises(ReplayError, match=r"standardised returned .*nan.* for equal rewards"):
        run(tmp_path / "bad", *shop.recorded, f"loss.advantages={__name__}:standardised")
