"""The embedded sampler's own copy of the policy, in its own precision."""

import re
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.models.wrappers import input_device
from replay.samplers.config import Precision
from replay.samplers.weights import base_model, empty_copy, merged_weights

# Weights that share a scale under int4, as in most GPTQ and AWQ checkpoints.
_INT4_GROUP = 128
# Quantised checkpoints leave these in half precision.
_KEPT_WHOLE = re.compile(r"embed|lm_head|norm|conv|router|(^|\.)(gate|shared_expert_gate|wte|wpe)\.")


class Replica:
    """A stock model on the policy's device, whole on every rank."""

    def __init__(self, policy: nn.Module, precision: Precision) -> None:
        self.device = input_device(base_model(policy))
        self.dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self.model: Any = empty_copy(policy, self.dtype, self.device)
        self._precision = precision
        self._keep_in_fp32(getattr(self.model, "_keep_in_fp32_modules_strict", None) or ())

    @torch.no_grad()
    def load(self, policy: nn.Module) -> None:
        """Copy the policy's weights in. A collective if the policy is sharded."""
        targets = self.model.state_dict(keep_vars=True)
        written = set()
        for name, weight in merged_weights(policy, self.dtype):
            target = targets.pop(name, None)
            if target is None or target.shape != weight.shape:
                raise ReplayError(
                    f"The policy's {name} {tuple(weight.shape)} has no match in the model that its config describes. "
                    "Push the model that the sampler was built from, with a config that is up to date."
                )
            weight = self._rounded(name, weight).to(target)
            if id(target) not in written:
                target.copy_(weight)
                written.add(id(target))
            elif not torch.equal(target, weight):
                self._untie(name, weight)
        if targets:
            raise ReplayError(f"The policy lacks {next(iter(targets))}. Push the model the sampler was built from.")

    def _rounded(self, name: str, weight: Tensor) -> Tensor:
        if weight.ndim < 2 or not weight.is_floating_point() or name.endswith("bias") or _KEPT_WHOLE.search(name):
            return weight
        if self._precision == "int8":
            return quantise(weight, bits=8, group=weight.shape[-1])
        if self._precision == "int4":
            return quantise(weight, bits=4, group=_INT4_GROUP)
        return weight

    def _untie(self, name: str, weight: Tensor) -> None:
        """An adapter on the head or the embedding alone makes two matrices of a tied one."""
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, nn.Parameter(weight.clone(), requires_grad=False))

    def _keep_in_fp32(self, patterns: Collection[str]) -> None:
        """As `from_pretrained` does for the few tensors, such as routing biases, that bf16 would ruin."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
                tensor.data = tensor.data.float()


def quantise(weight: Tensor, *, bits: int, group: int) -> Tensor:
    """Round to the nearest signed `bits`-bit integer times a scale. Each `group` values of a row share one scale."""
    width = weight.shape[-1]
    group = min(group, width)
    groups = F.pad(weight.float(), (0, -width % group)).unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=torch.finfo().tiny) / (2 ** (bits - 1) - 1)
    return (groups / scale).round_().mul_(scale).flatten(-2)[..., :width]
