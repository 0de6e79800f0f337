"""What a model holds and what it saves for backward, found by running it on the meta device. No weight is read."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from replay.errors import ReplayError
from replay.models.internals import attention_kind, tree_map_only
from replay.models.loading import fp32_names
from replay.models.overrides import replaced_forward
from replay.models.wrappers import forward_arguments, language_model, layers_of
from replay.precision import compute_in
from replay.rollouts.formats.arrays import ModelShape
from trainers.config.schema import ModelConfig
from trainers.loading import build_skeleton, with_new_adapters

_ATTENTION = "replay_outline"
_SLOTS = 64  # a multiple of the chunks that linear attention pads to

# A layer's number, what lies outside the layers, or the layers' inputs, which are all that recomputed ones keep.
Part = int | Literal["outside", "inputs"]


class Weight(NamedTuple):
    shape: torch.Size
    is_trained: bool
    is_whole: bool  # no layout shards it: an adapter, or a tensor that stays in fp32
    is_routed: bool
    layer: int | None


class Saved(NamedTuple):
    """Bytes that a part of the model saves for backward."""

    fixed: float
    per_slot: float

    def at(self, slots: int) -> float:
        return self.fixed + self.per_slot * slots


class Outline(NamedTuple):
    config: Any
    dtype: torch.dtype
    weights: list[Weight]
    saved: dict[Part, Saved]
    cached: int  # numbers that a token adds to a sampler's keys and values
    is_eager: bool


def is_routed(name: str, parameter: Tensor, experts: int | None) -> bool:
    """Whether a parameter belongs to the experts that a router chooses from."""
    return bool(re.search(r"\bexperts\b", name)) or (parameter.ndim == 3 and len(parameter) == experts)


def weights_of(model: nn.Module) -> list[Weight]:
    stock = language_model(model)
    spared, experts = fp32_names(stock), ModelShape.of(stock.config).experts
    numbers = {each: number for number, layer in enumerate(layers_of(stock)) for each in layer.parameters()}
    return [
        Weight(
            each.shape,
            each.requires_grad,
            name in spared or "lora_" in name,
            is_routed(name, each, experts),
            numbers.get(each),
        )
        for name, each in stock.named_parameters()
    ]


def outline_of(model_config: Any, settings: ModelConfig, dtype: torch.dtype) -> Outline:
    from transformers import AttentionInterface

    model = stock = build_skeleton(model_config, settings, dtype).eval()
    is_eager = (settings.attention or attention_kind(stock.config)) == "eager"
    if settings.lora.rank:
        with torch.device("meta"):
            model = with_new_adapters(stock, settings)
        compute_in(model, dtype, [each for each in model.parameters() if not each.requires_grad])
    weights, cached = weights_of(model), Counter[nn.Module]()

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        cached[module] = key[0, :, 0].numel() + value[0, :, 0].numel()
        # The layer saves a copy of the kernel's output wherever blocks or ranks have to be joined.
        return _FusedAttention.apply(query, key, value).clone(), None

    AttentionInterface.register(_ATTENTION, attend)
    stock.set_attn_implementation(_ATTENTION)
    try:
        short, long = _saved_by_part(model, _SLOTS), _saved_by_part(model, 2 * _SLOTS)
    except Exception as error:  # A family's code may read a value or a mask, and fail in any way without it.
        raise ReplayError(
            f"The activations of a {type(stock).__name__} cannot be estimated, since its forward pass needs real "
            f"values ({error}). Run one step and read time/peak_memory_gb instead."
        ) from None
    saved = {part: Saved(max(2 * short[part] - long[part], 0), (long[part] - short[part]) / _SLOTS) for part in long}
    return Outline(model_config, dtype, weights, saved, cached.total(), is_eager)


def _saved_by_part(model: nn.Module, slots: int) -> Counter[Part]:
    """Bytes by storage, so that a tensor and its views count once and the weights not at all."""
    stock, sizes = language_model(model), Counter[Part]()
    saved = {each.untyped_storage() for each in (*model.parameters(), *model.buffers())}
    inputs: set[torch.UntypedStorage] = set()
    inside: list[Part] = ["outside"]

    def count(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in saved:
            saved.add(storage)
            sizes[inside[-1]] += storage.nbytes()

    def enter(number: int, _: nn.Module, *arguments: Any) -> None:
        tree_map_only(Tensor, lambda tensor: inputs.add(tensor.untyped_storage()), arguments)
        inside.append(number)

    def head(hidden: Tensor) -> Tensor:
        """`score` keeps the head's input, and no logits."""
        count(hidden)
        return hidden.new_zeros(1, 1, 1)

    with ExitStack() as stack:
        for number, layer in enumerate(layers_of(stock)):
            stack.enter_context(layer.register_forward_pre_hook(partial(enter, number), with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(lambda *_: inside.append("outside")))
        hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing)
        with replaced_forward(stock.get_output_embeddings(), head), hooks, _GroupedProducts():
            model(**forward_arguments(model, torch.zeros(1, slots, dtype=torch.long, device="meta")))
    sizes["inputs"] = sum(storage.nbytes() for storage in inputs)
    return sizes


class _FusedAttention(torch.autograd.Function):
    """Saves what a Flash kernel does. On the meta device, SDPA would write every score out."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attended = query.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3])
        ctx.save_for_backward(query, key, value, attended)
        return attended


class _GroupedProducts(TorchFunctionMode):
    """A plain product saves the same tensors as the experts' grouped one, whose meta kernel takes only bf16."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "").endswith("grouped_mm"):
            return args[0] @ args[1][0]
        return func(*args, **(kwargs or {}))
