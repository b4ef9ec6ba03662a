"""The MongoDB store's primitives and errors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Unpack

import pymongo
from pymongo import IndexModel, MongoClient, UpdateOne, errors
from pymongo.common import VALIDATORS, validate

from result_backends._core.describing import describe, secrets_in
from result_backends._runtime.process import PerProcess
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.events import logger
from result_backends.records import Change, Query, Record
from result_backends.settings import BackendOptions
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import (
    Document,
    alive,
    check_size,
    to_document,
    to_fields,
    to_record,
)
from result_backends.urls import URL

_DUPLICATE_KEY, _THROTTLED = 11000, 16500
#: After this many writes in a row to new ids, the next is expected to have one too.
_A_RUN_OF_NEW_IDS = 16
_TRANSIENT_CODES = frozenset(
    {6, 7, 50, 64, 89, 91, 112, 134, 189, 262, 9001, 10058, 10107, 11600, 11602, 13435, 13436}
    | {_THROTTLED}
)
# Not allowed, wrong password, not the primary: said of a whole command, before it runs.
_REJECTIONS = frozenset({13, 18, 10107, 13435})
_EXPIRY_INDEX = IndexModel("evict_at", expireAfterSeconds=0)
_NEWEST_FIRST = [("created_at", -1), ("_id", -1)]
_LISTING_INDEXES = [
    IndexModel(_NEWEST_FIRST),
    IndexModel([("state", 1), *_NEWEST_FIRST]),
    IndexModel([("name", 1), *_NEWEST_FIRST], partialFilterExpression={"name": {"$exists": True}}),
]


def _problems(exc: BaseException) -> list[Mapping[str, Any]]:
    """The server's own error documents, each with a code and a message."""
    if isinstance(exc, errors.BulkWriteError):
        found = exc.details.get("writeErrors", []) + exc.details.get("writeConcernErrors", [])
        return [problem for problem in found if problem.get("code") != _DUPLICATE_KEY]
    return (
        [{"code": exc.code, "errmsg": str(exc)}] if isinstance(exc, errors.OperationFailure) else []
    )


class MongoBackend(Backend):
    """With a ready ``client``, the URL may still name the database: ``mongodb:///jobs``."""

    store_name = "mongodb"
    connection_errors = (errors.ConnectionFailure,)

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
        self.__database = self.url.path.strip("/") or (
            "results" if client is None else client.get_default_database("results").name
        )
        try:
            for name, value in [*self.url.query, *self.settings.driver_options.items()]:
                if name.lower() != "readpreferencetags":
                    validate(name, value)
        except (errors.ConfigurationError, OSError, TypeError, ValueError) as exc:
            raise ConfigurationError(
                f"bad MongoDB option: {describe(exc, secrets_in(self.url, self.settings))}"
            ) from None
        self.__client = PerProcess(self.__make_client)
        self.__connection = PerProcess(
            lambda: Connection(self.__client.get(), self.__database, self.settings.namespace)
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
        given = {name.lower() for name in [*dict(url.query), *self.settings.driver_options]}
        options |= {name: value for name, value in timing.items() if name.lower() not in given}
        uri = url.render(reveal=True, separator=",")
        return MongoClient(uri, **{**options, **self.settings.driver_options})

    @contextmanager
    def __attempt(self) -> Iterator[Connection]:
        """The connection, under one deadline for all of an attempt's round trips."""
        with pymongo.timeout(self.settings.attempt_timeout):
            yield self.__connection.get()

    def _close(self) -> None:
        self.__connection.pop()
        if (client := self.__client.pop()) is not None and self.__given is None:
            # It says goodbye to the server, which may be silent.
            with pymongo.timeout(min(1.0, self.settings.attempt_timeout)):
                client.close()

    def exception_safe_to_retry(self, exc: Exception) -> bool:
        if isinstance(exc, errors.BulkWriteError):
            return all(problem.get("code") in _TRANSIENT_CODES for problem in _problems(exc))
        if isinstance(exc, errors.ServerSelectionTimeoutError):
            # The reason alone. What follows describes every member, and one member's bad
            # certificate must not end the retries during an election.
            return "CERTIFICATE_VERIFY_FAILED" not in str(exc).partition(", Timeout: ")[0]
        return isinstance(exc, errors.PyMongoError) and (
            self._is_connection_error(exc)
            or exc.timeout
            or getattr(exc, "code", None) in _TRANSIENT_CODES
            or exc.has_error_label("RetryableWriteError")
            or exc.has_error_label("RetryableError")
        )

    def retry_after(self, exc: Exception) -> float | None:
        """Cosmos DB's MongoDB API says how long it will throttle."""
        hints = [
            int(match[1]) / 1000
            for problem in _problems(exc)
            if problem.get("code") == _THROTTLED
            and (match := re.search(r"RetryAfterMs=(\d+)", problem.get("errmsg", "")))
        ]
        return max(hints, default=None)

    def _may_have_landed(self, exc: Exception) -> bool:
        never_sent = errors.ServerSelectionTimeoutError, errors.WaitQueueTimeoutError
        details = getattr(exc, "details", None)
        return not isinstance(exc, never_sent) and not (
            isinstance(details, Mapping)
            and details.get("code") in _REJECTIONS
            and details.get("ok") == 0
        )

    def __index(self, db: Connection, collection: Any, indexes: list[IndexModel]) -> None:
        if collection.name not in db.indexed and self.settings.create_schema:
            # Apart, since a server that only imitates MongoDB may refuse the one kind.
            for wanted, cost in (
                ([_EXPIRY_INDEX], "expired records stay"),
                (indexes, "listing is slow"),
            ):
                try:
                    if wanted:
                        collection.create_indexes(wanted)
                except errors.OperationFailure as exc:
                    if self.exception_safe_to_retry(exc):
                        raise
                    reason = describe(exc, secrets_in(self.url, self.settings))
                    logger.warning("could not index %s, so %s: %s", collection.name, cost, reason)
            db.indexed.add(collection.name)

    def _write(self, changes: Sequence[Change]) -> list[bool]:
        with self.__attempt() as db:
            for change in changes:
                check_size(change.record.task_id, change.record.payload)
            self.__index(db, db.tasks, _LISTING_INDEXES)
            if len(changes) == 1 and self.__insert(db, changes[0]):
                return [True]
            plain = [index for index, change in enumerate(changes) if change.create]
            blocked = self.__upsert(db, [changes[index] for index in plain])
            landed = {index for place, index in enumerate(plain) if place not in blocked}
            rest = [change for index, change in enumerate(changes) if index not in landed]
            stored = {d["_id"]: d for d in self.__find(db, [c.record.task_id for c in rest])}
            return [
                index in landed
                or self.__swap(db, change, stored.get(escape(change.record.task_id)))
                for index, change in enumerate(changes)
            ]

    def __insert(self, db: Connection, change: Change) -> bool:
        """Quicker than an upsert, for a writer that stores each task once. False: try that."""
        record = change.record
        if not change.create or db.new_ids_in_a_row < _A_RUN_OF_NEW_IDS:
            return False
        try:
            db.tasks.insert_one(to_document(record, db.end(change.ttl)))
        except errors.DuplicateKeyError:
            db.new_ids_in_a_row = 0
            return False
        return True

    def __upsert(self, db: Connection, changes: Sequence[Change]) -> set[int]:
        """The common case in one round trip. Returns the places of the changes that it left.

        Where a document exists that the filter does not match, the upsert's insert meets a
        duplicate key. That may be a refusal, an expired record, or a race of first writes.
        """
        updates = []
        for change in changes:
            record = change.record
            fields = to_fields(record, db.end(change.ttl))
            states: Document = {"$nin": [escape(state) for state in change.never]}
            if change.only is not None or change.verbatim:
                only = () if change.verbatim else change.only or ()
                # Never one value alone, which the server would take for the insert's own state.
                states["$in"] = [*map(escape, only), "", None]
            before = min(record.updated_at, change.before or record.updated_at)
            where = {"_id": escape(record.task_id), "state": states, "updated_at": {"$lt": before}}
            update = {
                "$setOnInsert": {name: fields.pop(name) for name in ("created_at", "first_token")},
                "$set": fields,
            }
            if record.started_at:
                update["$min"] = {"started_at": fields.pop("started_at")}
            updates.append((where | db.live(), update))
        try:
            if len(updates) == 1:
                run, db.new_ids_in_a_row = db.new_ids_in_a_row, 0
                if not db.tasks.update_one(*updates[0], upsert=True).matched_count:
                    db.new_ids_in_a_row = run + 1
            elif updates:
                requests = [UpdateOne(where, update, upsert=True) for where, update in updates]
                db.tasks.bulk_write(requests, ordered=False)
        except errors.DuplicateKeyError:
            return {0}
        except errors.BulkWriteError as exc:
            if _problems(exc):
                raise
            return {problem["index"] for problem in exc.details["writeErrors"]}
        return set()

    def __swap(self, db: Connection, change: Change, old: Document | None) -> bool:
        """Decide here, and write only if the document is still the one that was read."""
        key = escape(change.record.task_id)
        while True:
            record = change.apply(to_record(old) if old and alive(old, db.now()) else None)
            if record is None:
                if old and change.record.token in (old.get("token"), old.get("first_token")):
                    # Our own earlier attempt, which may not have reached a majority. A write
                    # that changes nothing still waits for one.
                    db.tasks.update_one({"_id": key}, {"$max": {"updated_at": 0}})
                return False
            new = to_document(record, db.end(change.ttl))
            try:
                if old is None:
                    db.tasks.insert_one(new)
                    return True
                if db.tasks.replace_one({"_id": key, "token": old.get("token")}, new).matched_count:
                    return True
            except errors.DuplicateKeyError:
                pass
            old = db.tasks.find_one({"_id": key})

    def __find(self, db: Connection, task_ids: Sequence[str]) -> list[Document]:
        if len(task_ids) == 1:
            document = db.tasks.find_one({"_id": escape(task_ids[0])})
            return [document] if document else []
        keys = {"_id": {"$in": list(map(escape, task_ids))}}
        return list(db.tasks.find(keys, batch_size=len(task_ids) + 1)) if task_ids else []

    def _read(self, task_ids: Sequence[str]) -> list[Record]:
        with self.__attempt() as db:
            documents = self.__find(db, task_ids)
            now = db.now()
            return [to_record(document) for document in documents if alive(document, now)]

    def _delete(self, task_ids: Sequence[str]) -> None:
        with self.__attempt() as db:
            db.tasks.delete_many({"_id": {"$in": list(map(escape, task_ids))}})

    def _list(self, query: Query) -> list[Record]:
        with self.__attempt() as db:
            where = db.live()
            for field, value in ("state", query.state), ("name", query.name):
                if value is not None:
                    where[field] = escape(value)
            span = {"$gte": query.since or 0}
            if query.until is not None:
                span["$lt"] = query.until
            if query.below is not None:
                created_at, task_id = query.below
                span["$lte"] = created_at
                where["$nor"] = [{"created_at": created_at, "_id": {"$gte": escape(task_id)}}]
            found = db.tasks.find(
                {**where, "created_at": span}, sort=_NEWEST_FIRST, limit=query.limit
            )
            return list(map(to_record, found.batch_size(query.limit + 1)))

    def _count(self) -> dict[str, int]:
        with self.__attempt() as db:
            # All less the expired, so that the large counts read an index alone. One count for each
            # state, because $group is many times slower for each record.
            states = db.tasks.distinct("state", {"state": {"$gte": ""}})
            every = {state: db.tasks.count_documents({"state": state}) for state in states}
            stages: list[Document] = [
                {"$match": {"evict_at": {"$lte": db.now()}}},
                {"$group": {"_id": "$state", "n": {"$sum": 1}}},
            ]
            expired = {row["_id"]: row["n"] for row in db.tasks.aggregate(stages)}
            counts = {unescape(state): n - expired.get(state, 0) for state, n in every.items()}
            return {state: n for state, n in counts.items() if n > 0}

    def _purge(self, limit: int) -> int:
        with self.__attempt() as db:
            expired = {"evict_at": {"$lte": db.now()}}
            keys = [document["_id"] for document in db.tasks.find(expired, {"_id": 1}, limit=limit)]
            return (
                db.tasks.delete_many({"_id": {"$in": keys}, **expired}).deleted_count if keys else 0
            )

    def _count_expired(self) -> int:
        with self.__attempt() as db:
            return db.tasks.count_documents({"evict_at": {"$lte": db.now()}})

    def _group_add(self, group: str, member: str, payload: bytes, ttl: float | None) -> int:
        with self.__attempt() as db:
            self.__index(db, db.members, [])
            check_size(member, payload)
            end = db.end(ttl)
            fields = {"payload": payload, "evict_at": end}
            db.members.update_one(
                {"_id": f"{group}:{member}"}, {"$setOnInsert": fields}, upsert=True
            )
            # Without a transaction the tally cannot be exact, so it counts repeated reports too.
            tally = db.members.find_one_and_update(
                {"_id": group},
                {"$inc": {"reports": 1}, "$set": {"evict_at": end}},
                upsert=True,
                return_document=True,
            )
            return int(tally["reports"]) if tally else 0

    def _group_count(self, group: str) -> int:
        with self.__attempt() as db:
            return db.members.count_documents({"_id": {"$gt": f"{group}:", "$lt": f"{group};"}})

    def _group_read(self, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
        with self.__attempt() as db:
            where = {"_id": {"$gt": cursor or f"{group}:", "$lt": f"{group};"}}
            page = list(db.members.find(where, sort=[("_id", 1)], limit=1000, batch_size=1001))
            members = {document["_id"].partition(":")[2]: document["payload"] for document in page}
            return members, page[-1]["_id"] if len(page) == 1000 else None

    def _group_drop(self, group: str) -> None:
        with self.__attempt() as db:
            db.members.delete_many({"_id": {"$gte": group, "$lt": f"{group};"}})
