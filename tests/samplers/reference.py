"""Requests, and what a plain forward pass says about the samples that answer them."""

import torch

from replay.rollouts import Sampling
from replay.samplers import Request

PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5, 4, 3], [5, 6, 7], [11]]
TRUNCATED = Sampling(0.8, top_k=12, top_p=0.9)


def requests(sampling=TRUNCATED, *, prompts=PROMPTS, max_new_tokens=4, **fields):
    return [
        Request(prompt=prompt, sampling=sampling, max_new_tokens=max_new_tokens, seed=seed, **fields)
        for seed, prompt in enumerate(prompts)
    ]


def completion(experience):
    return experience.tokens[experience.prompt_length :]


def support_rows(support):
    return support.ids.long().split(support.counts.tolist())


@torch.no_grad()
def plain_logits(model, experience):
    """[C, V] in float64, from one pass with no cache and no padding."""
    return model(experience.tokens[None, :-1]).logits[0, experience.prompt_length - 1 :].double()


def gap(model, experiences):
    """The largest difference between a recorded logprob and the model's own, over the recorded support."""
    gaps = []
    for experience in experiences:
        logits = plain_logits(model, experience) / experience.sampling.temperature
        if experience.support is not None and experience.support.replayed:
            for row, members in zip(logits, support_rows(experience.support), strict=True):
                row[~torch.isin(torch.arange(len(row)), members)] = -torch.inf
        own = logits.log_softmax(-1).gather(-1, completion(experience)[:, None])[:, 0]
        gaps.append((own - experience.logprobs).abs().max())
    return float(torch.stack(gaps).max())


@torch.no_grad()
def perturb(model, std=0.05):
    """Stands for a training step."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(std * torch.randn_like(parameter))
    return model
