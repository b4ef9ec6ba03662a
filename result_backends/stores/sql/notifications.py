"""Push on PostgreSQL: LISTEN, and a NOTIFY after the writes that somebody waits for.

Commits that notify take turns across the whole server, so a write never notifies. It only asks
whether anyone waits: a listener holds a shared advisory lock for each of its ids, or one for all
ids if it has many. Those that are awaited are announced afterwards, many in one statement.
"""

from __future__ import annotations

import selectors
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from time import monotonic, sleep
from typing import Any
from zlib import crc32

from result_backends.errors import UnsupportedOperation
from result_backends.stores._shared.packing import utf8
from result_backends.stores.sql.connections import Link

#: The lock that stands for every id. No mark is negative.
_EVERY_ID = -1
#: A listener's most locks. The server's table has room for max_locks_per_transaction a connection,
#: and a process that listens has another connection that needs next to none.
_MOST_LOCKS = "current_setting('max_locks_per_transaction')::int * 3 / 2"
#: While writes overlap, the seconds between two announcements.
_GATHER = 0.005
#: A payload has under 8,000 bytes.
_MOST_IN_A_PAYLOAD = 700
#: A listener that has sent nothing for this many seconds checks its connection.
_PING_EVERY = 20.0
#: The server keeps every notification until each listener has read it. So it is told to end one
#: that nobody reads, as when a forked child has inherited the socket of a parent that is gone.
_END_IF_ABANDONED = (
    "SELECT set_config(name, '60000', false) FROM pg_settings "
    "WHERE name IN ('idle_session_timeout', 'tcp_user_timeout')"
)


def mark(text: str) -> int:
    """Return the number that stands for an id or a channel. A collision costs only a read."""
    return crc32(utf8(text)) >> 1


@lru_cache(64)
def is_awaited(channel: str) -> str:
    """Return SQL that tells whether a listener waits for ``:mark``. It keeps no lock."""
    locks = (f"{mark(channel)}, {key}" for key in (_EVERY_ID, "CAST(:mark AS INTEGER)"))
    return " OR ".join(
        f"CASE WHEN pg_try_advisory_lock({lock}) THEN NOT pg_advisory_unlock({lock}) ELSE true END"
        for lock in locks
    )


class Announcer:
    """Holds the marks that a process has yet to announce, which its writers' threads do."""

    def __init__(self) -> None:
        self.marks: deque[int] = deque()
        #: An item for each write that is under way. The last to end announces what is left.
        self.writes: set[object] = set()
        self._due_at = 0.0

    def take(self) -> list[str]:
        """Return the payloads to send now, if any."""
        if self.writes and monotonic() < self._due_at:
            return []
        self._due_at, marks = monotonic() + _GATHER, []
        with suppress(IndexError):
            for _ in range(len(self.marks)):
                marks.append(str(self.marks.popleft()))
        starts = range(0, len(marks), _MOST_IN_A_PAYLOAD)
        return [" ".join(marks[start : start + _MOST_IN_A_PAYLOAD]) for start in starts]


def notify(cursor: Any, channel: str, payloads: Iterable[str]) -> None:
    for payload in payloads:
        cursor.execute("SELECT pg_notify(%s, %s)", (channel, payload))


class Listening:
    """Listens on a connection of its own. ``ask`` runs a statement there and returns its rows."""

    poll_seconds = 0.05

    def __init__(self, link: Link, ask: Callable[[str], Sequence[Any]], channel: str) -> None:
        self._link = link
        self._ask = ask
        self._channel = channel
        #: The ids by their mark.
        self._wanted: dict[int, set[str]] = {}
        self._held: set[int] = set()
        #: Ids to report once their locks are held.
        self._new: list[str] = []
        self._ping_at = monotonic() + _PING_EVERY
        ((session, self._most_locks),) = ask(f"SELECT pg_backend_pid(), {_MOST_LOCKS}")
        if session != link.driver.info.backend_pid:
            raise UnsupportedOperation("a pooler such as PgBouncer does not keep a LISTEN")
        ask(_END_IF_ABANDONED)
        ask(f"LISTEN {channel}")

    def add(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self._wanted.setdefault(mark(task_id), set()).add(task_id)
        self._new += task_ids

    def remove(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            if others := self._wanted.pop(mark(task_id), set()) - {task_id}:
                self._wanted[mark(task_id)] = others

    def poll(self, timeout: float) -> list[str]:
        if self._hold_locks() and self._new:
            new, self._new = self._new, []
            return new
        marks = [int(m) for text in self._payloads(timeout) for m in text.split() if m.isdecimal()]
        task_ids = [task_id for each in marks for task_id in self._wanted.get(each, ())]
        if marks and not task_ids:
            sleep(_GATHER)  # so that others' news comes in batches
        return task_ids

    def _hold_locks(self) -> bool:
        """Take the wanted locks, and return whether it has all. A writer may briefly hold one."""
        wanted = set(self._wanted) if len(self._wanted) <= self._most_locks else {_EVERY_ID}
        if wanted != self._held or monotonic() >= self._ping_at:
            keys, space = list(wanted - self._held), mark(self._channel)
            calls = [f"pg_try_advisory_lock_shared({space}, {key})" for key in keys]
            calls += [f"pg_advisory_unlock_shared({space}, {key})" for key in self._held - wanted]
            ((answers,),) = self._ask(f"SELECT ARRAY[{', '.join(calls)}]::boolean[]")
            granted = answers[: len(keys)]
            self._held = wanted - {key for key, ok in zip(keys, granted, strict=True) if not ok}
            self._ping_at = monotonic() + _PING_EVERY
        return wanted == self._held

    def _payloads(self, timeout: float) -> list[str]:
        driver = self._link.driver
        if callable(driver.notifies):
            return [each.payload for each in driver.notifies(timeout=timeout, stop_after=1)]
        # psycopg2 has a list, which poll() fills.
        if not driver.notifies:
            with selectors.DefaultSelector() as selector:
                selector.register(driver, selectors.EVENT_READ)
                selector.select(timeout)
            driver.poll()
        payloads = [each.payload for each in driver.notifies]
        driver.notifies.clear()
        return payloads

    def close(self) -> None:
        self._link.close()
