"""The MongoDB store's primitives and errors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar, Unpack

from pymongo import IndexModel, MongoClient, errors
from pymongo.common import VALIDATORS, validate

from result_backends._engine.describing import describe, secrets_in
from result_backends._engine.store import Extras
from result_backends._model import Change, Query, Record
from result_backends._model.search import Search
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.events import logger
from result_backends.settings import WANTED_DATABASE, BackendOptions
from result_backends.stores._shared.naming import escape, escape_all
from result_backends.stores.mongodb import faults, journal, queries, searching, writes
from result_backends.stores.mongodb.changes import ChangeStream
from result_backends.stores.mongodb.clients import Clients
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, check_size
from result_backends.stores.mongodb.internals import PATIENT_SOCKETS
from result_backends.stores.mongodb.searching import LISTING_INDEXES, SEARCH_INDEXES, lacks
from result_backends.urls import URL

T = TypeVar("T")

_EXPIRY_INDEX = IndexModel("evict_at", expireAfterSeconds=0)
#: Seconds between a writer's looks at the indexes. A write recreates a dropped collection bare.
_CHECK_INDEXES_EVERY = 5.0
_JOURNAL_INDEX = IndexModel("check_at")
#: Those who write journals look at this many old entries, every so many seconds.
_TIDY_ENTRIES, _TIDY_EVERY = 200, 2.0


class _Journal:
    def __init__(self, attempt: Callable[..., Any]) -> None:
        self.append: Any = partial(attempt, journal.append)
        self.tips: Any = partial(attempt, journal.tips)
        self.entries: Any = partial(attempt, journal.entries)
        self.restore: Any = partial(attempt, journal.restore)


class _Finder:
    def __init__(self, attempt: Callable[..., Any]) -> None:
        self.find: Any = partial(attempt, searching.find)
        self.tally: Any = partial(attempt, searching.tally)


class MongoBackend(Backend):
    """With a ready ``client``, the URL may still name the database: ``mongodb:///jobs``."""

    store_name = "mongodb"
    connection_errors = (errors.ConnectionFailure, TimeoutError)

    def __init__(
        self,
        url: str | URL | None = None,
        *,
        client: Any = None,
        **settings: Unpack[BackendOptions],
    ) -> None:
        super().__init__(url, **settings)
        self.__given = client
        self._shareable = client is None
        self.__options = dict(self.settings.driver_options)
        wanted = self.__options.pop(WANTED_DATABASE, None)
        database = self.url.path.strip("/") or (
            "results" if client is None else client.get_default_database("results").name
        )
        try:
            for name, value in [*self.url.query, *self.__options.items()]:
                if name.lower() != "readpreferencetags":
                    validate(name, value)
        except (errors.ConfigurationError, OSError, TypeError, ValueError) as exc:
            raise ConfigurationError(
                f"bad MongoDB option: {describe(exc, secrets_in(self.url, self.settings))}"
            ) from None
        namespace, ready = self.settings.namespace, client is not None
        connect = partial(
            Connection, database=database, wanted=wanted, namespace=namespace, ready=ready
        )
        given = {name.lower(): value for name, value in [*self.url.query, *self.__options.items()]}
        most = int(given.get("maxpoolsize", 100) or 0) or sys.maxsize
        self.__clients = PerProcess(
            lambda: Clients(
                self.__make_client, connect, most, ready, lambda: self.settings.pass_through
            )
        )
        self.__extras__ = Extras(
            journal=_Journal(self.__use_journals),
            heads=lambda task_ids: self.__use(queries.heads, escape_all(task_ids)),
            finder=_Finder(self.__use),
            migrate=self.__migrate,
            risks=partial(self.__use, Connection.risks),
        )

    def __make_client(self) -> MongoClient[Document]:
        if self.__given is not None:
            return self.__given  # type: ignore[no-any-return]
        url = replace(self.url, hosts=self.url.hosts or (("localhost", None),))
        options: dict[str, Any] = {"retryReads": False, "retryWrites": False}
        if "maxadaptiveretries" in VALIDATORS:
            options["maxAdaptiveRetries"] = 0
        # Only a heartbeat drops a pool gone silent, or finds a server again that sent an error.
        # At the driver's 10 s, that would take a third of a call's time.
        timing = {
            "connectTimeoutMS": self.settings.attempt_timeout * 1000,
            "heartbeatFrequencyMS": 2000,
        }
        given = {name.lower() for name in [*dict(url.query), *self.__options]}
        options |= {name: value for name, value in timing.items() if name.lower() not in given}
        uri = url.render(reveal=True, separator=",")
        return MongoClient(uri, **{**options, **PATIENT_SOCKETS, **self.__options})

    def __use(self, work: Callable[..., T], *args: Any) -> T:
        """One attempt at ``work(connection, *args)``."""
        return self.__clients.get().attempt(self.rb_engine.settings.attempt_timeout, work, *args)

    def _close(self) -> None:
        if clients := self.__clients.peek():
            clients.close(min(1.0, self.settings.attempt_timeout))

    def _is_connection_error(self, exc: Exception) -> bool:
        gone = self.__given is None and faults.client_is_gone(exc)
        return gone or super()._is_connection_error(exc)

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        return faults.is_transient(exc, self._is_connection_error(exc))

    def on_connection_error(self, exc: Exception) -> None:
        if isinstance(exc, errors.ConfigurationError):  # a new client looks its hosts up again
            self.__clients.get().drop()

    def retry_after(self, exc: Exception) -> float | None:
        return faults.retry_after(exc)

    def _may_have_landed(self, exc: Exception) -> bool:
        return faults.may_have_landed(exc)

    def __index(self, db: Connection, collection: Any, indexes: list[IndexModel]) -> None:
        due = db.check_indexes_at.get(collection.name)
        if (due is not None and due > monotonic()) or not self.settings.create_schema:
            return
        pause = _CHECK_INDEXES_EVERY
        # Apart, since a server that only imitates MongoDB may refuse the one kind.
        for wanted, cost in ([_EXPIRY_INDEX], "expired records stay"), (indexes, "listing is slow"):
            try:
                if wanted and (due is None or lacks(collection, wanted)):
                    is_new = wanted is LISTING_INDEXES and not collection.find_one({}, ["_id"])
                    collection.create_indexes(wanted + SEARCH_INDEXES * is_new)
            except errors.OperationFailure as exc:
                if self.exception_safe_to_retry(exc):
                    raise
                reason = describe(exc, secrets_in(self.url, self.settings))
                logger.warning("could not index %s, so %s: %s", collection.name, cost, reason)
                pause = math.inf
        db.check_indexes_at[collection.name] = monotonic() + pause

    def __migrate(self, apply: bool) -> list[str]:
        def create(db: Connection) -> None:
            db.tasks.create_indexes([_EXPIRY_INDEX, *LISTING_INDEXES, *SEARCH_INDEXES])
            db.members.create_indexes([_EXPIRY_INDEX])
            db.journal.create_indexes([_JOURNAL_INDEX])

        if apply:
            self.__use(create)
        return []

    def __use_journals(self, work: Callable[..., T], *args: Any) -> T:
        def tidily(db: Connection) -> T:
            if db.has_journals:
                self.__tidy_journals(db)
            return work(db, *args)

        return self.__use(tidily)

    def __tidy_journals(self, db: Connection) -> None:
        if db.tidy_journals_at > monotonic():
            return
        first, db.tidy_journals_at = not db.tidy_journals_at, monotonic() + _TIDY_EVERY
        try:
            if first and self.settings.create_schema:
                db.journal.create_indexes([_JOURNAL_INDEX])
            if journal.remove_orphans(db, _TIDY_ENTRIES) == _TIDY_ENTRIES:
                db.tidy_journals_at = monotonic() + 0.05
        except errors.OperationFailure as exc:
            reason = describe(exc, secrets_in(self.url, self.settings))
            logger.info("could not remove the entries of expired records: %s", reason)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        for change in changes:
            check_size(change.record.task_id, change.record.payload)
        return self.__use(self.__write, changes)

    def __write(self, db: Connection, changes: Sequence[Change]) -> list[bool]:
        self.__index(db, db.tasks, LISTING_INDEXES)
        if db.has_journals:
            self.__tidy_journals(db)
        return writes.write(db, changes)

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        return self.__use(queries.read, escape_all(task_ids))

    def _delete(self, task_ids: Sequence[str]) -> None:
        for task_id in task_ids:
            self.__use(journal.forget, escape(task_id))

    def _list(self, query: Query) -> list[Record]:
        return list(self.__use(searching.find, Search(*query), False).records)

    def _count(self) -> dict[str, int]:
        return self.__use(queries.count)

    def _purge(self, limit: int) -> int:
        return self.__use(queries.purge, limit)

    def _count_expired(self) -> int:
        return self.__use(queries.count_expired)

    def _subscribe(self) -> ChangeStream:
        return ChangeStream(self.__use)

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        check_size(member, payload)

        def add(db: Connection) -> int:
            self.__index(db, db.members, [])
            return queries.group_add(db, group, member, payload, ttl)

        return self.__use(add)

    def _group_count(self, group: str) -> int:
        return self.__use(queries.group_count, group)

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        return self.__use(queries.group_read, group, cursor)

    def _group_drop(self, group: str) -> None:
        self.__use(lambda db: db.members.delete_many({"_id": {"$gte": group, "$lt": f"{group};"}}))
