"""Choosing a batch's layout from its sizes and from what the model was found to allow."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch.distributed as dist
from torch import Tensor, nn

from replay.distributed import world_size
from replay.errors import ReplayError, warn_once
from replay.models.internals import attention_kind
from replay.models.wrappers import input_device, is_compiled, language_model, text_config
from replay.rollouts import Experience
from replay.scoring.attention import pack_inputs, takes_mask
from replay.scoring.layouts import Layout, input_tokens, pack_apart, pack_shared
from replay.scoring.media import has_media, media_inputs
from replay.scoring.probe import packing_facts, split_obstacle
from replay.scoring.split import SplitLayout, why_not_split

LayoutName = Literal["auto", "padded", "packed", "shared"]

# Packing has a cost of its own, so "auto" may pad unless a pack is at most this share of the padded size.
_WORTHWHILE_SIZE = 0.9
# A written-out mask makes attention quadratic in the pack. It is allowed where attention is cheap anyway, or costs
# at most this many times what it would when padded.
_SMALL_PACK = 1024
_DENSE_ATTENTION_GROWTH = 2


class Plan(NamedTuple):
    name: LayoutName
    layout: Layout
    inputs: dict[str, Any]  # the model's arguments beside its ids
    had_to_pad: bool = False  # the model allows no other layout


def pads(model: nn.Module, layout: LayoutName) -> bool:
    """Whether `score` may compute rows x longest slots for a batch of token ids, and so more than its tokens.

    A batch in which any sample `has_media` is always padded. Like `score`, the first call for a model runs it, so
    under FSDP every rank must make that call.
    """
    if layout != "auto":
        return layout == "padded"
    return packing_facts(model).obstacle is not None or _needs_dense_mask(model)


def check_splits(model: nn.Module, group: "dist.ProcessGroup") -> None:
    """Refuse a model whose packs the group cannot divide. The first call for a model is a collective."""
    if reason := _obstacle_to_split(model, group):
        name = type(language_model(model)).__name__
        raise ReplayError(f"{name} cannot run with sequence parallelism over {world_size(group)} ranks: {reason}.")


def _obstacle_to_split(model: nn.Module, group: "dist.ProcessGroup") -> str | None:
    config = text_config(model)
    if reason := why_not_split(config, world_size(group), attention_kind(config)):
        return reason
    if is_compiled(model):
        return "it is compiled, and the exchange between the ranks cannot be. Leave out torch.compile"
    if (facts := packing_facts(model)).reads_mask:
        return "it reads the attention mask itself, and no rank has the keys that the mask describes"
    return facts.obstacle or split_obstacle(model, group)


def plan_forward(
    model: nn.Module,
    experiences: Sequence[Experience],
    routes: Sequence[Tensor] | None,
    requested: LayoutName,
    kinds: Sequence[int] | None,
    group: "dist.ProcessGroup | None" = None,
) -> Plan:
    """Choose the layout. Sequences of different `kinds` share no prefix. The ranks of `group` divide the pack."""
    if requested not in get_args(LayoutName):
        raise ReplayError(f"layout must be one of {', '.join(map(repr, get_args(LayoutName)))}, not {requested!r}.")
    tokens = [input_tokens(experience).numpy() for experience in experiences]
    lengths = [len(sequence) for sequence in tokens]

    def padded(had_to_pad: bool = False) -> Plan:
        layout = Layout.padded(lengths)
        return Plan("padded", layout, media_inputs(experiences, layout, input_device(model)), had_to_pad)

    if requested == "padded":
        if group is not None:
            raise ReplayError('Sequence parallelism divides a pack, so it cannot take layout="padded". Use "auto".')
        return padded()
    facts, is_auto = packing_facts(model), requested == "auto"
    if facts.obstacle is not None:
        if not is_auto:
            raise ReplayError(
                f'layout="{requested}" is not safe for this model: {facts.obstacle}. Use "auto" or "padded".'
            )
        name = type(language_model(model)).__name__
        warn_once(f'Batches for {name} are padded because {facts.obstacle}. layout="padded" accepts this.')
        return padded(had_to_pad=True)
    if any(map(has_media, experiences)):
        if not is_auto:
            raise ReplayError(f'layout="{requested}" takes token ids only, not media or embeddings. Use "auto".')
        return padded()
    if requested == "shared" and not facts.shares:
        raise ReplayError(
            'layout="shared" needs a model without linear attention, loaded with attn_implementation="sdpa", "eager" '
            'or FlashAttention. Use layout="auto".'
        )

    shares, is_dense = facts.shares and requested != "packed", _needs_dense_mask(model)
    arrays = None if routes is None else [sequence.numpy() for sequence in routes]
    pack = pack_shared(tokens, arrays, kinds) if shares else pack_apart(lengths)
    if is_auto and group is None and not _is_worthwhile(len(pack), lengths, is_dense):
        return padded()
    split = None if group is None else SplitLayout.of(pack, group)
    layout = split or Layout.packed(pack)
    return Plan("shared" if shares else "packed", layout, pack_inputs(model, pack, is_dense, split))


def _needs_dense_mask(model: nn.Module) -> bool:
    # The compiler would specialise on every pack's segments, so a compiled model gets an ordinary tensor.
    return takes_mask(model) and (packing_facts(model).reads_mask or is_compiled(model))


def _is_worthwhile(pack_length: int, lengths: Sequence[int], is_dense: bool) -> bool:
    rows, width = len(lengths), max(lengths)
    if not is_dense and rows * width > sum(lengths) + rows:  # the batch's tokens, which `pads` promises not to exceed
        return True
    if is_dense and pack_length > _SMALL_PACK and pack_length**2 > _DENSE_ATTENTION_GROWTH * rows * width**2:
        return False
    return pack_length <= _WORTHWHILE_SIZE * rows * width
