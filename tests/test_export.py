"""A model folder written a file at a time, against what `save_pretrained` writes."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from replay import ReplayError
from replay.models import export
from replay.models.export import Export
from replay.models.loading import load_model
from replay.samplers.weights import served_weights, write_checkpoint
from tests.models import tiny_model


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "mixtral", "gpt_oss", "param2moe", "gpt2"])
def test_many_small_files_hold_what_the_one_stock_file_does(tmp_path, monkeypatch, family):
    monkeypatch.setattr(export, "_MOST_BYTES", 5000)
    tiny_model(family).save_pretrained(tmp_path / "stock")
    model = load_model(str(tmp_path / "stock"), dtype=torch.float32)
    plan = Export(model, torch.float32)
    write_checkpoint(served_weights(model, plan), plan, tmp_path / "ours")

    files = {file.name: load_file(file) for file in (tmp_path / "ours").glob("*.safetensors")}
    index = json.loads((tmp_path / "ours/model.safetensors.index.json").read_text())["weight_map"]
    assert len(files) > 5 and index == {key: name for name, tensors in files.items() for key in tensors}
    stored = {key: files[name][key] for key, name in index.items()}
    torch.testing.assert_close(stored, load_file(tmp_path / "stock/model.safetensors"), rtol=0, atol=0)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_entry_is_converted_before_the_next_is_read():
    model, read = tiny_model(), []
    entries = (read.append(name) or (name, tensor) for name, tensor in model.state_dict().items())
    came_after = {key: read[-1] for key, _ in Export(model, torch.float32).converted(entries)}
    assert came_after["model.layers.0.mlp.experts.7.up_proj.weight"] == "model.layers.0.mlp.experts.gate_up_proj"


def test_served_matrices_are_narrowed_and_routing_biases_are_not():
    model = tiny_model("deepseek_v3")
    dtypes = {key: each.dtype for key, each in served_weights(model, Export(model, torch.bfloat16))}
    assert dtypes["model.layers.1.mlp.experts.0.up_proj.weight"] == torch.bfloat16
    assert dtypes["model.layers.1.mlp.gate.e_score_correction_bias"] == torch.float32


@pytest.mark.parametrize(("layers", "message"), [(2, "layers.2.* has no match"), (4, "lacks model.layers.3")])
def test_a_model_that_differs_from_its_config_is_refused(layers, message):
    model = tiny_model()
    model.config.num_hidden_layers = layers
    with pytest.raises(ReplayError, match=message):
        dict(served_weights(model, Export(model, torch.float32)))
