"""Pages of tasks, and their numbers by state."""

from __future__ import annotations

import base64
import heapq
import json
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Literal

from result_backends._engine.engine import Engine
from result_backends._model import STATES, Record, check_id, is_internal, position
from result_backends._search.filters import Selection, select
from result_backends._search.walking import is_ordered, reread, scan, searcher_of, walk
from result_backends.meta import Page

_CURSOR = re.compile(rb'\[(-?\d{1,19}), (".*")\]')


def _newest(records: Iterable[Record], limit: int) -> list[Record]:
    """Return the newest distinct records, in bounded memory."""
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
    selection: Selection,
    limit: int,
    cursor: str | None = None,
    payloads: Literal["all", "small", "none"] = "all",
) -> Page:
    if isinstance(limit, bool) or not isinstance(limit, int) or not 0 < limit <= 10_000:
        raise ValueError(f"limit is a whole number from 1 to 10000, not {limit!r}")
    heads, ordered, states = payloads != "all", is_ordered(engine), selection.states
    below = read_cursor(cursor) if cursor else None
    search = selection.search._replace(limit=limit + 1, below=below)
    matches = walk(engine, "list_tasks", Selection(search, states), heads=heads)
    found = _newest(islice(matches, limit + 1) if ordered else matches, limit + 1)
    items = found[:limit]
    if not ordered:
        again = reread(engine, "list_tasks", items, heads)
        items = [r for r in again if (r.state in states if states else not is_internal(r.state))]
    if payloads == "none":
        items = list(map(engine.without_payload, items))
    return Page(
        [engine.meta(record.task_id, record) for record in items],
        write_cursor(found[limit - 1]) if len(found) > limit else None,
    )


def write_cursor(record: Record) -> str:
    return base64.urlsafe_b64encode(json.dumps(position(record)).encode()).decode().rstrip("=")


def read_cursor(cursor: str) -> tuple[int, str]:
    try:
        text = base64.urlsafe_b64decode(cursor.strip() + "==")
        # Only a number and a string are parsed, so no nesting can be deep.
        if (parts := _CURSOR.fullmatch(text)) and abs(created_at := int(parts[1])) < 2**63:
            return created_at, check_id(json.loads(parts[2]))
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError("bad cursor: pass the next_cursor of the page before, unchanged")


def possible_states(engine: Engine) -> frozenset[str]:
    """Return the states in use, and the standard ones, which a task may enter at any moment."""
    return STATES.union(count_by_state(engine))


def count_by_state(engine: Engine) -> dict[str, int]:
    search = searcher_of(engine)
    if search.count_by_state:
        counts = engine.run("count_by_state", search.count_by_state)
    else:
        scans = search.list is None
        every = (
            scan(engine, "count_by_state") if scans else walk(engine, "count_by_state", select({}))
        )
        counts = Counter(record.state for record in every)
    return {state: counts[state] for state in sorted(counts) if not is_internal(state)}
