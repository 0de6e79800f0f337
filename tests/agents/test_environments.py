import asyncio
import signal
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from replay import ReplayError, ReplayWarning, Sampling
from replay.agents.player import Prompt
from tests.agents.scripts import ASK, WORDS, Script, call, play, player_for
from trainers import load_config
from trainers.data.rewards import Rewards

SEEN = []
EVENT = threading.Event()


@pytest.fixture(autouse=True)
def fresh():
    SEEN.clear()
    EVENT.clear()
    yield
    EVENT.set()


def using(name):
    return f"rollout.environment={__name__}:{name}"


class Counter:
    """As TRL's manual would write it. `step` takes no reply, so it is a tool."""

    def reset(self, **row):
        self.count, self.target = 0, row["target"]
        self.database = sqlite3.connect(":memory:")  # usable from this thread alone
        return f" Reach {self.target}."

    def step(self, size: int) -> int:
        """Count on.

        Args:
            size: By how much.
        """
        [(self.count,)] = self.database.execute("select ? + ?", (self.count, size))
        return self.count

    def get_reward(self):
        return float(self.count == self.target)


def counted(environments):
    return [each.count for each in environments]


def test_a_class_in_trls_style_keeps_state_for_each_episode_and_gives_a_reward():
    sampler = Script(lambda text: "done" if text.count("<|im_start|>tool") == 2 else call("step", size=2))
    played, _ = play(sampler, using("Counter"), rows=[{"target": 4}, {"target": 5}])
    assert [each.prompt[-1]["content"] for each in played] == ["Q Reach 4.", "Q Reach 5."]
    assert "Q Reach 5.<|im_end|>" in WORDS.decode(played[1].experience.tokens)
    player = player_for(sampler, using("Counter"), columns=["target"])
    for functions, expected in (("null", [1, 0]), (f"[{__name__}:counted]", [5, 4])):
        config = load_config(None, [f"reward.functions={functions}"])
        episodes, metrics = Rewards(config, ["target"], WORDS, player)(played, 0)
        assert [each.reward for each in episodes] == expected and metrics["reward/function/Counter"] == 0.5


class Fragile:
    def reset(self, fails):
        self.fails = fails
        self._maybe("reset")

    async def step(self, reply):
        self._maybe("step")

    def get_reward(self):
        if self.fails == "hang":
            EVENT.wait(60)
        self._maybe("get_reward")
        return 1

    def close(self):
        SEEN.append(self.fails)
        self._maybe("close")

    def _maybe(self, hook):
        if self.fails == hook:
            sys.exit(hook)


def test_close_runs_whatever_fails():
    places = ["reset", "step", "get_reward", "hang", "close", "nowhere"]
    settings = (using("Fragile"), "rollout.environment_timeout=1")
    with pytest.warns(ReplayWarning):
        played, metrics = play(Script(lambda _: "a"), *settings, rows=[{"fails": place} for place in places])
    assert sorted(SEEN) == sorted(places) and metrics["rollout/environment_failures"] == 4
    assert [each is not None for each in played] == [False] * 4 + [True] * 2


def gone(_):
    raise ReplayError("The server is gone.")


def interrupted(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize(("fault", "error"), [(gone, ReplayError), (interrupted, KeyboardInterrupt)])
def test_close_runs_when_the_run_itself_ends(fault, error, lockstep):
    with pytest.raises(error):
        play(Script(fault), using("Fragile"), f"rollout.lockstep={lockstep}", rows=[{"fails": ""}] * 3)
    assert len(SEEN) == 3


def watches(reply, raw_reply):
    SEEN.append((reply, raw_reply))
    return "more"


@pytest.mark.parametrize(("last", "raw"), [("b", "b<|im_end|>"), ("b...", "b...")])
def test_a_function_sees_the_last_turn_and_special_tokens_if_it_asks(last, raw):
    [played], _ = play(Script("<note>a", last), using("watches"), "rollout.max_turns=2")
    assert [("a", "<note>a<|im_end|>"), (last, raw)] == SEEN
    assert [message["content"] for message in played.completion] == ["a", "more", last]


def waits_for_the_other(messages, slow):
    if slow:
        SEEN.append(EVENT.wait(30))
    elif len(messages) == 6:
        EVENT.set()
    return None if slow else "more"


async def awaits_the_other(messages, slow):
    return await asyncio.to_thread(waits_for_the_other, messages, slow)


@pytest.mark.parametrize("sampler", ["embedded", "vllm"])
@pytest.mark.parametrize("name", ["waits_for_the_other", "awaits_the_other"])
def test_an_episode_takes_all_its_turns_while_another_waits(name, sampler):
    settings = (using(name), "rollout.max_turns=3", f"sampler.kind={sampler}")
    _, metrics = play(Script(lambda _: "a"), *settings, rows=[{"slow": True}, {"slow": False}])
    assert SEEN == [True] and metrics["rollout/turns"] == 2


async def notes_its_loop(reply=None, completions=()):
    SEEN.append(asyncio.get_running_loop())
    return [1.0] * len(completions) or None


def test_environments_and_rewards_share_one_event_loop_for_the_whole_run():
    rewards = Rewards(load_config(None, [f"reward.functions=[{__name__}:notes_its_loop]"]), [])
    for step in range(2):
        rewards(play(Script("a"), using("notes_its_loop"))[0], step)
    assert len(SEEN) == 4 and len(set(SEEN)) == 1


class Crowded:
    def reset(self):
        SEEN.append(1)

    def step(self, reply):
        time.sleep(0.01)

    def close(self):
        SEEN.append(-1)


@pytest.mark.parametrize("lockstep", [False, True])
def test_concurrency_bounds_the_episodes_under_way(lockstep):
    settings = (using("Crowded"), "rollout.concurrency=2", f"rollout.lockstep={lockstep}")
    played, _ = play(Script(lambda _: "a"), *settings, rows=[{}] * 7)
    assert all(played) and max(sum(SEEN[:end]) for end in range(len(SEEN))) == 2


def sets_an_alarm(delay):
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
    time.sleep(delay)
    return "more"


def test_lockstep_gives_code_the_main_thread_and_batches_that_timing_does_not_change():
    rows, sampler = [{"delay": 0}, {"delay": 0.15}, {"delay": 0}], Script(lambda _: "a")
    with pytest.warns(ReplayWarning, match="rollout.lockstep=true"):
        assert play(Script(lambda _: "a"), using("sets_an_alarm"), rows=rows)[0] == [None] * 3
    assert all(play(sampler, using("sets_an_alarm"), "rollout={lockstep: true, max_turns: 2}", rows=rows)[0])
    assert sampler.batches == [3, 3]


def test_episodes_of_one_turn_share_one_batch():
    play(sampler := Script(lambda _: "a"), rows=[{}] * 200)
    assert sampler.batches == [200]


@pytest.mark.parametrize("kind", ["embedded", "vllm"])
def test_threads_play_at_once_and_closing_ends_them(kind):
    player = player_for(Script(lambda _: "a"), using("Fragile"), f"sampler.kind={kind}", columns=["fails"])
    with ThreadPoolExecutor(2) as threads:
        stuck, quick = (
            threads.submit(player.play, [(Prompt(ASK, [5], {"fails": fails}, "row"), 0)], Sampling())
            for fails in ("hang", "nowhere")
        )
        assert quick.result()[0][0].own_reward == 1
        time.sleep(0.2)
        player.close()
        with pytest.raises(ReplayError, match="closed"):
            stuck.result()
    assert sorted(SEEN) == ["hang", "nowhere"]


class Untyped:
    def helper(self, value):
        return value


class Needy:
    def reset(self, level):
        pass


@pytest.mark.parametrize(("name", "message"), [("Untyped", "start it with _"), ("Needy", "reset needs 'level'")])
def test_a_class_that_cannot_work_is_refused_before_sampling(name, message):
    with pytest.raises(ReplayError, match=message):
        player_for(Script(), using(name))
