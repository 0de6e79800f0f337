"""Looking at a model through the wrappers that training puts around it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.models.internals import WRAPPED_CHILDREN, children, is_compiled_itself, is_sharded_by_fsdp


def wrapped_by(module: Any) -> list[Any]:
    """The modules that a wrapper stands in for, the one that runs first. Empty for any other module."""
    held = children(module)
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return [module.module]
    if "modules_to_save" in held:  # PEFT's trained copies of a module, beside the original
        copies = held["modules_to_save"]
        active = [copies[name] for name in module.active_adapters if name in copies and not module.disable_adapters]
        return list(dict.fromkeys([*active, module.original_module, *copies.values()]))
    if "token_adapter" in held:  # PEFT's trainable tokens
        return [held["token_adapter"]]
    if is_peft_model(module):
        return [module.get_base_model()]
    return [held[name] for name in (*WRAPPED_CHILDREN, "base_layer", "original_module") if name in held]


def unwrap(module: Any, *, keep_peft: bool = False) -> Any:
    """The module that does the work. A layer with adapters stays, because it adds to what it wraps."""
    while (inner := wrapped_by(module)) and not has_adapters(module) and not (keep_peft and is_peft_model(module)):
        module = inner[0]
    return module


def is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") and hasattr(type(module), "active_peft_config")


def has_adapters(module: nn.Module) -> bool:
    return "base_layer" in children(module)


def own_class(module: nn.Module) -> type:
    """The module's class without the subclasses that FSDP2 and parametrizations slip in."""
    cls = type(module)
    while cls.__module__.startswith(("torch.distributed.fsdp", "torch.nn.utils.parametrize")):
        cls = cls.__bases__[-1]
    return cls


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_layer else layers_of(child)


def language_model(model: nn.Module) -> Any:
    """The outermost transformers model inside `model`."""
    found = next((module for module in model.modules() if hasattr(type(module), "get_output_embeddings")), None)
    if found is None:
        raise ReplayError(
            f"score needs a transformers model, and {type(model).__name__} holds none. For another kind of model, "
            "call linear_logprobs on its hidden states or token_logprobs on its logits."
        )
    stock: Any = found
    if getattr(stock.config, "is_encoder_decoder", False):
        raise ReplayError(
            f"{type(stock).__name__} is an encoder-decoder model. Its rollouts hold the decoder's tokens but not the "
            "encoder's input, so they cannot be replayed. Use a decoder-only model."
        )
    if stock.get_output_embeddings() is None:
        raise ReplayError(f"{type(stock).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    return stock


def text_config(model: nn.Module) -> Any:
    return language_model(model).config.get_text_config()


def layer_config(config: Any, number: int) -> Any:
    """The text config as one layer reads it. Where layers differ in a setting, the whole config refuses to give it."""
    return config.per_layer_config[number] if getattr(config, "is_heterogeneous", False) else config


def forward_arguments(model: nn.Module, input_ids: Tensor) -> dict[str, Any]:
    """What every forward pass gets, whatever its layout."""
    arguments = {"input_ids": input_ids, "use_cache": False}
    if getattr(text_config(model), "output_router_logits", False):
        # The model would compute its own auxiliary loss, which nobody reads and which takes a pack's mask for padding.
        arguments["output_router_logits"] = False
    return arguments


def input_device(model: nn.Module) -> torch.device:
    device = next(language_model(model).get_input_embeddings().parameters()).device
    # FSDP may park its shards on the host, and still computes on the accelerator.
    if device.type == "cpu" and (mesh := getattr(next(model.parameters()), "device_mesh", None)) is not None:
        return torch.device(mesh.device_type)
    return device


def is_compiled(model: nn.Module) -> bool:
    """Whether any part of the model runs through `torch.compile`."""
    return any(map(is_compiled_itself, model.modules()))


def is_distributed(model: nn.Module) -> bool:
    """Whether a wrapper gathers the model's parameters, or watches their use, during the forward pass."""
    return any(
        isinstance(module, nn.parallel.DistributedDataParallel) or is_sharded_by_fsdp(module)
        for module in model.modules()
    )
