"""Guarded writes, in as few round trips as their case allows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from pymongo import UpdateOne, errors
from pymongo.collection import Collection

from result_backends._model import Change, Record, must_last, note_of, removes
from result_backends.stores._shared.naming import escape
from result_backends.stores.mongodb import journal
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import (
    Document,
    alive,
    to_document,
    to_fields,
    to_record,
)
from result_backends.stores.mongodb.faults import problems

#: After this many writes in a row to new ids, the next is expected to have one too.
_A_RUN_OF_NEW_IDS = 16


def write(db: Connection, changes: Sequence[Change]) -> list[bool]:
    if len(changes) == 1 and _insert(db, changes[0]):
        return [True]
    plain = [change for change in changes if change.create]
    blocked = [plain[place] for place in _upsert(db, plain)]
    rest = {
        escape(change.record.task_id): change
        for change in [*blocked, *(change for change in changes if not change.create)]
    }
    stored = db.heads(list(rest))
    for document in stored.values():
        journal.move_out(db, document)
    landed = _swap_many(db, rest, stored) if len(rest) > 1 else set()
    refused = {
        change.record.task_id
        for key, change in rest.items()
        if not (key in landed or _swap(db, change, stored.get(key)))
    }
    for key, change in rest.items():
        if removes(change) and key in stored and change.record.task_id not in refused:
            journal.remove_entries(db, stored[key])
    if large := [c for c in changes if (note := note_of(c)) and not journal.is_small(note)]:
        journal.move_out_of(db, [escape(change.record.task_id) for change in large])
    return [change.record.task_id not in refused for change in changes]


def _tasks(db: Connection, changes: Iterable[Change]) -> Collection[Document]:
    """Return the collection to send these changes to. It waits for the journal if one must last."""
    return db.durable_tasks if any(map(must_last, changes)) else db.tasks


def _insert(db: Connection, change: Change) -> bool:
    """Quicker than an upsert, for a writer that stores each task once. False: try that."""
    record = change.record
    if not change.create or db.new_ids_in_a_row < _A_RUN_OF_NEW_IDS:
        return False
    try:
        db.send(_tasks(db, [change]).insert_one, _new_document(db, change, record))
    except errors.DuplicateKeyError:
        db.new_ids_in_a_row = 0
        return False
    return True


def _new_document(db: Connection, change: Change, record: Record) -> Document:
    document = to_document(record, db.end(change.ttl))
    if note := note_of(change):
        document["journal"] = journal.started_with(note)
    return document


def _upsert(db: Connection, changes: Sequence[Change]) -> set[int]:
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
        if note := note_of(change):
            where, update = where | journal.HAS_ROOM, journal.with_entry(update, note)
        updates.append((where | db.live(), update))
    try:
        if len(updates) == 1:
            run, db.new_ids_in_a_row = db.new_ids_in_a_row, 0
            upsert = partial(_tasks(db, changes).update_one, upsert=True)
            if not db.send(upsert, *updates[0]).matched_count:
                db.new_ids_in_a_row = run + 1
        elif updates:
            requests = [UpdateOne(where, update, upsert=True) for where, update in updates]
            _tasks(db, changes).bulk_write(requests, ordered=False)
    except errors.DuplicateKeyError:
        return {0}
    except errors.BulkWriteError as exc:
        if problems(exc):
            raise
        return {problem["index"] for problem in exc.details["writeErrors"]}
    return set()


def _applied(db: Connection, change: Change, old: Document | None) -> Record | None:
    return change.apply(to_record(old) if old and alive(old, db.now()) else None)


def _replacing(db: Connection, change: Change, record: Record, old: Document) -> Document:
    """The update from ``old`` to ``record``. An emit may come between, so the journal is spared."""
    update: Document = {"$set": to_fields(record, db.end(change.ttl))}
    kept, note = {"_id"}, note_of(change)
    if alive(old, db.now()) and old.get("first_token") == record.first_token:
        kept.add("journal")
        # By the writer's clock, a repeat is no newer than the record that its first attempt left.
        repeat = "journal" in old and old["updated_at"] >= change.record.updated_at
        if note and not journal.holds(db, old, note.token, repeat):
            update = journal.with_entry(update, note)
    elif note:
        update["$set"]["journal"] = journal.started_with(note)
    if dropped := old.keys() - update["$set"].keys() - kept:
        update["$unset"] = dict.fromkeys(dropped, "")
    return update


def _swap_many(
    db: Connection, changes: Mapping[str, Change], stored: dict[str, Document]
) -> set[str]:
    """``_swap``'s first try for many at once. Returns the keys that landed.

    For a key that lost a race, ``stored`` is brought up to date.
    """
    updates = {}
    for key, old in stored.items():
        if record := _applied(db, changes[key], old):
            update = _replacing(db, changes[key], record, old)
            updates[key] = UpdateOne({"_id": key, "token": old.get("token")}, update)
    tasks, requests = _tasks(db, changes.values()), list(updates.values())
    if not requests or tasks.bulk_write(requests, ordered=False).matched_count == len(requests):
        return set(updates)
    for key in updates:
        del stored[key]
    stored |= db.heads(list(updates))
    return {key for key in updates if stored.get(key, {}).get("token") == changes[key].record.token}


def _swap(db: Connection, change: Change, old: Document | None) -> bool:
    """Decide here, and write only if the document is still the one that was read."""
    key, tasks = escape(change.record.task_id), _tasks(db, [change])
    while True:
        record = _applied(db, change, old)
        if record is None:
            if old and change.record.token in (old.get("token"), old.get("first_token")):
                # Our own earlier attempt, which may not have reached the journal or a majority.
                # A write that changes nothing still waits for both.
                tasks.update_one({"_id": key}, {"$max": {"updated_at": 0}})
            return False
        try:
            if old is None:
                tasks.insert_one(_new_document(db, change, record))
                return True
            unchanged = {"_id": key, "token": old.get("token")}
            if tasks.update_one(unchanged, _replacing(db, change, record, old)).matched_count:
                return True
        except errors.DuplicateKeyError:
            pass
        old = db.heads([key]).get(key)
