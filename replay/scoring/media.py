"""Inputs that are more than token ids: images and their kin, and prompt embeddings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.models.overrides import own_forward, replaced_forward
from replay.rollouts import Experience
from replay.scoring.layouts import Layout
from replay.transfer import to_device

# Processors return these beside the pixels, and `score` builds its own.
_BUILT_FROM_TOKENS = ("input_ids", "attention_mask")


def has_media(experience: Experience) -> bool:
    return experience.multi_modal_inputs is not None or experience.prompt_embeds is not None


def check_media(experience: Experience, embedding: nn.Module) -> None:
    if experience.placeholders and experience.multi_modal_inputs is None:
        raise ReplayError(
            "Its prompt has media placeholders but no tensors to fill them, since engines do not send pixels back. "
            "Set multi_modal_inputs to the processor's output for this prompt."
        )
    width = getattr(embedding, "embedding_dim", None)
    if experience.prompt_embeds is not None and width not in (None, experience.prompt_embeds.shape[1]):
        raise ReplayError(
            f"Its prompt_embeds are {experience.prompt_embeds.shape[1]} wide, but this model's embeddings are {width} "
            "wide. Score it with the model that sampled it."
        )


def media_inputs(experiences: Sequence[Experience], layout: Layout, device: torch.device) -> dict[str, Tensor]:
    """The samples' `multi_modal_inputs` as one processor call would have batched them."""
    inputs = [experience.multi_modal_inputs or {} for experience in experiences]
    names = dict.fromkeys(name for sample in inputs for name in sample if name not in _BUILT_FROM_TOKENS)
    batched = {}
    for name in names:
        if name.endswith("token_type_ids"):
            rows = [
                _per_token(sample.get(name), len(slots)) for sample, slots in zip(inputs, layout.slots, strict=True)
            ]
            batched[name] = layout.arrange(rows, 0)
        else:
            batched[name] = _concatenate(name, [sample[name] for sample in inputs if name in sample])
    return {name: to_device(tensor, device) for name, tensor in batched.items()}


def _per_token(types: Tensor | None, length: int) -> Tensor:
    """A processor marks the prompt only. What follows is text, type 0."""
    types = torch.zeros(0) if types is None else types.flatten()[:length]
    return F.pad(types.long(), (0, length - len(types)))


def _concatenate(name: str, tensors: list[Tensor]) -> Tensor:
    shapes = {tuple(tensor.shape[1:]) for tensor in tensors}
    if len(shapes) > 1:
        raise ReplayError(
            f"The samples' multi_modal_inputs[{name!r}] differ past their first axis ({sorted(shapes)}), so they "
            "cannot share a forward pass. Pad them alike in the processor, or score these samples one at a time."
        )
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])


@contextmanager
def prompt_embeddings(embedding: nn.Module, experiences: Sequence[Experience], layout: Layout) -> Iterator[None]:
    """Put the samples' `prompt_embeds` in the embedding layer's output.

    Passing `inputs_embeds` instead would mean embedding the other tokens outside the model's forward pass, where
    FSDP has the table sharded and DDP does not watch it.
    """
    slots, vectors = [], []
    for experience, own_slots in zip(experiences, layout.slots, strict=True):
        if experience.prompt_embeds is not None:
            positions = torch.arange(min(experience.prompt_length, len(own_slots)))
            if experience.is_token_ids is not None:
                positions = positions[~experience.is_token_ids[positions]]
            slots.append(own_slots[positions])
            vectors.append(experience.prompt_embeds[positions])
    if not slots:
        yield
        return

    embed = own_forward(embedding)

    def embed_with_prompts(input_ids: Tensor) -> Tensor:
        embedded = embed(input_ids)
        if input_ids.shape != layout.shape:
            return embedded
        index, values = (to_device(torch.cat(parts), embedded.device) for parts in (slots, vectors))
        return embedded.flatten(0, 1).index_copy(0, index, values.to(embedded.dtype)).view_as(embedded)

    with replaced_forward(embedding, embed_with_prompts):
        yield
