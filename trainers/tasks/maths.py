"""The built-in reward: is the final answer right? Math-Verify does the parsing and comparing."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal
from functools import cache
from typing import Any


def correct(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 where the last reply states the `answer` column's value, and otherwise 0.

    An answer may be a number, LaTeX, or a worked solution that ends in `#### number`, as in GSM8K.
    """
    replies = [reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions]
    if threading.current_thread() is threading.main_thread():
        return _compare(replies, answer)
    # Math-Verify bounds its time with signals, which only a main thread gets. Unbounded, 9^9^9^9 would hang the run.
    return _helper_process().submit(_compare, replies, answer).result()


def _compare(replies: list[str], answers: list[Any]) -> list[float]:
    from math_verify import parse, verify

    rewards = []
    for reply, answer in zip(replies, answers, strict=True):
        # LaTeX would read the e of 1e-05 as Euler's number.
        written = format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer)
        text = "" if answer is None else written.rpartition("####")[2].strip()
        expected = parse(text if "$" in text or "\\boxed" in text else f"${text}$") if text else []
        if not expected:
            raise ValueError(f"the answer {answer!r} is not a mathematical expression")
        rewards.append(float(verify(expected, parse(reply))))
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
