import asyncio
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from replay import Experience, ReplayError, ReplayWarning
from replay.agents.player import Played
from replay.rollouts import Episode
from trainers import load_config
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


def exits_on_b(completions):
    return [sys.exit(0) if text == "b" else raises_on_b([text])[0] for text in completions]


async def exits_on_b_async(completions):
    return exits_on_b(completions)


async def exits_on_b_in_a_task(completions):
    return [value for (value,) in await asyncio.gather(*(exits_on_b_async([text]) for text in completions))]


def by_number(completions):
    return dict.fromkeys(range(len(completions)), 0.5)


def huge_on_b(completions):
    return [{"a": 1.0, "b": 10**400, "c": 3.0}[text] for text in completions]


def hangs_on_b(completions):
    try:
        time.sleep(60 * ("b" in completions))
    except Exception:
        time.sleep(60)
    return raises_on_b(completions)


async def hangs_on_b_async(completions):
    await asyncio.sleep(60 * ("b" in completions))
    return raises_on_b(completions)


def one_at_a_time(completions):
    (text,) = completions
    return [float(text == "b")]


def reward(*names, weights="null", timeout=60):
    functions = ",".join(name if ":" in name else f"{__name__}:{name}" for name in names)
    rewards = Rewards(
        load_config(
            None, [f"reward.functions=[{functions}]", f"reward.weights={weights}", f"reward.timeout={timeout}"]
        ),
        ["level"],
    )
    samples = {
        text: Experience(tokens=[9, token], prompt_length=1, logprobs=[-1.0]) for token, text in enumerate("abc")
    }
    episodes = [Played(Episode(None, None, None, [each]), "q", text, {"level": 10}) for text, each in samples.items()]
    rewarded, metrics = rewards(episodes, step=5)
    return [experience and experience.reward for experience in rewarded], metrics, episodes


def test_functions_are_called_as_trl_calls_them_and_summed_by_weight():
    values, metrics, episodes = reward("trl_style", "only_for_b", "awaited", weights="[1, 100, 0.5]")
    assert values == [11, 112, 13]
    assert (metrics["reward/function/trl_style"], metrics["reward/function/only_for_b"]) == (11, 1)
    assert (metrics["reward/logged/calls"], metrics["reward/dropped_samples"]) == (3, 0)
    assert [episode.experience.info["seen"] for episode in episodes] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("raises_on_b", "KeyError"),
        ("nan_on_b", "not finite"),
        ("huge_on_b", "not finite"),
        ("exits_on_b", "SystemExit"),
        ("exits_on_b_async", "SystemExit"),
        ("exits_on_b_in_a_task", "SystemExit"),
    ],
)
def test_a_failing_reward_drops_that_sample_alone(name, warning):
    with pytest.warns(ReplayWarning, match=warning):
        values, metrics, _ = reward(name, "awaited")
    assert values == [3, None, 5] and metrics["reward/dropped_samples"] == 1


@pytest.mark.parametrize("name", ["hangs_on_b", "hangs_on_b_async"])
@pytest.mark.parametrize("ahead", [False, True])
def test_a_reward_that_hangs_drops_that_sample_alone(name, ahead):
    work = partial(reward, name, timeout=0.5)
    with pytest.warns(ReplayWarning, match="TimedOut"), ThreadPoolExecutor(1) as thread:
        values, metrics, _ = thread.submit(work).result() if ahead else work()
    assert values == [1, None, 3] and metrics["reward/dropped_samples"] == 1


def test_a_reward_that_fails_on_batches_alone_is_reported():
    with pytest.warns(ReplayWarning, match="on a batch but on none of its samples"):
        values, metrics, _ = reward("one_at_a_time")
    assert values == [0, 1, 0] and metrics["reward/failed_batches"] == 1


def test_a_dict_of_rewards_is_not_read_by_its_keys():
    with pytest.raises(ReplayError, match="must return a list of numbers"):
        reward("by_number")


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


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (r"<think>Perhaps \boxed{42}. No.</think> The answer is 41.", "42", 0),
        (r"<think>Perhaps \boxed{41}. No.</think> The answer is 42.", "42", 1),
        ("It could be 42</think> I cannot tell.", "42", 0),
        ("[THINK]Let me try 42", "42", 0),
        ("<|channel|>analysis<|message|>41<|channel|>final<|message|>42", "42", 1),
        (r"2 \sqrt{3}", r"2\sqrt{3}", 1),
        (r"2\sqrt{3}", "2", 0),
        (r"So the answer is 1 - \sqrt{2}.", r"1-\sqrt2", 1),
        (r"So the answer is 1 - \sqrt{2}.", "1", 0),
        (r"The answer is **2^{10}**", "1024", 1),
        (r"The point is (3, \frac{\pi}{2}).", r"\left(3, \frac{\pi}{2}\right)", 1),
        (r"We have 6 \times 7, which is 42.", "42", 1),
        (r"It is \(2\pi\).", r"\(2\pi\)", 1),
        ("1 + x", "x+1", 1),
        (r"\boxed{18.90}", r"\$18.90", 1),
        ("It costs $5, or $18 for all.", "18", 1),
        ("12 + 30 = 42", "42", 1),
        ("1,200.", "1200", 1),
        ("42 apples", "42", 1),
        (r"<reasoning>\boxed{42}</reasoning> It is 41.", "42", 0),
        (r"<|begin_of_thought|>\boxed{41}<|end_of_thought|><|begin_of_solution|>42<|end_of_solution|>", "42", 1),
        ("<|channel>thought\n\\boxed{42}<channel|>The answer is 41", "42", 0),
        (r"<|START_THINKING|>\boxed{42}", "42", 0),
        (r"<think>7</think><answer>2\sqrt{3}</answer>", r"2\sqrt{3}", 1),
        ("<answer>41</answer> No: <answer>42</answer> That took 3 steps.", "42", 1),
        ("The answer is 2x+1", "1+2x", 1),
        ("The answer is 2x+1", "2", 0),
        ("Answer: 3 + 4i", "3", 0),
        ("The answer is 2√3", r"\sqrt{12}", 1),
        ("The answer is 2π", "2", 0),
        (r"\boxed{0.00001}", "1e-05", 1),
        ("It is 1e-5.", "1e-05", 1),
    ],
)
def test_the_maths_checker_grades_the_final_answer_as_it_was_written(reply, answer, expected):
    assert maths.correct([reply], [answer]) == [expected]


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
