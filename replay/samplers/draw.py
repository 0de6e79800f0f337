"""From one step's logits to tokens, with a record of the distribution they came from.

Settings apply in vLLM's order: bias, penalties, temperature, min-p, top-k, and top-p on what those left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from replay.rollouts import Sampling


class Draw(NamedTuple):
    """B rows. Members are ragged, M in all: the support, a head, or none."""

    tokens: Tensor  # [B]
    logprobs: Tensor  # [B]; NaN where the logits were not usable
    member_counts: Tensor  # [B]
    member_ids: Tensor  # [M]
    member_logprobs: Tensor  # [M]


def draw(logits: Tensor, sampling: Sampling, uniforms: Tensor, *, support: bool, head: int) -> Draw:
    """Sample each row of fp32 `logits [B, V]` by inverting its cumulative distribution at `uniforms [B]`.

    One number per token, fixed by the request's seed, makes a sample independent of what it is batched with.
    Members are the support if `support` is set and the settings truncate, or the `head` likeliest if they do not.
    """
    broken = ~logits.amax(-1).isfinite()
    logits = logits.masked_fill(broken[:, None], 0.0) / sampling.temperature
    ids = None
    if sampling.truncates:
        logits, ids = _truncate(logits, sampling)
    logprobs = logits.log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = chosen if ids is None else ids.gather(-1, chosen)

    if ids is None:
        members, ids = logprobs.topk(min(head, logprobs.shape[-1]))
    else:
        members, ids = (logprobs, ids) if support else (logprobs[:, :0], ids[:, :0])
    kept = members.isfinite()
    sampled = logprobs.gather(-1, chosen)[:, 0].masked_fill(broken, torch.nan)
    return Draw(tokens[:, 0], sampled, kept.sum(-1), ids[kept].int(), members[kept])


def _truncate(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The candidates' logits, likeliest first and -inf where cut, and their ids."""
    logits, ids = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    if sampling.min_p > 0:
        logits = logits.masked_fill((logits - logits[:, :1]).exp() < sampling.min_p, -torch.inf)
    if sampling.top_p < 1:
        probabilities = logits.softmax(-1)
        logits = logits.masked_fill(probabilities.cumsum(-1) - probabilities >= sampling.top_p, -torch.inf)
    return logits, ids


class Penalties:
    """Logit bias and the three penalties, with the history of each row that they need."""

    def __init__(self, sampling: Sampling, prompts: Sequence[Sequence[int]], logits: Tensor) -> None:
        self._sampling = sampling
        self._bias = torch.zeros_like(logits[0])
        for token, bias in dict(sampling.logit_bias).items():
            self._bias[token] = bias
        in_prompt = torch.zeros(logits.shape, dtype=torch.bool)
        for row, prompt in enumerate(prompts):
            in_prompt[row, list(prompt)] = True
        self._in_prompt = in_prompt.to(logits.device)
        self._times_drawn = torch.zeros_like(logits)

    def apply(self, logits: Tensor, rows: Tensor) -> Tensor:
        """`rows` says which of the original rows `logits` holds."""
        sampling, times_drawn = self._sampling, self._times_drawn[rows]
        logits = logits + self._bias
        damped = torch.where(logits > 0, logits / sampling.repetition_penalty, logits * sampling.repetition_penalty)
        logits = torch.where(self._in_prompt[rows] | (times_drawn > 0), damped, logits)
        return logits - sampling.frequency_penalty * times_drawn - sampling.presence_penalty * (times_drawn > 0)

    def observe(self, tokens: Tensor, rows: Tensor) -> None:
        self._times_drawn[rows, tokens] += 1
