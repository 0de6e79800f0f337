"""The loop's measures of speed, against counted operations, a published figure and a clock that the test turns."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import replay
from benchmarks.models import qwen_shaped
from replay.metrics import Metrics
from replay.samplers.embedded import EmbeddedSampler
from replay.step import MicroBatch
from tests.models import tiny_model
from tests.trainers.runs import rows, run
from trainers import load_config, loop
from trainers.checkpoint import Checkpoints
from trainers.data.sources import OnlineSource
from trainers.policy import Policy, Update
from trainers.sizing import throughput
from trainers.sizing.throughput import Operations, Throughput, peak_tflops


def sample(tokens, prompt_length=1, **fields):
    logprobs = [-1.0] * (len(tokens) - prompt_length)
    return replay.Experience(tokens=list(tokens), prompt_length=prompt_length, logprobs=logprobs, **fields)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_operations_are_those_that_torch_counts(is_frozen):
    model = tiny_model("qwen3_moe", num_hidden_layers=2).requires_grad_(not is_frozen)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    model.get_input_embeddings().requires_grad_(True)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(3, 23)[None]).logits.sum().backward()
    # Eager attention also computes the scores that it then masks: 190 of 400, each in 12 operations a dimension.
    masked = 190 * 12 * model.model.layers[0].self_attn.q_proj.out_features * 2
    expected = counter.get_total_flops() - masked
    assert Operations(model).of([sample(range(3, 24))], supports=True) == pytest.approx(expected, rel=1e-3)


def test_operations_agree_with_a_published_figure():
    """NeMo AutoModel gives 12,040 tokens a second as 277 TFLOP/s, for Qwen3-30B-A3B at a length of 4,096."""
    operations = Operations(qwen_shaped("meta", num_hidden_layers=48)).of([sample(range(4097))], supports=True)
    assert operations / 4096 * 12_040 == pytest.approx(277e12, rel=0.005)


def test_shared_prefixes_supports_and_windows_save_operations():
    model, tokens = tiny_model("mistral", sliding_window=None), range(3, 13)
    count, head = Operations(model).of, 6 * 9 * model.lm_head.weight.numel()
    plain, supported = sample(tokens), sample(tokens, support=replay.Support.from_rows([[n] for n in tokens[1:]]))
    assert count([plain, plain], True) == count([plain], True) + head
    assert count([supported], False) == count([plain], True) == count([supported], True) + head
    windowed = Operations(tiny_model("mistral", sliding_window=8)).of([plain], True)
    assert windowed == count([plain], True) - 12 * 32 * 2  # The ninth token no longer sees the first, in two layers.


def test_layers_may_differ_in_their_heads():
    models = [tiny_model("gemma4_text", global_head_dim=width) for width in (16, 32)]
    narrow, wide = (Operations(model).of([sample(range(3, 13))], True) for model in models)
    weights = [sum(each.numel() for each in model.model.layers.parameters() if each.ndim > 1) for model in models]
    # Only the last layer is global. Its two heads get 16 more dimensions, for each of 45 pairs of nine tokens.
    assert wide - narrow == 6 * 9 * (weights[1] - weights[0]) + 12 * 2 * 16 * 45


def test_a_peak_is_found_by_the_gpus_name():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000"]
    assert list(map(peak_tflops, names)) == [989, 756, 989, 312, None]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(throughput, "time", clock)
    return clock


def test_a_sequence_groups_tokens_count_once_and_each_layer_waits_for_its_busiest_rank(clock):
    model, batch = tiny_model(), replay.collate([sample(range(3, 13)), sample(range(20, 40))])
    meter = Throughput(load_config(None, ["parallel={experts: 2, sequence: 2}", "batch.epochs=3"]), model)
    meter._peak = 1e-3
    with meter.timing("learning"):
        clock.now += 5
    update = Update([MicroBatch(batch, torch.ones(2), is_filler=is_filler) for is_filler in (False, True)], None)
    counts = Metrics.table("routing/expert_counts", torch.tensor([[0, 0, 0, 0], [4, 2, 1, 1], [0, 0, 5, 3]]))
    report = meter.report([update], counts)
    assert report["time/tokens_per_gpu_second"] == 3 * 30 / 2 / 5
    assert report["time/mfu"] == pytest.approx(3 * Operations(model).of(batch.experiences, True) / 2 / 5 / 1e9)
    assert report["time/busiest_expert_rank"] == (6 + 8) / (4 + 4)


def test_the_loop_logs_where_its_time_went(shop, clock, tmp_path, monkeypatch):
    def takes(seconds, owner, name):
        stock = getattr(owner, name)

        def slowly(*arguments):
            clock.now += seconds
            return stock(*arguments)

        monkeypatch.setattr(owner, name, slowly)

    takes(1, Checkpoints, "start")
    takes(2, EmbeddedSampler, "push")
    takes(3, OnlineSource, "collect")
    takes(4, Policy, "learn")
    takes(10, loop, "plan_updates")
    run(tmp_path, *shop.online, "steps=2", "checkpoint.every=1", "batch.skip_idle=false")
    last = rows(tmp_path)[-1]
    shares = [last[f"time/{phase}_share"] for phase in ("saving", "pushing", "waiting", "learning")]
    assert shares == pytest.approx([1 / 20, 2 / 20, 3 / 20, 4 / 20])
    assert 4 * last["time/tokens_per_gpu_second"] > last["batch/tokens"] > 0
    assert last["time/tflops_per_gpu"] > 0 and 0.1 < last["time/peak_memory_gb"] < 100
    assert not last.keys() & {"time/mfu", "time/busiest_expert_rank"}
