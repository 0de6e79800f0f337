import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import replay
from replay import ReplayError, Sampling, Support
from replay.rollouts.files import saved
from tests.models import DATA, GRANITE_ROLLOUTS
from tests.rollouts.payloads import ROUTES, assert_same, experience

NAMES = ["saved.arrow", "saved.parquet", "saved"]


def every_field():
    """tests/data/rollouts_v1.arrow and .parquet hold these. Add to this list only along with a new file."""
    wide = np.where(ROUTES == 7, 511, ROUTES.astype(np.int16))
    wide[0], wide[:, 0] = -1, -1
    full = experience(
        logprobs=[None, -0.5],
        routed_experts=wide,
        support=Support.from_rows([[4, 7], []], [[-1.5, None], []]),
        sampling=Sampling(0.7, 5, 0.9, min_p=0.01, repetition_penalty=1.1, presence_penalty=0.2, logit_bias={3: -1}),
        logprob_kind="processed",
        reward=0.1,
        group=7,
        finish_reason="stop",
        stop_reason=9,
        weight_versions=[("1", 0, 1), ("2", 1, 2)],
        engine="sglang",
        multi_modal_inputs={
            "pixel_values": torch.arange(6.0).view(2, 3).T,
            "image_grid_thw": torch.tensor([[1, 2, 2]]),
        },
        placeholders={"image": [(0, 2, [True, False])]},
        prompt_embeds=torch.arange(6).view(3, 2).bfloat16(),
        is_token_ids=[True, False, True],
        assistant_tokens_mask=[0, 1, 0],
        info={"answer": "é ✓", "messages": [{"role": "user", "content": None}]},
        origin="a.jsonl line 1, sample 0",
    )
    head = experience(support=Support([1], [1, 0], replayed=False), action_mask=[1, 0], group="7", origin="head")
    empty = replay.Experience(tokens=[5], prompt_length=1, logprobs=[], finish_reason="abort", origin="empty")
    return [full, head, empty]


@pytest.fixture(scope="module")
def granite():
    return replay.load(GRANITE_ROLLOUTS)


@pytest.mark.parametrize("name", NAMES)
def test_every_field_survives(name, tmp_path):
    replay.save(every_field(), tmp_path / name)
    assert_same(replay.load(tmp_path / name), every_field(), ignore=())


@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_version_1_files_still_open(suffix):
    assert_same(replay.load(DATA / f"rollouts_v1.{suffix}"), every_field(), ignore=())


@pytest.mark.parametrize("name", NAMES[:2])
def test_real_rollouts_take_about_a_byte_per_expert_id(name, granite, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "_BYTES_PER_BATCH", 500_000)
    replay.save(iter(granite), tmp_path / name)
    loaded = replay.load(tmp_path / name)
    assert_same(loaded[::-3], granite[::-3], ignore=())
    assert (tmp_path / name).stat().st_size < 1.15 * sum(each.routed_experts.numel() for each in granite)


def test_datasets_opens_the_files_and_what_it_writes_back_loads(tmp_path):
    for name, arguments in [
        ("saved", {"path": str(tmp_path / "saved")}),
        ("saved.parquet", {"path": "parquet", "data_files": str(tmp_path / "saved.parquet")}),
    ]:
        replay.save(every_field(), tmp_path / name)
        with pytest.MonkeyPatch.context() as patch:
            # Otherwise `datasets` reports each use of its loaders to the hub.
            patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
            dataset = datasets.load_dataset(**arguments, split="train", cache_dir=str(tmp_path / "cache"))
        assert (dataset[0]["tokens"], list(dataset["reward"])) == ([11, 12, 13, 7, 9], [0.1, None, None])
    dataset.select([2, 0]).save_to_disk(tmp_path / "chosen")
    assert_same(replay.load(tmp_path / "chosen"), every_field()[::-2])


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_that_another_tool_wrote_back_loads(encoding, tmp_path):
    table = pq.read_table(DATA / "rollouts_v1.parquet").append_column("tags", [[["a"], [], None]])
    encodings = dict.fromkeys(["origin", "info", "routed_experts"], encoding)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2, use_dictionary=False, column_encoding=encodings)
    assert_same(replay.load(tmp_path), every_field(), ignore=())


def test_loading_maps_the_file_and_decodes_only_what_is_asked_for(granite, tmp_path, monkeypatch):
    replay.save(granite, tmp_path)
    decoded, from_row = [], saved.from_row
    monkeypatch.setattr(saved, "from_row", lambda row: decoded.append(row) or from_row(row))
    before = pa.total_allocated_bytes()
    loaded = replay.load(tmp_path)
    assert (len(loaded), len(decoded)) == (64, 0)
    assert pa.total_allocated_bytes() - before < 10_000
    loaded[-1].routed_experts.zero_()
    assert_same([loaded[-1]], [granite[-1]])
    assert len(decoded) == 2


def test_a_folder_grows_by_a_file_per_step_and_holds_no_file_open(tmp_path):
    resource = pytest.importorskip("resource")
    for step in range(30):
        replay.save([experience(reward=step)] * (step % 3), tmp_path / f"step-{step}.{NAMES[step % 2].split('.')[1]}")
    with (tmp_path / "step-0.arrow").open() as probe:
        lowest_free = probe.fileno()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free + 12, limits[1]))
    try:
        loaded = replay.load(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [each.reward for each in loaded] == [step for step in range(30) for _ in range(step % 3)]
    assert loaded[2].origin == f"{tmp_path / 'step-2.arrow'} row 1"


@pytest.mark.parametrize("name", NAMES)
def test_a_failed_save_changes_nothing(name, tmp_path):
    def interrupted():
        yield experience()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay.save(interrupted(), tmp_path / name)
    assert not list(tmp_path.iterdir())
    replay.save(every_field(), tmp_path / name)
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(ReplayError, match=r"Experience 1: info cannot be saved.*object"):
        replay.save([experience(), experience(info={"handle": object()})], tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == files
    assert_same(replay.load(tmp_path / name), every_field())


@pytest.mark.parametrize("name", NAMES)
def test_saving_over_a_file_that_is_being_read(name, tmp_path):
    replay.save(every_field(), tmp_path / name)
    loaded = replay.load(tmp_path / name)
    replay.save((each for each in loaded if each.reward is None), tmp_path / name)
    assert_same(loaded, every_field())
    assert_same(replay.load(tmp_path / name), every_field()[1:])


def test_arguments_fill_in_only_what_was_unknown(tmp_path):
    replay.save(every_field(), tmp_path)
    known, unknown, _ = replay.load(tmp_path, sampling=Sampling(0.5), logprob_kind="raw")
    assert (known.sampling.temperature, known.logprob_kind) == (0.7, "processed")
    assert (unknown.sampling.temperature, unknown.logprob_kind) == (0.5, "raw")


def test_files_that_cannot_be_trusted_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "saved.parquet"
    datasets.Dataset.from_dict({"text": ["a"]}).to_parquet(path)
    with pytest.raises(ReplayError, match=r"not written by replay\.save"):
        replay.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(saved, "FORMAT_VERSION", 3)
        replay.save([experience(episode=1)], path)
    with pytest.raises(ReplayError, match=r"version 3.*Upgrade"):
        replay.load(path)
    for name in NAMES[:2]:
        replay.save([experience()], tmp_path / name)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-8])
        with pytest.raises(ReplayError, match="copied whole"):
            replay.load(tmp_path / name)


def test_targets_that_cannot_be_written_are_refused(tmp_path):
    with pytest.raises(ReplayError, match="not text"):
        replay.save([experience()], tmp_path / "rollouts.jsonl")
    (tmp_path / "notes").write_text("keep")
    with pytest.raises(ReplayError, match="Cannot write"):
        replay.save([experience()], tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "keep"


def test_bad_rows_are_skipped_and_counted(tmp_path):
    replay.save([experience(reward=0), experience(routed_experts=None), experience(reward=2)], tmp_path)
    with pytest.warns(replay.ReplayWarning, match="Skipped 1 bad.*row 1.*no routes"):
        loaded = replay.load(tmp_path, require=["routes"], skip_bad=True)
    assert [each.reward for each in loaded] == [0, 2]


def test_the_cache_that_datasets_leaves_in_the_folder_is_not_read(tmp_path):
    replay.save(every_field(), tmp_path)
    datasets.Dataset.from_file(str(tmp_path / saved.FILE_IN_FOLDER)).map(lambda _: {"reward": 1.0})
    assert len(list(tmp_path.iterdir())) == 2
    assert_same(replay.load(tmp_path), every_field())
