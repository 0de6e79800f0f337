"""Attention over a pack, at a cost that follows its sequences instead of the square of its length.

transformers hands a 4-D attention mask to `scaled_dot_product_attention` untouched. `TreeMask` is a tensor subclass
that takes that call over, so the model is not edited, and a checkpointed layer finds the mask among its own
arguments when it runs again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from replay.scoring.prefix_tree import Pack
from replay.transfer import to_device

# Short branches are attended together under an explicit mask, this many tokens at a time. A CPU pays for the
# masked-out scores and a GPU pays for each launch, so the GPU takes larger blocks.
_BLOCK_TOKENS = {"cpu": 256, "gpu": 2048}
_LOWER_RIGHT_DEVICES = ("cuda",)


@dataclass
class _Block:
    """Consecutive slots as queries. Their keys are the first query's ancestors, then the block itself."""

    start: int
    stop: int
    keys: np.ndarray
    is_plain_causal: bool
    lower_right: Tensor | None  # asks for the causal kernel that lines the last query up with the last key
    biases: dict[torch.dtype, Tensor] = field(default_factory=dict)  # built once, used by every layer


class TreeAttention:
    """Causal attention within each sequence of `pack`, over at most `window` positions back."""

    def __init__(self, pack: Pack, window: int | None, device: torch.device) -> None:
        self.window = window if window is not None and window <= pack.positions.max() else None
        self.device = device
        self.was_made_dense = False
        self._pack = pack
        self._positions = to_device(torch.from_numpy(pack.positions), device)
        self._subtree_ends = to_device(torch.from_numpy(pack.subtree_ends), device)
        self._blocks = list(self._cut_into_blocks())
        self._key_counts = [len(block.keys) for block in self._blocks]
        self._keys = to_device(torch.from_numpy(np.concatenate([block.keys for block in self._blocks])), device)

    def __len__(self) -> int:
        return len(self._pack)

    def dense(self, dtype: torch.dtype = torch.bool) -> Tensor:
        """The whole mask, [1, 1, N, N]: True where attention is allowed, or additive for a floating dtype."""
        self.was_made_dense = True
        slots = torch.arange(len(self), device=self.device)
        allowed = self._allowed(slots, slots)
        return allowed if dtype == torch.bool else _additive(allowed, dtype)

    @torch._disable_dynamo  # unlike torch.compiler.disable, this does not import the compiler
    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """All tensors are [1, heads, N, dim]; `options` are those of `scaled_dot_product_attention`."""
        # One gather and one split each: a slice per block would cost a full-size gradient per block.
        queries = query.split([block.stop - block.start for block in self._blocks], dim=2)
        keys, values = (states.index_select(2, self._keys).split(self._key_counts, dim=2) for states in (key, value))
        parts = zip(self._blocks, self._keys.split(self._key_counts), queries, keys, values, strict=True)
        return torch.cat([self._attend_block(*part, **options) for part in parts], dim=2)

    def _attend_block(
        self, block: _Block, key_slots: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        ancestors = key.shape[2] - query.shape[2]
        if not block.is_plain_causal:
            if query.dtype not in block.biases:
                block.biases[query.dtype] = _additive(self._allowed(key_slots[ancestors:], key_slots), query.dtype)
            return F.scaled_dot_product_attention(query, key, value, block.biases[query.dtype], **options)
        if block.lower_right is not None:
            query, key, value = _in_autocast_dtype(query, key, value)
            return F.scaled_dot_product_attention(query, key, value, block.lower_right, **options)
        # `is_causal` lines the first query up with the first key, so blank queries stand in for the ancestors.
        query = F.pad(query, (0, 0, ancestors, 0))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, **options)[:, :, ancestors:]

    def _allowed(self, queries: Tensor, keys: Tensor) -> Tensor:
        allowed = (keys <= queries[:, None]) & (queries[:, None] < self._subtree_ends[keys])
        if self.window is not None:
            allowed &= self._positions[queries, None] < self._positions[keys] + self.window
        return allowed[None, None]

    def _cut_into_blocks(self) -> Iterator[_Block]:
        limit = _BLOCK_TOKENS["cpu" if self.device.type == "cpu" else "gpu"]
        positions, has_lower_right = self._pack.positions, self.device.type in _LOWER_RIGHT_DEVICES
        # In depth-first order, a slot's ancestor at each earlier position is the latest slot seen there.
        path = np.zeros(positions.max() + 1, dtype=np.int64)
        for start, stop, is_one_branch in _spans(self._pack.branch_lengths, limit, keep_long=self.window is None):
            earliest = 0 if self.window is None else max(0, positions[start:stop].min() - self.window + 1)
            ancestors = path[earliest : positions[start]]
            # Elsewhere than on CUDA the causal kernel also runs over the ancestors, which is only worth it for few.
            is_plain_causal = is_one_branch and (has_lower_right or len(ancestors) <= stop - start)
            keys = np.concatenate([ancestors, np.arange(start, stop)])
            needs_lower_right = is_plain_causal and has_lower_right and len(ancestors) > 0
            lower_right = _lower_right(stop - start, len(keys)) if needs_lower_right else None
            yield _Block(start, stop, keys, is_plain_causal, lower_right)
            np.maximum.at(path, positions[start:stop], np.arange(start, stop))


def _spans(branch_lengths: Sequence[int], limit: int, keep_long: bool) -> Iterator[tuple[int, int, bool]]:
    """Cut the row into spans of `limit` slots, except that `keep_long` gives a longer branch a span of its own."""
    start = end = 0
    for length in branch_lengths:
        if keep_long and length >= limit:
            if start < end:
                yield start, end, False
            yield end, end + length, True
            start = end + length
        end += length
        while end - start >= limit:
            yield start, start + limit, False
            start += limit
    if start < end:
        yield start, end, False


def _additive(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    bias = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
    return bias.masked_fill_(~allowed, torch.finfo(dtype).min)


def _lower_right(queries: int, keys: int) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right

    # Given the real lengths, its constructor allocates 8 bytes for every query and key, and never uses them.
    bias = causal_lower_right(1, 1)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def _in_autocast_dtype(*tensors: Tensor) -> list[Tensor]:
    """`causal_lower_right` calls its kernels directly, past the cast that autocast would apply."""
    if not torch.is_autocast_enabled("cuda"):
        return list(tensors)
    return [tensor.to(torch.get_autocast_dtype("cuda")) for tensor in tensors]


class TreeMask(Tensor):
    """A boolean [1, 1, N, N] attention mask that holds no elements unless something other than attention reads it."""

    attention: TreeAttention

    @staticmethod
    def of(attention: TreeAttention) -> "TreeMask":
        blank = torch.zeros((), dtype=torch.bool, device=attention.device)
        mask = blank.expand(1, 1, len(attention), len(attention)).as_subclass(TreeMask)
        mask.attention = attention
        return mask

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            return _take_over_attention(*args, **kwargs)
        if getattr(func, "__name__", "") in _MAY_LEAVE_ELEMENTS_UNREAD and isinstance(mask := args[0], TreeMask):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if not isinstance(result, Tensor):
                    return result
                if func.__name__ != "__get__" and result.shape == mask.shape and result.data_ptr() == mask.data_ptr():
                    return mask
        args, kwargs = tree_map_only(TreeMask, lambda mask: mask.attention.dense(), (args, kwargs))
        return func(*args, **kwargs)


# Checkpointing asks its inputs on a GPU for `get_device`, and sets `requires_grad` before a reentrant second run.
_METADATA = {"__get__", "__set__", "size", "dim", "numel", "stride", "is_floating_point", "get_device"}
_MAY_LEAVE_ELEMENTS_UNREAD = {*_METADATA, "__getitem__", "to", "detach"}


def _take_over_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: TreeMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    return attn_mask.attention.attend(query, key, value, dropout_p=dropout_p, **options)
