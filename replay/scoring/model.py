"""Looking at a model through the wrappers that training puts around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from replay.errors import ReplayError


def unwrap(model: nn.Module) -> nn.Module:
    """The model without its DDP and `torch.compile` wrappers. PEFT and FSDP change what it computes, so they stay."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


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
    return any(
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def is_distributed(model: nn.Module) -> bool:
    """Whether a wrapper gathers the model's parameters, or watches their use, during the forward pass."""
    return any(
        isinstance(module, nn.parallel.DistributedDataParallel) or is_sharded_by_fsdp(module)
        for module in model.modules()
    )


def is_sharded_by_fsdp(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


@contextmanager
def replaced_forward(module: nn.Module, forward: Any) -> Iterator[None]:
    """Run `forward` in place of the module's own, inside its hooks.

    Unlike a new hook, this also takes effect in a model that has already been compiled.
    """
    # accelerate's device_map moves inputs and weights in a wrapper around `_old_forward`.
    name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    own = vars(module).get(name)
    vars(module)[name] = forward
    try:
        yield
    finally:
        if own is None:
            del vars(module)[name]
        else:
            vars(module)[name] = own


def own_forward(module: nn.Module) -> Any:
    """What `replaced_forward` would replace."""
    return module._old_forward if hasattr(module, "_hf_hook") else module.forward
