"""Every family that this version of transformers has, through verl's worker.

`tests/families` checks `force_routes` against each family's gating rule, so here it serves as the reference.
"""

import pytest
import torch

import replay
from tests.families.catalog import FAMILIES, build
from tests.integrations.verl.reference import TEMPERATURE, Sample
from tests.integrations.verl.workers import build_worker, logprobs, step
from tests.models import tiny_model
from tests.routing.helpers import random_routes

# One sample a pack, since without FlashAttention some families let a pack's samples see each other.
SETTINGS = "actor.ppo_micro_batch_size_per_gpu=1 +model.override_config.attn_implementation=eager"
# On verl's transformers, DeepSeek-V2's group limit crashes, and GLM's SDPA is not causal without a mask.
OLDER = {
    "deepseek_v2": {"topk_method": "greedy"},
    "glm_moe_dsa": {"mlp_layer_types": ["dense", "sparse", "sparse"], "attn_implementation": "eager"},
}
# verl would shard Aria's expert matrices a second time, after their layer, and then fail with or without replay.
WRAPPING = {"aria_text": "+actor.fsdp_config.wrap_policy.transformer_layer_cls_to_wrap=[AriaTextDecoderLayer]"}


def as_samples(tokens, routes):
    return [
        Sample(row, 3, route[:-1].clamp(min=0), torch.ones(6, dtype=torch.long), torch.zeros(6), 1.0, "")
        for row, route in zip(tokens, routes, strict=True)
    ]


@pytest.mark.parametrize("name", sorted(FAMILIES))
def test_padded_logprobs_and_packed_gradients_follow_the_routes(name, tmp_path):
    model = tiny_model(name, **FAMILIES[name].settings | OLDER[name]) if name in OLDER else build(name)
    model.save_pretrained(tmp_path)
    tokens = torch.randint(3, 100, (2, 9))
    routes = random_routes(model, tokens)
    with replay.force_routes(model, routes):
        logits = model(input_ids=tokens, use_cache=False).logits[:, 2:-1] / TEMPERATURE
    expected = logits.log_softmax(-1).gather(2, tokens[:, 3:, None])[..., 0]
    (-expected.mean()).backward()
    checkpointing = f"model.enable_gradient_checkpointing={model.supports_gradient_checkpointing}"
    worker = build_worker(tmp_path, f"{SETTINGS} {checkpointing} {WRAPPING.get(name, '')}")
    samples = as_samples(tokens, routes)
    padded = logprobs(worker.compute_log_prob, samples, use_remove_padding=False)
    torch.testing.assert_close(torch.stack(padded), expected, rtol=0, atol=1e-4)
    gradients, metrics = step(worker, samples, padded)
    wanted = {key: value.grad for key, value in model.named_parameters() if value.grad is not None}
    torch.testing.assert_close({key: gradients[key] for key in wanted}, wanted, rtol=1e-3, atol=1e-4)
    assert metrics["routing/replayed_share"] == 1
