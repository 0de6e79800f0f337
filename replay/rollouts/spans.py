"""Stretches of a sequence: which weights sampled them, and which stand for media."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from replay.errors import ReplayError
from replay.values import as_list, brief, flags, get, integer


class WeightSpan(NamedTuple):
    """Completion tokens `start` up to but not including `end` were sampled by the weights labelled `version`."""

    version: str
    start: int
    end: int

    @property
    def step(self) -> int:
        """The number that ends the label. Engines say "default" until the trainer first sets one: that is step 0."""
        if self.version == "default":
            return 0
        number = re.search(r"(?<![0-9a-zA-Z.])[a-zA-Z]*([0-9]{1,15})$", self.version)
        if number is None:
            raise ReplayError(
                f"Weight version {brief(self.version)} does not end in a step number, so its age is unknown. "
                'Label weights like "12" or "step-12".'
            )
        return int(number[1])


class Placeholder(NamedTuple):
    """`length` tokens from position `offset` stand for one image, clip or sound; `is_embed` says which of them do."""

    offset: int
    length: int
    is_embed: tuple[bool, ...] | None = None


def as_weight_spans(spans: Any, completion_length: int) -> tuple[WeightSpan, ...]:
    result: list[WeightSpan] = []
    for span in as_list(spans, "weight_versions"):
        version, start, end = _fields(span, WeightSpan._fields)
        if isinstance(version, bool) or not isinstance(version, str | int):
            raise ReplayError(f"weight_versions needs spans of version, start and end, not {brief(span)}.")
        start, end = integer(start, "A weight span's start"), integer(end, "A weight span's end")
        if not (result[-1].end if result else 0) <= start <= end <= completion_length:
            raise ReplayError(
                f"weight_versions must be in order, without overlap and within the {completion_length} completion "
                f"tokens, but one span is [{start}, {end})."
            )
        if start < end:
            result.append(WeightSpan(str(version), start, end))
    return tuple(result)


def as_placeholders(placeholders: Any, num_tokens: int) -> dict[str, tuple[Placeholder, ...]] | None:
    if placeholders is None:
        return None
    if not isinstance(placeholders, Mapping):
        raise ReplayError(f"placeholders must map a modality to its spans, not {brief(placeholders)}.")
    result = {
        str(modality): tuple(
            _placeholder(span, num_tokens) for span in as_list(spans, "The placeholders of a modality")
        )
        for modality, spans in placeholders.items()
    }
    return {modality: spans for modality, spans in result.items() if spans} or None


def _placeholder(span: Any, num_tokens: int) -> Placeholder:
    offset, length, is_embed = _fields(span, Placeholder._fields)
    offset, length = integer(offset, "A placeholder's offset"), integer(length, "A placeholder's length")
    if offset + length > num_tokens:
        raise ReplayError(
            f"A placeholder covers positions {offset} to {offset + length - 1} of only {num_tokens} tokens. "
            "Use the prompt ids that the engine returned, in which media are expanded."
        )
    if is_embed is not None:
        is_embed = tuple(flags(is_embed, "is_embed").tolist())
        if len(is_embed) != length:
            raise ReplayError(f"A placeholder of {length} tokens has {len(is_embed)} is_embed flags.")
    return Placeholder(offset, length, is_embed)


def _fields(span: Any, names: tuple[str, ...]) -> list[Any]:
    if isinstance(span, list | tuple):
        return [*span, *[None] * len(names)][: len(names)]
    return [get(span, name) for name in names]
