"""The schema, which is the indexes and a record of their version, and ``migrate``.

No call fails for want of an index, so a user who may not create them loses only speed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

from pymongo import IndexModel, UpdateOne, errors
from pymongo.collection import Collection

from result_backends._migrations import mongodb as old_formats
from result_backends._model import FAILURE, SUCCESS, internal_id, internal_record
from result_backends.errors import SchemaError
from result_backends.events import logger
from result_backends.stores.mongodb import faults
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, path_of, to_fields

VERSION = 3
NEWEST_FIRST = [("created_at", -1), ("_id", -1)]


def _index(field: str, where: Document | None = None) -> IndexModel:
    path = path_of(field)
    documents = where or {path: {"$exists": True}}
    return IndexModel([(path, 1), *NEWEST_FIRST], partialFilterExpression=documents)


EXPIRY_INDEX = IndexModel("evict_at", expireAfterSeconds=0)
JOURNAL_INDEX = IndexModel("check_at")
_BELOW_SUCCESS, _ABOVE_SUCCESS = {"state": {"$lt": SUCCESS}}, {"state": {"$gt": SUCCESS}}
_BETWEEN = {"state": {"$gt": FAILURE, "$lt": SUCCESS}}
#: The filters, by name, of two indexes in which a task keeps its place as it changes state.
#: An index's filter cannot say "not equal", so they list the ranges around a state.
STATE_FILTERS = {
    "not_success": {"$or": [_BELOW_SUCCESS, _ABOVE_SUCCESS]},
    "no_outcome": {"$or": [{"state": {"$lt": FAILURE}}, _BETWEEN, _ABOVE_SUCCESS]},
}
#: MongoDB 6.0 is the first to take ``$or`` in an index's filter.
_WIRE_VERSION_6_0 = 17
_SEARCH_INDEXES = [
    IndexModel(NEWEST_FIRST),
    IndexModel([("state", 1), *NEWEST_FIRST]),
    *map(_index, ["name", "tags", "worker", "queue"]),
    IndexModel("root_id", partialFilterExpression={"root_id": {"$exists": True}}),
    _index("error_type", {"state": FAILURE}),
]

#: The version is kept among the tasks, so that it goes with their indexes if they are dropped.
_VERSION_ID = internal_id("schema", "")
#: Seconds between a writer's checks. A write recreates a dropped collection without its indexes.
_CHECK_EVERY = 5.0
#: Indexing a collection of more documents than this takes too long for a write to wait.
_MOST_ON_FIRST_USE = 10_000
_CONVERT_BATCH = 500


def _search_indexes(db: Connection) -> list[IndexModel]:
    if db.wire_version < _WIRE_VERSION_6_0:
        return _SEARCH_INDEXES
    return _SEARCH_INDEXES + [
        IndexModel(NEWEST_FIRST, name=name, partialFilterExpression=where)
        for name, where in STATE_FILTERS.items()
    ]


def read_version(db: Connection) -> None:
    """Set ``db.schema_version``, or raise ``SchemaError`` if it is newer than ours."""
    db.schema_version = next((each.get("version", 0) for each in db.find([_VERSION_ID])), 0)
    if db.schema_version > VERSION:
        raise SchemaError(
            f"the collection {db.tasks.name} has schema version {db.schema_version}, and this "
            f"release knows only version {VERSION}. Upgrade result-backends."
        )


def _write_version(db: Connection) -> None:
    fields = to_fields(internal_record(_VERSION_ID, " schema", b"", None), None)
    update = {"$setOnInsert": fields, "$max": {"version": VERSION}}
    db.tasks.update_one({"_id": _VERSION_ID}, update, upsert=True)
    db.schema_version = VERSION


def prepare_tasks(db: Connection) -> None:
    """Upgrade the schema before a write, if that is needed, allowed and quick."""
    due = db.check_schema_at.get(db.tasks.name)
    if due is not None:
        if due > monotonic():
            return
        read_version(db)
    if db.schema_version < VERSION and db.may_index:
        db.may_index = _upgrade(db)
    db.check_schema_at[db.tasks.name] = monotonic() + _CHECK_EVERY


def _upgrade(db: Connection) -> bool:
    """Create the tasks' indexes and return True, or warn that they take ``migrate``."""
    # These go apart, since a server that only imitates MongoDB may refuse the one kind.
    expires = _create(db, db.tasks, [EXPIRY_INDEX], "expired records stay")
    is_large = db.tasks.find_one({}, ["_id"], skip=_MOST_ON_FIRST_USE) is not None
    indexed = _create(db, db.tasks, _search_indexes(db), "some searches are slow", is_large)
    if not (expires and indexed):
        return False
    _write_version(db)
    return True


def prepare(db: Connection, collection: Collection[Document], index: IndexModel) -> None:
    """Give the members or the journals the index by which they expire, if they lack it."""
    due = db.check_schema_at.get(collection.name)
    if db.create_schema and (due is None or due <= monotonic()):
        created = _create(db, collection, [index], "what has expired may stay")
        db.check_schema_at[collection.name] = monotonic() + (_CHECK_EVERY if created else math.inf)


def _create(
    db: Connection,
    collection: Collection[Document],
    indexes: Sequence[IndexModel],
    cost: str,
    is_large: bool = False,
) -> bool:
    """Create the indexes that are missing, or else warn of their ``cost`` and return False."""
    reason = None
    try:
        there = collection.index_information()
        missing = [index for index in indexes if index.document["name"] not in there]
        if missing and is_large:
            reason = "it is too large to index during a write"
        elif missing:
            collection.create_indexes(missing)
    except errors.OperationFailure as exc:
        if faults.is_transient(exc, False):
            raise
        reason = db.describe(exc)
    if reason:
        logger.warning(
            "could not index %s, so %s until `result-backends migrate` is run: %s",
            *(collection.name, cost, reason),
        )
    return reason is None


def migrate(db: Connection, apply: bool) -> list[str]:
    """Create every index, if ``apply``. There are no statements to return."""
    if apply:
        read_version(db)
        db.tasks.create_indexes([EXPIRY_INDEX, *_search_indexes(db)])
        db.members.create_indexes([EXPIRY_INDEX])
        db.journal.create_indexes([JOURNAL_INDEX])
        _write_version(db)
    return []


def convert(db: Connection, cursor: Any) -> tuple[int, Any]:
    """Convert the old documents in the batch after the key ``cursor``. Return their number too."""
    after = {"_id": {"$gt": cursor or ""}}
    heads = list(db.tasks.find(after, {"payload": 0}, sort=[("_id", 1)], limit=_CONVERT_BATCH))
    old = filter(old_formats.is_old, heads)
    requests = [UpdateOne(*old_formats.conversion(document)) for document in old]
    count = db.tasks.bulk_write(requests, ordered=False).matched_count if requests else 0
    return count, heads[-1]["_id"] if len(heads) == _CONVERT_BATCH else None
