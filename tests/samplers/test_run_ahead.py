import threading

import pytest

from replay.samplers import RunAhead


class Engine:
    """Its rollouts are (step, version of the weights that drew them)."""

    def __init__(self):
        self.version = None
        self.pushed = []
        self.produced = []

    def push(self, version):
        self.version = version
        self.pushed.append(version)

    def produce(self, step):
        self.produced.append(step)
        return step, self.version


def run(max_staleness, *, start=0, steps=8, evaluate_at=()):
    engine, lags = Engine(), []
    with RunAhead(engine.produce, engine.push, max_staleness=max_staleness, steps=steps) as ahead:
        for step in range(start, steps):
            if step in evaluate_at:
                ahead.sync(step)
                assert engine.version == step
            drawn_for, version = ahead.take(step)
            assert drawn_for == step
            lags.append(step - version)
    assert engine.produced == list(range(start, steps))
    return lags, engine.pushed


@pytest.mark.parametrize(
    ("max_staleness", "lags", "pushed"),
    [
        (0, [0] * 8, list(range(8))),
        (1, [0] + [1] * 7, list(range(7))),
        (3, [0, 1, 2, 3, 1, 2, 3, 1], [0, 3, 6]),
        (20, list(range(8)), [0]),
    ],
)
def test_the_schedule(max_staleness, lags, pushed):
    assert run(max_staleness) == (lags, pushed)


@pytest.mark.parametrize("max_staleness", [0, 1, 2, 5])
@pytest.mark.parametrize("start", [0, 3, 7])
def test_the_bound_holds_after_a_resume_and_around_evaluations(max_staleness, start):
    lags, pushed = run(max_staleness, start=start, evaluate_at=(0, 4, 5))
    assert all(0 <= lag <= max_staleness for lag in lags)
    assert pushed[0] == start
    assert pushed == sorted(set(pushed))


def test_the_next_batch_is_sampled_during_training_and_finished_before_a_push():
    started, may_finish, events = threading.Event(), threading.Event(), []

    def produce(step):
        if step == 1:
            started.set()
            assert may_finish.wait(60)
        events.append(f"sampled {step}")

    with RunAhead(produce, lambda version: events.append(f"pushed {version}"), max_staleness=1, steps=3) as ahead:
        ahead.take(0)
        assert started.wait(60)
        events.append("trained 0")
        threading.Timer(0.02, may_finish.set).start()
        ahead.take(1)
    assert events[:5] == ["pushed 0", "sampled 0", "trained 0", "sampled 1", "pushed 1"]


def test_a_failure_in_the_background_reaches_the_trainer():
    with RunAhead(lambda step: 1 / (1 - step), lambda version: None, max_staleness=1, steps=3) as ahead:
        assert ahead.take(0) == 1
        with pytest.raises(ZeroDivisionError):
            ahead.take(1)
