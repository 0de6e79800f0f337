"""Choosing a batch's layout from its sizes and from what the model was found to allow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.wrappers import forward_arguments, input_device, is_compiled, language_model
from replay.rollouts import Experience
from replay.scoring.layouts import Layout, bounded_pack_inputs, masked_pack_inputs
from replay.scoring.media import has_media, media_inputs
from replay.scoring.prefix_tree import pack_apart, pack_shared
from replay.scoring.probe import facts_about
from replay.transfer import to_device

LayoutName = Literal["auto", "padded", "packed", "shared"]

# Packing has a cost of its own, so "auto" pads unless a pack is at most this share of the padded size.
_WORTHWHILE_SIZE = 0.9
# A written-out mask makes attention quadratic in the pack. It is allowed where attention is cheap anyway, or costs
# at most this many times what it would when padded.
_SMALL_PACK = 1024
_DENSE_ATTENTION_GROWTH = 2


@dataclass(frozen=True)
class Plan:
    """`inputs` are the model's arguments. `had_to_pad` says that the model allows no other layout."""

    name: LayoutName
    layout: Layout
    inputs: dict[str, Any] = field(repr=False)
    had_to_pad: bool = False


def input_tokens(experience: Experience) -> Tensor:
    """The last token predicts nothing, so it is left out, unless it is the only one."""
    return experience.tokens[: max(len(experience.tokens) - 1, 1)]


def pads(model: nn.Module, layout: LayoutName) -> bool:
    """Whether `score` may compute rows x longest slots for a batch of token ids, and so more than its tokens.

    A batch in which any sample `has_media` is always padded. Like `score`, the first call for a model runs it, so
    under FSDP every rank must make that call.
    """
    if layout != "auto":
        return layout == "padded"
    facts = facts_about(model).packing
    return facts.obstacle is not None or (facts.takes_mask and (facts.needs_dense_mask or is_compiled(model)))


def plan_forward(
    model: nn.Module, experiences: Sequence[Experience], routes: Sequence[Tensor] | None, requested: LayoutName
) -> Plan:
    if requested not in get_args(LayoutName):
        raise ReplayError(f"layout must be one of {', '.join(map(repr, get_args(LayoutName)))}, not {requested!r}.")
    tokens, device = [input_tokens(experience) for experience in experiences], input_device(model)
    lengths = [len(sequence) for sequence in tokens]

    def plan(name: LayoutName, layout: Layout, inputs: dict[str, Any], had_to_pad: bool = False) -> Plan:
        input_ids = to_device(layout.arrange(tokens, 0), device)
        return Plan(name, layout, forward_arguments(model, input_ids) | inputs, had_to_pad)

    def padded(had_to_pad: bool = False) -> Plan:
        layout = Layout.padded(lengths)
        return plan("padded", layout, media_inputs(experiences, layout, device), had_to_pad)

    if requested == "padded":
        return padded()
    stock, facts = language_model(model), facts_about(model).packing
    with_media = any(map(has_media, experiences))
    if requested != "auto":
        _require(requested, facts.obstacle, facts.takes_mask, with_media)
    elif facts.obstacle is not None:
        warn_once(
            f'Batches for {type(stock).__name__} are padded because {facts.obstacle}. layout="padded" accepts this.'
        )
        return padded(had_to_pad=True)
    elif with_media:
        return padded()

    shares = facts.takes_mask and requested != "packed"
    arrays = None if routes is None else [sequence.numpy() for sequence in routes]
    pack = pack_shared([sequence.numpy() for sequence in tokens], arrays) if shares else pack_apart(lengths)
    # The compiler would specialise on every pack's blocks, so a compiled model gets an ordinary tensor.
    is_dense = facts.takes_mask and (facts.needs_dense_mask or is_compiled(model))
    if requested == "auto" and not _is_worthwhile(len(pack), lengths, is_dense):
        return padded()

    config = stock.config.get_text_config()
    if facts.takes_mask:
        mask_dtype = stock.dtype if config._attn_implementation == "eager" else torch.bool
        inputs = masked_pack_inputs(pack, config, device, dense=mask_dtype if is_dense else None)
    else:
        inputs = bounded_pack_inputs(pack, device)
    return plan("shared" if shares else "packed", Layout.packed(pack), inputs)


def _require(requested: LayoutName, obstacle: str | None, takes_mask: bool, with_media: bool) -> None:
    if obstacle is not None:
        raise ReplayError(f'layout="{requested}" is not safe for this model: {obstacle}. Use "auto" or "padded".')
    if with_media:
        raise ReplayError(
            f'layout="{requested}" takes token ids only, and this batch has media or embeddings. Use "auto".'
        )
    if requested == "shared" and not takes_mask:
        raise ReplayError(
            'layout="shared" needs attention that follows a mask. Load the model with attn_implementation="sdpa", '
            'or use layout="auto".'
        )


def _is_worthwhile(pack_length: int, lengths: Sequence[int], is_dense: bool) -> bool:
    rows, width = len(lengths), max(lengths)
    if not is_dense and rows * width > sum(lengths) + rows:  # the batch's tokens, which `pads` promises not to exceed
        return True
    if is_dense and pack_length > _SMALL_PACK and pack_length**2 > _DENSE_ATTENTION_GROWTH * rows * width**2:
        return False
    return pack_length <= _WORTHWHILE_SIZE * rows * width
