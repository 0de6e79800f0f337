"""The surface that programs are written against, as plain data.

`python -m tests.released > tests/data/released_api.json`, run on a release, pins that release.
"""

import inspect
import json
import pkgutil
from importlib import import_module

import typer

PACKAGES = [
    "replay",
    "replay.diagnostics",
    "replay.diagnostics.report",
    "replay.integrations.trl",
    "replay.logprobs",
    "replay.losses",
    "replay.metrics",
    "replay.rollouts",
    "replay.routing",
    "replay.scoring",
    "trainers",
    "trainers.quickstart",
    "trainers.samplers",
]
# Named by the manual, a config file or an entry point, and not by a package's `__all__`.
OTHER_NAMES = [
    "replay.cli:main",
    "replay.errors:ReplayError",
    "replay.errors:ReplayWarning",
    "replay.precision:emulated_half_matmuls",
    "replay.precision:has_native_bf16",
    "trainers.calculator:environment",
    "trainers.cli:main",
    "trainers.cli:run",
    "trainers.maths:correct",
    "trainers.quickstart.task:exact",
]


def parameters(function):
    """Each parameter's name, kind and default. A default that is not plain data counts as "some"."""

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "some"

    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in found if not each.name.startswith("_")]


def is_ours(value):
    return getattr(value, "__module__", "").startswith(("replay", "trainers"))


def callables_and_attributes(reference):
    """The object and, for a class, its public members: parameters for what is called, None for what is read."""
    value = pkgutil.resolve_name(reference)
    if not inspect.isclass(value):
        return {reference: parameters(value) if callable(value) else None}
    found = {reference: None if issubclass(value, Exception) else parameters(value)}
    for owner in filter(is_ours, value.__mro__):
        for name in {*vars(owner), *inspect.get_annotations(owner)} - {"model_config"}:
            if not name.startswith("_"):
                member = getattr(value, name, None)
                found[f"{reference}.{name}"] = (
                    parameters(member) if inspect.isroutine(member) and callable(member) else None
                )
    return found


def names():
    exported = [f"{package}:{name}" for package in PACKAGES for name in import_module(package).__all__]
    return {key: value for each in exported + OTHER_NAMES for key, value in callables_and_attributes(each).items()}


def flags():
    from replay.cli import app

    commands = typer.main.get_command(app).commands
    return {
        name: sorted(flag for each in command.params for flag in each.opts + each.secondary_opts if flag[0] == "-")
        for name, command in commands.items()
    }


def config_defaults():
    from trainers.config.reference import sections

    return {setting.key: setting.default for section in sections() for setting in section.settings}


def metric_keys():
    from replay.metrics import REGISTRY

    return sorted(REGISTRY)


def presets():
    from replay.losses import PRESETS

    return sorted(PRESETS)


if __name__ == "__main__":
    parts = {part.__name__: part() for part in (names, flags, config_defaults, metric_keys, presets)}
    print(
        json.dumps(parts, sort_keys=True).replace('], "replay', '],\n"replay').replace('], "trainers', '],\n"trainers')
    )
