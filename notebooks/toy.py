"""A tiny random MoE and a sampler for it, so that the notebooks run in seconds with no download."""

from dataclasses import replace

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import replay
from replay.samplers import Request, SamplerConfig, build_sampler, derive_seed

VOCABULARY = 64


def tiny_moe():
    config = Qwen3MoeConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    return Qwen3MoeForCausalLM(config)


def rollouts(model, *, step=0, precision="bf16", groups=4, length=32):
    """Groups of 8 completions from a copy of `model` in `precision`. The reward is the share of even tokens."""
    sampling = replay.Sampling(temperature=0.8, top_k=16, top_p=0.95)
    generator = torch.Generator().manual_seed(step)
    requests = [
        Request(prompt=prompt, sampling=sampling, max_new_tokens=length, seed=derive_seed(step, group, sample))
        for group, prompt in enumerate(torch.randint(VOCABULARY, (groups, 6), generator=generator).tolist())
        for sample in range(8)
    ]
    with build_sampler(SamplerConfig(embedded={"precision": precision}), model, stop_token_ids=[]) as sampler:
        sampler.push(model, step)
        experiences = sampler.generate(requests)
    return [replace(each, reward=(each.tokens[each.prompt_length :] % 2 == 0).float().mean()) for each in experiences]
