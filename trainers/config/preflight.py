"""Builds the update rule, and finds the mistakes that need not wait minutes for the model to load."""

from dataclasses import fields
from importlib import import_module
from typing import Any

from replay.errors import ReplayError
from replay.losses import Recipe, preset
from replay.rollouts import Sampling
from replay.step import UpdateRule
from trainers.config.schema import Config
from trainers.data import advantages
from trainers.data.functions import find_function, user_function
from trainers.data.tables import check_prompt_file


def build_rule(config: Config) -> UpdateRule:
    loss = config.loss
    changes = loss.model_dump(exclude_none=True, include={field.name for field in fields(Recipe)})
    if ":" in changes.get("advantages", ""):
        user_function(changes.pop("advantages"), "loss.advantages").check_keywords(advantages.KEYWORDS)
    changes = {"max_length": config.rollout.max_new_tokens, **{key: _part(key, changes[key]) for key in changes}}
    if "kl" in changes:
        changes["kl"] = {"over": "vocabulary", **changes["kl"]}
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


def _part(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_part(key, item) for item in value]
    if isinstance(value, str) and ":" in value:
        return find_function(value, f"loss.{key}")
    return None if (key, value) == ("weight", "none") else value


def preflight(config: Config, recipe: Recipe) -> None:
    for reference in config.reward.functions or ():
        find_function(reference, "reward.functions")
    for reference in config.rollout.tools or ():
        find_function(reference, "rollout.tools")
    if config.rollout.environment:
        find_function(config.rollout.environment, "rollout.environment")
    if config.rollout.agent:
        find_function(config.rollout.agent, "rollout.agent")
        import_module("replay.agents.endpoint")  # It names the extra that is missing.
    for name in filter(None, (config.data.prompts, config.evaluation.prompts)):
        check_prompt_file(name)
    if not config.data.rollouts:
        _check_sampler_records_enough(config, recipe)


def _check_sampler_records_enough(config: Config, recipe: Recipe) -> None:
    rollout, sampler = config.rollout, config.sampler
    truncates = Sampling(top_k=rollout.top_k, top_p=rollout.top_p, min_p=rollout.min_p).truncates
    lacks_support = truncates and not sampler.support
    # Without a support, SGLang reports logprobs from before truncation, which a full softmax matches.
    if lacks_support and sampler.kind != "sglang" and config.replay.support and not config.replay.rebuild_support:
        raise ReplayError(
            "Sampling is truncated and sampler.support=false records no support, so every ratio would be biased. "
            "Set replay.rebuild_support=true, or rollout.top_k=0 rollout.top_p=1 rollout.min_p=0, or accept the bias "
            "with replay.support=false."
        )
    if not recipe.needs_members:
        return
    need = "Score centering and top-k DPPO need the sampler's logprobs of the tokens that it could have drawn."
    if lacks_support:
        raise ReplayError(f"{need} Set sampler.support=true.")
    if not truncates and not sampler.top_logprobs:
        raise ReplayError(f"{need} With no truncation, set sampler.top_logprobs, to 20 say.")
    if sampler.kind == "vllm" and sampler.top_logprobs < rollout.top_k:
        raise ReplayError(
            f"{need} On vLLM, set sampler.top_logprobs to rollout.top_k ({rollout.top_k}) and a few more for ties."
        )
