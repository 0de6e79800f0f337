"""Reduce a forward pass to a table on which any sampling settings can be tried without the whole vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling
from replay.rollouts.experience import LogprobKind
from replay.rollouts.support import is_replayed
from replay.scoring.head import Head

KINDS: tuple[str, ...] = get_args(LogprobKind)
# Each with the value that turns it off.
FILTERS = {"top_k": torch.inf, "top_p": 1.0, "min_p": 0.0}
PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
SETTINGS = ("temperature", *FILTERS, *PENALTIES)
MAX_SHIFT = 3

_TAIL_BINS = 64
_TAIL_DEPTH = 32.0  # logits further below the last listed token share the lowest bin
_LOGITS_AT_ONCE = 2**24
_TABLE_ENTRIES = 2**19
_FEWEST_COLUMNS = 128


@dataclass(frozen=True, eq=False)
class Table:
    """N scored tokens, on the host. A row's W columns are in descending order of logit.

    A column is either one token (the sampled one, the members of its support, then the likeliest) or a bin that stands
    for `counts` tokens of the tail.

    Attributes:
        sample: [N] which sample the row is from.
        key: [N] equal for rows that repeat each other, such as a first token that a whole group drew.
        reported: [N, 2 * MAX_SHIFT + 1] the sampler's logprobs around the token, its own in the middle.
        settings: [N, len(SETTINGS)] as declared; a top-k that is off is infinite.
        kind: [N] index into KINDS, as labelled. An unknown kind counts as processed.
        sampled: [N, 1] the sampled token's column.
        generated, in_prompt: [N, W] how often this turn has produced the token, and whether it came before the turn.
    """

    sample: Tensor
    key: Tensor
    reported: Tensor
    settings: Tensor
    kind: Tensor
    from_sglang: Tensor
    has_support: Tensor
    sampled: Tensor
    logits: Tensor
    counts: Tensor
    in_support: Tensor
    generated: Tensor
    in_prompt: Tensor
    bias: Tensor

    @staticmethod
    def concat(tables: Sequence["Table"]) -> "Table":
        return Table(*(torch.cat([getattr(table, field.name) for table in tables]) for field in fields(Table)))

    def __getitem__(self, rows: Tensor) -> "Table":
        return Table(*(getattr(self, field.name)[rows] for field in fields(self)))

    def __len__(self) -> int:
        return len(self.sample)

    def of(self, samples: Sequence[int]) -> "Table":
        return self[torch.isin(self.sample, torch.tensor(samples, dtype=torch.int64))]

    def distinct(self) -> "Table":
        """The table without repeated rows, which would count as independent evidence."""
        keys, order = self.key.sort(stable=True)
        return self[order[keys.diff(prepend=keys[:1] - 1) != 0].sort().values]

    def declared(self, setting: str) -> Tensor:
        return self.settings[:, SETTINGS.index(setting)]

    def sampler_logprobs(self, shift: int = 0) -> Tensor:
        """What the sampler reported `shift` positions after each token; NaN past the ends."""
        return self.reported[:, MAX_SHIFT + shift]

    @property
    def truncated(self) -> Tensor:
        """[N] whether the token is known to have been drawn from part of the vocabulary."""
        top_k, top_p, min_p = map(self.declared, FILTERS)
        return self.has_support | top_k.isfinite() | (top_p < 1) | (min_p > 0)


def columns_for(experiences: Sequence[Experience]) -> int:
    """How many tokens a row lists one by one: the whole of any support, and more while the table stays small."""
    rows = sum(int(each.action_mask.sum()) for each in experiences)
    supports = [int(each.support.counts.max()) for each in experiences if is_replayed(each.support)]
    return max(_FEWEST_COLUMNS, _TABLE_ENTRIES // rows, *supports)


def assumed_sampling(experience: Experience) -> Sampling:
    """The settings to score with. Unknown ones count as neutral. Engines report greedy tokens at temperature 1."""
    sampling = experience.sampling or Sampling()
    return replace(sampling, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0) if sampling.greedy else sampling


def tabulate(experience: Experience, sample: int, head: Head, first_row: int, columns: int, as_bf16: bool) -> Table:
    """One sample's table. Its scored tokens are the rows of `head` from `first_row` on."""
    scored = experience.action_mask.nonzero().flatten()
    step = max(1, _LOGITS_AT_ONCE // head.logits(slice(0, 0)).shape[1])
    parts = []
    for start in range(0, len(scored), step):
        indexes = scored[start : start + step]
        logits = head.logits(slice(first_row + start, first_row + start + len(indexes)))
        if not logits.amax(dim=1).isfinite().all():
            raise ReplayError(
                f"{experience.origin}: the model's logits are not finite. Check its weights, or load it in bfloat16 "
                "or float32 if it overflows in float16."
            )
        parts.append(_rows(experience, sample, indexes, logits.bfloat16().float() if as_bf16 else logits, columns))
    return Table.concat(parts)


def _rows(experience: Experience, sample: int, indexes: Tensor, logits: Tensor, columns: int) -> Table:
    sampling, rows = assumed_sampling(experience), len(indexes)
    tokens = experience.tokens[experience.prompt_length + indexes]
    member_rows, member_ids = _support_members(experience, indexes)
    biased = torch.tensor([token for token in dict(sampling.logit_bias) if token < logits.shape[1]]).long()

    priority = logits.clamp(min=-1e4)
    priority[:, biased] = 1e5
    priority[member_rows, member_ids] = 1e6
    priority[torch.arange(rows), tokens] = 1e7
    ids = priority.topk(min(columns, logits.shape[1]), dim=1).indices
    values, counts = (each.cpu() for each in _with_tail(logits, ids, sampling.temperature))
    values, order = values.sort(dim=1, descending=True)
    ids = F.pad(ids.cpu(), (0, values.shape[1] - ids.shape[1]), value=-1).gather(1, order)

    generated, in_prompt = _occurrences(experience, indexes, ids)
    bias = torch.zeros_like(values)
    for token, amount in dict(sampling.logit_bias).items():
        bias[ids == token] = amount
    settings = [torch.inf if getattr(sampling, name) is None else getattr(sampling, name) for name in SETTINGS]
    kind = "processed" if sampling == Sampling() else experience.logprob_kind or "processed"
    logprobs = F.pad(experience.logprobs.float(), (MAX_SHIFT, MAX_SHIFT), value=torch.nan)
    return Table(
        sample=torch.full((rows,), sample),
        key=_keys(experience)[indexes],
        reported=logprobs.unfold(0, 2 * MAX_SHIFT + 1, 1)[indexes],
        settings=torch.tensor(settings).expand(rows, -1),
        kind=torch.full((rows,), KINDS.index(kind)),
        from_sglang=torch.full((rows,), experience.engine == "sglang"),
        has_support=torch.bincount(member_rows, minlength=rows) > 0,
        sampled=(ids == tokens[:, None]).int().argmax(dim=1, keepdim=True),
        logits=values,
        counts=counts.gather(1, order),
        in_support=torch.isin(ids + (torch.arange(rows)[:, None] << 32), member_ids + (member_rows << 32)),
        generated=generated.float(),
        in_prompt=in_prompt,
        bias=bias,
    )


def _support_members(experience: Experience, indexes: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the id of each member of the supports recorded at these completion indexes."""
    if not is_replayed(support := experience.support):
        return indexes[:0], indexes[:0]
    row_of = torch.full((len(support),), -1).index_put_((indexes,), torch.arange(len(indexes)))
    rows = row_of.repeat_interleave(support.counts)
    return rows[rows >= 0], support.ids[rows >= 0].long()


def _with_tail(logits: Tensor, ids: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The logits of `ids` and then of the bins that hold all other tokens, with the size of each column."""
    listed = logits.gather(1, ids).clamp(min=-1e4)
    if ids.shape[1] == logits.shape[1]:
        return listed, torch.ones_like(listed)
    tail = logits.clamp(min=-1e4).scatter_(1, ids, -torch.inf)
    top = tail.amax(dim=1, keepdim=True)
    width = (top - logits.amin(dim=1, keepdim=True)).clamp(1e-6, _TAIL_DEPTH) / _TAIL_BINS
    depth = tail.neg_().add_(top)
    bins = (depth / width).clamp_(max=_TAIL_BINS - 1).long()
    counts = logits.new_zeros(len(logits), _TAIL_BINS).scatter_add_(1, bins, logits.new_ones(()).expand_as(bins))
    counts[:, -1] -= ids.shape[1]
    centres = (torch.arange(_TAIL_BINS, device=logits.device) + 0.5) * width
    # Binning is then exact at the declared temperature, and nearly so at others.
    exact = depth.div_(-temperature).exp_().sum(dim=1, keepdim=True)
    binned = (counts * (centres / -temperature).exp()).sum(dim=1, keepdim=True)
    values = top - centres + temperature * (exact / binned.clamp(min=1e-30)).log()
    return torch.cat([listed, values], dim=1), torch.cat([torch.ones_like(listed), counts], dim=1)


def _occurrences(experience: Experience, indexes: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the table's `generated` and `in_prompt`. To the engine, everything before the current turn was prompt."""
    length, prompt = len(experience.tokens), experience.prompt_length
    is_output = (experience.action_mask | experience.logprobs.isnan()).int()
    begins_turn = is_output.diff(prepend=is_output[:1]) == 1
    turn_start = (torch.arange(len(is_output)) * begins_turn).cummax(0).values[indexes]
    places = (experience.tokens * length + torch.arange(length)).sort().values

    def before(position: Tensor) -> Tensor:
        return torch.searchsorted(places, ids * length + position[:, None])

    at_turn_start = before(prompt + turn_start)
    return before(prompt + indexes) - at_turn_start, at_turn_start > before(torch.zeros_like(indexes))


def _keys(experience: Experience) -> Tensor:
    """[C] a hash of each token's prefix and reported logprob."""
    prefixes = prefix_hashes(experience.tokens)[experience.prompt_length :]
    return prefixes + experience.logprobs.float().contiguous().view(torch.int32)


def prefix_hashes(tokens: Tensor) -> Tensor:
    """[T] a hash of the text up to and including each token. Overflow wraps, as a hash wants."""
    mixed = (tokens + 1) * 0x2545F4914F6CDD1D + torch.arange(len(tokens))
    return ((mixed ^ (mixed >> 29)) * mixed).cumsum(0)
