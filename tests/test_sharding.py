"""Families loaded in shards, against the stock model."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

import replay
from replay import ReplayError
from replay.models.export import Export
from replay.samplers.weights import served_weights
from tests.distributed import HAS_EXPERT_GROUPS, run_ranks
from tests.models import tiny_model
from tests.rollout_factory import gradients, sample_experiences
from trainers import load_config
from trainers.config.layout import Layout
from trainers.loading import load_trainable, plan_sharding
from trainers.parallel import average_gradients

CPU = torch.device("cpu")


def compare_with_stock(folder, experts, dtype=torch.float32, lora=0):
    """The largest error of a gradient, relative to the largest entry."""
    config = load_config(None, [f"model.name={folder}", "data.rollouts=none", f"model.lora.rank={lora}"])

    def load(sharding):
        torch.manual_seed(0)
        return load_trainable(config.model, dtype, None, sharding)

    stock, model = load(None), load(plan_sharding(config, Layout(2, experts, is_sharded=True), CPU))
    if not lora:
        served = dict(served_weights(model, Export(model, torch.float32)))
        torch.testing.assert_close(served, load_file(folder / "model.safetensors"), rtol=0, atol=0)

    batches = [replay.collate(each) for each in torch.load(folder / "samples.pt", weights_only=False)]
    first, second = (gradients(stock, replay.score(stock, batch).logprobs) for batch in batches)
    found = backward(model, batches[int(os.environ["RANK"])])
    assert {each.dtype for each in found.values()} == {torch.float32}
    assert all(each.dtype == torch.float32 for name, each in model.state_dict().items() if "correction_bias" in name)
    errors = [(found.get(name, 0) - (first[name] + second[name]) / 2).abs().max() for name in first]
    return float(max(errors) / max(each.abs().max() for each in first.values()))


def backward(model, batch):
    gradients(model, replay.score(model, batch).logprobs)
    average_gradients([each for each in model.parameters() if each.requires_grad and not isinstance(each, DTensor)])
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def compare_all(rank, cases):
    return [compare_with_stock(*case) for case in cases]


def save_with_samples(family, folder):
    model = tiny_model(family)
    model.save_pretrained(folder)
    samples = sample_experiences(model, group_size=2, lengths=(2, 3))
    torch.save([samples[:2], samples[2:]], folder / "samples.pt")


@pytest.mark.slow
def test_shards_hold_the_checkpoints_weights_and_give_the_stock_gradient(tmp_path):
    experts = 2 if HAS_EXPERT_GROUPS else 1
    cases = [
        ("granitemoe", experts, torch.float32, 0),
        ("qwen3_next", 1, torch.float32, 0),
        ("gpt2", 1, torch.float32, 0),
        ("deepseek_v3", 1, torch.bfloat16, 0),
        ("ernie4_5_moe", 1, torch.bfloat16, 2),
        ("ernie4_5_moe", experts, torch.bfloat16, 0),
    ]
    for family in {family for family, *_ in cases}:
        save_with_samples(family, tmp_path / family)
    for errors in run_ranks(compare_all, [(tmp_path / family, *others) for family, *others in cases]):
        assert all(error < 1e-6 for error in errors[:-1]), errors
        assert errors[-1] < 3e-2  # Experts that are sent their tokens round at other places.


def test_experts_that_are_separate_modules_are_not_trained_in_shards(tmp_path, monkeypatch):
    """Models with code of their own have those."""
    (model := tiny_model()).config.save_pretrained(tmp_path)
    model.model.layers[0].mlp.experts = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(8))
    monkeypatch.setattr("trainers.loading.build_skeleton", lambda *_: model)
    config = load_config(None, [f"model.name={tmp_path}", "data.rollouts=none"])
    with pytest.raises(ReplayError, match="each expert is a module of its own"):
        plan_sharding(config, Layout(2, is_sharded=True), CPU)


def test_a_checkpoint_that_slicing_would_scramble_is_refused_and_the_advice_works(tmp_path):
    model = tiny_model("param2moe")  # It stores the rows of q, k and v in one matrix.
    for name, original in [("fused", True), ("plain", False)]:
        model.save_pretrained(tmp_path / name, save_original_format=original)
    fused, plain = (load_config(None, [f"model.name={tmp_path / x}", "data.rollouts=none"]) for x in ("fused", "plain"))
    with pytest.raises(ReplayError, match=r"rearranges .*query_key_value.*save_original_format=False"):
        plan_sharding(fused, Layout(2, is_sharded=True), CPU)
    assert plan_sharding(plain, Layout(2, is_sharded=True), CPU) is not None
