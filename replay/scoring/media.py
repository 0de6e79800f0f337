"""Inputs that are more than token ids: images, video, audio and prompt embeddings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from replay.errors import ReplayError
from replay.models.overrides import own_forward
from replay.rollouts import Experience
from replay.scoring.layouts import Layout, input_tokens
from replay.transfer import to_device

# Processors return these beside the pixels, and `score` builds its own.
_BUILT_FROM_TOKENS = ("input_ids", "attention_mask")


def has_media(experience: Experience) -> bool:
    return experience.multi_modal_inputs is not None or experience.prompt_embeds is not None


def media_inputs(experiences: Sequence[Experience], layout: Layout, device: torch.device) -> dict[str, Tensor]:
    """The samples' `multi_modal_inputs` as one processor call would have batched them."""
    inputs = [experience.multi_modal_inputs or {} for experience in experiences]
    names = dict.fromkeys(name for sample in inputs for name in sample if name not in _BUILT_FROM_TOKENS)
    batched = {}
    for name in names:
        if name.endswith("token_type_ids"):
            batched[name] = layout.arrange([_per_token(each, name) for each in experiences], 0)
        else:
            batched[name] = _concatenate(name, [sample[name] for sample in inputs if name in sample])
    return {name: to_device(tensor, device) for name, tensor in batched.items()}


def _per_token(experience: Experience, name: str) -> Tensor:
    """A processor's token types, for each input token. What it did not see, or the model sampled, is text: type 0."""
    length = len(input_tokens(experience))
    types = (experience.multi_modal_inputs or {}).get(name, torch.zeros(0)).flatten()[:length]
    types = F.pad(types.long(), (0, length - len(types)))
    return types.masked_fill(_was_sampled(experience), 0) if name == "mm_token_type_ids" else types


def _was_sampled(experience: Experience) -> Tensor:
    """For each input token. One that is masked out only for its unusable logprob counts too."""
    in_completion = experience.action_mask | experience.logprobs.isnan()
    return F.pad(in_completion, (experience.prompt_length, 0))[: len(input_tokens(experience))]


def _concatenate(name: str, tensors: list[Tensor]) -> Tensor:
    shapes = {tuple(tensor.shape[1:]) for tensor in tensors}
    if len(shapes) > 1:
        raise ReplayError(
            f"The samples' multi_modal_inputs[{name!r}] differ past their first axis ({sorted(shapes)}), so they "
            "cannot share a forward pass. Pad them alike in the processor, or score these samples one at a time."
        )
    return torch.cat([torch.atleast_1d(tensor) for tensor in tensors])


def embedded_inputs(stock: Any, experiences: Sequence[Experience], layout: Layout) -> tuple[Tensor, dict[Any, Any]]:
    """The model's `input_ids`, and a new `forward` for each embedding table whose output does not follow from those.

    `prompt_embeds` go into the embedding layer's output. Passing `inputs_embeds` instead would mean embedding the
    other tokens outside the model's forward pass, where FSDP has the table sharded and DDP does not watch it.

    An engine embeds a sampled media placeholder as text, where transformers would look for an image to put there.
    So the model is shown another id, and only its embedding tables get the real one.
    """
    input_ids, table = layout.arrange(list(map(input_tokens, experiences)), 0), stock.get_input_embeddings()
    names = (f"{medium}_token_{suffix}" for medium in ("image", "video", "audio") for suffix in ("id", "index"))
    placeholders = [found for name in names if isinstance(found := getattr(stock.config, name, None), int)]
    is_hidden = torch.isin(input_ids, torch.tensor(placeholders, dtype=input_ids.dtype))
    if is_hidden.any():
        is_hidden &= layout.arrange(list(map(_is_text, experiences)), False)
    slots, vectors = [], []
    for experience, own_slots in zip(experiences, layout.slots, strict=True):
        if experience.prompt_embeds is not None:
            positions = torch.arange(min(experience.prompt_length, len(own_slots)))
            if experience.is_token_ids is not None:
                positions = positions[~experience.is_token_ids[positions]]
            slots.append(own_slots[positions])
            vectors.append(experience.prompt_embeds[positions])

    def embed(forward: Callable[[Tensor], Tensor], takes_prompts: bool, ids: Tensor) -> Tensor:
        if ids.shape != layout.shape:
            return forward(ids)
        embedded = forward(torch.where(to_device(is_hidden, ids.device), to_device(input_ids, ids.device), ids))
        if not (slots and takes_prompts):
            return embedded
        index, values = (to_device(torch.cat(parts), embedded.device) for parts in (slots, vectors))
        return embedded.flatten(0, 1).index_copy(0, index, values.to(embedded.dtype)).view_as(embedded)

    tables = {table} if slots else set()
    if is_hidden.any():
        # Some families have more tables for the same ids, such as Gemma 4's for each layer.
        size = getattr(table, "num_embeddings", 0)
        tables = {table, *(each for each in stock.modules() if vars(each).get("num_embeddings") == size)}
    forwards = {each: partial(embed, own_forward(each), each is table) for each in tables}
    return input_ids.masked_fill(is_hidden, 0), forwards


def _is_text(experience: Experience) -> Tensor:
    """Which input tokens are known to stand for no media, whatever their id."""
    if "mm_token_type_ids" in (experience.multi_modal_inputs or {}):
        return _per_token(experience, "mm_token_type_ids") == 0
    return _was_sampled(experience) | (experience.multi_modal_inputs is None)
