"""Things that belong to one process, such as connections."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from os import getpid
from typing import Generic, TypeVar

T = TypeVar("T")


def this_process() -> str:
    """Return ``host:pid``."""
    return f"{socket.gethostname()}:{getpid()}"


class PerProcess(Generic[T]):
    """A value that is built on first use, and again in each forked child.

    A child keeps its parent's value referenced and untouched, so that no finalizer says
    goodbye on a socket that the parent still uses.
    """

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> T:
        pid = getpid()
        try:
            return self._values[pid]
        except KeyError:
            pass
        # Reentrant, since a signal handler may ask while its own thread is building.
        with self._locks.setdefault(pid, threading.RLock()):
            value = self._values.get(pid)
            return self._values.setdefault(pid, self._build()) if value is None else value

    def peek(self) -> T | None:
        """Return this process's value, if it has been built."""
        return self._values.get(getpid())

    def pop(self) -> T | None:
        """Hand over this process's value for closing; the next ``get`` builds a new one."""
        return self._values.pop(getpid(), None)
