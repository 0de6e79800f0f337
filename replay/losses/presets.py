"""The published recipes by name, and recipes from plain data such as a YAML section."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, replace
from types import MappingProxyType
from typing import Any

from replay.errors import ReplayError
from replay.losses.checks import check_choice
from replay.losses.objectives import CISPO, DPPO, GSPO, IPO, OBJECTIVES, PPO, SAPO, Reinforce
from replay.losses.recipe import Recipe
from replay.losses.reference_kl import ReferenceKL
from replay.losses.rejection import RULES
from replay.losses.weights import CIS, WEIGHTS, Mask, Truncate

_PRESETS = {
    "ppo": Recipe(),
    "grpo": Recipe(aggregation="seq-mean-token-mean"),
    "dapo": Recipe(objective=PPO(clip_high=0.28, dual_clip=10.0)),
    "dr_grpo": Recipe(aggregation="seq-mean-token-sum-norm", advantages="dr_grpo"),
    "gspo": Recipe(objective=GSPO(), aggregation="seq-mean-token-mean"),
    "cispo": Recipe(objective=CISPO()),
    "sapo": Recipe(objective=SAPO(), aggregation="seq-mean-token-mean"),
    "dppo_tv": Recipe(objective=DPPO("tv")),
    "dppo_kl": Recipe(objective=DPPO("kl", 0.05, 0.05)),
    "dppo_topk_tv": Recipe(objective=DPPO("topk_tv")),
    "dppo_topk_kl": Recipe(objective=DPPO("topk_kl", 0.05, 0.05)),
    "prime_dppo": Recipe(objective=DPPO("tv"), ratio_penalty=0.001, advantages="dr_grpo"),
    "prime_ipo": Recipe(objective=IPO(), ratio_penalty=0.001, advantages="dr_grpo"),
    "reinforce": Recipe(objective=Reinforce(), weight=Truncate()),
    "rloo": Recipe(objective=Reinforce(), weight=Truncate(), advantages="rloo"),
    "score_centering": Recipe(objective=Reinforce(), weight=Mask(), centering=True),
    "tis": Recipe(weight=Truncate()),
    "mis": Recipe(weight=Mask(None, 3.0, level="sequence")),
    "icepop": Recipe(weight=Mask()),
    "cis": Recipe(weight=CIS()),
}
PRESETS: Mapping[str, Recipe] = MappingProxyType(_PRESETS)


def preset(name: str = "ppo", /, **overrides: Any) -> Recipe:
    """A published recipe with some fields of `Recipe` replaced. Parts may be objects, functions or plain data.

        preset("dapo", objective={"clip_high": 0.3})                 # change one setting of the preset's part
        preset("dapo", weight="truncate")                            # a part by name, with its defaults
        preset("dapo", weight={"name": "mask", "high": 4}, reject=[{"name": "veto", "low": 1e-4}], kl={"coef": 0.01})

    A list of rules replaces the preset's list.
    """
    base = as_recipe(name)
    for field, kinds in (("objective", OBJECTIVES), ("weight", WEIGHTS)):
        if field in overrides:
            overrides[field] = _part(field, overrides[field], kinds, getattr(base, field))
    if "reject" in overrides:
        rules = overrides["reject"] or ()
        rules = [rules] if isinstance(rules, (str, Mapping)) or callable(rules) else rules
        if isinstance(rules, (list, tuple)):
            overrides["reject"] = [_part("rejection rule", rule, RULES, None) for rule in rules]
    if isinstance(overrides.get("kl"), Mapping):
        overrides["kl"] = replace(base.kl or ReferenceKL(), **_settings(ReferenceKL, overrides["kl"]))
    return replace(base, **_settings(Recipe, overrides))


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    check_choice("preset", recipe, _PRESETS)
    return _PRESETS[recipe]


def _part(what: str, data: Any, kinds: Mapping[str, Any], current: Any) -> Any:
    if not isinstance(data, (str, Mapping)):
        return data
    settings = {"name": data} if isinstance(data, str) else dict(data)
    if "name" not in settings and current is None:
        raise ReplayError(f"The {what} {settings} needs a name. Choose from: {', '.join(kinds)}.")
    kind = type(current)
    if "name" in settings:
        check_choice(what, settings["name"], kinds)
        kind = kinds[settings.pop("name")]
    settings = _settings(kind, settings)
    if kind is type(current):
        return replace(current, **settings)
    missing = [field.name for field in fields(kind) if field.default is MISSING and field.name not in settings]
    if missing:
        raise ReplayError(f"The {what} {kind.__name__} has no default for {', '.join(missing)}. Set it.")
    return kind(**settings)


def _settings(kind: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    names = [field.name for field in fields(kind)]
    for key in data:
        check_choice(f"{kind.__name__} setting", key, names)
    return {key: _number(value) for key, value in data.items()}


def _number(value: Any) -> Any:
    """YAML reads `1e-4` as a string."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value
