"""Other trainers' dumps, files of plain tensors, and JSON lines of `Experience`'s own fields."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import replay
from replay import ReplayError, ReplayWarning, Sampling
from tests.rollouts.dumped import dumped_samples
from tests.rollouts.test_tensors import SAMPLING, assert_same, packed, padded, sequences

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "storage.md").read_text()
BARE = {"support": None, "group": None, "sampling": None}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    with tarfile.open(ROOT / "tests" / "data" / "trainer_dumps.tar.xz") as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("dumps"), filter="data")
    return folder


@pytest.fixture(scope="module")
def samples():
    return dumped_samples()


@pytest.mark.parametrize(
    ("trainer", "differences"),
    [
        ("slime", lambda each: {"sampling": None}),
        ("miles", lambda each: BARE | {"group": each.group, "logprob_kind": "tempered"}),
        ("slime-train", lambda each: BARE | {"logprob_kind": "tempered"}),
        ("verl", lambda each: BARE | {"group": f"uid_{each.group}"}),
        ("verl-older", lambda each: BARE),
        ("prime-rl", lambda each: BARE | {"sampling": Sampling(0.7), "reward": None}),
    ],
)
def test_a_dump_gives_back_what_was_sampled(dumps, samples, trainer, differences):
    expected = [replace(each, **{"logprob_kind": "processed"} | differences(each)) for each in samples]
    assert_same(loaded := replay.load(dumps / trainer), expected)
    assert replay.collate(loaded).groups.tolist() == [0, 0, 1]
    assert loaded[1].origin.endswith("sample 1")


def test_labels_are_kept_through_saving(dumps, samples, tmp_path):
    first = {}
    for trainer in ("slime", "miles", "slime-train", "verl", "prime-rl"):
        replay.save(replay.load(dumps / trainer), tmp_path / trainer)
        first[trainer] = replay.load(tmp_path / trainer)[0]
    assert first["slime"].weight_versions == first["verl"].weight_versions == (("3", 0, 9),)
    assert (first["slime"].finish_reason, first["slime"].info["label"]) == ("length", "45")
    assert (first["miles"].info["metadata"], first["verl"].info["data_source"]) == ({"level": 2}, "maths")
    assert first["slime-train"].info["trainer_logprobs"] == (2 * samples[0].logprobs).tolist()
    assert first["prime-rl"].info == {"env_name": "maths", "advantages": [-0.5] * 9}


def test_the_users_settings_apply_and_the_config_is_checked(dumps):
    settings = {"sampling": Sampling(0.9, top_p=0.5), "logprob_kind": "raw"}
    verl, prime = (replay.load(dumps / trainer, **settings)[0] for trainer in ("verl", "prime-rl"))
    assert (verl.sampling, prime.sampling, verl.logprob_kind) == (settings["sampling"], Sampling(0.7, top_p=0.5), "raw")
    for trainer in ("verl", "prime-rl", "slime"):
        with pytest.raises(ReplayError, match="another model"):
            replay.load(dumps / trainer, config={"num_hidden_layers": 24, "num_experts_per_tok": 2})
    with pytest.raises(ReplayError, match="no support"):
        replay.load(dumps / "miles", require=["support"])


@pytest.mark.slow
def test_jagged_tensors_open_in_a_fresh_process(dumps, samples):
    script = "import sys, replay; print(replay.load(sys.argv[1])[2].routed_experts.sum().item())"
    printed = subprocess.check_output([sys.executable, "-c", script, dumps / "verl"], cwd=ROOT, text=True)
    assert int(printed) == samples[2].routed_experts.sum()


def slime_file(dumps, path, **changes):
    dump = torch.load(dumps / "slime" / "0.pt")
    dump["samples"][0] |= {name: new(dump["samples"][0][name]) for name, new in changes.items()}
    torch.save(dump, path)
    return path


def test_filler_is_never_a_route(dumps, samples, tmp_path):
    path = slime_file(dumps, tmp_path / "0.pt", rollout_routed_experts=lambda rows: F.pad(rows[2:], (0, 0, 0, 0, 2, 0)))
    with pytest.warns(ReplayWarning, match="all zeros"):
        routes = replay.load(path)[0].routed_experts
    assert (routes[:2] == -1).all() and routes[2:].equal(samples[0].routed_experts[2:])
    ends_in_a_tools_output = {
        "loss_mask": lambda _: [1] * 6 + [0] * 3,
        "rollout_routed_experts": lambda rows: rows[:-3],
    }
    routes = replay.load(slime_file(dumps, path, **ends_in_a_tools_output))[0].routed_experts
    assert (routes[-3:] == -1).all() and routes[:-3].equal(samples[0].routed_experts[:-3])


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("rollout_log_probs", lambda _: None, "no rollout_log_probs"),
        ("rollout_log_probs", lambda values: values[1:], "8 entries for a response of 9"),
        ("rollout_routed_experts", lambda rows: rows[-9:], "routed_experts has 9 rows"),
        ("rollout_routed_experts", lambda rows: rows[1:], "routed_experts has .* rows"),
        ("response_length", lambda _: 10**6, "leaves no prompt"),
        ("tokens", lambda _: "text", "tokens"),
    ],
)
def test_a_bad_sample_is_named_or_skipped(dumps, tmp_path, field, change, message):
    path = slime_file(dumps, tmp_path / "0.pt", **{field: change})
    with pytest.raises(ReplayError, match=f"0.pt sample 0: .*{message}"):
        replay.load(path)
    with pytest.warns(ReplayWarning, match="Skipped 1"):
        assert len(replay.load(path, skip_bad=True)) == 2


def test_rewards_that_are_dicts_warn(dumps, tmp_path):
    with pytest.warns(ReplayWarning, match="dicts"):
        first = replay.load(slime_file(dumps, tmp_path / "0.pt", reward=lambda _: {"score": 1.0}))[0]
    assert (first.reward, first.info["reward"]) == (None, {"score": 1.0})


def test_pickled_code_never_runs(dumps, tmp_path):
    class Touches:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    assert len(replay.load(slime_file(dumps, tmp_path / "0.pt", metadata=lambda _: {"object": Touches()}))) == 3
    torch.save(Touches(), tmp_path / "alone.pt")
    np.savez(tmp_path / "objects.npz", input_ids=np.array([Touches()]))
    for name in ("alone.pt", "objects.npz"):
        with pytest.raises(ReplayError, match=name):
            replay.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_dump_that_was_cut_short_is_refused(dumps, tmp_path):
    for file in (each for each in dumps.rglob("*") if each.suffix in (".pt", ".dp", ".bin")):
        (tmp_path / file.name).write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        with pytest.raises(ReplayError, match=f"{file.name}: .*damaged"):
            replay.load(tmp_path / file.name)


def test_micro_batches_of_another_layout_are_refused(dumps, tmp_path):
    batches = msgpack.unpackb((dumps / "prime-rl" / "step_1" / "rank_0.bin").read_bytes())
    (tmp_path / "rank_0.bin").write_bytes(msgpack.packb([fields[:5] + fields[6:] for fields in batches]))
    with pytest.raises(ReplayError, match=r"rank_0\.bin"):
        replay.load(tmp_path)


def test_verls_text_log_says_what_to_dump_instead(tmp_path):
    (tmp_path / "1.jsonl").write_text('{"input": "1 + 1", "output": "2", "score": 1.0, "step": 1}\n')
    with pytest.raises(ReplayError, match=r"line 1: .*skip\.rollout_tq"):
        replay.load(tmp_path)


@pytest.mark.parametrize("layout", [padded, packed])
@pytest.mark.parametrize("suffix", ["safetensors", "npz", "pt"])
def test_a_file_of_arguments_is_found_beside_weights(tmp_path, layout, suffix):
    tensors = layout(expected := [replace(each, group=1) for each in sequences()])
    tensors |= {"groups": torch.ones(3, dtype=torch.long)}
    texts = {"sampling": json.dumps(asdict(tensors.pop("sampling"))), "logprob_kind": tensors.pop("logprob_kind")}
    write = {
        "safetensors": lambda path, tensors, texts: safetensors.torch.save_file(tensors, path, texts),
        "npz": lambda path, tensors, texts: np.savez_compressed(path, **tensors, **texts),
        "pt": lambda path, tensors, texts: torch.save(tensors | texts, path),
    }[suffix]
    write(tmp_path / f"step.{suffix}", tensors, texts)
    write(tmp_path / f"model.{suffix}", {"weight": torch.ones(2)}, {"format": "pt"})
    assert_same(replay.load(tmp_path), expected)
    write(tmp_path / f"step.{suffix}", tensors | {"advantages": torch.ones(3)}, {})
    with pytest.warns(ReplayWarning, match="advantages"):
        assert_same(replay.load(tmp_path, sampling=SAMPLING, logprob_kind="processed"), expected)
    with pytest.raises(ReplayError, match=r"lacks input_ids.*weight"):
        replay.load(tmp_path / f"model.{suffix}")


def test_what_unpacks_past_the_limit_is_refused(tmp_path):
    names = ("input_ids", "completion_mask", "logprobs")
    np.savez_compressed(tmp_path / "a.npz", **dict.fromkeys(names, np.zeros((100, 1000))))
    torch.save(dict.fromkeys(names, torch.zeros(1).expand(10**6, 10**6)), tmp_path / "a.pt")
    for name in ("a.npz", "a.pt"):
        with pytest.raises(ReplayError, match="max_record_bytes"):
            replay.load(tmp_path / name, max_record_bytes=10**5)


def run_recipe(trainer, batch):
    exec(re.search(rf"(?s)```py\n(# {trainer}.*?)```", PAGE)[1], {"torch": torch, "batch": batch})
    return replay.load("rollouts.pt")


def test_the_documented_lines_save_skyrl_and_openrlhf(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left, right = padded(expected := sequences(), "left"), padded(expected)
    expected = [replace(each, **BARE, reward=None, logprob_kind=None) for each in expected]
    filler = left["attention_mask"] == 0
    filler[0, 4], filler[:, -1], expected[0].routed_experts[0] = True, True, -1
    left["routed_experts"][filler] = torch.arange(2, dtype=torch.int16)
    batch = {
        "sequences": left["input_ids"],
        "attention_mask": left["attention_mask"],
        "loss_mask": left["completion_mask"][:, -6:].float(),
        "rollout_logprobs": left["logprobs"][:, -6:],
        "rollout_expert_indices": left["routed_experts"].to(torch.uint8),
        "router_padding_mask": filler,
    }
    assert_same(run_recipe("SkyRL", batch), expected)

    batch = SimpleNamespace(sequences=right["input_ids"], attention_mask=right["attention_mask"])
    batch.action_mask, batch.rollout_log_probs = right["completion_mask"][:, 1:].bool(), right["logprobs"][:, 1:]
    batch.action_log_probs = 2 * batch.rollout_log_probs
    assert_same(loaded := run_recipe("OpenRLHF", batch), [replace(each, routed_experts=None) for each in expected])
    assert loaded[0].info["trainer_logprobs"].equal(2 * expected[0].logprobs)


def test_json_lines_of_an_experiences_fields_lose_nothing(tmp_path):
    expected = [
        replace(each, weight_versions=[("7", 0, 1)], engine="sglang", finish_reason="stop", info={"answer": 4})
        for each in sequences()
    ]
    lines = [json.dumps(asdict(each) | {"response": "text"}, default=torch.Tensor.tolist) for each in expected]
    (tmp_path / "own.jsonl").write_text("\n".join(lines))
    assert_same(loaded := replay.load(tmp_path), expected)
    for name in ("weight_versions", "engine", "finish_reason"):
        assert getattr(loaded[0], name) == getattr(expected[0], name)
    assert loaded[0].info == {"answer": 4, "response": "text"}


def test_the_documented_json_line_loads_and_its_faults_are_named(tmp_path):
    record = json.loads(re.search(r"(?s)```json\n(.*?)```", PAGE)[1])
    (path := tmp_path / "own.jsonl").write_text(json.dumps(record))
    (each,) = replay.load(path)
    assert (each.routed_experts.tolist(), each.support.ids.tolist()) == (record["routed_experts"], [7, 9])
    assert (each.sampling, each.reward, each.info) == (Sampling(top_k=2), 1, {})
    faults = {"support": [[8]], "sampling": {"top-k": 2}, "logprobs": None, "routed_experts": [[[0, 3]]]}
    for name, value in [*faults.items(), ("logprobs", [0.4])]:
        path.write_text(json.dumps(record | {name: value}))
        with pytest.raises(ReplayError, match=f"(?i)line 1.*{name.rstrip('s')}"):
            replay.load(path)
