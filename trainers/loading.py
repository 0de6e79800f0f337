"""Load a model and its tokenizer, and decide which of its parameters train."""

import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from replay.errors import ReplayError
from replay.models import loading
from replay.models.reading import frugal_reading
from replay.models.sharding import check_read_in_slices, sharded_loading
from replay.precision import compute_in, has_native_bf16
from replay.routing import UnsupportedRouter
from replay.routing.discovery import locate
from trainers.config.layout import Layout, check_layout, why_no_expert_groups
from trainers.config.schema import Config, ModelConfig

# Some families choose their experts in the block that also holds them.
_EXPERTS_IN_A_BLOCK = re.compile(r"experts?\b|shared")
# Apart from the routed experts, these would get no gradient: an indexer only picks positions, and towers see no text.
_NOT_ADAPTED = re.compile(r"\.(experts|indexer)\.|vision|visual|audio|projector|(^|\.)mtp")
# The fused kernels take these layers' matrices directly, and would skip an adapter.
_READ_BY_MAMBA_KERNELS = ("x_proj", "dt_proj", "out_proj")


class Sharding(NamedTuple):
    """Asks for a model that is sharded over all ranks."""

    experts: int
    device: torch.device


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    return getattr(torch, config.dtype)


def plan_sharding(config: Config, layout: Layout, device: torch.device, reference: bool = False) -> Sharding | None:
    """How the policy or its `reference` will be sharded. What cannot work is refused, and no weight is read."""
    name = str(config.loss.reference if reference else config.model.name)
    model_config = load_config(name, config.model)
    if reference and why_no_expert_groups(layout, model_config):  # It may be of another family, or dense.
        layout = layout._replace(experts=1)
    check_layout(layout, config, model_config, name)
    if not layout.is_sharded:
        return None
    skeleton = build_skeleton(model_config, config.model)
    check_read_in_slices(skeleton, loading.stored_tensors(name, _source(name, config.model)["revision"]), name)
    has_listed_experts = any(isinstance(getattr(each, "experts", None), nn.ModuleList) for each in skeleton.modules())
    if has_listed_experts and not (config.model.lora.rank or reference):
        raise ReplayError(
            f"{name} cannot train in shards: each expert is a module of its own, so ranks whose tokens skip one would "
            "add up different gradients. Set model.lora.rank, or use transformers' own class for this family."
        )
    if layout.experts > 1 and config.model.lora.rank and not reference:
        _require_bare_experts(skeleton, config.model)
    return Sharding(layout.experts, device)


def load_config(name: str, config: ModelConfig) -> Any:
    return loading.load_config(name, **_source(name, config))


def load_model(
    name: str, config: ModelConfig, dtype: torch.dtype, sharding: Sharding | None = None, trained: bool = False
) -> Any:
    """A model that computes in `dtype`. If all of it is `trained`, it is held in fp32."""
    held, source = torch.float32 if trained else dtype, _source(name, config)
    spread = sharded_loading(sharding.experts, dtype, sharding.device) if sharding else nullcontext()
    with frugal_reading(), spread as distributed:
        model = loading.load_model(
            name, dtype=held, attention=config.attention, distributed_config=distributed, **source
        )
    if held != dtype:
        loading.round_buffers(model, dtype)
    return model


def load_tokenizer(config: ModelConfig) -> Any | None:
    assert config.name is not None
    return loading.load_tokenizer(config.name, revision=config.revision, trust_remote_code=config.trust_remote_code)


def load_trainable(
    config: ModelConfig, dtype: torch.dtype, saved: Path | None, sharding: Sharding | None = None
) -> Any:
    """The policy, from a checkpoint's model folder if there is one. What trains is always fp32."""
    assert config.name is not None
    if loading.adapter_settings(config.name, config.revision) is not None:
        raise ReplayError(
            f"{config.name} holds adapters, and model.name takes a whole model. Resume the run that made them, or "
            "merge them with peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_unload() and save that."
        )
    if config.lora.rank:
        model = load_model(config.name, config, dtype, sharding)
    else:
        model = load_model(str(saved or config.name), config, dtype, sharding, trained=True)
    if config.gradient_checkpointing:
        # transformers has renamed it, and 5.17 has only the old name.
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})
    if config.lora.rank:
        model = loading.with_adapter(model, str(saved), trainable=True) if saved else with_new_adapters(model, config)
        if config.freeze_router and any(parameter.requires_grad for parameter in _router_parameters(model)):
            raise ReplayError("model.lora puts adapters on the routers, which model.freeze_router=true forbids.")
    elif config.freeze_router:
        for parameter in _router_parameters(model):
            parameter.requires_grad_(False)
    # Dropout and router jitter would be mismatch, so the model stays in eval mode. Only the layers that check
    # `training` before they recompute are told otherwise.
    model.eval()
    for module in model.modules():
        if config.gradient_checkpointing and hasattr(module, "gradient_checkpointing"):
            module.training = True
    if dtype != torch.float32 and config.lora.rank:
        compute_in(model, dtype, [each for each in model.parameters() if not each.requires_grad])
    elif dtype != torch.float32 and sharding is None:  # FSDP casts its shards as it gathers them.
        spared = loading.fp32_names(model)
        compute_in(model, dtype, [each for name, each in model.named_parameters() if name in spared])
    return model


def _source(name: str, config: ModelConfig) -> dict[str, Any]:
    return {"revision": config.revision if name == config.name else None, "trust_remote_code": config.trust_remote_code}


def build_skeleton(model_config: Any, config: ModelConfig, dtype: torch.dtype = torch.float32) -> Any:
    """The model on the meta device."""
    from transformers import AutoModelForCausalLM

    options = {"dtype": dtype, "trust_remote_code": config.trust_remote_code}
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return AutoModelForCausalLM.from_config(model_config, **options)
    except ValueError as error:
        raise ReplayError(f"Cannot load the model {model_config.name_or_path}: {error}") from None


def _require_bare_experts(skeleton: Any, config: ModelConfig) -> None:
    """The adapters are tried on an empty model, because PEFT takes some names of modules to mean fused experts."""
    with torch.device("meta"):
        adapted = with_new_adapters(skeleton, config)
    if any(".experts." in name for name, each in adapted.named_parameters() if each.requires_grad):
        raise ReplayError(
            "model.lora puts adapters on the routed experts, which cannot follow them to their ranks under "
            "parallel.experts. Use parallel.shard=true in its place, or leave the experts out of the targets."
        )


def _router_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    for site in locate(model).sites:
        for scope in site.scopes:
            yield from (each for name, each in scope.named_parameters() if not _EXPERTS_IN_A_BLOCK.match(name))


def with_new_adapters(model: Any, config: ModelConfig) -> Any:
    import peft

    lora = config.lora
    names = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))]
    targets = _default_targets(model) if lora.target_modules is None else lora.target_modules
    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
        target_parameters=lora.target_parameters or None,
        revision=config.revision,
        task_type="CAUSAL_LM",
    )
    try:
        adapted = peft.get_peft_model(model, settings)
    except ValueError as error:
        raise ReplayError(f"Cannot add adapters with these model.lora settings: {error}") from None
    # PEFT is content if one target matches. Its own lists are read, since it renames the targets of fused experts.
    final = adapted.active_peft_config
    for target in sorted({*(final.target_modules or ()), *(final.target_parameters or ())}):
        if not any(name.endswith(f".{target}") for name in names):
            raise ReplayError(f"model.lora names the target {target!r}, which {config.name} does not have.")
    if lora.target_modules is None:
        final.target_modules = set(targets)  # PEFT has shortened them, and would misread the short names on loading
    return adapted


def _default_targets(model: Any) -> list[str]:
    """The decoder layers' linear layers, without the routers, the routed experts and those that cannot learn.

    They are given by full name, because PEFT takes a bare `gate_proj`, even from a pattern, to mean fused experts too.
    """
    try:
        routers = set(map(id, _router_parameters(model)))
    except UnsupportedRouter:
        routers = set()
    return [
        f"{path}.{name}"
        for path, parent in model.named_modules()
        for name, layer in parent.named_children()
        if (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D")
        and "Grouped" not in type(layer).__name__  # block-diagonal, where an adapter would be dense
        and re.search(r"\.\d+\b", path)
        and id(layer.weight) not in routers
        and not _NOT_ADAPTED.search(f"{path}.{name}")
        and not (name in _READ_BY_MAMBA_KERNELS and re.search("Mamba|Mixer", type(parent).__name__))
    ]
