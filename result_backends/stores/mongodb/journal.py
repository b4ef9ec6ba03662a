"""Journals. An entry starts in its task's document, so that one update checks and adds it.

``journal.last`` there is the number of the newest entry, and ``journal.recent`` holds the newest
few. From time to time they move to a collection of their own, so that the document stays small.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import timedelta
from time import monotonic

from pymongo import UpdateOne, errors

from result_backends._engine.store import NEWEST_ENTRIES, JournalRange, StoredEntry
from result_backends._model import CLOSED_STATES, NewEntry, Record, digest
from result_backends.events import logger
from result_backends.stores._shared.naming import escape
from result_backends.stores.mongodb import schema
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, is_live, to_record

#: ``recent`` is moved out once it has this many entries, or this many bytes.
_MOST_RECENT, _MOST_BYTES = NEWEST_ENTRIES, 8192
#: A filter for a document that has room for a small entry.
HAS_ROOM = {f"journal.recent.{_MOST_RECENT - 1}": {"$exists": False}}
_FOR_MOVING = {"journal": 1, "first_token": 1, "evict_at": 1}
#: When to look again at the entries of a record that is kept for ever.
_CHECK_AFTER = timedelta(days=1)
#: A process that writes journals looks at this many old entries, every so many seconds.
_TIDY_ENTRIES, _TIDY_EVERY = 200, 2.0


def is_small(entry: NewEntry) -> bool:
    """Return whether ``recent`` has the bytes for its full number of such entries."""
    return len(entry.data) <= _MOST_BYTES // _MOST_RECENT


def with_entry(update: Document, entry: NewEntry) -> Document:
    """Return the update, extended so that it also numbers and adds the entry."""
    return {
        **update,
        "$set": {**update.get("$set", {}), "journal.limit": entry.limit},
        "$inc": {"journal.last": 1},
        "$push": {"journal.recent": _as_recent(entry)},
    }


def started_with(entry: NewEntry) -> Document:
    """Return the ``journal`` of a new record that has this one entry."""
    return {"last": 1, "limit": entry.limit, "recent": [_as_recent(entry)]}


def _as_recent(entry: NewEntry) -> Document:
    return {"token": entry.token, "data": entry.data, "limit": entry.limit}


def _first(journal: Document) -> int:
    """Return the oldest number that counts. No higher limit restores what a lower dropped."""
    last: int = journal.get("last", 0)
    # The journal's own limit is that of its newest entry, even once that has left ``recent``.
    newest_first = [journal, *reversed(journal.get("recent", [])[:-1])]
    firsts = (last - age - each.get("limit", last) + 1 for age, each in enumerate(newest_first))
    return max(1, int(journal.get("first", 1)), *firsts)


def _recent(document: Document) -> list[StoredEntry]:
    journal = document.get("journal", {})
    recent = journal.get("recent", [])
    first = journal.get("last", 0) - len(recent) + 1
    return [
        StoredEntry(seq, entry["token"], entry["data"]) for seq, entry in enumerate(recent, first)
    ]


def id_prefix(key: str, first_token: int) -> str:
    """Return how the ids of a record's entries and steps start."""
    return f"{digest(key)[:32]}:{first_token:016x}:"


def _id(key: str, first_token: int, seq: int) -> str:
    return f"{id_prefix(key, first_token)}{seq:012}"


def _between(key: str, first_token: int, after: int, last: int) -> Document:
    return {"_id": {"$gt": _id(key, first_token, after), "$lte": _id(key, first_token, last)}}


def _all_of(document: Document) -> Document:
    prefix = id_prefix(document["_id"], document["first_token"])
    return {"_id": {"$gt": prefix, "$lt": f"{prefix}z"}}


def of_run(run_id: int) -> Document:
    """Return a filter for a task's document that has this run."""
    return {"$or": [{"latest.run.id": run_id}, {"run.id": run_id}]}


def owner_fields(db: Connection, document: Document) -> Document:
    """Return the fields by which what has moved out of a document is removed once that ends."""
    check_at = document.get("evict_at") or db.now() + _CHECK_AFTER
    return {"task": document["_id"], "first_token": document["first_token"], "check_at": check_at}


def is_due_to_move(recent: Collection[bytes]) -> bool:
    """Return whether these are enough entries or steps to move them out of their document."""
    return len(recent) >= _MOST_RECENT or sum(map(len, recent)) > _MOST_BYTES


def has_entry(db: Connection, document: Document, token: int, is_retry: bool) -> bool:
    """Return whether the journal has this token. Only a retry's can have been moved out."""
    if any(entry.token == token for entry in _recent(document)):
        return True
    where = {**_all_of(document), "token": token}
    return is_retry and db.journal.find_one(where, ["_id"], sort=[("_id", -1)]) is not None


def _put(db: Connection, document: Document, entries: Sequence[StoredEntry], limit: int) -> None:
    key, first_token, owner = document["_id"], document["first_token"], owner_fields(db, document)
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
    """Move the recent entries out if they are enough. It copies first, so a crash loses none."""
    recent = _recent(document)
    if is_due_to_move([entry.data for entry in recent]):
        _put(db, document, recent, document["journal"]["limit"])
        moved = {"token": {"$in": [entry.token for entry in recent]}}
        first = {"journal.first": _first(document["journal"])}
        same_record = {"_id": document["_id"], "first_token": document["first_token"]}
        db.tasks.update_one(same_record, {"$pull": {"journal.recent": moved}, "$max": first})
        db.has_journals = True


def move_out_of(db: Connection, keys: Sequence[str]) -> None:
    """Read these tasks' documents, and ``move_out`` of each."""
    for document in db.find(keys, projection=_FOR_MOVING):
        move_out(db, document)


def append(
    db: Connection, task_id: str, entry: NewEntry, if_run: int | None, is_retry: bool
) -> bool:
    """Add an entry to an unfinished task's journal, and return whether the journal has it."""
    tidy(db)
    key = escape(task_id)
    if is_retry and (old := db.heads([key]).get(key)) and has_entry(db, old, entry.token, True):
        return True
    where = {"_id": key, "state": {"$nin": sorted(CLOSED_STATES)}, **db.live()}
    where["journal.recent.token"] = {"$ne": entry.token}
    if if_run is not None:
        where |= of_run(if_run)
    update = with_entry({}, entry)
    if new := db.tasks.find_one_and_update(where, update, _FOR_MOVING, return_document=True):
        move_out(db, new)
        return True
    # An earlier attempt may have landed only now.
    old = db.heads([key]).get(key) if is_retry else None
    return old is not None and has_entry(db, old, entry.token, False)


def ranges(db: Connection, task_ids: Sequence[str]) -> list[JournalRange]:
    """Return the numbers of the entries of each live record."""
    left_out = {"payload": 0, "journal.recent.data": 0, "journal.steps.data": 0}
    found = db.find(list(map(escape, task_ids)), projection=left_out)
    now, result = db.now(), []
    for document in found:
        if is_live(document, now):
            journal = document.get("journal", {})
            head = to_record({**document, "payload": b""})
            span = _first(journal), journal.get("last", 0)
            result.append(JournalRange(head, *span, "steps" in journal))
    return result


def entries(db: Connection, record: Record, after: int, last: int) -> list[StoredEntry]:
    """Return the entries with ``after < seq <= last``, in order."""
    # The document is read first, since an entry is in the collection before it leaves that.
    found = db.find([key := escape(record.task_id)], projection=_FOR_MOVING)
    if not found or found[0]["first_token"] != record.first_token:
        return []
    recent = _recent(found[0])
    last_moved, moved = min(last, found[0].get("journal", {}).get("last", 0) - len(recent)), []
    if after < last_moved:
        where = _between(key, record.first_token, after, last_moved)
        documents = db.journal.find(where, sort=[("_id", 1)], batch_size=last_moved - after + 1)
        moved = [
            StoredEntry(int(each["_id"][-12:]), each["token"], each["data"]) for each in documents
        ]
    return moved + [entry for entry in recent if after < entry.seq <= last]


def remove(db: Connection, record: Record, given: Sequence[StoredEntry]) -> None:
    """Remove entries that have been moved out, as all but the newest few have."""
    key = escape(record.task_id)
    db.journal.delete_many({"_id": {"$in": [_id(key, record.first_token, e.seq) for e in given]}})


def restore(db: Connection, record: Record, given: Sequence[StoredEntry], limit: int) -> None:
    """Add another store's entries under their own numbers, past those that are here."""
    tidy(db)
    for document in db.find([escape(record.task_id)], projection=_FOR_MOVING):
        journal = document.get("journal", {})
        new = [entry for entry in given if entry.seq > journal.get("last", 0)]
        if new and document["first_token"] == record.first_token:
            _put(db, document, [*_recent(document), *new], limit)
            first = _first(journal) if "last" in journal else new[0].seq
            first = max(first, new[-1].seq - limit + 1)
            whole = {"first": first, "last": new[-1].seq, "limit": limit, "recent": []}
            unchanged = {"_id": document["_id"], "journal.last": journal.get("last")}
            fields = {f"journal.{name}": each for name, each in whole.items()}
            db.durable_tasks.update_one(unchanged, {"$set": fields})
            db.has_journals = True


def remove_entries(db: Connection, ended: Sequence[Document]) -> None:
    """Delete the entries that were moved out of documents whose records have ended."""
    if spans := [_all_of(document) for document in ended if "journal" in document]:
        db.journal.delete_many({"$or": spans})


def tidy(db: Connection) -> None:
    """Remove some entries of ended records, if this process has journals and it is time to."""
    if not db.has_journals or db.tidy_journals_at > monotonic():
        return
    db.tidy_journals_at = monotonic() + _TIDY_EVERY
    try:
        schema.prepare(db, db.journal, schema.JOURNAL_INDEX)
        if remove_orphans(db, _TIDY_ENTRIES) == _TIDY_ENTRIES:
            db.tidy_journals_at = monotonic() + 0.05
    except errors.OperationFailure as exc:
        logger.info("could not remove the entries of expired records: %s", db.describe(exc))


def remove_orphans(db: Connection, most: int) -> int:
    """Remove the entries of ended records among the next that are due. Return how many were due.

    A TTL index cannot do this, because each write gives a record a new end.
    """
    now = db.now()
    due = list(db.journal.find({"check_at": {"$lte": now}}, ["task", "first_token"], limit=most))
    owners = {(entry["task"], entry["first_token"]) for entry in due}
    found = db.find([key for key, _ in owners], projection={"first_token": 1, "evict_at": 1})
    ends = {(d["_id"], d.get("first_token")): d.get("evict_at") for d in found if is_live(d, now)}
    spans = {owner: _all_of({"_id": owner[0], "first_token": owner[1]}) for owner in owners}
    if orphans := [spans[owner] for owner in owners - ends.keys()]:
        db.journal.delete_many({"$or": orphans})
    for owner in owners & ends.keys():
        check_at = ends[owner] or now + _CHECK_AFTER
        db.journal.update_many(spans[owner], {"$set": {"check_at": check_at}})
    return len(due)
