"""A small file that unpacks to a huge record is refused before it fills the memory."""

import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replay
from replay import ReplayError
from replay.rollouts.files import records
from tests.rollouts import payloads as p
from tests.rollouts.test_loading import LINES, RECORDS, peak_bytes

REFUSAL = "more than [0-9,]+ bytes.*max_record_bytes.*--max-record-bytes"
CHUNK = json.dumps({"choices": [{"index": 0, "token_ids": [1], "text": "x" * 500}]}).encode()
COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}
# How each file begins, and what it then repeats.
ENDLESS = {
    "line": (LINES[0].encode() + b'\n{"a": "', b"x"),
    "line that is not JSON": (b"", b"\xff"),
    "blank line": (b"", b" "),
    "blank lines": (LINES[0].encode(), b"\n"),
    "document": (b'{\n "a": [', b"1000000,\n"),
    "string in an array": (b'[{"a": "', "✓".encode()),
    "blanks in an array": (b"[", b"\n"),
    "array of chunks": (b"[", CHUNK + b","),
    "event": (b"data: ", b"x"),
    "events": (b"", b"data: " + CHUNK + b"\n\n"),
}


@pytest.mark.parametrize(
    ("layout", "compression"),
    [*((layout, "gzip") for layout in ENDLESS), *(("line", name) for name in COMPRESSORS if name != "gzip")],
)
def test_an_endless_record_is_refused_in_the_memory_of_the_limit(layout, compression, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK", 2**14)
    (start, filler), compress, path = ENDLESS[layout], COMPRESSORS[compression], tmp_path / "rollouts"
    path.write_bytes(compress(LINES[0].encode()))
    assert len(replay.load(path)) == 1
    path.write_bytes(compress(start) + compress(filler * (2**18 // len(filler))) * 64)

    def refuse():
        with pytest.raises(ReplayError, match=rf"rollouts line \d.*{REFUSAL}"):
            replay.load(path, max_record_bytes=2**17, skip_bad=True)

    assert peak_bytes(refuse)[1] < 2**21


@pytest.mark.parametrize("block", [64, 2**20])
@pytest.mark.parametrize("layout", ["{}\n\n{}\n{}\n", "[{},\n{} , {}]"])
def test_the_limit_is_on_the_bytes_of_each_record(layout, block, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_BLOCK", block)
    path, size = tmp_path / "rollouts.json", len(LINES[0].encode())
    path.write_bytes(layout.format(*LINES).encode())
    assert [each.reward for each in replay.load(path, max_record_bytes=size)] == [1, 2, 3]
    with pytest.raises(ReplayError, match=f"line 1.*{REFUSAL}"):
        replay.load(path, max_record_bytes=size - 1)


def test_a_request_beside_its_response_is_bounded_too(tmp_path):
    (tmp_path / "a.response.json").write_text(json.dumps(RECORDS[0]["response"]))
    (tmp_path / "a.request.json").write_text(json.dumps(RECORDS[0]["request"]) + " " * 5000)
    with pytest.raises(ReplayError, match=rf"a\.request\.json.*{REFUSAL}"):
        replay.load(tmp_path, max_record_bytes=5000)


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1GB", True, None])
def test_the_limit_is_a_positive_integer(limit, tmp_path):
    with pytest.raises(ReplayError, match="max_record_bytes must be"):
        replay.load(tmp_path, max_record_bytes=limit)


LARGE = {
    "text": {"info": {"note": "x" * 2**21}},
    "numbers": {"tokens": [0] * 2**19, "prompt_length": 2**19 - 2, "routed_experts": None, "support": None},
}


@pytest.mark.parametrize("content", LARGE)
@pytest.mark.parametrize("form", ["parquet", "arrow", "zstd", "lz4"])
def test_a_large_saved_row_is_refused_before_it_is_decompressed(form, content, tmp_path):
    path = tmp_path / f"saved.{'parquet' if form == 'parquet' else 'arrow'}"
    experiences = [p.experience(), p.experience(**LARGE[content])]
    replay.save(experiences, path)
    if form in ("zstd", "lz4"):
        table = pa.ipc.open_stream(path.read_bytes()).read_all()
        with pa.ipc.new_stream(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=form)) as writer:
            writer.write_table(table)
    p.assert_same(replay.load(path), experiences)
    before = pa.default_memory_pool().total_bytes_allocated()
    with pytest.raises(ReplayError, match=REFUSAL):
        list(replay.load(path, max_record_bytes=2**20))
    assert pa.default_memory_pool().total_bytes_allocated() - before < 2**19


def test_text_that_parquet_rows_share_is_held_once(tmp_path):
    path, note = tmp_path / "saved.parquet", "x" * 2**17
    replay.save([p.experience(info={"note": note})], path)
    pq.write_table(pq.read_table(path).take([0] * 200), path)
    before = pa.total_allocated_bytes()
    loaded = replay.load(path, max_record_bytes=2**20)
    assert loaded[199].info == {"note": note}
    assert pa.total_allocated_bytes() - before < 2**21
