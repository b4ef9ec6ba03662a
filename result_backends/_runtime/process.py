"""Things that belong to one process, such as connections."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from os import getpid, readlink
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")

#: Where a process's time of start comes in /proc/PID/stat, among the fields after its state.
_STARTED = 18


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


def process_mark(pid: int | None = None) -> str:
    """Return what tells a living process from all others, on any machine, or "" if nothing does.

    Only Linux says that much.
    """
    pid = pid or getpid()
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        container = readlink("/proc/self/ns/pid")
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return "" if state in b"ZX" else f"{pid} {int(fields[_STARTED])} {machine} {container}"


def is_running_here(mark: str) -> bool:
    """Return whether the process with this mark exists, perhaps paused, beside the calling one."""
    return bool(mark) and process_mark(int(mark.partition(" ")[0])) == mark
