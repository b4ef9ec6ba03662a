"""A store in this process's memory."""

from __future__ import annotations

import math
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import Any, Unpack

from result_backends._engine.store import Extras, Stored, Tip, takes_items
from result_backends._model import Change, Extended, Note, Record
from result_backends._runtime import clock
from result_backends.backend import Backend
from result_backends.settings import BackendOptions
from result_backends.stores._shared.options import driver_options
from result_backends.urls import URL

__all__ = ["MemoryBackend"]

# One lock for all, held across fork so that a child never inherits it locked.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _Log:
    """One record's journal."""

    def __init__(self, first_token: int) -> None:
        self.first_token = first_token
        self.entries: dict[int, Stored] = {}
        #: The numbers of the entries by their tokens, the oldest first.
        self.numbers: OrderedDict[int, int] = OrderedDict()
        self.first, self.last = 1, 0

    def add(self, entry: Stored, limit: int) -> None:
        if entry.seq > self.last and entry.token not in self.numbers:
            self.entries[entry.seq], self.numbers[entry.token] = entry, entry.seq
            self.last = entry.seq
            while (first := next(iter(self.numbers.values()))) <= entry.seq - limit:
                del self.entries[self.numbers.popitem(last=False)[1]]
            self.first = first


class _Tables:
    """One store's data, and its ``Journal``."""

    def __init__(self) -> None:
        self.records: dict[str, tuple[Record, float]] = {}
        self.groups: dict[str, tuple[dict[str, bytes], float]] = {}
        self.logs: dict[str, _Log] = {}
        self.writes_until_purge = 1000

    def live(self, task_id: str) -> Record | None:
        record, end = self.records.get(task_id) or (None, 0.0)
        return record if end > clock.monotonic() else None

    def remove(self, task_id: str) -> None:
        self.records.pop(task_id, None)
        self.logs.pop(task_id, None)

    def _log(self, record: Record) -> _Log:
        log = self.logs.get(record.task_id)
        return log if log and log.first_token == record.first_token else _Log(record.first_token)

    def note(self, record: Record, note: Note) -> None:
        log = self.logs[record.task_id] = self._log(record)
        log.add(Stored(log.last + 1, note.token, note.data), note.limit)

    def append(self, task_id: str, note: Note, fence: int | None, repeat: bool) -> bool:
        with _lock:
            if (record := self.live(task_id)) and takes_items(record, fence):
                self.note(record, note)
            return record is not None and note.token in self._log(record).numbers

    def tips(self, task_ids: Sequence[str]) -> list[Tip]:
        with _lock:
            logs = [(record, self._log(record)) for record in map(self.live, task_ids) if record]
            return [Tip(record, log.first, log.last) for record, log in logs]

    def entries(self, record: Record, after: int, last: int) -> list[Stored]:
        with _lock:
            return list(
                filter(None, map(self._log(record).entries.get, range(after + 1, last + 1)))
            )

    def restore(self, record: Record, entries: Sequence[Stored], limit: int) -> None:
        with _lock:
            if (live := self.live(record.task_id)) and live.first_token == record.first_token:
                log = self.logs[record.task_id] = self._log(record)
                for entry in entries:
                    log.add(entry, limit)


_named: dict[tuple[Any, ...], _Tables] = {}


def _end(ttl: float | None) -> float:
    return math.inf if ttl is None else clock.monotonic() + ttl


class MemoryBackend(Backend):
    """``memory://`` is private to one backend; ``memory://name`` is shared within the process."""

    store_name = "memory"
    _shareable = False

    def __init__(self, url: str | URL | None = None, **settings: Unpack[BackendOptions]) -> None:
        super().__init__(url, **settings)
        driver_options(self, ())
        self.__tables = _Tables()
        if self.url.hosts or self.url.path:
            name = self.url.hosts, self.url.path, self.settings.namespace
            self.__tables = _named.setdefault(name, self.__tables)
        self.__extras__ = Extras(journal=self.__tables)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        tables = self.__tables
        with _lock:
            accepted = [self.__swap(change) for change in changes]
            tables.writes_until_purge -= len(changes)
            if tables.writes_until_purge <= 0:
                self._purge(len(tables.records))
                tables.writes_until_purge = max(1000, len(tables.records))
        return accepted

    def __swap(self, change: Change) -> bool:
        records, task_id = self.__tables.records, change.record.task_id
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
                if type(change) is Extended and change.note:
                    self.__tables.note(record, change.note)
                return True

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return [record for task_id in task_ids if (record := self.__tables.live(task_id))]

    def _delete(self, task_ids: Sequence[str]) -> None:
        with _lock:
            for task_id in task_ids:
                self.__tables.remove(task_id)

    def _scan(self, cursor: Any) -> tuple[list[Record], None]:
        with _lock:
            return [
                record
                for task_id in [*self.__tables.records]
                if (record := self.__tables.live(task_id))
            ], None

    def __expired(self, table: dict[str, tuple[Any, float]], limit: int | None) -> list[str]:
        now = clock.monotonic()
        with _lock:
            return list(
                islice((key for key, (_, end) in table.copy().items() if end <= now), limit)
            )

    def _purge(self, limit: int) -> int:
        tables = self.__tables
        with _lock:
            for group in self.__expired(tables.groups, None):
                del tables.groups[group]
            task_ids = self.__expired(tables.records, limit)
            for task_id in task_ids:
                tables.remove(task_id)
        return len(task_ids)

    def _count_expired(self) -> int:
        return len(self.__expired(self.__tables.records, None))

    def __members(self, group: str) -> dict[str, bytes]:
        return self.__tables.groups.get(group, ({}, 0.0))[0]

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        with _lock:
            members = self.__members(group)
            members.setdefault(member, payload)
            self.__tables.groups[group] = members, _end(ttl)
            return len(members)

    def _group_count(self, group: str) -> int:
        return len(self.__members(group))

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], None]:
        with _lock:
            return dict(self.__members(group)), None

    def _group_drop(self, group: str) -> None:
        with _lock:
            self.__tables.groups.pop(group, None)
