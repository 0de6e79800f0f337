"""Mistakes that can be found before the model loads, which may take minutes."""

from replay.errors import ReplayError
from replay.losses import Recipe
from replay.rollouts import Sampling
from trainers.config.functions import find_function
from trainers.config.schema import Config
from trainers.data.tables import check_prompt_file


def preflight(config: Config, recipe: Recipe) -> None:
    for reference in config.reward.functions or ():
        find_function(reference, "reward.functions")
    if config.rollout.environment:
        find_function(config.rollout.environment, "rollout.environment")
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
