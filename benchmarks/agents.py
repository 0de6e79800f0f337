"""A training step of 64 episodes whose tool sleeps for random times, beside the slowest episode's sleep alone."""

import asyncio
import io
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Row, duration, sized
from trainers import load_config, train
from trainers.tasks import lookup

EPISODES, TURNS, STEPS, TARGET = 64, 4, 3, 1.3
MEAN_SECONDS = (0.5, 1)  # of an exponential distribution
_mean_seconds = 0.0
_numbers = count()
_slept: list[list[float]] = []


class Sleeper:
    def reset(self) -> None:
        number = next(_numbers)
        self._draws, self._slept = random.Random(number), []
        self._mean = sized(_mean_seconds, 0.001) if number >= EPISODES else 0.001  # The first step is not timed.

    def look_up(self, key: str) -> str:
        """Give the code of a key.

        Args:
            key: Four digits.
        """
        time.sleep(self._delay())
        return "000"

    def get_reward(self) -> float:
        _slept.append(self._slept)
        return self._draws.random()  # so that every episode has an advantage, and is trained on

    def _delay(self) -> float:
        self._slept.append(self._draws.expovariate(1 / self._mean))
        return self._slept[-1]


class AsyncSleeper(Sleeper):
    async def look_up(self, key: str) -> str:
        """Give the code of a key.

        Args:
            key: Four digits.
        """
        await asyncio.sleep(self._delay())
        return "000"


@cache
def _client() -> Any:
    from openai import AsyncOpenAI

    return AsyncOpenAI(base_url="http://127.0.0.1", api_key="none")


async def agent(base_url: str, api_key: str, messages: list[Any]) -> float:
    client, world = _client().with_options(base_url=base_url, api_key=api_key), AsyncSleeper()
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    world.reset()
    for _ in range(TURNS):
        reply = (await client.chat.completions.create(model="any", messages=messages, tools=tools)).choices[0].message
        messages += [reply, {"role": "tool", "content": await world.look_up("")}]
    return world.get_reward()


def _always_calls(draws: random.Random) -> list[str]:
    call, result = f"<call>look_up({draws.randrange(10)})<end>", "<tool>000<end><assistant>"
    return [f"<tools>look_up<user>{draws.randrange(10**4):04d}<end><assistant>", *[call, result] * TURNS][:-1]


def steps(mean_seconds: float) -> Iterator[Row]:
    global _mean_seconds
    _mean_seconds = mean_seconds
    ways = {
        "a sync tool": f"rollout.environment={__name__}:Sleeper",
        "an async tool": f"rollout.environment={__name__}:AsyncSleeper",
        "an `openai` agent": f"rollout.agent={__name__}:agent",
    }
    with tempfile.TemporaryDirectory() as name:
        lookup.prepare(folder := Path(name), _always_calls, steps=60)
        for number, (way, setting) in enumerate(ways.items()):
            yield _measure(way, folder, folder / f"run-{number}", setting)


def _measure(way: str, task: Path, output: Path, setting: str) -> Row:
    global _numbers
    _numbers, steps = count(), sized(STEPS, 1) + 1
    _slept.clear()
    rollout = f"rollout={{groups: 8, group_size: {EPISODES // 8}, max_turns: {TURNS}, max_new_tokens: 12, top_p: 0.8}}"
    settings = (f"model.name={task / 'model'}", f"data.prompts={task / 'train.jsonl'}", "model.dtype=float32", rollout)
    others = (f"steps={steps}", f"output_dir={output}", "wandb.mode=disabled", "sampler.embedded.precision=fp32")
    with redirect_stdout(io.StringIO()):
        train(load_config(None, [*settings, *others, setting]))
    assert [len(each) for each in _slept] == [TURNS] * EPISODES * steps, "every episode calls the tool in every turn"
    # The first step also pays for imports and probes.
    seconds = [json.loads(line)["time/step"] for line in (output / "metrics.jsonl").read_text().splitlines()][1:]
    sleeps = torch.tensor(_slept).view(steps, EPISODES, TURNS)[1:]
    slowest, together = sleeps.sum(2).amax(1), sleeps.amax(1).sum(1)
    ratio = float((torch.tensor(seconds) / slowest).max())
    measured = (
        f"{ratio:.2f}x at worst (on average {duration(statistics.mean(seconds))} against "
        f"{duration(float(slowest.mean()))}; turns in lockstep would sleep {duration(float(together.mean()))})"
    )
    work = (
        f"A whole step of {EPISODES} episodes of {TURNS} turns, with {way} that sleeps {_mean_seconds:g} s on average"
    )
    return Row(work, "the slowest episode's sleep", f"at most {TARGET}x", measured, ratio <= TARGET)


def run(device: torch.device | str) -> list[Callable[[], Iterator[Row]]]:
    return [partial(steps, mean) for mean in MEAN_SECONDS]
