import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import replay
from benchmarks.timing import sized
from replay.scoring import attention
from replay.scoring.layouts import pack_shared
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients, sample_experiences
from tests.scoring.test_kernels import attention_by_sequence, flash_calls  # noqa: F401

pytestmark = pytest.mark.gpu
DEVICE_KIND = sized("gpu", "cpu")


@pytest.fixture(scope="module")
def batch():
    return replay.collate(sample_experiences(tiny_model("mixtral", seed=1)))


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("block", [3, 2048])
@pytest.mark.parametrize("layout", ["padded", "packed", "shared"])
def test_every_layout_equals_the_cpu_reference(monkeypatch, batch, layout, block, window, device):
    monkeypatch.setitem(attention._BLOCK_TOKENS, DEVICE_KIND, block)
    reference, model = (tiny_model("mixtral", sliding_window=window) for _ in range(2))
    expected = dense_logprobs(reference, batch)
    logprobs = replay.score(model.to(device), batch, layout=layout).logprobs
    close = {"atol": 1e-4, "rtol": 1e-3, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(logprobs, expected, **close)
    torch.testing.assert_close(gradients(model, logprobs), gradients(reference, expected), **close)


@pytest.mark.parametrize("window", [None, sized(100, 10)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "value_width"), [(16, 8, 64, 64), (32, 4, 128, 128), (4, 4, 192, 128)]
)
def test_one_flash_call_equals_float64_attention(
    request, monkeypatch, heads, key_heads, width, value_width, dtype, window, device
):
    if device.type == "cpu":
        request.getfixturevalue("flash_calls")
        monkeypatch.setattr(attention, "_FLASH_DTYPES", (dtype,))
    prompt, lengths = sized((300, [1, 700, 40, 129]), (30, [1, 70, 4, 13]))
    pack = pack_shared([np.repeat([row // 4, 2 + row], [prompt, length]) for row, length in enumerate(lengths * 2)])
    shapes = [(heads, len(pack), width), (key_heads, len(pack), width), (key_heads, len(pack), value_width)]
    states = [torch.randn(1, *shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    tree = attention.TreeAttention(pack, window, device)
    monkeypatch.setattr(tree, "in_blocks", lambda *_, **__: pytest.fail("Flash was not used"))
    attended, exact = tree.attend(*states, enable_gqa=True), attention_by_sequence(pack, window, *states)
    upstream = torch.randn_like(attended)
    results = ([each, *torch.autograd.grad(each, states, upstream.to(each))] for each in (attended, exact))
    for actual, expected in zip(*results, strict=True):
        assert (actual.double() - expected).norm() < 2 * torch.finfo(dtype).eps * expected.double().norm()


def assert_near_the_cpu(model, reference, batch, layout):
    scores = replay.score(model, batch)
    assert scores.layout == layout
    actual = gradients(model, scores.logprobs)
    for name, expected in gradients(reference, dense_logprobs(reference, batch)).items():
        assert (actual[name].cpu().float() - expected).norm() < 0.15 * expected.norm(), name


def test_a_checkpointed_flash_attention_model_shares_prefixes(batch):
    pytest.importorskip("flash_attn")
    model = tiny_model("mixtral", dtype=torch.bfloat16).cuda().train()
    model.set_attn_implementation("flash_attention_2")
    model.gradient_checkpointing_enable()
    assert_near_the_cpu(model, tiny_model("mixtral", dtype=torch.bfloat16).float(), batch, "shared")


def test_qwen3_next_packs_with_its_kernels():
    pytest.importorskip("fla")
    pytest.importorskip("causal_conv1d")
    model = tiny_model("qwen3_next", dtype=torch.bfloat16).cuda()
    batch = replay.collate(
        sample_experiences(tiny_model("qwen3_moe", num_hidden_layers=model.config.num_hidden_layers))
    )
    packed, padded = (replay.score(model, batch, layout=layout) for layout in ("packed", "padded"))
    torch.testing.assert_close(packed.logprobs, padded.logprobs, atol=0.05, rtol=0)


def test_bf16_autocast_takes_the_fused_kernels(monkeypatch, batch, device):
    monkeypatch.setitem(attention._BLOCK_TOKENS, DEVICE_KIND, 3)
    model = tiny_model("mixtral").to(device)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        shared, padded = (replay.score(model, batch, layout=layout) for layout in ("shared", "padded"))
    torch.testing.assert_close(shared.logprobs, padded.logprobs, atol=0.05, rtol=0)
    assert shared.metrics["fallback/torch_kernels"] == 0


@pytest.mark.parametrize("block", [3, 2048])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_bf16_model_gives_the_cpus_gradients(monkeypatch, batch, reentrant, block, device):
    monkeypatch.setitem(attention._BLOCK_TOKENS, DEVICE_KIND, block)
    model = tiny_model("mixtral", dtype=torch.bfloat16).to(device).train()
    reference = tiny_model("mixtral", dtype=torch.bfloat16).float()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near_the_cpu(model, reference, batch, "shared")


def test_no_code_of_ours_waits_for_the_device_in_a_micro_batch(batch, device, on_waiting):
    model, waits = tiny_model("mixtral", dtype=torch.bfloat16).to(device), []

    def micro_batch():
        on_device = batch.to(device)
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
        with on_waiting("warn"):
            micro_batch()
    assert waits == []
