import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from replay import Experience, ReplayError, ReplayWarning
from trainers import load_config
from trainers.data.base import Episode
from trainers.data.rewards import Rewards
from trainers.tasks import maths
from trainers.tasks.calculator import environment


def trl_style(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, level, **_):
    assert prompts == ["q"] * len(completions) and trainer_state.global_step == 5
    log_metric("calls", 3)
    log_extra("seen", completions)
    return [ids[0] + extra for ids, extra in zip(completion_ids, level, strict=True)]


def only_for_b(completions):
    return [1.0 if text == "b" else None for text in completions]


async def awaited(completions):
    return [2.0] * len(completions)


def raises_on_b(completions):
    return [{"a": 1.0, "c": 3.0}[text] for text in completions]


def nan_on_b(completions):
    return [{"a": 1.0, "b": math.nan, "c": 3.0}[text] for text in completions]


def too_few(completions):
    return [1.0]


def not_a_list(completions):
    return 1.0


def reward(*names, weights="null"):
    functions = ",".join(name if ":" in name else f"{__name__}:{name}" for name in names)
    rewards = Rewards(load_config(None, [f"reward.functions=[{functions}]", f"reward.weights={weights}"]), ["level"])
    episodes = [
        Episode(Experience(tokens=[9, token], prompt_length=1, logprobs=[-1.0]), "q", text, {"level": 10})
        for token, text in enumerate("abc")
    ]
    rewarded, metrics = rewards(episodes, step=5)
    return [experience and experience.reward for experience in rewarded], metrics, episodes


def test_functions_are_called_as_trl_calls_them_and_summed_by_weight():
    values, metrics, episodes = reward("trl_style", "only_for_b", "awaited", weights="[1, 100, 0.5]")
    assert values == [11, 112, 13]
    assert (metrics["reward/function/trl_style"], metrics["reward/function/only_for_b"]) == (11, 1)
    assert (metrics["reward/logged/calls"], metrics["reward/dropped_samples"]) == (3, 0)
    assert [episode.experience.info["seen"] for episode in episodes] == ["a", "b", "c"]


@pytest.mark.parametrize(("name", "warning"), [("raises_on_b", "KeyError"), ("nan_on_b", "not finite")])
def test_a_failing_reward_drops_that_sample_alone(name, warning):
    with pytest.warns(ReplayWarning, match=warning):
        values, metrics, _ = reward(name, "awaited")
    assert values == [3, None, 5] and metrics["reward/dropped_samples"] == 1


def test_a_sample_that_no_function_applies_to_is_dropped():
    assert reward("only_for_b")[0] == [None, 1, None]


def test_a_function_may_come_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text("def seven(completions, **_):\n    return [7] * len(completions)\n")
    assert reward(f"{tmp_path}/mine.py:seven")[0] == [7, 7, 7]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too_few", "1 rewards for 3 completions"),
        ("not_a_list", "must return a list"),
        ("absent", "has no function 'absent'"),
        ("no_such_module:f", "cannot be imported"),
        ("./rewards:f", "Write it as module:function"),
        ("no/such/file.py:f", "cannot be imported"),
        ("trainers.maths:correct", "needs 'answer', but the data has no such column"),
    ],
)
def test_a_wrong_function_is_named(name, message):
    with pytest.raises(ReplayError, match=message):
        reward(name)


def test_the_maths_checker_compares_values():
    chat = [{"role": "assistant", "content": "It is 3."}, {"role": "assistant", "content": "So the answer is 45."}]
    completions = [chat, r"$\boxed{0.5}$", "The total is 1,200.", "First 45, so 46.", "No idea."]
    answers = [45, r"\frac{1}{2}", "12 * 100\n#### 1200", "45", "45"]
    assert maths.correct(completions, answers) == [1, 1, 1, 0, 0]
    assert maths.correct(["0.00002", "0.002"], [2e-05, 2e-05]) == [1, 0]
    with pytest.raises(ValueError, match="None"):
        maths.correct(["1"], [None])


def test_the_maths_checker_works_on_the_thread_that_samples_ahead():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(maths.correct, ["It is 4.", "It is 5."], ["4", "4"]).result() == [1, 0]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("So <calc> 12 * (3 + 4) - 1 </calc>", "<result>83</result>"),
        ("<calc>-1 / 4</calc>", "<result>-0.25</result>"),
        ("The answer is 83.", None),
    ],
)
def test_the_calculator(reply, answer):
    assert environment(reply) == answer


@pytest.mark.parametrize("expression", ["1/0", "9**9**9", "print(1)", "'a'*3", "1 +", "\0"])
def test_the_calculator_runs_nothing_but_arithmetic(expression):
    assert environment(f"<calc>{expression}</calc>").startswith("<result>error")
