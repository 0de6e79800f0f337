"""`replay dashboard` against a stand-in for wandb's API, and its panels against real offline runs."""

import json
import sys
from types import SimpleNamespace

import pytest
import wandb

from replay.cli import main
from replay.diagnostics.report.layout import PANELS, SECTIONS, View
from replay.diagnostics.report.runs import read_runs
from tests.diagnostics.report.steps import Page
from tests.integrations.offline_wandb import private_wandb, read_run  # noqa: F401
from tests.integrations.trl import runs
from tests.trainers.runs import Workshop
from trainers import load_config, train

APP = "https://wandb.invalid/"


class Service:
    """Stores views as the server does: a save with an id updates, and any other creates."""

    app_url = APP

    def __init__(self):
        self.views = {}

    def execute_graphql(self, query, variables):
        if variables["projectName"] != "project":
            raise wandb.errors.CommError("project not found\x1b[2J")
        if "upsertView" not in query:
            found = [{"node": view} for view in self.views.values() if view["name"] == variables["viewName"]]
            return {"project": {"allViews": {"edges": found}}}
        view = {**variables, "id": variables.get("id") or f"view-{len(self.views)}", "updatedAt": "2026-01-01T00:00:00"}
        self.views[view["id"]] = view
        return {"upsertView": {"view": view}}

    def sections(self):
        (view,) = self.views.values()
        return json.loads(view["spec"])["section"]["panelBankConfig"]["sections"]


@pytest.fixture
def service(monkeypatch):
    service = Service()
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(_service_api=service))
    monkeypatch.setattr(wandb, "login", lambda prompt, verify: not prompt)
    return service


@pytest.fixture
def dashboard(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(["dashboard", *arguments])
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output.err if status else output.out.strip()

    return run


@pytest.fixture
def url(service, dashboard):
    return dashboard("--entity", "team", "--project", "project")


def test_it_creates_the_sections_in_the_order_of_the_report(service, url):
    assert url.startswith(f"{APP}team/project?nw=")
    names = ["Is it learning?", "Is it healthy?", "Where is the mismatch?", "What did the correction discard?"]
    assert [section["name"] for section in service.sections()] == names
    assert "Noise (k3), healthy: at most 0.01" in [
        panel["config"].get("chartTitle") for panel in service.sections()[1]["panels"]
    ]


def test_updating_restores_our_sections_and_keeps_the_users(service, url, dashboard):
    import wandb_workspaces.workspaces as workspaces

    edited = workspaces.Workspace.from_url(url)
    edited.sections = [workspaces.Section(name="Mine"), workspaces.Section(name=SECTIONS[0].title)]
    edited.name, edited.runset_settings.query = "Renamed", "lora"
    edited.save()

    assert dashboard("--url", url) == dashboard("--url", url, "--project", "project") == url
    assert [section["name"] for section in service.sections()] == [*(section.title for section in SECTIONS), "Mine"]
    assert len(service.sections()[0]["panels"]) > len(SECTIONS[0].panels)
    updated = workspaces.Workspace.from_url(url)
    assert (updated.name, updated.runset_settings.query) == ("Renamed", "lora")


def test_mistakes_are_named_and_change_nothing(service, url, dashboard):
    before = dict(service.views)
    for arguments, message in [
        (["--entity", "team"], "Give --entity and --project"),
        (["--entity", "team", "--project", "typo"], "project not found\\x1b[2J"),
        (["--url", f"{APP}team/project"], "no saved view id"),
        (["--url", f"{APP}team/project?nw=gone"], "`gone` not found"),
        (["--url", url, "--project", "other"], "That view is in team/project"),
    ]:
        assert message in dashboard(*arguments, status=2)
    assert service.views == before


def test_without_a_login_it_points_to_the_report(private_wandb, monkeypatch, dashboard):  # noqa: F811
    monkeypatch.setattr(wandb, "Api", lambda: pytest.fail("This would prompt for a key."))
    assert "replay report" in dashboard("--entity", "team", "--project", "project", status=2)


def test_without_the_extra_it_says_what_to_install(monkeypatch, dashboard):
    monkeypatch.delitem(sys.modules, "replay.integrations.wandb.workspace", raising=False)
    monkeypatch.setitem(sys.modules, "wandb_workspaces.reports.v2", None)
    assert "pip install wandb-workspaces" in dashboard("--entity", "team", "--project", "project", status=2)


def run_our_trainer(folder):
    settings = (*Workshop(folder).online, "steps=2", "wandb.mode=offline", f"output_dir={folder / 'run'}")
    settings += ("sampler.embedded.precision=bf16",)  # The report leaves out the views of an exact sampler's rounding.
    train(load_config(None, [*settings, f"evaluation.prompts={folder / 'prompts.jsonl'}", "evaluation.every=1"]))
    page = Page(folder / "run" / "report.html")
    assert all((panel.value if isinstance(panel, View) else panel.title) in page.text for panel in PANELS)
    return folder / "run"


def run_trl(folder):
    settings = {"report_to": "wandb", "max_steps": 2, "learning_rate": 1e-3, "max_grad_norm": 1.0}
    settings |= {"eval_strategy": "steps", "eval_steps": 1}
    with wandb.init(dir=folder):
        runs.build(folder, config=settings, rollout_func=runs.serve(runs.record())).train()
    return folder


@pytest.mark.filterwarnings("ignore:You are using .rollout_func")
@pytest.mark.parametrize("run", [run_our_trainer, run_trl])
def test_every_panel_shows_something_that_a_real_run_logs(private_wandb, service, url, tmp_path, run):  # noqa: F811
    folder = run(tmp_path)
    recorded = read_run(folder)
    # transformers logs this key too, and must not move it to another step.
    assert recorded.column("train/grad_norm") == pytest.approx(read_runs([folder])[0].series["train/grad_norm"])
    checked = 0
    for panel in (panel for section in service.sections() for panel in section["panels"]):
        config = panel["config"]
        if panel["viewType"] == "Run History Line Plot":
            assert config["xAxis"] == "step"
            for key in config["metrics"]:
                assert list(recorded.column(key))[-2:] == [1, 2], key
        elif panel["viewType"] == "Vega2":
            (table,) = (field for field in config["userQuery"]["queryFields"][0]["fields"] if field.get("args"))
            assert set(recorded.table(table["args"][0]["value"], 2)[0]) == set(config["fieldSettings"].values())
        elif panel["viewType"] == "Weave":
            assert recorded.table(config["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"], 2)
        else:
            assert panel["viewType"] == "Markdown Panel"
            continue
        checked += 1
    only_in_the_report = {View.PROBABILITIES, View.ROUTER_MAP, View.COMPLETIONS}
    assert checked == len(set(PANELS) - only_in_the_report)
