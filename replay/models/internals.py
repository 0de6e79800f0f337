"""The private names of torch, transformers and accelerate that the toolkit needs. After an upgrade, look here first."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "without_dispatch_modes",
]

# Unlike torch.compiler.disable, this does not import the compiler.
never_compiled = torch._disable_dynamo
without_tensor_subclasses = torch._C.DisableTorchFunctionSubclass
embedding_bag_weight_gradient = torch.ops.aten._embedding_bag_per_sample_weights_backward

# The children through which torch.compile, activation checkpointing and FSDP1 hold the module that they wrap.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Where transformers' layers and torch's checkpoint_wrapper keep their checkpoint function.
CHECKPOINT_FUNCTIONS = ("_gradient_checkpointing_func", "checkpoint_fn")
# The methods in which `generate` builds its logits processors and its stopping criteria from the final settings.
PROCESSORS_BUILDER, CRITERIA_BUILDER = "_get_logits_processor", "_get_stopping_criteria"
# The states that a cache's `reorder_cache` leaves out: MiniMax's, and in transformers 5.17 Qwen4's and DeepSeek-V4's.
_BATCH_AXES = {"linear_cache": 0, "position_ids": 1}
_BATCH_AXES |= dict.fromkeys(("buffer_kv", "buffer_gate", "compressed_kv", "overlap_kv", "overlap_gate"), 0)


def allow_loading_jagged_tensors() -> None:
    """This import, which takes seconds, lets `torch.load(weights_only=True)` build what a jagged tensor holds."""
    import torch._dynamo  # noqa: F401


def cpu_has_bf16() -> bool:
    """oneDNN also says yes on plain AVX-512, where it emulates bf16 at a quarter of fp32's speed."""
    if torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported():
        return False
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def in_backward() -> bool:
    """Whether this forward pass is a checkpoint's second run."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """Whether this forward pass is a checkpoint's first run."""
    if torch.compiler.is_compiling():
        return False
    # Reentrant checkpoints are autograd Functions, whose forward also turns forward-mode differentiation off.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return True
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def children(module: nn.Module) -> dict[str, Any]:
    """The module's own table of children. `getattr` would also find what a wrapper forwards."""
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_state(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's entries of a state dict, without its children's and without running any hook."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield name, tensor


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, parameters and buffers, without its children, hooks and replaced forward passes."""
    excluded = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook", "_call_impl", "_compiled_call_impl"}
    return {name: x for name, x in vars(module).items() if name not in excluded} | module._parameters | module._buffers


def is_compiled_itself(module: nn.Module) -> bool:
    return (
        COMPILED_CHILD in module._modules
        or module._compiled_call_impl is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    )


def is_sharded_by_fsdp(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def forward_attribute(module: nn.Module) -> str:
    """Where the module keeps its computation. accelerate's device_map wraps it, to move inputs and weights."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def call_attribute(module: nn.Module) -> str:
    """Where the module keeps the function that runs its hooks and its forward pass."""
    return "_call_impl" if module._compiled_call_impl is None else "_compiled_call_impl"


def is_autocast_by_accelerate(module: nn.Module) -> bool:
    return "_original_forward" in vars(module)


def reset_accelerate() -> None:
    """accelerate keeps the precision in a singleton, and would refuse the next run of this process another one."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()


def attention_kind(config: Any) -> str:
    """The `attn_implementation` in use."""
    return config._attn_implementation


def is_stateful(model: Any) -> bool:
    return getattr(model, "_is_stateful", False)


def reorder_cache(cache: Any, rows: Tensor) -> None:
    """Keep these rows of a model's cache, also of the states that its own method may forget."""
    forgotten = [
        (owner, name, tree_map_only(Tensor, partial(Tensor.index_select, dim=axis, index=rows), vars(owner)[name]))
        for owner in (cache, *getattr(cache, "layers", ()))
        for name, axis in _BATCH_AXES.items()
        if name in vars(owner)
    ]
    cache.reorder_cache(rows)
    for owner, name, states in forgotten:
        setattr(owner, name, states)


def fp32_patterns(model: Any, *, under_fp16: bool = False) -> list[str]:
    """Patterns for the names of the tensors that `from_pretrained` keeps in fp32 under bf16, or only under fp16."""
    return list(getattr(model, "_keep_in_fp32_modules" if under_fp16 else "_keep_in_fp32_modules_strict", None) or ())


@contextmanager
def also_loaded_in_fp32(names: Callable[[nn.Module], set[str]]) -> Iterator[None]:
    """Make `from_pretrained` read `names(model)` in fp32. It has no argument for that, and a later cast is too late."""
    from transformers import PreTrainedModel

    stock = PreTrainedModel._get_dtype_plan

    def plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
        added = names(model) if dtype.itemsize < 4 else ()
        return stock(model, dtype) | dict.fromkeys(map(re.escape, added), torch.float32)

    with _replaced(PreTrainedModel, "_get_dtype_plan", plan):
        yield


@contextmanager
def steered_sharding(
    plan: Callable[[nn.Module], dict[str, str]], options: Callable[[nn.Module], dict[str, Any]], device: torch.device
) -> Iterator[None]:
    """Make `from_pretrained` shard the empty model by `plan(model)`, on `device`, with `options` for `fully_shard`.

    It has no arguments for these, and takes the GPU that torch was built for even on a machine without one.
    """
    from transformers import modeling_utils
    from transformers.distributed import DistributedMixin, fsdp

    stock = DistributedMixin.maybe_distribute_model

    def distribute(model: Any, *arguments: Any) -> Any:
        model._fsdp_plan = plan(model)
        with _replaced(fsdp, "_get_fsdp_policy_kwargs", lambda _: options(model)):
            return stock(model, *arguments)

    with (
        _replaced(DistributedMixin, "maybe_distribute_model", staticmethod(distribute)),
        _replaced(torch._C, "_get_accelerator", lambda *_: torch.device(device.type)),
        _replaced(modeling_utils, "caching_allocator_warmup", lambda *_: None),  # 5.17 reserves room for whole tensors
    ):
        yield


def files_opened_by(opener: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make `from_pretrained` call `opener` in place of `safe_open`."""
    from transformers import modeling_utils

    return _replaced(modeling_utils, "safe_open", opener)


def hush_gathering_advice() -> None:
    """DTensor tells each rank that gathering experts from two meshes takes two collectives, which nobody can change."""
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    stock = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def loading_steps(model: Any, keys: Iterable[str]) -> dict[str, list[Any] | None]:
    """The operations that `from_pretrained` applies to each tensor of a checkpoint. `None` for one that it skips."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    operations = {pattern: rule.operations for rule in converters for pattern in rule.source_patterns}
    state = model.state_dict()

    def steps(key: str) -> list[Any] | None:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        return operations.get(pattern, []) if name in state else [] if key in state else None

    return {key: steps(key) for key in keys}


def in_checkpoint_layout(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Entries of the model's state dict, named, split and fused as `save_pretrained` would write them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def from_config(architecture: Any, config: Any, dtype: torch.dtype) -> Any:
    return architecture._from_config(config, dtype=dtype)


def copy_checkpoint_layout(source: Any, target: Any) -> None:
    """Make `target.save_pretrained` name and split tensors as the checkpoint that `source` was loaded from."""
    target._weight_conversions = getattr(source, "_weight_conversions", None)
