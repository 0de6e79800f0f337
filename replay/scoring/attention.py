"""Attention over a pack, at a cost that follows its sequences instead of the square of its length.

A segment's queries are its own slots, and its keys are its sequence's slots. So the keys gathered for all segments
number at most the batch's tokens, and one variable-length Flash call attends them all.

What a layer needs for that travels among its arguments, where a checkpoint finds it again in backward. An SDPA model
gets a `TreeMask`, which takes over the call of `scaled_dot_product_attention`. A FlashAttention model gets
`replay_segments`, and `replay_split` if several ranks divide the pack.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from replay.errors import warn_once
from replay.models.internals import (
    attention_kind,
    never_compiled,
    tree_map_only,
    without_dispatch_modes,
    without_tensor_subclasses,
)
from replay.models.wrappers import input_device, language_model, text_config
from replay.scoring.layouts import Pack, pack_shared
from replay.scoring.split import SplitLayout
from replay.transfer import to_device

# Without Flash, short segments are attended together under a mask, about this many queries by this many keys at a
# time. A CPU pays for the masked-out scores and a GPU pays for each launch, so the GPU takes larger blocks.
_BLOCK_TOKENS = {"cpu": 64, "gpu": 1024}
_FLASH_DEVICES = ("cuda",)
_FLASH_DTYPES = (torch.bfloat16, torch.float16)
_WIDEST_FLASH_HEAD = 256


def takes_mask(model: nn.Module) -> bool:
    """Whether the model's attention follows a mask. Other kernels take the boundaries of sequences."""
    return attention_kind(text_config(model)) in ("sdpa", "eager")


def pack_inputs(model: nn.Module, pack: Pack, dense: bool, split: SplitLayout | None = None) -> dict[str, Any]:
    """Model arguments that keep a pack's sequences apart. With `dense`, a mask is written out in full."""
    stock, config, device = language_model(model), text_config(model), input_device(model)
    positions = torch.from_numpy(pack.positions)[None]
    inputs: dict[str, Any] = {"position_ids": to_device(positions if split is None else split.cut(positions), device)}
    window = getattr(config, "sliding_window", None) or None
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention" if window else "full_attention"])
    if takes_mask(model):
        # transformers takes a lone query for a step of decoding, and lays its heads out as slots.
        dense |= split is None and len(pack) == 1
        masks: dict[str, Tensor | None] = dict.fromkeys(kinds)
        dtype = stock.dtype if attention_kind(config) == "eager" else torch.bool
        for kind in kinds - {"linear_attention"}:
            attention = TreeAttention(pack, window if kind == "sliding_attention" else None, device, split)
            masks[kind] = attention.dense(dtype) if dense else TreeMask.of(attention)
        inputs["attention_mask"] = masks if len(masks) > 1 else masks.popitem()[1]
        if not dense and attention_kind(config) == "sdpa":
            _accept_packs("sdpa")
    if "linear_attention" in kinds:
        # The convolution reads each slot's sequence number, and the delta rule reads the bounds.
        inputs["seq_idx"] = to_device(pack.owners.astype(np.int32)[None], device)
    elif takes_mask(model):
        return inputs
    attention = TreeAttention(pack, None, device)
    if split is not None:
        _accept_packs(attention_kind(config))
        inputs["replay_split"] = split
    if attention.key_slots is None:
        return inputs | attention.bounds
    _accept_packs(attention_kind(config))
    return inputs | {"replay_segments": (attention.key_slots, attention.bounds)}


def _accept_packs(kind: str) -> None:
    """Wrap transformers' attention function of this name, for good. Calls that are not on a pack pass through."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

    # Loading a hub kernel registers its name anew, even in the middle of a forward pass. So the wrapper goes in the
    # table that models read first, and looks up the registered function at each call.
    current, registered = ALL_ATTENTION_FUNCTIONS[kind], AttentionInterface()

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (split := kwargs.pop("replay_split", None)) is not None:
            if kwargs.get("s_aux") is not None:  # attention sinks, one for each head
                kwargs["s_aux"] = kwargs["s_aux"].chunk(split.ranks)[split.rank]
            attended, _ = attend(module, *split.by_heads(query, key, value), *args, **kwargs)
            return split.by_slots(attended.transpose(1, 2)).transpose(1, 2), None
        if (segments := kwargs.pop("replay_segments", None)) is not None:
            key, value = (_gather(states, to_device(segments[0], states.device)) for states in (key, value))
            kwargs.update(segments[1])
        is_tree = isinstance(args[0] if args else kwargs.get("attention_mask"), TreeMask)
        # A position bias is added to the mask, which then goes to torch's own attention.
        if is_tree and registered[kind] is sdpa_attention_forward and kwargs.get("position_bias") is None:
            module = _Ungrouped(module)
        return registered[kind](module, query, key, value, *args, **kwargs)

    if getattr(current, "__code__", None) is not attend.__code__:
        if current is not registered.get(kind):  # the user's own, set in that same table
            registered[kind] = current
        ALL_ATTENTION_FUNCTIONS[kind] = attend


class _Ungrouped:
    """An attention layer for which transformers does not repeat the key heads, as it otherwise would under a mask."""

    num_key_value_groups = 1

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _gather(states: Tensor, slots: Tensor) -> Tensor:
    """Slots of [1, heads, N, dim], stored token by token as Flash reads them."""
    return states.transpose(1, 2).index_select(1, slots).transpose(1, 2)


class TreeAttention:
    """Causal attention within each sequence of `pack`, over at most `window` positions.

    Attributes:
        key_slots: the segments' keys, end to end. None if that is the row itself.
        bounds: where each segment's queries and keys begin, under the names that transformers gives them.
    """

    def __init__(self, pack: Pack, window: int | None, device: torch.device, split: SplitLayout | None = None) -> None:
        self.window = window if window is not None and window <= pack.positions.max() else None
        self.device, self.split, self.was_made_dense = device, split, False
        self.pack, self._on_device = pack, partial(to_device, device=device)
        self._block_tokens = _BLOCK_TOKENS["cpu" if device.type == "cpu" else "gpu"]
        reach = len(pack) if self.window is None else self.window - 1
        keys = [slots[-added - reach :] for slots, added in zip(pack.slots, pack.added, strict=True) if added]
        self._query_counts, self._key_counts = [added for added in pack.added if added], [len(each) for each in keys]
        self.key_slots = None if self._query_counts == self._key_counts else self._on_device(np.concatenate(keys))
        self.bounds: dict[str, Any] = {}
        for side, counts in (("q", self._query_counts), ("k", self._key_counts)):
            self.bounds[f"cu_seq_lens_{side}"] = self._on_device(np.cumsum([0, *counts], dtype=np.int32))
            self.bounds[f"max_length_{side}"] = max(counts)
        self._biases: dict[tuple[int, torch.dtype], Tensor] = {}  # built once, used by every layer

    def dense(self, dtype: torch.dtype = torch.bool) -> Tensor:
        """The whole mask, [1, 1, N, N]: True where attention is allowed, or additive for a floating dtype."""
        self.was_made_dense, pack = True, self.pack
        holds = np.stack([np.bincount(slots, minlength=len(pack)) > 0 for slots in pack.slots])
        positions = self._on_device(pack.positions)
        allowed = self._on_device(holds)[self._on_device(pack.owners)] & (positions <= positions[:, None])
        if self.window is not None:
            allowed &= positions > positions[:, None] - self.window
        return allowed[None, None] if dtype == torch.bool else _additive(allowed, dtype)

    @never_compiled
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """All tensors are [1, heads, this process's slots, dim]; `options` are those of SDPA."""
        options.pop("enable_gqa", None)  # the shapes tell
        device = query.device
        if device.type in _FLASH_DEVICES and query.dtype != torch.float64 and torch.is_autocast_enabled(device.type):
            # Autocast does not cover the Flash call.
            query, key, value = (states.to(torch.get_autocast_dtype(device.type)) for states in (query, key, value))
        if self.split is None:
            return self._attend_whole(query, key, value, **options)
        return self.split.by_slots(self._attend_whole(*self.split.by_heads(query, key, value), **options))

    def _attend_whole(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        device, width = query.device, max(query.shape[-1], value.shape[-1])
        if self.key_slots is not None:
            key, value = _gather(key, self.key_slots), _gather(value, self.key_slots)
        is_for_flash = device.type in _FLASH_DEVICES and query.dtype in _FLASH_DTYPES and width <= _WIDEST_FLASH_HEAD
        is_for_flash &= self.bounds["max_length_q"] > 1  # or it takes its path for decoding, which goes unchecked
        shapes = tuple((states.shape[1], states.shape[3]) for states in (query, key, value))
        if is_for_flash and not options.get("dropout_p") and _flash_works(device, query.dtype, shapes):
            return self.with_flash(query, key, value, options.get("scale"))
        return self.in_blocks(query, key, value, **options)

    def with_flash(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """One kernel call on gathered keys and values. It lines each segment's last query up with its last key."""
        from torch.nn.attention.varlen import varlen_attn

        # Flash takes one head width, a multiple of 8. Added zeros change no score.
        width = math.ceil(max(query.shape[-1], value.shape[-1]) / 8) * 8
        q, k, v = (_widened(states.squeeze(0).transpose(0, 1), width) for states in (query, key, value))
        bounds = (self.bounds[name] for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        window = (-1 if self.window is None else self.window - 1, 0)
        attended: Any = varlen_attn(q, k, v, *bounds, scale=scale, window_size=window, **_grouped_heads(varlen_attn))
        return attended[..., : value.shape[-1]].transpose(0, 1)[None]

    def in_blocks(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """What `with_flash` computes, from the same tensors, for any device, dtype and head width."""
        if query.is_cpu:
            options["enable_gqa"] = True
        elif (repeats := query.shape[1] // key.shape[1]) > 1:  # a GPU has no fused kernel for groups under a mask
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        # One split each: a slice per block would cost a full-size gradient per block.
        query_counts, key_counts, _ = zip(*self._blocks, strict=True)
        blocks = zip(query.split(query_counts, 2), key.split(key_counts, 2), value.split(key_counts, 2), strict=True)
        parts, first_query, first_key = [], 0, 0
        for (queries, keys, is_plain), states in zip(self._blocks, blocks, strict=True):
            if is_plain:
                # `is_causal` lines the first query up with the first key, so blank queries stand in for the prefix.
                padded = F.pad(states[0], (0, 0, keys - queries, 0))
                attended = F.scaled_dot_product_attention(padded, *states[1:], is_causal=True, **options)
                parts.append(attended[:, :, keys - queries :])
            else:
                parts += self._under_masks(first_query, first_key, *states, **options)
            first_query, first_key = first_query + queries, first_key + keys
        return torch.cat(parts, dim=2)

    def _under_masks(
        self, start: int, first_key: int, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Iterator[Tensor]:
        """A block that begins at query `start`, in tiles that each take only the keys that they can see."""
        for tile in query.split(2 * self._block_tokens, dim=2):
            visible = self._visible[:, start : start + tile.shape[2]]
            low, high = int(visible[0, 0]), int(visible[1, -1]) + 1
            if (start, tile.dtype) not in self._biases:
                first, last = self._on_device(visible[..., None].copy())
                keys = torch.arange(low, high, device=self.device)
                self._biases[start, tile.dtype] = _additive((first <= keys) & (keys <= last), tile.dtype)
            seen, bias = slice(low - first_key, high - first_key), self._biases[start, tile.dtype]
            yield F.scaled_dot_product_attention(tile, key[:, :, seen], value[:, :, seen], bias, **options)
            start += tile.shape[2]

    @cached_property
    def _visible(self) -> np.ndarray:
        """[2, N]: the first and the last of the gathered keys that each query sees."""
        queries, keys = np.array(self._query_counts), np.array(self._key_counts)
        last = np.arange(len(self.pack)) + np.repeat(keys.cumsum() - queries.cumsum(), queries)
        first = np.repeat(keys.cumsum() - keys, queries)
        return np.stack([first if self.window is None else np.maximum(first, last - self.window + 1), last])

    @cached_property
    def _blocks(self) -> list[tuple[int, int, bool]]:
        """Runs of whole segments: their queries, their keys, and whether the causal kernel beats a mask."""
        blocks: list[tuple[int, int, bool]] = []
        for queries, keys in zip(self._query_counts, self._key_counts, strict=True):
            if blocks and (blocks[-1][0] + queries) * (blocks[-1][1] + keys) <= self._block_tokens**2:
                blocks[-1] = (blocks[-1][0] + queries, blocks[-1][1] + keys, False)
            else:
                is_long = queries >= 2 * self._block_tokens and keys <= 2 * queries
                blocks.append((queries, keys, self.window is None and is_long))
        return blocks


def _widened(states: Tensor, width: int) -> Tensor:
    return (states if states.shape[-1] == width else F.pad(states, (0, width - states.shape[-1]))).contiguous()


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    bias = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
    return bias.masked_fill_(~allowed, torch.finfo(dtype).min)[None, None]


@cache
def _grouped_heads(varlen_attn: Callable[..., Any]) -> dict[str, Any]:
    """The kernel always takes fewer key heads than query heads. torch 2.13 wants to be told, and 2.11 cannot be."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


@cache
def _flash_works(device: torch.device, dtype: torch.dtype, shapes: tuple[tuple[int, int], ...]) -> bool:
    """Whether `with_flash` gives the values and gradients of `in_blocks` for these (heads, width) of q, k and v."""
    pack = pack_shared([np.repeat([0, 1 + branch], [20, length]) for branch, length in enumerate([150, 1, 9])])
    generator = torch.Generator().manual_seed(0)

    def draw(heads: int, width: int, slots: int) -> Tensor:
        return torch.randn(1, heads, slots, width, generator=generator, device="cpu").to(device, dtype).requires_grad_()

    try:
        # The first use may come under no_grad or autocast, or in a checkpoint, which must not see these tensors.
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
            without_dispatch_modes(),
        ):
            for attention in (TreeAttention(pack, window, device) for window in (None, 3)):
                keys = int(attention.bounds["cu_seq_lens_k"][-1])
                states = draw(*shapes[0], len(pack)), draw(*shapes[1], keys), draw(*shapes[2], keys)
                flash = attention.with_flash(*states, scale=None)
                exact = attention.in_blocks(*map(Tensor.float, states))
                upstream = draw(flash.shape[1], flash.shape[3], len(pack))
                results = ([out, *torch.autograd.grad(out, states, upstream.to(out))] for out in (flash, exact))
                for actual, expected in zip(*results, strict=True):
                    if not (actual.float() - expected).norm() <= 0.03 * expected.float().norm():
                        raise ArithmeticError("its results are wrong")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warn_once(f"Packs are attended in slower, masked blocks: torch's varlen_attn failed its check ({error}).")
        return False
    return True


class TreeMask(Tensor):
    """A boolean [1, 1, N, N] attention mask that holds no elements unless something other than attention reads it."""

    attention: TreeAttention

    @staticmethod
    def of(attention: TreeAttention) -> "TreeMask":
        blank = torch.zeros((), dtype=torch.bool, device=attention.device)
        slots = len(attention.pack) if attention.split is None else attention.split.shape[1]
        mask = blank.expand(1, 1, slots, slots).as_subclass(TreeMask)
        mask.attention = attention
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            options = dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs
            options.pop("is_causal", None)
            return options.pop("attn_mask").attention.attend(**options)
        if getattr(func, "__name__", "") in _MAY_LEAVE_ELEMENTS_UNREAD and isinstance(mask := args[0], TreeMask):
            with without_tensor_subclasses():
                result = func(*args, **kwargs)
                if not isinstance(result, Tensor):
                    return result
                if func.__name__ != "__get__" and result.shape == mask.shape and result.data_ptr() == mask.data_ptr():
                    return mask
        args, kwargs = tree_map_only(TreeMask, lambda mask: mask.attention.dense(), (args, kwargs))
        return func(*args, **kwargs)


_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# Checkpointing asks its inputs on a GPU for `get_device`, and sets `requires_grad` before a reentrant second run.
_METADATA = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_floating_point", "get_device"}
_MAY_LEAVE_ELEMENTS_UNREAD = {*_METADATA, "__getitem__", "to", "detach"}
