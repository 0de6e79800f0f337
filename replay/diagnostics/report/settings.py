"""A run's settings: read them as dotted keys, and choose those that the report opens with."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from replay.diagnostics.text import as_setting
from replay.errors import warn_once

Settings = Mapping[str, Any]

SETTINGS_FILE, CONFIG_FILE = "settings.json", "config.yaml"
# YAML's aliases can make a small file stand for any number of settings.
_MOST_SETTINGS, _FIRST_SHOWN = 2000, 16
# A report is passed around, and the file may be any program's.
_SECRET_KEY = re.compile(r"(^|[._-])(\w*key|(hf|hub|api|auth|access)_?token|secret|password)$|(^|\.)token$", re.I)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
_NAMES_THE_RUN = re.compile(r"output_dir|wandb\..*")
_HEADLINES = {
    "Task": r"data\.(prompts|rollouts)|reward\.functions|rollout\.(tools|environment|agent|groups|group_size)",
    "Sampler": r"sampler\.(kind|max_staleness|embedded\.(precision|offset))|rollout\.(temperature|top_[kp]|min_p)",
    "Replay": r"replay\.(routes|support|trainer_routes|rebuild_support)",
    "Loss": r"loss\.(?!anchor).*",
    "Training": r"model\.(dtype|revision|freeze_router|lora\.rank)|optimizer\.(name|lr)|batch\.minibatches",
}
_SHOWN_WHEN_OFF = ("replay.routes", "replay.support")


def read_settings(folder: Path) -> Settings:
    """What a `Monitor` was given, or else the trainer's config. A file that cannot be read costs only the settings."""
    import yaml

    for path, parse in ((folder / SETTINGS_FILE, json.loads), (folder / CONFIG_FILE, yaml.safe_load)):
        if path.is_file():
            try:
                if isinstance(stored := parse(path.read_bytes()), dict):
                    return dict(islice(_flattened(stored), _MOST_SETTINGS)) if stored else {}
            except (OSError, ValueError, RecursionError, yaml.YAMLError):
                pass
            warn_once(f"{path} cannot be read as `key: value` settings, so the report leaves them out.")
    return {}


def model_name(settings: Settings) -> str | None:
    if "model.name" in settings:
        return str(settings["model.name"] or "The quick start's MoE")
    return next((str(settings[key]) for key in ("model", "model_name", "model_name_or_path") if key in settings), None)


def differing(runs: Sequence[Settings]) -> list[str]:
    """The keys that tell apart the runs which have settings, the headlines first."""
    known = list(filter(None, runs))
    keys = {key: None for each in known for key in each if not _NAMES_THE_RUN.fullmatch(key)}
    found = [key for key in keys if len({as_setting(each.get(key)) for each in known}) > 1]
    return sorted(found, key=lambda key: not re.fullmatch("|".join(_HEADLINES.values()), key))


def headlines(runs: Sequence[Settings]) -> dict[str, Settings]:
    """By topic, the settings that matter most among those that all runs share."""
    settings, apart = next(filter(None, runs), {}), set(differing(runs))
    shared = {key: value for key, value in settings.items() if key not in apart}
    if "sampler.kind" not in settings:  # Another program's keys, of which nothing is known.
        return {"Settings": dict(islice(shared.items(), _FIRST_SHOWN))} if shared else {}
    unused: tuple[str, ...] = ("sampler.embedded.",) if settings["sampler.kind"] != "embedded" else ()
    unused += ("sampler.", "rollout.", "reward.") if settings.get("data.rollouts") else ()
    used = {k: v for k, v in shared.items() if (v or k in _SHOWN_WHEN_OFF) and not k.startswith(unused)}
    topics = {title: {k: v for k, v in used.items() if re.fullmatch(keys, k)} for title, keys in _HEADLINES.items()}
    return {title: each for title, each in topics.items() if each}


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if _SECRET_KEY.search(key) and value:
        yield key, "(hidden)"
    elif isinstance(value, list | tuple) and not any(isinstance(each, dict | list | tuple) for each in value):
        yield key, _CREDENTIALS.sub("", ", ".join(map(as_setting, value))) or None
    elif isinstance(value, dict | list | tuple) and value:
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(each, f"{key}.{name}" if key else str(name))
    else:
        yield key, _CREDENTIALS.sub("", value) if isinstance(value, str) else None if value == {} else value
