"""The `loss` section: a preset of `replay.losses`, and the parts of it to change."""

from typing import Any, Literal

from pydantic import Field

from replay.settings import Section

Part = str | dict[str, Any]


class LossConfig(Section):
    """The policy loss. A key left unset keeps the preset's value."""

    preset: str = "ppo"
    """A name from `replay.losses.PRESETS`, such as grpo, dapo, gspo, cispo, tis, icepop or score_centering."""
    objective: Part | None = None
    """A name, `module:function`, or settings, as in {clip_high: 0.28} or {name: reinforce}."""
    weight: Part | None = None
    """The importance weight, as in {name: truncate, high: 2}. `none` removes the preset's."""
    reject: list[Part] | None = None
    """Rejection rules, as in [{name: veto, low: 1e-4}, {name: stale, max_age: 4}]."""
    shrink_denominator: bool | None = None
    """Take rejected tokens out of the denominators."""
    centering: bool | None = None
    """Score centering. The sampler must record the logprobs of each support's members."""
    aggregation: str | None = None
    """How token losses are averaged, such as token-mean or seq-mean-token-mean."""
    max_length: int | None = Field(default=None, ge=1)
    """What seq-mean-token-sum-norm divides by. Unset: rollout.max_new_tokens."""
    advantages: Literal["grpo", "dr_grpo", "rloo"] | None = None
    """How a reward is compared with its group."""
    anchor: Literal["auto", "old"] = "auto"
    """old takes the ratio against the trainer before the step. auto does so only when a weight needs it."""
    kl: dict[str, Any] | None = None
    """A penalty for leaving the reference model, as in {coef: 0.01, estimator: k3}."""
    reference: str | None = None
    """A hub name or folder of the reference model. Unset: model.name."""
    ratio_penalty: float | None = Field(default=None, ge=0)
    """Coefficient of the squared log ratio."""
    entropy_bonus: float | None = Field(default=None, ge=0)
    """Coefficient of the entropy."""
    load_balancing: float = Field(default=0.0, ge=0)
    """Coefficient of the routers' load-balancing loss, a mean over sequences."""
