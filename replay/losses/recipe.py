"""`Recipe`, the settings of a loss: built directly, from a published preset, or from plain data such as YAML."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, replace
from types import MappingProxyType
from typing import Any

from torch import Tensor

from replay.errors import ReplayError
from replay.losses.advantages import Method
from replay.losses.aggregation import Aggregation
from replay.losses.checks import Checked, NonNegative, Positive, check_choice
from replay.losses.inputs import Level, Mismatch, Surrogate, Tokens
from replay.losses.objectives import CISPO, DPPO, GSPO, IPO, OBJECTIVES, PPO, SAPO, ReferenceKL, Reinforce
from replay.losses.ranking import M2PO, Ranking, RouteDrift
from replay.losses.rejection import RULES, Rule, Stale, allows_centering, rule_name
from replay.losses.weights import CIS, TOPR, VESPO, WEIGHTS, Mask, Ratio, Truncate

_BUILT_IN_OBJECTIVES = tuple(OBJECTIVES.values())
_HOMES = {"objective": _BUILT_IN_OBJECTIVES, "weight": (Ratio,), "reject": tuple(RULES.values())}
_DEFAULT_OBJECTIVE = PPO()


@dataclass(frozen=True, kw_only=True)
class Recipe(Checked):
    """A loss as plain, immutable settings: `aggregate(keep · weight · objective + penalties)`.

    Each part may be your own function, which returns [B, C]; a weight or a rule may also return [B, 1].
    """

    objective: Callable[[Tokens], Surrogate | Tensor] = _DEFAULT_OBJECTIVE  # the per-token loss
    weight: Callable[[Mismatch], Tensor] | None = None  # the importance weight
    reject: Sequence[Rule] = ()  # a token must pass them all, or it loses its objective
    shrink_denominator: bool = False  # rejected tokens also leave the denominators and the penalties, like padding
    centering: bool = False  # subtract the sampler's expected gradient over each token's support or top logprobs
    aggregation: Aggregation = "token-mean"
    max_length: Positive = 1024  # the divisor of `seq-mean-token-sum-norm`: set it to the generation budget
    kl: ReferenceKL | None = None  # a penalty for leaving the reference model
    ratio_penalty: NonNegative = 0.0  # times `(log r)²`, a penalty for leaving the anchor
    entropy_bonus: NonNegative = 0.0  # times the entropy, which is subtracted
    advantages: Method = "grpo"  # the `method` for `group_advantages`; `policy_loss` does not read it
    estimate_old: bool = False  # interpolate the old logprobs from each token's age, in place of a pass (A-3PO)

    def __post_init__(self) -> None:
        _check_parts(self)
        object.__setattr__(self, "reject", tuple(self.reject))
        super().__post_init__()
        if self.centering:
            _check_centering(self)
        if self.needs_route_drift and self.shrink_denominator:
            raise ReplayError(
                "RouteDrift rejects only once the step is counted, so it cannot shrink the denominator. Set "
                "shrink_denominator=False."
            )
        if self.needs_members and self.estimate_old:
            raise ReplayError(
                "Score centering and top-k DPPO take their ratio against the sampler. Unset estimate_old."
            )
        if self.needs_members and self.needs_old_logprobs:
            raise ReplayError(
                "Score centering and top-k DPPO take their ratio against the sampler, so a weight would count the "
                "mismatch twice. Set weight=None, or centre objective=Reinforce() with the weight."
            )

    @property
    def needs_old_logprobs(self) -> bool:
        """A weight beside an objective that has a ratio of its own."""
        has_ratio = isinstance(self.objective, _BUILT_IN_OBJECTIVES) and not isinstance(self.objective, Reinforce)
        return has_ratio and self.weight is not None and not self.estimate_old

    @property
    def needs_ref_logprobs(self) -> bool:
        return self.kl is not None and self.kl.coef > 0

    @property
    def needs_full_logprobs(self) -> bool:
        """From `score(..., full_logprobs=True)`. The reference is then scored with `support=False`."""
        return self.kl is not None and self.kl.coef > 0 and self.kl.over == "vocabulary"

    @property
    def needs_members(self) -> bool:
        """Such a recipe is anchored on the sampler and takes no `old_logprobs`."""
        return self.centering or (isinstance(self.objective, DPPO) and self.objective.needs_members)

    @property
    def needs_entropy(self) -> bool:
        """With gradient: `score(..., entropy_grad=True)`."""
        return self.entropy_bonus > 0

    @property
    def needs_staleness(self) -> bool:
        return self.estimate_old or any(isinstance(rule, Stale) for rule in self.reject)

    @property
    def needs_route_drift(self) -> bool:
        """From `replay.scoring.route_drift`, on scores with `routes=False`."""
        return any(isinstance(rule, RouteDrift) for rule in self.reject)

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether a token's loss may depend on the rest of its episode, beyond how many tokens that has."""
        parts = [part for part in (self.weight, *self.reject) if part is not None]
        return self.needs_prepass or not (
            type(self.objective) in {*OBJECTIVES.values()} - {GSPO}
            and all(type(part) in (*WEIGHTS.values(), *RULES.values()) for part in parts)
            and all(getattr(part, "level", getattr(part, "scope", None)) == "token" for part in parts)
        )

    @property
    def needs_prepass(self) -> bool:
        """A split step needs `totals` of every micro-batch's `correct(...)`, not of its mask."""
        return normalizes(self) or shrinks(self) or len(rankings(self)) > 0

    @property
    def ignores_zero_advantages(self) -> bool:
        """A sequence whose advantage is 0 has no gradient, so only `totals` has to see it."""
        penalised = self.needs_ref_logprobs or self.needs_entropy or self.ratio_penalty > 0
        return isinstance(self.objective, _BUILT_IN_OBJECTIVES) and not penalised


def normalizes(recipe: Recipe) -> bool:
    return isinstance(recipe.weight, Ratio) and recipe.weight.normalize


def shrinks(recipe: Recipe) -> bool:
    return recipe.shrink_denominator and len(recipe.reject) > 0


def rankings(recipe: Recipe) -> list[Ranking]:
    parts: tuple[object, ...] = (recipe.objective, *recipe.reject)
    return [part for part in parts if isinstance(part, Ranking)]


def weight_level(recipe: Recipe) -> Level:
    return recipe.weight.level if isinstance(recipe.weight, Ratio) else "token"


def _check_parts(recipe: Recipe) -> None:
    if not isinstance(recipe.reject, (list, tuple)):
        raise ReplayError(f"Recipe: reject must be a list of rules, but is {recipe.reject!r}.")
    parts = [("objective", recipe.objective), *[("reject", rule) for rule in recipe.reject]]
    for name, part in parts if recipe.weight is None else [*parts, ("weight", recipe.weight)]:
        if not callable(part) or isinstance(part, type):
            raise ReplayError(
                f"Recipe: {name} takes a part such as PPO(), Truncate() or Veto(), or a function, but got {part!r}. "
                "To use names and dicts, call replay.losses.preset."
            )
        for home, kinds in _HOMES.items():
            if home != name and isinstance(part, kinds):
                raise ReplayError(f"Recipe: {type(part).__name__} belongs in {home}, not in {name}.")
    if recipe.kl is not None and not isinstance(recipe.kl, ReferenceKL):
        raise ReplayError(f"Recipe: kl must be a ReferenceKL or None, but is {recipe.kl!r}.")
    names = [rule_name(rule) for rule in recipe.reject]
    if len(set(names)) < len(names):
        raise ReplayError(
            f"Recipe: two of the rejection rules {names} would share their metrics. Merge or rename them."
        )


def _check_centering(recipe: Recipe) -> None:
    """Centering asks what each other member would have contributed had it been sampled instead."""
    objective = recipe.objective
    if (
        not isinstance(objective, _BUILT_IN_OBJECTIVES)
        or isinstance(objective, (GSPO, M2PO))
        or (isinstance(objective, DPPO) and objective.needs_members)
    ):
        raise ReplayError(
            f"centering=True cannot use objective={objective!r}: a token's loss must depend on that token alone. "
            "Use Reinforce, PPO, CISPO, SAPO, IPO or binary DPPO."
        )
    if weight_level(recipe) != "token":
        raise ReplayError(f"centering=True needs a weight with level='token', not {weight_level(recipe)!r}.")
    for rule in recipe.reject:
        if not allows_centering(rule):
            raise ReplayError(
                f"centering=True contradicts the rejection rule {rule_name(rule)}: dropping single tokens brings back "
                "the bias that centering removes. Use weight=Mask(low, high), which it accounts for."
            )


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
    "vespo": Recipe(objective=Reinforce(), weight=VESPO()),
    "topr": Recipe(objective=Reinforce(), weight=TOPR()),
    "m2po": Recipe(objective=M2PO()),
    "a3po": Recipe(objective=PPO(0.4, 0.4), weight=Mask(None, 5.0), estimate_old=True),
    "rdc": Recipe(objective=PPO(0.2, 0.27, dual_clip=10.0), weight=Truncate(), reject=[RouteDrift()]),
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
        rules = [rules] if isinstance(rules, str | Mapping) or callable(rules) else rules
        if isinstance(rules, list | tuple):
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
