"""Small pieces of the doctor's sentences."""

from collections.abc import Iterable, Mapping, Sequence

from replay.rollouts import Experience

_LISTED = 3


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Iterable[str], separator: str = "; ", limit: int = _LISTED) -> str:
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
