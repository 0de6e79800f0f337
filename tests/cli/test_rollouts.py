import json
import subprocess
import sys

import pytest

import replay
from replay.cli import main
from tests.models import GRANITE_ROLLOUTS
from tests.rollouts import payloads as p
from tests.rollouts.captures import capture

RECORD = json.dumps({"request": p.vllm_request(), "response": p.vllm_response(), "reward": 1})


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            main(list(map(str, arguments)))
        return exit_.value.code, *capsys.readouterr()

    return run


def test_help_does_not_wait_for_torch():
    code = "import sys, replay.cli; assert not {'torch', 'datasets'} & set(sys.modules); replay.cli.main(['--help'])"
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "convert" in output
    assert "inspect" in output


def test_inspect_gives_the_same_figures_before_and_after_convert(run):
    status, output, _ = run("convert", GRANITE_ROLLOUTS, "saved")
    assert (status, output.startswith("Saved 64 experiences")) == (0, True)
    summary = json.loads(run("inspect", GRANITE_ROLLOUTS, "--json")[1])
    assert json.loads(run("inspect", "saved", "--json")[1]) == summary
    assert (summary["experiences"], summary["groups"], summary["completion_tokens"]) == (64, 16, 2761)
    assert summary["support_size"] == {"min": 1, "median": 1, "mean": pytest.approx(3.2, abs=0.05), "max": 37}
    assert summary["missing"] == []
    assert "54.1% have one member" in run("inspect", "saved")[1]


def test_inspect_names_the_flags_for_what_is_missing(run, tmp_path):
    (tmp_path / "chat.sse").write_bytes(capture("raw/chat_stream")[1])
    status, output, _ = run("inspect", "chat.sse")
    assert status == 0
    for flag in ("--enable-return-routed-experts", "--return-sampling-mask", "--logprob-kind", "--temperature"):
        assert flag in output
    output = run("inspect", "chat.sse", "--temperature", 0.7, "--logprob-kind", "raw")[1]
    assert "temperature=0.7 (1)" in output
    assert "--return-sampling-mask" not in output
    assert "--logprob-kind" not in output


def test_inspect_describes_a_file_in_which_some_routes_were_lost(run, tmp_path):
    lacking = json.dumps({"request": p.vllm_request(), "response": p.vllm_response(routed_experts=None)})
    (tmp_path / "a.jsonl").write_text(f"{RECORD}\n{lacking}")
    assert "Missing routes in 1 of 2" in run("inspect", "a.jsonl")[1]
    assert "Saved 1 experiences" in run("convert", "a.jsonl", "out", "--require", "routes", "--skip-bad")[1]


def test_bad_input_exits_with_2_and_writes_nothing_unless_it_is_skipped(run, tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{RECORD}\n{RECORD[:50]}\n")
    status, output, errors = run("convert", "a.jsonl", "out")
    assert (status, output, (tmp_path / "out").exists()) == (2, "", False)
    assert errors.startswith("error: a.jsonl line 2: Broken JSON")
    status, output, errors = run("convert", "a.jsonl", "out", "--skip-bad")
    assert (status, len(replay.load("out"))) == (0, 1)
    assert "Skipped 1 bad" in output
    assert "line 2" in errors
    (tmp_path / "a.jsonl").write_text("junk")
    assert run("convert", "a.jsonl", "out", "--skip-bad", "--overwrite")[0] == 2
    assert len(replay.load("out")) == 1


def test_convert_overwrites_only_when_told_to(run, tmp_path):
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text(RECORD)
    assert run("convert", "a.jsonl", "b.jsonl", "--overwrite")[0] == 2
    assert run("convert", "a.jsonl", "out.parquet")[0] == 0
    assert "--overwrite" in run("convert", "*.jsonl", "out.parquet")[2]
    assert "both an input and the output" in run("convert", ".", "out.parquet", "--overwrite")[2]
    assert run("convert", "*.jsonl", "out.parquet", "--overwrite")[0] == 0
    assert len(replay.load("out.parquet")) == 2


def test_sglang_routes_take_their_shape_from_model(run, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"request": p.sglang_request(), "response": p.sglang_item()}))
    (tmp_path / "config.json").write_text(json.dumps(vars(p.CONFIG)))
    assert "--model" in run("inspect", "a.jsonl")[2]
    assert "3 layers x 2 experts" in run("inspect", "a.jsonl", "--model", tmp_path)[1]


def test_text_from_files_stays_text(run, tmp_path):
    text = "[red]\x1b[2m[/]"
    (tmp_path / "error.json").write_text(json.dumps({"error": {"message": text}}))
    (tmp_path / "odd.json").write_text(RECORD.replace('"length"', json.dumps(text)))
    for name in ("error.json", "odd.json"):
        printed = "".join(run("inspect", name)[1:])
        assert "[red]\\x1b[2m[/]" in printed
        assert "\x1b" not in printed


def test_a_terminal_gets_a_progress_bar(run, tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text(RECORD)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, output, errors = run("inspect", "a.jsonl", "--json")
    assert "100%" in errors
    assert json.loads(output)["experiences"] == 1


@pytest.mark.parametrize("command", [("inspect", "a.jsonl"), ("convert", "a.jsonl", "out")])
def test_the_limit_for_a_record_is_a_flag(command, run, tmp_path):
    (tmp_path / "a.jsonl").write_text(RECORD)
    status, _, errors = run(*command, "--max-record-bytes", len(RECORD) - 1)
    assert (status, "--max-record-bytes" in errors) == (2, True)
    assert run(*command, "--max-record-bytes", len(RECORD))[0] == 0
