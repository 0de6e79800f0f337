"""Pieces of the sentences that diagnostics write."""

import re
from collections.abc import Iterable, Mapping, Sequence

from replay.rollouts import Experience

# Control characters but tab and newline, the marks that reorder the text around them, and lone surrogates.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], separator: str = "; ", limit: int = 3) -> str:
    """The first few, and how many more there are."""
    listed = list(items)
    return separator.join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def where(chosen: Sequence[int], samples: Mapping[int, Experience]) -> str:
    """Nothing if every sample is meant, and otherwise a sentence that names them."""
    if len(chosen) == len(samples):
        return ""
    return f" This holds for {len(chosen)} of {len(samples)} sequences: {some(origins(chosen, samples))}."


def origins(chosen: Iterable[int], samples: Mapping[int, Experience]) -> list[str]:
    return [str(samples[sample].origin) for sample in chosen]


def visible(text: str) -> str:
    """`text` with the characters spelt out that could disturb a terminal or a page."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)
