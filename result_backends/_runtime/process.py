"""Things that belong to one process: connections and helper threads."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from os import getpid
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """A value that is built on first use, and again in each forked child.

    A child keeps its parent's value referenced and untouched, so that no finalizer says
    goodbye on a socket that the parent still uses.
    """

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        pid = getpid()
        try:
            return self._values[pid]
        except KeyError:
            pass
        with self._locks.setdefault(pid, threading.Lock()):
            value = self._values.get(pid)
            if value is None:
                value = self._values[pid] = self._build()
            return value

    def peek(self) -> T | None:
        """This process's value, if it has been built."""
        return self._values.get(getpid())

    def pop(self) -> T | None:
        """Hand over this process's value for closing; the next ``get`` builds a new one."""
        return self._values.pop(getpid(), None)


def spawn(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread that never keeps the process from exiting."""
    thread = threading.Thread(target=target, name=f"result-backends-{name}", daemon=True)
    thread.start()
    return thread


class Workers:
    """A thread pool that shrinks to nothing when idle.

    ``ThreadPoolExecutor`` keeps its threads and joins them at exit, which would make Ctrl-C
    wait for a silent server. Jobs must not raise.
    """

    _LINGER = 0.25

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._jobs: deque[Callable[[], object]] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._threads = 0
        self._idle = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._jobs.append(job)
            if len(self._jobs) <= self._idle:
                self._changed.notify()
            elif self._threads < self._most:
                spawn(self._name, self._work)
                self._threads += 1

    def _work(self) -> None:
        while job := self._next():
            job()
            del job  # or it would keep its results alive while the thread idles

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, self._LINGER)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads -= 1
            return None
