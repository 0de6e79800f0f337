"""Models of real shapes with random weights, built without the network.

A rehearsal makes them narrow and two layers deep. It keeps the vocabulary and the experts' number, so ids stay valid.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.timing import sized
from replay.precision import has_native_bf16

GRANITE = {
    "model_type": "granitemoe",
    "vocab_size": 49_155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 1 / 64,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "max_position_embeddings": 131_072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1.5e6},
    "router_aux_loss_coef": 0.0,
    "tie_word_embeddings": True,
}
QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
_TOY = {
    "hidden_size": 32,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
_SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def fast_dtype(device: torch.device | str) -> torch.dtype:
    """bf16 where the device has instructions for it, and otherwise fp32."""
    return torch.bfloat16 if has_native_bf16(device) else torch.float32


def granite_shaped(device: torch.device | str, dtype: torch.dtype | None = None, **changes: Any) -> Any:
    """Granite 3.1 1B-A400M's shape, in `fast_dtype` by default. `changes` are keys of its config."""
    return _random_model(GRANITE | changes, device, dtype)


def qwen_shaped(device: torch.device | str, dtype: torch.dtype | None = None, **changes: Any) -> Any:
    """Four of Qwen3-30B-A3B's 48 layers, which with the two tables are 3.1 B parameters."""
    return _random_model(QWEN | changes, device, dtype)


def _random_model(shape: dict[str, Any], device: torch.device | str, dtype: torch.dtype | None) -> Any:
    shrunk = {key: sized(size, _TOY.get(key, size)) for key, size in shape.items()}
    torch.manual_seed(0)
    with torch.device(device):
        config = AutoConfig.for_model(**_SPECIAL_TOKENS | shrunk)
        return AutoModelForCausalLM.from_config(config, dtype=dtype or fast_dtype(device)).eval()


@contextmanager
def saved(model: Any) -> Iterator[str]:
    """A temporary folder that holds the model, for a trainer to load."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model  # its memory is the trainer's now
        yield folder
