import traceback
import warnings
from pathlib import Path

import pytest
import torch

import replay
from replay.scoring import tree_attention
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients, sample_experiences

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def batch():
    return replay.collate(sample_experiences(tiny_model("mixtral", seed=1)))


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("block", [3, 2048])
@pytest.mark.parametrize("layout", ["padded", "packed", "shared"])
def test_every_layout_equals_the_cpu_reference(monkeypatch, batch, layout, block, window):
    monkeypatch.setitem(tree_attention._BLOCK_TOKENS, "gpu", block)
    reference, model = (tiny_model("mixtral", sliding_window=window) for _ in range(2))
    expected, logprobs = dense_logprobs(reference, batch), replay.score(model.cuda(), batch, layout=layout).logprobs
    close = {"atol": 1e-4, "rtol": 1e-3, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(logprobs, expected, **close)
    torch.testing.assert_close(gradients(model, logprobs), gradients(reference, expected), **close)


def test_bf16_autocast_takes_the_fused_kernels(monkeypatch, batch):
    monkeypatch.setitem(tree_attention._BLOCK_TOKENS, "gpu", 3)
    model = tiny_model("mixtral").cuda()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        shared, padded = (replay.score(model, batch, layout=layout) for layout in ("shared", "padded"))
    torch.testing.assert_close(shared.logprobs, padded.logprobs, atol=0.05, rtol=0)
    assert shared.metrics["fallback/torch_kernels"] == 0


@pytest.mark.parametrize("block", [3, 2048])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_bf16_model_gives_the_cpus_gradients(monkeypatch, batch, reentrant, block):
    monkeypatch.setitem(tree_attention._BLOCK_TOKENS, "gpu", block)
    model = tiny_model("mixtral", dtype=torch.bfloat16).cuda().train()
    reference = tiny_model("mixtral", dtype=torch.bfloat16).float()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    scores = replay.score(model, batch)
    assert scores.layout == "shared"
    actual = gradients(model, scores.logprobs)
    for name, expected in gradients(reference, dense_logprobs(reference, batch)).items():
        assert (actual[name].cpu().float() - expected).norm() < 0.15 * expected.norm(), name


def test_no_code_of_ours_waits_for_the_device_in_a_micro_batch(batch):
    model, waits = tiny_model("mixtral", dtype=torch.bfloat16).cuda(), []

    def micro_batch():
        on_device = batch.to("cuda")
        advantages = on_device.rewards - 0.5
        logprobs = replay.score(model, on_device).logprobs
        replay.policy_loss(logprobs, on_device.sampler_logprobs, advantages, on_device.mask).loss.backward()

    def note_the_caller(message, *_):
        callers = [frame for frame in traceback.extract_stack()[:-1] if not frame.filename.endswith("warnings.py")]
        if "synchroniz" in str(message) and Path(replay.__file__).parent in Path(callers[-1].filename).parents:
            waits.append(f"{callers[-1].filename}:{callers[-1].lineno}")

    micro_batch()  # the first call checks the model and the kernels
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note_the_caller
        torch.cuda.set_sync_debug_mode("warn")
        try:
            micro_batch()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert waits == []
