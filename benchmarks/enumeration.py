"""A tiny MoE and a sampler that differs from it, with every sequence that the sampler could draw.

An expectation over samples is then a finite sum, so a gradient's bias has no sampling error. The true gradients come
from the stock forward pass in float64, and use neither `replay.score` nor a loss.
"""

import copy
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import replay
from replay.losses import Recipe
from replay.sampling import lowest_kept

VOCABULARY, LENGTH, PROMPT = 4, 4, (1, 3)
COMPLETIONS = torch.tensor(list(product(range(VOCABULARY), repeat=LENGTH)))
# The share of tokens that continue a count from the prompt.
REWARDS = (torch.arange(LENGTH) % VOCABULARY == COMPLETIONS).double().mean(1)
STALE_RATE = 1e-3
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "moe_intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "initializer_range": 0.2,
}


@dataclass(frozen=True)
class Enumeration:
    """Every sequence that `sampler` can draw, with its reward, logprobs, routes and supports.

    Gradients are flat, in the order of `parameters()`, and point towards more reward.
    """

    trainer: nn.Module
    sampler: nn.Module
    served: nn.Module  # the sampler after the next push: the trainer's weights with the same numerical error
    top_p: float
    experiences: list[replay.Experience]
    probabilities: Tensor  # [N] float64, which add up to 1
    rewards: Tensor  # [N] float64

    def true_gradient(self, model: nn.Module) -> Tensor:
        """Of the expected reward of `trainer`, `sampler` or `served`, under its own routes and its own top-p sets."""
        return flat_gradient(expected_reward(model, self.top_p), model)

    def expected_gradient(self, recipe: Recipe | str, advantages: Tensor, **score_options: Any) -> Tensor:
        """The mean over draws of what `score` and `policy_loss` give the trainer, on the scale of the true gradients.

        `advantages` are [N]. The recipe must judge each sequence by itself, and have no penalty.
        """
        recipe = replay.losses.preset(recipe) if isinstance(recipe, str) else recipe
        batch = replay.collate(self.experiences)
        scores = replay.score(self.trainer, batch, **score_options)
        # Such a loss is linear in the advantage's size, so folding the probability into it takes the expectation.
        out = replay.policy_loss(
            *(scores.logprobs, batch.sampler_logprobs, advantages * self.probabilities, batch.mask),
            recipe=replace(recipe, aggregation="token-sum"),
            old_logprobs=scores.logprobs.detach() if recipe.needs_old_logprobs else None,
            members=scores.members,
        )
        return flat_gradient(-out.loss, self.trainer)

    def draw(self, groups: int, group_size: int = 8, seed: int = 0) -> list[replay.Experience]:
        """Independent samples, as a user's rollouts would be."""
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.multinomial(self.probabilities, groups * group_size, replacement=True, generator=generator)
        return [replace(self.experiences[row], group=number // group_size) for number, row in enumerate(drawn.tolist())]


def enumeration(seed: int = 0, *, noise: float = 0.0, stale_steps: int = 0, top_p: float = 1.0) -> Enumeration:
    """The sampler's weights are each off by `noise` times a normal draw, as a share, and `stale_steps` of Adam old."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = AutoConfig.for_model("qwen3_moe", **_SHAPE)
        # grouped_mm has no float64 kernel.
        trainer = AutoModelForCausalLM.from_config(config, experts_implementation="eager").double().eval()
        offsets = [weight.detach() * noise * torch.randn_like(weight) for weight in trainer.parameters()]

    def pushed() -> nn.Module:
        model = copy.deepcopy(trainer)
        for weight, offset in zip(model.parameters(), offsets, strict=True):
            weight.data += offset
        return model

    sampler, optimizer = pushed(), torch.optim.Adam(trainer.parameters(), STALE_RATE, maximize=True)
    for _ in range(stale_steps):
        expected_reward(trainer, top_p).backward()
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad(), replay.record_routes(sampler) as run:
        distributions = truncated(logits_of(sampler), top_p)
    routes, logprobs = run.routes.repeat_interleave(VOCABULARY, 0), sampled(distributions)
    possible = logprobs.sum(1).isfinite()

    def experience(row: int) -> replay.Experience:
        kept = distributions[row].isfinite()
        return replay.Experience(
            tokens=[*PROMPT, *COMPLETIONS[row].tolist()],
            prompt_length=len(PROMPT),
            logprobs=logprobs[row],
            routed_experts=routes[row],
            support=replay.Support(kept.nonzero()[:, 1], kept.sum(1), distributions[row][kept]),
            sampling=replay.Sampling(top_p=top_p),
            logprob_kind="processed",
            reward=REWARDS[row].item(),
            weight_versions=[("0", 0, LENGTH)],
        )

    experiences = [experience(row) for row in possible.nonzero()[:, 0].tolist()]
    probabilities = logprobs.sum(1).exp()[possible]
    return Enumeration(trainer, sampler, pushed(), top_p, experiences, probabilities, REWARDS[possible])


def logits_of(model: nn.Module) -> Tensor:
    """[completions, LENGTH, VOCABULARY]. Completions that differ only in their last token share a row of the pass."""
    beginnings = COMPLETIONS[::VOCABULARY, :-1]
    inputs = torch.cat([torch.tensor(PROMPT).expand(len(beginnings), -1), beginnings], 1)
    return model(inputs, use_cache=False).logits[:, -LENGTH:].repeat_interleave(VOCABULARY, 0)


def truncated(logits: Tensor, top_p: float) -> Tensor:
    """Logprobs under top-p, -inf outside its set."""
    lowest = lowest_kept(logits.detach().flatten(0, 1), None, top_p, 0.0).view(*logits.shape[:2], 1)
    return logits.masked_fill(logits < lowest, -torch.inf).log_softmax(-1)


def sampled(distributions: Tensor) -> Tensor:
    return distributions.gather(2, COMPLETIONS[..., None])[..., 0]


def expected_reward(model: nn.Module, top_p: float) -> Tensor:
    return sampled(truncated(logits_of(model), top_p)).sum(1).exp() @ REWARDS


def flat_gradient(value: Tensor, model: nn.Module) -> Tensor:
    gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])
