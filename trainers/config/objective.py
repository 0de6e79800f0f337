"""From the `loss` section to a recipe, and what that recipe asks of the loop."""

from dataclasses import dataclass
from typing import Any

from replay.errors import ReplayError
from replay.losses import Recipe, preset
from trainers.config.functions import find_function
from trainers.config.schema import Config


@dataclass(frozen=True)
class Objective:
    """
    Attributes:
        is_decoupled: the ratio is taken against the trainer's logprobs from before the step.
        skips_idle: sequences with no advantage are not run.
    """

    recipe: Recipe
    is_decoupled: bool
    skips_idle: bool


def build_objective(config: Config) -> Objective:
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
    # With a pre-pass, a sequence with no advantage still moves the others' weights or denominator.
    idle_is_inert = recipe.ignores_zero_advantages and not recipe.needs_prepass and not loss.load_balancing
    return Objective(
        recipe,
        is_decoupled=recipe.needs_old_logprobs or loss.anchor == "old",
        skips_idle=config.batch.skip_idle and idle_is_inert,
    )


def _part(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_part(key, item) for item in value]
    if isinstance(value, str) and ":" in value:
        return find_function(value, f"loss.{key}")
    return None if (key, value) == ("weight", "none") else value
