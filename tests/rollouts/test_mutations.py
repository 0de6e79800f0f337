"""Whatever is done to a valid payload or file, the result is valid or a ReplayError."""

import copy
import dataclasses
import gzip
import json
import lzma
import math
import random

import pytest

import replay
from replay import ReplayError
from tests.models import DATA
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


def slot_by_depth(node, chance):
    """Picked evenly, nearly every slot of a real capture would be one of its many logprobs."""
    key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    goes_on = isinstance(node[key], dict | list) and node[key] and chance.random() < 0.85
    return slot_by_depth(node[key], chance) if goes_on else (node, key)


def mutate(value, chance, by_depth=False):
    value = copy.deepcopy(value)
    parent, key = slot_by_depth(value, chance) if by_depth else chance.choice(list(slots(value)))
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


REAL = [
    *("mask/generate_one_token", "mask/generate_stream_n2", "mask/chat_turn2_prompt_start", "mask/chat_stream_n2"),
    *("mask/completions_echo", "mask/completions_stream", "raw/generate_t0.7_trunc"),
]


def events_of(response):
    lines = [line.removeprefix(b"data:") for line in response.splitlines() if line.startswith(b"data: {")]
    return [json.loads(line) for line in lines or [response]]


def record(chunks, request):
    recorder = replay.Recorder(chunks, request=request)
    assert list(recorder) == chunks
    return recorder.experiences()


@pytest.mark.parametrize("name", REAL)
def test_captures_with_a_changed_structure(name, tmp_path):
    chance, path, outcomes = random.Random(name), tmp_path / "rollouts.json", set()
    request, response = capture(name)
    original = {"request": request, "response": events_of(response), "reward": 1, "group": "a"}
    for _ in range(30):
        mutated = mutate(original, chance, by_depth=True)
        path.write_text(json.dumps(mutated, indent=chance.choice([None, 1])))
        outcomes.add(valid_or_refused(lambda: replay.load(path)))
        if isinstance(mutated.get("response"), list):
            valid_or_refused(lambda sent=mutated: record(sent["response"], sent.get("request")))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", [name for name in REAL if "stream" in name])
def test_streams_whose_pieces_are_damaged_lost_repeated_or_swapped(name):
    chance, outcomes = random.Random(name), set()
    request, response = capture(name)
    for _ in range(60):
        size = chance.choice([50, 1000])
        cuts = [response[start : start + size] for start in range(0, len(response), size)]
        pieces = chance.choice([cuts, response.splitlines(keepends=True)])
        at = chance.randrange(len(pieces) - 1)
        one, other = pieces[at : at + 2]
        pieces[at : at + 2] = chance.choice([[damage(one, chance), other], [other], [one, one, other], [other, one]])
        outcomes.add(valid_or_refused(lambda pieces=pieces: record(pieces, request)))
    assert outcomes == {True, False}


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress], ids=["plain", "gzip", "xz"])
def test_damaged_files_of_captures(compress, tmp_path):
    chance, path = random.Random(0), tmp_path / "rollouts"
    request, response = capture("mask/chat_turn2_prompt_start")
    text = json.dumps([{"request": request, "response": json.loads(response)}] * 2, indent=1)
    files = [compress(text.encode(encoding)) for encoding in ("utf-8", "utf-16")]
    outcomes = []
    for data in [*files, *(damage(chance.choice(files), chance) for _ in range(40))]:
        path.write_bytes(data)
        outcomes.append(valid_or_refused(lambda: replay.load(path)))
    assert all(outcomes[:2])
    assert not all(outcomes)


def test_a_damaged_parquet_footer_does_not_abort_the_process(tmp_path):
    data = (DATA / "rollouts_v1.parquet").read_bytes()
    # In Thrift, the first column's repetition, OPTIONAL, becomes REQUIRED. Its statistics no longer fit it.
    optional = b"\x25\x02\x18\x15replay_format_version"
    (tmp_path / "a.parquet").write_bytes(data.replace(optional, b"\x25\x00" + optional[2:]))
    with pytest.raises(ReplayError, match="damaged"):
        replay.load(tmp_path / "a.parquet")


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
