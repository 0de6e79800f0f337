"""What a set of rollouts holds and what it lacks, gathered in one pass."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Experience
from replay.rollouts.groups import group_of
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import is_replayed
from replay.sampling import Sampling

_CURES = {
    "sampling settings": "Save each request with its response, or pass sampling= (--temperature, --top-k, --top-p).",
    "logprob kind": "No response says what its logprobs are. Pass logprob_kind= (--logprob-kind): vLLM's are raw "
    "unless it was started with --logprobs-mode processed_logprobs.",
    "rewards": 'Add "reward" to each record (a number, or a list with one per choice), or compute them in training.',
}
_LABELS = ("finish_reasons", "engines", "logprob_kinds", "sampling", "weight_versions", "route_shapes")


def summarise(experiences: Iterable[Experience]) -> dict[str, Any]:
    """Figures about `experiences` as plain data, ready for JSON. Values are counted, so no experience is kept."""
    counts: defaultdict[str, Counter] = defaultdict(Counter)
    for experience in experiences:
        for name, values in _values(experience).items():
            counts[name].update(values)

    def total(name: str) -> float:
        return sum(value * count for value, count in counts[name].items())

    samples, tokens = counts["prompt"].total(), total("prompt") + total("completion")
    return {
        "experiences": samples,
        "groups": len(counts["groups"]),
        "tokens": tokens,
        "completion_tokens": total("completion"),
        "loss_tokens": total("loss_tokens"),
        "unusable_logprobs": total("unusable_logprobs"),
        "prompt_length": _spread(counts["prompt"]),
        "completion_length": _spread(counts["completion"]),
        "with_routes": counts["route_shapes"].total(),
        "routes_recorded_share": _share(total("recorded_rows"), tokens - samples),
        "with_support": counts["replayed"][True],
        "with_head": counts["replayed"][False],
        "support_size": _spread(counts["support"]),
        "single_member_share": _share(counts["support"][1], counts["support"].total()),
        "with_media": counts["has_media"][True],
        "mean_reward": _share(total("reward"), counts["reward"].total()),
        **{name: dict(counts[name].most_common()) for name in _LABELS},
        "missing": [
            {"what": what, "experiences": count, "fix": _CURES.get(what) or how_to_get(what, engine)}
            for (what, engine), count in counts["missing"].items()
        ],
    }


def _values(experience: Experience) -> dict[str, list]:
    routes, support = experience.routed_experts, experience.support
    has_reward = experience.reward is not None and not math.isnan(experience.reward)
    has_media = experience.multi_modal_inputs or experience.placeholders or experience.prompt_embeds is not None
    lacks = {
        "routes": routes is None,
        "support": not is_replayed(support) and (experience.sampling is None or experience.sampling.truncates),
        "weight versions": not experience.weight_versions,
        "sampling settings": experience.sampling is None,
        "logprob kind": experience.logprob_kind is None,
        "rewards": not has_reward,
    }
    missing = [what for what in lacks if lacks[what] and experience.completion_length]
    return {
        "groups": [group_of(experience)],
        "prompt": [experience.prompt_length],
        "completion": [experience.completion_length],
        "loss_tokens": [int(experience.action_mask.sum())],
        "unusable_logprobs": [experience.unusable_logprobs],
        "recorded_rows": [] if routes is None else [int((routes[..., 0] != NOT_RECORDED).any(dim=1).sum())],
        "replayed": [] if support is None else [support.replayed],
        "has_media": [bool(has_media)],
        "reward": [experience.reward] if has_reward else [],
        "support": support.counts[support.counts > 0].tolist() if is_replayed(support) else [],
        "finish_reasons": [experience.finish_reason or "unknown"],
        "engines": [experience.engine or "unknown"],
        "logprob_kinds": [experience.logprob_kind or "unknown"],
        "sampling": [_describe(experience.sampling)],
        "weight_versions": list(dict.fromkeys(span.version for span in experience.weight_versions)),
        "route_shapes": [] if routes is None else [f"{routes.shape[1]} layers x {routes.shape[2]} experts per token"],
        "missing": [(what, None if what in _CURES else experience.engine) for what in missing],
    }


def _describe(sampling: Sampling | None) -> str:
    if sampling is None:
        return "unknown"
    neutral = {**asdict(Sampling()), "temperature": None}
    changed = {name: value for name, value in asdict(sampling).items() if value != neutral[name]}
    return " ".join(name if name == "logit_bias" else f"{name}={value:g}" for name, value in changed.items())


def _spread(counts: Counter) -> dict[str, float] | None:
    if not counts:
        return None
    values, weights = np.array(sorted(counts.items())).T
    middle = values[np.searchsorted(weights.cumsum(), [(weights.sum() + 1) // 2, weights.sum() // 2 + 1])]
    mean = float(np.average(values, weights=weights))
    return {"min": int(values[0]), "median": float(middle.mean()), "mean": mean, "max": int(values[-1])}


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
