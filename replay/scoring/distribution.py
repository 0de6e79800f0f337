"""Which distribution a sample's logprobs come from, so that the trainer's side of the ratio is the same one."""

from dataclasses import dataclass, replace

from replay.errors import ReplayError, warn_once
from replay.rollouts import Experience, Sampling, Support
from replay.rollouts.advice import how_to_get

_NEUTRAL = Sampling()
_PROCESSED = "Start vLLM with --logprobs-mode processed_logprobs, or ask SGLang for return_sampling_mask."


@dataclass(frozen=True)
class Distribution:
    """What the trainer does to its logits for one sample.

    Attributes:
        sampling: its temperature and penalties always apply. Its truncation is rebuilt on rows that have no mask.
        support: the rows whose logprobs are reported, or None.
        is_masked: whether those rows also restrict the softmax.
        is_as_drawn: False if the logprobs are not the probabilities that the tokens were drawn with.
        is_truncated: whether the sampler's logprobs are renormalised over a truncated support.
    """

    sampling: Sampling = _NEUTRAL
    support: Support | None = None
    is_masked: bool = False
    is_as_drawn: bool = True
    is_truncated: bool = False


def distribution_of(experience: Experience, *, support: bool, rebuild_support: bool) -> Distribution:
    if not experience.action_mask.any():
        return Distribution()
    sampling = _known_sampling(experience)
    untruncated = replace(sampling, top_k=None, top_p=1.0, min_p=0.0) if sampling.truncates else sampling
    recorded = experience.support
    has_mask = recorded is not None and recorded.replayed and len(recorded.ids) > 0
    kind = experience.logprob_kind or _only_possible_kind(sampling)

    if kind == "processed" or (sampling == _NEUTRAL and not has_mask):
        if sampling.truncates and support and not (has_mask or rebuild_support):
            raise ReplayError(
                "Its logprobs are renormalised over a truncated support that was not recorded, so a full softmax "
                f"would bias every ratio. {how_to_get('support', experience.engine)} Or pass rebuild_support=True to "
                "rebuild the truncation from the trainer's logits, or support=False to accept the bias."
            )
        applied = sampling if support and rebuild_support else untruncated
        return Distribution(applied, recorded, is_masked=has_mask and support, is_truncated=sampling.truncates)

    if kind == "tempered":
        applied = untruncated
    else:
        # SGLang's original logprobs come after the penalties, and vLLM's raw ones before them.
        applied = replace(untruncated, temperature=1.0) if experience.engine == "sglang" else _NEUTRAL
    is_as_drawn = applied == sampling and not has_mask
    if not is_as_drawn:
        warn_once(
            f"Some samples hold {kind} logprobs, which leave out part of how their tokens were drawn. They are scored "
            f"the same way, so ratios show the mismatch but are not exact importance weights. {_PROCESSED}"
        )
    return Distribution(applied, None if has_mask else recorded, is_as_drawn=is_as_drawn)


def _known_sampling(experience: Experience) -> Sampling:
    if experience.sampling is None:
        raise ReplayError(
            "The settings it was sampled with are unknown, and a ratio needs the same temperature on both sides. "
            "Pass sampling=Sampling(temperature=...) or the request to load, decode or Experience."
        )
    if experience.sampling.greedy:
        raise ReplayError(
            "It was sampled greedily, so its logprobs are not the probabilities its tokens were drawn with. "
            "Sample with a temperature above 0."
        )
    return experience.sampling


def _only_possible_kind(sampling: Sampling) -> str:
    if sampling != _NEUTRAL:
        raise ReplayError(
            "Nothing says whether its logprobs come before or after its temperature, truncation and penalties. Pass "
            'logprob_kind to load, decode or Experience: "raw" (vLLM\'s default), "tempered" (SGLang\'s default) or '
            '"processed" (vLLM with --logprobs-mode processed_logprobs).'
        )
    return "processed"
