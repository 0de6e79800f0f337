"""Files as people really save them."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import replay
from replay import ReplayError, ReplayWarning
from replay.rollouts.files import records, saved
from replay.rollouts.files.loading import Reader
from tests.rollouts import payloads as p
from tests.rollouts.captures import capture, unpack_captures
from tests.rollouts.payloads import assert_same

RECORDS = [
    {"request": p.vllm_request([11, 12, last]), "response": p.vllm_response(), "reward": last, "answer": "é ✓ \u2028"}
    for last in (1, 2, 3)
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
JSONL = "\n".join(LINES) + "\n"
PRETTY = json.dumps(RECORDS, indent=2, ensure_ascii=False)
SPELLINGS = {
    "no last newline": JSONL.strip().encode(),
    "bom": JSONL.encode("utf-8-sig"),
    "a bom per line": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "crlf": JSONL.replace("\n", "\r\n").encode(),
    "cr": JSONL.replace("\n", "\r").encode(),
    "utf-16": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": JSONL.encode("utf-16-be"),
    "blank lines": ("\n \n" + JSONL.replace("\n", "\n\n\t\n")).encode(),
    "array": json.dumps(RECORDS).encode(),
    "pretty array": PRETTY.encode("utf-16"),
    "pretty records": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "gzip": gzip.compress(JSONL.encode()),
    "gzip in members": b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
    "xz": lzma.compress(PRETTY.encode("utf-8-sig")),
    "bzip2": bz2.compress(JSONL.encode()),
    "zstd": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "bodies as text": "\n".join(
        json.dumps({**record, "request": json.dumps(record["request"]), "response": p.sse([record["response"]])})
        for record in RECORDS
    ).encode(),
}


@pytest.fixture
def write(tmp_path):
    def write(content, name="rollouts.jsonl"):
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_experiences(spelling, write):
    plain = replay.load(write(JSONL))
    assert [(each.reward, each.info) for each in plain] == [(last, {"answer": "é ✓ \u2028"}) for last in (1, 2, 3)]
    assert_same(replay.load(write(SPELLINGS[spelling], "other.txt")), plain)


@pytest.mark.parametrize("name", ["rollouts.jsonl.gz", "rollouts.jsonl.xz"])
@pytest.mark.parametrize("spelling", ["bom", "bzip2"])
def test_the_content_and_not_the_name_says_how_a_file_is_compressed(name, spelling, write):
    assert_same(replay.load(write(SPELLINGS[spelling], name)), replay.load(write(JSONL)))


def test_an_array_may_hold_whatever_python_writes(write):
    extra = {"floor": float("-inf"), "half a character": "\ud83d", "seed": 2**80}
    assert replay.load(write(json.dumps([{**RECORDS[0], "answer": extra}], indent=1)))[0].info == {"answer": extra}


def test_values_may_straddle_the_readers_blocks(write, monkeypatch):
    plain = replay.load(write(JSONL))
    for block in (16, 37, 1000):
        monkeypatch.setattr(records, "_BLOCK", block)
        loaded = replay.load(write(PRETTY, "pretty.json"))
        assert_same(loaded, plain)
        starts = [number for number, line in enumerate(PRETTY.split("\n"), 1) if line == "  {"]
        assert loaded[2].origin.endswith(f"pretty.json line {starts[2]}, item 3, sample 0")


def test_openai_batch_output(write):
    request, body = capture("mask/chat_n4_t0.7_trunc")
    good = {"id": "b1", "custom_id": "q7", "response": {"status_code": 200, "body": json.loads(body)}, "error": None}
    failed = {"id": "b2", "custom_id": "q8", "response": None, "error": {"message": "expired"}}
    sampling = replay.Sampling(0.7, 50, 0.9)
    with pytest.warns(ReplayWarning, match="Skipped 1 bad.*line 2.*expired"):
        loaded = replay.load(write([good, failed]), sampling=sampling, skip_bad=True)
    assert_same(loaded, replay.decode(body, request=request), ignore=("origin", "group", "info"))
    assert loaded[0].info == {"custom_id": "q7"}


def test_folders_and_globs_read_in_natural_order_with_distinct_groups(write, tmp_path):
    for step in (10, 9):
        write([{**RECORDS[0], "reward": step}], f"run/step-{step}.jsonl")
    write("notes", "run/README.md")
    write("{broken", "run/.step-11.jsonl")
    for path in (tmp_path / "run", tmp_path / "run/*", str(tmp_path / "**/step-*.jsonl")):
        batch = replay.collate(replay.load(path))
        assert (batch.rewards.tolist(), batch.groups.tolist()) == ([9, 10], [0, 1])
    assert [each.reward for each in replay.load([tmp_path / f"run/step-{step}.jsonl" for step in (10, 9)])] == [10, 9]


def test_groups_of_separate_loads_do_not_collide(write):
    both = replay.load(write(RECORDS[:1], "a.jsonl")) + replay.load(write(RECORDS[1:2], "b.jsonl"))
    assert replay.collate(both).groups.tolist() == [0, 1]


def test_responses_find_the_requests_saved_beside_them(tmp_path):
    folder = unpack_captures(tmp_path)
    assert [each.weight_versions[-1].version for each in replay.load(folder / "weights")][3:5] == ["1", "2"]
    request, body = capture("mask/generate_stream_n2")
    loaded = replay.load(folder / "mask/generate_stream_n2.response.sse")
    assert_same(loaded, replay.decode(body, request=request), ignore=("origin", "group"))


def test_rewards_and_groups_of_a_record(write):
    pair = {"request": p.vllm_request(), "response": {"choices": [p.vllm_choice(), p.vllm_choice(index=1)]}}
    loaded = replay.load(write([{**pair, "reward": [0, 1], "group": 5}, {**pair, "reward": 2, "group": 5}, pair]))
    assert [each.reward for each in loaded] == [0, 1, 2, 2, None, None]
    assert replay.collate(loaded).groups.tolist() == [0, 0, 0, 0, 1, 1]
    with pytest.raises(ReplayError, match=r"line 1: .*2 samples.*one for each"):
        replay.load(write([{**pair, "reward": [1]}]))


def test_a_bare_response_may_carry_its_reward(write):
    (loaded,) = replay.load(
        write([{**p.vllm_response(finish_reason="Length "), "prompt_token_ids": p.PROMPT, "reward": 2}])
    )
    assert (loaded.reward, loaded.finish_reason, loaded.sampling, loaded.info) == (2, "length", None, {})


def test_bare_sglang_results_are_grouped_by_prompt(write):
    items = [{**p.sglang_item(), "prompt_token_ids": [11, 12, last]} for last in (1, 1, 2, 2)]
    for content in (items, json.dumps(items), [items[:2], items[2:]]):
        assert replay.collate(replay.load(write(content), config=p.CONFIG)).groups.tolist() == [0, 0, 1, 1]


def test_stream_chunks_are_never_taken_for_samples(write):
    events = [{**event, "prompt_token_ids": p.PROMPT} for event in p.sglang_events(incremental=False)]
    assert [each.completion_length for each in replay.load(write(json.dumps(events)), config=p.CONFIG)] == [2]
    with pytest.raises(ReplayError, match="line 1: This is one chunk of a stream"):
        replay.load(write(events), config=p.CONFIG)


BAD_LINES = {
    "Broken JSON at column": LINES[0][:-30].encode(),
    "not valid UTF-8": LINES[0].replace("✓ \u2028", "").encode("latin-1"),
    "nested too deeply": b'{"a":' * 200_000,  # Python 3.12 parses some 10,000 levels
    "found the text 'It is 45.'.*token ids": b'{"prompt": "?", "response": "It is 45."}',
    "no response of vLLM": b'{"loss": 0.5}',
    "sample 0: .*outside its": json.dumps(
        {**RECORDS[0], "response": p.vllm_response(sampling_mask=[[4], [9]])}
    ).encode(),
}


@pytest.mark.parametrize("cause", BAD_LINES)
@pytest.mark.parametrize("position", [0, 2])
def test_a_bad_line_is_named_or_else_skipped_and_counted(cause, position, write):
    lines = [line.encode() for line in LINES]
    lines.insert(position, BAD_LINES[cause])
    path = write(b"\n\n".join(lines))
    with pytest.raises(ReplayError, match=f"rollouts.jsonl line {2 * position + 1}[:,] .*{cause}") as caught:
        replay.load(path)
    with pytest.warns(ReplayWarning, match="Skipped 1 bad"):
        loaded = replay.load(path, skip_bad=True)
    assert ([each.reward for each in loaded], loaded.skipped) == ([1, 2, 3], (str(caught.value),))


def test_a_record_that_lost_its_routes_is_named(write):
    path = write([{**RECORDS[0], "response": p.vllm_response(routed_experts=None)}, *RECORDS])
    with pytest.raises(ReplayError, match=r"line 1, sample 0.*--enable-return-routed-experts"):
        replay.load(path)
    with pytest.warns(ReplayWarning, match="Skipped 1 bad"):
        assert len(replay.load(path, require=["routes"], skip_bad=True)) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "is empty"),
        (gzip.compress(JSONL.encode())[:-20], "cannot be read.*cut short"),
        (PRETTY[:-40].encode(), r"line \d\d+: broken JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b"PK\x03\x04....", "zip archive"),
    ],
    ids=lambda _: "",
)
def test_a_file_that_cannot_be_read_to_its_end_is_never_skipped(content, message, write):
    with pytest.raises(ReplayError, match=f"rollouts.jsonl.*{message}"):
        replay.load(write(content), skip_bad=True)


def test_missing_inputs_are_named(tmp_path):
    with pytest.raises(ReplayError, match=r"absent\.jsonl: there is no such file"):
        replay.load(tmp_path / "absent.jsonl")
    with pytest.raises(ReplayError, match="holds no rollout files"):
        replay.load(tmp_path)


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def long_record(tokens):
    routes = np.tile(p.routes_of(range(64), layers=48, top_k=8, experts=256).astype(np.uint8), (tokens // 64, 1, 1))
    return routes, {
        "request": p.vllm_request([1] * (tokens - 1)),
        "response": p.vllm_response(routed_experts=p.npy(routes)),
    }


def test_long_routes_decode_within_a_small_multiple_of_the_payload():
    routes, record = long_record(32_768)
    payload = json.dumps(record["response"])
    (experience,), peak = peak_bytes(lambda: replay.decode(payload, request=record["request"]))
    assert peak < 3 * len(payload)
    assert np.array_equal(experience.routed_experts, routes)


def test_long_routes_take_the_same_meaning_off_the_fast_path(write):
    routes, record = long_record(256)
    text = record["response"]["choices"][0]["routed_experts"]
    escaped = json.dumps(record).replace("/", "\\/")
    (plain,) = replay.load(write(escaped))
    (with_copy,) = replay.load(write([{**record, "debug": {"routed_experts": text}}]))
    assert "\\/" in escaped
    assert np.array_equal(plain.routed_experts, routes)
    assert np.array_equal(with_copy.routed_experts, routes)
    assert with_copy.info == {"debug": {"routed_experts": text}}


@pytest.mark.parametrize("as_array", [False, True])
def test_converting_more_takes_no_more_memory(as_array, write, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "_BYTES_PER_BATCH", 50_000)
    monkeypatch.setattr(records, "_BLOCK", 50_000)
    record, peaks = long_record(128)[1], []
    replay.save([p.experience()], tmp_path / "out")
    for count in (6, 30):
        path = write(json.dumps([record] * count) if as_array else [record] * count)
        reader = Reader(path, None, None, None, (), skip_bad=False)
        peaks.append(peak_bytes(lambda reader=reader: replay.save(reader, tmp_path / "out"))[1])
    assert len(replay.load(tmp_path / "out")) == 30
    assert peaks[1] < 1.3 * peaks[0]


def test_a_batch_saved_beside_its_request_keeps_each_prompt(write):
    write(json.dumps(p.sglang_request(input_ids=[p.PROMPT, [1, 2, 3]])), "batch.request.json")
    loaded = replay.load(write(json.dumps([p.sglang_item()] * 2), "batch.response.json"), config=p.CONFIG)
    assert [each.tokens[:3].tolist() for each in loaded] == [p.PROMPT, [1, 2, 3]]


def test_a_folder_does_not_pass_over_files_it_cannot_unpack(write):
    write(b"\x28\xb5\x2f\xfd....", "b.jsonl.zst")
    with pytest.raises(ReplayError, match="zstd"):
        replay.load(write(JSONL).parent)
