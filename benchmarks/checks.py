"""The tests of tests/gpu as rows, one for each test function, so that a crash in one spares the others."""

import os
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from benchmarks.timing import Row, rehearsing

FOLDER = Path(__file__).parents[1] / "tests" / "gpu"


def run(device: str) -> list[Callable[[], Row]]:
    if rehearsing():
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    return [
        partial(test, file.stem.removeprefix("test_"), name)
        for file in sorted(FOLDER.glob("test_*.py"))
        for name in re.findall(r"^def test_(\w+)", file.read_text(), re.MULTILINE)
    ]


def test(file: str, name: str) -> Row:
    outcomes = _Outcomes()
    code = pytest.main([f"{FOLDER}/test_{file}.py::test_{name}", "-m", "gpu", "-q", "--tb=short"], plugins=[outcomes])
    work = f"Test of {file}: {name.replace('_', ' ')}"
    measured = "; ".join([", ".join(f"{count} {kind}" for kind, count in outcomes.counts.items()), *outcomes.notes[:1]])
    if code == pytest.ExitCode.OK and not outcomes.counts["passed"]:
        return Row.skipped(work, "", "passes", outcomes.notes[0])
    return Row.check(work, "passes", measured[:400], code == pytest.ExitCode.OK)


class _Outcomes:
    """A pytest plugin that counts outcomes and keeps the reasons, failures first."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.skipped:
            self.notes.append(report.longrepr[-1].removeprefix("Skipped: "))
        elif report.failed:
            errors = " ".join(re.findall(r"^E +(.*)", report.longreprtext, re.MULTILINE))
            self.notes.insert(0, f"{report.nodeid.rpartition('::')[2]}: {errors}")

    pytest_collectreport = pytest_runtest_logreport
