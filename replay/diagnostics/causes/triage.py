"""Choose, from the records alone, a first look at the samples that can stand for all of them.

A random few show a fault that all samples share. To show one that few have, the look also takes samples of every
set-up, and those whose routes are unlike the routes that the same tokens took in the rest of the data.
"""

import random
from collections import Counter
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from replay.diagnostics.budget import FEWEST_SEQUENCES, prompt_of, tokens_in
from replay.diagnostics.causes.hypothesis import CERTAIN
from replay.diagnostics.causes.passes import Samples
from replay.diagnostics.causes.records import has_support_of_one
from replay.diagnostics.causes.search import ENOUGH_TOKENS
from replay.diagnostics.causes.table import prefix_hashes
from replay.diagnostics.routes import best_stretch
from replay.rollouts import Experience
from replay.rollouts.support import is_replayed

_TOKENS_PER_SET_UP = ENOUGH_TOKENS // 4
# In standard deviations: what a token is allowed, the most that it counts for, and what makes a stretch odd.
_ALLOWED, _MOST_PER_TOKEN, _ODD = 1.0, 4.0, 20.0
_SMALLEST_DEVIATION = 0.02


def first_look(samples: Samples, size: int) -> list[int]:
    """Samples of at least `size` tokens together, or all of them if that would not save half of the work."""
    set_ups = {key: _set_up(each) for key, each in samples.items()}
    informative: Counter[Hashable] = Counter()
    chosen: list[int] = []
    for key in _spread(samples):
        is_small = len(chosen) < FEWEST_SEQUENCES or tokens_in([samples[key] for key in chosen]) < size
        if is_small or informative.total() < ENOUGH_TOKENS or informative[set_ups[key]] < _TOKENS_PER_SET_UP:
            chosen.append(key)
            informative[set_ups[key]] += int((samples[key].logprobs[samples[key].action_mask] < -CERTAIN).sum())
    chosen = sorted({*chosen, *odd_routes(samples)})
    return chosen if 2 * tokens_in([samples[key] for key in chosen]) <= tokens_in(samples.values()) else list(samples)


def _spread(samples: Samples) -> list[int]:
    """The longest first, as some faults need a long context. Then a fixed random order, with each prompt in turn."""
    order = random.Random(0).sample(list(samples), len(samples))
    order.insert(0, order.pop(order.index(max(order, key=lambda key: len(samples[key].tokens)))))
    seen: Counter[bytes] = Counter()
    turns = {}
    for key in order:
        turns[key] = seen[prompt := prompt_of(samples[key])]
        seen[prompt] += 1
    return sorted(order, key=turns.__getitem__)


def _set_up(each: Experience) -> Hashable:
    """What a fault can go with. A support of one whose logprob is not 0 marks logprobs that are raw or shifted."""
    is_marked = bool((each.logprobs.numpy()[has_support_of_one(each)] < -CERTAIN).any())
    versions = tuple(span.version for span in each.weight_versions)
    holds = each.routed_experts is not None, is_replayed(each.support), bool(each.placeholders)
    return each.sampling, each.logprob_kind, each.engine, versions, holds, is_marked


def odd_routes(samples: Samples) -> Iterator[int]:
    """The samples with a stretch, in one layer or in all, whose experts are unusual for its tokens.

    Trained routers go largely by the token, and after the same text they differ by rounding alone.
    """
    routes = {key: given for key, each in samples.items() if (given := each.routed_experts) is not None}
    if not routes:
        return
    tokens, experts = [samples[key].tokens[:-1] for key in routes], torch.cat(list(routes.values()))
    by_token = _unusualness(experts, torch.cat(tokens), must_agree=False)
    by_prefix = _unusualness(experts, torch.cat([prefix_hashes(each) for each in tokens]), must_agree=True)
    evidence = torch.cat([by_token, by_prefix], dim=1).clamp(max=_MOST_PER_TOKEN) - _ALLOWED
    for key, each in zip(routes, evidence.split([*map(len, tokens)]), strict=True):
        if best_stretch(each, torch.ones(len(each), 1, dtype=torch.bool))[0] >= _ODD:
            yield key


def _unusualness(experts: Tensor, kinds: Tensor, must_agree: bool) -> Tensor:
    """[N, L + 1] in standard deviations, how much rarer the `experts` [N, L, K] are than is usual for the kind [N].

    The last column is for all layers together. Where a kind `must_agree`, two that differ are both unusual.
    """
    _, kinds, sizes = kinds.unique(return_inverse=True, return_counts=True)
    columns = []
    for layer in experts.unbind(dim=1):
        _, pairs, counts = ((kinds[:, None] << 32) + layer).unique(return_inverse=True, return_counts=True)
        shared = (counts[pairs].float().mean(dim=1) - 1) / (sizes[kinds] - 1).clamp(min=1)
        usual = (sizes > 1).float() if must_agree else torch.bincount(kinds, shared) / sizes
        columns.append(usual[kinds] - shared)
    gaps = torch.stack([*columns, torch.stack(columns).mean(dim=0)], dim=1)
    variances = gaps.square().sum(dim=0) / (sizes[kinds] > 1).sum().clamp(min=1)
    return gaps / variances.sqrt().clamp(min=_SMALLEST_DEVIATION)
