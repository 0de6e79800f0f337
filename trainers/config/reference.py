"""Describe the settings, for `--help` and for docs/configuration.md.

`python -m trainers.config.reference > docs/configuration.md` rewrites that page.
"""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from trainers.config.schema import Config

_INTRODUCTION = """\
# Configuration

```bash
accelerate launch train.py --config configs/granite_embedded.yaml steps=20 optimizer.lr=1e-5
python train.py --help
```

- A run takes the defaults below, then the YAML file, then the `key.sub=value` overrides. Values are YAML:
  `reward.functions=[a:b,c:d]`, `optimizer.max_grad_norm=null`. An override of a setting that holds text is taken as
  it is, `#` and `:` included, unless it is `null` or starts with a quote.
- If no model is named, [the quick start's settings](../trainers/quickstart/quickstart.yaml) go between the defaults
  and the file.
- A model or data path that starts with `./` or `../` is relative to the file it is written in. Other paths are
  relative to the working directory, and `~/` is the home folder.
- `${other.key}` and `${oc.env:NAME}` are filled in by OmegaConf. Write `\\${` for the characters themselves.

This page is generated from the config classes by `python -m trainers.config.reference`.
"""


class Setting(NamedTuple):
    key: str
    default: str
    meaning: str
    is_text: bool


class SectionOfSettings(NamedTuple):
    name: str
    meaning: str
    settings: list[Setting]


def sections(defaults: BaseModel = Config(), name: str = "") -> Iterator[SectionOfSettings]:  # noqa: B008 (frozen)
    """The section that `defaults` is an instance of, and those nested in it."""
    prefix, fields = name and f"{name}.", type(defaults).model_fields
    nested = {key: value for key, value in defaults if isinstance(value, BaseModel)}
    settings = [_setting(prefix + key, fields[key], value) for key, value in defaults if key not in nested]
    yield SectionOfSettings(name, " ".join((defaults.__doc__ or "").split()), settings)
    for key, section in nested.items():
        yield from sections(section, prefix + key)


def help_text() -> str:
    lines = ["settings, with their defaults:"]
    for section in sections():
        lines += ["", section.meaning]
        for setting in section.settings:
            lines.append(f"  {setting.key}={setting.default}")
            lines += textwrap.wrap(setting.meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def markdown() -> str:
    lines = [_INTRODUCTION]
    for section in sections():
        lines += [f"## {section.name or 'Top level'}", "", section.meaning, ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{key}` | `{default}` | {meaning} |" for key, default, meaning, _ in section.settings]
        lines.append("")
    return "\n".join(lines)


def _setting(key: str, field: FieldInfo, default: Any) -> Setting:
    meaning = " ".join((field.description or "").split())
    if len(choices := _choices(field.annotation)) > 1:
        meaning += f" One of: {', '.join(choices)}."
    is_text = field.annotation in (str, str | None, Path | None)
    return Setting(key, default if isinstance(default, str) else json.dumps(default), meaning, is_text)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


if __name__ == "__main__":
    print(markdown(), end="")
