"""A rank's share of the policy, copied to its host so that it can be written while training goes on.

Shards are stored in the safetensors layout of torch.distributed.checkpoint, which reads them back in any other
sharding. Its writers are not used: one pickles its index, and the other builds each file in memory first.
"""

import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import DefaultLoadPlanner, HuggingFaceStorageReader, LoadPlan
from torch.distributed.tensor import DTensor

from replay.distributed import own_share, rank
from replay.errors import ReplayError
from replay.models.export import Export
from replay.models.saving import write_tensors

# Writes from host copies alone, with no collective, and returns its files that are part of the checkpoint. All ranks
# end one stage before any begins the next.
Stage = Callable[[], list[Path]]


def stage_model(state: Mapping[str, Tensor], export: Export, folder: Path) -> list[Stage]:
    """Copy the weights. The ranks write their shards, and then each joins some of them into its share of the files."""
    files, scratch = list(export.names_in), folder.with_name("shards")
    own = {files[number]: export.names_in[files[number]] for number in own_share(len(files))}
    entries = {name: state[name] for names in export.names_in.values() for name in names}
    sharded = {name: each for name, each in entries.items() if isinstance(each, DTensor)}
    held = {name: _on_host(entries[name]) for names in own.values() for name in names if name not in sharded}
    write_shards = stage_shards(sharded, scratch)

    def write_scratch() -> list[Path]:
        write_shards()
        return []

    def write_files() -> list[Path]:
        for file, names in own.items():
            held.update(_joined(scratch, {name: sharded[name] for name in names if name in sharded}))
            taken = ((name, held.pop(name)) for name in names)
            write_tensors(dict(export.converted(taken)) | export.carried(file), folder / file)
        return [folder / file for file in own]

    def remove_scratch() -> list[Path]:
        if sharded and rank() == 0:
            shutil.rmtree(scratch)
        return []

    return [write_scratch, write_files, remove_scratch]


def _joined(folder: Path, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    whole = {name: torch.empty(each.shape, dtype=each.dtype, device="cpu") for name, each in like.items()}
    read_shards(folder, whole)
    return whole


def stage_adapters(model: Any, folder: Path) -> Stage:
    """Copy a PEFT model's adapters, of which every rank holds the same."""
    import peft

    trained = {name.replace("_orig_mod.", ""): each for name, each in model.named_parameters() if each.requires_grad}
    stored = peft.get_peft_model_state_dict(model, trained, save_embedding_layers=False) if rank() == 0 else {}
    return _writing({key: _on_host(each) for key, each in stored.items()}, folder / peft.utils.SAFETENSORS_WEIGHTS_NAME)


def stage_shards(tensors: Mapping[str, Tensor], folder: Path) -> Stage:
    """Copy this rank's shard of each sharded tensor, and its turn of the whole ones."""
    copies, places, turns = {}, {}, own_share(len(tensors))
    for number, (name, tensor) in enumerate(tensors.items()):
        if isinstance(tensor, DTensor):
            [chunk] = tensor.__create_chunk_list__()
            if math.prod(chunk.sizes):
                copies[name], places[name] = _on_host(tensor.to_local()), {"saved_offsets": chunk.offsets}
        elif number in turns:
            copies[name], places[name] = _on_host(tensor), {"saved_offsets": [0] * tensor.ndim}
    return _writing(copies, folder / f"{rank():05d}.safetensors", DCP_SHARDING_INFO=json.dumps(places))


def _writing(copies: dict[str, Tensor], file: Path, **metadata: str) -> Stage:
    def write() -> list[Path]:
        if not copies:
            return []
        write_tensors(copies, file, **metadata)
        copies.clear()
        return [file]

    return write


def read_shards(folder: Path, targets: dict[str, Tensor]) -> None:
    """Fill `targets`, each with only the part that it holds. This is `dcp.load`, without its collectives."""
    if not targets:
        return
    reader, planner = HuggingFaceStorageReader(str(folder)), DefaultLoadPlanner(flatten_state_dict=False)
    metadata = reader.read_metadata()
    for name, target in targets.items():  # The reader would leave a gap as it found it.
        chunks = getattr(metadata.state_dict_metadata.get(name), "chunks", ())
        if sum(math.prod(chunk.sizes) for chunk in chunks) != target.numel():
            raise ReplayError(f"{folder} holds only a part of {name}. All ranks must see the same output_dir.")
    planner.set_up_planner(targets, metadata)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    for item in planner.create_local_plan().items:  # One at a time, since a file's pages stay mapped until it closes.
        reader.read_data(LoadPlan([item]), planner).wait()


def read_moments(folder: Path, parameters: Mapping[str, nn.Parameter]) -> dict[str, dict[str, Tensor]]:
    """Each parameter's optimiser state, sharded as the parameter is now."""
    stored: dict[str, Any] = {}
    if folder.exists():
        stored = HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    state: dict[str, dict[str, Tensor]] = {}
    for label, found in stored.items():
        name, _, key = label.rpartition("/")
        empty = torch.empty_like(parameters[name]) if found.size else torch.empty((), dtype=found.properties.dtype)
        state.setdefault(name, {})[key] = empty
    read_shards(folder, {f"{name}/{key}": tensor for name in state for key, tensor in state[name].items()})
    return state


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
