"""Build a `Config` from a YAML file and `key.sub=value` overrides."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationResolutionError, OmegaConfBaseException
from pydantic import ValidationError

from replay.errors import ReplayError
from trainers.config.reference import sections
from trainers.config.schema import Config

QUICKSTART = Path(__file__).parents[1] / "quickstart" / "quickstart.yaml"
_PATH_KEYS = (
    *("model.name", "data.rollouts", "data.prompts", "evaluation.prompts", "loss.reference"),
    "rollout.response_template",
)
SETTINGS = {setting.key: setting for section in sections() for setting in section.settings}
# What transformers, PEFT and TRL call them.
_OTHER_NAMES = {
    "learning_rate": "optimizer.lr",
    "r": "model.lora.rank",
    "max_steps": "steps",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_new_tokens",
    "reward_funcs": "reward.functions",
}
_FORMS = {
    "list_type": "Write a list, as in [{}].",
    "dict_type": "Write settings, as in {{KEY: VALUE}}.",
    "string_type": "Put text in quotes.",
}


def load_config(path: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()) -> Config:
    """The file's settings with the overrides on top. If neither names a model, the quick start's lie underneath."""
    try:
        layers = [_read(Path(path))] if path else []
        settings = OmegaConf.merge({}, *layers, *(_anchor_paths(_parse(each), Path.cwd()) for each in overrides))
        if OmegaConf.select(settings, "model.name") is None:
            if layers and not layers[0]:
                raise ReplayError(f"{path} holds no settings. Fill it in, or leave out --config for the quick start.")
            settings = OmegaConf.merge(_read(QUICKSTART), settings)
        return Config.model_validate(OmegaConf.to_container(settings, resolve=True))
    except ValidationError as error:
        # A setting that takes several types fails once for each.
        first_faults = {_key(fault): fault for fault in reversed(error.errors())}
        raise ReplayError("\n".join(map(_explain, reversed(first_faults.values())))) from None
    except (GrammarParseError, InterpolationResolutionError) as error:
        raise ReplayError(
            f"A ${{...}} cannot be filled in: {error}\nWrite \\${{ for the characters themselves."
        ) from None
    except (OmegaConfBaseException, TypeError) as error:
        raise ReplayError(f"The settings cannot be put together: {error}") from None


def dump_config(config: Config) -> str:
    """YAML that `load_config` reads back."""
    return OmegaConf.to_yaml(_escape(config.model_dump(mode="json")))


def _escape(value: Any) -> Any:
    """Keep OmegaConf from filling in `${`. Backslashes are special only just before it."""
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _read(path: Path) -> DictConfig:
    try:
        with path.open("rb") as file:  # As bytes, so that YAML decodes them by its own rules.
            settings = OmegaConf.load(file)
    except yaml.scanner.ScannerError as error:
        usual = "Look there and just above for a tab, a no-break space, a ``` fence, or text that needs quotes."
        raise ReplayError(f"{path} is not YAML: {error}\n{usual}") from None
    except (OSError, yaml.YAMLError) as error:
        raise ReplayError(f"Cannot read the config file {path}: {error}") from None
    if not isinstance(settings, DictConfig):
        raise ReplayError(f"{path} must hold `key: value` lines, not a list.")
    for section in reversed(list(sections())):  # A heading whose keys are all commented out sets nothing.
        if section.name and OmegaConf.select(settings, section.name, default={}) is None:
            parent, _, name = section.name.rpartition(".")
            del OmegaConf.select(settings, parent)[name]
    return _anchor_paths(settings, path.parent)


def _parse(override: str) -> DictConfig:
    if "=" not in override or override.startswith("-"):
        raise ReplayError(f"Cannot read {override!r}. Write a setting as key.sub=value, and a file as --config FILE.")
    key, _, value = override.partition("=")
    # YAML would cut "answer after ####" short at the #, and make a number of a revision such as 1234567.
    if key in SETTINGS and SETTINGS[key].is_text and value not in ("", "null") and value[0] not in "'\"":
        settings = OmegaConf.create()
        OmegaConf.update(settings, key, value)
        return settings
    try:
        return OmegaConf.from_dotlist([override])
    except yaml.YAMLError:
        raise ReplayError(f"The value in {override!r} is not YAML. Put text in quotes: key='\"text\"'.") from None


def _anchor_paths(settings: DictConfig, folder: Path) -> DictConfig:
    """Make inputs that start with ./ or ../ relative to `folder`, so that a recipe runs from anywhere."""
    for key in _PATH_KEYS:
        value = OmegaConf.select(settings, key, throw_on_resolution_failure=False)
        if isinstance(value, str) and value.startswith(("./", "../", "~/")):
            OmegaConf.update(settings, key, _escape(str((folder / Path(value).expanduser()).resolve())))
    return settings


def _key(error: Mapping[str, Any]) -> str:
    """The setting at fault, without the list index or type name that pydantic puts after it."""
    path = ".".join(map(str, error["loc"]))
    return next((key for key in SETTINGS if path.startswith(f"{key}.")), path)


def _explain(error: Mapping[str, Any]) -> str:
    key = _key(error)
    if error["type"] == "extra_forbidden":
        if "." in str(error["loc"][-1]):
            section, _, rest = str(error["loc"][-1]).partition(".")
            return f"A file nests its keys: write {rest} indented under `{section}:`, not {section}.{rest}."
        given = error["input"]
        meant = _nearest(f"{key}.{next(iter(given))}" if isinstance(given, dict) and given else key) or _nearest(key)
        return f"There is no setting {key}. " + (f"Did you mean {meant}?" if meant else "--help lists them all.")
    if error["type"] == "value_error":
        return f"Settings do not fit together: {error['ctx']['error']}."
    if error["type"] == "model_type":
        return f"{key} is a section. Set one of its keys, as in {key}.KEY=VALUE; --help lists them."
    fault = _FORMS[error["type"]].format(error["input"]) if error["type"] in _FORMS else f"{error['msg']}."
    meaning = f"\n  {key}: {SETTINGS[key].meaning}" if key in SETTINGS else ""
    return f"{key} is {error['input']!r}. {fault}{meaning}"


def _nearest(key: str) -> str | None:
    """The setting most like `key`. Its last part counts double, which finds a right name in the wrong section."""

    def likeness(known: str) -> float:
        whole = difflib.SequenceMatcher(None, key, known).ratio()
        last = difflib.SequenceMatcher(None, key.rpartition(".")[2], known.rpartition(".")[2]).ratio()
        return (whole + 2 * last) / 3

    best = max(SETTINGS, key=likeness)
    return _OTHER_NAMES.get(key.rpartition(".")[2], best if likeness(best) >= 0.6 else None)
