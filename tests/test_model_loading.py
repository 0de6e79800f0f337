import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Qwen3_5MoeConfig, Qwen3_5MoeForConditionalGeneration

from replay.errors import ReplayError
from replay.models.loading import fp32_names, load_config, load_model, load_tokenizer
from tests.families.catalog import FAMILIES, build
from tests.models import MOE_CONFIGS, randomise, skip_if_it_fails_in_bf16, tiny_model

IDS = torch.arange(5, 17)[None]
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias", "balancing_biases")
QUICK = ("minimax_m2", "laguna", "gpt_oss", "hunyuan_v1_moe", "longcat_flash")


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_a_bf16_load_keeps_the_fp32_names_unrounded_and_runs(family, tmp_path):
    skip_if_it_fails_in_bf16(family)
    saved = build(family)
    weights = saved.state_dict()
    biases = {name for name in weights if name.endswith(SELECTION_BIASES)}
    for name in biases:
        weights[name] += 16
        weights[name][..., 8:] = -1  # transformers resets the bias of Zaya's "skip" to this on every load
    saved.save_pretrained(tmp_path, save_original_format=False)
    multimodal = family not in MOE_CONFIGS or hasattr(saved.config, "vision_config")
    model = load_model(str(tmp_path), dtype=torch.bfloat16, multimodal=multimodal)
    kept = {name: tensor for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32}
    assert all(name in kept for name in weights if name.endswith("router.classifier.weight"))
    assert biases <= set(kept) == fp32_names(saved)
    assert all(torch.equal(tensor, weights[name]) for name, tensor in kept.items())
    assert model(input_ids=IDS, use_cache=False).logits.isfinite().all()


def test_fp32_names_are_the_stock_models_under_a_wrapper_and_on_the_meta_device():
    model = tiny_model("minimax_m2")
    expected = {name for name in model.state_dict() if name.endswith("e_score_correction_bias")}
    random_state = torch.get_rng_state()
    assert fp32_names(model) == expected != set()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.config.dtype != torch.bfloat16
    assert fp32_names(get_peft_model(model, LoraConfig(target_modules=["q_proj"])).to("meta")) == expected


@pytest.fixture(scope="module")
def wrapper_folder(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0], "partial_rotary_factor": 0.25}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = Qwen3_5MoeConfig(
        text_config=MOE_CONFIGS["qwen3_5_moe_text"] | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 2, "num_position_embeddings": 16},
    )
    model = Qwen3_5MoeForConditionalGeneration(config)
    randomise(model)
    folder = tmp_path_factory.mktemp("wrapper")
    model.save_pretrained(folder)
    return folder


def save_adapter(base, folder, **targets):
    """Returns the adapted model's logits."""
    settings = LoraConfig(r=2, lora_alpha=32, init_lora_weights=False, target_modules=["q_proj", "o_proj"], **targets)
    adapted = get_peft_model(base, settings).eval()
    adapted.save_pretrained(folder)
    return adapted(input_ids=IDS, use_cache=False).logits


@pytest.mark.parametrize("made_for", [AutoModelForCausalLM, Qwen3_5MoeForConditionalGeneration])
@pytest.mark.parametrize("multimodal", [False, True])
def test_an_adapter_is_applied_whether_it_was_made_for_the_wrapper_or_its_text_model(
    wrapper_folder, tmp_path, made_for, multimodal
):
    base = made_for.from_pretrained(wrapper_folder)
    unadapted = base(input_ids=IDS, use_cache=False).logits
    expected = save_adapter(base, tmp_path, target_parameters=["experts.down_proj"])
    model = load_model(str(tmp_path), dtype="auto", multimodal=multimodal)
    assert not torch.allclose(expected, unadapted, atol=1e-2)
    torch.testing.assert_close(model(input_ids=IDS, use_cache=False).logits, expected)


@pytest.fixture
def adapter(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    save_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("beside_its_base", [False, True])
@pytest.mark.parametrize("fault", ["renamed", "missing", "extra"])
def test_an_adapter_that_does_not_fit_tensor_for_tensor_is_refused(adapter, fault, beside_its_base):
    tensors = {name: each.clone() for name, each in load_file(adapter / "adapter_model.safetensors").items()}
    first = min(tensors)
    broken = {
        "renamed": {name.replace(".layers.", ".language_model.blocks."): each for name, each in tensors.items()},
        "missing": {name: each for name, each in tensors.items() if name != first},
        "extra": tensors | {first.replace(".0.", ".9."): tensors[first].clone()},
    }
    save_file(broken[fault], adapter / "adapter_model.safetensors")
    if beside_its_base:
        shutil.copytree(adapter.parent / "base", adapter, dirs_exist_ok=True)
    with pytest.raises(ReplayError, match="in only one of the adapter and the Qwen3MoeForCausalLM"):
        load_model(str(adapter), dtype="auto")


def test_an_adapter_has_its_bases_config_and_says_when_the_base_is_gone(adapter):
    assert load_config(str(adapter)).model_type == "qwen3_moe"
    assert load_tokenizer(str(adapter)) is None
    shutil.rmtree(adapter.parent / "base")
    with pytest.raises(ReplayError, match=r"no folder .*base, the base of the adapter"):
        load_model(str(adapter), dtype="auto")
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": None}))
    with pytest.raises(ReplayError, match="names no base"):
        load_model(str(adapter), dtype="auto")
