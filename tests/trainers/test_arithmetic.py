"""What a step really computes: the dtype of its products and sums, and the size of its forward passes."""

import os
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replay
from replay import precision, step
from replay.scoring import head
from tests.distributed import run_ranks
from tests.trainers.runs import ONE_SGD_STEP, Workshop, assert_same_weights, rows, run, weights
from trainers.policy import Policy

PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm", "_scaled_dot_product_flash_attention_for_cpu"}
HALF = (*ONE_SGD_STEP, "model.dtype=bfloat16", "check.samples=0", "batch.micro_tokens=40", "replay.layout=padded")


def in_head():
    return any("replay.logprobs" in frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))


class Dtypes(TorchDispatchMode):
    """On a CPU the head's kernels widen their operands exactly, so there the operands' dtypes are recorded."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor) and each.is_floating_point()]
        is_rope = name == "bmm" and tensors[0].shape[-1] == 1  # positions times frequencies, fp32 in every model
        if name in PRODUCTS and not is_rope and not in_head():
            self.seen[name, tensors[-1].dtype if name == "mm" else tensors[1].dtype] += 1
        elif "reduce_scatter" in name and tensors:
            self.seen["sum over ranks", tensors[0].dtype] += 1
        return func(*args, **(kwargs or {}))


def dtypes_of_a_step(folder, *settings):
    recorder, linear_logprobs = Dtypes(), head.linear_logprobs

    @contextmanager
    def recording(device):
        with precision.emulated_half_matmuls(device), recorder:
            yield

    def recorded_head(hidden, weight, *args, **options):
        recorder.seen.update([("head", hidden.dtype), ("head", weight.dtype)])
        return linear_logprobs(hidden, weight, *args, **options)

    def only_when_learning(self, *args):
        with recording("cpu"), mock.patch.object(head, "linear_logprobs", recorded_head):
            return learn(self, *args)

    learn = Policy.learn
    with (
        mock.patch.object(Policy, "learn", only_when_learning),
        mock.patch("trainers.policy.emulated_half_matmuls", lambda device: nullcontext()),
    ):
        run(folder, *settings)
    return set(recorder.seen)


def assert_all_half(seen):
    assert {name for name, _ in seen} >= {"mm", "_grouped_mm", "head"}
    assert {(name, dtype) for name, dtype in seen if dtype != torch.bfloat16} <= {("sum over ranks", torch.float32)}


@pytest.mark.parametrize("setting", ["model.lora.rank=0", "model.lora.rank=4", "model.gradient_checkpointing=true"])
def test_every_product_of_a_bf16_step_is_in_bf16(shop, tmp_path, setting):
    assert_all_half(dtypes_of_a_step(tmp_path, *shop.recorded, *HALF, setting))
    assert {tensor.dtype for tensor in weights(tmp_path).values()} == {torch.float32}
    assert rows(tmp_path)[0]["train/grad_norm"] > 0.01


def test_activation_checkpointing_changes_no_bit_of_a_bf16_step(shop, tmp_path):
    for checkpointing in ("true", "false"):
        run(tmp_path / checkpointing, *shop.recorded, *HALF, f"model.gradient_checkpointing={checkpointing}")
    assert_same_weights(tmp_path / "true", tmp_path / "false")


def on_two_ranks(_, folder, settings):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    replicated = dtypes_of_a_step(folder / "ddp", *settings)
    return replicated, dtypes_of_a_step(folder / "fsdp", *settings, "parallel.shard=true")


def test_ranks_compute_in_bf16_and_sum_gradients_in_fp32(shop, tmp_path):
    # With one sequence a micro-batch, every launch rounds the same products, so only the sums could differ.
    settings = (*shop.recorded, *HALF, "batch.micro_tokens=1")
    replicated, split = run_ranks(on_two_ranks, tmp_path, settings)[0]
    assert_all_half(replicated)
    assert_all_half(split)
    run(tmp_path / "alone", *settings)
    for launch in ("ddp", "fsdp"):
        torch.testing.assert_close(weights(tmp_path / launch), weights(tmp_path / "alone"), rtol=0, atol=1e-6)


def test_a_run_keeps_cudnn_from_planning_attention(shop, tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    run(tmp_path, *shop.recorded, *ONE_SGD_STEP)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("family", "layout"), [("qwen3_moe", "padded"), ("qwen3_moe", "auto"), ("jamba", "auto")])
@pytest.mark.filterwarnings("ignore::replay.ReplayWarning")
def test_micro_tokens_bounds_the_slots_that_the_model_computes(tmp_path, family, layout):
    shop, slots = Workshop(tmp_path, family), []
    long = replay.Experience(
        tokens=[5] * 50, prompt_length=49, logprobs=[-4.0], sampling=replay.Sampling(), reward=1.0, group=0
    )

    def counting(model, batch, **options):
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: slots.append(ids[0].numel())):
            return replay.score(model, batch, **options)

    settings = shop.with_rollouts(tmp_path / "uneven.parquet", [long, *shop.experiences])
    with mock.patch.object(step, "score", counting):
        run(
            tmp_path / "run",
            *settings,
            "steps=1",
            "check.samples=0",
            "batch.micro_tokens=100",
            f"replay.layout={layout}",
        )
    assert 49 <= max(slots) <= 100
