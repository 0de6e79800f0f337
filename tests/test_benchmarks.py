"""The benchmarks' runner. This module is also the benchmark that it runs."""

import math
import os
import threading
from functools import partial

import pytest
import torch

from benchmarks import runner
from benchmarks.__main__ import main
from benchmarks.models import granite_shaped, qwen_shaped
from benchmarks.timing import Row


def healthy(device, size):
    return Row(f"healthy {size}", "", "", device)


def runs_out_of_memory():
    yield Row("before the error", "", "", "")
    raise torch.OutOfMemoryError("tried to allocate\n2 GB")


def crashes():
    os._exit(7)


def hangs():
    yield Row("before the hang", "", "", "")
    threading.Event().wait()


def run(device):
    yield Row("plain", "", "", "")
    yield from (runs_out_of_memory, partial(healthy, device, 1), crashes, partial(healthy, device, 2))
    if os.environ.get("WITH_A_HANG"):
        yield from (hangs, partial(healthy, device, 3))


def rows_of(name, row_seconds=math.inf, deadline=math.inf):
    return runner.rows(name, "cpu", deadline, row_seconds, package="tests")


@pytest.mark.slow
def test_an_error_a_crash_or_a_hang_loses_only_its_own_row(monkeypatch):
    monkeypatch.setenv("WITH_A_HANG", "1")
    clock, rows = [0], []
    monkeypatch.setattr(runner.time, "monotonic", lambda: clock[0])
    for row in rows_of("test_benchmarks", row_seconds=10):
        rows.append(row)
        if row.work == "before the hang":
            threading.Timer(0.5, clock.__setitem__, (0, 11)).start()
    assert [(row.work, row.measured) for row in rows if row.failed] == [
        ("test_benchmarks:runs_out_of_memory", "OutOfMemoryError: tried to allocate\n2 GB"),
        ("test_benchmarks:crashes", "the process ended with code 7"),
        ("test_benchmarks:hangs", "no result after 10 s"),
    ]
    kept = ["plain", "before the error", "healthy 1", "healthy 2", "before the hang", "healthy 3"]
    assert [row.work for row in rows if not row.failed] == kept


@pytest.mark.slow
def test_a_part_is_chosen_by_name():
    assert [row.work for row in rows_of("test_benchmarks:healthy-2")] == ["plain", "healthy 2"]


def test_what_the_time_does_not_allow_is_printed_and_saved(tmp_path, capsys):
    assert main(["scaling", "--device", "cpu", "--minutes", "0", "--output", str(tmp_path / "rows.md")]) == 0
    assert (tmp_path / "rows.md").read_text().endswith("| scaling |  |  | not run: out of time |  |\n")
    assert capsys.readouterr().out == (tmp_path / "rows.md").read_text()


def test_an_error_message_stays_in_its_cell():
    assert Row.failure("work", "a | b\nc").markdown() == "| work |  |  | a \\| b c | FAILED |"


def test_the_random_models_have_the_real_ones_sizes():
    granite, qwen = granite_shaped("meta", torch.bfloat16), qwen_shaped("meta", torch.bfloat16, num_hidden_layers=48)
    assert (granite.num_parameters(), qwen.num_parameters()) == (1_334_628_352, 30_532_122_624)
