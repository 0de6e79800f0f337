"""Each notebook runs, and shows what its text says that it shows."""

import tempfile
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).parents[2] / "notebooks"
NOTEBOOKS = sorted(path.stem for path in FOLDER.glob("*.ipynb"))


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the cells in this process, which saves a kernel's imports, and gives the variables they leave."""
    monkeypatch.chdir(FOLDER)
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def run(name, edit=lambda source: source):
        variables = {}
        for cell in read(name).cells:
            if cell.cell_type == "code":
                exec(compile(edit(cell.source), f"{name} {cell.id}", "exec"), variables)
        return variables

    return run


def check_each_replay_removes_its_part(variables):
    k1, k3 = variables["table"]["k1"], variables["table"]["k3"]
    assert abs(k1["support"]) < k1["nothing"] / 3
    assert k3["both"] < k3["support"]
    assert [finding.cause for finding in variables["diagnosis"].findings] == ["temperature"]


def test_where_mismatch_comes_from(run):
    check_each_replay_removes_its_part(run("1_where_mismatch_comes_from"))


@pytest.mark.real_model
def test_where_mismatch_comes_from_on_granite(run):
    variables = run("1_where_mismatch_comes_from", lambda source: source.replace("GRANITE = False", "GRANITE = True"))
    assert variables["model"].config.model_type == "granitemoe"
    check_each_replay_removes_its_part(variables)


def test_your_own_loop_learns_and_leaves_a_report(run):
    variables = run("2_your_own_loop")
    assert variables["rewards"][-1] > variables["rewards"][0] + 0.1
    assert "Router disagreement by layer and position" in variables["report"].read_text()


def test_choosing_a_correction(run):
    table = run("3_choosing_a_correction")["table"]
    table["discarded"] = table.filter(like="discarded/").sum(axis=1)
    close, distant = (table[table.sampler == name].set_index("recipe") for name in ("bf16", "int4"))
    assert close.discarded.max() < 0.02
    assert distant.discarded["ppo: clip against the sampler"] > distant.discarded["tis: truncate token weights"] > 0
    assert distant["weight/ess"]["truncate sequence weights"] < distant["weight/ess"]["tis: truncate token weights"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebooks_are_valid_and_hold_no_outputs(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebooks_run_in_a_kernel(name, monkeypatch, tmp_path):
    from nbclient import NotebookClient

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = NotebookClient(read(name), timeout=600, resources={"metadata": {"path": FOLDER}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)
