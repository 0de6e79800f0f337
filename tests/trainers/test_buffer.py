import random
import threading
import time
from collections import Counter

import pytest

import replay
from replay import ReplayError
from replay.distributed import own_share
from replay.metrics import Metrics
from tests.distributed import run_ranks
from tests.samplers.servers import FakeSglang, FakeVllm
from tests.trainers.runs import rows, run
from trainers import load_config
from trainers.buffer import Buffer
from trainers.checkpoint import Progress, read_progress
from trainers.data.sources import DataOrder

CONTINUOUS = ("sampler.kind=vllm", "sampler.schedule=continuous", "sampler.max_staleness=2")


class Sampling:
    """A group is its place and the version that it began under. `hold` decides how long it takes."""

    def __init__(self, hold, *settings):
        self.config = load_config(None, [*CONTINUOUS, "rollout.groups=2", "steps=6", *settings])
        self.hold, self.version = hold, None
        self.buffer = Buffer(self.collect, self.push, self.config, lambda action: action())

    def push(self, version):
        self.version = version

    def collect(self, step, only):
        began = self.version
        self.hold((step, *only))
        return {only[0]: [((step, *only), began)]}, Metrics.sum("sampler/tokens", 1)

    def take(self, step):
        groups, metrics = self.buffer.take(step)
        assert list(groups) == list(own_share(self.config.rollout.groups))
        assert metrics.get("sampler/tokens", 0) == len(groups)
        return dict(group[0] for group in groups.values())


def test_steps_overtake_a_slow_group_until_it_is_due_and_then_wait_for_it():
    released = threading.Event()
    sampling = Sampling(lambda place: place == (0, 0) and released.wait(60))
    with sampling.buffer:
        assert (0, 0) not in sampling.take(0) | sampling.take(1)
        assert sampling.version == 1
        threading.Timer(0.05, released.set).start()
        assert sampling.take(2)[0, 0] == 0


@pytest.mark.parametrize(("bound", "concurrency"), [(1, 256), (3, 256), (3, 8), (2, 1)])
def test_whatever_the_timing_each_group_is_trained_on_once_and_within_the_bound(bound, concurrency):
    def hold(place):
        time.sleep(min(random.Random(repr(place)).lognormvariate(-7, 1.5), 0.02))

    settings = f"sampler.max_staleness={bound}", f"sampler.server.concurrency={concurrency}"
    sampling, trained = Sampling(hold, *settings, "rollout.groups=3", "steps=20"), []
    with sampling.buffer:
        for step in range(20):
            groups = sampling.take(step)
            assert step - min(groups.values()) <= bound
            trained += groups
    assert sorted(trained) == [(step, number) for step in range(20) for number in range(3)]


def test_a_later_groups_error_does_not_wait_for_its_turn():
    released = threading.Event()

    def hold(place):
        if place == (2, 1):
            raise ReplayError("The server has gone.")
        released.wait(60)

    with (sampling := Sampling(hold)).buffer, pytest.raises(ReplayError, match="has gone"):
        sampling.take(0)
    released.set()


def test_resumes_under_other_sizes_repeat_no_position_and_skip_none():
    generator, progress, trained = random.Random(0), Progress(), []
    for groups, ahead in ((3, 2), (1, 3), (4, 1), (12, 0)):
        config = load_config(None, [f"rollout.groups={groups}"])
        order = DataOrder(99, config, progress.step, progress.position, progress.pending)
        waiting = [(progress.step + later, group) for later in range(ahead + 2) for group in range(groups)]
        if ahead:
            generator.shuffle(waiting)
        for start in (0, groups):
            trained += (positions := [order.position(*place) for place in waiting[start : start + groups]])
            progress = progress.after(positions)
        assert bool(progress.pending) == bool(ahead)
    assert sorted(trained) == list(range(40)) and (progress.step, progress.position) == (8, 40)


def take_one_group_a_step(rank):
    sampling = Sampling(lambda place: None, "rollout.groups=1")
    with sampling.buffer:
        return [(len(sampling.take(step)), sampling.buffer.taken) for step in range(2)]


@pytest.mark.slow
def test_a_rank_without_groups_learns_what_the_others_took():
    first, second = run_ranks(take_one_group_a_step)
    assert [count for count, _ in first + second] == [1, 1, 0, 0]
    assert [taken for _, taken in first] == [taken for _, taken in second]


@pytest.mark.parametrize("kind", [pytest.param(FakeVllm, marks=pytest.mark.slow), FakeSglang])
def test_a_run_trains_through_a_slow_sample_and_a_resume(shop, tmp_path, kind, monkeypatch):
    def hold_the_first_prompt(prompt, drawn):
        while len(prompt) == len("ask ?") and drawn == 1 and int(server.version) < 1:
            time.sleep(0.005)

    def prompts_of(step):
        return [each.prompt_length - len("ask ") for each in replay.load(tmp_path / f"rollouts/step-{step:06d}")]

    with kind(shop.model) as server:
        settings = [*shop.online, *CONTINUOUS, f"sampler.kind={server.kind}", f"sampler.server.url={server.url}"]
        settings += ["steps=3", "data.shuffle=false", "rollout.groups=2", "rollout.group_size=2", "checkpoint.every=1"]
        settings += ["checkpoint.keep=3", "checkpoint.rollouts_every=1", "sampler.server.verify=false"]
        server.before_token = hold_the_first_prompt
        run(tmp_path, *settings)
        samples = [each for step in (2, 3) for each in replay.load(tmp_path / f"rollouts/step-{step:06d}")]
        slow = [each for each in samples if each.prompt_length == len("ask ?") and each.completion_length > 1]
        assert slow and all(each.weight_versions[0] == ("0", 0, 1) != each.weight_versions[-1] for each in slow)
        assert read_progress(tmp_path / "checkpoints/step-000001").pending[0] == 0

        for later in (2, 3):
            (tmp_path / f"checkpoints/step-{later:06d}").rename(tmp_path / f"moved-{later}")
        server.before_token = None
        run(tmp_path, *settings, "steps=3", "resume=true", "check.samples=2")
    trained = Counter(prompt for step in (1, 2, 3) for prompt in prompts_of(step))
    assert set(trained.values()) == {2} and {*trained} >= {1} and len(trained) == 6
    assert all(row["mismatch/staleness_max"] <= 2 and row["sampler/servers"] == 1 for row in rows(tmp_path))


@pytest.mark.parametrize(
    ("settings", "message"),
    [(["sampler.max_staleness=0"], "above 0"), (["sampler.kind=embedded"], "need a server")],
)
def test_the_schedule_is_refused_where_it_would_do_nothing(settings, message):
    with pytest.raises(ReplayError, match=message):
        load_config(None, [*CONTINUOUS, *settings])
