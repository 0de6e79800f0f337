"""Choosing a batch's layout from its sizes and from what the model was found to allow."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from torch import Tensor, nn

from replay.errors import ReplayError, warn_once
from replay.models.wrappers import input_device, is_compiled, language_model
from replay.rollouts import Experience
from replay.scoring.attention import pack_inputs, takes_mask
from replay.scoring.layouts import Layout, input_tokens, pack_apart, pack_shared
from replay.scoring.media import has_media, media_inputs
from replay.scoring.probe import packing_facts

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


def plan_forward(
    model: nn.Module,
    experiences: Sequence[Experience],
    routes: Sequence[Tensor] | None,
    requested: LayoutName,
    kinds: Sequence[int] | None,
) -> Plan:
    """Choose the layout. Sequences of different `kinds` share no prefix."""
    if requested not in get_args(LayoutName):
        raise ReplayError(f"layout must be one of {', '.join(map(repr, get_args(LayoutName)))}, not {requested!r}.")
    tokens = [input_tokens(experience).numpy() for experience in experiences]
    lengths = [len(sequence) for sequence in tokens]

    def padded(had_to_pad: bool = False) -> Plan:
        layout = Layout.padded(lengths)
        return Plan("padded", layout, media_inputs(experiences, layout, input_device(model)), had_to_pad)

    if requested == "padded":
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
    if is_auto and not _is_worthwhile(len(pack), lengths, is_dense):
        return padded()
    return Plan("shared" if shares else "packed", Layout.packed(pack), pack_inputs(model, pack, is_dense))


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
