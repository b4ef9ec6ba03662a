"""One deadline for all the steps of an attempt.

A driver's timeouts each bound one step, so a connect, a login and a reply that comes in pieces
add up without limit.
"""

from __future__ import annotations

import math
import socket
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from time import monotonic
from typing import Any, TypeVar

from result_backends._runtime.process import spawn

T = TypeVar("T")

_end = ContextVar("deadline", default=math.inf)
#: How far an attempt may overrun, so that quick ones need not touch their socket's timeout.
_SLACK = 0.02


def start(timeout: float) -> None:
    """Begin this thread's next attempt."""
    _end.set(monotonic() + timeout)


def left() -> float:
    return _end.get() - monotonic()


def connect_in_time(connect: Callable[[], T], discard: Callable[[T], object]) -> T:
    """Connect on another thread, since nothing interrupts a name lookup or libpq's login."""
    if (seconds := left()) <= 0:
        raise TimeoutError("timed out before connecting")
    made: Future[T] = Future()

    def run() -> None:
        try:
            made.set_result(connect())
        except BaseException as exc:
            made.set_exception(exc)

    try:
        spawn("connect", run)
    except RuntimeError:  # no new threads while the interpreter exits
        return connect()
    try:
        if not wait([made], min(seconds, 1e6)).done:
            raise TimeoutError("timed out while connecting")
    except BaseException:
        made.add_done_callback(lambda _: made.exception() or discard(made.result()))
        raise
    return made.result()


class TimedSocket:
    """A connected socket whose sends and receives end with the attempt."""

    def __init__(self, inner: socket.socket) -> None:
        self._inner = inner
        self._socket_timeout = (inner.gettimeout() or math.inf) - _SLACK
        # redis-py asks for these before every command, and __getattr__ is slow.
        self.fileno = inner.fileno
        self.pending = getattr(inner, "pending", int)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def sendall(self, data: bytes) -> None:
        if _end.get() - monotonic() >= self._socket_timeout:
            return self._inner.sendall(data)
        return self._with_time_left(self._inner.sendall, data)

    def recv(self, size: int, flags: int = 0) -> bytes:
        if _end.get() - monotonic() >= self._socket_timeout:
            return self._inner.recv(size, flags)
        return self._with_time_left(self._inner.recv, size, flags)

    def recv_into(self, buffer: bytearray) -> int:
        if _end.get() - monotonic() >= self._socket_timeout:
            return self._inner.recv_into(buffer)
        return self._with_time_left(self._inner.recv_into, buffer)

    def _with_time_left(self, step: Callable[..., T], *args: Any) -> T:
        if (seconds := left()) <= 0:
            raise TimeoutError("timed out")
        usual = self._inner.gettimeout()
        self._inner.settimeout(seconds if usual is None else min(usual, seconds))
        try:
            return step(*args)
        finally:
            self._inner.settimeout(usual)
