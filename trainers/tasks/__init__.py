"""Rewards and environments that come with the trainer."""

import sys
from pathlib import Path


def folder_to_prepare(task: str) -> Path:
    """The one argument of `python -m trainers.tasks.TASK FOLDER`. Exits rather than replace a model."""
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(f"usage: python -m trainers.tasks.{task} FOLDER")
    if (Path(sys.argv[1]) / "model").exists():
        sys.exit(f"{sys.argv[1]} holds a model already. Choose another folder.")
    return Path(sys.argv[1])
