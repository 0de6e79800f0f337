"""The panels of the report and of the wandb workspace, in the order one reads them.

This file only picks and orders keys. Their meanings, healthy ranges and buckets come from the metrics registry.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from replay.metrics import REGISTRY, Entry, describe

LOG_RATIO_KEY = "mismatch/log_ratio"
# How far fp32's rounding alone moves a log ratio. k3 and KL go with its square.
ROUNDING = 2e-5
_NOISE_FLOORS = {
    r"mismatch.*/k3.*|mismatch/support_kl": ROUNDING**2,
    r"(mismatch|weight|discarded).*|check/gap|loss/anchor_k1": ROUNDING,
    r"loss/.*": 1e-7,
}


@dataclass(frozen=True)
class Curve:
    """Metrics against the step. A curve of several keys has a `note`, since no one entry describes it."""

    title: str
    keys: tuple[str, ...]
    log_scale: bool = False
    note: str = ""

    @property
    def entry(self) -> Entry:
        return describe(self.keys[0]) or Entry(self.keys[0], "")

    @property
    def meaning(self) -> str:
        return self.note or self.entry.meaning


@dataclass(frozen=True)
class Profile:
    """One step's values of a family of keys, against its buckets or layers."""

    title: str
    family: str
    axis: str

    @property
    def entry(self) -> Entry:
        return REGISTRY[self.family]

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.family,)

    def read(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The value of each bucket that holds something, by its label, in order."""
        prefix = self.family.removesuffix("*")
        found = [key.removeprefix(prefix) for key in metrics if key.startswith(prefix)]
        labels = self.entry.labels or sorted(found, key=lambda label: (len(label), label))
        return {
            label: metrics[prefix + label]
            for label in labels
            if was_measured(prefix + label, metrics) and math.isfinite(metrics[prefix + label])
        }

    def tokens(self, metrics: Mapping[str, float], label: str) -> float:
        """How many tokens a bucket's value rests on. NaN where the metrics do not say."""
        share = metrics.get(f"{self.family.partition('/')[0]}/share_{label}", math.nan)
        return share * metrics.get("mismatch/tokens", math.nan)


class View(Enum):
    """A panel that needs more than scalars. The value is its title."""

    LOG_RATIOS = "Log ratios"
    PROBABILITIES = "Sampler against trainer"
    ROUTER_MAP = "Router disagreement by layer and position"
    WORST_TOKENS = "Worst tokens"
    COMPLETIONS = "Completions"


Panel = Curve | Profile | View


@dataclass(frozen=True)
class ChartGroup:
    title: str
    advice: str
    panels: tuple[Panel, ...]


LEARNING = ChartGroup(
    "Is it learning?",
    "Entropy that collapses or a gradient norm that climbs often comes before reward falls.",
    (
        Curve("Reward", ("reward/mean",)),
        Curve("Held-out reward", ("eval/reward",)),
        Curve("Entropy", ("policy/entropy",)),
        Curve("Completion length", ("rollout/length",)),
        Curve("Gradient norm", ("train/grad_norm",)),
        Curve("Loss", ("loss/total",)),
    ),
)
HEALTH = ChartGroup(
    "Is it healthy?",
    "The ratio is the trainer's probability of a sampled token over the sampler's. Read k1 and k3 together.",
    (
        Curve("Bias (k1)", ("mismatch/k1",)),
        Curve("Noise (k3)", ("mismatch/k3",), log_scale=True),
        Curve("Mean ratio", ("mismatch/ratio_mean",)),
        Curve("Tokens beyond a ratio of 2", ("mismatch/beyond_2_share",)),
        Curve("Effective sample size", ("mismatch/ess",)),
        Curve("Tails of the ratio", ("mismatch/ratio_p99", "mismatch/ratio_p01"), note="Percentiles 99 (above) and 1."),
    ),
)
MISMATCH = ChartGroup(
    "Where is the mismatch?",
    "Rounding grows towards unlikely tokens. A jump at one layer or position points to the recorded data: "
    "run replay doctor on the rollouts. Panels without a step axis show one step, the latest.",
    (
        View.PROBABILITIES,
        View.ROUTER_MAP,
        View.COMPLETIONS,
        View.LOG_RATIOS,
        Profile("k1 by sampler probability", "mismatch_by_probability/k1_*", "sampler probability"),
        Profile("k3 by sampler probability", "mismatch_by_probability/k3_*", "sampler probability"),
        Profile("Router disagreement by layer", "routing/disagreement/layer_*", "layer"),
        Profile("k1 by position", "mismatch_by_position/k1_*", "position in the completion"),
        Profile("k3 by position", "mismatch_by_position/k3_*", "position in the completion"),
        Curve("Router disagreement", ("routing/disagreement",)),
        Curve("Routes replayed", ("routing/replayed_share",)),
        Curve("Supports of one token", ("support/single_share",)),
        View.WORST_TOKENS,
    ),
)
CORRECTION = ChartGroup(
    "What did the correction discard?",
    "Signal is the sum of |advantage| over tokens. A rule that drops few tokens can still drop much of it.",
    (
        Curve("Signal lost to clipping", ("discarded/objective",)),
        Curve("Signal lost to weights", ("discarded/weight",)),
        Curve("Signal lost to rejection", ("discarded/rejection",)),
        Curve("Tokens clipped", ("loss/clip_share",)),
        Curve("Weights: effective size", ("weight/ess",)),
        Curve("Tokens rejected", ("rejected/token_share",)),
    ),
)
SECTIONS = (LEARNING, HEALTH, MISMATCH, CORRECTION)
PANELS = tuple(panel for section in SECTIONS for panel in section.panels)
PROFILES = tuple(panel for panel in PANELS if isinstance(panel, Profile))


def was_measured(key: str, metrics: Mapping[str, float]) -> bool:
    """False where `metrics` holds only a neutral stand-in, which a plot would show as a perfect score."""
    if key not in metrics:
        return False
    section, _, name = key.partition("/")
    if section.startswith("mismatch_by_") and not name.startswith("share_"):
        return metrics.get(f"{section}/share_{name.partition('_')[2]}") != 0
    if section == "routing" and "disagreement" in name:
        return metrics.get("routing/replayed_share") != 0
    return section != "mismatch" or name.endswith("tokens") or metrics.get("mismatch/tokens") != 0


def denoised(key: str, value: float) -> float:
    """The key's neutral value where only rounding departs from it: an axis would blow that up into a trend."""
    neutral, floor = _noise_floor(key)
    return neutral if abs(value - neutral) < floor else value


@lru_cache(maxsize=4096)
def _noise_floor(key: str) -> tuple[float, float]:
    """A learning rate, a share that is counted and a key of the user's have none: they may be as small as they like."""
    entry = describe(key)
    if entry is None or "share" in key:
        return 0.0, 0.0
    return entry.neutral, next((floor for keys, floor in _NOISE_FLOORS.items() if re.fullmatch(keys, key)), 0.0)


def is_healthy(key: str, value: float) -> bool:
    entry = describe(key)
    return math.isfinite(value) and (entry is None or entry.is_healthy(value))


def healthy_range(key: str) -> str:
    """The key's healthy range in words, or "" if it has none."""
    entry = describe(key)
    low, high = (None if bound is None else as_text(key, bound) for bound in (entry.healthy if entry else (None, None)))
    if low is None:
        return "" if high is None else f"at most {high}"
    return f"at least {low}" if high is None else f"{low} to {high}"


def is_share(key: str) -> bool:
    return key.endswith("_share") or key.startswith(("discarded/", "routing/disagreement"))


def as_text(key: str, value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    value = denoised(key, value)
    if is_share(key):
        return f"{100 * value:.3g}%"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    # Near 1, three digits would hide how far a ratio is from it.
    return f"{value:.{5 if 'ratio' in key and 0.9 < value < 1.1 else 3}g}"
