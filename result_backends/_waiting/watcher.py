"""The one thread that keeps all of a backend's waits, and decides when each id is read.

Only the watcher's thread touches its tables; everyone else posts to its inbox. So a waiter never
does I/O or takes a lock, and a finalizer or a signal handler can post from anywhere. The reads
run on other threads, so that a large or stalled one holds up no other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Protocol

from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, READY_STATES, Record
from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import Background, Workers
from result_backends._waiting.listener import Listener
from result_backends._waiting.polling import ReadQueue
from result_backends.errors import BackendError

_FASTEST = 0.002
_SLOWEST = 0.512
#: The pause between two reads of an id is about the age of its wait, divided by this.
_READS_PER_AGE = 4
#: How long the threads stay after the last waiter has gone, in case another is on its way.
_LINGER = 0.1
#: The same with push, which may have taken a login to set up.
_LINGER_WITH_PUSH = 1.0
#: The ids of a wait for more than this many are read apart, so that they delay no small wait.
_FEW = 16
#: After a change, the id of an eager waiter is read as that of a wait of this age.
_AGE_AFTER_A_CHANGE = 0.04
_MOST_READERS = 64


class Waiter(Protocol):
    """Hears of the records that it waits for.

    All but ``begin`` run on the watcher's threads, and must be quick.
    """

    task_ids: Sequence[str]
    #: Whether one change makes another likely, so that the id is read more often again.
    eager: bool

    def begin(self) -> None: ...

    def wants(self, task_id: str, record: Record | None) -> bool:
        """Return whether it has a use for this record's payload.

        If not, it may be shown the head.
        """

    def see(self, task_id: str, record: Record | None) -> bool:
        """Take one reading. Returns whether the waiter has finished with that id."""

    def read_failed(self, error: Exception, fatal: bool) -> None: ...

    def time_left(self) -> float | None: ...


class _Watched:
    __slots__ = (
        "alone",
        "due",
        "in_bulk",
        "reading",
        "since",
        "stale",
        "subscribed",
        "waiters",
        "woken",
    )

    def __init__(self) -> None:
        #: For each, how many reads had begun when it came. Those may predate what it waits for.
        self.waiters: dict[Waiter, int] = {}
        self.since = 0.0
        self.due = math.inf
        self.subscribed = False
        self.in_bulk = True
        #: Whether its payload could not be fetched. It is then read alone, to fail no other.
        self.alone = False
        #: Whether it is in a backlog or being read, and whether it must then be read again.
        self.reading = self.stale = False
        #: Whether push has told of a write, which a cache may not have yet.
        self.woken = False


class _Outcome:
    """Tells how one read went."""

    def __init__(self) -> None:
        #: After an error, only the ids that need no other read.
        self.found: dict[str, Record | None] = {}
        self.error: Exception | None = None
        #: Whether an error came only while large payloads were fetched.
        self.has_heads = False


def _may_be_behind(record: Record) -> bool:
    """Return whether this may be a hot tier's stale copy.

    Only tiers name a source, and a ready copy ends a wait whatever the durable tier is doing.
    """
    return record.source is not None and record.state not in READY_STATES


class Watcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._store = engine.store
        self._inbox: Inbox[Callable[[], None]] = Inbox()
        self._thread = Background("watcher", self._run, self._inbox.__len__)
        self._readers = Workers("reader", _MOST_READERS)
        self._watched: dict[str, _Watched] = {}
        self._due: dict[float, set[str]] = {}
        #: By shard, by whether their ids are wanted only in bulk, and by ``alone``.
        self._backlogs: dict[tuple[Hashable, bool, bool], ReadQueue] = {}
        self._reads_begun = 0
        self._listener: Listener | None = None
        self._push = self._store.push is not None
        self._closed = False

    def add(self, waiter: Waiter) -> None:
        waiter.begin()
        self._inbox.put(partial(self._add, waiter))
        self._thread.wake()

    def remove(self, waiter: Waiter) -> None:
        if self._thread.running:
            self._inbox.put(partial(self._remove, waiter))

    def close(self) -> None:
        """End every wait with an error, and give the threads a moment to let go of the store."""
        self._closed = True
        self._inbox.put(lambda: None)
        self._thread.join(1.0)

    def _run(self) -> None:
        busy = True
        while busy:
            try:
                busy = self._step()
            except Exception as exc:
                # A waiter that was left without a thread would hang.
                self._abort(self._watched, exc)
        self._backlogs.clear()
        if self._listener is not None:
            self._listener.stop(wait=self._closed)
            self._listener = None

    def _step(self) -> bool:
        """Run what is in the inbox, and start the reads that are due. Returns whether to go on."""
        moments = [*self._due, *(backlog.next_read_at() for backlog in self._backlogs.values())]
        soonest = min((moment for moment in moments if moment is not None), default=None)
        idle = True
        with suppress(Empty):
            linger = _LINGER if self._listener is None else _LINGER_WITH_PUSH
            self._inbox.get(linger if soonest is None else soonest - monotonic())()
            idle = False
        for _ in range(len(self._inbox)):
            self._inbox.get()()
        if self._closed:
            self._abort(self._watched, BackendError("the backend was closed during the wait"))
        if self._listener is not None and self._listener.unsupported:
            self._push, self._listener = False, None
        self._start_reads()
        reading = any(backlog.reads for backlog in self._backlogs.values())
        return reading or bool(self._watched) or not (idle or self._closed)

    def _start_reads(self) -> None:
        now, sharded = monotonic(), self._store.traits.sharded
        for due in [due for due in self._due if due <= now]:
            for task_id in self._due.pop(due):
                watched = self._watched[task_id]
                watched.due, watched.reading = math.inf, True
                shard = self._store.shard(task_id) if sharded else None
                key = shard, watched.in_bulk, watched.alone
                if key not in self._backlogs:
                    self._backlogs[key] = ReadQueue(self._engine, one_by_one=watched.alone)
                self._backlogs[key].task_ids[task_id] = None
        for backlog in self._backlogs.values():
            if (moment := backlog.next_read_at()) is not None and moment <= now:
                asked = {task_id: self._watched[task_id] for task_id in backlog.begin(now)}
                self._reads_begun += 1
                woken = [task_id for task_id, watched in asked.items() if watched.woken]
                for task_id in woken:
                    asked[task_id].woken = False
                read = partial(self._read, backlog, now, asked, self._reads_begun, woken)
                self._readers.submit(read)

    def _read(
        self,
        backlog: ReadQueue,
        started: float,
        asked: Mapping[str, _Watched],
        number: int,
        woken: Sequence[str],
    ) -> None:
        """Runs on a reader's thread."""
        outcome = _Outcome()
        try:
            self._fetch(asked, woken, outcome)
        except Exception as exc:
            outcome.error = exc
        self._inbox.put(partial(self._finish_read, backlog, started, asked, number, outcome))

    def _fetch(
        self, asked: Mapping[str, _Watched], woken: Sequence[str], outcome: _Outcome
    ) -> None:
        """Heads first, and then the large payloads that somebody waits for."""
        store, found, large = self._store, outcome.found, dict[str, Record]()

        def take(records: Iterable[Record]) -> None:
            for record in records:
                task_id = record.task_id
                found.pop(task_id, None)
                wanted = record.payload == OMITTED and any(
                    waiter.wants(task_id, record) for waiter in list(asked[task_id].waiters)
                )
                (large if wanted else found)[task_id] = record

        take(store.heads(list(asked)))
        if behind := [i for i in woken if (head := found.get(i)) and _may_be_behind(head)]:
            take(store.heads(behind, True))
        if large:
            found |= dict.fromkeys(asked.keys() - found.keys() - large.keys())
            outcome.has_heads = True
            for record in store.read(list(large), any(task_id in large for task_id in behind)):
                found[record.task_id] = record

    def _finish_read(
        self,
        backlog: ReadQueue,
        started: float,
        asked: Mapping[str, _Watched],
        number: int,
        outcome: _Outcome,
    ) -> None:
        task_ids = [task_id for task_id in asked if self._watched.get(task_id) is asked[task_id]]
        found, error, unread = outcome.found, outcome.error, list[str]()
        if error is not None:
            unread = [task_id for task_id in task_ids if task_id not in found]
            task_ids = [task_id for task_id in task_ids if task_id in found]
        if error is None:
            backlog.succeeded(started, list(asked))
        elif outcome.has_heads and not any(watched.alone for watched in asked.values()):
            backlog.succeeded(started, list(asked))  # the fault may be that of one payload
            for task_id in unread:
                asked[task_id].alone, asked[task_id].reading = True, False
                self._schedule(task_id, 0.0)
        elif isinstance(fatal := backlog.failed(started, list(asked), error), Exception):
            self._abort(unread, fatal)
        else:
            backlog.task_ids |= dict.fromkeys(unread)
            for waiter in self._waiters(backlog.task_ids):
                waiter.read_failed(error, fatal=False)
        now = monotonic()
        for task_id in task_ids:
            self._show(task_id, found.get(task_id), number, now)

    def _show(self, task_id: str, record: Record | None, number: int, now: float) -> None:
        watched = self._watched[task_id]
        stale, watched.reading, watched.stale = watched.stale, False, False
        for waiter, reads_before in list(watched.waiters.items()):
            if waiter.eager and waiter.wants(task_id, record):
                watched.since = max(watched.since, now - _AGE_AFTER_A_CHANGE)
            if reads_before < number and waiter.see(task_id, record):
                self._drop(task_id, waiter)
        if not watched.waiters:
            return
        # Intervals are powers of two on one grid, so that ids of any age fall due together.
        # They shrink again before a deadline, so that a result that came in time is seen.
        left = min(waiter.time_left() or math.inf for waiter in watched.waiters)
        steps = max(1.0, min((now - watched.since) / _READS_PER_AGE, left / 2) / _FASTEST)
        interval = min(_SLOWEST, _FASTEST * 2 ** int(math.log2(steps)))
        self._schedule(task_id, 0.0 if stale else (now // interval + 1) * interval)
        if self._push and not watched.subscribed:
            watched.subscribed = True
            self._listener = self._listener or Listener(self._store, self._post_wake)
            self._listener.requests.append((task_id, True))

    def _schedule(self, task_id: str, due: float) -> None:
        watched = self._watched[task_id]
        if watched.reading:
            watched.stale = True
            return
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
            watched.waiters[waiter] = self._reads_begun
            watched.in_bulk = watched.in_bulk and len(waiter.task_ids) > _FEW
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
            for backlog in self._backlogs.values():
                backlog.task_ids.pop(task_id, None)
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
                self._watched[task_id].woken = True
                self._schedule(task_id, 0.0)
