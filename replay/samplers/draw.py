"""From one step's logits to tokens, with a record of the distribution they came from. The rules are vLLM's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from replay.sampling import Sampling, lowest_kept, penalised


class Draw(NamedTuple):
    """One token for each of B rows. Members are the rows' supports or top logprobs laid end to end, M in all."""

    tokens: Tensor  # [B], on the host
    logprobs: Tensor  # [B], on the host; NaN where the logits were not usable
    member_counts: Tensor  # [B], on the host
    member_ids: Tensor  # [M]
    member_logprobs: Tensor  # [M]


def draw(
    logits: Tensor, sampling: Sampling, uniforms: Tensor, *, support: bool, top_logprobs: int, ties: int = 32
) -> Draw:
    """Sample each row of `logits [B, V]` by inverting its cumulative distribution at `uniforms [B]`.

    One number per token, fixed by the request's seed, makes a sample independent of what it is batched with. Members
    are the support if `support` is set and the settings truncate, or the `top_logprobs` likeliest if they do not.
    It waits for the device once. Tokens that tie with the k-th are kept: if more than `ties` do, it starts again.
    """
    size, top_k = logits.shape[1], sampling.top_k
    scores, ids = _likeliest(logits, min(top_k + ties, size)) if top_k else (logits, None)
    broken = ~scores.amax(-1).isfinite()
    scores = scores.float().masked_fill(broken[:, None], 0.0) / sampling.temperature
    more_ties = torch.zeros_like(broken)
    if top_k and top_k + ties < size:
        more_ties = (scores[:, -1] - scores[:, top_k - 1] == 0) & ~broken  # two impossible tokens differ by NaN
    if sampling.truncates:
        scores = scores.masked_fill(scores < lowest_kept(scores, top_k, sampling.top_p, sampling.min_p), -torch.inf)
    logprobs = scores.log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    tokens = (chosen if ids is None else ids.gather(-1, chosen))[:, 0]
    sampled = logprobs.gather(-1, chosen)[:, 0].masked_fill(broken, torch.nan)

    members = logprobs if support else logprobs[:, :0]
    if not sampling.truncates:
        members, ids = logprobs.topk(min(top_logprobs, size))
    kept = members > -torch.inf
    tokens, sampled, counts, more_ties = torch.stack([tokens.double(), sampled, kept.sum(-1), more_ties]).cpu()
    if more_ties.any():
        return draw(logits, sampling, uniforms, support=support, top_logprobs=top_logprobs, ties=8 * ties)
    rows, columns = kept.nonzero_static(size=int(counts.sum())).T
    member_ids = columns if ids is None else ids[rows, columns]
    return Draw(tokens.long(), sampled.float(), counts.long(), member_ids.int(), members[rows, columns])


def _likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` highest logits and their ids. Ties go by id, since `topk`'s order depends on the shape."""
    ids = logits.topk(count, sorted=False).indices.sort().values
    ranked, order = logits.gather(-1, ids).sort(descending=True, stable=True)
    return ranked, ids.gather(-1, order)


class Penalties:
    """Keeps the history of each row that the logit bias and the three penalties need."""

    def __init__(self, sampling: Sampling, prompts: Sequence[Sequence[int]], logits: Tensor) -> None:
        bias, in_prompt = torch.zeros(logits.shape[1]), torch.zeros(logits.shape, dtype=torch.bool)
        for token, value in dict(sampling.logit_bias).items():
            bias[token] = value
        for row, prompt in enumerate(prompts):
            in_prompt[row, list(prompt)] = True
        self._sampling, self._bias, self._in_prompt = sampling, bias.to(logits.device), in_prompt.to(logits.device)
        self._times_drawn = torch.zeros_like(logits, dtype=torch.int32)

    def apply(self, logits: Tensor, rows: Tensor) -> Tensor:
        """`rows` says which of the original rows `logits` holds."""
        return penalised(
            logits.float(),
            self._times_drawn[rows],
            self._in_prompt[rows],
            bias=self._bias,
            repetition=self._sampling.repetition_penalty,
            frequency=self._sampling.frequency_penalty,
            presence=self._sampling.presence_penalty,
        )

    def observe(self, tokens: Tensor, rows: Tensor) -> None:
        flat = self._times_drawn.view(-1)
        flat.index_add_(0, rows * self._times_drawn.shape[1] + tokens, flat.new_ones(len(rows)))
