"""Turn SIGTERM and Ctrl-C into a stop at the next point where the weights are those of a whole step.

A launcher kills its processes seconds after it passes a signal on, and a step can take minutes. So a step that has
changed no weight yet is given up. A resumed run takes it again, from the same seeds.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from replay import distributed
from replay.distributed import gather_json

T = TypeVar("T")

# A launcher forwards the signal that its whole process group has just had.
_ECHO_SECONDS = 1.0


class Stopped(Exception):
    """Raised on all ranks together, after a signal to any."""


class _Interrupt(BaseException):
    """Not an `Exception`, which would count as the failure of whatever reward or environment was running."""


class StopRequest:
    """A second Ctrl-C leaves at once, without saving."""

    def __init__(self) -> None:
        self._signal = 0
        self._received_at = 0.0
        self._may_interrupt = False
        self._previous: dict[int, Any] = {}

    def agreed(self) -> int:
        """The signal that any rank has had, or 0. A collective."""
        return max(gather_json(self._signal))

    def check(self) -> None:
        """A collective. Raises `Stopped` if any rank has had a signal."""
        if self.agreed():
            raise Stopped

    def interruptibly(self, action: Callable[[], T]) -> T:
        """`distributed.on_every_rank`, for an action that leaves the policy alone and so may be cut short anywhere."""

        def attempt() -> T | None:
            with suppress(_Interrupt):
                try:
                    self._may_interrupt = True
                    return None if self._signal else action()
                finally:
                    self._may_interrupt = False
            return None

        result = distributed.on_every_rank(attempt)
        self.check()
        return cast(T, result)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {each: signal.signal(each, self._note) for each in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for each, handler in self._previous.items():
            signal.signal(each, handler)

    def _note(self, number: int, frame: object) -> None:
        if not self._signal:
            self._signal, self._received_at = number, time.monotonic()
            # print is not safe inside a handler.
            os.write(2, b"\nStopping, with a checkpoint. Ctrl-C again leaves without one.\n")
            if self._may_interrupt:
                self._may_interrupt = False
                raise _Interrupt
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
