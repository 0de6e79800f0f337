"""Replay inside TRL's own forward pass, which its own loss reads."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from replay.errors import warn_once
from replay.losses.measures import measure_mismatch
from replay.metrics import Metrics
from replay.rollouts import Batch, Experience, collate
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.support import is_replayed
from replay.routing import RoutingRun, force_routes
from replay.scoring.validation import aligned_routes

# TRL pads every support to the widest, as int64 on the device: 8 KiB a token at this width.
WIDEST_SUPPORT = 1024
_USE_A_RECIPE = "A recipe, such as recipe='ppo', replays that."


class ReplayedPass:
    """One call of TRL's `_get_per_token_logps_and_entropies` on these experiences, with their routes forced."""

    def __init__(self, experiences: Sequence[Experience], routes: bool) -> None:
        self._experiences, self._routes = experiences, routes
        self._run: RoutingRun | None = None

    def __call__(
        self, stock: Callable[..., Any], model: nn.Module, input_ids: Tensor, mask: Tensor, width: int, **options: Any
    ) -> Any:
        """Prompts are padded on the left, so that they end where the last `width` columns begin."""
        self._starts = [input_ids.shape[1] - width - each.prompt_length for each in self._experiences]
        forced = self._forced(model, input_ids.shape[1])
        chunks = iter(() if forced is None else forced.split(options.get("batch_size") or len(forced)))

        def forward(**inputs: Any) -> Any:
            with force_routes(model, next(chunks), aligned=True) as self._run:
                return model(**inputs)

        scored = stock(model if forced is None else forward, input_ids, mask, width, **options)
        self._logprobs, self._entropy, _ = scored
        return scored

    def measure(self, inputs: dict[str, Any]) -> tuple[Batch, Metrics]:
        """Call after the training pass, with the micro-batch that TRL's loss got."""
        batch = collate(self._experiences).to(self._logprobs.device)
        width, tokens = batch.mask.shape[1], sum(int(each.action_mask.sum()) for each in self._experiences)
        logprobs = fit(inputs.get("old_per_token_logps", self._logprobs.detach()), width)
        truncated = sum(int(each.action_mask.sum()) for each in self._experiences if _is_truncated(each))
        has_support = "sampling_mask" in inputs
        metrics = (
            measure_mismatch(logprobs, batch.sampler_logprobs, batch.mask)
            + Metrics.mean("support/replayed_share", tokens * has_support, tokens)
            + Metrics.mean("support/unmatched_share", truncated * (not has_support), tokens)
            + Metrics.sum("fallback/unusable_logprobs", sum(each.unusable_logprobs for each in self._experiences))
        )
        attended = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        counted = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        metrics += Metrics.mean("policy/entropy", (self._entropy * counted).sum(), counted.sum())
        if self._run is None:
            return batch, metrics + Metrics.mean("routing/replayed_share", 0, tokens)
        # A position counts if a token follows it, in a sample that carries loss.
        return batch, metrics + self._run.metrics(attended * F.pad(attended[:, 1:], (0, 1)) * counted.any(1, True))

    def scores(self, batch: Batch) -> Any:
        """What a `Monitor` reads of `Scores`."""

        def unpadded(name: str, fill: int) -> Tensor | None:
            if self._run is None:
                return None
            # TRL may have trimmed a completion that it masks out, so rows can also grow.
            rows = [row[start:] for row, start in zip(getattr(self._run, name), self._starts, strict=True)]
            longest = rows[0].new_empty(max(len(each.tokens) for each in self._experiences), *rows[0].shape[1:])
            return pad_sequence([*rows, longest], batch_first=True, padding_value=fill)[:-1]

        logprobs = fit(self._logprobs.detach(), batch.mask.shape[1])
        return SimpleNamespace(
            logprobs=logprobs,
            routes=unpadded("routes", NOT_RECORDED),
            route_disagreement=unpadded("disagreement", False),
        )

    def _forced(self, model: nn.Module, length: int) -> Tensor | None:
        aligned = aligned_routes(model, self._experiences) if self._routes else None
        if aligned is None:
            return None
        forced = torch.full((len(aligned), length, *aligned[0].shape[1:]), NOT_RECORDED, dtype=torch.int16)
        for row, routes, start in zip(forced, aligned, self._starts, strict=True):
            # TRL may have trimmed a completion that it masks out.
            row[start : start + len(routes)] = routes[: length - start]
        return forced


def sampling_mask(experiences: Sequence[Experience], vocabulary: int) -> list[list[list[int]]] | None:
    """The supports in the form that TRL takes from vLLM, or None if its head cannot use them."""
    sampled = [each for each in experiences if each.action_mask.any()]
    if not any(is_replayed(each.support) or _is_truncated(each) for each in sampled):
        return None
    if not all(is_replayed(each.support) and each.support.counts[each.action_mask].all() for each in sampled):
        warn_once("Some truncated samples have no recorded support, so TRL's loss scores the full vocabulary.")
        return None
    # By the settings and not by the data, so that the objective stays the same from step to step.
    if any(min(getattr(each.sampling, "top_k", None) or vocabulary, vocabulary) > WIDEST_SUPPORT for each in sampled):
        warn_once(
            f"TRL's loss takes supports only under a top_k of at most {WIDEST_SUPPORT}, so it scores the full "
            f"vocabulary, which biases its gradient. Set top_k, or replace the loss. {_USE_A_RECIPE}"
        )
        return None
    return [_members(each) for each in experiences]


def warn_of_other_distributions(experiences: Sequence[Experience], temperature: float) -> None:
    """TRL's head knows one temperature and no penalty."""
    for sampling in {each.sampling for each in experiences if each.action_mask.any()}:
        if sampling is not None and (sampling.reweights or sampling.temperature != temperature):
            warn_once(
                f"Samples were drawn with a penalty, a logit bias or a temperature other than {temperature}. TRL's "
                f"loss scores them without, which shows in the mismatch metrics. {_USE_A_RECIPE}"
            )


def fit(logprobs: Tensor, width: int) -> Tensor:
    """Pad or crop. TRL's widths and ours differ only in masked columns."""
    return F.pad(logprobs, (0, width - logprobs.shape[1]))


def _is_truncated(experience: Experience) -> bool:
    return experience.sampling is not None and experience.sampling.truncates


def _members(experience: Experience) -> list[list[int]]:
    """A token that was not sampled is its own support, which keeps its logprob finite."""
    completion, support = experience.tokens[experience.prompt_length :].tolist(), experience.support
    if not is_replayed(support):
        return [[token] for token in completion]
    rows = support.ids.split(support.counts.tolist())
    return [row.tolist() or [token] for row, token in zip(rows, completion, strict=True)]
