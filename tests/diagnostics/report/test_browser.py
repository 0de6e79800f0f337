"""The report in a real browser, opened from a file."""

import os
import shutil
import subprocess

import pytest

from replay.diagnostics.report import write_report
from replay.integrations.monitor import Monitor
from replay.metrics import Metrics
from tests.diagnostics.report.steps import Page, Tokenizer, scored

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
)


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome on PATH")
def test_every_visible_plot_draws_and_the_models_markup_does_not_run(tmp_path):
    batch, scores, metrics = scored()
    metrics += Metrics.mean("reward/mean", 1, 2)
    Monitor(tokenizer=Tokenizer(), output_dir=tmp_path / "run").log(metrics, 1, batch=batch, scores=scores)
    report = write_report(tmp_path / "run", tmp_path / "report.html")
    # Chromium refuses to start its sandbox as root.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [BROWSER, *FLAGS.split(), *as_root, f"--user-data-dir={tmp_path / 'profile'}", report.as_uri()]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)

    assert "CONSOLE" not in result.stderr
    assert "<title>replay report: run</title>" in result.stdout
    (tmp_path / "drawn.html").write_text(result.stdout.partition('<details class="more"')[0], encoding="utf-8")
    classes = [attributes.get("class", "").split() for _, attributes in Page(tmp_path / "drawn.html").tags]
    plots = [names for names in classes if "plot" in names and "xy" not in names]
    assert len(plots) > 20 and all("js-plotly-plot" in names for names in plots)
