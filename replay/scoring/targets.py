"""The tokens to score, flat, each with the distribution to score it under."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from replay.errors import warn_once
from replay.logprobs import LogitAdjustments, Logprobs, SampledSequence, Truncation
from replay.metrics import Metrics
from replay.rollouts import Experience, Support
from replay.scoring.distribution import Distribution
from replay.transfer import to_device


class Targets:
    """One row for each unmasked completion token, in row-major order. Everything here is on the host."""

    def __init__(self, experiences: Sequence[Experience], distributions: Sequence[Distribution]) -> None:
        self._experiences, self._distributions = experiences, distributions
        self._scored = [experience.action_mask.nonzero().flatten() for experience in experiences]
        self._counts = torch.tensor([len(scored) for scored in self._scored])
        self.tokens = torch.cat(
            [each.tokens[each.prompt_length + scored] for each, scored in zip(experiences, self._scored, strict=True)]
        )
        self._support = Support.concat(map(_unmasked_rows, experiences, distributions))
        self._is_masked = self._per_row([each.is_masked for each in distributions]) & (self._support.counts > 0)
        self._is_rebuilt = self._per_row([each.sampling.truncates for each in distributions]) & ~self._is_masked
        is_truncated = self._per_row([each.is_truncated for each in distributions])
        self._is_unmatched = is_truncated & ~self._is_masked & ~self._is_rebuilt
        if (self._is_unmatched & self._per_row([each.is_masked for each in distributions])).any():
            warn_once(
                "Some tokens were sampled under truncation but their support was not recorded. They are scored over "
                "the full vocabulary, which biases their ratios (support/unmatched_share). rebuild_support=True "
                "rebuilds the truncation for them."
            )

    def flat_indexes(self, width: int) -> Tensor:
        """Where each row lies in a flattened [B, `width`] tensor."""
        return torch.cat([row * width + scored for row, scored in enumerate(self._scored)])

    def logprob_options(self) -> dict[str, Any]:
        """Arguments for `linear_logprobs` and `token_logprobs`."""
        sequences = list(map(_as_sampled, self._experiences, self._scored, self._distributions))
        temperatures = [each.sampling.temperature for each in self._distributions]
        return {
            "support": self._support if len(self._support.ids) else None,
            "replayed": self._is_masked,
            "temperature": torch.tensor(temperatures, dtype=torch.float64).repeat_interleave(self._counts),
            "adjustments": LogitAdjustments.for_sequences(sequences),
            "truncation": Truncation.for_sequences(sequences),
        }

    def metrics(self, scored: Logprobs) -> Metrics:
        tokens, sizes = len(self.tokens), scored.support_sizes
        masked, rebuilt = int(self._is_masked.sum()), int(self._is_rebuilt.sum())
        is_restricted = to_device(self._is_masked | self._is_rebuilt, sizes.device)
        restricted_sizes = sizes * is_restricted
        not_as_drawn = self._per_row([not each.is_as_drawn for each in self._distributions])
        return (
            Metrics.mean("policy/entropy", scored.entropy.sum(), tokens)
            + Metrics.mean("support/replayed_share", masked, tokens)
            + Metrics.mean("support/rebuilt_share", rebuilt, tokens)
            + Metrics.mean("support/unmatched_share", int(self._is_unmatched.sum()), tokens)
            + Metrics.mean("support/sampled_added_share", scored.sampled_added.sum(), rebuilt)
            + Metrics.mean("support/single_share", (restricted_sizes == 1).sum(), tokens)
            + Metrics.mean("support/size", restricted_sizes.sum(), masked + rebuilt)
            + Metrics.max("support/size_max", restricted_sizes.max() if tokens else -torch.inf)
            + Metrics.mean("fallback/inexact_logprob_share", int(not_as_drawn.sum()), tokens)
            + Metrics.sum("fallback/unusable_logprobs", sum(each.unusable_logprobs for each in self._experiences))
            + Metrics.max("fallback/torch_kernels", float(scored.kernel_fallback))
        )

    def _per_row(self, flags: list[bool]) -> Tensor:
        return torch.tensor(flags).repeat_interleave(self._counts)


def _unmasked_rows(experience: Experience, distribution: Distribution) -> Support:
    support, mask = distribution.support, experience.action_mask
    if support is None:
        return Support.empty(int(mask.sum()))
    if mask.all():
        return support
    kept = mask.repeat_interleave(support.counts)
    logprobs = None if support.logprobs is None else support.logprobs[kept]
    return Support(support.ids[kept], support.counts[mask], logprobs, support.replayed)


def _as_sampled(experience: Experience, scored: Tensor, distribution: Distribution) -> SampledSequence:
    # An engine counts presence and frequency from the start of each turn. A token that is masked out only for its
    # unusable logprob is still the model's own, and starts no turn.
    is_output = (experience.action_mask | experience.logprobs.isnan()).int()
    turn_starts = (is_output.diff() == 1).nonzero().flatten() + 1
    return SampledSequence(
        experience.tokens, experience.prompt_length, scored, distribution.sampling, experience.engine, turn_starts
    )
