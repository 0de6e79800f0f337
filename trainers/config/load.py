"""Build a `Config` from a YAML file and `key.sub=value` overrides."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from replay.errors import ReplayError
from trainers.config.reference import sections
from trainers.config.schema import Config

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "quickstart.yaml"
_PATH_KEYS = ("model.name", "data.rollouts", "data.prompts", "evaluation.prompts", "loss.reference")


def load_config(path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Config:
    """The file's settings with the overrides on top. If neither names a model, the quick start's lie underneath."""
    try:
        layers = [_read(Path(path))] if path else []
        settings = OmegaConf.merge({}, *layers, *map(_parse_override, overrides))
        if OmegaConf.select(settings, "model.name") is None:
            settings = OmegaConf.merge(_read(QUICKSTART), settings)
        return Config.model_validate(OmegaConf.to_container(settings, resolve=True))
    except ValidationError as error:
        raise ReplayError("\n".join(map(_explain, error.errors()))) from None
    except (OmegaConfBaseException, TypeError) as error:
        raise ReplayError(f"The settings cannot be put together: {error}") from None


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back."""
    return OmegaConf.to_yaml(_escape(config.model_dump(mode="json")))


def _escape(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _read(path: Path) -> DictConfig:
    try:
        settings = OmegaConf.load(path)
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise ReplayError(f"Cannot read the config file {path}: {error}") from None
    if not isinstance(settings, DictConfig):
        raise ReplayError(f"{path} must hold `key: value` lines, not a list.")
    return _anchor_paths(settings, path.parent)


def _parse_override(override: str) -> DictConfig:
    if "=" not in override or override.startswith("-"):
        raise ReplayError(f"Cannot read {override!r}. Write a setting as key.sub=value, and a file as --config FILE.")
    try:
        return _anchor_paths(OmegaConf.from_dotlist([override]), Path.cwd())
    except yaml.YAMLError:
        raise ReplayError(f"The value in {override!r} is not YAML. Put text in quotes: key='\"text\"'.") from None


def _anchor_paths(settings: DictConfig, folder: Path) -> DictConfig:
    """Inputs that start with ./ or ../ are relative to where they were written, so a recipe runs from anywhere."""
    for key in _PATH_KEYS:
        value = OmegaConf.select(settings, key, throw_on_resolution_failure=False)
        if isinstance(value, str) and value.startswith(("./", "../")):
            OmegaConf.update(settings, key, str((folder / value).resolve()))
    return settings


def _explain(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        given = error["input"]
        meant = _nearest(f"{key}.{next(iter(given))}" if isinstance(given, dict) and given else key) or _nearest(key)
        return f"There is no setting {key}. " + (f"Did you mean {meant}?" if meant else "--help lists them all.")
    if error["type"] == "value_error":
        return f"Settings do not fit together: {error['ctx']['error']}."
    if error["type"] == "model_type":
        return f"{key} is a section. Set one of its keys, as in {key}.KEY=VALUE; --help lists them."
    return f"{key} is {error['input']!r}. {error['msg']}."


def _nearest(key: str) -> str | None:
    """Looks at the last part too, which finds a right name in the wrong section."""

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        last = difflib.SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return (whole + 2 * last) / 3

    best = max((setting.key for section in sections() for setting in section.settings), key=likeness)
    return best if likeness(best) >= 0.6 else None
