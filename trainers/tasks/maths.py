"""The built-in reward: is the final answer right? Math-Verify does the parsing and comparing."""

import multiprocessing
import os
import re
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from functools import cache
from typing import Any

_THINKING = r"(\w+:)?(think|thought|reason)\w*\|?[>\]▷]"
_THINKING_STARTS = re.compile(rf"[<\[◁]\|?(start_|begin_of_)?{_THINKING}|<\|channel\|?>(analysis|thought)", re.I)
_THINKING_ENDS = re.compile(rf"[<\[◁]\|?(/|end_|end_of_){_THINKING}|<\|channel\|>final<\|message\|>|<channel\|>", re.I)
_MARKUP = re.compile(r".*<answer>|</answer>(?!.*<answer>).*|<\|\w+\|>", re.IGNORECASE | re.DOTALL)
_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?e[-+]?\d{1,3}\b", re.IGNORECASE)
_DELIMITED = r"(?<!\\)\$\$.+?\$\$|(?<!\\)\$.+?(?<!\\)\$|\\\(.+?\\\)|(?<!\\)\\\[.+?\\\]"
# Commands, lone letters, digits and signs, up to the end of a word or a sentence.
_BARE = (
    r"(?:\\[a-zA-Z]+(?:\{[a-zA-Z ]+\})?|\\[^a-zA-Z(\[]|(?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z'])"
    r"|[.,](?=\S)|, (?=[-\d\\(])|[-+*/=<>|!&^_{}()\[\]\d ])+"
)
_PIECES = re.compile(f"({_DELIMITED})|{_BARE}", re.DOTALL)
_FORMULA = re.compile(r"\\[a-zA-Z]|\^|[(\[].*\d.*,.*\d.*[)\]]|\d( ?[-+/] ?)?[a-z]|[a-z] ?[-+/] ?\d")
_WORD = re.compile(r"(?<!\S)[a-zA-Z]{2,}[.,:!]?(?!\S)")


def correct(
    completions: list[Any], answer: list[Any], tagged_replies: list[str] | None = None, **_: Any
) -> list[float]:
    """1 where the last reply, after its thinking, states the `answer` column's value, and otherwise 0.

    An answer may be a number, LaTeX, or a worked solution that ends in `#### number`, as in GSM8K.
    """
    texts = tagged_replies or [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions]
    replies = list(map(_after_thinking, texts))
    if threading.current_thread() is threading.main_thread():
        return _compare(replies, answer)
    # Math-Verify bounds its time with signals, which only a main thread gets. Unbounded, 9^9^9^9 would hang the run.
    return _helper_process().submit(_compare, replies, answer).result()


def _after_thinking(reply: str) -> str:
    """The final answer without its tags, or nothing if the thinking was cut off."""
    final = reply[max((end.end() for end in _THINKING_ENDS.finditer(reply)), default=0) :]
    return "" if _THINKING_STARTS.search(final) else _MARKUP.sub("", final).strip()


def _delimited(reply: str) -> str:
    """Put dollar signs round bare LaTeX, of which Math-Verify would read only a leading number."""

    def wrapped(piece: re.Match[str]) -> str:
        return f" ${piece[0].strip(' *')}$ " if not piece[1] and _FORMULA.search(piece[0]) else piece[0]

    reply = re.sub(r"√ ?(?:\(([^()]+)\)|(\d+|[a-z]))", r"\\sqrt{\1\2}", reply).replace("π", r"\pi ")
    if "\\boxed" in reply:
        return reply
    is_one_expression = not (_WORD.search(reply) or re.search(rf"{_DELIMITED}|\n|(?<!\\)\$|[:#]|\*\*|</", reply))
    return f"${reply.removesuffix('.')}$" if is_one_expression else _PIECES.sub(wrapped, reply)


def _compare(replies: list[str], answers: list[Any]) -> list[float]:
    from math_verify import parse, verify

    rewards = []
    for reply, answer in zip(replies, answers, strict=True):
        text = "" if answer is None else str(answer).rpartition("####")[2].strip()
        if _SCIENTIFIC.fullmatch(text):  # LaTeX would read the e of 1e-05 as Euler's number
            text, reply = (_SCIENTIFIC.sub(lambda number: f"{Decimal(number[0]):f}", each) for each in (text, reply))
        is_delimited = "\\boxed" in text or re.search(_DELIMITED, text, re.DOTALL)
        expected = parse(text if is_delimited else f"${text.removeprefix('$')}$") if text else []
        if not expected:
            raise ValueError(f"the answer {answer!r} is not a mathematical expression")
        rewards.append(float(reply == text or verify(expected, parse(_delimited(reply)))))
    return rewards


@cache
def _helper_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_live_as_long_as_parent)


def _live_as_long_as_parent() -> None:
    def leave_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(0)

    # A signal to the whole process group is for the trainer to act on, and must not read as a failed reward.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=leave_with_parent, daemon=True).start()
