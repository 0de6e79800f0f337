"""Signals, while a reward, a server or another rank hangs, and the processes that rewards start."""

import asyncio
import math
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from replay import ReplayError, ReplayWarning
from replay.distributed import rank
from tests.distributed import run_ranks
from tests.samplers.servers import FakeVllm
from tests.trainers.runs import mean_id, rows, run
from trainers.cli import main

ROOT = Path(__file__).parents[2]
RELEASED, TIMED_OUT = threading.Event(), threading.Event()


@pytest.fixture(autouse=True)
def nothing_is_waited_out():
    RELEASED.clear()
    TIMED_OUT.clear()
    yield
    RELEASED.set()
    assert not TIMED_OUT.is_set(), "the run waited for what hung"


def hang():
    if not RELEASED.wait(60):
        TIMED_OUT.set()


def saved_steps(folder):
    return [path.name for path in (folder / "checkpoints").iterdir()]


async def hangs_in_a_coroutine(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGTERM)
        await asyncio.to_thread(hang)
    return mean_id(completion_ids)


def swallows_the_interrupt(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        with suppress(BaseException):
            os.kill(os.getpid(), signal.SIGTERM)
            hang()
        hang()
    return mean_id(completion_ids)


@pytest.mark.parametrize("reward", ["hangs_in_a_coroutine", "swallows_the_interrupt"])
def test_sigterm_saves_while_a_reward_hangs(shop, tmp_path, reward):
    result = run(tmp_path, *shop.online, f"reward.functions=[{__name__}:{reward}]")
    assert (result.step, result.signal, saved_steps(tmp_path)) == (1, signal.SIGTERM, ["step-000001"])


def hangs_up(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        os.kill(os.getpid(), signal.SIGHUP)
    return mean_id(completion_ids)


@pytest.mark.parametrize(("before", "outcome"), [(lambda *_: None, (1, signal.SIGHUP)), (signal.SIG_IGN, (2, 0))])
def test_sighup_saves_except_under_nohup(shop, tmp_path, before, outcome):
    original = signal.signal(signal.SIGHUP, before)
    try:
        result = run(tmp_path, *shop.online, "steps=2", f"reward.functions=[{__name__}:hangs_up]")
    finally:
        assert signal.signal(signal.SIGHUP, original) is before
    assert (result.step, result.signal) == outcome


class SlowToLoad(FakeVllm):
    """Calls `on_second_load`, and then hangs."""

    def load(self, folder):
        if self.version == "0":
            self.on_second_load()
            hang()
        else:
            super().load(folder)


def on_server(shop, server):
    return (*shop.online, "sampler.kind=vllm", f"sampler.server.url={server.url}", "rollout.groups=2")


def test_sigterm_saves_while_a_server_loads_weights(shop, tmp_path):
    with SlowToLoad(shop.model) as server:
        server.on_second_load = lambda: os.kill(os.getpid(), signal.SIGTERM)
        result = run(tmp_path, *on_server(shop, server))
        RELEASED.set()
    assert (result.step, result.signal, saved_steps(tmp_path)) == (1, signal.SIGTERM, ["step-000001"])


def signal_rank_1(folder):
    time.sleep(0.5)  # By then it waits in a collective.
    os.kill(int((Path(folder) / "pid-1").read_text()), signal.SIGTERM)


def hangs_on_rank_0(completion_ids, trainer_state):
    if rank() == 0 and trainer_state.global_step == 1:
        signal_rank_1(os.environ["PID_FOLDER"])
        hang()
    return mean_id(completion_ids)


def run_each(number, folder, plans):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", PID_FOLDER=str(folder))
    (folder / f"pid-{number}").write_text(str(os.getpid()))
    results = [run(folder / name, *settings) for name, settings in plans.items()]
    RELEASED.set()
    return [(result.step, result.signal) for result in results], TIMED_OUT.is_set()


@pytest.mark.slow
def test_a_signal_to_a_waiting_rank_ends_the_wait_of_the_other(shop, tmp_path):
    with SlowToLoad(shop.model) as server:
        server.on_second_load = lambda: signal_rank_1(tmp_path)
        plans = {
            "reward": (*shop.online, f"reward.functions=[{__name__}:hangs_on_rank_0]"),
            "push": on_server(shop, server),
        }
        outcomes = run_ranks(run_each, tmp_path, plans)
        RELEASED.set()
    assert outcomes == [([(1, signal.SIGTERM)] * 2, False)] * 2
    assert [saved_steps(tmp_path / name) for name in plans] == [["step-000001"]] * 2


CHILDREN = []


def forks(completion_ids):
    """Terminates a child at once and another once it runs, and leaves a third behind."""
    for delay in (0, 0.2, None):
        CHILDREN.append(child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,)))
        child.start()
        if delay is not None:
            time.sleep(delay)
            child.terminate()
            child.join(10)
    return mean_id(completion_ids)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_rewards_children_die_of_sigterm_and_do_not_hold_the_folder(shop, tmp_path):
    try:
        assert run(tmp_path, *shop.online, "steps=1", f"reward.functions=[{__name__}:forks]").step == 1
        assert [child.exitcode for child in CHILDREN] == [-signal.SIGTERM, -signal.SIGTERM, None]
        assert run(tmp_path, *shop.online, "steps=2", "resume=true").step == 2
    finally:
        while CHILDREN:
            CHILDREN.pop().kill()


STUCK_REWARD = """
import multiprocessing, pathlib, time
def reward(completion_ids, trainer_state):
    if trainer_state.global_step == 2:
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))).start()
        pathlib.Path(__file__).with_name("child").write_text(str(child.pid))
        time.sleep(600)
    return [sum(ids) for ids in completion_ids]
"""


def stuck_run(shop, folder, *settings, **options):
    """A process whose third reward has forked a child and hangs."""
    (folder / "stuck.py").write_text(STUCK_REWARD)
    own = (f"reward.functions=[{folder}/stuck.py:reward]", f"output_dir={folder / 'run'}")
    process = subprocess.Popen([sys.executable, "train.py", *shop.online, *own, *settings], cwd=ROOT, **options)
    while not ((folder / "child").exists() and (folder / "child").read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    return process, int((folder / "child").read_text())


@pytest.mark.slow
def test_the_process_saves_and_ends_after_its_terminal_is_gone_and_with_a_thread_stuck(shop, tmp_path):
    terminal, attached = pty.openpty()
    process, child = stuck_run(shop, tmp_path, "sampler.max_staleness=1", stdout=attached, stderr=attached)
    try:
        os.close(terminal)
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        os.close(attached)
        process.kill()
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    assert saved_steps(tmp_path / "run") == [f"step-{len(rows(tmp_path / 'run')):06d}"]


@pytest.mark.slow
def test_an_orphan_of_a_killed_run_does_not_block_the_resume(shop, tmp_path):
    process, child = stuck_run(shop, tmp_path, "checkpoint.every=1")
    try:
        process.kill()
        process.wait()
        assert run(tmp_path / "run", *shop.online, "steps=3", "resume=true").step == 3
    finally:
        os.kill(child, signal.SIGKILL)


def never_finite(tokens):
    return tokens.logprobs * math.nan


def test_a_run_that_skips_every_update_says_so_and_fails(shop, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trainers.run.tracking.write_report", lambda *_: None)
    monkeypatch.setattr("trainers.cli._quieten_libraries", lambda: None)
    monkeypatch.setattr("replay.errors._already_warned", set())
    settings = (*shop.recorded, f"loss.objective={__name__}:never_finite")
    with pytest.warns(ReplayWarning), pytest.raises(ReplayError, match=r"(?s)last 3 steps was skipped.*step-000003"):
        run(tmp_path / "long", *settings, "steps=9")
    assert main([*settings, "steps=1", f"output_dir={tmp_path / 'short'}"]) == 2
    shown = capsys.readouterr()
    assert "grad nan  skipped updates 1" in shown.out and "error: Every update was skipped" in shown.err
    assert rows(tmp_path / "short")[0]["train/grad_norm"] is None
