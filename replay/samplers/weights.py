"""Read a policy's weights as the stock model would hold them, whatever wraps, adapts or shards it."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from replay.errors import ReplayError

_ROUNDED_AT_ONCE = 2**24


def base_model(policy: nn.Module) -> Any:
    """The transformers model inside `policy`. Adapters stay in its layers."""
    model = _unwrap(policy)
    if not hasattr(model, "save_pretrained") or model.get_output_embeddings() is None:
        raise ReplayError(f"A sampler needs a transformers causal LM, but got a {type(model).__name__}.")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ReplayError("A quantised policy cannot be copied to a sampler. Load the policy in bf16 or fp32.")
    return model


def empty_copy(policy: nn.Module, dtype: torch.dtype, device: torch.device | str) -> Any:
    """A stock model of the policy's architecture, with weights that are not initialised."""
    from transformers.initialization import no_init_weights

    model = base_model(policy)
    architecture: Any = next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
    # Some layers draw numbers even so, and the trainer's random state must not depend on its sampler.
    devices = [device] if torch.device(device).type == "cuda" else []
    with torch.device(device), no_init_weights(), torch.random.fork_rng(devices=devices):
        empty = architecture._from_config(copy.deepcopy(model.config), dtype=dtype)
    empty.tie_weights()
    return empty.eval().requires_grad_(False)


def merged_weights(policy: nn.Module, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor]]:
    """The stock model's state dict, one whole tensor at a time, with adapters merged into copies.

    `dtype` is the one that the caller will cast them to. Merged matrices hold values that it represents exactly.
    The policy is left as it was. If it is sharded, every rank must run the iterator to its end.
    """
    for module in policy.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward pass with no backward, it may still expose its low-precision copies
    return _walk(policy, "", dtype)


def _walk(module: nn.Module, prefix: str, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    module = _unwrap(module)
    if _is_peft(module, "tuners.tuners_utils", "BaseTunerLayer"):
        module = _merged(module, dtype)
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, _whole(tensor)
    for name, child in module._modules.items():
        if child is not None:
            yield from _walk(child, f"{prefix}{name}.", dtype)


def _unwrap(module: Any) -> Any:
    if isinstance(module, DistributedDataParallel):
        return _unwrap(module.module)
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):  # torch.compile, activation checkpointing
        if name in module._modules:
            return _unwrap(module._modules[name])
    if _is_peft(module, "peft_model", "PeftModel"):
        if module.active_peft_config.is_prompt_learning:
            raise ReplayError("Learnt prompts cannot be merged into a sampler's weights. Use LoRA.")
        return _unwrap(module.get_base_model())
    if _is_peft(module, "utils.other", "ModulesToSaveWrapper"):
        trained = [name for name in module.active_adapters if name in module.modules_to_save]
        return _unwrap(module.modules_to_save[trained[0]] if trained else module.original_module)
    return module


def _is_peft(module: nn.Module, home: str, name: str) -> bool:
    # Importing PEFT takes seconds, and no module can be one of its own before that.
    return f"peft.{home}" in sys.modules and isinstance(module, getattr(sys.modules[f"peft.{home}"], name))


def _merged(layer: nn.Module, dtype: torch.dtype) -> nn.Module:
    """The base layer with its adapters folded in, by PEFT's own rule for each kind of adapter."""
    merged = _gathered_copy(layer)
    while _is_peft(merged, "tuners.tuners_utils", "BaseTunerLayer"):  # adapters on fused experts nest
        merged.merge()
        merged = merged.base_layer
    for matrix in merged.parameters():
        if matrix.ndim > 1 and dtype != torch.float32:
            matrix.data = _rounded_without_bias(matrix.data, dtype)
    return merged


def _rounded_without_bias(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Stochastic rounding, in place if it can be. The draws are the same on every rank and at every push.

    An adapter moves most weights by less than half a bf16 step. Rounding to nearest would leave those as they were,
    although such small moves add up to a large change in the logprobs.
    """
    values, generator = values.contiguous(), torch.Generator(values.device).manual_seed(0)
    for part in values.view(-1).split(_ROUNDED_AT_ONCE):
        nearest = part.to(dtype)
        other = nearest.nextafter(torch.where(part > nearest, torch.inf, -torch.inf).to(dtype))
        chance_of_other = (part - nearest) / (other.float() - nearest)
        draws = torch.rand(len(part), generator=generator, device=part.device)
        part.copy_(torch.where(draws < chance_of_other, other, nearest))
    return values


def _gathered_copy(module: Any) -> Any:
    """A copy with whole fp32 parameters of its own. `deepcopy` would follow hooks, and FSDP2 refuses it."""
    clone = object.__new__(type(module))
    vars(clone).update(
        {name: copy.copy(value) if isinstance(value, list | dict) else value for name, value in vars(module).items()}
    )
    for name, parameter in module._parameters.items():
        if parameter is not None:
            clone._parameters[name] = nn.Parameter(_whole(parameter).to(torch.float32, copy=True), requires_grad=False)
    for name, child in module._modules.items():
        if child is not None:
            clone._modules[name] = _gathered_copy(child)
    return clone


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
