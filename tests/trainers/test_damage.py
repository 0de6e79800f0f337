"""Writes that fail, and run folders that have changed since they were written."""

import json
import os
import resource
import shutil
import stat
from contextlib import contextmanager

import pytest
import xxhash

import replay
from replay import ReplayError, ReplayWarning
from tests.distributed import run_ranks
from tests.trainers.runs import ascii_tokenizer, rows, run
from trainers import checkpoint, load_config, train
from trainers.policy import Policy


@pytest.fixture(scope="module")
def three_steps(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three-steps")
    umask = os.umask(0o022)
    try:
        run(folder, *shop.recorded, "steps=3", "checkpoint={every: 1, keep: 3}")
    finally:
        os.umask(umask)
    return folder


@pytest.fixture
def folder(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def zero_the_end(file):
    file.write_bytes(file.read_bytes()[:-40] + bytes(40))


def test_every_file_is_readable_by_others_and_has_its_checksum(three_steps):
    assert {stat.S_IMODE(path.stat().st_mode) for path in three_steps.rglob("*.safetensors")} == {0o644}
    saved = three_steps / "checkpoints/step-000003"
    expected = {str(path.relative_to(saved)): xxhash.xxh3_64_hexdigest(data) for path, data in contents(saved).items()}
    del expected["state.json"]
    assert json.loads((saved / "state.json").read_text())["xxh3_64"] == expected


@pytest.mark.parametrize("name", ["model/model.safetensors", "optimizer/00000.safetensors", "state.json"])
def test_zeros_in_a_checkpoint_are_refused_and_the_last_good_one_is_named(shop, folder, name):
    for step, advice in [
        (3, "last good one is .*step-000002:"),
        (2, "last good one is .*step-000001:"),
        (1, "no good"),
    ]:
        zero_the_end(folder / f"checkpoints/step-00000{step}" / name)
        before = contents(folder)
        with pytest.raises(ReplayError, match=f"step-00000{step} is damaged \\({name}.*{advice}"):
            run(folder, *shop.recorded, "resume=true")
        assert contents(folder) == before


def test_a_finished_run_resumes_with_blank_lines_and_keeps_its_tokens(shop, folder):
    metrics, logged, tokens = folder / "metrics.jsonl", rows(folder), (folder / "tokens.json").read_text()
    metrics.write_bytes(b"\n" + metrics.read_bytes().rstrip().replace(b"\n", b"\r\n \n\n"))
    run(folder, *shop.recorded, "steps=3", "resume=true")
    assert (folder / "tokens.json").read_text() == tokens and rows(folder) == logged


def test_a_resume_from_an_earlier_checkpoint_forgets_what_came_later(shop, folder):
    (folder / "checkpoints/step-000003").rename(folder / "checkpoints/step-000003.bad")
    run(folder, *shop.recorded, "steps=2", "resume=true")
    assert [row["step"] for row in rows(folder)] == [1, 2] and not (folder / "tokens.json").exists()


def test_a_broken_line_of_metrics_is_named(shop, folder):
    (folder / "metrics.jsonl").write_text('{"step": 1}\n[2]\n')
    with pytest.raises(ReplayError, match=r"metrics\.jsonl line 2"):
        run(folder, *shop.recorded, "resume=true")


@pytest.mark.parametrize(("resume", "message"), [("false", "holds a run. Continue"), ("true", "--print-config")])
def test_a_run_without_its_config_file_is_not_taken_over(shop, folder, resume, message):
    (folder / "config.yaml").unlink()
    before = contents(folder)
    with pytest.raises(ReplayError, match=message):
        run(folder, *shop.recorded, "steps=4", "seed=5", f"resume={resume}")
    assert contents(folder) == before


def test_changed_prompts_are_refused_until_the_change_is_accepted(shop, tmp_path):
    prompts = shutil.copy(shop.folder / "prompts.jsonl", tmp_path / "prompts.jsonl")
    settings = (*shop.online, f"data.prompts={prompts}", "resume=true")
    run(tmp_path / "run", *settings, "steps=1")
    prompts.write_text(prompts.read_text().replace('"7"', '"8"'))
    with pytest.raises(ReplayError, match=r"prompts\.jsonl has changed"):
        run(tmp_path / "run", *settings, "steps=2")
    state = tmp_path / "run/checkpoints/step-000001/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"data": None}))
    assert run(tmp_path / "run", *settings, "steps=2").step == 2


@pytest.mark.parametrize("name", ["data", "data/*.parquet"])
def test_changed_rollouts_are_refused(shop, tmp_path, name):
    settings = (*shop.recorded, f"data.rollouts={tmp_path / name}", "resume=true")
    replay.save(shop.experiences, tmp_path / "data/a.parquet")
    run(tmp_path / "run", *settings, "steps=1")
    replay.save(shop.experiences[::-1], tmp_path / "data/a.parquet")
    with pytest.raises(ReplayError, match="has changed"):
        run(tmp_path / "run", *settings, "steps=2")


def test_a_fingerprint_is_stable_and_ignores_caches(tmp_path):
    (tmp_path / "rows.arrow").write_text("rows")
    expected = f"3 items, {xxhash.xxh3_64_hexdigest(xxhash.xxh3_64_hexdigest(b'rows').encode())}"
    (tmp_path / "cache-1f.arrow").write_text("a map")
    (tmp_path / ".DS_Store").write_text("a view")
    assert checkpoint.fingerprint(str(tmp_path), 3) == expected


@contextmanager
def disk_fills_before(owner, method, monkeypatch, size):
    """From that call on, the system refuses to make a file larger than `size`."""
    original, limits = getattr(owner, method), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        return original(*arguments)

    monkeypatch.setattr(owner, method, limited)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_failed_save_is_the_error_shown_and_costs_no_checkpoint(shop, folder, monkeypatch, capsys):
    before = contents(folder / "checkpoints")
    with (
        pytest.warns(ReplayWarning, match="Cannot write"),
        pytest.raises(ReplayError, match=f"^Cannot write weights to {folder}/checkpoints/partial.*too large"),
        disk_fills_before(Policy, "snapshot", monkeypatch, 50_000),
    ):
        train(load_config(None, [*shop.recorded, f"output_dir={folder}", "steps=4", "resume=true"]))
    assert contents(folder / "checkpoints") == before


def test_a_failed_write_of_metrics_comes_before_the_failed_save(shop, folder, monkeypatch, capsys, recwarn):
    with (
        pytest.raises(ReplayError, match=r"^Cannot write \S*metrics\.jsonl: .*\nThe run could not be saved: Cannot"),
        disk_fills_before(Policy, "apply_gradient", monkeypatch, (folder / "metrics.jsonl").stat().st_size),
    ):
        run(folder, *shop.recorded, "steps=4", "resume=true")


def test_a_tokenizer_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "tokenizer.json").mkdir()
    with pytest.raises(ReplayError, match=f"Cannot write weights to {tmp_path}: Is a directory"):
        checkpoint.write_on_main_rank(tmp_path, lambda: ascii_tokenizer().save_pretrained(tmp_path))


def fail_to_save(number, folder, settings):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(ReplayError) as raised,
        disk_fills_before(Policy, "snapshot", patch, 50_000),
    ):
        run(folder, *settings)
    return str(raised.value)


@pytest.mark.slow
def test_a_failed_save_is_raised_on_every_rank(shop, tmp_path):
    first, second = run_ranks(fail_to_save, tmp_path, (*shop.recorded, "steps=1"))
    assert first == second and first.startswith(f"Cannot write weights to {tmp_path}/checkpoints/partial")
