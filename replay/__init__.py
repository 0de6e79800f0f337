"""Replay an inference engine's routes and sampling support in the training forward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replay.diagnostics import doctor
    from replay.errors import ReplayError, ReplayWarning
    from replay.generation import generate
    from replay.integrations.monitor import Monitor
    from replay.logprobs import linear_logprobs, token_logprobs
    from replay.losses import group_advantages, policy_loss, totals
    from replay.metrics import Metrics
    from replay.rollouts import Batch, Experience, Recorder, Sampling, Support, collate, decode, join, load, save
    from replay.rollouts.episodes import Episode
    from replay.rollouts.tensors import from_tensors
    from replay.routing import force_routes, record_routes, register_router
    from replay.scoring import Scores, score

__all__ = [
    "Batch",
    "Episode",
    "Experience",
    "Metrics",
    "Monitor",
    "Recorder",
    "ReplayError",
    "ReplayWarning",
    "Sampling",
    "Scores",
    "Support",
    "collate",
    "decode",
    "doctor",
    "force_routes",
    "from_tensors",
    "generate",
    "group_advantages",
    "join",
    "linear_logprobs",
    "load",
    "policy_loss",
    "record_routes",
    "register_router",
    "save",
    "score",
    "token_logprobs",
    "totals",
]

# Names load on first use, so that `--help` and a misspelt config key are answered without waiting for torch.
# The modules stand from the bottom up, so finding a name imports little that it does not need.
_MODULES = ("errors", "metrics", "rollouts", "routing", "logprobs", "losses", "scoring", "generation", "diagnostics")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"replay.{name}")
    if name in __all__:
        modules = (import_module(f"replay.{module}") for module in (*_MODULES, "integrations.monitor"))
        globals()[name] = next(getattr(module, name) for module in modules if hasattr(module, name))
        return globals()[name]
    raise AttributeError(f"module 'replay' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
