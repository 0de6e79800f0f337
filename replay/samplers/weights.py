"""Carry a policy's weights to a sampler, whatever wraps, adapts or shards them: to a copy in memory, or to the disk."""

import copy
import re
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.initialization import no_init_weights
from transformers.utils.logging import set_tqdm_hook

from replay.distributed import on_main_rank, rank
from replay.errors import ReplayError
from replay.models.internals import children, copy_checkpoint_layout, from_config, own_parameters, own_state
from replay.models.loading import fp32_names
from replay.models.saving import writing_weights
from replay.models.wrappers import has_adapters, input_device, is_peft_model, own_class, unwrap
from replay.samplers.config import Precision

_ROUNDED_AT_ONCE = 2**24
# int8 has one scale a row. int4 has one for 128 weights, as in most GPTQ and AWQ checkpoints.
_GRIDS = {"int8": {"bits": 8, "group": sys.maxsize}, "int4": {"bits": 4, "group": 128}}
# Quantised checkpoints leave these in half precision.
_NEVER_QUANTISED = re.compile(r"embed|lm_head|norm|conv|router|bias$|(^|\.)(gate|shared_expert_gate|wte|wpe)\.")


class Replica:
    """The embedded sampler's copy of the policy: a stock model on the same device, whole on every rank."""

    def __init__(self, policy: nn.Module, precision: Precision) -> None:
        self.device = input_device(stock_model(policy))
        self.dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self.model = _empty_copy(policy, self.dtype, self.device)
        self._grid, self._in_fp32 = _GRIDS.get(precision), fp32_names(policy)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in self._in_fp32:
                tensor.data = tensor.data.float()

    @torch.no_grad()
    def load(self, policy: nn.Module) -> None:
        """Copy the policy's weights in. A collective if the policy is sharded."""
        targets = self.model.state_dict(keep_vars=True)
        written = set()
        for name, weight in merged_weights(policy, self.dtype, self._in_fp32):
            target = targets.pop(name, None)
            if target is None or target.shape != weight.shape:
                raise ReplayError(
                    f"The policy's {name} {tuple(weight.shape)} has no match in the model that its config describes. "
                    "Push the model that the sampler was built from, with a config that is up to date."
                )
            if self._grid and _may_narrow(name, weight, self._in_fp32) and not _NEVER_QUANTISED.search(name):
                weight = quantise(weight, **self._grid)
            weight = weight.to(target)
            if id(target) not in written:
                target.copy_(weight)
                written.add(id(target))
            elif not torch.equal(target, weight):  # an adapter on the head or the embedding alone has untied them
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, nn.Parameter(weight.clone(), requires_grad=False))
        if targets:
            raise ReplayError(f"The policy lacks {next(iter(targets))}. Push the model the sampler was built from.")


def save_checkpoint(policy: nn.Module, folder: Path, dtype: torch.dtype) -> None:
    """Gather the weights and save them on rank 0. Every rank calls this, and a failure raises on all."""
    in_fp32 = fp32_names(policy)
    weights = {
        name: weight.to("cpu", dtype if _may_narrow(name, weight, in_fp32) else weight.dtype)
        for name, weight in merged_weights(policy, dtype, in_fp32)
        if rank() == 0
    }
    on_main_rank(lambda: _save(policy, weights, folder, dtype))


def _save(policy: nn.Module, weights: dict[str, Tensor], folder: Path, dtype: torch.dtype) -> None:
    """Save in the layout of the original checkpoint, which is the one that engines read, with no progress bar."""
    skeleton = _empty_copy(policy, dtype, torch.device("meta"))
    copy_checkpoint_layout(stock_model(policy), skeleton)
    for name, source in skeleton.all_tied_weights_keys.items():
        if not torch.equal(weights[name], weights[source]):
            raise ReplayError(
                f"The server holds {source} and {name} as one matrix, but training has made them differ. "
                "Leave the head and the embedding out of the LoRA targets, or use sampler.kind=embedded."
            )
        weights[name] = weights[source]
    shutil.rmtree(folder, ignore_errors=True)
    hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        with writing_weights(folder, "Free some space, or set sampler.server.weights_dir."):
            skeleton.save_pretrained(folder, state_dict=weights)
    finally:
        set_tqdm_hook(hook)


def stock_model(policy: nn.Module) -> Any:
    """Find the transformers model inside `policy`, and refuse one that a sampler cannot copy."""
    model, adapted = unwrap(policy), unwrap(policy, keep_peft=True)
    if not hasattr(model, "save_pretrained") or model.get_output_embeddings() is None:
        raise ReplayError(f"A sampler needs a transformers causal LM, but got a {type(model).__name__}.")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ReplayError("A quantised policy cannot be copied to a sampler. Load the policy in bf16 or fp32.")
    if is_peft_model(adapted) and adapted.active_peft_config.is_prompt_learning:
        raise ReplayError("Learnt prompts cannot be merged into a sampler's weights. Use LoRA.")
    return model


def merged_weights(
    policy: nn.Module, dtype: torch.dtype = torch.float32, in_fp32: Collection[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Yield the stock model's state dict, one whole tensor at a time, with adapters merged into copies.

    Merged matrices are rounded to values that `dtype` holds exactly, except those named by `in_fp32`. The policy is
    left as it was. If it is sharded, every rank must run the iterator to its end.
    """

    def walk(module: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
        module = unwrap(module)
        if merges := has_adapters(module):
            module = _gathered_copy(module)
        while has_adapters(module):  # adapters on fused experts nest
            module.merge()  # by PEFT's own rule for each kind of adapter
            module = module.base_layer
        for name, tensor in own_state(module):
            rounds = merges and isinstance(tensor, nn.Parameter) and _may_narrow(prefix + name, tensor, in_fp32)
            yield prefix + name, _rounded_without_bias(_whole(tensor), dtype) if rounds else _whole(tensor)
        for name, child in children(module).items():
            if child is not None:
                yield from walk(child, f"{prefix}{name}.")

    for module in policy.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # after a forward pass with no backward, it may still expose its low-precision copies
    return walk(policy, "")


def quantise(weight: Tensor, *, bits: int, group: int) -> Tensor:
    """Round to the nearest signed `bits`-bit integer times a scale. Each `group` values of a row share one scale."""
    width = weight.shape[-1]
    group = min(group, width)
    groups = F.pad(weight.float(), (0, -width % group)).unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=torch.finfo().tiny) / (2 ** (bits - 1) - 1)
    return (groups / scale).round_().mul_(scale).flatten(-2)[..., :width]


def _may_narrow(name: str, weight: Tensor, in_fp32: Collection[str]) -> bool:
    """Whether a tensor may lose precision on its way. Vectors are small, and engines keep some of them in fp32."""
    return weight.is_floating_point() and weight.ndim > 1 and name not in in_fp32


def _empty_copy(policy: nn.Module, dtype: torch.dtype, device: torch.device) -> Any:
    """Build a stock model of the policy's architecture, with weights that are not initialised."""
    model = stock_model(policy)
    # Some layers draw numbers even so, and the trainer's random state must not depend on its sampler.
    with device, no_init_weights(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        empty = from_config(own_class(model), copy.deepcopy(model.config), dtype)
    empty.tie_weights()
    return empty.eval().requires_grad_(False)


def _rounded_without_bias(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round stochastically, in place where possible. The draws are the same on every rank and at every push.

    An adapter moves most weights by less than half a bf16 step. Rounding to nearest would leave those as they were,
    although such small moves add up to a large change in the logprobs.
    """
    if dtype == torch.float32:
        return values
    values, generator = values.contiguous(), torch.Generator(values.device).manual_seed(0)
    for part in values.view(-1).split(_ROUNDED_AT_ONCE):
        nearest = part.to(dtype)
        other = nearest.nextafter(torch.where(part > nearest, torch.inf, -torch.inf).to(dtype))
        chance_of_other = (part - nearest) / (other.float() - nearest)
        draws = torch.rand(len(part), generator=generator, device=part.device)
        part.copy_(torch.where(draws < chance_of_other, other, nearest))
    return values


def _gathered_copy(module: Any) -> Any:
    """Copy a module, with whole fp32 parameters of its own. `deepcopy` would follow hooks, and FSDP2 refuses it."""
    clone = object.__new__(type(module))
    vars(clone).update(
        {name: copy.copy(value) if isinstance(value, list | dict) else value for name, value in vars(module).items()}
    )
    for name, parameter in own_parameters(module).items():
        if parameter is not None:
            own_parameters(clone)[name] = nn.Parameter(_whole(parameter).to(torch.float32, copy=True), False)
    for name, child in children(module).items():
        if child is not None:
            children(clone)[name] = _gathered_copy(child)
    return clone


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
