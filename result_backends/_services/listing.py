"""Listing and counting, on stores with indexes and on stores that can only scan."""

from __future__ import annotations

import base64
import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from itertools import islice
from typing import Literal

from result_backends._config import parsing
from result_backends._core.batches import read_batches
from result_backends._core.engine import Engine
from result_backends.meta import EPOCH, Moment, Page
from result_backends.records import (
    INTERNAL_CREATED_AT,
    LONGEST_ID,
    Query,
    Record,
    check_states,
    check_text,
    is_internal,
    position,
    without_payload,
)

#: How many records a long job takes from the store at a time.
STEP = 500


def is_indexed(engine: Engine) -> bool:
    return engine.store.traits.listing == "index"


def walk(engine: Engine, operation: str, query: Query, heads: bool = False) -> Iterator[Record]:
    """Every match, or its head. From an index they come newest first; from a scan, in any order.

    A scan may cut the payloads short, which ``with_payloads`` then fetches.
    """
    if not is_indexed(engine):
        cursor = None
        while True:
            records, cursor = engine.run(operation, engine.store.scan, cursor)
            yield from filter(query.matches, records)
            if cursor is None:
                return
    while True:
        page = engine.run(operation, engine.store.list_heads if heads else engine.store.list, query)
        yield from page
        if len(page) < query.limit:
            return
        # The caller is skipping records, so later pages are larger, to save round trips.
        limit = max(query.limit, min(4 * query.limit, STEP))
        query = query._replace(limit=limit, below=position(page[-1]))


def with_payloads(
    engine: Engine, operation: str, records: list[Record], heads: bool = False
) -> list[Record]:
    """Records from ``walk``, whole or as heads. Any that have gone since a scan are left out."""
    if is_indexed(engine):
        return records
    task_ids = list(dict.fromkeys(record.task_id for record in records))
    read, found = engine.store.heads if heads else engine.store.read, dict[str, Record]()
    for batch in read_batches(engine.store, task_ids):
        found |= engine.run(operation, lambda ids: {r.task_id: r for r in read(ids, True)}, batch)
    return [found[task_id] for task_id in task_ids if task_id in found]


def _newest(records: Iterable[Record], limit: int) -> list[Record]:
    """The newest distinct records, in bounded memory. A scan may show one twice."""
    heap: list[tuple[int, str]] = []
    kept: dict[str, Record] = {}
    for record in records:
        if record.task_id not in kept:
            kept[record.task_id] = record
            heapq.heappush(heap, position(record))
            if len(heap) > limit:
                del kept[heapq.heappop(heap)[1]]
    return sorted(kept.values(), key=position, reverse=True)


def list_tasks(
    engine: Engine,
    state: str | Iterable[str] | None,
    name: str | None,
    since: Moment | None,
    until: Moment | None,
    limit: int,
    cursor: str | None,
    payloads: Literal["all", "small", "none"] = "all",
) -> Page:
    heads = payloads != "all"
    if isinstance(limit, bool) or not isinstance(limit, int) or not 0 < limit <= 10_000:
        raise ValueError(f"limit is a whole number from 1 to 10000, not {limit!r}")
    states = None if state is None else check_states(state)
    query = Query(
        limit + 1,
        name=None if name is None else check_text("a name", name, LONGEST_ID),
        since=_microseconds("since", since),
        until=_microseconds("until", until),
        below=read_cursor(cursor) if cursor else None,
    )

    def wanted(record: Record) -> bool:
        return record.state in states if states is not None else not is_internal(record.state)

    if is_indexed(engine):
        query = query._replace(since=max(query.since or 0, INTERNAL_CREATED_AT + 1))
        queries = [query] if states is None else [query._replace(state=s) for s in states]
        pages = (filter(wanted, walk(engine, "list_tasks", each, heads)) for each in queries)
        found = _newest((r for page in pages for r in islice(page, limit + 1)), limit + 1)
    else:
        found = _newest(filter(wanted, walk(engine, "list_tasks", query)), limit + 1)
    items = filter(wanted, with_payloads(engine, "list_tasks", found[:limit], heads))
    return Page(
        [engine.meta(r.task_id, without_payload(r) if payloads == "none" else r) for r in items],
        write_cursor(found[limit - 1]) if len(found) > limit else None,
    )


def _microseconds(what: str, moment: Moment | None) -> int | None:
    if moment is None:
        return None
    if not isinstance(moment, date | timedelta | str | int | float):
        raise TypeError(f"{what} is a datetime or an age, not {type(moment).__name__}")
    try:
        return (parsing.moment(moment) - EPOCH) // timedelta(microseconds=1)
    except ValueError as exc:
        raise ValueError(f"bad value for {what}: {exc}") from None


def write_cursor(record: Record) -> str:
    return base64.urlsafe_b64encode(json.dumps(position(record)).encode()).decode().rstrip("=")


def read_cursor(cursor: str) -> tuple[int, str]:
    try:
        created_at, task_id = json.loads(base64.urlsafe_b64decode(cursor.strip() + "=="))
        if type(created_at) is int and abs(created_at) < 2**63 and isinstance(task_id, str):
            return created_at, task_id
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError("bad cursor: pass the next_cursor of the page before, unchanged")


def count_by_state(engine: Engine) -> dict[str, int]:
    if engine.store.traits.counts:
        counts = engine.run("count_by_state", engine.store.count)
    else:
        counts = Counter(
            record.state for record in walk(engine, "count_by_state", Query(STEP), True)
        )
    return {state: counts[state] for state in sorted(counts) if not is_internal(state)}
