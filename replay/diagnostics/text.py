"""What people read: counts and lists in words, the text of tokens, and the tokens with the worst mismatch."""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

Decode = Callable[[list[int]], str]

_UNFINISHED_CHARACTER = "\ufffd"
_LOOK_BACK = 6
_WIDTH = 110
# Control characters but tab and newline, the marks that reorder the text around them, and lone surrogates.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], separator: str = "; ", limit: int = 3) -> str:
    """List the first few items, and say how many more there are."""
    listed = list(items)
    return separator.join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def visible(text: str) -> str:
    """`text` with the characters spelt out that could disturb a terminal or a page."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def as_setting(value: Any) -> str:
    """As it is written on the trainer's command line."""
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def paragraph(text: str, indent: str = "") -> str:
    """Wrap text without breaking flags and paths, so that they can be copied."""
    return textwrap.indent(textwrap.fill(visible(text), _WIDTH, break_long_words=False, break_on_hyphens=False), indent)


@dataclass(frozen=True, eq=False)
class ScoredTokens:
    """One sequence of T tokens, C of them completion. Its text and routes are fetched only when they are shown.

    Attributes:
        texts: gives the text of each token from one position up to another.
        sampler, trainer: [C] logprobs. A token where either is not finite is left out.
        disagreement: gives [T-1, L]: 0 or 1, and NaN where no route was replayed.
    """

    origin: str
    reward: float | None
    prompt_length: int
    texts: Callable[[int, int], Sequence[str]]
    sampler: np.ndarray
    trainer: np.ndarray
    disagreement: Callable[[], np.ndarray | None]

    @cached_property
    def live(self) -> np.ndarray:
        return np.isfinite(self.sampler) & np.isfinite(self.trainer)

    @cached_property
    def gaps(self) -> np.ndarray:
        """The absolute log ratios, and -1 for a token that is left out."""
        gaps = np.full(len(self.live), -1.0)
        gaps[self.live] = np.abs(self.trainer[self.live] - self.sampler[self.live])
        return gaps

    def context(self, position: int, tokens: int) -> str:
        return "".join(self.texts(max(0, position - tokens), position))


@dataclass(frozen=True)
class WorstToken:
    """The token at `position` of sequence number `sample`. `context` is the text before it."""

    sample: int
    position: int
    text: str
    context: str
    sampler_logprob: float
    trainer_logprob: float


def worst_tokens(sequences: Sequence[ScoredTokens], limit: int, context_tokens: int) -> list[WorstToken]:
    """List the tokens with the largest gaps. One that several samples drew after the same text is listed once."""
    ranked = sorted(
        (-sequence.gaps[index], sample, int(index))
        for sample, sequence in enumerate(sequences)
        for index in np.argsort(-sequence.gaps, kind="stable")[:limit]
        if sequence.live[index]
    )
    worst: dict[tuple[int, str, str], WorstToken] = {}
    for _, sample, index in ranked:
        sequence = sequences[sample]
        position = sequence.prompt_length + index
        text, context = sequence.texts(position, position + 1)[0], sequence.context(position, context_tokens)
        logprobs = float(sequence.sampler[index]), float(sequence.trainer[index])
        worst.setdefault((position, text, context), WorstToken(sample, position, text, context, *logprobs))
        if len(worst) == limit:
            break
    return list(worst.values())


def decoder_of(tokenizer: Any) -> Decode | None:
    """The tokenizer's `decode`, with spaces left as they are and ids beyond its vocabulary shown as numbers."""
    if tokenizer is None:
        return None
    options = {"clean_up_tokenization_spaces": False} if getattr(tokenizer, "clean_up_tokenization_spaces", 0) else {}
    size = len(tokenizer) if isinstance(tokenizer, Sized) else np.inf

    def decode(ids: list[int]) -> str:
        text = tokenizer.decode([token for token in ids if token < size], **options)
        return text + "".join(f"<{token}>" for token in ids[-1:] if token >= size)

    return decode


def token_texts(decode: Decode | None, ids: Sequence[int], start: int, end: int) -> list[str]:
    """What each of `ids[start:end]` adds to the text.

    A token decoded alone can lose its leading space, or be part of a character. Such a character goes to the token
    that completes it.
    """
    if decode is None:
        return [f"<{token}>" for token in ids[start:end]]
    texts = []
    for index in range(start, end):
        window = list(ids[max(0, index - _LOOK_BACK) : index + 1])
        before, after = (decode(part).rstrip(_UNFINISHED_CHARACTER) for part in (window[:-1], window))
        texts.append(after[len(before) :] if after.startswith(before) else decode(window[-1:]))
    return texts
