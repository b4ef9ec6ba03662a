"""Steps. One starts in its task's document, so that one update checks the fence and adds it.

``journal.steps`` there holds the newest few. From time to time they move to the journals'
collection. A step that has moved wins over a later one with its key.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from pymongo import errors

from result_backends._model import NewStep, Record
from result_backends.stores._shared.naming import escape
from result_backends.stores.mongodb import journal
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, is_live
from result_backends.stores.mongodb.faults import problems

_FIELDS = {
    "journal.steps": 1,
    "journal.steps_moved": 1,
    "first_token": 1,
    "token": 1,
    "evict_at": 1,
}
_LAST_KEY = 2**63 - 1


def _task(record: Record) -> Document:
    return {"_id": escape(record.task_id), "first_token": record.first_token}


def _id(record: Record, key: int) -> str:
    return f"{journal.id_prefix(escape(record.task_id), record.first_token)}s{key:016x}"


def _newest(document: Document) -> dict[int, bytes]:
    return {step["key"]: step["data"] for step in document["journal"].get("steps", ())}


def _document(db: Connection, record: Record) -> Document:
    """Return the fields of the record's document that tell of its steps."""
    found = db.find([escape(record.task_id)], projection=_FIELDS)
    is_same = found and found[0].get("first_token") == record.first_token
    return {"journal": {}, **(found[0] if is_same else {})}


def add(db: Connection, record: Record, step: NewStep) -> bytes | None:
    """Add a step, and return the data that the record has under its key."""
    journal.tidy(db)
    key, data, if_run, if_state, is_first = step
    where = {**_task(record), **db.live(), "journal.steps.key": {"$ne": key}}
    if if_run is not None:
        where |= journal.of_run(if_run)
    if if_state is not None:
        where["state"] = escape(if_state)
    update = {"$push": {"journal.steps": {"key": key, "data": data}}}
    push = partial(db.durable_tasks.find_one_and_update, return_document=True)
    document = db.send(push, where, update, _FIELDS)
    if document is None:
        is_first = False
        # An earlier attempt may have yet to reach the disk. A write that changes nothing waits too.
        db.durable_tasks.update_one(_task(record), {"$max": {"updated_at": 0}})
        document = _document(db, record)
    if journal.is_due_to_move(_newest(document).values()):
        _move_out(db, record, document)
    return data if is_first else _stored(db, record, document, key)


def find(db: Connection, record: Record, key: int) -> tuple[bool, bytes | None]:
    """Return whether the record is unchanged, and any step with this key."""
    document = _document(db, record)
    is_unchanged = document.get("token") == record.token and is_live(document, db.now())
    return is_unchanged, _stored(db, record, document, key)


def _stored(db: Connection, record: Record, document: Document, key: int) -> bytes | None:
    if document["journal"].get("steps_moved") and (moved := db.find_in_journal(_id(record, key))):
        return bytes(moved[0]["data"])
    return _newest(document).get(key)


def _move_out(db: Connection, record: Record, document: Document) -> None:
    """Move the document's steps to the collection. It copies first, so a crash loses none."""
    newest, owner = _newest(document), journal.owner_fields(db, document)
    moved = [{"_id": _id(record, key), **owner, "data": data} for key, data in newest.items()]
    try:
        db.durable_journal.insert_many(moved, ordered=False)
    except errors.BulkWriteError as exc:
        if problems(exc):  # which a step that has moved already is not
            raise
    db.tasks.update_one(
        _task(record), {**_pulling(list(newest)), "$set": {"journal.steps_moved": 1}}
    )
    db.has_journals = True


def _pulling(keys: Sequence[int]) -> Document:
    return {"$pull": {"journal.steps": {"key": {"$in": list(keys)}}}}


def read(db: Connection, record: Record, cursor: Any, most: int) -> tuple[dict[int, bytes], Any]:
    """Return some steps. A cursor has the next key, and the document's own steps."""
    if cursor is None:  # the document goes first, since a step is copied before it leaves that
        document = _document(db, record)
        if not document["journal"].get("steps_moved"):
            return _newest(document), None
        cursor = 0, _newest(document)
    first, newest = cursor
    where = {"_id": {"$gte": _id(record, first), "$lte": _id(record, _LAST_KEY)}}
    found = db.journal.find(where, sort=[("_id", 1)], limit=most, batch_size=most + 1)
    moved = {int(each["_id"][-16:], 16): each["data"] for each in found}
    newest = {key: data for key, data in newest.items() if key not in moved}
    return (moved, (max(moved) + 1, newest)) if len(moved) == most else (moved | newest, None)


def remove(db: Connection, record: Record, keys: Sequence[int]) -> None:
    """Remove these steps, wherever they are."""
    db.durable_tasks.update_one(_task(record), _pulling(keys))
    db.durable_journal.delete_many({"_id": {"$in": [_id(record, key) for key in keys]}})
