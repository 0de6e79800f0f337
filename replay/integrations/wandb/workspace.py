"""The report's layout as a saved wandb workspace."""

from collections.abc import Iterator
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from replay.diagnostics.report.layout import LOG_RATIO_KEY, SECTIONS, Curve, Panel, Profile, View, healthy_range
from replay.errors import ReplayError
from replay.integrations.wandb.log import STEP_KEY, WORST_TOKENS_KEY, chart_key

_COLUMNS = 4


def save_workspace(*, entity: str | None, project: str | None, url: str | None, name: str | None) -> str:
    """Create a view, or update the one at `url`, and return its URL."""
    if not url and not (entity and project):
        raise ReplayError("Give --entity and --project to create a workspace, or --url to update one.")
    if not wandb.login(prompt=False, verify=False):  # `wandb.Api()` would prompt for a key
        raise ReplayError(
            "A dashboard needs a wandb account: run `wandb login` or set WANDB_API_KEY, and unset WANDB_MODE. "
            "`replay report RUN_DIR` shows the same panels without one."
        )
    try:
        return (_updated(url, entity, project, name) if url else _new(entity, project, name or "replay")).save().url
    except ReplayError:
        raise
    except Exception as error:  # The errors of wandb, its transport and wandb-workspaces share no base class.
        hint = "Check the URL of the saved view" if url else "Check that the project exists"
        raise ReplayError(f"wandb did not save the workspace: {error}\n{hint}, and that you may edit it.") from error


def _new(entity: str | None, project: str | None, name: str) -> Any:
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=list(_sections()),
        settings=workspaces.WorkspaceSettings(x_axis=STEP_KEY, group_by_prefix="first"),
        auto_generate_panels=True,
    )


def _updated(url: str, entity: str | None, project: str | None, name: str | None) -> Any:
    """Replace our sections in a saved view. Its other sections, filters and colours stay."""
    workspace = workspaces.Workspace.from_url(url)
    if entity not in (None, workspace.entity) or project not in (None, workspace.project):
        raise ReplayError(f"That view is in {workspace.entity}/{workspace.project}. Leave out --entity and --project.")
    titles = {section.title for section in SECTIONS}
    workspace.sections = [*_sections(), *(each for each in workspace.sections if each.name not in titles)]
    workspace.name = name or workspace.name
    return workspace


def _sections() -> Iterator[Any]:
    """Each opens with a legend of its advice and its curves' meanings."""
    for section in SECTIONS:
        meanings = [f"- **{panel.title}**: {panel.meaning}" for panel in section.panels if isinstance(panel, Curve)]
        legend = panels.MarkdownPanel(markdown="\n".join([section.advice, "", *meanings]))
        shown = [legend, *(built for panel in section.panels if (built := _panel(panel)) is not None)]
        layout = workspaces.SectionLayoutSettings(columns=_COLUMNS, rows=-(-len(shown) // _COLUMNS))
        yield workspaces.Section(name=section.title, panels=shown, is_open=True, layout_settings=layout)


def _panel(panel: Panel) -> Any:
    """The wandb panel, or None for a view that only the report can draw."""
    if isinstance(panel, Curve):
        healthy = healthy_range(panel.keys[0])
        title = f"{panel.title}, healthy: {healthy}" if healthy else panel.title
        return panels.LinePlot(title=title, x=STEP_KEY, y=list(panel.keys), log_y=panel.log_scale)
    if isinstance(panel, Profile):
        return panels.CustomChart(
            query={"summaryTable": {"tableKey": f"{chart_key(panel)}_table"}},
            chart_name="wandb/bar/v0",
            chart_fields={"label": "bucket", "value": "value"},
            chart_strings={"title": panel.title},
        )
    if panel is View.LOG_RATIOS:
        # There is no panel class for histograms: wandb draws a line plot of a histogram's key as one.
        return panels.LinePlot(title=panel.value, x=STEP_KEY, y=[LOG_RATIO_KEY])
    if panel is View.WORST_TOKENS:
        return panels.WeavePanelSummaryTable(table_name=WORST_TOKENS_KEY)
    return None
