"""Load a model and its tokenizer, and decide which of its parameters train."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from replay.errors import ReplayError
from replay.models import loading
from replay.precision import has_native_bf16
from replay.routing import UnsupportedRouter
from replay.routing.discovery import locate
from trainers.config.schema import ModelConfig

# Some families choose their experts in the block that also holds them.
_EXPERTS_IN_A_BLOCK = re.compile(r"experts?\b|shared")


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    if config.dtype == "auto":
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    return getattr(torch, config.dtype)


def load_model(name: str, config: ModelConfig, dtype: torch.dtype) -> Any:
    return loading.load_model(
        name,
        dtype=dtype,
        revision=config.revision if name == config.name else None,
        attention=config.attention,
        trust_remote_code=config.trust_remote_code,
    )


def load_tokenizer(config: ModelConfig) -> Any | None:
    assert config.name is not None
    return loading.load_tokenizer(config.name, revision=config.revision, trust_remote_code=config.trust_remote_code)


def load_trainable(config: ModelConfig, dtype: torch.dtype, saved: Path | None) -> Any:
    """The policy, from a checkpoint's model folder if there is one. What trains is always fp32."""
    assert config.name is not None
    if loading.adapter_settings(config.name, config.revision) is not None:
        raise ReplayError(
            f"{config.name} holds adapters, and model.name takes a whole model. Resume the run that made them, or "
            "merge them with peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER).merge_and_unload() and save that."
        )
    if config.lora.rank:
        model = load_model(config.name, config, dtype)
    else:
        model = load_model(str(saved or config.name), config, torch.float32)
    if config.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if config.lora.rank:
        model = _add_adapters(model, config, saved)
    elif config.freeze_router:
        for parameter in _router_parameters(model):
            parameter.requires_grad_(False)
    # Dropout and router jitter would be mismatch, so the model stays in eval mode. Only the layers that check
    # `training` before they recompute are told otherwise.
    model.eval()
    for module in model.modules():
        if config.gradient_checkpointing and hasattr(module, "gradient_checkpointing"):
            module.training = True
    return model


def _router_parameters(model: nn.Module) -> Iterator[nn.Parameter]:
    for site in locate(model).sites:
        for scope in site.scopes:
            yield from (each for name, each in scope.named_parameters() if not _EXPERTS_IN_A_BLOCK.match(name))


def _add_adapters(model: Any, config: ModelConfig, saved: Path | None) -> Any:
    import peft

    if saved is not None:
        adapted = peft.PeftModel.from_pretrained(model, str(saved), is_trainable=True)
    else:
        lora = config.lora
        names = [f".{name}" for name, _ in (*model.named_modules(), *model.named_parameters(remove_duplicate=False))]
        settings = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=_linear_layers(model) if lora.target_modules is None else lora.target_modules,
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
        modules = () if isinstance(final.target_modules, str) else final.target_modules or ()
        for target in sorted({*modules, *(final.target_parameters or ())}):
            if not any(name.endswith(f".{target}") for name in names):
                raise ReplayError(f"model.lora names the target {target!r}, which {config.name} does not have.")
    if config.freeze_router and any(parameter.requires_grad for parameter in _router_parameters(adapted)):
        raise ReplayError("model.lora puts adapters on the routers, which model.freeze_router=true forbids.")
    return adapted


def _linear_layers(model: Any) -> str:
    """A pattern for PEFT. It would take a list's `gate_proj` to mean the fused experts as well."""
    try:
        spared = set(map(id, _router_parameters(model)))
    except UnsupportedRouter:
        spared = set()
    names = {
        re.sub(r"\\\.\d+(?=\\\.)", r"\\.\\d+", re.escape(name))
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not model.get_output_embeddings()
        and id(module.weight) not in spared
    }
    return "|".join(sorted(names))
