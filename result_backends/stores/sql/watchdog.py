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
from typing import Any, TypeVar

from result_backends._runtime.deadline import STRIDE, current
from result_backends._runtime.process import PerProcess
from result_backends._runtime.threads import Background
from result_backends.stores._shared.sockets import bytes_moved

T = TypeVar("T")

_TICK = 0.05


class Guard:
    """Watches one socket at a time, during each ``run``."""

    #: A duplicate of the connection's, so that its number cannot be reused under us.
    socket: socket.socket | None = None
    #: The socket's count of bytes when the attempt last made progress.
    moved: int | None = None
    #: Whether the socket may have been shut down.
    cut = False

    def __init__(self, is_connection_error: Callable[[BaseException], bool]) -> None:
        self._is_connection_error = is_connection_error
        self._watchdog = _watchdog.get()
        self.deadline = current()

    def run(self, work: Callable[..., T], args: tuple[Any, ...]) -> T:
        watchdog = self._watchdog
        self.deadline, self.moved = current(), None
        try:
            watchdog.guards.add(self)
            if not watchdog.used:
                watchdog.thread.wake()
                watchdog.used = True
            return work(*args)
        except Exception as exc:
            if self.cut and self._is_connection_error(getattr(exc, "orig", exc)):
                # It says that the connection was lost. MySQL's code, in front, must stay.
                codes = [arg for arg in exc.args if type(arg) is int]
                exc.args = (*codes, f"the server did not answer within {self.deadline.timeout:g} s")
            raise
        finally:
            watchdog.guards.discard(self)


class _Watchdog:
    """Checks every guard on a thread, which runs only while there are attempts."""

    def __init__(self) -> None:
        self.guards: set[Guard] = set()
        #: Whether there has been an attempt since the last tick. If so, the thread is running.
        self.used = False
        self.thread = Background("watchdog", self._watch, lambda: self.guards or self.used)

    def _watch(self) -> None:
        while self.guards or self.used:
            self.used = False
            sleep(_TICK)
            for guard in list(self.guards):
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
            if guard in self.guards:
                with suppress(OSError):
                    duplicate.shutdown(socket.SHUT_RDWR)


_watchdog = PerProcess(_Watchdog)
