"""Ends attempts on a server that has gone silent.

libpq has no read timeout: once connected, it waits for ever whatever statement_timeout and
keepalives say. PyMySQL's starts again with every byte. Shutting the socket down from another
thread ends either wait at once.
"""

from __future__ import annotations

import socket
import threading
from contextlib import suppress
from time import monotonic, sleep

from result_backends._runtime.process import spawn

_TICK = 0.05


class Attempt:
    __slots__ = ("cut", "deadline", "socket")

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        #: A duplicate of the connection's, so that its number cannot be reused under us.
        self.socket: socket.socket | None = None
        self.cut = False


class Watchdog:
    """Its thread runs only while there are attempts."""

    def __init__(self) -> None:
        self._attempts: dict[int, Attempt] = {}
        self._lock = threading.Lock()
        self._running = False
        self._busy = False

    def begin(self, timeout: float) -> Attempt:
        attempt = Attempt(monotonic() + timeout)
        with self._lock:
            self._attempts[threading.get_ident()] = attempt
            self._busy = True
            if not self._running:
                spawn("watchdog", self._run)
                self._running = True
        return attempt

    def guard(self, duplicate: socket.socket) -> None:
        """Name the socket of this thread's attempt."""
        if attempt := self._attempts.get(threading.get_ident()):
            attempt.socket = duplicate

    def end(self) -> None:
        with self._lock:
            self._attempts.pop(threading.get_ident(), None)

    def _run(self) -> None:
        while True:
            sleep(_TICK)
            with self._lock:
                if not (self._attempts or self._busy):
                    self._running = False
                    return
                self._busy = False
                now = monotonic()
                for attempt in self._attempts.values():
                    if attempt.socket is not None and attempt.deadline <= now:
                        attempt.cut = True
                        with suppress(OSError):
                            attempt.socket.shutdown(socket.SHUT_RDWR)
