"""What a process learns of its server, once."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from pymongo import MongoClient, ReadPreference, WriteConcern

from result_backends.errors import ConfigurationError
from result_backends.stores._shared.naming import table_name
from result_backends.stores.mongodb.documents import Document


class Connection:
    """One process's collections, and its reading of the server's clock."""

    def __init__(self, client: MongoClient[Document], database: str, namespace: str) -> None:
        self.client = client
        self._read_at = self._wall_at = -1e9
        self.indexed: set[str] = set()
        self.new_ids_in_a_row = 0
        hello = self._read_clock()
        concern = client.write_concern
        if not concern.acknowledged:
            raise ConfigurationError("w=0 hides whether a write was refused; remove it")
        if "w" not in concern.document and ("setName" in hello or hello.get("msg") == "isdbgrid"):
            # So that an acknowledged write outlives a change of primary.
            concern = WriteConcern(w="majority", **concern.document)
        db = client.get_database(
            database, write_concern=concern, read_preference=ReadPreference.PRIMARY
        )
        self.tasks = db[table_name(namespace, "tasks")]
        self.members = db[table_name(namespace, "members")]

    def _read_clock(self) -> Mapping[str, Any]:
        hello = self.client.admin.command("isMaster")
        moment = hello["localTime"]
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
        self._read_at, self._wall_at = time.monotonic(), time.time()
        self._clock: tuple[datetime, float] = moment, self._read_at
        return hello

    def now(self) -> datetime:
        """The server's time. An upsert's filter cannot use $$NOW, so we carry it forward here."""
        if time.monotonic() - self._read_at > 60 or abs(time.time() - self._wall_at) > 60:
            self._read_clock()
        moment, read_at = self._clock
        return moment + timedelta(seconds=time.monotonic() - read_at)

    def end(self, ttl: float | None) -> datetime | None:
        return None if ttl is None else self.now() + timedelta(seconds=ttl)

    def live(self) -> Document:
        # The server removes expired documents only once a minute.
        return {"evict_at": {"$not": {"$lte": self.now()}}}
