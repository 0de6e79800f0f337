"""Qwen3-MoE under given routes and the PPO loss, one sample at a time in float64, with none of the toolkit's code."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from tests.models import tiny_model

TEMPERATURE = 0.7
LAYERS, EXPERTS = 3, 8


@dataclass(frozen=True)
class Sample:
    tokens: torch.Tensor
    prompt_length: int
    routes: torch.Tensor  # [T - 1, L, K], zeros on the dense layer
    mask: torch.Tensor
    sampler_logprobs: torch.Tensor
    advantage: float
    uid: str


def policy(dtype=torch.float32, **overrides):
    settings = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "mlp_only_layers": [1], "norm_topk_prob": True}
    return tiny_model("qwen3_moe", dtype=dtype, **settings | overrides)


def draw_samples(model, lengths=((3, 6), (5, 2), (2, 9), (4, 4), (6, 3), (3, 7), (2, 1), (7, 5)), top_k=2, score=None):
    """Random routes, tool output in the third sample, and a sampler so far off that PPO clips some tokens."""
    generator, samples = torch.Generator().manual_seed(0), []
    for number, (prompt, response) in enumerate(lengths):
        tokens = torch.randint(3, 100, (prompt + response,), generator=generator)
        routes = torch.rand(len(tokens) - 1, LAYERS, EXPERTS, generator=generator).topk(top_k).indices
        routes[:, 1] = 0
        mask = torch.ones(response, dtype=torch.long)
        mask[3:5] = number != 2
        sample = Sample(tokens, prompt, routes, mask, None, (-1) ** number * (1 + number / 4), f"prompt {number // 2}")
        exact = (score or response_logprobs)(model, sample).detach().float()
        samples.append(replace(sample, sampler_logprobs=exact + 0.2 * torch.randn(response, generator=generator)))
    return samples


def filler(like):
    """What verl adds to make a batch divide evenly."""
    routes = like.routes.new_zeros(7, *like.routes.shape[1:])
    return Sample(torch.full((8,), 2), 7, routes, torch.zeros(1, dtype=torch.long), torch.zeros(1), 0.0, "filler")


def response_logprobs(model, sample, *, forced=True):
    gates = [(name, module) for name, module in model.named_modules() if name.endswith("mlp.gate")]
    with ExitStack() as hooks:
        for name, gate in gates if forced and sample.mask.any() else ():
            ids = sample.routes[:, int(name.split(".")[-3])]
            hooks.enter_context(gate.register_forward_hook(lambda gate, args, _, ids=ids: _gating(gate, args[0], ids)))
        logits = model(input_ids=sample.tokens[None, :-1]).logits[0, sample.prompt_length - 1 :]
    return (logits.double() / TEMPERATURE).log_softmax(-1).gather(1, sample.tokens[sample.prompt_length :, None])[:, 0]


def _gating(gate, hidden, ids):
    logits = hidden.flatten(0, -2) @ gate.weight.T
    chosen = logits.softmax(-1).gather(1, ids)
    return logits, chosen / chosen.sum(-1, keepdim=True) if getattr(gate, "norm_topk_prob", True) else chosen, ids


def ppo_gradients(model, samples, anchors, *, high=0.2, dual=3.0, weights=None, by_sequence=False):
    model.zero_grad()
    tokens = sum(each.mask.sum() for each in samples)
    for number, (sample, anchor) in enumerate(zip(samples, anchors, strict=True)):
        ratio = (response_logprobs(model, sample) - anchor).exp()
        loss = torch.maximum(-sample.advantage * ratio, -sample.advantage * ratio.clamp(0.8, 1 + high))
        loss = loss.clamp(max=-sample.advantage * dual) if sample.advantage < 0 else loss
        loss = loss * sample.mask * (1 if weights is None else weights[number])
        (loss.sum() / (sample.mask.sum() * len(samples) if by_sequence else tokens)).backward()
    return {name: value.grad for name, value in model.named_parameters() if value.grad is not None}
