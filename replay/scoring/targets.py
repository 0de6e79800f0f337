"""The tokens to score, each under the distribution that the sampler's logprob for it comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from replay.distributed import add_parts
from replay.errors import ReplayError, warn_once
from replay.logprobs import LogitAdjustments, Logprobs, Members, SampledSequence, Truncation
from replay.metrics import Metrics
from replay.rollouts import Experience, Sampling, Support
from replay.rollouts.advice import how_to_get
from replay.transfer import to_device

_NEUTRAL = Sampling()
_PROCESSED = "Start vLLM with --logprobs-mode processed_logprobs, or ask SGLang for return_sampling_mask."


@dataclass(frozen=True)
class Distribution:
    """What the trainer does to its logits for one sample.

    Attributes:
        sampling: its temperature and penalties always apply. Its truncation is rebuilt on rows that have no support.
        support: the rows whose logprobs are reported, or None.
        is_replayed: whether those rows also restrict the softmax.
        is_as_drawn: False if the logprobs are not the probabilities that the tokens were drawn with.
        is_truncated: whether the sampler's logprobs are renormalised over a truncated support.
    """

    sampling: Sampling = _NEUTRAL
    support: Support | None = None
    is_replayed: bool = False
    is_as_drawn: bool = True
    is_truncated: bool = False


def distribution_of(experience: Experience, *, support: bool, rebuild_support: bool) -> Distribution:
    if not experience.action_mask.any():
        return Distribution()
    if (sampling := experience.sampling) is None:
        raise ReplayError(
            "The settings it was sampled with are unknown, and a ratio needs the same temperature on both sides. "
            "Pass sampling=Sampling(temperature=...) or the request to load, decode or Experience."
        )
    if sampling.greedy:
        raise ReplayError(
            "It was sampled greedily, so its logprobs are not the probabilities its tokens were drawn with. "
            "Sample with a temperature above 0."
        )
    if not experience.logprob_kind and sampling != _NEUTRAL:
        raise ReplayError(
            "Nothing says whether its logprobs come before or after its temperature, truncation and penalties. Pass "
            'logprob_kind to load, decode or Experience: "raw" (vLLM\'s default), "tempered" (SGLang\'s default) or '
            '"processed" (vLLM with --logprobs-mode processed_logprobs).'
        )
    untruncated = replace(sampling, top_k=None, top_p=1.0, min_p=0.0) if sampling.truncates else sampling
    recorded, kind = experience.support, experience.logprob_kind or "processed"
    has_support = recorded is not None and recorded.replayed and len(recorded.ids) > 0

    if kind == "processed" or (sampling == _NEUTRAL and not has_support):
        if sampling.truncates and support and not (has_support or rebuild_support):
            raise ReplayError(
                "Its logprobs are renormalised over a truncated support that was not recorded, so a full softmax "
                f"would bias every ratio. {how_to_get('support', experience.engine)} Or pass rebuild_support=True to "
                "rebuild the truncation from the trainer's logits, or support=False to accept the bias."
            )
        applied = sampling if support and rebuild_support else untruncated
        return Distribution(applied, recorded, is_replayed=has_support and support, is_truncated=sampling.truncates)

    if kind == "tempered":
        applied = untruncated
    else:
        # SGLang's original logprobs come after the penalties, and vLLM's raw ones before them.
        applied = replace(untruncated, temperature=1.0) if experience.engine == "sglang" else _NEUTRAL
    is_as_drawn = applied == sampling and not has_support
    if not is_as_drawn:
        warn_once(
            f"Some samples hold {kind} logprobs, which leave out part of how their tokens were drawn. They are scored "
            f"the same way, so ratios show the mismatch but are not exact importance weights. {_PROCESSED}"
        )
    return Distribution(applied, None if has_support else recorded, is_as_drawn=is_as_drawn)


def scored_tokens(experience: Experience, mask: Tensor | None = None) -> Tensor:
    return experience.tokens[experience.prompt_length :][experience.action_mask if mask is None else mask]


class Targets:
    """One row for each unmasked completion token, in row-major order. Everything here is on the host."""

    def __init__(
        self, experiences: Sequence[Experience], distributions: Sequence[Distribution], masks: Sequence[Tensor] = ()
    ) -> None:
        self._experiences, self._distributions = experiences, distributions
        self._masks = masks or [experience.action_mask for experience in experiences]
        self._scored = [mask.nonzero().flatten() for mask in self._masks]
        self._counts = torch.tensor([len(scored) for scored in self._scored])
        self.tokens = torch.cat(list(map(scored_tokens, experiences, self._masks)))
        self._support = Support.concat(map(_unmasked_rows, self._masks, distributions))
        has_support = self._per_row([each.is_replayed for each in distributions])
        self._is_replayed = has_support & (self._support.counts > 0)
        self._is_rebuilt = self._per_row([each.sampling.truncates for each in distributions]) & ~self._is_replayed
        is_truncated = self._per_row([each.is_truncated for each in distributions])
        is_unmatched = is_truncated & ~self._is_replayed & ~self._is_rebuilt
        is_inexact = self._per_row([not each.is_as_drawn for each in distributions])
        self._is_restricted = self._is_replayed | self._is_rebuilt
        self._totals = torch.stack([self._is_replayed, self._is_rebuilt, is_unmatched, is_inexact]).sum(dim=1).tolist()
        if (is_unmatched & has_support).any():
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
            "replayed": self._is_replayed,
            "temperature": torch.tensor(temperatures, dtype=torch.float64).repeat_interleave(self._counts),
            "adjustments": LogitAdjustments.for_sequences(sequences),
            "truncation": Truncation.for_sequences(sequences),
        }

    def over_vocabulary(self) -> "Targets | None":
        """The same rows without support or truncation. None if no row has either."""
        if not (self._is_replayed | self._is_rebuilt).any():
            return None
        settings = [replace(each.sampling, top_k=None, top_p=1.0, min_p=0.0) for each in self._distributions]
        return Targets(self._experiences, [*map(Distribution, settings)], self._masks)

    def part(self, is_own: Tensor) -> "Targets":
        """The rows that `is_own` marks, for one rank of a sequence group."""
        by_sequence = is_own.split(self._counts.tolist())
        masks = [mask.masked_scatter(mask, own) for mask, own in zip(self._masks, by_sequence, strict=True)]
        return Targets(self._experiences, self._distributions, masks)

    def joined(self, own: Logprobs, is_own: Tensor, group: "dist.ProcessGroup") -> Logprobs:
        """A collective: the scores of all rows, with gradient, from each rank's scores of its `part`."""
        fields = [each.to(own.logprobs) for each in (own.logprobs, own.entropy, own.support_sizes, own.sampled_added)]
        given = torch.cat(fields if own.members is None else [*fields, own.members.logprobs])
        is_given = torch.cat([is_own.repeat(len(fields)), is_own.repeat_interleave(self._support.counts)])
        places = to_device(is_given.nonzero().flatten(), given.device)
        whole = add_parts(given.new_zeros(len(is_given)).index_copy(0, places, given), group)
        logprobs, entropy, sizes, added, members = whole.split([len(is_own)] * len(fields) + [len(self._support.ids)])
        sizes, added = sizes.detach().long(), added.detach().bool()
        return Logprobs(logprobs, entropy, self._members(members), sizes, added, own.kernel_fallback)

    def _members(self, logprobs: Tensor) -> Members | None:
        if not len(logprobs):
            return None
        rows, ids = torch.repeat_interleave(self._support.counts.long()), self._support.ids.long()
        recorded = torch.full(ids.shape, torch.nan) if self._support.logprobs is None else self._support.logprobs
        on_host = (rows, ids, recorded, ids == self.tokens[rows], self._is_replayed[rows])
        rows, ids, sampler_logprobs, is_sampled, replayed = (to_device(each, logprobs.device) for each in on_host)
        return Members(rows, ids, logprobs, sampler_logprobs, is_sampled, replayed, not recorded.isnan().any())

    def metrics(self, scored: Logprobs) -> Metrics:
        tokens, sizes = len(self.tokens), scored.support_sizes
        replayed, rebuilt, unmatched, inexact = self._totals
        restricted_sizes = sizes * to_device(self._is_restricted, sizes.device)
        return (
            Metrics.mean("policy/entropy", scored.entropy.sum(), tokens)
            + Metrics.mean("support/replayed_share", replayed, tokens)
            + Metrics.mean("support/rebuilt_share", rebuilt, tokens)
            + Metrics.mean("support/unmatched_share", unmatched, tokens)
            + Metrics.mean("support/sampled_added_share", scored.sampled_added.sum(), rebuilt)
            + Metrics.mean("support/single_share", (restricted_sizes == 1).sum(), tokens)
            + Metrics.mean("support/size", restricted_sizes.sum(), replayed + rebuilt)
            + Metrics.max("support/size_max", restricted_sizes.max() if tokens else -torch.inf)
            + Metrics.mean("fallback/inexact_logprob_share", inexact, tokens)
            + Metrics.sum("fallback/unusable_logprobs", sum(each.unusable_logprobs for each in self._experiences))
            + Metrics.max("fallback/torch_kernels", float(scored.kernel_fallback))
        )

    def _per_row(self, flags: list[bool]) -> Tensor:
        return torch.tensor(flags).repeat_interleave(self._counts)


def _unmasked_rows(mask: Tensor, distribution: Distribution) -> Support:
    if (support := distribution.support) is None:
        return Support.empty(int(mask.sum()))
    if mask.all():
        return support
    kept = mask.repeat_interleave(support.counts)
    logprobs = None if support.logprobs is None else support.logprobs[kept]
    return Support(support.ids[kept], support.counts[mask], logprobs, support.replayed)


def _as_sampled(experience: Experience, scored: Tensor, distribution: Distribution) -> SampledSequence:
    sampling = distribution.sampling
    sequence = SampledSequence(experience.tokens, experience.prompt_length, scored, sampling, experience.engine)
    if not sampling.reweights:
        return sequence
    # An engine counts presence and frequency from the start of each turn. A token that is masked out only for its
    # unusable logprob is still the model's own, and starts no turn.
    is_output = (experience.action_mask | experience.logprobs.isnan()).int()
    return sequence._replace(turn_starts=(is_output.diff() == 1).nonzero().flatten() + 1)
