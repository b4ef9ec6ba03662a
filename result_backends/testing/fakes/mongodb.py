"""A MongoDB client with its server inside. It is mongomock, with what the store needs added."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

import mongomock
from pymongo import WriteConcern
from pymongo.errors import BulkWriteError, DuplicateKeyError
from pymongo.read_concern import ReadConcern

from result_backends._model import SMALL_PAYLOAD


def _arguments_of(update: Any) -> tuple[Any, Any, bool]:
    return update._filter, update._doc, update._upsert  # noqa: SLF001 (UpdateOne shows none)


class _Collection:
    """Makes each operation atomic, and adds bulk updates.

    It has no TTL index: mongomock's acts at once, which would hide the reads of expired
    documents that a real server allows for up to a minute.
    """

    read_concern = ReadConcern()

    def __init__(self, database: _Database, collection: Any, lock: threading.RLock) -> None:
        self.database = database
        self._collection = collection
        self._lock = lock
        self.name = collection.name

    def __getattr__(self, name: str) -> Any:
        def locked(*args: Any, **keywords: Any) -> Any:
            with self._lock:
                result = getattr(self._collection, name)(*args, **keywords)
                return list(result) if isinstance(result, Iterator) else result

        return locked

    def find(self, where: Any, projection: Any = None, **options: Any) -> list[Any]:
        options.pop("hint", None)
        # Its projections take no expressions. The store has one, which leaves out large payloads.
        for_heads = isinstance(projection, dict) and isinstance(projection.get("payload"), dict)
        with self._lock:
            found = list(self._collection.find(where, None if for_heads else projection, **options))
        for document in found:
            if for_heads and len(document.get("payload", b"")) > SMALL_PAYLOAD:
                del document["payload"]
        return found

    def create_indexes(self, indexes: Any) -> None:
        pass

    def bulk_write(self, requests: Iterable[Any], ordered: bool) -> SimpleNamespace:
        errors, matched = [], 0
        for index, request in enumerate(requests):
            try:
                where, update, upsert = _arguments_of(request)
                matched += self.update_one(where, update, upsert=upsert).matched_count
            except DuplicateKeyError as exc:
                errors.append({"index": index, "code": exc.code, "errmsg": str(exc)})
                if ordered:
                    break
        if errors:
            raise BulkWriteError({"writeErrors": errors})
        return SimpleNamespace(matched_count=matched)


class _Database:
    def __init__(self, database: Any, lock: threading.RLock) -> None:
        self._database = database
        self._lock = lock
        self.name = database.name

    def __getitem__(self, name: str) -> _Collection:
        return _Collection(self, self._database[name], self._lock)

    def command(self, find: dict[str, Any]) -> dict[str, Any]:
        found = self[find["find"]].find(find["filter"], find.get("projection"))
        return {"cursor": {"firstBatch": found}}


class _Client:
    write_concern = WriteConcern()
    admin = SimpleNamespace(command=lambda name: {"localTime": datetime.now(UTC)})

    def __init__(self) -> None:
        self._client: Any = mongomock.MongoClient()
        self._lock = threading.RLock()

    def get_database(self, name: str, **options: Any) -> _Database:
        return _Database(self._client[name], self._lock)

    get_default_database = get_database


def client() -> _Client:
    """Return a client of a new, empty server."""
    return _Client()
