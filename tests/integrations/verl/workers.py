"""verl's `ActorRolloutRefWorker`, set up by its stock Hydra config, and batches in both of its trainers' layouts."""

import os
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
import verl
from hydra import compose, initialize_config_dir
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface
from verl.models.transformers import monkey_patch
from verl.utils import tensordict_utils
from verl.utils.metric import reduce_metrics
from verl.workers.engine.fsdp import transformer_impl
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import left_right_2_no_padding

from tests.integrations.verl.reference import TEMPERATURE

PLUGIN = "actor_rollout_ref.model.external_lib=replay.integrations.verl"
# One unclipped SGD step at rate 1 shows the gradient itself.
SETTINGS = """
    +model.load_tokenizer=False +model.override_config.attn_implementation=sdpa
    actor.strategy=fsdp2 actor.ppo_micro_batch_size_per_gpu=2 actor.use_torch_compile=False
    actor.fsdp_config.use_torch_compile=False +actor.fsdp_config.mixed_precision.param_dtype=fp32
    actor.optim.optimizer=SGD actor.optim.lr=1.0 actor.optim.weight_decay=0.0 actor.optim.clip_grad=1e9
    rollout.name=vllm rollout.log_prob_micro_batch_size_per_gpu=2
    ref.log_prob_micro_batch_size_per_gpu=2 ref.fsdp_config.use_torch_compile=False
    +ref.fsdp_config.mixed_precision.param_dtype=fp32
"""


def build_worker(folder, settings="", *, role="actor", verbatim=(PLUGIN,)):
    """`settings` are overrides below `actor_rollout_ref`."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    below = f"model.path={folder} {SETTINGS} {settings}".split()
    overrides = [("++" if each[0] == "+" else "") + "actor_rollout_ref." + each.lstrip("+") for each in below]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        config = compose("ppo_trainer", [*verbatim, *overrides])
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, role)
    # Pinned memory and FSDP1's broadcast of the weights need an accelerator, so under FSDP1 each rank loads them.
    unpinned = transformer_impl.CPUOffloadPolicy(pin_memory=False)
    wrap, on_cpu = FullyShardedDataParallel.__init__, {"sync_module_states": False, "device_id": torch.device("cpu")}
    is_fsdp2 = config.actor_rollout_ref.actor.strategy == "fsdp2"
    loading = transformer_impl.get_init_weight_context_manager if is_fsdp2 else lambda **_: nullcontext
    with (
        patch.object(transformer_impl, "get_init_weight_context_manager", loading),
        patch.object(transformer_impl, "CPUOffloadPolicy", lambda **_: unpinned),
        patch.object(FullyShardedDataParallel, "__init__", lambda *args, **kwargs: wrap(*args, **kwargs | on_cpu)),
    ):
        worker.init_model()
    return worker


def as_batch(samples, *, older_trainer=False, without=(), **fields):
    """What the trainer sends. `fields` hold one tensor per sample, with a value for each response token."""
    per_response = {
        "responses": [each.tokens[each.prompt_length :] for each in samples],
        "response_mask": [each.mask for each in samples],
        "rollout_log_probs": [each.sampler_logprobs for each in samples],
        "advantages": [each.advantage * torch.ones(len(each.mask)) for each in samples],
        "rm_scores": [F.pad(torch.tensor([each.advantage]), (len(each.mask) - 1, 0)) for each in samples],
        **fields,
    }
    per_token = {
        "input_ids": [each.tokens for each in samples],
        "position_ids": [torch.arange(len(each.tokens)) for each in samples],
        "attention_mask": [torch.ones_like(each.tokens) for each in samples],
        "routed_experts": [F.pad(each.routes, (0, 0, 0, 0, 0, 1)).to(torch.int16) for each in samples],
    }
    prompts = [each.tokens[: each.prompt_length] for each in samples]
    if older_trainer:
        left = [max(map(len, prompts)) + 1 - len(prompt) for prompt in prompts]
        start, width = left[0] + len(prompts[0]), max(len(each.mask) for each in samples) + 2
        tensors = {key: _padded(rows, [0] * len(rows), width) for key, rows in per_response.items()}
        tensors |= {key: _padded(rows, left, start + width) for key, rows in per_token.items()}
        tensors["prompts"] = _padded(prompts, left, start)
    else:
        rows = per_response | per_token | {"prompts": prompts, "loss_mask": per_response["response_mask"]}
        tensors = {key: torch.nested.as_nested_tensor(values, layout=torch.jagged) for key, values in rows.items()}
    tensors = {key: value for key, value in tensors.items() if key not in without}
    batch = tensordict_utils.get_tensordict(tensors | {"uid": [each.uid for each in samples]})
    tensordict_utils.assign_non_tensor(batch, temperature=TEMPERATURE)
    return left_right_2_no_padding(batch) if older_trainer else batch


def _padded(rows, left, width):
    padded = rows[0].new_zeros(len(rows), width, *rows[0].shape[1:])
    for target, row, start in zip(padded, rows, left, strict=True):
        target[start : start + len(row)] = row
    return padded


def logprobs(compute, samples, *, older_trainer=False, without=(), **flags):
    """Each sample's response logprobs, from the worker's `compute_log_prob` or `compute_ref_log_prob`."""
    batch = as_batch(samples, older_trainer=older_trainer, without=without)
    tensordict_utils.assign_non_tensor(batch, compute_loss=False, **flags)
    output = compute(batch)
    if output is None:  # a Ulysses rank other than the first
        return None
    rows = zip(output["log_probs"].unbind(), samples, strict=True)
    return [row[each.prompt_length - 1 : -1] for row, each in rows]


def update(worker, samples, old_logprobs, *, mini_batches=1, epochs=1, entropy=False, **layout):
    """One of the trainer's steps. Returns the metrics as its driver logs them, without their `actor/`."""
    batch = as_batch(samples, old_log_probs=old_logprobs, **layout)
    size = len(samples) * worker.actor.engine.get_data_parallel_size() // mini_batches
    tensordict_utils.assign_non_tensor(batch, global_batch_size=size, mini_batch_size=size, epochs=epochs)
    tensordict_utils.assign_non_tensor(batch, calculate_entropy=entropy)
    output = worker.update_actor(batch)
    return None if output is None else reduce_metrics(tensordict_utils.get(output, "metrics"))


def step(worker, samples, anchors, **layout):
    """The gradients of one update, and its metrics."""
    before = weights(worker)
    metrics = update(worker, samples, anchors, **layout)
    return {name: before[name] - value for name, value in weights(worker).items()}, metrics


def weights(worker):
    module = worker.actor.engine.module
    with FullyShardedDataParallel.summon_full_params(module):
        return {
            name.replace("_fsdp_wrapped_module.", ""): (value.full_tensor() if isinstance(value, DTensor) else value)
            .detach()
            .clone()
            for name, value in module.named_parameters()
        }


def use_ulysses_attention():
    """verl's own all-to-all, around a block-causal attention that stands in for FlashAttention."""

    def block_causal(query, key, value, mask, length, position_ids, scaling):
        sequence = (position_ids.reshape(-1, length)[0] == 0).cumsum(0)
        visible = (sequence[:, None] == sequence).tril()
        heads = [each.transpose(1, 2) for each in (query, key, value)]
        return F.scaled_dot_product_attention(*heads, visible, scale=scaling, enable_gqa=True).transpose(1, 2)

    def attention(module, query, key, value, attention_mask, scaling=None, position_ids=None, **_):
        if position_ids is None:  # a vision tower
            return F.scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
        states = [each.transpose(1, 2) for each in (query, key, value)]
        options = {"position_ids": position_ids, "scaling": scaling}
        return monkey_patch._ulysses_flash_attention_forward(*states, None, query.shape[2], **options), None

    monkey_patch._flash_attention_forward = block_causal
    AttentionInterface.register("ulysses", attention)
