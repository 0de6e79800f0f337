"""Token ids as text that is safe to show."""

import re
from collections.abc import Callable, Sequence

# Control characters but tab and newline, the marks that reorder the text around them, and lone surrogates.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNFINISHED_CHARACTER = "\ufffd"
_LOOK_BACK = 6


def visible(text: str) -> str:
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def token_texts(decode: Callable[[list[int]], str] | None, ids: Sequence[int], start: int, end: int) -> list[str]:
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
