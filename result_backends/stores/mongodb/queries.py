"""Reads, counts, purges and groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from pymongo import errors
from pymongo.collection import Collection

from result_backends._model import OMITTED, SMALL_PAYLOAD, Record
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores.mongodb import faults, journal, schema
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import HEAD_KEYS, Document, is_live, to_record
from result_backends.stores.mongodb.internals import extend_attempt

#: Long jobs take the tasks in spans of about this many, in the order of their creation.
_SPAN = 20_000
_NEVER = datetime(9999, 1, 1)
_IS_SMALL = {"$lte": [{"$binarySize": "$payload"}, SMALL_PAYLOAD]}
_HEAD = {
    **dict.fromkeys(HEAD_KEYS, 1),
    "payload": {"$cond": [_IS_SMALL, "$payload", "$$REMOVE"]},
}


def read(db: Connection, keys: Sequence[str]) -> list[Record]:
    """Return the live records with these keys."""
    documents, now = db.find(keys), db.now()
    return [to_record(document) for document in documents if is_live(document, now)]


def heads(db: Connection, keys: Sequence[str]) -> list[Record]:
    """Return the live records with these keys, without their large payloads."""
    documents, now = as_heads(db, partial(db.find, keys)), db.now()
    return [to_record(document) for document in documents if is_live(document, now)]


def as_heads(db: Connection, find: Callable[..., Iterable[Document]]) -> list[Document]:
    """Call ``find`` with a projection that leaves out large payloads, or on an old server all."""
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


def workflow(db: Connection, root_id: str) -> list[str]:
    """Return the ids of the documents with this root."""
    found = db.tasks.find({"root_id": escape(root_id)}, ["_id"], batch_size=_SPAN)
    return [unescape(document["_id"]) for document in found]


def live_expression(db: Connection) -> Document:
    """Return a test for live documents that cannot use the expiry index, in which tasks move."""
    return {"$gt": [{"$ifNull": ["$evict_at", _NEVER]}, db.now()]}


def count(db: Connection) -> dict[str, int]:
    """Count by state, taking each task once although no query sees a snapshot."""
    # It counts all and takes off the expired, so that most spans need an index alone.
    is_expired = {"evict_at": {"$lte": db.now()}}
    expired, states, counts = _in_one_pass(db, is_expired), list(_states(db)), Counter[str]()
    for n, span in enumerate(spans(db)):
        # The newest tasks are those that move.
        counts += (_by_index(db, span, states) if n else None) or _in_one_pass(db, span)
    counts -= expired
    if _in_one_pass(db, is_expired) != expired:  # some were being removed meanwhile
        live = (_in_one_pass(db, {**span, "$expr": live_expression(db)}) for span in spans(db))
        counts = sum(live, Counter())
    return {unescape(state): n for state, n in counts.items() if isinstance(state, str)}


def spans(db: Connection, until: int | None = None) -> Iterator[Document]:
    """Yield filters on ``created_at``, the newest first. Each gets the time of a whole attempt."""
    until = 2**63 - 1 if until is None else until
    while edge := db.tasks.find_one(
        {"created_at": {"$lt": until}},
        {"created_at": 1, "_id": 0},
        sort=[("created_at", -1)],
        skip=_SPAN,
    ):
        yield {"created_at": {"$gte": edge["created_at"], "$lt": until}}
        until = edge["created_at"]
        extend_attempt()
    yield {"created_at": {"$gte": 0, "$lt": until}}


def _states(db: Connection) -> Iterator[str]:
    """Step through the index of states, since the Stable API has no ``distinct``."""
    state = ""
    while found := db.tasks.find_one({"state": {"$gt": state}}, ["state"], sort=[("state", 1)]):
        yield (state := found["state"])


def _by_index(db: Connection, span: Document, states: list[str]) -> Counter[str] | None:
    """Count without fetching a document. Return None if a task has moved between two counts."""
    counts = Counter({s: db.tasks.count_documents({"state": s, **span}) for s in states})
    return counts if counts.total() == db.tasks.count_documents(span) else None


def _in_one_pass(db: Connection, where: Document) -> Counter[str]:
    """Count by state in a single query."""
    # Within $facet the server groups with its classic engine, which measured 15 times as quick.
    stages: list[Document] = [
        {"$match": where},
        {"$project": {"state": 1, "_id": 0}},
        {"$facet": {"rows": [{"$group": {"_id": "$state", "n": {"$sum": 1}}}]}},
    ]
    return Counter({r["_id"]: r["n"] for each in db.tasks.aggregate(stages) for r in each["rows"]})


def purge(db: Connection, limit: int) -> int:
    """Remove up to ``limit`` expired records, and return how many.

    Members and entries are not counted, so the call that finds the last records removes them all.
    """
    removed = _remove_expired(db, db.tasks, limit)
    if removed < limit:
        while _remove_expired(db, db.members, limit) == limit:
            extend_attempt()
        while journal.remove_orphans(db, limit) == limit:
            extend_attempt()
    return removed


def _remove_expired(db: Connection, collection: Collection[Document], limit: int) -> int:
    expired = {"evict_at": {"$lte": db.now()}}
    keys = [document["_id"] for document in collection.find(expired, {"_id": 1}, limit=limit)]
    return collection.delete_many({"_id": {"$in": keys}, **expired}).deleted_count if keys else 0


def count_expired(db: Connection) -> int:
    """Count the records that ``purge`` would find."""
    return db.tasks.count_documents({"evict_at": {"$lte": db.now()}})


def group_add(db: Connection, group: str, member: str, payload: bytes, ttl: float | None) -> int:
    """Add a member unless it is there, and return the number of members or more."""
    schema.prepare(db, db.members, schema.EXPIRY_INDEX)
    end = db.end(ttl)
    update = {"$setOnInsert": {"payload": payload}, "$set": {"evict_at": end}}
    db.members.update_one({"_id": f"{group}:{member}"}, update, upsert=True)
    # Without a transaction the tally cannot be exact, so it counts repeated reports too.
    tally = db.members.find_one_and_update(
        {"_id": group},
        {"$inc": {"reports": 1}, "$set": {"evict_at": end}},
        upsert=True,
        return_document=True,
    )
    return int(tally["reports"]) if tally else 0


def group_count(db: Connection, group: str) -> int:
    """Return the exact number of members."""
    return db.members.count_documents({"_id": {"$gt": f"{group}:", "$lt": f"{group};"}})


def group_read(db: Connection, group: str, cursor: Any) -> tuple[dict[str, bytes], Any]:
    """Return some members' payloads, and the next cursor."""
    where = {"_id": {"$gt": cursor or f"{group}:", "$lt": f"{group};"}}
    found = list(db.members.find(where, sort=[("_id", 1)], limit=1000, batch_size=1001))
    members = {document["_id"].partition(":")[2]: document["payload"] for document in found}
    return members, found[-1]["_id"] if len(found) == 1000 else None


def group_drop(db: Connection, group: str) -> None:
    """Remove the group's tally and its members."""
    db.members.delete_many({"_id": {"$gte": group, "$lt": f"{group};"}})
