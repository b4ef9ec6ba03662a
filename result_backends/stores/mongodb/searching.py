"""Searches and tallies."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from pymongo import errors

from result_backends._migrations import mongodb as old_formats
from result_backends._model import FAILURE, OMITTED, SUCCESS, Record
from result_backends._model.record import NOT_SENT
from result_backends._model.search import (
    SAMPLE_MODULUS,
    Field,
    Found,
    Search,
    Tally,
    TextMatch,
    found_of,
)
from result_backends.stores._shared.naming import escape, escape_all, unescape
from result_backends.stores.mongodb import faults
from result_backends.stores.mongodb.connection import Connection
from result_backends.stores.mongodb.documents import Document, path_of, to_record
from result_backends.stores.mongodb.queries import as_heads, live_expression, spans
from result_backends.stores.mongodb.schema import NEWEST_FIRST, STATE_FILTERS

#: The field of a record that each of a search's exact filters tests.
_FILTERS = {name: name for name in ("state", "name", "worker", "queue", "error_type")}
_FILTERS["tag"] = "tags"


def _value_of(field: str, empty: object = "") -> Document:
    """Return an expression for a field of a record, which is empty where that has none."""
    if path_of(field) == field:
        return {"$ifNull": [f"${field}", empty]}
    value = {"$ifNull": [f"$$latest.{field}", empty]}
    return {"$let": {"vars": {"latest": old_formats.CURRENT_LATEST}, "in": value}}


def _like(pattern: str) -> Document:
    """Return the test for a pattern. It never backtracks, so no name takes long."""
    first, *rest = (re.escape(part) for part in escape(pattern).split("*"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])
    return {"$regex": f"^{first}{middle}{f'.*{rest[-1]}' if rest else ''}(?!.)", "$options": "s"}


def _found_by(text: str) -> Document:
    """Return a filter that no index serves, so that a search still reads the newest first."""
    name_like, id_like, tags = TextMatch.of(text)
    has_tag = {"$setIntersection": [_value_of("tags", []), {"$literal": escape_all(tags)}]}
    is_tagged = {"$expr": {"$gt": [{"$size": has_tag}, 0]}}
    return {"$or": [{"name": _like(name_like)}, {"_id": _like(id_like)}, is_tagged]}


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
    if search.own_failures:
        series = {"$ifNull": ["$run.series", ""]}
        tests = ("$state", FAILURE), (series, NOT_SENT), (_value_of("worker"), "")
        computed.append({"$or": [{"$ne": list(test)} for test in tests]})
    if search.name_like:
        where["$and"] = [{"name": _like(search.name_like)}]
    if search.text:
        where |= _found_by(search.text)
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


def _newest(
    db: Connection, search: Search, heads: bool, where: Document, **options: Any
) -> list[Record]:
    """Return the newest ``search.limit`` records that pass a filter."""
    limit = search.limit
    ask = partial(db.tasks.find, where, sort=NEWEST_FIRST, limit=limit, batch_size=limit + 1)
    if search.sample:
        found = ask(projection={"payload": 0}, **options)
        return [to_record({**document, "payload": OMITTED}) for document in found]
    ask = partial(ask, **options)
    return list(map(to_record, as_heads(db, ask) if heads else ask()))


def find(db: Connection, search: Search, heads: bool) -> Found:
    """Return the newest matches, whole or as heads."""
    where = _where(db, search)
    if search.states is None:
        return found_of(_newest(db, search, heads, where), search.limit)
    return found_of(_newest_in_states(db, search, heads, where, search.states), search.limit)


def _steady_index(search: Search) -> str | None:
    """Return the index in which a task keeps its place among the search's states, if it helps."""
    states = search.states
    if (
        not states or SUCCESS in states or search.tag
    ):  # most tasks succeed, and few have any one tag
        return None
    return "not_success" if FAILURE in states else "no_outcome"


@contextmanager
def _unless_it_is_missing() -> Iterator[None]:
    """Leave the block if the server refuses its hint of an index."""
    try:
        yield
    except errors.OperationFailure as exc:
        if faults.is_transient(exc, False):
            raise


def _newest_in_states(
    db: Connection, search: Search, heads: bool, where: Document, states: Sequence[str]
) -> list[Record]:
    """Return the newest matches that are in any of these states.

    A query sees no snapshot, so a task that changes its state can slip past a scan of the index of
    states. This reads only indexes in which such a task keeps its place.
    """
    # With the bare field, MongoDB 8.3 would use the index of states all the same.
    in_states = {"$expr": {"$in": [_value_of("state"), {"$literal": escape_all(states)}]}}
    where = {"$and": [where, in_states]}
    newest = partial(_newest, db, search, heads)
    if (index := _steady_index(search)) is None:
        return newest(where)
    with _unless_it_is_missing():
        return newest(where | STATE_FILTERS[index], hint=index)
    # That index is missing, so every task may have to be looked at.
    records: list[Record] = []
    for span in spans(db, search.below[0] + 1 if search.below else search.until):
        records += newest(where | span)
        if len(records) >= search.limit or span["created_at"]["$gte"] <= (search.since or 0):
            break
    return records[: search.limit]


def tally(db: Connection, search: Search, by: Sequence[Field], step: int) -> list[Tally]:
    """Count in one pass. It avoids the index of states, which could show a task twice."""
    key: Document = {name: _value_of(name) for name in by}
    if step:
        at = "$updated_at" if search.steps_of_updates else "$created_at"
        key["start"] = {"$subtract": [at, {"$mod": [at, step]}]}
    totals = {
        "tasks": {"$sum": 1},
        "first": {"$min": "$updated_at"},
        "last": {"$max": "$updated_at"},
        "newest": {"$max": "$created_at"},
        "oldest": {"$min": "$created_at"},
    }
    where, group, rows = _where(db, search), {"$group": {"_id": key, **totals}}, None
    if index := _steady_index(search):
        with _unless_it_is_missing():
            match = {"$match": {"$and": [where, STATE_FILTERS[index]]}}
            rows = db.tasks.aggregate([match, group], hint=index)
    if rows is None:
        rows = db.tasks.aggregate([{"$match": where}, group])
    return [
        Tally(
            (*(unescape(row["_id"][name]) for name in by), int(row["_id"].get("start", 0))),
            *(row[name] for name in totals),
        )
        for row in rows
    ]
