"""Tiny random-weight transformers models."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from replay.models.loading import fp32_names

ON_5_17 = transformers.__version__.startswith("5.17.")
DATA = Path(__file__).parent / "data"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_ROLLOUTS = Path(__file__).parents[1] / "data" / "granite_rollouts.jsonl.xz"
MOE_CONFIGS = json.loads((DATA / "tiny_moe_configs.json").read_text())
DENSE_CONFIG = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(family="qwen3_moe", *, dtype=torch.float32, seed=0, **overrides):
    """A causal LM in eval mode. A family that is not a known MoE is built as a dense model."""
    if family in MOE_CONFIGS and family not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    config = AutoConfig.for_model(family, **{**MOE_CONFIGS.get(family, DENSE_CONFIG), **overrides})
    # grouped_mm has no float64 kernel.
    options = {"experts_implementation": "eager"} if dtype == torch.float64 and family in MOE_CONFIGS else {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, **options)
        randomise(model)
    return model.to(dtype).eval()


@torch.no_grad()
def randomise(model):
    """Default weights are so small, or so uniform, that a wrong route, bias or scale would change nothing."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, torch.nn.Parameter) and tensor.ndim >= 2:
            tensor.normal_(std=0.15)
        elif tensor.is_floating_point() and ("bias" in name or "per_expert_scale" in name):
            tensor.add_(0.1 * torch.randn_like(tensor))


def skip_if_it_fails_in_bf16(family):
    if ON_5_17 and family == "deepseek_v4":
        pytest.skip("the stock model, loaded in bf16, hands its norms' fp32 output to bf16 layers")


def restore_fp32_modules(model):
    """`from_pretrained` keeps some weights in fp32, and their modules count on it."""
    kept = fp32_names(model)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key in kept:
            tensor.data = tensor.data.float()
