"""The MongoDB store's hooks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

from pymongo import errors

from result_backends._engine.store import Journal, Schema
from result_backends._model import Change, Query, Record
from result_backends._model.search import Finder, Search
from result_backends.backend import Backend
from result_backends.settings import BackendOptions
from result_backends.stores._shared.naming import escape, escape_all
from result_backends.stores.mongodb import (
    faults,
    journal,
    queries,
    schema,
    searching,
    steps,
    writes,
)
from result_backends.stores.mongodb.changes import ChangeStream
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import check_size
from result_backends.stores.mongodb.server import MongoServer
from result_backends.urls import URL


class _Journal:
    def __init__(self, server: MongoServer) -> None:
        self.append: Any = partial(server.attempt, journal.append)
        self.ranges: Any = partial(server.attempt, journal.ranges)
        self.entries: Any = partial(server.attempt, journal.entries)
        self.restore: Any = partial(server.attempt, journal.restore)
        self.remove: Any = partial(server.attempt, journal.remove)
        self.add_step: Any = partial(server.attempt, steps.add)
        self.find_step: Any = partial(server.attempt, steps.find)
        self.steps: Any = partial(server.attempt, steps.read)
        self.remove_steps: Any = partial(server.attempt, steps.remove)


class _Finder:
    def __init__(self, server: MongoServer) -> None:
        self.find: Any = partial(server.attempt, searching.find)
        self.tally: Any = partial(server.attempt, searching.tally)


class _Schema:
    def __init__(self, server: MongoServer) -> None:
        self.migrate: Any = partial(server.attempt, schema.migrate)
        self.convert: Any = partial(server.attempt, schema.convert)


class MongoBackend(Backend):
    """Keeps records in MongoDB.

    With a ready ``client``, the URL may still name the database, as in ``mongodb:///jobs``.
    """

    store_name = "mongodb"
    connection_errors = (errors.ConnectionFailure, TimeoutError)
    _whole_records = _tombstones = True

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        client: Any = None,
        **settings: Unpack[BackendOptions],
    ) -> None:
        super().__init__(url, **settings)
        self._shareable = client is None
        self._rb_server = MongoServer(self, client)

    def _close(self) -> None:
        self._rb_server.close()

    def _server_risks(self, as_cache: bool) -> list[str]:
        return self._rb_server.attempt(Connection.risks)

    # Errors.

    def _is_connection_error(self, exc: Exception) -> bool:
        is_gone = not self._rb_server.is_ready_made and faults.client_is_gone(exc)
        return is_gone or super()._is_connection_error(exc)

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return faults.is_transient(exc, self._is_connection_error(exc))

    def on_connection_error(self, exc: Exception) -> None:
        if isinstance(exc, errors.ConfigurationError):  # a new client looks its hosts up again
            self._rb_server.drop_client()

    def retry_after(self, exc: Exception) -> float | None:
        return faults.retry_after(exc)

    def _may_have_landed(self, exc: Exception) -> bool:
        return faults.may_have_landed(exc)

    # Records.

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        for change in changes:
            check_size(change.record.task_id, change.record.payload)
        return self._rb_server.attempt(writes.write, changes)

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return self._rb_server.attempt(queries.read, escape_all(task_ids))

    def _read_heads(self, task_ids: Sequence[str]) -> list[Record]:
        return self._rb_server.attempt(queries.heads, escape_all(task_ids))

    def _delete(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self._rb_server.attempt(writes.delete, escape(task_id))

    def _server_time(self, task_id: str) -> tuple[int, int]:
        return self._rb_server.attempt(Connection.time)

    def _list(self, query: Query) -> list[Record]:
        return list(self._rb_server.attempt(searching.find, Search(*query), False).records)

    def _workflow(self, root_id: str) -> list[str]:
        return self._rb_server.attempt(queries.workflow, root_id)

    def _count(self) -> dict[str, int]:
        return self._rb_server.attempt(queries.count)

    def _purge(self, limit: int) -> int:
        return self._rb_server.attempt(queries.purge, limit)

    def _count_expired(self) -> int:
        return self._rb_server.attempt(queries.count_expired)

    def _subscribe(self) -> ChangeStream:
        return ChangeStream(self._rb_server.attempt)

    # Groups.

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        check_size(member, payload)
        return self._rb_server.attempt(queries.group_add, group, member, payload, ttl)

    def _group_count(self, group: str) -> int:
        return self._rb_server.attempt(queries.group_count, group)

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        return self._rb_server.attempt(queries.group_read, group, cursor)

    def _group_drop(self, group: str) -> None:
        self._rb_server.attempt(queries.group_drop, group)

    # Larger parts.

    def _open_journal(self) -> Journal:
        return _Journal(self._rb_server)

    def _open_finder(self) -> Finder:
        return _Finder(self._rb_server)

    def _open_schema(self) -> Schema:
        return _Schema(self._rb_server)
