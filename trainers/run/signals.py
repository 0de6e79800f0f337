"""Turn SIGTERM, SIGHUP and Ctrl-C into a stop at the next point where the weights are those of a whole step.

A launcher kills its processes seconds after it passes a signal on, and a step can take minutes. So a step that has
changed no weight yet is given up. A resumed run takes it again, from the same seeds.
"""

import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch.distributed as dist

from replay import distributed
from replay.errors import ReplayError

T = TypeVar("T")

# A launcher forwards the signal that its whole process group has just had.
_ECHO_SECONDS = 1.0
_POLL_SECONDS = 0.25
_replaced_handlers: dict[int, Any] = {}


class Stopped(Exception):
    """Raised on all ranks together, after a signal to any."""


class _Interrupt(BaseException):
    """Not an `Exception`, which would count as the failure of whatever reward or environment was running."""


class StopRequest:
    """Notes a signal to any rank, and ends the waits of all. A second Ctrl-C leaves at once, without saving."""

    def __init__(self) -> None:
        self._signal = 0
        self._received_at = 0.0
        self._may_interrupt = False
        self._cancel: Callable[[], None] | None = None

    def agreed(self) -> int:
        """A collective. The signal that any rank has had, or 0."""
        return max(distributed.gather_json(self._signal))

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

    def cancellably(self, collective: Callable[[], None], cancel: Callable[[], None]) -> None:
        """Run a collective, which one rank cannot leave alone. A signal calls `cancel`, to make it fail on all."""
        self.check()
        self._cancel = cancel
        try:
            collective()
        except ReplayError:
            self.check()
            raise
        finally:
            self._cancel = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A collective. Handle the signals inside the block. Python allows that only on the main thread."""
        key = distributed.on_main_rank(lambda: f"stop/{secrets.token_hex(8)}")
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        ended, (reader, writer) = threading.Event(), socket.socketpair()
        reader.settimeout(_POLL_SECONDS)
        writer.setblocking(False)
        watcher = threading.Thread(target=self._watch, args=(reader, key, ended), name="signals", daemon=True)
        previous_wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
                _replaced_handlers[number] = signal.signal(number, self._handle) or signal.SIG_DFL
        watcher.start()
        with reader, writer:
            try:
                yield
            finally:
                ended.set()
                writer.shutdown(socket.SHUT_WR)
                watcher.join()
                _restore_handlers(previous_wakeup)

    def _handle(self, number: int, frame: object) -> None:
        if not self._signal:
            self._signal, self._received_at = number, time.monotonic()
            _announce()
        elif time.monotonic() - self._received_at < _ECHO_SECONDS:
            return
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._may_interrupt:
            raise _Interrupt

    def _watch(self, wakeups: socket.socket, key: str, ended: threading.Event) -> None:
        """Pass a signal between ranks. A rank that waits in a collective runs no handler, but this thread runs."""
        store = cast(Any, dist.group.WORLD).get_group_store() if distributed.world_size() > 1 else None
        number = 0
        with suppress(dist.DistError):  # The store goes with its rank.
            while number not in _replaced_handlers and not ended.is_set():
                try:
                    number = int.from_bytes(wakeups.recv(1))
                except TimeoutError:
                    number = int(store.get(key)) if store is not None and store.check([key]) else 0
            if store is not None and not ended.is_set():
                store.set(key, str(number))
        # Again and again, since a reward may swallow the interrupt, or wait for its own threads as it unwinds.
        while not ended.is_set():
            if self._may_interrupt or not self._signal:
                signal.pthread_kill(
                    cast(int, threading.main_thread().ident), signal.SIGTERM if self._signal else number
                )
            if not ended.wait(_ECHO_SECONDS) and (cancel := self._cancel):
                with suppress(OSError):
                    cancel()


def _announce() -> None:
    """Say that the run is stopping, without `print`, which is not safe in a handler."""
    for descriptor, text in ((1, b"\n"), (2, b"Stopping, with a checkpoint. Ctrl-C again leaves without one.\n")):
        try:
            os.write(descriptor, text)
        except OSError:  # The terminal has hung up, and any library's next write would fail before the save.
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _restore_handlers(wakeup: int = -1) -> None:
    """Give the signals back, when a run ends or in a child that it forked."""
    if _replaced_handlers:
        signal.set_wakeup_fd(wakeup)
    while _replaced_handlers:
        number, handler = _replaced_handlers.popitem()
        signal.signal(number, handler)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


# A reward's child has to die of SIGTERM, or `Pool.terminate` waits for ever. Signals are held back across the fork,
# since one that came before the child had dropped our handler would be lost.
os.register_at_fork(
    before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, _replaced_handlers),
    after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, _replaced_handlers),
    after_in_child=_restore_handlers,
)
