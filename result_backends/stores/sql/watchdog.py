"""Ends attempts on a server that has gone silent, and extends those whose bytes are moving.

libpq has no read timeout: once connected, it waits for ever whatever statement_timeout and
keepalives say. PyMySQL's starts again with every byte. Shutting the socket down from another
thread ends either wait at once.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import TypeVar

from result_backends._runtime.deadline import STRIDE, Deadline
from result_backends._runtime.threads import Background
from result_backends.stores._shared.sockets import bytes_moved

T = TypeVar("T")

_TICK = 0.05


class Guard:
    """One attempt's use of a socket."""

    #: A duplicate of the connection's, so that its number cannot be reused under us.
    socket: socket.socket | None = None
    #: The socket's count of bytes when the attempt last made progress.
    moved: int | None = None
    cut = False

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline


class Watchdog:
    """Its thread runs only while there are attempts."""

    def __init__(self) -> None:
        self._guards: set[Guard] = set()
        self._used = False
        self._thread = Background("watchdog", self._watch, self._guards.__len__)

    def run(self, guard: Guard, work: Callable[[], T]) -> T:
        """Afterwards, ``guard.cut`` says whether the socket may have been shut down."""
        try:
            self._guards.add(guard)
            self._used = True
            self._thread.wake()
            return work()
        finally:
            self._guards.discard(guard)

    def _watch(self) -> None:
        while self._guards or self._used:
            self._used = False
            sleep(_TICK)
            for guard in list(self._guards):
                self._check(guard)

    def _check(self, guard: Guard) -> None:
        if (duplicate := guard.socket) is None:
            return
        moved = bytes_moved(duplicate)
        if guard.moved is None or moved < guard.moved:
            guard.moved = moved
        elif moved >= guard.moved + STRIDE:
            guard.moved = moved
            guard.deadline.extend()
        if guard.deadline.left() <= 0:
            guard.cut = True
            # If the attempt ends after this test, its caller sees the mark.
            if guard.socket is not None and guard in self._guards:
                with suppress(OSError):
                    duplicate.shutdown(socket.SHUT_RDWR)
