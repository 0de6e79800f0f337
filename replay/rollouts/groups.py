"""Which samples answer the same prompt, and so have their rewards compared."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from replay.rollouts.experience import Experience, relabel


def group_of(experience: Experience) -> str | int:
    return prompt_label(experience) if experience.group is None else experience.group


def prompt_label(experience: Experience, *context: Any) -> str:
    """Equal for equal prompts in an equal `context`. Ids alone do not tell one image or embedding from another."""
    tensors = {**(experience.multi_modal_inputs or {}), "prompt_embeds": experience.prompt_embeds}
    digest = hashlib.sha1(ascii(context).encode(), usedforsecurity=False)
    digest.update(experience.tokens.numpy()[: experience.prompt_length].data)
    for _, values in sorted(tensors.items()):
        if values is not None and values.numel():
            digest.update(values.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def label_siblings(experiences: Iterable[Experience], response_id: Any) -> None:
    """Give the samples of each prompt a label that differs between responses and not between runs.

    A lone sample gets none: its siblings came from other requests, and a group of one would have no advantage.
    """
    groups: dict[str, list[Experience]] = {}
    for experience in experiences:
        groups.setdefault(prompt_label(experience, response_id), []).append(experience)
    for label, group in groups.items():
        if len(group) > 1:
            digest = hashlib.sha1(label.encode(), usedforsecurity=False)
            for experience in group:
                digest.update(experience.tokens.numpy()[experience.prompt_length :].data)
            for experience in group:
                relabel(experience, group=digest.hexdigest()[:16])
