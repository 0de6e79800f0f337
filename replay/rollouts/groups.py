"""Which samples answer the same prompt, and so have their rewards compared."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from replay.rollouts.experience import Experience, with_labels


def group_of(experience: Experience) -> str | int:
    return prompt_label(experience) if experience.group is None else experience.group


def prompt_label(experience: Experience, *context: Any) -> str:
    """A hash of the prompt and `context`. It covers images and embeddings, which ids alone do not tell apart."""
    tensors = {**(experience.multi_modal_inputs or {}), "prompt_embeds": experience.prompt_embeds}
    digest = hashlib.sha1(ascii(context).encode(), usedforsecurity=False)
    digest.update(experience.tokens.numpy()[: experience.prompt_length].data)
    for _, values in sorted(tensors.items()):
        if values is not None and values.numel():
            digest.update(values.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def group_siblings(experiences: Sequence[Experience], response_id: Any) -> list[Experience]:
    """Give the samples of each prompt in one response a group that differs between responses and not between runs.

    A lone sample gets none: its siblings came from other requests, and a group of one would have no advantage.
    """
    digest = hashlib.sha1(b"".join(each.tokens.numpy().data for each in experiences), usedforsecurity=False)
    labels = [prompt_label(experience, response_id, digest.digest()) for experience in experiences]
    counts = Counter(labels)
    return [
        with_labels(experience, group=label) if counts[label] > 1 else experience
        for label, experience in zip(labels, experiences, strict=True)
    ]
