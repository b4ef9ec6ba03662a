"""Guarded writes.

Each change is first sent as one update whose filter describes the usual case. Where that does not
match, the document is read, ``Change.apply`` decides, and the result is swapped in by its token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from pymongo import UpdateOne, errors
from pymongo.collection import Collection

from result_backends._model import DELETED, READY_STATES, Change, Record, RunInfo
from result_backends.stores._shared.naming import escape
from result_backends.stores.mongodb import journal, schema
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import (
    HEAD_KEYS,
    Document,
    is_live,
    to_document,
    to_fields,
    to_record,
)
from result_backends.stores.mongodb.faults import problems

#: After this many writes in a row to new ids, the next is expected to have one too.
_MANY_NEW_IDS = 16
#: A tombstone counts as no record, and a write over it or over an outcome adds to the past.
_NO_RECORD = frozenset({DELETED})
_LEAVE_A_PAST = _NO_RECORD | READY_STATES


def write(db: Connection, changes: Sequence[Change]) -> list[bool]:
    """Apply each change, and return which were accepted."""
    schema.prepare_tasks(db)
    journal.tidy(db)
    if len(changes) == 1:
        rest = [] if _write_one(db, changes[0]) else changes
    else:
        rest = _write_many(db, changes)
    refused = _read_and_swap(db, rest) if rest else ()
    if large := [c for c in changes if c.entry and not journal.is_small(c.entry)]:
        journal.move_out_of(db, list(map(_key, large)))
    return [change.record.task_id not in refused for change in changes]


def delete(db: Connection, key: str) -> None:
    """Delete a task's document and its entries."""
    old = db.durable_tasks.find_one_and_delete({"_id": key}, {"first_token": 1, "journal.last": 1})
    if old:
        journal.remove_entries(db, [old])


def _key(change: Change) -> str:
    return escape(change.record.task_id)


def _tasks(db: Connection, changes: Iterable[Change]) -> Collection[Document]:
    """Return the collection to send these changes to. It waits for the disk if one is durable."""
    return db.durable_tasks if any(change.durable for change in changes) else db.tasks


def _new_document(db: Connection, change: Change) -> Document:
    document = to_document(change.record, db.end(change.ttl))
    if change.entry:
        document["journal"] = journal.started_with(change.entry)
    return document


# The usual case, in one round trip.


def _write_one(db: Connection, change: Change) -> bool:
    """Send one change without reading first, and return whether it has landed."""
    if change.deletes:  # its journal has to be found first
        return False
    tasks = _tasks(db, [change])
    new_ids, db.new_ids_in_a_row = db.new_ids_in_a_row, 0
    try:
        if change.create and new_ids >= _MANY_NEW_IDS:
            try:
                db.send(tasks.insert_one, _new_document(db, change))  # quicker than an upsert
            except errors.DuplicateKeyError:
                return _write_one(db, change)
        else:
            update = partial(tasks.update_one, upsert=change.create)
            if db.send(update, _usual_case(db, change), _update(db, change)).matched_count:
                return True
    except errors.DuplicateKeyError:
        return False
    db.new_ids_in_a_row = new_ids + 1 if change.create else 0
    return change.create


def _write_many(db: Connection, changes: Sequence[Change]) -> list[Change]:
    """Send a batch without reading first, and return the changes that have not landed.

    A reply says which upserts did not match, since each then meets a duplicate key. It does not
    say that of other updates, so those are not sent.
    """
    inserts, upserts, rest = list[Change](), list[Change](), list[Change]()
    for change in changes:
        if change.deletes or not change.create:
            rest.append(change)
        else:
            (inserts if _usually_creates(change) else upserts).append(change)
    documents = [_new_document(db, change) for change in inserts]
    requests = [UpdateOne(_usual_case(db, c), _update(db, c), upsert=True) for c in upserts]
    rest += _duplicates(inserts, _tasks(db, inserts).insert_many, documents)
    return rest + _duplicates(upserts, _tasks(db, upserts).bulk_write, requests)


def _duplicates(
    changes: list[Change], send: Callable[..., object], items: list[Any]
) -> list[Change]:
    """Send an item for each change, and return the changes that have met a duplicate key."""
    try:
        if items:
            send(items, ordered=False)
    except errors.BulkWriteError as exc:
        if problems(exc):
            raise
        return [changes[problem["index"]] for problem in exc.details["writeErrors"]]
    return []


def _usually_creates(change: Change) -> bool:
    """Return whether ``_usual_case`` matches no record, so that an insert does the same sooner."""
    return change.only is not None and not change.verbatim and change.only <= _LEAVE_A_PAST


def _usual_case(db: Connection, change: Change) -> Document:
    """Return a filter that matches only where ``_update`` does what ``Change.apply`` would."""
    record = change.record
    unusual = change.never | (_NO_RECORD if change.verbatim else _LEAVE_A_PAST)
    states: Document = {"$nin": [escape(state) for state in unusual]}
    if change.only is not None:
        # Never one value alone, which the server would take for an upsert's own state.
        states["$in"] = [*map(escape, change.only), "", None]
    where = {"_id": _key(change), "state": states, **db.live()}
    if change.verbatim:  # any other record's journal would have to go
        where["first_token"] = record.first_token
    if change.entry or not change.verbatim:  # this also keeps a retry from repeating its entry
        where["updated_at"] = {"$lt": record.updated_at}
    if change.before is not None:
        where["updated_at"] = {"$lt": min(change.before, record.updated_at)}
    if change.if_token is not None:
        where["token"] = change.if_token
    if change.if_run is not None:
        where["latest.run.id"] = change.if_run
    if not change.verbatim:
        where["past"] = {"$exists": False}
    if (run := record.run) and not change.verbatim:
        if run.id == change.if_run:
            where["latest.run.seq"] = {"$lt": run.seq}
        elif change.only != frozenset():
            where["$and"] = [_follows(run, "run"), _follows(run, "latest.run")]
    return where | journal.HAS_ROOM if change.entry else where


def _follows(run: RunInfo, path: str) -> Document:
    """Return a filter for no run at ``path``, or an earlier write that need not be remembered."""
    same_run = {f"{path}.id": run.id, f"{path}.seq": {"$lt": run.seq}}
    earlier_attempt = {
        f"{path}.id": {"$ne": run.id},
        f"{path}.series": run.series,
        f"{path}.attempt": {"$lt": run.attempt},
    }
    return {"$or": [{path: {"$exists": False}}, same_run, earlier_attempt]}


def _update(db: Connection, change: Change) -> Document:
    """Return the update that merges the change's record into a document, or creates one."""
    record = change.record
    fields = to_fields(record, db.end(change.ttl))
    update = {"$set": fields}
    replaced: Sequence[str] = HEAD_KEYS
    if not change.verbatim:
        replaced = ("latest", "run") if record.run else ("latest",)
        first = fields.keys() & {"created_at", "first_token", "first_made_at"}
        update["$setOnInsert"] = {name: fields.pop(name) for name in first}
        if record.started_at:
            update["$min"] = {"started_at": fields.pop("started_at")}
    if dropped := {name: "" for name in replaced if name not in fields}:
        update["$unset"] = dropped
    return journal.with_entry(update, change.entry) if change.entry else update


# Every other case.


def _read_and_swap(db: Connection, batch: Sequence[Change]) -> set[str]:
    """Apply changes to their documents as read, and return the ids of those that are refused."""
    changes = {_key(change): change for change in batch}
    stored = db.heads(list(changes))
    for document in stored.values():
        journal.move_out(db, document)
    landed = _swap_many(db, changes, stored) if len(changes) > 1 else set()
    for key, change in changes.items():
        if key not in landed and _swap(db, change, stored.get(key)):
            landed.add(key)
    if deleted := [old for key, old in stored.items() if key in landed and changes[key].deletes]:
        journal.remove_entries(db, deleted)
    return {change.record.task_id for key, change in changes.items() if key not in landed}


def _applied(db: Connection, change: Change, old: Document | None) -> Record | None:
    return change.apply(to_record(old) if old and is_live(old, db.now()) else None)


def _replacing(db: Connection, change: Change, record: Record, old: Document) -> Document:
    """Return the update from ``old`` to ``record``. It spares any entry that is added meanwhile."""
    update: Document = {"$set": to_fields(record, db.end(change.ttl))}
    kept, entry = {"_id"}, change.entry
    if is_live(old, db.now()) and old.get("first_token") == record.first_token:
        kept.add("journal")
        # By the writer's clock, a retry is no newer than the record that its first attempt left.
        is_retry = "journal" in old and old["updated_at"] >= change.record.updated_at
        if entry and not journal.has_entry(db, old, entry.token, is_retry):
            update = journal.with_entry(update, entry)
    elif entry:
        update["$set"]["journal"] = journal.started_with(entry)
    if dropped := old.keys() - update["$set"].keys() - kept:
        update["$unset"] = dict.fromkeys(dropped, "")
    return update


def _unchanged(old: Document) -> Document:
    """Return a filter for a document as it was read. A rewrite may keep its token, not its run."""
    return {
        "_id": old["_id"],
        "token": old.get("token"),
        "run": old.get("run"),
        "latest": old.get("latest"),
    }


def _swap_many(
    db: Connection, changes: Mapping[str, Change], stored: Mapping[str, Document]
) -> set[str]:
    """Make the first try of ``_swap`` for many changes at once, and return the keys that landed."""
    records, requests = {}, []
    for key, old in stored.items():
        if record := _applied(db, changes[key], old):
            records[key] = record._replace(payload=b"")
            requests.append(UpdateOne(_unchanged(old), _replacing(db, changes[key], record, old)))
    tasks = _tasks(db, changes.values())
    if not requests or tasks.bulk_write(requests, ordered=False).matched_count == len(requests):
        return set(records)
    return {key for key, new in db.heads(list(records)).items() if to_record(new) == records[key]}


def _swap(db: Connection, change: Change, old: Document | None) -> bool:
    """Decide here, and write only if the document is still the one that was read."""
    key, tasks = _key(change), _tasks(db, [change])
    while True:
        record = _applied(db, change, old)
        if record is None:
            if old and change.record.token in (old.get("token"), old.get("first_token")):
                # This is our own earlier attempt, which may not have reached the disk or a
                # majority. A write that changes nothing still waits for both.
                tasks.update_one({"_id": key}, {"$max": {"updated_at": 0}})
            return False
        try:
            if old is None:
                tasks.insert_one(_new_document(db, change))
                return True
            if tasks.update_one(_unchanged(old), _replacing(db, change, record, old)).matched_count:
                return True
        except errors.DuplicateKeyError:
            pass
        old = db.heads([key]).get(key)
