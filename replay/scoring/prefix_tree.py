"""Sequences laid end to end in one row, with common beginnings stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Pack:
    """The tokens of a prefix tree in depth-first order. Arrays have one entry per slot of the row.

    In that order a token's descendants follow it without a gap, so slot `q` attends to slot `k` exactly when
    `k <= q < subtree_ends[k]`.
    """

    positions: np.ndarray
    subtree_ends: np.ndarray
    branch_lengths: list[int]  # the row, cut wherever the tree forks or a sequence ends
    slots: list[np.ndarray]  # for each sequence, where its tokens lie in the row

    def __len__(self) -> int:
        return len(self.positions)


@dataclass(eq=False)
class _Branch:
    """Positions `start` to `stop` of `sequence`, and of every other sequence that passes through."""

    sequence: int
    start: int
    stop: int
    parent: "_Branch | None" = None
    children: "dict[int, list[_Branch]]" = field(default_factory=dict)  # by first token
    first_slot: int = 0

    def __len__(self) -> int:
        return self.stop - self.start


def pack_apart(lengths: Sequence[int]) -> Pack:
    """Sequences one after another, sharing nothing."""
    ends = np.cumsum(lengths)
    return Pack(
        positions=np.concatenate([np.arange(length) for length in lengths]),
        subtree_ends=np.repeat(ends, lengths),
        branch_lengths=list(lengths),
        slots=[np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)],
    )


def pack_shared(tokens: Sequence[np.ndarray], routes: Sequence[np.ndarray] | None = None) -> Pack:
    """Share positions for as long as sequences agree in their `tokens` [T] and in their `routes` [T, L, K]."""
    tree = _Tree(tokens, routes)
    last_branches = [tree.insert(sequence) for sequence in range(len(tokens))]

    branches = list(_depth_first(tree.root))
    lengths = [len(branch) for branch in branches]
    subtree_ends = {}
    for branch, end in zip(branches, np.cumsum(lengths).tolist(), strict=True):
        branch.first_slot, subtree_ends[branch] = end - len(branch), end
    for branch in reversed(branches):
        if branch.parent in subtree_ends:
            subtree_ends[branch.parent] = max(subtree_ends[branch.parent], subtree_ends[branch])

    return Pack(
        positions=np.concatenate([np.arange(branch.start, branch.stop) for branch in branches]),
        subtree_ends=np.repeat([subtree_ends[branch] for branch in branches], lengths),
        branch_lengths=lengths,
        slots=[_slots_up_to(branch) for branch in last_branches],
    )


class _Tree:
    def __init__(self, tokens: Sequence[np.ndarray], routes: Sequence[np.ndarray] | None) -> None:
        self.tokens, self.routes = tokens, routes
        self.root = _Branch(sequence=-1, start=0, stop=0)

    def insert(self, sequence: int) -> _Branch:
        """Returns the branch in which the sequence ends."""
        branch, length = self.root, len(self.tokens[sequence])
        while branch.stop < length:
            siblings = branch.children.setdefault(int(self.tokens[sequence][branch.stop]), [])
            for index, child in enumerate(siblings):
                if agreed := self._agreement(sequence, child):
                    branch = siblings[index] = child if agreed == len(child) else self._split(child, agreed)
                    break
            else:
                branch = _Branch(sequence, branch.stop, length, parent=branch)
                siblings.append(branch)
        return branch

    def _split(self, branch: _Branch, length: int) -> _Branch:
        """Returns the new first part. `branch` stays the last part, because sequences may end in it."""
        first = _Branch(branch.sequence, branch.start, branch.start + length, parent=branch.parent)
        branch.start, branch.parent = first.stop, first
        first.children[int(self.tokens[branch.sequence][branch.start])] = [branch]
        return first

    def _agreement(self, sequence: int, branch: _Branch) -> int:
        """For how many positions the sequence follows the branch."""
        span = slice(branch.start, min(branch.stop, len(self.tokens[sequence])))
        agreed = _leading_true(self.tokens[sequence][span] == self.tokens[branch.sequence][span])
        if self.routes is None:
            return agreed
        span = slice(branch.start, branch.start + agreed)
        ours, theirs = self.routes[sequence][span], self.routes[branch.sequence][span]
        same = (ours == theirs).all(axis=(1, 2))
        # Routes are sets. Only the rows that differ as written are worth sorting.
        same[~same] = (np.sort(ours[~same]) == np.sort(theirs[~same])).all(axis=(1, 2))
        return _leading_true(same)


def _leading_true(flags: np.ndarray) -> int:
    return len(flags) if flags.all() else int(flags.argmin())


def _depth_first(root: _Branch) -> Iterator[_Branch]:
    pending = [root]
    while pending:
        branch = pending.pop()
        if branch is not root:
            yield branch
        pending.extend(reversed([child for siblings in branch.children.values() for child in siblings]))


def _slots_up_to(branch: _Branch) -> np.ndarray:
    parts = []
    while branch.parent is not None:
        parts.append(np.arange(branch.first_slot, branch.first_slot + len(branch)))
        branch = branch.parent
    return np.concatenate(parts[::-1])
