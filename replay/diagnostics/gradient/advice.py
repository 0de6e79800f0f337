"""From the measured gradients to the settings to use."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from replay.diagnostics.gradient.effects import Effect
from replay.rollouts.advice import how_to_get

# The rows that try a correction on top of the replays, with the preset of each. A later one is preferred.
CORRECTIONS = {"weights": "reinforce", "centering": "score_centering"}
_TOLERATED_DRIFT = 0.1  # of the real gradient
_TOLERATED_TURN = 10.0  # degrees


@dataclass(frozen=True)
class Situation:
    """What the rollouts let a trainer replay, what the engine did not send, and what the user trains with."""

    has_routes: bool
    lacks_routes: bool
    has_support: bool
    lacks_support: bool
    has_faults: bool
    preset: str | None
    is_centred: bool
    engine: str | None


def advise(effects: Mapping[str, Effect], reference: str, given: Situation) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The trainer's settings, and a sentence of reasons for each."""
    if given.has_faults:
        return {}, ("Fix the findings and measure again: they spoil the fully replayed gradient too.",)
    if not effects:
        return {}, ("None can be given, since no gradient was measured.",)
    preset, on_the_loss = _loss(effects, effects[reference], given)
    settings = {
        "replay.routes": given.has_routes or given.lacks_routes,
        "replay.support": given.has_support or given.lacks_support,
        "replay.rebuild_support": given.has_support and given.lacks_support,
        "loss.preset": preset,
    }
    reasons = (*_replays(effects, given), on_the_loss, *_turned_by_recipe(effects))
    return {key: value for key, value in settings.items() if value}, reasons


def _turned_by_recipe(effects: Mapping[str, Effect]) -> Iterator[str]:
    own, weighted = effects["recipe"].turn, effects["weights"].turn
    if own and weighted and own.low and own.low > (weighted.high or 0) + _TOLERATED_TURN:
        yield (
            f"Your recipe turns the expected gradient by {own.value:.0f} degrees, and importance weights alone by "
            f"{weighted.value:.0f}: what it clips or rejects is the mismatch. With one update on fresh samples, try "
            f"loss.preset={CORRECTIONS['weights']}."
        )


def _replays(effects: Mapping[str, Effect], given: Situation) -> Iterator[str]:
    if given.has_routes:
        yield f"Replay the routes. Without them, {_harm(effects['support' if given.has_support else 'nothing'])}."
    elif given.lacks_routes:
        yield f"Record the routes, and measure what replaying them is worth. {how_to_get('routes', given.engine)}"
    if given.has_support:
        yield f"Replay the support. Without it, {_harm(effects['routes' if given.has_routes else 'nothing'])}."
    if given.lacks_support:
        yield (
            "Record processed logprobs, and the support if you truncate: only then are the ratios exact. "
            f"{how_to_get('support', given.engine)}"
        )


def _harm(effect: Effect) -> str:
    if effect.turn is not None:
        return f"{_drift(effect)} and the expected gradient turns by {effect.turn.value:.0f} degrees"
    if effect.batch_turn is not None:
        return f"{_drift(effect)} and this batch's gradient turns by {effect.batch_turn.value:.0f} degrees"
    return _drift(effect)


def _drift(effect: Effect) -> str:
    if not effect.drift.low:
        return "no drift stands out from the noise"
    if effect.drift_ratio is None:
        return f"the drift is {effect.drift.value:.2e}"
    return f"the drift is {effect.drift_ratio.value:.1%} of the real gradient"


def _loss(effects: Mapping[str, Effect], replayed: Effect, given: Situation) -> tuple[str | None, str]:
    """The preset to use, which is None to keep a recipe that is not one, and why."""
    own, real = effects["recipe"], replayed.gradient
    found = f"With your recipe and everything replayed, {_drift(own)}"
    if own.drift.low is None:
        return given.preset, "There are too few groups to judge your recipe."
    if not own.drift.low:
        return given.preset, f"Keep the loss. {found}."
    if real is None or real.high is None:
        return given.preset, f"{found}. Whether that matters takes rollouts with rewards."
    if own.drift.value <= _TOLERATED_DRIFT * real.value:
        return given.preset, f"Keep the loss. {found}, which is small beside the real gradient."
    if not real.low and own.drift.value <= _TOLERATED_DRIFT * real.high:
        return given.preset, f"{found}. Whether that matters takes more groups, since noise hides the real gradient."
    risk = (
        "Group-centred advantages cancel most of it, so this is a precaution."
        if given.is_centred
        else "Uncentred rewards add it to every update, so also subtract each group's mean."
    )
    for name, preset in reversed(CORRECTIONS.items()):
        if name in effects and (effects[name].drift.high or 0) < own.drift.low:
            return preset, f"Use the preset {preset}, under which {_drift(effects[name])}. {found}. {risk}"
    cure = "Push the weights more often or serve them in a higher precision"
    if "centering" not in effects:
        cure += ", or record the logprobs of each support's members, which score centering needs"
    return given.preset, f"{found}, and no correction that was tried does better. {cure}. {risk}"
