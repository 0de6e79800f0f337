"""Divide an update's sequences into micro-batches and deal them out to the ranks. Plain arithmetic on lengths."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple


class Item(NamedTuple):
    """A sequence, by its number in the step. Those of one group are next to each other."""

    number: int
    group: int
    tokens: int


def deal(items: Sequence[Item], budget: int, ranks: int, padded: bool = False) -> list[list[list[int]]]:
    """Each rank's micro-batches, as lists of item numbers.

    - A micro-batch is charged its tokens, and holds at most `budget` of them, or one longer sequence alone.
    - Every rank gets the same count, at least one, as FSDP needs. Some are empty if there are too few sequences.
    - A group stays in one micro-batch, where its prompt is computed once, unless it exceeds the budget or one
      rank's share of the whole.
    - Micro-batches that run at the same time have similar sizes, and so do the ranks' sums.

    With `padded`, the charge is rows x longest, and sequences of similar length go together in place of groups.
    Pass the same value on every rank: true if `replay.scoring.planning.pads(model, layout)` is, or if any of the
    sequences `has_media`. `score` then never computes more slots than were charged.
    """
    size = _padded_size if padded else _size
    bins = sorted((_by_length if padded else _by_group)(items, budget, ranks), key=size, reverse=True)
    hands: list[list[list[Item]]] = [[] for _ in range(ranks)]
    for start in range(0, len(bins), ranks):
        lightest_first = sorted(hands, key=lambda hand: sum(map(size, hand)))
        for hand, contents in zip(lightest_first, bins[start : start + ranks], strict=True):
            hand.append(contents)
    return [[sorted(item.number for item in contents) for contents in hand] for hand in hands]


def _size(items: Sequence[Item]) -> int:
    return sum(item.tokens for item in items)


def _padded_size(items: Sequence[Item]) -> int:
    return len(items) * max((item.tokens for item in items), default=0)


def _by_length(items: Sequence[Item], budget: int, ranks: int) -> list[list[Item]]:
    """Runs of the sequences, longest first, cut at the lowest limit that needs no more rounds than `budget` does."""
    ordered = sorted(items, key=lambda item: item.tokens, reverse=True)

    def runs(limit: int) -> list[list[Item]]:
        found, start = [], 0
        while start < len(ordered):
            found.append(ordered[start : start + max(1, limit // ordered[start].tokens)])
            start += len(found[-1])
        return found

    count = max(1, math.ceil(len(runs(budget)) / ranks)) * ranks
    bins = runs(bisect_left(range(budget), True, key=lambda limit: len(runs(limit)) <= count))
    return bins + [[] for _ in range(count - len(bins))]


def _by_group(items: Sequence[Item], budget: int, ranks: int) -> list[list[Item]]:
    pieces = _pieces(items, min(budget, math.ceil(_size(items) / ranks)))
    rounds = max(1, math.ceil(sum(min(_size(piece), budget) for piece in pieces) / (budget * ranks)))
    while (bins := _pack(pieces, rounds * ranks, budget)) is None:
        rounds += 1
    return bins


def _pieces(items: Sequence[Item], limit: int) -> list[list[Item]]:
    """Runs of one group that fit `limit`, largest first."""
    pieces: list[list[Item]] = []
    for _, members in groupby(items, key=lambda item: item.group):
        room = 0
        for item in members:
            if item.tokens > room:
                pieces.append([])
                room = limit
            pieces[-1].append(item)
            room -= item.tokens
    return sorted(pieces, key=_size, reverse=True)


def _pack(pieces: Sequence[list[Item]], count: int, budget: int) -> list[list[Item]] | None:
    """Put each piece in the emptiest of `count` bins. `None` if that overfills one."""
    bins: list[list[Item]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for piece in pieces:
        load, index = loads[0]
        if load and load + _size(piece) > budget:
            return None
        bins[index] += piece
        heapq.heapreplace(loads, (load + _size(piece), index))
    return bins
