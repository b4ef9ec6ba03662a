"""Helper threads. None keeps the process from exiting, or stays while there is no work.

A signal handler can raise an exception, or call the library, between any two steps of the main
thread. So what a caller runs here leaves nothing half done that another caller would wait for.
"""

from __future__ import annotations

import _thread
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

#: The contexts that each helper thread runs in, unless it is for the user's own code.
contexts: set[Callable[[], AbstractContextManager[object]]] = set()


def spawn(name: str, target: Callable[[], object], *, runs_users_code: bool = False) -> None:
    def run() -> None:
        with ExitStack() as stack:
            for context in () if runs_users_code else list(contexts):
                stack.enter_context(context())
            target()

    start_thread(name, run)


def start_thread(name: str, run: Callable[[], object]) -> None:
    """Start a daemon thread. Every helper starts here, so that a simulation can replace them."""

    def start() -> None:
        threading.Thread(target=run, name=f"result-backends-{name}", daemon=True).start()

    if threading.get_ident() == threading.main_thread().ident:
        _thread.start_new_thread(start, ())  # Thread.start does not survive an interruption
    else:
        start()


class Background:
    """Runs ``work`` on one thread at a time. If it ends while ``pending()``, it runs again."""

    def __init__(self, name: str, work: Callable[[], None], pending: Callable[[], object]) -> None:
        self._name = name
        self._work = work
        self._pending = pending
        self._one_at_a_time = threading.Lock()
        #: Holds one item until the newest thread has finished.
        self._running: list[bool] = []

    @property
    def running(self) -> bool:
        return bool(self._running)

    def wake(self) -> None:
        """Call this after making ``pending()`` true."""
        if not self._running:
            running = [True]
            spawn(self._name, partial(self._run, running))
            self._running = running

    def join(self, timeout: float) -> None:
        """Wait a while for the work to end."""
        end = time.monotonic() + timeout
        while self._running and time.monotonic() < end:
            time.sleep(0.001)

    def _run(self, running: list[bool]) -> None:
        with self._one_at_a_time:
            try:
                self._work()
            finally:
                running.clear()
        if self._pending():
            self.wake()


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
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._threads = 0
        self._idle = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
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
        with self._lock:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, self._LINGER)
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads -= 1
            return None
