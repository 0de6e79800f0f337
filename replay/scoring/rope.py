"""LongRoPE and dynamic RoPE, whose frequencies transformers picks from the highest position in the whole batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.internals import tree_flatten, tree_unflatten
from replay.models.overrides import own_forward
from replay.models.wrappers import language_model, text_config
from replay.rollouts import Experience
from replay.scoring.layouts import Layout, input_tokens
from replay.transfer import to_device


def rope_lengths(model: nn.Module, experiences: Sequence[Experience]) -> list[int] | None:
    """For each sample, the sequence length whose frequencies it takes. None if the model's own choice is right."""
    config, lengths = text_config(model), [len(input_tokens(experience)) for experience in experiences]
    given = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in given.values() if isinstance(each, dict)]
    varying = [each for each in by_layer_type or [given] if each.get("rope_type") in ("longrope", "dynamic")]
    if not varying or not experiences:
        return None
    rope = varying[0]
    is_long_rope = rope["rope_type"] == "longrope"
    limit = rope["original_max_position_embeddings"] if is_long_rope else config.max_position_embeddings

    def length_for(experience: Experience, length: int) -> int:
        if any(each != rope for each in varying):
            return length
        if not is_long_rope and experience.engine in ("vllm", "sglang") and not rope.get("alpha"):
            return max(length, int(limit * rope["factor"]))  # these engines scale once, for the longest context
        if is_long_rope and experience.engine == "vllm" and rope["short_factor"] != rope["long_factor"]:
            warn_once(
                f"This model's LongRoPE scores sequences of up to {limit} tokens with its short factors. vLLM takes "
                "the long ones for all if --max-model-len is higher: then set the config's short_factor to long_factor."
            )
        return limit if length <= limit else max(lengths) if is_long_rope else length

    found = list(map(length_for, experiences, lengths))
    if set(found) == {limit} and max(lengths) < limit:
        return None
    if not _rotary_modules(model):
        if is_long_rope and len(set(found)) == 1:
            return None
        raise ReplayError(
            f"This model's {rope['rope_type']} RoPE would make each sequence's logprobs depend on the others, and its "
            f"rotary embedding cannot be reached. Load it with a fixed RoPE, or keep sequences under {limit} tokens."
        )
    return found


def rope_forwards(model: nn.Module, lengths: Sequence[int], layout: Layout) -> dict[Any, Any]:
    """A new `forward` for each rotary embedding, which gives a sequence the frequencies of its entry in `lengths`."""
    by_slot = layout.arrange([torch.full_like(*pair) for pair in zip(layout.slots, lengths, strict=True)], 0)

    def rotate(forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call the rotary embedding once for each length, with one more position that announces it."""
        wanted, zero = to_device(by_slot, position_ids.device), torch.zeros_like(position_ids[..., :1])
        results: list[Tensor] = []
        forward(x, zero, *args, **kwargs)  # dynamic RoPE keeps the longest length that it saw, until a short one comes
        for length in sorted(set(lengths)):
            positions = torch.cat([position_ids.clamp(max=length - 1), zero + length - 1], dim=-1)
            tables, structure = tree_flatten(forward(x, positions, *args, **kwargs))
            tables, is_own = [table[..., :-1, :] for table in tables], (wanted == length)[..., None]
            results = [table.where(is_own, other) for table, other in zip(tables, results or tables, strict=True)]
        forward(x, zero, *args, **kwargs)
        return tree_unflatten(results, structure)

    return {module: partial(rotate, own_forward(module)) for module in _rotary_modules(model)}


def _rotary_modules(model: nn.Module) -> list[nn.Module]:
    """The text model's rotary embeddings. None of them if they sit in layers, which a checkpoint would rerun."""
    config, modules = text_config(model), language_model(model).named_modules()
    found = {name: each for name, each in modules if "rope_type" in vars(each) and vars(each).get("config") is config}
    return [] if any(part.isdigit() for name in found for part in name.split(".")) else list(found.values())
