"""Searches and tallies, and their indexes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from pymongo import IndexModel

from result_backends._core.search import SAMPLE_MODULUS, Field, Found, Search, Tally, found_of
from result_backends.records import FAILURE, OMITTED
from result_backends.stores._shared.naming import escape, unescape
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, to_record
from result_backends.stores.mongodb.queries import as_heads

_NEWEST_FIRST = [("created_at", -1), ("_id", -1)]
_FIELDS = {
    "state": "state",
    "name": "name",
    "tag": "tags",
    **{name: f"latest.{name}" for name in ("worker", "queue", "error_type")},
}


def _index(field: str, where: Document | None = None) -> IndexModel:
    rows = where or {field: {"$exists": True}}
    return IndexModel([(field, 1), *_NEWEST_FIRST], partialFilterExpression=rows)


LISTING_INDEXES = [
    IndexModel(_NEWEST_FIRST),
    IndexModel([("state", 1), *_NEWEST_FIRST]),
    _index("name"),
]
#: Only ``migrate`` adds these to a collection that has documents.
SEARCH_INDEXES = [
    *map(_index, ["tags", "latest.worker", "latest.queue"]),
    _index("latest.error_type", {"state": FAILURE}),
]


def lacks(collection: Any, indexes: list[IndexModel]) -> bool:
    there = collection.index_information()
    return not {index.document["name"] for index in indexes} <= set(there)


def _regex(name_like: str) -> str:
    """Each part is found once and for all, so that no name takes long."""
    first, *rest = (re.escape(part) for part in escape(name_like).split("*"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return f"^{first}{middle}{f'.*{rest[-1]}' if rest else ''}(?!.)"


def _where(db: Connection, search: Search) -> Document:
    where, given = db.live(), search._asdict()
    where |= {
        field: escape(given[name]) for name, field in _FIELDS.items() if given[name] is not None
    }
    if search.name == "":
        where["name"] = None
    if search.name_like:
        where["$and"] = [{"name": {"$regex": _regex(search.name_like), "$options": "s"}}]
    for field, bounds in [
        ("created_at", {"$gte": search.since or 0, "$lt": search.until}),
        ("updated_at", {"$gte": search.updated_since, "$lt": search.updated_until}),
    ]:
        if span := {test: bound for test, bound in bounds.items() if bound is not None}:
            where[field] = span
    if search.below is not None:
        created_at, task_id = search.below
        where["created_at"]["$lte"] = created_at
        where["$nor"] = [{"created_at": created_at, "_id": {"$gte": escape(task_id)}}]
    if search.described is not None:
        stamp = {"$ifNull": ["$latest.token", None]}
        where["$expr"] = {"$eq" if search.described else "$ne": [stamp, "$token"]}
    if search.described is False:
        # With the indexes, this release made the collection, or migrate has described the rest.
        db.is_indexed = db.is_indexed or not lacks(db.tasks, SEARCH_INDEXES)
        if db.is_indexed:
            where["$and"] = [*where.get("$and", []), {"state": FAILURE, "latest.error_type": None}]
    if (search.sample or 1) > 1:
        chosen = {"$eq": [{"$mod": [{"$mod": ["$created_at", SAMPLE_MODULUS]}, search.sample]}, 0]}
        where["$expr"] = {"$and": [where["$expr"], chosen]} if "$expr" in where else chosen
    return where


def find(db: Connection, search: Search, heads: bool) -> Found:
    options = {"sort": _NEWEST_FIRST, "limit": search.limit, "batch_size": search.limit + 1}
    ask = partial(db.tasks.find, _where(db, search), **options)
    if search.sample:
        documents = [{**each, "payload": OMITTED} for each in ask(projection={"payload": 0})]
    else:
        documents = as_heads(db, ask) if heads else list(ask())
    return found_of(list(map(to_record, documents)), search.limit)


def tally(db: Connection, search: Search, by: Sequence[Field], step: int) -> list[Tally]:
    key: Document = {name: {"$ifNull": [f"${_FIELDS[name]}", ""]} for name in by}
    if step:
        key["start"] = {"$subtract": ["$created_at", {"$mod": ["$created_at", step]}]}
    totals = {
        "tasks": {"$sum": 1},
        "first": {"$min": "$updated_at"},
        "last": {"$max": "$updated_at"},
        "newest": {"$max": "$created_at"},
    }
    rows = db.tasks.aggregate([{"$match": _where(db, search)}, {"$group": {"_id": key, **totals}}])
    return [
        Tally(
            (*(unescape(row["_id"][name]) for name in by), int(row["_id"].get("start", 0))),
            *(row[name] for name in totals),
        )
        for row in rows
    ]
