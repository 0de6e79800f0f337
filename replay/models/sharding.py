"""Loading a model so that each rank reads and holds only its share. transformers and FSDP2 do the sharding."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from replay.distributed import world_size
from replay.errors import ReplayError
from replay.models.internals import (
    children,
    hush_gathering_advice,
    in_checkpoint_layout,
    loading_steps,
    steered_sharding,
)
from replay.models.loading import fp32_names
from replay.models.wrappers import layers_of


@contextmanager
def sharded_loading(experts: int, dtype: torch.dtype, device: torch.device) -> Iterator[Any]:
    """A collective. Gives the `distributed_config` for a `from_pretrained` inside the block.

    The model is sharded over all ranks, and each run of `experts` ranks divides the experts. It computes in `dtype`
    and sums gradients in fp32. Its `fp32_names` stay whole on every rank, since FSDP would round them, so the caller
    has to average their gradients.
    """
    from transformers.distributed import DistributedConfig

    ties: list[tuple[nn.Module, str, str]] = []

    def plan(model: Any) -> dict[str, str]:
        # FSDP must see a tie now. Otherwise it pads an uneven shard once for each name, and one copy never learns.
        model.tie_weights()
        ties.extend((model, *names) for names in model.all_tied_weights_keys.items())
        return _units(model)

    def options(model: nn.Module) -> dict[str, Any]:
        spared = fp32_names(model)
        whole = {
            each
            for name, each in model.named_parameters()
            if (name in spared or each.ndim == 0) and not isinstance(each, DTensor)
        }
        # Casting the inputs would round what a family keeps in fp32 between layers, such as OLMo's rotations.
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        return {"mp_policy": policy, "ignored_params": whole}

    hush_gathering_advice()
    with steered_sharding(plan, options, device):
        yield DistributedConfig(fsdp_size=world_size(), **({"ep_size": experts} if experts > 1 else {}))
    for model, name, source in ties:
        if model.get_parameter(name) is not model.get_parameter(source):
            raise ReplayError(
                f"The model's config ties {name} to {source}, but its checkpoint holds two different tensors. "
                "Set tie_word_embeddings to false in its config.json."
            )


def _units(model: nn.Module) -> dict[str, str]:
    """Each layer is gathered on its own, and the rest with the root.

    transformers' own plan misses the layers of a family that calls them something else. It also makes a unit of the
    head, which an adapter would then wrap from outside, where `score` cannot reach its weights.
    """
    layers = {layer for layer in layers_of(model) if children(layer)}
    paths = (path for path, module in model.named_modules() if module in layers)
    return {re.sub(r"\.\d+(?=\.|$)", ".*", path): "free_full_weight" for path in paths}


def check_read_in_slices(model: nn.Module, stored: Collection[str], name: str) -> None:
    """Refuse a checkpoint that a sharded load would scramble. `model` may be on the meta device.

    transformers cuts a rank's rows from each `stored` tensor, and only then fuses, splits or transposes it. If that
    moves rows, the pieces have the right shapes and the wrong values. Without `stored`, the family's usual keys count.
    """
    for key, steps in loading_steps(model, stored or in_checkpoint_layout(model, model.state_dict())).items():
        for step in steps or ():
            kind, axes = type(step).__name__, [getattr(step, axis, None) for axis in ("dim", "dim0", "dim1")]
            keeps_rows = kind in ("Chunk", "Concatenate", "Interleave", "Split", "Transpose") and 0 not in axes
            if kind != "MergeModulelist" and (not keeps_rows or getattr(step, "check_dims", False)):
                raise ReplayError(
                    f"{name} cannot be read in shards, since transformers rearranges {key} ({kind}) as it loads. "
                    "Load the model once, save it with save_pretrained(FOLDER, save_original_format=False), and "
                    "train from that folder."
                )


def reshard(model: nn.Module) -> None:
    """Show the shards again. After a pass without backward, FSDP may still show gathered, low-precision copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
