"""The accelerate training loop, its configuration and its samplers.

from trainers import load_config, train

result = train(load_config("configs/granite_recorded.yaml", ["steps=2"]))
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainers.config.load import load_config
    from trainers.loop import train

__all__ = ["load_config", "train"]
_HOMES = {"load_config": "trainers.config.load", "train": "trainers.loop"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` does not wait for torch."""
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'trainers' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
