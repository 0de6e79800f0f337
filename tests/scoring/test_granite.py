"""The real model on the real rollouts: each replay removes mismatch."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import replay
from replay.precision import emulated_half_matmuls
from tests.models import GRANITE, GRANITE_ROLLOUTS


@pytest.mark.real_model
def test_each_replay_removes_mismatch():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).to(device)
    batch = replay.collate(replay.load(GRANITE_ROLLOUTS)).to(device)
    k1, k3 = {}, {}
    for name in ("neither", "support", "routes", "both"):
        with torch.no_grad(), emulated_half_matmuls(device):
            scores = replay.score(model, batch, routes=name in ("routes", "both"), support=name in ("support", "both"))
        log_ratio = (scores.logprobs - batch.sampler_logprobs)[batch.mask].double()
        k1[name], k3[name] = -log_ratio.mean().item(), (log_ratio.expm1() - log_ratio).mean().item()
        print(f"{name:8} k1 {k1[name]:.4f}  k3 {k3[name]:.2e}  mean ratio {log_ratio.exp().mean():.4f}")

    assert scores.layout == "shared"
    assert batch.mask.sum() == 2761
    assert abs(k1["both"]) < 0.003
    assert k3["both"] <= 1.2e-3
    assert k1["neither"] == pytest.approx(0.026, abs=0.003)
    assert k3["neither"] == pytest.approx(3e-3, abs=7e-4)
    # The support removes the bias, and the routes remove noise.
    assert max(k1["both"], k1["support"]) < min(k1["routes"], k1["neither"]) / 3
    assert k3["both"] < k3["routes"] < k3["neither"]
    assert k3["both"] < k3["support"] < k3["neither"]
