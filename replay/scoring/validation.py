"""Checks that the data fits the model, all on the host and before the forward pass."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.wrappers import language_model
from replay.rollouts import Experience
from replay.rollouts.advice import how_to_get
from replay.routing import find_routers
from replay.scoring.layouts import input_tokens
from replay.scoring.media import has_media
from replay.scoring.planning import check_splits
from replay.scoring.probe import head_facts, lock_of
from replay.scoring.rope import rope_lengths
from replay.scoring.split import dividing
from replay.scoring.targets import Distribution, distribution_of, scored_tokens
from replay.values import located


def check(
    model: nn.Module,
    experiences: Sequence[Experience],
    *,
    routes: bool = True,
    support: bool = True,
    rebuild_support: bool = False,
    sequence_group: "dist.ProcessGroup | None" = None,
) -> None:
    """Raise whatever `score` would raise about this data, without running the model on it.

    Call it on every rank, with or without data: a model's first check includes a few tiny forward passes.
    """
    with lock_of(model):
        check_inputs(model, experiences, dividing(sequence_group))
        distributions(experiences, support=support, rebuild_support=rebuild_support)
        for origin, experience in _with_origins(experiences):
            rope_lengths(model, [experience])
            if routes and experience.routed_experts is not None:
                find_routers(model).align(experience.routed_experts, origin)


def check_inputs(model: nn.Module, experiences: Sequence[Experience], group: "dist.ProcessGroup | None" = None) -> None:
    if group is not None:
        check_splits(model, group)
    embedding, vocabulary = language_model(model).get_input_embeddings(), head_facts(model).vocabulary
    for origin, experience in _with_origins(experiences):
        with located(origin):
            if group is not None and has_media(experience):
                raise ReplayError(
                    "It has media or prompt embeddings, which need a padded batch, and sequence parallelism divides "
                    "only packs. Score it without a sequence group."
                )
            _check_media(experience, getattr(embedding, "embedding_dim", None))
            # A placeholder's id may lie past the table, because the model swaps it out before the look-up.
            if experience.multi_modal_inputs is None:
                _check_ids("token", experience.tokens, getattr(embedding, "num_embeddings", vocabulary))
            _check_ids("sampled token", scored_tokens(experience), vocabulary)
            if experience.support is not None:
                _check_ids("support member", experience.support.ids, vocabulary)


def distributions(experiences: Sequence[Experience], *, support: bool, rebuild_support: bool) -> list[Distribution]:
    found = []
    for origin, experience in _with_origins(experiences):
        with located(origin):
            found.append(distribution_of(experience, support=support, rebuild_support=rebuild_support))
    return found


def aligned_routes(model: nn.Module, experiences: Sequence[Experience]) -> list[Tensor] | None:
    """Each sample's routes [input tokens, L, K] on the model's layer axis, or None if the batch recorded none."""
    if all(experience.routed_experts is None for experience in experiences):
        return None
    routers = find_routers(model)
    aligned = []
    for origin, experience in _with_origins(experiences):
        recorded, length = experience.routed_experts, len(input_tokens(experience))
        if recorded is not None and len(recorded):
            aligned.append(routers.align(recorded, origin))
            continue
        aligned.append(torch.full((length, routers.num_layers, routers.top_k), -1, dtype=torch.int16))
        if experience.action_mask.any():
            warn_once(
                "Some samples of a batch have no routes, so the routers choose for themselves there, which lowers "
                f"routing/replayed_share. {how_to_get('routes', experience.engine)}"
            )
    return aligned


def _check_media(experience: Experience, width: int | None) -> None:
    if experience.placeholders and experience.multi_modal_inputs is None:
        raise ReplayError(
            "Its prompt has media placeholders but no tensors to fill them, since engines do not send pixels back. "
            "Set multi_modal_inputs to the processor's output for this prompt."
        )
    if experience.prompt_embeds is not None and width not in (None, experience.prompt_embeds.shape[1]):
        raise ReplayError(
            f"Its prompt_embeds are {experience.prompt_embeds.shape[1]} wide, but this model's embeddings are {width} "
            "wide. Score it with the model that sampled it."
        )


def _check_ids(name: str, ids: Tensor, vocabulary: int) -> None:
    if len(ids) and (highest := int(ids.max())) >= vocabulary:
        raise ReplayError(
            f"It has a {name} with id {highest}, outside this model's vocabulary of {vocabulary}. "
            "Score it with the model that sampled it."
        )


def _with_origins(experiences: Sequence[Experience]) -> Iterator[tuple[str, Experience]]:
    for index, experience in enumerate(experiences):
        yield experience.origin or f"Sample {index}", experience
