"""Push on a replica set: one change stream, which the server filters by the ids that we want."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import pymongo
from pymongo import errors
from pymongo.read_concern import ReadConcern

from result_backends._runtime import deadline
from result_backends.errors import UnsupportedOperation
from result_backends.stores._shared.naming import escape
from result_backends.stores.mongodb import faults
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document

#: With more ids than this the stream has no filter, and so need not be opened again for new ones.
_MOST_IN_A_FILTER = 1000
#: The least seconds between two openings.
_REOPEN_EVERY = 0.1
#: A stream keeps one connection busy. A pool can spare one in this many.
_SHARE_OF_POOL = 5
#: The client of each open stream. Several backends may share a ready one.
_clients: dict[ChangeStream, object] = {}


class ChangeStream:
    """Names each task as it is written. ``attempt(work)`` tries ``work(connection)`` once."""

    poll_seconds = 0.1

    def __init__(self, attempt: Callable[..., Any]) -> None:
        self._attempt = attempt
        #: The ids by their key.
        self._wanted: dict[str, str] = {}
        #: Ids to report once the stream lets them through.
        self._new: list[str] = []
        self._stream: Any = None
        self._filtered = True
        #: The key of the last event. The server resumes only from one that it still lets through.
        self._last: list[Any] = []
        self._reopen_at = 0.0
        try:
            attempt(self._open)
        except BaseException:
            _clients.pop(self, None)
            raise

    def add(self, task_ids: Sequence[str]) -> None:
        self._wanted |= {escape(task_id): task_id for task_id in task_ids}
        self._new += task_ids

    def remove(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self._wanted.pop(escape(task_id), None)

    def poll(self, timeout: float) -> list[str]:
        """Return the ids that were written. It waits for ``poll_seconds``, not ``timeout``."""
        if self._needs_another_filter() and monotonic() >= self._reopen_at:
            self._attempt(self._open)
        elif self._filtered or not self._new:
            task_ids: list[str] = self._attempt(self._next)
            return task_ids
        new, self._new = self._new, []
        return new

    def _needs_another_filter(self) -> bool:
        if self._filtered:
            return bool(self._new)
        return len(self._wanted) <= _MOST_IN_A_FILTER // 2

    def _open(self, db: Connection) -> None:
        if not db.replicated:
            raise UnsupportedOperation("a standalone MongoDB has no change streams")
        _clients[self] = db.client
        streams = sum(client is db.client for client in list(_clients.values()))
        if 0 < (db.client.options.pool_options.max_pool_size or 0) < streams * _SHARE_OF_POOL:
            raise UnsupportedOperation(f"push needs a maxPoolSize of {streams * _SHARE_OF_POOL}")
        self.poll_seconds = min(self.poll_seconds, deadline.current().timeout / 4)
        self._filtered = len(self._wanted) <= _MOST_IN_A_FILTER
        stages: list[Document] = [{"$project": {"documentKey": 1}}]
        if self._filtered:
            stages.insert(0, {"$match": {"documentKey._id": {"$in": [*self._wanted, *self._last]}}})
        old = self._stream
        try:
            self._stream = db.tasks.with_options(read_concern=ReadConcern()).watch(
                stages,
                resume_after=old and old.resume_token,
                max_await_time_ms=math.ceil(self.poll_seconds * 1000),
            )
        except errors.OperationFailure as exc:
            if old is None and not faults.is_transient(exc, False):
                raise UnsupportedOperation(f"no change stream: {exc.code}") from exc
            raise
        if old is not None:
            old.close()
        self._reopen_at = monotonic() + _REOPEN_EVERY

    def _next(self, db: Connection) -> list[str]:
        """Read up to the first event for an id that is wanted."""
        end = monotonic() + self.poll_seconds
        while (event := self._stream.try_next()) and "documentKey" in event:
            self._last = [key := event["documentKey"]["_id"]]
            if isinstance(key, str) and key in self._wanted:
                return [self._wanted[key]]
            if monotonic() >= end:
                break
        if not self._stream.alive:
            raise errors.InvalidOperation("the change stream has ended, as its collection is gone")
        return []

    def close(self) -> None:
        _clients.pop(self, None)
        with suppress(errors.PyMongoError), pymongo.timeout(self.poll_seconds):
            deadline.start(self.poll_seconds)
            self._stream.close()
