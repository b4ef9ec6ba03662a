"""Journals. An entry starts in its task's document, so that one update checks, numbers and adds it.

``journal.last`` there is the number of the newest entry, and ``journal.recent`` holds the newest
few. From time to time they move to a collection of their own, so that the document stays small.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from pymongo import UpdateOne

from result_backends._engine.store import Stored, Tip
from result_backends._model import READY_STATES, Note, Record, digest, tokens_of
from result_backends.stores._shared.naming import escape
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, alive, to_record

#: ``recent`` is moved out once it has this many entries, or this many bytes.
_MOST_RECENT, _MOST_BYTES = 16, 8192
#: A filter for a document that has room for a small entry.
HAS_ROOM = {f"journal.recent.{_MOST_RECENT - 1}": {"$exists": False}}
_FOR_MOVING = {"journal": 1, "first_token": 1, "evict_at": 1}
#: When to look again at the entries of a record that is kept for ever.
_CHECK_AFTER = timedelta(days=1)


def is_small(note: Note) -> bool:
    return len(note.data) <= _MOST_BYTES // _MOST_RECENT


def with_entry(update: Document, note: Note) -> Document:
    return {
        **update,
        "$set": {**update.get("$set", {}), "journal.limit": note.limit},
        "$inc": {"journal.last": 1},
        "$push": {"journal.recent": _as_recent(note)},
    }


def started_with(note: Note) -> Document:
    return {"last": 1, "limit": note.limit, "recent": [_as_recent(note)]}


def _as_recent(note: Note) -> Document:
    return {"token": note.token, "data": note.data, "limit": note.limit}


def _first(journal: Document) -> int:
    """The oldest number that counts. What one writer's limit drops, a higher one cannot restore."""
    last: int = journal.get("last", 0)
    # The journal's own limit is that of its newest entry, even once that has left ``recent``.
    newest_first = [journal, *reversed(journal.get("recent", [])[:-1])]
    firsts = (last - age - each.get("limit", last) + 1 for age, each in enumerate(newest_first))
    return max(1, int(journal.get("first", 1)), *firsts)


def _recent(document: Document) -> list[Stored]:
    journal = document.get("journal", {})
    recent = journal.get("recent", [])
    first = journal.get("last", 0) - len(recent) + 1
    return [Stored(seq, entry["token"], entry["data"]) for seq, entry in enumerate(recent, first)]


def _id(key: str, first_token: int, seq: int) -> str:
    return f"{digest(key)[:32]}:{first_token:016x}:{seq:012}"


def _between(key: str, first_token: int, after: int, last: int) -> Document:
    return {"_id": {"$gt": _id(key, first_token, after), "$lte": _id(key, first_token, last)}}


def _all_of(document: Document) -> Document:
    return _between(document["_id"], document["first_token"], 0, 10**12 - 1)


def holds(db: Connection, document: Document, token: int, thorough: bool) -> bool:
    """Only a write that is being repeated can have had its entry moved out."""
    if any(entry.token == token for entry in _recent(document)):
        return True
    where = {**_all_of(document), "token": token}
    return thorough and db.journal.find_one(where, ["_id"], sort=[("_id", -1)]) is not None


def _put(db: Connection, document: Document, entries: Sequence[Stored], limit: int) -> None:
    key, first_token = document["_id"], document["first_token"]
    check_at = document.get("evict_at") or db.now() + _CHECK_AFTER
    owner = {"task": key, "first_token": first_token, "check_at": check_at}
    requests = [
        UpdateOne(
            {"_id": _id(key, first_token, seq)},
            {"$set": {**owner, "token": token, "data": data}},
            upsert=True,
        )
        for seq, token, data in entries
    ]
    db.journal.bulk_write(requests, ordered=False)
    last = entries[-1].seq
    if last > limit and last // 100 != (entries[0].seq - 1) // 100:
        db.journal.delete_many(_between(key, first_token, 0, last - limit))


def move_out(db: Connection, document: Document) -> None:
    """If there is enough. Copy, then remove, so that a crash or a race loses nothing."""
    recent = _recent(document)
    if len(recent) >= _MOST_RECENT or sum(len(entry.data) for entry in recent) > _MOST_BYTES:
        _put(db, document, recent, document["journal"]["limit"])
        moved = {"token": {"$in": [entry.token for entry in recent]}}
        first = {"journal.first": _first(document["journal"])}
        same_record = {"_id": document["_id"], "first_token": document["first_token"]}
        db.tasks.update_one(same_record, {"$pull": {"journal.recent": moved}, "$max": first})
        db.has_journals = True


def move_out_of(db: Connection, keys: Sequence[str]) -> None:
    for document in db.find(keys, projection=_FOR_MOVING):
        move_out(db, document)


def append(db: Connection, task_id: str, note: Note, fence: int | None, repeat: bool) -> bool:
    key = escape(task_id)
    if repeat and (old := db.heads([key]).get(key)) and holds(db, old, note.token, True):
        return True
    where = {"_id": key, "state": {"$nin": sorted(READY_STATES)}, **db.live()}
    where["journal.recent.token"] = {"$ne": note.token}
    if fence is not None:
        where["token"] = {"$gte": tokens_of(fence)[0], "$lte": tokens_of(fence)[-1]}
    update = with_entry({}, note)
    if new := db.tasks.find_one_and_update(where, update, _FOR_MOVING, return_document=True):
        move_out(db, new)
        return True
    # An earlier attempt may have landed only now.
    old = db.heads([key]).get(key) if repeat else None
    return old is not None and holds(db, old, note.token, False)


def tips(db: Connection, task_ids: Sequence[str]) -> list[Tip]:
    found = db.find(
        list(map(escape, task_ids)), projection={"payload": 0, "journal.recent.data": 0}
    )
    now, result = db.now(), []
    for document in found:
        if alive(document, now):
            journal = document.get("journal", {})
            head = to_record({**document, "payload": b""})
            result.append(Tip(head, _first(journal), journal.get("last", 0)))
    return result


def entries(db: Connection, record: Record, after: int, last: int) -> list[Stored]:
    # The document first, since an entry is in the collection before it leaves that.
    found = db.find([key := escape(record.task_id)], projection=_FOR_MOVING)
    if not found or found[0]["first_token"] != record.first_token:
        return []
    recent = _recent(found[0])
    last_moved, moved = min(last, found[0].get("journal", {}).get("last", 0) - len(recent)), []
    if after < last_moved:
        where = _between(key, record.first_token, after, last_moved)
        documents = db.journal.find(where, sort=[("_id", 1)], batch_size=last_moved - after + 1)
        moved = [Stored(int(each["_id"][-12:]), each["token"], each["data"]) for each in documents]
    return moved + [entry for entry in recent if after < entry.seq <= last]


def restore(db: Connection, record: Record, given: Sequence[Stored], limit: int) -> None:
    for document in db.find([escape(record.task_id)], projection=_FOR_MOVING):
        journal = document.get("journal", {})
        new = [entry for entry in given if entry.seq > journal.get("last", 0)]
        if new and document["first_token"] == record.first_token:
            _put(db, document, [*_recent(document), *new], limit)
            first = max(_first(journal) if journal else new[0].seq, new[-1].seq - limit + 1)
            whole = {"first": first, "last": new[-1].seq, "limit": limit, "recent": []}
            unchanged = {"_id": document["_id"], "journal.last": journal.get("last")}
            db.durable_tasks.update_one(unchanged, {"$set": {"journal": whole}})
            db.has_journals = True


def forget(db: Connection, key: str) -> None:
    """Delete a task's document, and its entries."""
    old = db.durable_tasks.find_one_and_delete({"_id": key}, {"first_token": 1, "journal.last": 1})
    if old:
        remove_entries(db, old)


def remove_entries(db: Connection, old: Document) -> None:
    """Delete the entries that were moved out of a document whose record has ended."""
    if "journal" in old:
        db.journal.delete_many(_all_of(old))


def remove_orphans(db: Connection, most: int) -> int:
    """Look at entries whose record may have ended. Returns how many it looked at.

    A TTL index cannot do this, because each write gives a record a new end.
    """
    now = db.now()
    due = list(db.journal.find({"check_at": {"$lte": now}}, ["task", "first_token"], limit=most))
    owners = {(entry["task"], entry["first_token"]) for entry in due}
    found = db.find([key for key, _ in owners], projection={"first_token": 1, "evict_at": 1})
    ends = {(d["_id"], d.get("first_token")): d.get("evict_at") for d in found if alive(d, now)}
    for owner in owners:
        where = _all_of({"_id": owner[0], "first_token": owner[1]})
        if owner in ends:
            db.journal.update_many(where, {"$set": {"check_at": ends[owner] or now + _CHECK_AFTER}})
        else:
            db.journal.delete_many(where)
    return len(due)
