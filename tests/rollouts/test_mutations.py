"""Whatever is done to a valid payload or file, the result is valid or a ReplayError."""

import copy
import dataclasses
import json
import math
import random

import pytest

import replay
from replay import ReplayError
from tests.rollouts import payloads as p
from tests.rollouts.captures import capture
from tests.rollouts.test_formats import WHOLE_SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore::replay.ReplayWarning")

JUNK = [None, True, -1, 0, 1, 7, 2**31, 2**70, 10**400, 0.5, -9999.0, math.nan, math.inf, "", "x", "AAAA", "\ud800"]
JUNK += [[], {}, [None], [[]], [[1], 2], [-1], ["1"], {"a": 1}, [{}], {"data": "AAAA", "shape": [3], "dtype": "uint8"}]
JSON_SAMPLES = {name: pair for name, pair in WHOLE_SAMPLES.items() if "offline" not in name and "renderers" not in name}
JSON_SAMPLES["sglang cumulative"] = p.sglang_events(incremental=False), p.sglang_request()
JSON_SAMPLES["sglang incremental"] = p.sglang_events(incremental=True), p.sglang_request()
JSON_SAMPLES["renderers"] = (
    p.renderers_result(
        completion_logprobs=p.LOGPROBS,
        routed_experts=p.npy(p.ROUTES),
        sampler_support={"ids": [4, 7, 9], "counts": [2, 1], "logprobs": [-0.6931, -0.6932, 0], "replayed": False},
        mm_placeholders={"image": [{"offset": 0, "length": 2, "is_embed": [True, False]}]},
    ),
    p.vllm_request(logit_bias={"3": 1.0}),
)


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def mutate(value, chance):
    value = copy.deepcopy(value)
    parent, key = chance.choice(list(slots(value)))
    action = chance.random()
    if action < 0.2:
        del parent[key]
    elif action < 0.35 and isinstance(parent[key], list | str):
        parent[key] = parent[key][:-1] if chance.random() < 0.5 else parent[key] * 2
    else:
        parent[key] = copy.deepcopy(chance.choice(JUNK))
    return value


def damage(data, chance):
    position = chance.randrange(len(data))
    edits = [b"", bytes([chance.randrange(256)]), b'"', b"\n", b"[", b"-", b"9"]
    return data[:position] + chance.choice(edits) + (data[position + 1 :] if chance.random() < 0.9 else b"")


def valid_or_refused(read):
    try:
        experiences = list(read())
    except ReplayError:
        return False
    for experience in experiences:
        assert len(dataclasses.replace(experience).logprobs) == experience.completion_length
        assert experience.logprobs[experience.action_mask].isfinite().all()
        assert (experience.tokens >= 0).all()
        replay.collate([experience])
    return True


@pytest.mark.parametrize("name", JSON_SAMPLES)
def test_mutated_payloads(name):
    chance, outcomes = random.Random(name), set()
    response, request = JSON_SAMPLES[name]
    for _ in range(150):
        mutated = mutate({"response": response, "request": request}, chance)
        arguments = mutated.get("response"), mutated.get("request")
        outcomes.add(valid_or_refused(lambda a=arguments: replay.decode(a[0], request=a[1], config=p.CONFIG)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["generate_prompt_start_full", "completions_stream", "chat_stream_n2"])
def test_damaged_captures(name):
    chance = random.Random(name)
    request, response = capture(f"mask/{name}")
    outcomes = {valid_or_refused(lambda: replay.decode(damage(response, chance), request=request)) for _ in range(100)}
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["rollouts.jsonl", "rollouts.json", "rollouts.arrow", "rollouts.parquet"])
def test_damaged_files(name, tmp_path):
    chance, path, outcomes = random.Random(name), tmp_path / name, set()
    records = [{"request": p.vllm_request(), "response": p.vllm_response(), "reward": [1], "group": "a"}] * 2
    if name.endswith(("arrow", "parquet")):
        replay.save([p.experience(prompt_embeds=[[1.0]] * 3, info={"a": 1}, sampling=replay.Sampling())] * 8, path)
    else:
        path.write_text("\n".join(map(json.dumps, records)) if name.endswith("l") else json.dumps(records, indent=1))
    data = path.read_bytes()
    for attempt in range(60):
        damaged = tmp_path / f"{attempt}-{name}"
        damaged.write_bytes(damage(data, chance))
        outcomes.add(valid_or_refused(lambda damaged=damaged: replay.load(damaged)))
    assert outcomes == {True, False}
