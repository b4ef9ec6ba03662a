"""Searches and tallies."""

from __future__ import annotations

import heapq
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from result_backends._migrations import mongodb as old_formats
from result_backends._model import OMITTED, SUCCESS, Record
from result_backends._model.search import (
    SAMPLE_MODULUS,
    Field,
    Found,
    Position,
    Search,
    Tally,
    found_of,
)
from result_backends.stores._shared.naming import escape, escape_all, unescape
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, path_of, to_record
from result_backends.stores.mongodb.queries import as_heads, live_expression
from result_backends.stores.mongodb.schema import NEWEST_FIRST

#: See ``_places_in_states``.
_NEWEST_TASKS, _PASSES = 1000, 3
#: The field of a record that each of a search's exact filters tests.
_FILTERS = {name: name for name in ("state", "name", "worker", "queue", "error_type")}
_FILTERS["tag"] = "tags"


def _value_of(field: str) -> Document:
    """Return an expression for a field of a record, which is empty where that has none."""
    if path_of(field) == field:
        return {"$ifNull": [f"${field}", ""]}
    value = {"$ifNull": [f"$$latest.{field}", ""]}
    return {"$let": {"vars": {"latest": old_formats.CURRENT_LATEST}, "in": value}}


def _regex(name_like: str) -> str:
    """Return a regular expression for a pattern. It never backtracks, so no name takes long."""
    first, *rest = (re.escape(part) for part in escape(name_like).split("*"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return f"^{first}{middle}{f'.*{rest[-1]}' if rest else ''}(?!.)"


def _where(db: Connection, search: Search) -> Document:
    """Return the filter for a search, but for its ``states``."""
    where: Document = {}
    computed = [live_expression(db)]
    for name, field in _FILTERS.items():
        if (value := getattr(search, name)) is None:
            continue
        if value:
            where[path_of(field)] = escape(value)
        if not value or path_of(field) != field:  # no index says that ``latest`` is stale
            computed.append({"$eq": [_value_of(field), {"$literal": escape(value)}]})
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
    if (search.sample or 1) > 1:
        chosen = {"$eq": [{"$mod": [{"$mod": ["$created_at", SAMPLE_MODULUS]}, search.sample]}, 0]}
        computed.append(chosen)
    return where | {"$expr": {"$and": computed}}


def _newest(db: Connection, where: Document, limit: int, **options: Any) -> list[Document]:
    found = db.tasks.find(where, sort=NEWEST_FIRST, limit=limit, batch_size=limit + 1, **options)
    return list(found)


def _records(db: Connection, where: Document, search: Search, heads: bool) -> list[Record]:
    ask = partial(_newest, db, where, search.limit)
    if search.sample:
        documents = [{**each, "payload": OMITTED} for each in ask(projection={"payload": 0})]
    else:
        documents = as_heads(db, ask) if heads else ask()
    return list(map(to_record, documents))


def find(db: Connection, search: Search, heads: bool) -> Found:
    """Return the newest matches, whole or as heads."""
    where = _where(db, search)
    if search.states is None:
        return found_of(_records(db, where, search, heads), search.limit)
    places = _places_in_states(db, search, where, escape_all(search.states))
    records = _records(db, {"_id": {"$in": [key for _, key in places]}}, search, heads)
    matches = [r for r in records if search.matches_head(r) and _place(r) in places]
    if len(places) < search.limit:
        return Found(matches, None)
    created_at, key = min(places)
    return Found(matches, (created_at, unescape(key)))


def _place(record: Record) -> Position:
    return record.created_at, escape(record.task_id)


def _places_in_states(
    db: Connection, search: Search, where: Document, states: Sequence[str]
) -> set[Position]:
    """Return the ``created_at`` and key of the newest matches that are in any of these states.

    A query sees no snapshot, so a task that changes its state can slip past a scan of that index.
    No task moves in the order of creation, but a rare state could lie anywhere in it. So that
    order serves for the newest tasks, and the index of states is read several times for the rest.
    """

    def places(*tests: Document) -> set[Position]:
        found = _newest(db, {"$and": [where, *tests]}, search.limit, projection=["created_at"])
        return {(document["created_at"], document["_id"]) for document in found}

    # With the bare field, MongoDB 8.3 would use the index of states all the same.
    unindexed = {"$expr": {"$in": [{"$ifNull": ["$state", ""]}, {"$literal": states}]}}
    span = {"created_at": where["created_at"]}
    edge = _newest(db, span, 1, skip=_NEWEST_TASKS, projection={"created_at": 1, "_id": 1})
    # No index has the time of finishing, so nearly every task has to be looked at in any case.
    if not edge or ("updated_at" in where and SUCCESS in states):
        return places(unindexed)
    found = places(unindexed, {"created_at": {"$gte": edge[0]["created_at"]}})
    older = {"state": {"$in": states}, "created_at": {"$lt": edge[0]["created_at"]}}
    for _ in range(_PASSES if len(found) < search.limit else 0):
        found |= places(older)
    return set(heapq.nlargest(search.limit, found))


def tally(db: Connection, search: Search, by: Sequence[Field], step: int) -> list[Tally]:
    """Count in one pass. It leaves out ``search.states``, whose index could show a task twice."""
    key: Document = {name: _value_of(name) for name in by}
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
