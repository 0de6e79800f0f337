"""Replay an inference engine's routes and sampling support in the training forward pass."""

from importlib import import_module
from typing import Any

_HOMES = {
    "errors": "ReplayError ReplayWarning",
    "metrics": "Metrics",
    "rollouts": "Batch Experience Sampling Support collate decode join load save",
    "routing": "force_routes record_routes register_router",
    "logprobs": "linear_logprobs token_logprobs",
    "losses": "group_advantages policy_loss totals",
    "scoring": "Scores score",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(import_module(f"replay.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module 'replay' has no attribute {name!r}")
