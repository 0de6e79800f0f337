"""Read the logprobs, top logprobs and supports in a response, and check that they belong to its tokens."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.experience import LOGPROB_SENTINEL
from replay.rollouts.formats.arrays import unpack
from replay.rollouts.support import Support, check_holds_sampled, member_rows
from replay.values import as_list, as_mapping, brief, first, floats, get, token_ids

_ID_STRING = re.compile(r"token_id:(-?[0-9]{1,12})")
MASS_TOLERANCE = 1e-4
# Rounding can leave a certain token's logprob a little above 0.
HIGHEST_LOGPROB = 1e-3

Candidates = list[dict[int, float | None]]


@dataclass
class Logprobs:
    """One entry per token. `ids` and `candidates` are None unless the layout names its tokens by id."""

    values: list
    ids: list | None = None
    candidates: Candidates | None = None
    uncut: bool = False
    """The ranks show that no candidate made way for a sampled token."""

    def without_first(self, count: int) -> "Logprobs":
        return Logprobs(self.values[count:], self.ids and self.ids[count:], self.candidates and self.candidates[count:])

    def check_belong_to(self, completion: np.ndarray) -> None:
        _check_count(self.values, completion)
        if self.ids is not None:
            differs = token_ids(self.ids, "The logprobs' token list") != completion
            if differs.any():
                row = differs.argmax()
                raise ReplayError(
                    f"Completion token {row} is {completion[row]}, but its logprob is that of token {self.ids[row]}."
                )


def read_logprobs(logprobs: Any, completion: Any) -> Logprobs | None:
    logprobs = as_mapping(logprobs, "logprobs")
    if logprobs.get("content") is not None:
        return _from_entries(as_list(logprobs["content"], "logprobs.content"))
    if logprobs.get("token_logprobs") is not None:
        return _from_lists(logprobs)
    if logprobs.get("maps") is not None:
        return _from_maps(logprobs["maps"], completion)
    return None


def _from_entries(entries: list | tuple) -> Logprobs:
    try:
        values = [entry["logprob"] for entry in entries]
        tops = [entry.get("top_logprobs") or () for entry in entries]
    except (TypeError, KeyError):
        entry = next(entry for entry in entries if not isinstance(entry, Mapping) or "logprob" not in entry)
        raise ReplayError(f"Each entry of logprobs.content needs a logprob, but one is {brief(entry)}.") from None
    rows = ((_entry_ids(top), [entry["logprob"] for entry in top]) for top in tops)
    uncut = all(get(entry, "rank", np.inf) <= len(top) for entry, top in zip(entries, tops, strict=True))
    return Logprobs(values, _entry_ids(entries), _candidates(tops, rows), uncut)


def _from_lists(logprobs: Mapping) -> Logprobs:
    values = list(as_list(logprobs["token_logprobs"], "token_logprobs"))
    ids = _ids_in_strings(as_list(logprobs.get("tokens"), "logprobs.tokens")) or None
    tops = [as_mapping(top, "top_logprobs") for top in as_list(logprobs.get("top_logprobs"), "top_logprobs")]
    return Logprobs(values, ids, _candidates(tops, ((_ids_in_strings(top), top.values()) for top in tops)))


def _from_maps(maps: list, completion: list) -> Logprobs:
    _check_count(maps, completion)
    rows = [{token: get(entry, "logprob") for token, entry in (row or {}).items()} for row in maps]
    for position, (row, token) in enumerate(zip(rows, completion, strict=True)):
        if row and token not in row and token >= 0:
            raise ReplayError(f"Completion token {position} (id {token}) is not among the logprobs of its position.")
    values = [row.get(token) for row, token in zip(rows, completion, strict=True)]
    return Logprobs(values, None, rows if max(map(len, rows), default=0) > 1 else None)


def _check_count(logprobs: Any, completion: Any) -> None:
    if len(logprobs) != len(completion):
        raise ReplayError(f"There are {len(logprobs)} logprobs for {len(completion)} completion tokens.")


def _entry_ids(entries: list | tuple) -> list | None:
    if entries and entries[0].get("token_id") is not None:
        return [entry.get("token_id") for entry in entries]
    return _ids_in_strings([entry.get("token") for entry in entries])


def _ids_in_strings(tokens: Collection) -> list[int] | None:
    """The ids in strings such as "token_id:7", or None. Text is never tokenised again, which may give other ids."""
    matches = [match for token in tokens if isinstance(token, str) and (match := _ID_STRING.fullmatch(token))]
    return [int(match[1]) for match in matches] if len(matches) == len(tokens) else None


def _candidates(tops: list, rows: Iterable[tuple]) -> Candidates | None:
    """`rows` of ids and logprobs as dicts, if `tops` lists more than the sampled tokens and names them by id."""
    if max(map(len, tops), default=0) < 2:
        return None
    named = [dict(zip(*row, strict=True)) for row in takewhile(lambda row: row[0] is not None, rows)]
    return named if len(named) == len(tops) else None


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


def check_support(support: Support, completion: np.ndarray) -> None:
    """Check a support that an engine sent, in which, unlike in an `Experience`, no row may be empty."""
    counts = support.counts.numpy()
    if len(counts) != len(completion):
        raise ReplayError(f"The sampling mask has {len(counts)} rows for {len(completion)} completion tokens.")
    if not counts.all():
        raise ReplayError(f"Row {counts.argmin()} of the sampling mask is empty, yet a token was sampled from it.")
    check_holds_sampled(support, completion)


def check_not_positive(logprobs: np.ndarray, cure: str = "Pass logprobs, not logits, probabilities or losses.") -> None:
    if (positive := np.isfinite(logprobs) & (logprobs > HIGHEST_LOGPROB)).any():
        token = positive.argmax()
        raise ReplayError(f"Completion token {token} has the logprob {logprobs[token]:.4g}, above 0. {cure}")


def check_member_logprobs(support: Support) -> None:
    """Check that each row's probabilities are real and add up to 1, or to at most 1 if they are only the top ones."""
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
            "a sampling mask must add up to 1 (on vLLM, with --logprobs-mode processed_logprobs), and top "
            "logprobs (replayed=False) to at most 1."
        )


def sampled_logprobs(support: Support, completion: np.ndarray, reported: Any = None) -> np.ndarray:
    """[C] the sampled tokens' logprobs, from the support. If the payload also `reported` them, both must agree."""
    check_support(support, completion)
    check_member_logprobs(support)
    assert support.logprobs is not None
    logprobs = support.logprobs.numpy()[support.ids.numpy() == np.repeat(completion, support.counts.numpy())]
    reported = floats(first(reported, logprobs), "logprobs")
    _check_count(reported, completion)
    if (differs := (np.abs(reported - logprobs) > MASS_TOLERANCE) & (reported > LOGPROB_SENTINEL)).any():
        row = differs.argmax()
        raise ReplayError(f"Token {row} has logprob {reported[row]:.5f}, but {logprobs[row]:.5f} in its support.")
    return reported


def with_top_logprobs(
    support: Support | None, candidates: Candidates, completion: np.ndarray, uncut: bool
) -> Support | None:
    """Give the members of `support` their logprobs, NaN where unknown. Without a support, keep the top logprobs."""
    if support is None:
        # vLLM lists the sampled token first. Rows of two lengths are k candidates and k plus an unlikely sample. Rows
        # of one length may have been cut to k, in which case only k - 1 of them are sure to be the likeliest.
        lengths = {len(row) for row in candidates if row}
        return top_logprobs(candidates, min(lengths, default=0) - (len(lengths) == 1 and not uncut))
    check_support(support, completion)
    rows = member_rows(support.counts.numpy()).tolist()
    found = [candidates[row].get(token) for row, token in zip(rows, support.ids.tolist(), strict=True)]
    logprobs = floats(found, "top_logprobs")
    return Support(support.ids, support.counts, np.where(logprobs > LOGPROB_SENTINEL, logprobs, np.nan))


def top_logprobs(candidates: Candidates, size: int) -> Support | None:
    """The `size` likeliest candidates of each row.

    A group that ties across the cut is left out whole, since the sampled token's place at the front of the list
    would otherwise decide which of them stay.
    """
    if size < 1:
        return None
    rows = []
    for row in candidates:
        usable = {token: value for token, value in row.items() if value is not None and value > LOGPROB_SENTINEL}
        ranked = sorted(usable.items(), key=lambda member: -member[1])
        rows.append({token: value for token, value in ranked if len(ranked) <= size or value > ranked[size][1]})
    return Support.from_rows(map(list, rows), [row.values() for row in rows], replayed=False)
