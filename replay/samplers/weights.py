"""Carry a policy's weights to a sampler, whatever wraps, adapts or shards them: to a copy in memory, or to the disk."""

import copy
import re
import shutil
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from replay.distributed import gather_json, on_every_rank, rank, world_size
from replay.errors import ReplayError
from replay.models.export import Export, empty_copy
from replay.models.internals import children, own_parameters, own_state
from replay.models.loading import fp32_names
from replay.models.saving import writing_weights
from replay.models.sharding import reshard
from replay.models.wrappers import has_adapters, input_device, is_peft_model, unwrap
from replay.samplers.base import derive_seed
from replay.samplers.config import Precision

Weights = Iterator[tuple[str, Tensor]]

FREE_SPACE = "Free some space, or set sampler.server.weights_dir."
_ROUNDED_AT_ONCE = 2**24
# int8 has one scale a row. int4 has one for 128 weights, as in most GPTQ and AWQ checkpoints.
_GRIDS = {"int8": {"bits": 8, "group": sys.maxsize}, "int4": {"bits": 4, "group": 128}}
# Quantised checkpoints leave these in half precision.
_NEVER_QUANTISED = re.compile(r"embed|lm_head|norm|conv|router|bias$|(^|\.)(gate|shared_expert_gate|wte|wpe)\.")


class Replica:
    """The embedded sampler's copy of the policy: a stock model on the same device, whole on every rank.

    With an `offset`, every load adds the same error to each parameter: `offset` times its value in `policy` now, times
    a normal draw that `seed` decides. Building it is then a collective if the policy is sharded.
    """

    def __init__(self, policy: nn.Module, precision: Precision, offset: float = 0.0, seed: int = 0) -> None:
        self.device = input_device(stock_model(policy))
        self.dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self.model = empty_copy(stock_model(policy), self.dtype, self.device)
        self._grid, self._in_fp32 = _GRIDS.get(precision), fp32_names(policy)
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if name in self._in_fp32:
                tensor.data = tensor.data.float()
        self._offsets = self._drawn_offsets(policy, offset, seed) if offset else {}

    @torch.no_grad()
    def _drawn_offsets(self, policy: nn.Module, size: float, seed: int) -> dict[str, Tensor]:
        """Tied weights share theirs, and buffers have none."""
        offsets, parameters = {}, dict(self.model.named_parameters())
        for name, weight in merged_weights(policy):
            if name in parameters:
                # On the host and by name, so that no rank, device or order of the walk changes a draw.
                draws = torch.randn(weight.shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
                offsets[name] = (size * weight * draws.to(weight.device)).to(parameters[name])
        first_names = {id(parameter): name for name, parameter in parameters.items()}
        every_name = self.model.named_parameters(remove_duplicate=False)
        return {name: offsets[first_names[id(parameter)]] for name, parameter in every_name}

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
            if name in self._offsets:
                weight = weight.float() + self._offsets[name].to(weight.device)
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


def write_checkpoint(weights: Weights, export: Export, folder: Path) -> int:
    """A collective. Write a model's folder on rank 0, which holds one file's tensors at a time. Gives their bytes."""

    def write() -> int:
        file_of, written = {key: file for file, keys in export.keys_in.items() for key in keys}, 0
        held: dict[str, dict[str, Tensor]] = defaultdict(dict)
        shutil.rmtree(folder, ignore_errors=True)
        with writing_weights(folder, FREE_SPACE):
            export.write_config(folder)
            for key, weight in weights:
                file, written = file_of[key], written + weight.nbytes
                held[file][key] = weight.cpu().contiguous()
                del weight  # before the next is gathered
                if len(held[file]) == len(export.keys_in[file]):
                    save_file(held.pop(file), folder / file, {"format": "pt"})
        return written

    return consumed_on_main_rank(weights, write)


def consumed_on_main_rank(stream: Iterator[Any], action: Callable[[], Any]) -> Any:
    """`on_main_rank`, for an action that reads `stream`. The other ranks read it too, since it runs collectives."""

    def keep_in_step() -> Any:
        try:
            result = action() if rank() == 0 else None
        except ReplayError:
            deque(stream if world_size() > 1 else (), maxlen=0)
            raise
        deque(stream, maxlen=0)
        return result

    return gather_json(on_every_rank(keep_in_step))[0]


def served_weights(policy: nn.Module, export: Export, in_fp32: Collection[str] | None = None) -> Weights:
    """Yield what an engine loads: whole tensors on the policy's device, keyed and split as in its checkpoint.

    `export` is an `Export(stock_model(policy), dtype)` and `in_fp32` is `fp32_names(policy)`; both can serve for every
    push. Shards are gathered one entry at a time, so every rank must run the iterator to its end. A tensor may be the
    policy's own: do not change it.
    """
    in_fp32 = fp32_names(policy) if in_fp32 is None else in_fp32
    missing = {name for names in export.names_in.values() for name in names}

    def narrowed() -> Weights:
        merged = merged_weights(policy, export.dtype, in_fp32, narrowed=True)
        for name, weight in _without_ties(merged, export.skeleton.all_tied_weights_keys):
            missing.discard(name)
            yield name, weight
            del weight

    yield from export.converted(narrowed())
    if missing:
        raise ReplayError(f"The policy lacks {min(missing)}, which its config describes.")


def _without_ties(weights: Iterable[tuple[str, Tensor]], ties: Mapping[str, str]) -> Weights:
    """Leave out the keys of `ties`, and refuse one that differs from the tensor that it names."""
    first: dict[str, tuple[str, Tensor]] = {}
    for name, weight in weights:
        if (source := ties.get(name, name)) in ties.values():
            other, values = first.setdefault(source, (name, weight))
            if other != name and not torch.equal(weight, values):
                raise ReplayError(
                    f"The server holds {other} and {name} as one matrix, but training has made them differ. "
                    "Leave the head and the embedding out of the LoRA targets, or use sampler.kind=embedded."
                )
        if name not in ties:
            yield name, weight
        del weight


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
    policy: nn.Module, dtype: torch.dtype = torch.float32, in_fp32: Collection[str] = (), narrowed: bool = False
) -> Weights:
    """Yield the stock model's state dict, one whole tensor at a time, with adapters merged into copies.

    Merged matrices are rounded to values that `dtype` holds exactly, except those named by `in_fp32`. With
    `narrowed`, all other matrices come in `dtype`, and are cast before their shards are gathered. The policy is left as
    it was. If it is sharded, every rank must run the iterator to its end.
    """

    def walk(module: Any, prefix: str) -> Weights:
        module = unwrap(module)
        if merges := has_adapters(module):
            module = _gathered_copy(module)
        while has_adapters(module):  # adapters on fused experts nest
            module.merge()  # by PEFT's own rule for each kind of adapter
            module = module.base_layer
        for name, tensor in own_state(module):
            may_narrow = _may_narrow(prefix + name, tensor, in_fp32)
            if merges and may_narrow and isinstance(tensor, nn.Parameter):
                tensor = _rounded_without_bias(whole(tensor), dtype)
            yield prefix + name, whole(tensor.detach().to(dtype) if narrowed and may_narrow else tensor)
        for name, child in children(module).items():
            if child is not None:
                yield from walk(child, f"{prefix}{name}.")

    reshard(policy)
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
        draws = torch.where(other > nearest, draws, 1 - draws)  # so that a weight that rises is never served lower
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
            own_parameters(clone)[name] = nn.Parameter(whole(parameter).to(torch.float32, copy=True), False)
    for name, child in children(module).items():
        if child is not None:
            children(clone)[name] = _gathered_copy(child)
    return clone


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
