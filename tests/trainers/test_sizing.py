"""`--dry-run` against what real runs hold, its advice, and the out-of-memory error."""

import os
import weakref
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import CONFIG_MAPPING, AutoConfig

import replay
from benchmarks.models import QWEN
from replay.step import MicroBatch
from tests.distributed import experts_or_shards, needs_expert_groups, run_ranks
from tests.models import MOE_CONFIGS, ON_5_17, tiny_model
from trainers import load_config
from trainers.cli import main
from trainers.config.preflight import build_rule
from trainers.parallel import accelerated
from trainers.policy import Policy
from trainers.sizing.dry_run import Sizer
from trainers.sizing.outline import outline_of

SLOTS, LENGTH = 512, 256
# Qwen3-30B-A3B's proportions, at a sixteenth of its width.
SMALL = {"hidden_size": 128, "head_dim": 32, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 1000}
SHAPES = {
    "qwen3_moe": SMALL
    | {"num_hidden_layers": 4, "moe_intermediate_size": 48, "num_experts": 16, "num_experts_per_tok": 8},
    "llama": SMALL | {"num_hidden_layers": 4, "intermediate_size": 384},
}
LORA, BF16, RECOMPUTED = "model.lora.rank=8", "model.dtype=bfloat16", "model.gradient_checkpointing=true"
SLOW = pytest.mark.slow


class Allocations(TorchDispatchMode):
    """Follows every storage that an operation creates, whoever keeps it afterwards. A cast weight is another part."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not (func is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter)):
            self.alive |= storages(tree_leaves(result)) - storages(tree_leaves((args, kwargs)))
        return result


def storages(values):
    return {each.untyped_storage() for each in values if type(each) in (torch.Tensor, torch.nn.Parameter)}


def held(tensors):
    return sum((each.to_local() if isinstance(each, DTensor) else each).nbytes for each in tensors if each is not None)


def full_batch(config, model_config):
    """As many tokens as a pass may hold, sampled from supports of two."""
    torch.manual_seed(0)
    samples, routes = [], (LENGTH - 1, model_config.num_hidden_layers, getattr(model_config, "num_experts", 0))
    for tokens in torch.randint(1, 1000, (SLOTS * config.parallel.sequence // LENGTH, LENGTH)):
        support = replay.Support.from_rows([[0, token] for token in tokens[16:].tolist()])
        experts = torch.rand(routes).topk(model_config.num_experts_per_tok).indices if routes[2] else None
        recorded = {"support": support, "routed_experts": experts, "logprobs": [-0.7] * (LENGTH - 16)}
        sampled = {"sampling": replay.Sampling(top_k=2), "logprob_kind": "processed"}
        samples.append(replay.Experience(tokens=tokens, prompt_length=16, **recorded, **sampled))
    return replay.collate(samples)


def errors(rank, folder, cases, ranks):
    """For each case and part, the estimate over what the trainer's policy holds in its second pass, less 1."""
    found = []
    if ranks > 1:
        os.environ.update(ACCELERATE_USE_CPU="true", LOCAL_WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1")
    for settings in cases:
        shared = [f"model.name={folder}", "model.dtype=float32", "data.rollouts=unread", "wandb.mode=disabled"]
        config = load_config(None, [*shared, f"batch.micro_tokens={SLOTS}", *settings])
        batch = full_batch(config, AutoConfig.from_pretrained(folder))
        with accelerated(config) as accelerator:
            policy, rule = Policy(config, accelerator, None, with_reference=False), build_rule(config)
            rule = replace(rule, score_options=policy.score_options, data_group=policy.ranks.data_group)
            micro = MicroBatch(batch, torch.ones(len(batch)))
            denominators = rule.denominators(policy.model, [micro], replay.totals(batch.mask, group=rule.data_group))
            with policy.arithmetic():
                policy.backward(rule.loss(policy.model, micro, denominators).loss)  # FSDP makes its buffers once.
                with Allocations() as allocations:
                    out = rule.loss(policy.model, micro, denominators)
                measured = {"activations": sum(each.nbytes() for each in allocations.alive)}
                policy.backward(out.loss)
            measured["gradients"] = held(each.grad for each in policy.model.parameters())
            policy.apply_gradient(1e-3)
            measured["weights"] = held(policy.model.parameters())
            measured["optimiser"] = held(each for state in policy._optimizer.state.values() for each in state.values())
        memory = Sizer.of(config).memory(config, ranks)
        found.append({part: (getattr(memory, part) + 1) / (size + 1) - 1 for part, size in measured.items()})
    return found


def assert_within_15_percent(cases, found):
    for settings, parts in zip(cases, found, strict=True):
        print(*settings, "|", *(f"{part} {error:+.1%}" for part, error in parts.items()))
    assert max(abs(error) for parts in found for error in parts.values()) < 0.15


@pytest.mark.parametrize(
    ("family", "cases"),
    [
        ("qwen3_moe", [(LORA, BF16, RECOMPUTED)]),
        pytest.param(
            "qwen3_moe", [(), (RECOMPUTED,), (LORA,), (BF16, "optimizer.name=sgd", "loss.load_balancing=1")], marks=SLOW
        ),
        pytest.param("llama", [(), (LORA, BF16)], marks=SLOW),
    ],
)
def test_one_process_holds_what_was_estimated(family, cases, tmp_path):
    tiny_model(family, **SHAPES[family]).save_pretrained(tmp_path)
    assert_within_15_percent(cases, errors(0, tmp_path, cases, 1))


@pytest.mark.slow
def test_one_of_two_ranks_holds_what_was_estimated(tmp_path):
    tiny_model("qwen3_moe", **SHAPES["qwen3_moe"]).save_pretrained(tmp_path)
    cases = [
        ("parallel.sequence=2", BF16),
        (f"parallel={{{experts_or_shards(2)}}}",),
        (f"parallel={{{experts_or_shards(2)}, sequence: 2}}", LORA, BF16, RECOMPUTED),
    ]
    assert_within_15_percent(cases, run_ranks(errors, tmp_path, cases, 2)[0])


def outline(family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {family}")
    return outline_of(AutoConfig.for_model(family, **MOE_CONFIGS[family]), load_config().model, torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "llama4_text", "mixtral", "qwen3_next"])
def test_other_families_have_an_outline(family):
    found = outline(family)
    assert all(saved.per_slot > 0 for saved in found.saved.values()) and any(each.is_routed for each in found.weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["dbrx", pytest.param("deepseek_v4", marks=pytest.mark.skipif(ON_5_17, reason="it needs none there"))]
)
def test_a_family_that_needs_real_values_is_refused(family):
    with pytest.raises(replay.ReplayError, match="time/peak_memory_gb"):
        outline(family)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Settings for a folder with nothing but the config of four layers of Qwen3-30B-A3B."""
    AutoConfig.for_model(**QWEN).save_pretrained(folder := tmp_path_factory.mktemp("config"))
    return [f"model.name={folder}", "data.prompts=unread", "sampler.kind=vllm", "batch.micro_tokens=16384"]


def dry_run(capsys, *arguments):
    assert main([*arguments, "--dry-run"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "gigabytes", "gpus", "advised"),
    [
        ([], 60, 8, "parallel.shard=true"),
        (["rollout.max_new_tokens=65536", "batch.micro_tokens=65536"], 24, 8, "parallel.sequence="),
        pytest.param([], 11, 16, "parallel.experts=8", marks=needs_expert_groups),
    ],
)
def test_the_advised_settings_fit(wide, more, gigabytes, gpus, advised, capsys):
    report = dry_run(capsys, *wide, *more, "--gpus=8", f"--gpu-memory={gigabytes}")
    assert "This layout does not fit" in report and f"It fits on {gpus} GPUs" in report and advised in report, report
    settings = report.partition("with: ")[2].split()
    again = dry_run(capsys, *wide, *more, *settings, f"--gpus={gpus}", f"--gpu-memory={gigabytes}")
    assert again.endswith("This layout fits.\n")


def test_a_whole_model_for_the_embedded_sampler_fits_no_layout(wide, capsys):
    report = dry_run(capsys, *wide, "sampler.kind=embedded", "loss.kl.coef=0.1", "--gpu-memory=6")
    assert "No layout does" in report and "Reference model 6.2 GB" in " ".join(report.split())


def test_the_quick_start_is_sized_without_writing_anything(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert dry_run(capsys).endswith("This layout fits.\n") and not list(tmp_path.iterdir())


def test_a_layout_that_a_run_would_refuse_is_refused(wide, capsys):
    assert main([*wide, "parallel.sequence=3", "--dry-run"]) == 2
    assert "32 attention heads cannot be divided among 3 ranks" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", ["--gpus=8", "--dry-run --gpus=0", "--dry-run --gpu-memory=nan", "--dry-run --print-config"]
)
def test_flags_that_would_be_ignored_are_refused(flags):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())


def no_room_on_the_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def no_room_on_the_host(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("place", "failure"),
    [
        ("trainers.policy.Policy.backward", no_room_on_the_gpu),
        ("transformers.AutoModelForCausalLM.from_pretrained", no_room_on_the_host),
    ],
)
def test_running_out_of_memory_names_the_settings_to_change(shop, place, failure, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(place, failure)
    assert main([*shop.recorded, f"output_dir={tmp_path}", RECOMPUTED]) == 2
    message = capsys.readouterr().err.partition("error: ")[2]
    assert all(text in message for text in ("Out of memory", "allocate", "batch.micro_tokens below 8192", "--dry-run"))
    assert "gradient_checkpointing" not in message and "sampler" not in message
