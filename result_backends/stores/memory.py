"""A store in this process's memory."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from itertools import islice
from time import monotonic
from typing import Any, Unpack

from result_backends.backend import Backend
from result_backends.records import Change, Record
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


class _Tables:
    def __init__(self) -> None:
        self.records: dict[str, tuple[Record, float]] = {}
        self.groups: dict[str, tuple[dict[str, bytes], float]] = {}
        self.writes_until_purge = 1000


_named: dict[tuple[Any, ...], _Tables] = {}


def _end(ttl: float | None) -> float:
    return math.inf if ttl is None else monotonic() + ttl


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

    def __live(self, task_id: str) -> Record | None:
        record, end = self.__tables.records.get(task_id) or (None, 0.0)
        return record if end > monotonic() else None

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
            record = change.apply(old[0] if old and old[1] > monotonic() else None)
            if record is None:
                return False
            new = record, _end(change.ttl)
            # The lock lets in a signal handler of this thread's. Python runs one only at a call or
            # a loop's end, so none comes between this test and the assignment.
            if (records[task_id] if task_id in records else None) is old:  # noqa: SIM401
                records[task_id] = new
                return True

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return [record for task_id in task_ids if (record := self.__live(task_id))]

    def _delete(self, task_ids: Sequence[str]) -> None:
        with _lock:
            for task_id in task_ids:
                self.__tables.records.pop(task_id, None)

    def _scan(self, cursor: Any) -> tuple[list[Record], None]:
        with _lock:
            return [
                record for task_id in [*self.__tables.records] if (record := self.__live(task_id))
            ], None

    def __expired(self, table: dict[str, tuple[Any, float]], limit: int | None) -> list[str]:
        now = monotonic()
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
                del tables.records[task_id]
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
