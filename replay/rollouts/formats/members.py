"""Sampling masks and top-k heads, held to the stricter rules that apply to an engine's own output."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.experience import LOGPROB_SENTINEL
from replay.rollouts.formats.arrays import unpack
from replay.rollouts.support import Support, check_holds_sampled, member_rows
from replay.values import first, floats, get, integers, token_ids

MASS_TOLERANCE = 1e-4
# Rounding can leave a certain token's logprob a little above 0.
HIGHEST_LOGPROB = 1e-3

Candidates = list[dict[int, float | None]]


def read_support(value: Any, replayed: bool = True) -> Support:
    """From lists of ids, or from `ids`, `counts` and perhaps `logprobs` and `replayed`, plain or packed."""
    if not isinstance(value, Mapping) and not hasattr(value, "counts"):
        return Support.from_rows(get(value, "token_ids", value), replayed=replayed)
    return Support(
        unpack(get(value, "ids"), "The support's ids", "int32"),
        unpack(get(value, "counts"), "The support's counts", "int32"),
        unpack(get(value, "logprobs"), "The support's logprobs", "float32"),
        first(get(value, "replayed"), replayed),
    )


def counts_from_offsets(offsets: Any, rows: int, name: str) -> np.ndarray:
    offsets = integers(offsets, name).astype(np.int64)
    if len(offsets) != rows + 1 or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        raise ReplayError(f"{name} must be {rows + 1} strictly rising numbers from 0, for {rows} completion tokens.")
    return np.diff(offsets)


def check_mask(mask: Support, completion: np.ndarray) -> None:
    counts = mask.counts.numpy()
    if len(counts) != len(completion):
        raise ReplayError(f"The sampling mask has {len(counts)} rows for {len(completion)} completion tokens.")
    if not counts.all():
        raise ReplayError(f"Row {counts.argmin()} of the sampling mask is empty, yet a token was sampled from it.")
    check_holds_sampled(mask, completion)


def check_member_logprobs(support: Support) -> None:
    """Every member has a real logprob. A mask's add up to 1 in each row, and a head's to at most 1."""
    if support.logprobs is None:
        return
    logprobs, rows = support.logprobs.numpy().astype(np.float64), member_rows(support.counts.numpy())
    unusable = ~((logprobs > LOGPROB_SENTINEL) & (logprobs <= HIGHEST_LOGPROB))
    if unusable.any():
        member = unusable.argmax()
        raise ReplayError(
            f"Row {rows[member]} of the support gives token {support.ids[member]} the logprob {logprobs[member]}. "
            "A member must have a finite logprob of at most 0, and no -9999."
        )
    mass = np.bincount(rows, np.exp(logprobs), len(support))
    wrong = (np.abs(mass - 1) if support.replayed else mass - 1) > MASS_TOLERANCE
    if wrong.any():
        raise ReplayError(
            f"The probabilities in row {wrong.argmax()} of the support add up to {mass[wrong.argmax()]:.6f}. Those of "
            "a sampling mask must add up to 1 (on vLLM, with --logprobs-mode processed_logprobs), and those of a "
            "top-k head (replayed=False) to at most 1."
        )


def sampled_logprobs(mask: Support, completion: np.ndarray, reported: Any = None) -> np.ndarray:
    """[C] from a mask with member logprobs. Where the payload also `reported` them, the two must agree."""
    check_mask(mask, completion)
    check_member_logprobs(mask)
    assert mask.logprobs is not None
    logprobs = mask.logprobs.numpy()[mask.ids.numpy() == np.repeat(completion, mask.counts.numpy())]
    if reported is None:
        return logprobs
    reported = floats(reported, "logprobs")
    if len(reported) == len(logprobs):
        differs = (np.abs(reported - logprobs) > MASS_TOLERANCE) & (reported > LOGPROB_SENTINEL)
        if differs.any():
            row = differs.argmax()
            raise ReplayError(
                f"Completion token {row} has logprob {reported[row]:.5f}, but {logprobs[row]:.5f} in its support."
            )
    return reported


def with_candidate_logprobs(mask: Support, candidates: Candidates) -> Support:
    """The mask with the logprobs of those members that are among the candidates, and NaN for the others."""
    rows = member_rows(mask.counts.numpy()).tolist()
    found = [candidates[row].get(token) for row, token in zip(rows, mask.ids.tolist(), strict=True)]
    logprobs = floats(found, "top_logprobs")
    return Support(mask.ids, mask.counts, np.where(logprobs > LOGPROB_SENTINEL, logprobs, np.nan))


def head_of(candidates: Candidates, size: int) -> Support | None:
    """The `size` likeliest candidates of each row.

    A group that ties across the cut is left out whole, since the sampled token's place at the front of the list
    would otherwise decide which of them stay.
    """
    if size < 1:
        return None
    rows = [_likeliest(row.items(), size) for row in candidates]
    ids = token_ids([token for row in rows for token, _ in row], "top_logprobs")
    return Support(ids, [len(row) for row in rows], [logprob for row in rows for _, logprob in row], replayed=False)


def _likeliest(row: Iterable[tuple[int, float | None]], size: int) -> list[tuple[int, float]]:
    usable = [(token, logprob) for token, logprob in row if logprob is not None and logprob > LOGPROB_SENTINEL]
    usable.sort(key=lambda member: -member[1])
    if len(usable) <= size:
        return usable
    return [member for member in usable[:size] if member[1] > usable[size][1]]
