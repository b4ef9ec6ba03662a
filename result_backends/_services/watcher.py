"""The one thread that reads for all of a backend's waiters, and the one that listens for push.

Only the watcher's thread touches its tables; everyone else posts to its inbox. So a waiter never
does I/O or takes a lock that a stalled read holds, and a finalizer can post from anywhere.
"""

from __future__ import annotations

import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from functools import partial
from time import monotonic, sleep
from typing import Protocol

from result_backends._core.batches import read_batches
from result_backends._core.engine import Engine
from result_backends._core.requests import Reads, read_once
from result_backends._core.store import Store
from result_backends._runtime.inbox import Inbox
from result_backends._runtime.process import spawn
from result_backends.errors import BackendError
from result_backends.events import logger
from result_backends.records import Record
from result_backends.retry.backoff import Exponential

_FASTEST = 0.002
_SLOWEST = 0.512
#: The pause between two reads of an id is about the age of its wait, divided by this.
_READS_PER_AGE = 4
#: How long the threads stay after the last waiter has gone, in case another is on its way.
_LINGER = 0.1
#: How soon the listener notices an id that it should subscribe to. Polling covers that gap.
_LISTEN = 0.01
_RECOVERY = Exponential(0.01, 1.0)
#: A wait outlasts any outage; the waiter's own timeout is its only limit.
_POLICY = {"always_retry": True, "max_retries": None, "call_timeout": None, "backoff": _RECOVERY}


class Waiter(Protocol):
    """Its methods but ``begin`` run on the watcher's thread, and must be quick."""

    task_ids: Sequence[str]

    def begin(self) -> None: ...

    def see(self, task_id: str, record: Record | None) -> bool:
        """Take one reading. Returns whether the waiter has finished with that id."""

    def read_failed(self, error: Exception, fatal: bool) -> None: ...

    def time_left(self) -> float | None: ...


class _Watched:
    __slots__ = ("due", "since", "subscribed", "waiters")

    def __init__(self) -> None:
        self.waiters: dict[Waiter, None] = {}
        self.since = 0.0
        self.due = math.inf
        self.subscribed = False


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._store = engine.store
        self._inbox: Inbox[Callable[[], None]] = Inbox()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._watched: dict[str, _Watched] = {}
        self._due: dict[float, set[str]] = {}
        #: For each shard whose last read failed: that read, and when to try it again.
        self._outages: dict[Hashable, tuple[Reads, float]] = {}
        self._listener: _Listener | None = None
        self._closed = False

    def add(self, waiter: Waiter) -> None:
        waiter.begin()
        with self._lock:
            self._inbox.put(partial(self._add, waiter))
            if self._thread is None:
                self._thread = spawn("watcher", self._run)

    def remove(self, waiter: Waiter) -> None:
        if self._thread is not None:
            self._inbox.put(partial(self._remove, waiter))

    def close(self) -> None:
        """End every wait with an error, and give the threads a moment to let go of the store."""
        self._closed = True
        thread = self._thread
        self._inbox.put(lambda: None)
        if thread is not None and thread is not threading.current_thread():
            thread.join(1.0)

    def _run(self) -> None:
        while True:
            try:
                busy = self._step()
            except Exception as exc:
                # A waiter that was left without a thread would hang.
                self._abort(self._watched, exc)
                busy = False
            if busy:
                continue
            if self._listener is not None:
                self._listener.stop(wait=self._closed)
                self._listener = None
            self._outages.clear()
            with self._lock:
                if not self._inbox:
                    self._thread = None
                    return

    def _step(self) -> bool:
        """Run what is in the inbox, then read the ids that are due. Returns whether to carry on."""
        pause = min(self._due) - monotonic() if self._due else _LINGER
        try:
            self._inbox.get(pause)()
        except queue.Empty:
            if not self._watched:
                return False
        for _ in range(len(self._inbox)):
            self._inbox.get()()
        if self._closed:
            self._abort(self._watched, BackendError("the backend was closed during the wait"))
            return False
        now = monotonic()
        task_ids = [task_id for due in self._due if due <= now for task_id in self._due[due]]
        for batch in read_batches(self._store, task_ids):
            self._poll(batch)
        return True

    def _poll(self, task_ids: Sequence[str]) -> None:
        shard = self._store.shard(task_ids[0])
        call, resume_at = self._outages.get(shard) or (None, 0.0)
        if resume_at <= monotonic():
            try:
                found = read_once(self._store, task_ids)
            except Exception as exc:
                call = call or Reads(
                    self._store, self._engine.settings.overridden(_POLICY), "wait", ()
                )
                call.batch = task_ids
                delay = call.next_delay(exc)
                if delay is None:
                    self._outages.pop(shard, None)
                    self._abort(task_ids, call.failure(exc))
                    return
                resume_at = monotonic() + delay
                self._outages[shard] = call, resume_at
                for waiter in self._waiters(task_ids):
                    waiter.read_failed(exc, fatal=False)
            else:
                self._outages.pop(shard, None)
                now = monotonic()
                for task_id in task_ids:
                    self._show(task_id, found.get(task_id), now)
                return
        for task_id in task_ids:
            self._schedule(task_id, resume_at)

    def _show(self, task_id: str, record: Record | None, now: float) -> None:
        watched = self._watched[task_id]
        for waiter in [waiter for waiter in watched.waiters if waiter.see(task_id, record)]:
            self._drop(task_id, waiter)
        if not watched.waiters:
            return
        # Intervals are powers of two on one grid, so that ids of any age fall due together.
        # They shrink again before a deadline, so that a result that came in time is seen.
        left = min(waiter.time_left() or math.inf for waiter in watched.waiters)
        steps = max(1.0, min((now - watched.since) / _READS_PER_AGE, left / 2) / _FASTEST)
        interval = min(_SLOWEST, _FASTEST * 2 ** int(math.log2(steps)))
        self._schedule(task_id, (now // interval + 1) * interval)
        if self._store.traits.push and not watched.subscribed:
            watched.subscribed = True
            self._listener = self._listener or _Listener(self._store, self._post_wake)
            self._listener.requests.append((task_id, True))

    def _schedule(self, task_id: str, due: float) -> None:
        watched = self._watched[task_id]
        if (task_ids := self._due.get(watched.due)) is not None:
            task_ids.discard(task_id)
            if not task_ids:
                del self._due[watched.due]
        watched.due = due
        if due < math.inf:
            self._due.setdefault(due, set()).add(task_id)

    def _add(self, waiter: Waiter) -> None:
        now = monotonic()
        for task_id in waiter.task_ids:
            watched = self._watched.setdefault(task_id, _Watched())
            watched.waiters[waiter] = None
            watched.since = now
            self._schedule(task_id, 0.0)

    def _remove(self, waiter: Waiter) -> None:
        for task_id in waiter.task_ids:
            if task_id in self._watched:
                self._drop(task_id, waiter)

    def _drop(self, task_id: str, waiter: Waiter) -> None:
        watched = self._watched[task_id]
        watched.waiters.pop(waiter, None)
        if not watched.waiters:
            self._schedule(task_id, math.inf)
            del self._watched[task_id]
            if watched.subscribed and self._listener is not None:
                self._listener.requests.append((task_id, False))

    def _waiters(self, task_ids: Iterable[str]) -> set[Waiter]:
        return {waiter for task_id in task_ids for waiter in self._watched[task_id].waiters}

    def _abort(self, task_ids: Iterable[str], error: Exception) -> None:
        task_ids = list(task_ids)
        for waiter in self._waiters(task_ids):
            waiter.read_failed(error, fatal=True)
        for task_id in task_ids:
            for waiter in list(self._watched[task_id].waiters):
                self._drop(task_id, waiter)

    def _post_wake(self, task_ids: list[str]) -> None:
        self._inbox.put(partial(self._wake, task_ids))

    def _wake(self, task_ids: list[str]) -> None:
        for task_id in task_ids:
            if task_id in self._watched:
                self._schedule(task_id, 0.0)


class _Listener:
    """Keeps one subscription in step with the watched ids. Any fault here only costs latency."""

    def __init__(self, store: Store, wake: Callable[[list[str]], None]) -> None:
        self.requests: deque[tuple[str, bool]] = deque()
        self._store = store
        self._wake = wake
        self._wanted: set[str] = set()
        self._stopped = False
        self._failures = 0
        self._thread = spawn("listener", self._run)

    def stop(self, wait: bool) -> None:
        self._stopped = True
        if wait:
            self._thread.join(0.5)

    def _run(self) -> None:
        while not self._stopped:
            try:
                self._listen()
            except Exception as exc:
                self._failures += 1
                logger.debug("push failed, polling goes on: %s", self._store.describe(exc))
                sleep(_RECOVERY(self._failures))

    def _take_requests(self) -> tuple[list[str], list[str]]:
        latest = dict(self.requests.popleft() for _ in range(len(self.requests)))
        added = [task_id for task_id, on in latest.items() if on and task_id not in self._wanted]
        removed = [task_id for task_id, on in latest.items() if not on and task_id in self._wanted]
        self._wanted.update(added)
        self._wanted.difference_update(removed)
        return added, removed

    def _listen(self) -> None:
        self._take_requests()
        added, removed = list(self._wanted), list[str]()
        with closing(self._store.subscribe()) as subscription:
            while not self._stopped:
                if removed:
                    subscription.remove(removed)
                if added:
                    subscription.add(added)
                if task_ids := subscription.poll(_LISTEN):
                    self._failures = 0
                    self._wake(task_ids)
                added, removed = self._take_requests()
