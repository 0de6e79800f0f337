"""Two ranks, each with its own part of a batch, give the gradient of one process with all of it."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import replay
from tests.distributed import HAS_EXPERT_GROUPS, needs_expert_groups, run_ranks
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, sample_experiences, token_weights


def plain():
    return tiny_model("granitemoe", logits_scaling=6.0, tie_word_embeddings=False).train()


def tied():
    return tiny_model("granitemoe", logits_scaling=6.0, tie_word_embeddings=True).train()


def lora():
    torch.manual_seed(0)
    return get_peft_model(plain(), LoraConfig(r=4, target_modules=["q_proj", "lm_head"], init_lora_weights=False))


def shard(model, *, apart=(), **options):
    options["mesh"] = init_device_mesh("cpu", (2,))
    for name, module in reversed(list(model.named_modules())):
        if type(module).__name__.endswith("DecoderLayer") or name.endswith(apart):
            fully_shard(module, **options)
    fully_shard(model, **options)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


WRAPPED = {
    "ddp": (plain, DistributedDataParallel),
    "ddp, finding unused parameters": (tied, lambda m: DistributedDataParallel(m, find_unused_parameters=True)),
    "fsdp, head sharded apart": (plain, lambda m: shard(m, apart=("lm_head", "embed_tokens"))),
    "fsdp, tied and resharded": (tied, lambda m: shard(m, reshard_after_forward=True)),
    "fsdp, checkpointed": (plain, lambda m: shard(checkpointed(m), apart=("lm_head",))),
    "fsdp, lora on the head": (lora, lambda m: shard(m, apart=("lora_A.default", "lora_B.default", "lm_head"))),
}
NATIVE = {
    "expert parallel": {"fsdp_size": 2, "ep_size": 2},
    "expert and tensor parallel": {"tp_size": 2, "ep_size": 2},
}
BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32, output_dtype=torch.bfloat16)


def micro_batches(family):
    """Two for each rank. Rank 1's first needs no head at all, and its second needs the whole of it."""
    first, second, third, fourth, fifth, sixth = sample_experiences(tiny_model(family, seed=1))
    forced = replace(third, support=replay.Support.from_rows(third.tokens[third.prompt_length :, None]))
    untruncated = replace(sixth, support=None, sampling=replay.Sampling(0.8))
    return [
        [replay.collate(part) for part in rank]
        for rank in ([[first, second], [fourth, fifth]], [[forced], [untruncated]])
    ]


def accumulate(model, batches, logprobs_of=lambda model, batch: replay.score(model, batch).logprobs, scale=1.0):
    for batch in batches:
        logprobs = logprobs_of(model, batch)
        (scale * logprobs * token_weights(logprobs)).sum().backward()
    grads = {name.removeprefix("module."): p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in grads.items()}


def every_setup(rank, batches, checkpoint):
    wrapped = batches["wrapped"]
    results = {name: accumulate(wrap(build()), wrapped[rank], scale=2) for name, (build, wrap) in WRAPPED.items()}
    results["bf16"] = replay.score(shard(plain(), apart=("lm_head",), mp_policy=BF16), wrapped[0][0]).logprobs.detach()
    replay.scoring.check(checked := shard(plain()), [])
    results["sharded after a check"] = [isinstance(parameter, DTensor) for parameter in checked.parameters()]
    for name, sizes in NATIVE.items() if HAS_EXPERT_GROUPS else ():
        model = AutoModelForCausalLM.from_pretrained(checkpoint, distributed_config=DistributedConfig(**sizes)).train()
        assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)
        results[name] = accumulate(model, batches[name][rank], scale=sizes.get("fsdp_size", 1))
    return results


@pytest.fixture(scope="module")
def batches():
    """Each rank's micro-batches, for the wrapped set-ups and for each native one."""
    native = micro_batches("qwen3_moe")
    # Tensor-parallel ranks share a batch. It is a single one because transformers sums the accumulated gradient of
    # the per-head norms over ranks again at each backward pass.
    shared = [replay.collate(each for rank in native for batch in rank for each in batch.experiences)]
    return {
        "wrapped": micro_batches("granitemoe"),
        "expert parallel": native,
        "expert and tensor parallel": [shared, shared],
    }


@pytest.fixture(scope="module")
def ranks(batches, tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("model")
    tiny_model("qwen3_moe").save_pretrained(checkpoint)
    return run_ranks(every_setup, batches, checkpoint)


@pytest.mark.parametrize("name", [*WRAPPED, *(pytest.param(name, marks=needs_expert_groups) for name in NATIVE)])
def test_gradients_equal_one_process(ranks, batches, name):
    model = WRAPPED[name][0]() if name in WRAPPED else tiny_model("qwen3_moe")
    first, second = batches.get(name, batches["wrapped"])
    expected = accumulate(model, first if first is second else first + second, dense_logprobs)
    for rank in ranks:
        torch.testing.assert_close(rank[name], expected, atol=5e-5, rtol=1e-4)


def test_an_optimiser_built_after_a_check_gets_the_sharded_parameters(ranks):
    assert all(ranks[0]["sharded after a check"])


def test_fsdp_mixed_precision_does_not_round_the_logprobs(ranks, batches):
    logprobs, batch = ranks[0]["bf16"], batches["wrapped"][0][0]
    assert logprobs.dtype == torch.float32
    assert (logprobs != logprobs.bfloat16())[batch.mask].all()
    torch.testing.assert_close(logprobs, replay.score(plain(), batch).logprobs, atol=0.02, rtol=0)
