import json
import math
import shutil

import numpy as np
import plotly.graph_objects as go
import pytest

from replay import ReplayError, ReplayWarning
from replay.cli import main
from replay.diagnostics.report import write_report
from replay.diagnostics.report.figures import MAX_POINTS
from replay.diagnostics.report.layout import PANELS, SECTIONS, Curve, Profile, View
from replay.diagnostics.report.runs import read_runs
from replay.integrations.monitor import Monitor
from replay.metrics import REGISTRY
from tests.diagnostics.report.steps import BAD_GAP, MARKUP, Page, Tokenizer, scored
from tests.models import DATA

STORED_RUN = DATA / "run_v1"
HOSTILE_NAME = "<a href=x>other"


def write_rows(folder, *rows, ending=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + ending)
    return folder


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Two runs of two steps, with and without replay, and each one's metrics."""
    root, logged = tmp_path_factory.mktemp("runs"), {}
    for name, options in {"replayed": {}, HOSTILE_NAME: {"routes": False, "support": False}}.items():
        batch, scores, metrics = scored(**options)
        with Monitor(tokenizer=Tokenizer(), output_dir=root / name) as monitor:
            for step in (1, 2):
                logged[name] = monitor.log(metrics, step, batch=batch, scores=scores)
                monitor.log({"reward/mean": step / 4, "mine/<i>count": 3}, step)
    return Page(write_report([root / name for name in logged], root / "report.html")), logged


def test_the_layout_names_only_keys_of_the_registry():
    for panel in PANELS:
        keys = panel.keys if isinstance(panel, Curve) else [panel.family] if isinstance(panel, Profile) else []
        assert set(keys) <= REGISTRY.keys(), panel


def test_sections_come_in_order_with_learning_first_and_every_view(report):
    text = report[0].text
    assert sorted(SECTIONS, key=lambda section: text.rindex(section.title)) == list(SECTIONS)
    assert next(iter(report[0].figures)) == "Reward"
    assert all(view.value in text for view in View)


def test_runs_are_overlaid_with_their_own_values(report):
    page, logged = report
    curves = page.figures["Bias (k1)"][0]["data"]
    assert [curve["y"] for curve in curves] == [[pytest.approx(each["mismatch/k1"])] * 2 for each in logged.values()]
    assert page.traces("Reward")["replayed"]["y"] == [0.25, 0.5]
    assert len({curve["line"]["color"] for curve in curves}) == 2


def test_the_probability_plot_holds_each_tokens_two_probabilities(report):
    batch, scores, _ = scored()
    cloud = report[0].traces("Sampler against trainer")["replayed"]
    np.testing.assert_allclose(cloud["x"], batch.sampler_logprobs[batch.mask].exp(), rtol=1e-5)
    np.testing.assert_allclose(cloud["y"], scores.logprobs[batch.mask].exp(), rtol=1e-5)


def test_a_run_without_replay_does_not_show_perfect_router_agreement(report):
    for title in ("Router disagreement", "Router disagreement by layer"):
        assert list(report[0].traces(title)) == ["replayed"]
    assert len(report[0].figures[View.ROUTER_MAP.value]) == 1


def test_bars_of_few_tokens_are_pale_and_those_of_none_are_left_out(tmp_path):
    row = {"step": 1, "mismatch/tokens": 59}
    for label, tokens in {"0000-0015": 30, "0016-0063": 29, "0064-0255": 0}.items():
        row |= {f"mismatch_by_position/k1_{label}": tokens, f"mismatch_by_position/share_{label}": tokens / 59}
    page = Page(write_report(write_rows(tmp_path, row, {"step": 2, "eval/reward": 1}), tmp_path / "r.html"))
    (bars,) = page.traces("k1 by position").values()
    assert (bars["x"], bars["y"], bars["marker"]["opacity"]) == (["0-15", "16-63"], [30, 29], [1, 0.3])


def test_tokens_are_coloured_by_the_sign_and_size_of_their_log_ratio(report):
    tokens = [attributes for _, attributes in report[0].tags if attributes.get("title", "").startswith("ratio ")]
    by_ratio = {float(token["title"].split()[1].rstrip(":")): token["style"] for token in tokens}
    assert by_ratio[1.0].endswith("/ 0.00)")
    assert "37 99 235 / 0.70" in by_ratio[max(by_ratio)]
    assert "239 68 68" in by_ratio[min(by_ratio)]
    first_worst = next(token for token in tokens if "worst" in token["class"])
    assert first_worst["title"].startswith(f"ratio {math.exp(-BAD_GAP):.3g}:")


def test_keys_outside_the_layout_are_plotted_too(report):
    assert report[0].traces("mine/<i>count")["replayed"]["y"] == [3, 3]
    assert "mismatch/chi2_token" in report[0].figures


def test_every_figure_is_valid_plotly(report):
    shown = [panel.value if isinstance(panel, View) else panel.title for panel in PANELS]
    figures = [figure for title in shown for figure in report[0].figures.get(title, [])]
    assert len(figures) > 20
    assert all(go.Figure(figure).data for figure in figures)


def test_text_stays_text(report):
    page = report[0]
    assert MARKUP.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e") in page.text
    assert HOSTILE_NAME in page.text
    assert "&lt;a href=x&gt;other" in page.traces("Reward")
    assert "img" not in {tag for tag, _ in page.tags}


def test_the_page_refers_to_nothing_outside_itself(report):
    for _, attributes in report[0].tags:
        assert "src" not in attributes and attributes.get("href", "#").startswith("#")


def test_the_summary_tells_lasting_trouble_from_passing_trouble(tmp_path):
    rows = [
        {"step": step, "mismatch/k1": 0.5 * (step == 1), "mismatch/k3": 0.5 * (step < 5), "a": None if step > 9 else 1}
        | {"train/skipped_updates": int(step == 2)}
        for step in range(1, 11)
    ]
    text = " ".join(Page(write_report(write_rows(tmp_path, *rows), tmp_path / "r.html")).text.split())
    assert "3 metrics need attention a ends at not finite, and should be finite." in text
    assert "mismatch/k3 was out of range at 4 of 10 steps, and should be at most 0.01." in text
    assert "train/skipped_updates was out of range at 1 of 10 steps" in text
    assert "mismatch/k1 was" not in text and "mismatch/k1 -0.01 to 0.01 0 1 of 10 1 1" in text


def test_a_long_run_is_thinned_but_keeps_its_spike(tmp_path):
    rows = [{"step": step, "reward/mean": 9 if step == 1234 else math.sin(step)} for step in range(3000)]
    (curve,) = Page(write_report(write_rows(tmp_path, *rows), tmp_path / "r.html")).traces("Reward").values()
    assert len(curve["x"]) <= MAX_POINTS + 2
    assert dict(zip(curve["x"], curve["y"], strict=True))[1234] == 9


def test_steps_that_a_resumed_run_took_again_replace_the_earlier_ones(tmp_path):
    write_rows(tmp_path, *({"step": step, "a": a} for step, a in [(1, 1), (2, 2), (3, 3), (4, 4), (2, 20), (3, 30)]))
    assert read_runs([tmp_path])[0].series == {"a": {1: 1, 2: 20, 3: 30}}


def test_a_running_job_can_be_read(tmp_path):
    write_rows(tmp_path, {"step": 1, "a": 1, "label": "text"}, ending='{"step": 2, "a')
    with pytest.warns(ReplayWarning, match="unfinished line"):
        assert read_runs([tmp_path])[0].series == {"a": {1: 1}}


def test_runs_with_one_name_are_told_apart_and_repeats_dropped(tmp_path):
    first, second = (write_rows(tmp_path / name / "seed0", {"step": 1}) for name in ("a", "b"))
    assert [run.name for run in read_runs([first, second, first / "metrics.jsonl"])] == ["a/seed0", "b/seed0"]


def test_a_run_folder_of_format_version_1_still_opens(tmp_path):
    (run,) = read_runs([STORED_RUN])
    stored = json.loads((STORED_RUN / "tokens.json").read_text())
    assert stored["version"] == 1
    assert run.snapshot.worst_tokens[0].trainer == stored["worst_tokens"][0]["trainer"]
    assert run.snapshot.router_map.shares == stored["router_map"]["shares"]
    page = Page(write_report(STORED_RUN, tmp_path / "r.html"))
    assert all(view.value in page.text for view in View)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", "", "is empty"),
        ("metrics.jsonl", '{"step": 1}\n{oops\n', "line 2: not valid JSON"),
        ("metrics.jsonl", '{"loss": 1}\n', 'line 1: not an object with an integer "step"'),
        ("metrics.jsonl", "[" * 100_000 + "\n", "line 1"),
        ("tokens.json", "{", "cannot be read as JSON"),
        ("tokens.json", "[]", "not a token sample"),
        ("tokens.json", '{"version": 2}', "format version 2"),
        ("tokens.json", '{"version": 1, "step": "late"}', "at step"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_file_is_named(tmp_path, name, text, message):
    folder = shutil.copytree(STORED_RUN, tmp_path / "run")
    (folder / name).write_text(text)
    with pytest.raises(ReplayError, match=f"{name}.*{message}"):
        write_report(folder, tmp_path / "r.html")
    assert not (tmp_path / "r.html").exists()


def command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["report", *map(str, arguments)])
    return ended.value.code


def test_the_command_writes_beside_one_run_and_here_for_several(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [write_rows(tmp_path / name, {"step": 1, "reward/mean": 1}) for name in ("a", "b")]
    assert command(runs[0]) == command(*runs) == command(*runs, "-o", "new/both.html") == 0
    assert all(
        path.exists() for path in (runs[0] / "report.html", tmp_path / "report.html", tmp_path / "new/both.html")
    )
    assert "Wrote new/both.html" in capsys.readouterr().out


def test_the_command_refuses_bad_paths_with_status_2(tmp_path, capsys):
    run = write_rows(tmp_path / "run", {"step": 1})
    (tmp_path / "folder.html").mkdir()
    for arguments, message in [
        ([tmp_path / "missing\x1b[2J"], "missing\\x1b[2J does not exist"),
        ([tmp_path], f"Did you mean {run}?"),
        ([run, "-o", run / "metrics.jsonl"], "must name an .html file"),
        ([run, "-o", tmp_path / "folder.html"], "Cannot write"),
    ]:
        assert command(*arguments) == 2
        assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.html", "run"]
