"""Rollouts from tiny models, and a dense reference for scoring them that shares no code with `score`."""

from contextlib import nullcontext

import torch

import replay
from replay.routing import find_routers

TRUNCATED = replay.Sampling(temperature=0.8, top_k=6)


@torch.no_grad()
def sample_experiences(model, *, prompts=2, group_size=3, sampling=TRUNCATED, lengths=(2, 9), seed=0):
    """Groups of completions sampled from `model` with temperature and top-k, as an engine would record them."""
    generator = torch.Generator().manual_seed(seed)
    experiences = []
    for group in range(prompts):
        tokens = torch.randint(3, 100, (4 + 3 * group,), generator=generator).repeat(group_size, 1)
        prompt_length, steps = tokens.shape[1], []
        for _ in range(lengths[1]):
            with replay.record_routes(model) as run:
                logits = model(input_ids=tokens, use_cache=False).logits[:, -1].double() / sampling.temperature
            if sampling.top_k:
                logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
            steps.append(logits.log_softmax(-1))
            tokens = torch.cat([tokens, torch.multinomial(steps[-1].exp(), 1, generator=generator)], dim=1)
        for row, logprobs in enumerate(torch.stack(steps, dim=1)):
            length = int(torch.randint(lengths[0], lengths[1] + 1, (), generator=generator))
            sequence, logprobs = tokens[row, : prompt_length + length], logprobs[:length]
            members = [step.isfinite().nonzero().flatten() for step in logprobs]
            support = replay.Support.from_rows(members, [step[step.isfinite()].float() for step in logprobs])
            experiences.append(
                replay.Experience(
                    tokens=sequence,
                    prompt_length=prompt_length,
                    logprobs=logprobs.gather(1, sequence[prompt_length:, None]).flatten().float(),
                    routed_experts=run.routes[row, : len(sequence) - 1] if find_routers(model) else None,
                    support=support if sampling.top_k else None,
                    sampling=sampling,
                    logprob_kind="processed",
                    reward=float(row % 2),
                    group=group,
                )
            )
    return experiences


def dense_logprobs(model, batch, *, routes=True, support=True):
    """[B, C] float64 from the model's own logits, one sequence at a time."""
    rows = []
    for experience in batch.experiences:
        forced = routes and experience.routed_experts is not None
        with replay.force_routes(model, experience.routed_experts[None]) if forced else nullcontext():
            logits = model(input_ids=experience.tokens[None, :-1], use_cache=False).logits[0]
        rows.append(completion_logprobs(logits, experience, support=support))
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def completion_logprobs(logits, experience, *, support=True):
    """From one sequence's logits [T - 1, V]."""
    logits = logits[experience.prompt_length - 1 :].double() / experience.sampling.temperature
    if support and experience.support is not None and experience.support.replayed:
        allowed = torch.ones_like(logits, dtype=torch.bool)
        for row, ids in zip(allowed, experience.support.ids.split(experience.support.counts.tolist()), strict=True):
            if len(ids):
                row[:] = False
                row[ids.long()] = True
        logits = logits.masked_fill(~allowed, -torch.inf)
    sampled = logits.log_softmax(-1).gather(1, experience.tokens[experience.prompt_length :, None]).flatten()
    return sampled * experience.action_mask


def gradients(model, logprobs):
    """Each trainable parameter's gradient under a fixed, uneven weighting of the tokens."""
    model.zero_grad()
    (logprobs * token_weights(logprobs)).sum().backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def token_weights(logprobs):
    return torch.arange(logprobs.numel()).view(logprobs.shape).to(logprobs).sin()
