"""The layouts of a choice's `logprobs`: entries (generate, chat), parallel lists (completions) and offline maps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.errors import ReplayError
from replay.rollouts.formats.members import Candidates
from replay.values import as_list, as_mapping, brief, get, token_ids

_ID_STRING = re.compile(r"token_id:(-?[0-9]{1,12})")


@dataclass
class Logprobs:
    """One entry per token. `ids` and `candidates` are None unless the layout names its tokens by id."""

    values: list
    ids: list | None = None
    candidates: Candidates | None = None

    def without_first(self, count: int) -> "Logprobs":
        return Logprobs(self.values[count:], self.ids and self.ids[count:], self.candidates and self.candidates[count:])

    def check_belong_to(self, completion: np.ndarray) -> None:
        if len(self.values) != len(completion):
            raise ReplayError(f"There are {len(self.values)} logprobs for {len(completion)} completion tokens.")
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
    ids = _entry_ids(entries)
    if ids is None or max(map(len, tops), default=0) < 2:
        return Logprobs(values, ids)
    return Logprobs(values, ids, _candidates([(_entry_ids(top), [entry["logprob"] for entry in top]) for top in tops]))


def _from_lists(logprobs: Mapping) -> Logprobs:
    values = list(as_list(logprobs["token_logprobs"], "token_logprobs"))
    ids = _ids_in_strings(as_list(logprobs.get("tokens"), "logprobs.tokens")) or None
    tops = [as_mapping(top, "top_logprobs") for top in as_list(logprobs.get("top_logprobs"), "top_logprobs")]
    if ids is None or len(tops) != len(values) or max(map(len, tops), default=0) < 2:
        return Logprobs(values, ids)
    return Logprobs(values, ids, _candidates([(_ids_in_strings(list(top)), list(top.values())) for top in tops]))


def _from_maps(maps: list, completion: list) -> Logprobs:
    if len(maps) != len(completion):
        raise ReplayError(f"There are {len(maps)} logprobs for {len(completion)} completion tokens.")
    rows = [{token: get(entry, "logprob") for token, entry in (row or {}).items()} for row in maps]
    for position, (row, token) in enumerate(zip(rows, completion, strict=True)):
        if row and token not in row and token >= 0:
            raise ReplayError(f"Completion token {position} (id {token}) is not among the logprobs of its position.")
    values = [row.get(token) for row, token in zip(rows, completion, strict=True)]
    return Logprobs(values, None, rows if max(map(len, rows), default=0) > 1 else None)


def _entry_ids(entries: list | tuple) -> list | None:
    if entries and entries[0].get("token_id") is not None:
        return [entry.get("token_id") for entry in entries]
    return _ids_in_strings([entry.get("token") for entry in entries])


def _ids_in_strings(tokens: list | tuple) -> list[int] | None:
    """Text is never tokenised again: that need not give back the ids that were sampled."""
    ids = []
    for token in tokens:
        match = _ID_STRING.fullmatch(token) if isinstance(token, str) else None
        if match is None:
            return None
        ids.append(int(match[1]))
    return ids


def _candidates(rows: list[tuple[Any, list]]) -> Candidates | None:
    if any(ids is None for ids, _ in rows):
        return None
    return [dict(zip(ids, logprobs, strict=True)) for ids, logprobs in rows]
