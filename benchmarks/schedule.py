"""The continuous schedule against sampling in batches, in the real trainer, where sampling costs as much as learning.

Both GPUs are clocks, so that two cores can stand for them. The server is a stand-in for SGLang that decodes a fixed
number of samples at once, of log-normal lengths. Each step of the quick start's model is padded to a fixed time.
"""

import asyncio
import json
import math
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.timing import Row, duration, sized
from trainers import load_config, train
from trainers.policy import Policy
from trainers.quickstart import small_moe
from trainers.quickstart.task import build_tokenizer, problems

GROUPS, GROUP_SIZE, SLOTS = 8, 4, 16
MEDIAN, SIGMA, LONGEST = 8, 1.0, 56
LEARNING_SECONDS, BOUND = sized(1.0, 0.05), 4
STEPS, UNTIMED = sized((16, 4), (3, 1))


def run(device: str) -> list[Any]:
    return [schedules]


def schedules() -> Iterator[Row]:
    """Batches that are sampled ahead take the time of their sampling, whatever the bound."""
    batches = min(_step_seconds("batches", bound)[0] for bound in sized((1, BOUND), (1,)))
    seconds, busy = _step_seconds("continuous", BOUND)
    work = f"A step on the continuous schedule, {duration(LEARNING_SECONDS)} of learning, staleness up to {BOUND}"
    yield Row.speedup(work, f"batches, staleness 1 or {BOUND}", seconds, batches, 1.5)
    yield Row("The trainer's busy share of it", "", "85%", f"{busy:.0%}", busy >= 0.85)


def even(completions: list[str], **_: Any) -> list[float]:
    return [len(text) % 2 for text in completions]


def _length(seed: int) -> int:
    return min(math.ceil(random.Random(seed).lognormvariate(math.log(MEDIAN), SIGMA)), LONGEST)


def _step_seconds(schedule: str, bound: int) -> tuple[float, float]:
    """The mean of a step, and the share of it in `Policy.learn`."""
    learn, learning = Policy.learn, []

    def padded(*arguments: Any) -> Any:
        began = time.perf_counter()
        metrics = learn(*arguments)
        time.sleep(max(began + LEARNING_SECONDS - time.perf_counter(), 0))
        learning.append(time.perf_counter() - began)
        return metrics

    with tempfile.TemporaryDirectory() as name, _serving() as url, mock.patch.object(Policy, "learn", padded):
        folder = Path(name)
        small_moe().save_pretrained(folder / "model")
        build_tokenizer().save_pretrained(folder / "model")
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems(256, 0)))
        settings = f"""
            model.name={folder}/model data.prompts={folder}/prompts.jsonl output_dir={folder}/run wandb.mode=disabled
            reward.functions=[benchmarks.schedule:even] check.samples=0 steps={STEPS + bound} model.dtype=float32
            rollout.groups={GROUPS} rollout.group_size={GROUP_SIZE} rollout.max_new_tokens={LONGEST} rollout.top_k=0
            rollout.top_p=1 sampler.kind=sglang sampler.routes=false sampler.schedule={schedule}
            sampler.max_staleness={bound} sampler.server.url={url} sampler.server.verify=false
            sampler.server.concurrency={2 * SLOTS}
        """
        train(load_config(None, settings.split()))
        rows = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))
    assert max(row["mismatch/staleness_max"] for row in rows) <= bound
    # The first steps fill the pipeline, and the last only empty it.
    seconds = statistics.mean(row["time/step"] for row in rows[UNTIMED:STEPS])
    return seconds, statistics.mean(learning[UNTIMED:STEPS]) / seconds


class _Server:
    """With every slot in use, it samples a step's tokens in the time of a step's learning."""

    def __init__(self) -> None:
        self._slots, self._version, self._paused_at, self._lost = asyncio.Semaphore(SLOTS), "default", None, 0.0
        tokens = GROUPS * GROUP_SIZE * statistics.mean(map(_length, range(10_000)))
        self._token_seconds = LEARNING_SECONDS * SLOTS / tokens

    async def connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
        size = next((int(line.split()[1]) for line in lines if line.startswith("content-length")), 0)
        reply = json.dumps(await self._answer(first.split()[1], json.loads(await reader.readexactly(size) or "{}")))
        writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(reply)}\r\n\r\n{reply}".encode())
        writer.close()

    def _clock(self) -> float:
        """It stands still while the server is paused."""
        return (self._paused_at or time.perf_counter()) - self._lost

    async def _answer(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        if path == "/generate":
            return await self._generate(body)
        if path == "/pause_generation":
            self._paused_at = time.perf_counter()
        elif path == "/continue_generation" and self._paused_at:
            self._paused_at, self._lost = None, self._lost + time.perf_counter() - self._paused_at
        self._version = body.get("new_version", self._version)
        return {"weight_version": self._version, "max_req_input_len": 64, "sampling_backend": "pytorch"}

    async def _generate(self, body: dict[str, Any]) -> dict[str, Any]:
        length = _length(body["sampling_params"]["sampling_seed"])
        async with self._slots:
            version, end = self._version, self._clock() + length * self._token_seconds
            while (left := end - self._clock()) > 0:
                await asyncio.sleep(left)
        meta = {"finish_reason": {"type": "length"}, "output_token_logprobs": [[-2.5, 1, None]] * length}
        meta["weight_versions"] = [{"version": version, "start": 0, "end": length}]
        return {"output_ids": [1] * length, "meta_info": meta}


@contextmanager
def _serving() -> Iterator[str]:
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(_Server().connect, "127.0.0.1", 0, backlog=1024))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)
