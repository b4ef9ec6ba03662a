"""A client's collections, and what it has learnt of its server."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from pymongo import MongoClient, ReadPreference, errors
from pymongo.client_session import ClientSession

from result_backends.events import logger
from result_backends.stores._shared.naming import table_name
from result_backends.stores.mongodb import durability
from result_backends.stores.mongodb.documents import Document

T = TypeVar("T")

_NO_SUCH_COMMAND = 59, 115


class Connection:
    """Holds a client's collections, and what has been learnt of its server.

    The database is ``wanted``, if that is given and ``database`` has none of our records.

    A ``ready`` client may outlive us unasked, so none of its sessions is kept.
    """

    def __init__(
        self,
        client: MongoClient[Document],
        *,
        database: str,
        wanted: str | None,
        namespace: str,
        ready: bool,
        create_schema: bool,
        describe: Callable[[BaseException], str],
    ) -> None:
        self.client = client
        self._greeting = "hello"
        #: Gives an error as one line without passwords.
        self.describe = describe
        self.create_schema = create_schema
        #: The version as it was last read, or 0 if the tasks' collection has none.
        self.schema_version = 0
        #: It turns False once indexing the tasks has been left to ``migrate``.
        self.may_index = create_schema
        #: When to look again at each collection's schema.
        self.check_schema_at: dict[str, float] = {}
        self.new_ids_in_a_row = 0
        #: Whether this process has moved entries to ``journal``, which it must then look after.
        self.has_journals = False
        self.tidy_journals_at = 0.0
        #: Whether a projection may hold expressions, as it may since MongoDB 4.4.
        self.computes_fields = True
        hello = self._read_clock()
        self.wire_version: int = hello.get("maxWireVersion", 0)
        self._keeps_sessions = not ready and "logicalSessionTimeoutMinutes" in hello
        self._idle_sessions: list[ClientSession] = []
        self.replicated = durability.is_replicated(hello)
        concern = durability.for_every_write(client.write_concern, self.replicated)
        tasks = table_name(namespace, "tasks")
        name = _choose(client, database, wanted, tasks)
        on_primary = partial(client.get_database, name, read_preference=ReadPreference.PRIMARY)
        db = on_primary(write_concern=concern)
        durable = on_primary(write_concern=durability.with_journal(concern))
        self.tasks = db[tasks]
        #: The same collection, for a write that must be on disk before it is acknowledged.
        self.durable_tasks = durable[tasks]
        self._command = db.command
        self._find_one: Document = {"find": tasks, "singleBatch": True, "limit": 1}
        if read_concern := self.tasks.read_concern.document:
            self._find_one["readConcern"] = read_concern
        self.members = durable[table_name(namespace, "members")]
        self.journal = db[table_name(namespace, "journal")]
        self.durable_journal = durable[self.journal.name]

    def _read_clock(self) -> Mapping[str, Any]:
        try:
            hello = self.client.admin.command(self._greeting)
        except errors.OperationFailure as exc:
            if exc.code not in _NO_SUCH_COMMAND:
                raise
            self._greeting = "isMaster"  # its name before 4.4.2, which the Stable API refuses
            hello = self.client.admin.command(self._greeting)
        moment = hello["localTime"]
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
        #: The server's time, and then both of our clocks.
        self._clock: tuple[datetime, float, float] = moment, time.monotonic(), time.time()
        return hello

    def risks(self) -> list[str]:
        """Return what the client's options risk, with the members that the server has now."""
        return durability.risks(self.client.write_concern, self._read_clock())

    def now(self, later: float = 0.0) -> datetime:
        """Return the server's time as reckoned here, since an upsert's filter cannot use $$NOW."""
        moment, read_at, wall_at = self._clock
        if (passed := time.monotonic() - read_at) > 60 or abs(time.time() - wall_at) > 60:
            self._read_clock()
            moment, passed = self._clock[0], 0.0
        return moment + timedelta(0, passed + later)

    def time(self) -> tuple[int, int]:
        """Ask the server for its time, and return the bounds of that millisecond."""
        self._read_clock()
        earliest = round(self._clock[0].replace(tzinfo=UTC).timestamp() * 1000) * 1000
        return earliest, earliest + 1000

    def end(self, ttl: float | None) -> datetime | None:
        """Return the ``evict_at`` of a document that is to live for ``ttl`` seconds."""
        return None if ttl is None else self.now(ttl)

    def live(self) -> Document:
        """Return a filter that leaves out expired documents, which may stay for a minute."""
        return {"evict_at": {"$not": {"$lte": self.now()}}}

    def send(self, method: Callable[..., T], *args: Any) -> T:
        """Call ``method(*args)`` in a kept session, which is quicker than making one."""
        try:
            session = self._idle_sessions.pop()
        except IndexError:
            if not self._keeps_sessions:
                return method(*args)
            session = self.client.start_session(causal_consistency=False)
        try:
            result = method(*args, session=session)
        except errors.PyMongoError:
            session.end_session()  # the driver knows whether the server may still be using it
            raise
        self._idle_sessions.append(session)
        return result

    def end_sessions(self) -> None:
        """Give the kept sessions back to the client, which ends them when it closes."""
        with suppress(IndexError):
            while True:
                self._idle_sessions.pop().end_session()

    def find(self, keys: Sequence[str], **options: Any) -> list[Document]:
        """Return the tasks' documents with these keys, live or not."""
        if len(keys) != 1:
            where = {"_id": {"$in": list(keys)}}
            return list(self.tasks.find(where, batch_size=len(keys) + 1, **options)) if keys else []
        return self._find_by_key(keys[0], options)

    def find_in_journal(self, key: str) -> list[Document]:
        """Return any document of the journals' collection that has this key."""
        return self._find_by_key(key, {"find": self.journal.name})

    def _find_by_key(self, key: str, options: Document) -> list[Document]:
        # Not find_one. Its cursor is slow, and has a finalizer, which swallows an interruption.
        reply = self.send(self._command, {**self._find_one, "filter": {"_id": key}, **options})
        found: list[Document] = reply["cursor"]["firstBatch"]
        return found

    def heads(self, keys: Sequence[str]) -> dict[str, Document]:
        """Return what ``find`` does, by key and with empty payloads."""
        found = self.find(keys, projection={"payload": 0})
        return {document["_id"]: {**document, "payload": b""} for document in found}


def _choose(client: MongoClient[Document], database: str, wanted: str | None, tasks: str) -> str:
    """Return ``wanted``, unless it is None or ``database`` has the collection ``tasks``."""
    if wanted is None:
        return database
    # These options need no right to list the database's collections.
    visible = {"authorizedCollections": True, "filter": {"name": tasks}}
    try:
        if not client[database].list_collection_names(**visible):  # type: ignore[arg-type]
            return wanted
    except errors.OperationFailure as exc:
        if exc.code != 13:  # a user with no rights there has written nothing there
            raise
        return wanted
    logger.warning(
        "the database %r of mongodb_backend_settings is not used, since %r has results already",
        *(wanted, database),
    )
    return database
