"""A small engine built from the logits processors of transformers, and ways to spoil what it records."""

import copy
from dataclasses import replace

import torch
import transformers

import replay
from replay.routing import find_routers
from tests.models import tiny_model

NEUTRAL = replay.Sampling()


@torch.no_grad()
def rollouts(model, actual=NEUTRAL, *, declared=None, reports="processed", masks=False, size=(8, 20, 16), seed=0):
    """`size` is (sequences, prompt tokens, completion tokens). All are labelled processed, whatever they hold."""
    sequences, prompt_length, steps = size
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 100, ((sequences + 1) // 2, prompt_length), generator=generator)
    tokens = tokens.repeat_interleave(2, dim=0)[:sequences]
    routes, logprobs, kept = [], [], []
    for step in range(steps):
        with replay.record_routes(model) as run:
            output = model(input_ids=tokens, use_cache=False)
        stages = _stages(tokens, prompt_length, output.logits[:, -1].float(), actual)
        fresh = torch.multinomial(stages["processed"].softmax(-1), 1, generator=generator)
        tokens = torch.cat([tokens, fresh], dim=1)
        routes.append(run.routes[:, -1:] if step else run.routes)
        logprobs.append(stages[reports].log_softmax(-1).gather(1, fresh))
        kept.append(stages["processed"].isfinite())
    routes, logprobs, kept = torch.cat(routes, dim=1), torch.cat(logprobs, dim=1), torch.stack(kept, dim=1)
    return [
        replay.Experience(
            tokens=tokens[row],
            prompt_length=prompt_length,
            logprobs=logprobs[row],
            routed_experts=routes[row] if find_routers(model) else None,
            support=replay.Support(kept[row].nonzero()[:, 1], kept[row].sum(1)) if masks else None,
            sampling=declared or actual,
            logprob_kind="processed",
        )
        for row in range(sequences)
    ]


def _stages(tokens, prompt_length, raw, sampling):
    logits = raw.clone()
    for token, bias in dict(sampling.logit_bias).items():
        logits[:, token] += bias
    if sampling.repetition_penalty != 1:
        logits = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(tokens, logits)
    counts = torch.zeros_like(logits).scatter_add(1, tokens[:, prompt_length:], torch.ones(tokens.shape))
    logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    tempered = logits = logits / sampling.temperature
    if sampling.min_p:
        logits = transformers.MinPLogitsWarper(sampling.min_p)(tokens, logits)
    if sampling.top_k:
        logits = transformers.TopKLogitsWarper(sampling.top_k)(tokens, logits)
    if sampling.top_p < 1:
        logits = transformers.TopPLogitsWarper(sampling.top_p)(tokens, logits)
    return {"raw": raw, "tempered": tempered, "processed": logits}


@torch.no_grad()
def perturbed(model, size):
    """A copy with Gaussian noise on each matrix, `size` times its standard deviation."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    for parameter in other.parameters():
        if parameter.ndim >= 2:
            parameter += size * parameter.float().std() * torch.randn(parameter.shape, generator=generator)
    return other


def changed(experiences, **fields):
    """Each field is a value, or a function of the old value."""
    return [
        replace(each, **{name: new(getattr(each, name)) if callable(new) else new for name, new in fields.items()})
        for each in experiences
    ]


def with_rows(experiences, sample, start, rows):
    """One sample's routes overwritten from position `start` on."""
    routes = experiences[sample].routed_experts.clone()
    routes[start : start + len(rows)] = rows
    return [*experiences[:sample], replace(experiences[sample], routed_experts=routes), *experiences[sample + 1 :]]


def with_foreign_routes(experiences, samples, layers=slice(None), positions=slice(None)):
    """Those routes of `samples` taken from the sample two places on, which has another prompt."""
    spoilt = list(experiences)
    for sample in samples:
        routes, other = experiences[sample].routed_experts.clone(), experiences[(sample + 2) % len(experiences)]
        routes[positions, layers] = other.routed_experts[positions, layers]
        spoilt[sample] = replace(experiences[sample], routed_experts=routes)
    return spoilt


@torch.no_grad()
def quantised(model, bits):
    """A copy with each row of its attention and expert matrices rounded to `bits`."""
    other = copy.deepcopy(model)
    for name, weight in other.named_parameters():
        if weight.ndim >= 2 and ("attn" in name or "experts" in name):
            step = weight.abs().amax(dim=-1, keepdim=True) / (2 ** (bits - 1) - 1)
            weight.copy_((weight / step).round() * step)
    return other


@torch.no_grad()
def moe(experts=8, top_k=2, skew=0.0, layers=6, **options):
    """`skew` gives all tokens a common feature, so that each layer favours a few experts."""
    model = tiny_model(num_hidden_layers=layers, num_experts=experts, num_experts_per_tok=top_k, **options)
    model.model.embed_tokens.weight[:, :4] += skew
    return model


def random_rows(count, layers, top_k, experts):
    generator = torch.Generator().manual_seed(2)
    return torch.rand(count, layers, experts, generator=generator).topk(top_k).indices


def causes(diagnosis):
    return sorted(finding.cause for finding in diagnosis.findings)
