"""The trainer's default LoRA targets mean the same in every family, and work."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CONFIG_MAPPING

from replay.models.loading import load_model
from tests.families.catalog import FAMILIES, build
from tests.models import MOE_CONFIGS, tiny_model
from tests.routing.helpers import logits_of, loss_of, random_tokens
from tests.routing.remote_code import XverseBlock, model_with
from trainers import loading
from trainers.config.schema import ModelConfig

TOKENS = random_tokens()
QUICK = ("glm4_moe", "laguna", "nemotron_h")
DENSE = ("llama", "gpt2", "mamba")
NAMES = sorted({*FAMILIES.keys() & MOE_CONFIGS.keys(), *DENSE} & set(CONFIG_MAPPING.keys()))


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def settings(folder):
    return ModelConfig(name=str(folder), lora={"rank": 2}, freeze_router=True, gradient_checkpointing=False)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_default_adapters_spare_the_experts_and_all_learn_merge_and_resume(name, tmp_path):
    (tiny_model(name) if name in DENSE else build(name)).save_pretrained(tmp_path / "base", save_original_format=False)
    model = loading.load_trainable(settings(tmp_path / "base"), torch.float32, None)
    adapters = trained(model)
    assert adapters
    assert not [key for key in adapters if ".experts." in key or "lm_head" in key]
    with torch.no_grad():
        for parameter in adapters.values():
            parameter.normal_(std=0.03, generator=torch.Generator().manual_seed(0))
    # One of DeepSeek-V4's compressors has nothing to do before 128 tokens.
    loss_of(model, random_tokens(length=130) if name == "deepseek_v4" else TOKENS).backward()
    assert not [key for key, parameter in adapters.items() if parameter.grad is None]

    expected = logits_of(model, TOKENS)
    model.save_pretrained(tmp_path / "adapter")
    resumed = loading.load_trainable(settings(tmp_path / "base"), torch.float32, tmp_path / "adapter")
    torch.testing.assert_close(trained(resumed), adapters)
    for twin in (resumed, load_model(str(tmp_path / "adapter"), dtype=torch.float32), model.merge_and_unload()):
        torch.testing.assert_close(logits_of(twin, TOKENS), expected, rtol=1e-3, atol=1e-3)


def test_the_default_takes_attention_and_shared_experts_and_no_expert_of_a_list():
    targets = {
        name.partition(".0.")[2] for name in loading._default_targets(model_with(XverseBlock)) if ".layers.0." in name
    }
    assert targets == {*(f"self_attn.{x}_proj" for x in "qkvo"), "mlp.shared_experts.0", "mlp.shared_experts.2"}


def test_a_run_resumes_with_the_targets_that_it_saved(tmp_path):
    """Here the routed experts, which an earlier default reached in this family."""
    tiny_model("glm4_moe").save_pretrained(tmp_path / "base")
    earlier = get_peft_model(tiny_model("glm4_moe"), LoraConfig(r=2, target_modules=r".*\.(q|gate|up|down)_proj"))
    earlier.save_pretrained(tmp_path / "adapter")
    resumed = loading.load_trainable(settings(tmp_path / "base"), torch.float32, tmp_path / "adapter")
    assert any(".experts." in name for name in trained(resumed))
    torch.testing.assert_close(trained(resumed), trained(earlier))
