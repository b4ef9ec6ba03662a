"""Reads, counts, purges and groups."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from pymongo import errors

from result_backends.records import OMITTED, SMALL_PAYLOAD, Record
from result_backends.stores._shared.naming import unescape
from result_backends.stores.mongodb import faults, journal
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import FACT_FIELDS, Document, alive, to_record

_IS_SMALL = {"$lte": [{"$binarySize": "$payload"}, SMALL_PAYLOAD]}
_HEAD = {
    **dict.fromkeys([*Record._fields[1:-1], "evict_at", *FACT_FIELDS], 1),
    "payload": {"$cond": [_IS_SMALL, "$payload", "$$REMOVE"]},
}


def read(db: Connection, keys: Sequence[str]) -> list[Record]:
    documents, now = db.find(keys), db.now()
    return [to_record(document) for document in documents if alive(document, now)]


def heads(db: Connection, keys: Sequence[str]) -> list[Record]:
    documents, now = as_heads(db, partial(db.find, keys)), db.now()
    return [to_record(document) for document in documents if alive(document, now)]


def as_heads(db: Connection, find: Callable[..., Iterable[Document]]) -> list[Document]:
    found = None
    if db.computes_fields:
        try:
            found = list(find(projection=_HEAD))
        except errors.OperationFailure as exc:
            if faults.is_transient(exc, False):
                raise
    if found is None:
        found = list(find(projection={"payload": 0}))
        db.computes_fields = False
    for document in found:
        document.setdefault("payload", OMITTED)
    return found


def _states(db: Connection) -> Iterator[str]:
    """Steps through their index, since the Stable API has no ``distinct``."""
    state = ""
    while found := db.tasks.find_one({"state": {"$gt": state}}, ["state"], sort=[("state", 1)]):
        yield (state := found["state"])


def count(db: Connection) -> dict[str, int]:
    # All less the expired, so that the large counts read an index alone. One count for each
    # state, because $group is many times slower for each record.
    stages: list[Document] = [
        {"$match": {"evict_at": {"$lte": db.now()}}},
        {"$group": {"_id": "$state", "n": {"$sum": 1}}},
    ]

    def count_the_expired() -> dict[str, int]:
        return {row["_id"]: row["n"] for row in db.tasks.aggregate(stages)}

    expired, states = count_the_expired(), list(_states(db))
    counts = {s: db.tasks.count_documents({"state": s}) - expired.get(s, 0) for s in states}
    if count_the_expired() != expired:  # some were being removed meanwhile
        counts = {s: db.tasks.count_documents({"state": s, **db.live()}) for s in states}
    return {unescape(state): n for state, n in counts.items() if n > 0}


def purge(db: Connection, limit: int) -> int:
    expired = {"evict_at": {"$lte": db.now()}}

    def remove(collection: Any) -> int:
        keys = [document["_id"] for document in collection.find(expired, {"_id": 1}, limit=limit)]
        return (
            collection.delete_many({"_id": {"$in": keys}, **expired}).deleted_count if keys else 0
        )

    remove(db.members)
    journal.remove_orphans(db, limit)
    return remove(db.tasks)


def count_expired(db: Connection) -> int:
    return db.tasks.count_documents({"evict_at": {"$lte": db.now()}})


def group_add(db: Connection, group: str, member: str, payload: bytes, ttl: float | None) -> int:
    end = db.end(ttl)
    fields = {"payload": payload, "evict_at": end}
    db.members.update_one({"_id": f"{group}:{member}"}, {"$setOnInsert": fields}, upsert=True)
    # Without a transaction the tally cannot be exact, so it counts repeated reports too.
    tally = db.members.find_one_and_update(
        {"_id": group},
        {"$inc": {"reports": 1}, "$set": {"evict_at": end}},
        upsert=True,
        return_document=True,
    )
    return int(tally["reports"]) if tally else 0


def group_count(db: Connection, group: str) -> int:
    return db.members.count_documents({"_id": {"$gt": f"{group}:", "$lt": f"{group};"}})


def group_read(db: Connection, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
    where = {"_id": {"$gt": cursor or f"{group}:", "$lt": f"{group};"}}
    found = list(db.members.find(where, sort=[("_id", 1)], limit=1000, batch_size=1001))
    members = {document["_id"].partition(":")[2]: document["payload"] for document in found}
    return members, found[-1]["_id"] if len(found) == 1000 else None
