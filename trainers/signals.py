"""Turn SIGTERM and Ctrl-C into a request to stop after the step under way."""

import os
import signal
import threading
import time
from typing import Any, Self

from replay.metrics.collective import gather_json

# A launcher forwards the signal that its whole process group has just had.
_ECHO_SECONDS = 1.0


class StopRequest:
    """A second Ctrl-C leaves at once, without saving."""

    def __init__(self) -> None:
        self._signal = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def agreed(self) -> int:
        """The signal that any rank has had, or 0. A collective."""
        return max(gather_json(self._signal))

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
            os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C again leaves without one.\n")
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            raise KeyboardInterrupt
