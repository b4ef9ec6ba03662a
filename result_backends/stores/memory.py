"""A store in this process's memory."""

from __future__ import annotations

import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import Any, Unpack

from result_backends._engine.store import Journal, JournalRange, StoredEntry
from result_backends._model import Change, NewEntry, NewStep, Record, takes_items
from result_backends._runtime import clock
from result_backends.backend import Backend
from result_backends.settings import BackendOptions
from result_backends.stores._shared.options import driver_options
from result_backends.urls import URL

__all__ = ["MemoryBackend"]

# All stores share one lock, which is held across fork so that a child never inherits it locked.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _end(ttl: float | None) -> float:
    return math.inf if ttl is None else clock.monotonic() + ttl


def _expired(table: dict[str, tuple[Any, float]], limit: int | None = None) -> list[str]:
    now = clock.monotonic()
    with _lock:
        return list(islice((key for key, (_, end) in table.copy().items() if end <= now), limit))


class _Log:
    """Holds one record's journal."""

    def __init__(self, first_token: int) -> None:
        self.first_token = first_token
        self.entries: dict[int, StoredEntry] = {}
        #: The numbers of the entries by their tokens, the oldest first.
        self.numbers: OrderedDict[int, int] = OrderedDict()
        self.first, self.last = 1, 0
        self.steps: dict[int, bytes] = {}

    def add(self, entry: StoredEntry, limit: int) -> None:
        if entry.seq > self.last and entry.token not in self.numbers:
            self.entries[entry.seq], self.numbers[entry.token] = entry, entry.seq
            self.last = entry.seq
            while (first := next(iter(self.numbers.values()))) <= entry.seq - limit:
                del self.entries[self.numbers.popitem(last=False)[1]]
            self.first = first


class _Tables:
    """Holds one store's data, and is its ``Journal``. Records and groups come with their ends."""

    def __init__(self) -> None:
        self.records: dict[str, tuple[Record, float]] = {}
        self.groups: dict[str, tuple[dict[str, bytes], float]] = {}
        self.logs: dict[str, _Log] = {}
        self.writes_until_purge = 1000

    def live(self, task_id: str) -> Record | None:
        record, end = self.records.get(task_id) or (None, 0.0)
        return record if end > clock.monotonic() else None

    def members(self, group: str) -> dict[str, bytes]:
        return self.groups.get(group, ({}, 0.0))[0]

    def write(self, change: Change) -> bool:
        records, task_id = self.records, change.record.task_id
        while True:
            old = records.get(task_id)
            record = change.apply(old[0] if old and old[1] > clock.monotonic() else None)
            if record is None:
                return False
            new = record, _end(change.ttl)
            # The lock lets in a signal handler of this thread's. Python runs one only at a call or
            # a loop's end, so none comes between this test and the assignment.
            if (records[task_id] if task_id in records else None) is old:  # noqa: SIM401
                records[task_id] = new
                break
        if change.deletes:
            self.logs.pop(task_id, None)
        elif change.entry:
            self._add_entry(record, change.entry)
        return True

    def delete(self, task_id: str) -> None:
        self.records.pop(task_id, None)
        self.logs.pop(task_id, None)

    def _log(self, record: Record) -> _Log:
        log = self.logs.get(record.task_id)
        return log if log and log.first_token == record.first_token else _Log(record.first_token)

    def _add_entry(self, record: Record, entry: NewEntry) -> None:
        log = self.logs[record.task_id] = self._log(record)
        log.add(StoredEntry(log.last + 1, entry.token, entry.data), entry.limit)

    def append(self, task_id: str, entry: NewEntry, if_run: int | None, is_retry: bool) -> bool:
        with _lock:
            if (record := self.live(task_id)) and takes_items(record, if_run):
                self._add_entry(record, entry)
            return record is not None and entry.token in self._log(record).numbers

    def ranges(self, task_ids: Sequence[str]) -> list[JournalRange]:
        with _lock:
            logs = [(record, self._log(record)) for record in map(self.live, task_ids) if record]
            return [JournalRange(r, log.first, log.last, bool(log.steps)) for r, log in logs]

    def entries(self, record: Record, after: int, last: int) -> list[StoredEntry]:
        with _lock:
            found = map(self._log(record).entries.get, range(after + 1, last + 1))
            return list(filter(None, found))

    def restore(self, record: Record, entries: Sequence[StoredEntry], limit: int) -> None:
        with _lock:
            if (live := self.live(record.task_id)) and live.first_token == record.first_token:
                log = self.logs[record.task_id] = self._log(record)
                for entry in entries:
                    log.add(entry, limit)

    def remove(self, record: Record, entries: Sequence[StoredEntry]) -> None:
        with _lock:
            log = self._log(record)
            for entry in entries:
                if (seq := log.numbers.pop(entry.token, None)) is not None:
                    del log.entries[seq]

    def add_step(self, record: Record, step: NewStep) -> bytes | None:
        with _lock:
            live, log = self.live(record.task_id), self._log(record)
            if live and live.first_token == record.first_token and step.is_taken_by(live):
                self.logs[record.task_id] = log
                log.steps.setdefault(step.key, step.data)
            return log.steps.get(step.key)

    def find_step(self, record: Record, key: int) -> tuple[bool, bytes | None]:
        live = self.live(record.task_id)
        return bool(live and live.token == record.token), self._log(record).steps.get(key)

    def steps(self, record: Record, cursor: Any, most: int) -> tuple[dict[int, bytes], None]:
        return self._log(record).steps.copy(), None

    def remove_steps(self, record: Record, keys: Sequence[int]) -> None:
        for key in keys:
            self._log(record).steps.pop(key, None)


_named: dict[tuple[Any, ...], _Tables] = {}


class MemoryBackend(Backend):
    """Keeps records in memory. ``memory://name`` is shared in the process, ``memory://`` is not."""

    store_name = "memory"
    _shareable = False
    _whole_records = _tombstones = True

    def __init__(self, url: str | URL | None = None, **settings: Unpack[BackendOptions]) -> None:
        super().__init__(url, **settings)
        driver_options(self, ())
        self._rb_tables = _Tables()
        if self.url.hosts or self.url.path:
            name = self.url.hosts, self.url.path, self.settings.namespace
            self._rb_tables = _named.setdefault(name, self._rb_tables)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        tables = self._rb_tables
        with _lock:
            accepted = [tables.write(change) for change in changes]
            tables.writes_until_purge -= len(changes)
            if tables.writes_until_purge <= 0:
                self._purge(len(tables.records))
                tables.writes_until_purge = max(1000, len(tables.records))
        return accepted

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return [record for task_id in task_ids if (record := self._rb_tables.live(task_id))]

    def _delete(self, task_ids: Sequence[str]) -> None:
        with _lock:
            for task_id in task_ids:
                self._rb_tables.delete(task_id)

    def _server_time(self, task_id: str) -> tuple[int, int]:
        now = time.time_ns() // 1000
        return now, now

    def _scan(self, cursor: Any) -> tuple[list[Record], None]:
        with _lock:
            return list(filter(None, map(self._rb_tables.live, [*self._rb_tables.records]))), None

    def _open_journal(self) -> Journal:
        return self._rb_tables

    def _purge(self, limit: int) -> int:
        tables = self._rb_tables
        with _lock:
            for group in _expired(tables.groups):
                del tables.groups[group]
            task_ids = _expired(tables.records, limit)
            for task_id in task_ids:
                tables.delete(task_id)
        return len(task_ids)

    def _count_expired(self) -> int:
        return len(_expired(self._rb_tables.records))

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        with _lock:
            members = self._rb_tables.members(group)
            members.setdefault(member, payload)
            self._rb_tables.groups[group] = members, _end(ttl)
            return len(members)

    def _group_count(self, group: str) -> int:
        return len(self._rb_tables.members(group))

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], None]:
        with _lock:
            return dict(self._rb_tables.members(group)), None

    def _group_drop(self, group: str) -> None:
        with _lock:
            self._rb_tables.groups.pop(group, None)
