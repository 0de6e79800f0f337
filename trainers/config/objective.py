"""Builds the update rule that the `loss` and `replay` sections describe."""

from typing import Any

from replay.errors import ReplayError
from replay.losses import preset
from replay.step import UpdateRule
from trainers.config.functions import find_function
from trainers.config.schema import Config


def build_objective(config: Config) -> UpdateRule:
    loss = config.loss
    changes = loss.model_dump(exclude_none=True, exclude={"preset", "anchor", "reference", "load_balancing"})
    changes = {"max_length": config.rollout.max_new_tokens, **{key: _part(key, changes[key]) for key in changes}}
    try:
        recipe = preset(loss.preset, **changes)
    except ReplayError as error:
        raise ReplayError(f"In the loss settings: {error}") from None
    if loss.anchor == "old" and recipe.needs_members:
        raise ReplayError("Score centering and top-k DPPO take their ratio against the sampler. Set loss.anchor=auto.")
    if loss.reference is not None and not recipe.needs_ref_logprobs:
        raise ReplayError("loss.reference is set, but nothing uses it. Set loss.kl.coef too.")
    return UpdateRule(
        recipe,
        score_options=config.replay.model_dump(exclude={"trainer_routes"}),
        load_balancing=loss.load_balancing,
        anchors_on_old=loss.anchor == "old",
        keeps_trainer_routes=config.replay.trainer_routes,
    )


Objective = UpdateRule


def _part(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_part(key, item) for item in value]
    if isinstance(value, str) and ":" in value:
        return find_function(value, f"loss.{key}")
    return None if (key, value) == ("weight", "none") else value
