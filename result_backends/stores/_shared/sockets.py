"""Sockets that keep to an attempt's deadline, and extend it while bytes are moving."""

from __future__ import annotations

import _socket
import math
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from time import monotonic
from typing import Any, TypeVar

from result_backends._runtime import deadline
from result_backends._runtime.deadline import STRIDE, current

T = TypeVar("T")

#: How far an attempt may overrun, so that quick ones need not touch their socket's timeout.
_SLACK = 0.02
#: A request up to this size fits the kernel's buffer, and so is sent without a wait.
_SMALL = 4 * STRIDE
#: The most to offer at once. Each piece wakes the server, and each counts as progress.
_PIECE = 32 * STRIDE
#: Seconds between two looks at the kernel's counters.
_LOOK_EVERY = 0.1
# tcpi_bytes_acked and tcpi_bytes_received, in struct tcp_info.
_COUNTERS = struct.Struct("=120xQQ")


def bytes_moved(connection: socket.socket) -> int:
    """The bytes that have crossed the link so far, both ways. Only Linux tells; else 0.

    Those that we have sent but the kernel still holds, which can be megabytes, do not count.
    """
    if sys.platform != "linux":
        return 0
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _COUNTERS.size)
        return sum(_COUNTERS.unpack(info))
    except (OSError, struct.error):  # closed, or a Unix socket
        return 0


def forget_tls_errors() -> None:
    """Empty this thread's OpenSSL error queue.

    With OpenSSL 3.6, Python leaves a broken pipe's error there, and takes it for the outcome of
    every later read, on any connection. It empties the queue when it rejects a list of ciphers.
    """
    if ssl := sys.modules.get("ssl"):
        with suppress(ssl.SSLError):
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none such")


class TimedSocket:
    """A connected socket whose sends and receives end with the attempt."""

    def __init__(self, inner: socket.socket) -> None:
        self._inner = inner
        self._socket_timeout = (inner.gettimeout() or math.inf) - _SLACK
        #: Bytes received since the last request, or since they last counted as progress.
        self._received = 0
        #: While the kernel may still be sending a large request: its count when we last looked.
        self._moved: int | None = None
        self.pending = getattr(inner, "pending", int)

    def settimeout(self, seconds: float | None) -> None:
        self._inner.settimeout(seconds)
        self._socket_timeout = math.inf if seconds is None else seconds - _SLACK

    def progressed(self) -> None:
        current().extend()

    def sendall(self, data: bytes) -> None:
        self._received = 0
        if len(data) <= _SMALL:
            if self._moved is None and current().end - monotonic() >= self._socket_timeout:
                return self._inner.sendall(data)  # as _step would, but sooner
            return self._step(self._inner.sendall, data)
        self._moved = bytes_moved(self._inner)
        rest = memoryview(data)
        while rest:
            rest = rest[self._step(self._inner.send, rest[:_PIECE]) :]
            self.progressed()
        return None

    def recv(self, size: int, flags: int = 0) -> bytes:
        data = self._step(self._inner.recv, size, flags)
        self._count(len(data))
        return data

    def recv_into(self, buffer: bytearray) -> int:
        if self._moved is None and current().end - monotonic() >= self._socket_timeout:
            size = self._inner.recv_into(buffer)  # as _step would, but sooner
        else:
            size = self._step(self._inner.recv_into, buffer)
        self._count(size)
        return size

    def _count(self, size: int) -> None:
        self._moved = None
        self._received += size
        if self._received >= STRIDE:
            self._received = 0
            self.progressed()

    def _step(self, step: Callable[..., T], *args: Any) -> T:
        if self._moved is None and current().end - monotonic() >= self._socket_timeout:
            return step(*args)
        usual = self._inner.gettimeout()
        try:
            return self._with_time_left(math.inf if usual is None else usual, step, args)
        finally:
            self._inner.settimeout(usual)

    def _with_time_left(self, usual: float, step: Callable[..., T], args: Any) -> T:
        """The driver's ``usual`` timeout holds too, as a limit on silence."""
        silent_since = monotonic()
        while (left := deadline.left()) > 0:
            seconds = max(0.0, min(left, silent_since + usual - monotonic()))
            last_try = self._moved is None or seconds <= _LOOK_EVERY
            self._inner.settimeout(min(seconds if last_try else _LOOK_EVERY, 1e6))
            try:
                return step(*args)
            except (TimeoutError, BlockingIOError) as exc:
                if isinstance(exc, TimeoutError) and exc.errno:  # the kernel has given up
                    raise
                if (
                    self._moved is not None
                    and (moved := bytes_moved(self._inner)) >= self._moved + STRIDE
                ):
                    self._moved, silent_since = moved, monotonic()
                    self.progressed()
                elif last_try:
                    raise
        raise TimeoutError("timed out")


# The rest is the inner socket's. A __getattr__ would slow every use of the attributes above.
# Eventlet's class, which replaces the standard one, does not list all that it has.
for _name in {*dir(socket.socket), *dir(_socket.socket)} - set(dir(TimedSocket)):
    if not _name.startswith("_"):
        setattr(TimedSocket, _name, property(attrgetter(f"_inner.{_name}")))
