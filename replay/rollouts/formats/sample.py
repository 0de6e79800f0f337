"""What every format's reader produces."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replay.rollouts.experience import Engine, LogprobKind
from replay.rollouts.support import Support

UNFINISHED = "unfinished"
# Routes come with the end of a sample, so one that never reached its end may lack them.
CUT_OFF = (UNFINISHED, "abort", "error", "nan")


@dataclass(kw_only=True)
class Sample:
    """One choice, as far as its response tells. The request and the model's config supply the rest.

    Attributes:
        endpoint: samples of one endpoint of one server either all have routes or all lack them.
        checkpoint_defaults: this endpoint fills omitted sampling settings from generation_config.json.
        prompt_tokens: the engine's own count of the prompt, to check ids that come from the request.
        routes: still encoded.
        logprob_kind: set where the payload proves it. `usual_kind` is the engine's default, which a user can overrule.
        extras: further `Experience` fields, passed on as they are.
    """

    engine: Engine
    endpoint: str
    completion: np.ndarray
    checkpoint_defaults: bool = False
    prompt: Any = None
    prompt_tokens: Any = None
    logprobs: Any = None
    support: Support | None = None
    routes: Any = None
    logprob_kind: LogprobKind | None = None
    usual_kind: LogprobKind | None = None
    finish_reason: Any = None
    stop_reason: Any = None
    weight_versions: Any = None
    retracted: bool = False
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def cut_off(self) -> bool:
        return not len(self.completion) or self.finish_reason in CUT_OFF
