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
    totals: Counter[str] = Counter()
    counts: defaultdict[str, Counter] = defaultdict(Counter)
    for experience in experiences:
        totals.update(_amounts(experience))
        for name, values in _values(experience).items():
            counts[name].update(values)
    return {
        "experiences": totals["experiences"],
        "groups": len(counts["groups"]),
        **{name: totals[name] for name in ("tokens", "completion_tokens", "loss_tokens", "unusable_logprobs")},
        "prompt_length": _spread(counts["prompt"]),
        "completion_length": _spread(counts["completion"]),
        "with_routes": counts["route_shapes"].total(),
        "routes_recorded_share": _share(totals["recorded_rows"], totals["tokens"] - totals["experiences"]),
        "with_support": totals["with_support"],
        "with_head": totals["with_top_logprobs"],
        "support_size": _spread(counts["support"]),
        "single_member_share": _share(counts["support"][1], counts["support"].total()),
        "with_media": totals["with_media"],
        "mean_reward": _share(totals["reward"], totals["with_reward"]),
        **{name: dict(counts[name].most_common()) for name in _LABELS},
        "missing": [
            {"what": what, "experiences": count, "fix": _CURES.get(what) or how_to_get(what, engine)}
            for (what, engine), count in counts["missing"].items()
        ],
    }


def _amounts(experience: Experience) -> dict[str, Any]:
    """What is summed over experiences."""
    routes, support = experience.routed_experts, experience.support
    has_media = experience.multi_modal_inputs or experience.placeholders or experience.prompt_embeds is not None
    return {
        "experiences": 1,
        "tokens": len(experience.tokens),
        "completion_tokens": experience.completion_length,
        "loss_tokens": int(experience.action_mask.sum()),
        "unusable_logprobs": experience.unusable_logprobs,
        "recorded_rows": 0 if routes is None else int((routes[..., 0] != NOT_RECORDED).any(dim=1).sum()),
        "with_support": int(is_replayed(support)),
        "with_top_logprobs": int(support is not None and not support.replayed),
        "with_media": int(bool(has_media)),
        "with_reward": int(_has_reward(experience)),
        "reward": experience.reward if _has_reward(experience) else 0.0,
    }


def _values(experience: Experience) -> dict[str, list]:
    """What is counted by value."""
    routes, support = experience.routed_experts, experience.support
    lacks = {
        "routes": routes is None,
        "support": not is_replayed(support) and (experience.sampling is None or experience.sampling.truncates),
        "weight versions": not experience.weight_versions,
        "sampling settings": experience.sampling is None,
        "logprob kind": experience.logprob_kind is None,
        "rewards": not _has_reward(experience),
    }
    missing = [what for what in lacks if lacks[what] and experience.completion_length]
    return {
        "groups": [group_of(experience)],
        "prompt": [experience.prompt_length],
        "completion": [experience.completion_length],
        "support": support.counts[support.counts > 0].tolist() if is_replayed(support) else [],
        "finish_reasons": [experience.finish_reason or "unknown"],
        "engines": [experience.engine or "unknown"],
        "logprob_kinds": [experience.logprob_kind or "unknown"],
        "sampling": [_describe(experience.sampling)],
        "weight_versions": list(dict.fromkeys(span.version for span in experience.weight_versions)),
        "route_shapes": [] if routes is None else [f"{routes.shape[1]} layers x {routes.shape[2]} experts per token"],
        "missing": [(what, None if what in _CURES else experience.engine) for what in missing],
    }


def _has_reward(experience: Experience) -> bool:
    return experience.reward is not None and not math.isnan(experience.reward)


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
