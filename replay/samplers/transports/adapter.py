"""LoRA adapters alone, loaded beside the servers' own weights with no pause."""

import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from replay.distributed import on_main_rank
from replay.errors import ReplayError
from replay.models.internals import children
from replay.models.saving import writing_weights
from replay.models.sharding import reshard
from replay.models.wrappers import has_adapters, is_peft_model, unwrap
from replay.samplers.config import SamplerConfig
from replay.samplers.engines.base import FIRST_LABEL, Server
from replay.samplers.fleet import Fleet
from replay.samplers.transports.base import Transport
from replay.samplers.weights import FREE_SPACE, whole

# Both engines adapt these in every family that has them. An engine may pass over another layer without a word.
_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


class Adapter(Transport):
    """Each version is an adapter of its own, so a sample under way stays on the one that it began with."""

    name = "adapter"

    def __init__(self, config: SamplerConfig, fleet: Fleet[Any], policy: nn.Module, output_dir: Path) -> None:
        super().__init__(config, fleet, policy, output_dir)
        self._in_use = config.max_staleness + 1 if config.schedule == "continuous" else 1
        self._loaded: deque[str] = deque()
        self._pushes = 0

    @classmethod
    def obstacle(cls, server: Server, policy: nn.Module) -> str | None:
        layers = dict(_adapted_layers(policy))
        if not layers or not _is_plain_lora(policy, layers):
            return f"The policy must train one plain LoRA adapter of one rank, on no layers but {', '.join(_TARGETS)}."
        (rank,), targets = _ranks(layers), _targets(layers)
        if server.adapter_rank < rank:
            return f"Start {server.name} with {server.adapter_flags}, for a rank of {rank}."
        if server.adapter_targets is not None and not {*targets} <= {*server.adapter_targets}:
            return f"Start {server.name} without --lora-target-modules, or with all of {' '.join(targets)}."
        if server.first_label != FIRST_LABEL:
            return f"Restart {server.name}: a run has replaced the weights that the adapters would be added to."
        return None

    def leave(self) -> None:
        while self._loaded:
            self._unload_oldest()

    def _push(self, policy: nn.Module, label: str) -> int:
        reshard(policy)
        layers, tensors = dict(_adapted_layers(policy)), {}
        for path, layer in layers.items():
            (name,) = layer.active_adapters
            tensors[f"base_model.model.{path}.lora_A.weight"] = whole(layer.lora_A[name].weight).cpu()
            # With the scale in the matrix, the engines need not know each of PEFT's rules for it.
            scaled = whole(layer.lora_B[name].weight).float() * layer.scaling[name]
            tensors[f"base_model.model.{path}.lora_B.weight"] = scaled.cpu()
        # A name and a path are never used twice, since the prefix cache would take the new adapter for the old.
        self._pushes += 1
        name = f"version-{label}-{self._run_id}-{self._pushes}"
        on_main_rank(lambda: self._load(name, layers, tensors))
        self.adapter = name
        return sum(tensor.nbytes for tensor in tensors.values())

    def _load(self, name: str, layers: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        folder, (rank,) = self._folder / name, _ranks(layers)
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "bias": "none"}
        with writing_weights(folder, FREE_SPACE):
            (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": _targets(layers)}))
            save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        body = {"lora_name": name, "lora_path": str(folder)}
        try:
            self._fleet.each(lambda server: server.call(server.adapter_paths[0], body, expect_json=False, once=True))
        except ReplayError as error:
            raise ReplayError(
                f"The adapter did not load. The server must be able to read {folder} (sampler.server.weights_dir) "
                f"and to adapt these layers; another sampler.server.transport merges them. {error}"
            ) from None
        self._loaded.append(name)
        while len(self._loaded) > self._in_use:
            self._unload_oldest()
        self.delete_files(keep=tuple(self._loaded))

    def _unload_oldest(self) -> None:
        servers = self._fleet.receiving
        self._fleet.tidy(servers, servers[0].adapter_paths[1], {"lora_name": self._loaded.popleft()})


def _adapted_layers(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """By their paths in the stock model."""
    if has_adapters(module := unwrap(module)):
        yield path, module
        return
    for name, child in children(module).items():
        if child is not None:
            yield from _adapted_layers(child, f"{path}.{name}" if path else name)


def _is_plain_lora(policy: nn.Module, layers: dict[str, Any]) -> bool:
    adapted = unwrap(policy, keep_peft=True)
    if not is_peft_model(adapted) or len(adapted.active_adapters) != 1:
        return False
    config = adapted.active_peft_config
    return (
        config.peft_type == "LORA"
        and config.init_lora_weights in (True, False, "gaussian")  # The others change the base weights.
        and not (config.lora_bias or config.modules_to_save or config.layer_replication)
        and all(".lora_" in name for name, parameter in policy.named_parameters() if parameter.requires_grad)
        and all(isinstance(layer.base_layer, nn.Linear) and not layer.lora_variant for layer in layers.values())
        and {*_targets(layers)} <= {*_TARGETS}
        and len(_ranks(layers)) == 1
    )


def _ranks(layers: dict[str, Any]) -> set[int]:
    return {layer.r.get(name, 0) for layer in layers.values() for name in layer.active_adapters}


def _targets(layers: dict[str, Any]) -> list[str]:
    return sorted({path.rpartition(".")[2] for path in layers})
