"""The yardstick: how far rounding alone moves this model's logprobs and routes on these very tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from replay.diagnostics.doctor.hypothesis import Hypothesis, errors, predict
from replay.diagnostics.doctor.passes import Pass, Runner, table_of
from replay.diagnostics.doctor.table import Table
from replay.rollouts import Experience

_PROBED_TOKENS = 512
_FEWEST_PROBED_SAMPLES = 4
_SMALLEST_SCALE = 1e-4
_SIGMA_PER_MEDIAN = 1.48


@dataclass(frozen=True)
class Rounding:
    """The trainer against itself: `clean` stands in for the trainer and `noisy` for a healthy bf16 sampler.

    Attributes:
        route_disagreement: for each probed position, the share of its replayed layers whose choice the noise changed.
        reports_bf16: the sampler also rounded the logprobs themselves.
    """

    clean: Table
    noisy: Table
    route_disagreement: Tensor
    reports_bf16: bool

    def errors(self, hypothesis: Hypothesis) -> Tensor:
        """The absolute gaps in log-odds, for the tokens that have one."""
        for assumed in (hypothesis, Hypothesis(kind="raw")):  # truncation may leave every token certain
            reported = predict(self.noisy, assumed)
            gaps = errors(reported.bfloat16().float() if self.reports_bf16 else reported, predict(self.clean, assumed))
            if gaps.isfinite().any():
                return gaps[gaps.isfinite()].abs().clamp(min=_SMALLEST_SCALE)
        return (self.noisy.logits - self.clean.logits)[:, 0].abs().clamp(min=_SMALLEST_SCALE)

    def scale(self, hypothesis: Hypothesis) -> float:
        """The standard deviation of those gaps, ignoring outliers."""
        return _SIGMA_PER_MEDIAN * float(self.errors(hypothesis).quantile(0.5))

    @cached_property
    def untruncated_scale(self) -> float:
        return self.scale(Hypothesis(kind="tempered"))


def measure_rounding(runner: Runner, samples: Mapping[int, Experience], own: Pass, columns: int) -> Rounding:
    """One noisy pass over part of the samples, forced onto the routes of `own` wherever the data is forced."""
    probed = {sample: _with_own_routes(samples[sample], own[sample].routes) for sample in _spread(own)}
    noisy = runner.run("Measuring rounding noise", probed, columns, noisy=True)
    shares = [torch.zeros(0)]
    for sample, experience in probed.items():
        if experience.routed_experts is not None and (differs := noisy[sample].disagreement) is not None:
            shares.append(differs.sum(dim=1) / (experience.routed_experts[..., 0] >= 0).sum(dim=1))
    route_disagreement = torch.cat(shares)
    reported = table_of(own).sampler_logprobs()
    return Rounding(
        clean=table_of({sample: own[sample] for sample in probed}),
        noisy=table_of(noisy),
        route_disagreement=route_disagreement[route_disagreement.isfinite()],
        reports_bf16=bool((reported.bfloat16() == reported).all()),
    )


def _spread(own: Pass) -> list[int]:
    """Evenly spaced samples, enough to measure a mean to within a few per cent."""
    tokens = sum(len(scored.table) for scored in own.values())
    count = min(len(own), max(_FEWEST_PROBED_SAMPLES, round(len(own) * _PROBED_TOKENS / tokens)))
    return [sorted(own)[index * len(own) // count] for index in range(count)]


def _with_own_routes(experience: Experience, own: Tensor | None) -> Experience:
    if experience.routed_experts is None or own is None:
        return experience
    return replace(experience, routed_experts=own.masked_fill(experience.routed_experts < 0, -1))
