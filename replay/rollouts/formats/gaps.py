"""Find the tokens whose logprobs SGLang's chat stream left out. It drops every chunk that would add no text.

The ids come whole, at the end, so the number of missing logprobs is known. Some must lie in known places: before a
character that the next token does not spell, and at a closing stop token. If those account for all, the places are
settled. Otherwise a special token may hide anywhere, and a guess would shift logprobs onto other tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from replay.errors import ReplayError
from replay.values import get

_FRAGMENT = "\N{REPLACEMENT CHARACTER}"
_MISSING = {"logprob": None}


def with_gaps(choice: Mapping, ids: Sequence[int], shows_stop_token: bool) -> dict[str, list]:
    """The choice's logprobs, with a null for each token that has none. `choice["pieces"]` has its chunks' text."""
    entries = get(choice["logprobs"], "content", [])
    filled: list[Any] = []
    start, content, spelt = 0, "", ""
    for content, count in choice.get("pieces", ()):
        piece, was_whole = entries[start : start + count], not spelt.endswith(_FRAGMENT)
        spelt, start = _spelling(piece), start + count
        if was_whole and _follows_a_gap(content.lstrip(), spelt.lstrip(), count):
            filled.append(_MISSING)
        filled += piece
    # A stop token's logprob does come if its chunk had other text to send. The chunk then ends on text not shown.
    ends_on_text = bool(spelt) and (content.endswith(spelt) or spelt.endswith(_FRAGMENT))
    if choice.get("matched_stop") == ids[-1] and (ends_on_text or not entries) and not shows_stop_token:
        filled.append(_MISSING)
    if len(filled) != len(ids):
        raise ReplayError(
            f"There are {len(entries)} logprobs for {len(ids)} completion tokens. SGLang's chat stream sends none for "
            "a token that adds no text, and this one does not show which tokens those were. Use /generate, or sample "
            "without streaming."
        )
    return {"content": filled}


def _spelling(entries: Sequence[Mapping]) -> str:
    data = b"".join(bytes(entry.get("bytes") or str(entry.get("token")).encode()) for entry in entries)
    return data.decode(errors="replace")


def _follows_a_gap(content: str, spelt: str, tokens: int) -> bool:
    """Whether the text opens with a character that an earlier token began. Fragments in one chunk may spell it too."""
    return not content[:1].isascii() and content[0] != spelt[:1] and not (tokens > 1 and spelt.startswith(_FRAGMENT))
