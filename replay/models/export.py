"""A model's weights as its checkpoint names and splits them, converted and written a piece at a time."""

import copy
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from replay.distributed import world_size
from replay.errors import ReplayError
from replay.models.internals import copy_checkpoint_layout, from_config, in_checkpoint_layout, loading_steps
from replay.models.loading import checkpoint_file, stored_tensors
from replay.models.wrappers import own_class

# A file is in memory while it is written, so it gets only a part of a rank's share of the model.
_FILES_A_SHARE = 4
_FEWEST_BYTES, _MOST_BYTES = 2**23, 5 * 10**9


class Export:
    """The plan of an ordinary model folder, whose files can be written in any order, by any rank or thread.

    An entry of the state dict has a *name*. It is stored under one or more *keys*, as in the checkpoint that `model`
    was loaded from, which is what engines read.

    Args:
        model: A stock model, which may be sharded or hold adapters. Its weights are not read.
        tied: Names that repeat another entry, and are not stored. By default, those that the config ties.
        source: A checkpoint's name and revision. Its tensors that transformers does not load are carried over.

    Attributes:
        names_in: The entries that each file is made from.
        keys_in: The keys that each file holds.
    """

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        tied: Collection[str] | None = None,
        source: tuple[str, str | None] | None = None,
    ) -> None:
        self.dtype = dtype
        self.skeleton = skeleton = empty_copy(model, dtype, torch.device("meta"))
        self._generation_config = model.generation_config
        copy_checkpoint_layout(model, skeleton)
        tied = skeleton.all_tied_weights_keys if tied is None else tied
        state = {name: tensor for name, tensor in skeleton.state_dict().items() if name not in tied}
        stored = in_checkpoint_layout(skeleton, state)
        self._total_bytes = sum(tensor.nbytes for tensor in stored.values())
        groups = dict(_fused_groups(skeleton, state, stored))
        self._group_of = {name: names for names in groups for name in names}

        limit = min(max(self._total_bytes // world_size() // _FILES_A_SHARE, _FEWEST_BYTES), _MOST_BYTES)
        parts: list[tuple[list[str], list[str]]] = []
        room = -1
        for names, keys in groups.items():
            if (size := sum(state[name].nbytes for name in names)) > room:
                parts.append(([], []))
                room = limit
            parts[-1][0].extend(names)
            parts[-1][1].extend(keys)
            room -= size
        carried = _unloaded(skeleton, stored, *source) if source else {}
        parts += [([], keys) for keys in carried.values()]
        files = [f"model-{number + 1:05d}-of-{len(parts):05d}.safetensors" for number in range(len(parts))]
        files = files if len(files) > 1 else ["model.safetensors"]
        self.names_in = {file: names for file, (names, _) in zip(files, parts, strict=True)}
        self.keys_in = {file: keys for file, (_, keys) in zip(files, parts, strict=True)}
        self._sources = dict(zip(files[len(files) - len(carried) :], carried, strict=True))

    def converted(self, entries: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Turn named entries into keyed tensors, holding only those that wait for another to be fused with."""
        held: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in entries:
            if (group := self._group_of.get(name)) is None:
                raise ReplayError(f"The policy's {name} has no match in the model that its config describes.")
            held[group][name] = tensor
            del tensor  # before the next is gathered
            if len(held[group]) == len(group):
                yield from in_checkpoint_layout(self.skeleton, held.pop(group)).items()

    def carried(self, file: str) -> dict[str, Tensor]:
        """The tensors that `file` takes from the source, mapped from the disk."""
        if file not in self._sources:
            return {}
        with safe_open(self._sources[file], framework="pt") as opened:
            return {key: opened.get_tensor(key) for key in self.keys_in[file]}

    def write_config(self, folder: Path) -> None:
        """Write everything but the tensors. Call it on rank 0."""
        from transformers.utils.logging import set_tqdm_hook

        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
        try:
            self.skeleton.save_pretrained(folder, state_dict={})
        finally:
            set_tqdm_hook(hook)
        # Its own `save_pretrained` refuses settings that many published models have.
        self._generation_config.to_json_file(folder / "generation_config.json")
        if len(self.keys_in) > 1:
            files = {key: file for file, keys in self.keys_in.items() for key in keys}
            index = {"metadata": {"total_size": self._total_bytes}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _fused_groups(
    model: Any, state: dict[str, Tensor], stored: dict[str, Tensor]
) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    """The shortest runs of `state` that become whole tensors of `stored`, each with their keys."""
    run: dict[str, Tensor] = {}
    for name, tensor in state.items():
        run[name] = tensor
        try:
            converted = in_checkpoint_layout(model, run)
        except (LookupError, ValueError):  # A piece is still to come.
            continue
        if all(key in stored and stored[key].shape == each.shape for key, each in converted.items()):
            yield tuple(run), list(converted)
            run = {}
    if run:
        yield tuple(run), list(in_checkpoint_layout(model, run))


def _unloaded(model: Any, written: Collection[str], name: str, revision: str | None) -> dict[Path, list[str]]:
    """The tensors of a checkpoint that `model` has no place for, such as multi-token prediction layers, by file."""
    files = stored_tensors(name, revision)
    keys = {key for key, steps in loading_steps(model, files).items() if steps is None and key not in written}
    found = {}
    for file in sorted({files[key] for key in keys}):
        with safe_open(path := checkpoint_file(name, file, revision), framework="pt") as opened:
            if held := sorted(key for key in opened.keys() if key in keys and files[key] == file):  # noqa: SIM118
                found[path] = held  # An index may list more than there is.
    return found


def empty_copy(model: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Build a stock model of the same architecture, neither sharded nor initialised."""
    from transformers.initialization import no_init_weights

    config = copy.deepcopy(model.config)
    vars(config).pop("distributed_config", None)  # It would make a collective of `save_pretrained`.
    # Some layers draw numbers even so, and the trainer's random state must not depend on its copies.
    with device, no_init_weights(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        empty = from_config(own_class(model), config, dtype)
    empty.tie_weights()
    return empty.eval().requires_grad_(False)
