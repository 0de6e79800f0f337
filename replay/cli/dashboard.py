"""`replay dashboard`."""

from typing import Annotated

import typer

from replay.cli.terminal import printable
from replay.errors import ReplayError


def dashboard(
    entity: Annotated[str | None, typer.Option(help="The wandb user or team.")] = None,
    project: Annotated[str | None, typer.Option(help="The wandb project that the runs log to.")] = None,
    url: Annotated[str | None, typer.Option(help="Update this saved view instead of creating one.")] = None,
    name: Annotated[str | None, typer.Option(help="The view's name. Default for a new view: replay.")] = None,
) -> None:
    """Create a wandb workspace laid out for debugging mismatch, and print its URL."""
    try:
        from replay.integrations.wandb.workspace import save_workspace
    except ModuleNotFoundError as error:
        raise ReplayError(f"{error}. Install it with: pip install wandb-workspaces") from error
    print(printable(save_workspace(entity=entity, project=project, url=url, name=name)))
