"""Listing, counting and tidying, on stores with indexes and on stores that can only scan."""

from __future__ import annotations

import base64
import heapq
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from itertools import islice
from operator import methodcaller
from time import monotonic
from typing import TypeVar

from result_backends import parsing
from result_backends.batches import read_batches
from result_backends.calls import Call
from result_backends.errors import DecodeError, TaskStuck
from result_backends.meta import EPOCH, Duration, Health, Page
from result_backends.operations import Operations, check_states
from result_backends.process import spawn
from result_backends.records import (
    FAILURE,
    LONGEST_ID,
    READY_STATES,
    Change,
    Query,
    Record,
    check_text,
    is_internal,
    new_record,
    now,
    position,
)

B = TypeVar("B", bound=Operations)

_STEP = 500
_LONGEST_REST = 0.1


def walk(backend: Operations, operation: str, query: Query) -> Iterator[Record]:
    """Every match, a page at a time: newest first if indexed, else unordered and bare."""
    if not backend._overrides("_list"):
        cursor = None
        while True:
            records, cursor = backend._run(operation, backend._scan, cursor)
            yield from filter(query.matches, records)
            if cursor is None:
                return
    while True:
        page = backend._run(operation, backend._list, query)
        yield from page
        if len(page) < query.limit:
            return
        # A caller who wants more than a small page is passing over many records.
        limit = max(query.limit, min(4 * query.limit, _STEP))
        query = query._replace(limit=limit, below=position(page[-1]))


def with_payloads(backend: Operations, operation: str, records: list[Record]) -> list[Record]:
    """Records from ``walk``, whole. Any that have gone since a scan saw them are left out."""
    if backend._overrides("_list"):
        return records
    task_ids = list(dict.fromkeys(record.task_id for record in records))

    def read(batch: Sequence[str]) -> dict[str, Record]:
        return {record.task_id: record for record in backend._read_for_certain(batch)}

    found: dict[str, Record] = {}
    for batch in read_batches(backend, task_ids):
        found |= backend._run(operation, read, batch)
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
    backend: Operations,
    state: str | Iterable[str] | None,
    name: str | None,
    since: datetime | None,
    until: datetime | None,
    limit: int,
    cursor: str | None,
) -> Page:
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

    if backend._overrides("_list"):
        queries = [query] if states is None else [query._replace(state=s) for s in states]
        pages = (filter(wanted, walk(backend, "list_tasks", each)) for each in queries)
        found = _newest((r for page in pages for r in islice(page, limit + 1)), limit + 1)
    else:
        found = _newest(filter(wanted, walk(backend, "list_tasks", query)), limit + 1)
    items = filter(wanted, with_payloads(backend, "list_tasks", found[:limit]))
    return Page(
        [backend._meta(record.task_id, record) for record in items],
        _write_cursor(found[limit - 1]) if len(found) > limit else None,
    )


def _microseconds(what: str, moment: datetime | None) -> int | None:
    if moment is None:
        return None
    if not isinstance(moment, datetime):
        raise TypeError(f"{what} is a datetime, not {type(moment).__name__}")
    aware = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return (aware - EPOCH) // timedelta(microseconds=1)


def _write_cursor(record: Record) -> str:
    return base64.urlsafe_b64encode(json.dumps(position(record)).encode()).decode().rstrip("=")


def read_cursor(cursor: str) -> tuple[int, str]:
    try:
        created_at, task_id = json.loads(base64.urlsafe_b64decode(cursor.strip() + "=="))
        if type(created_at) is int and abs(created_at) < 2**63 and isinstance(task_id, str):
            return created_at, task_id
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError("bad cursor: pass the next_cursor of the page before, unchanged")


def count_by_state(backend: Operations) -> dict[str, int]:
    if backend._overrides("_count"):
        counts = backend._run("count_by_state", backend._count)
    else:
        counts = Counter(record.state for record in walk(backend, "count_by_state", Query(_STEP)))
    return {state: counts[state] for state in sorted(counts) if not is_internal(state)}


def check_unfinished(states: str | Iterable[str]) -> frozenset[str]:
    wanted = check_states(states)
    if ready := wanted & READY_STATES:
        raise ValueError(f"a task in {min(ready)} has finished, so it cannot be stuck")
    return wanted


def find_stuck(
    backend: Operations, older_than: Duration, states: str | Iterable[str]
) -> Iterator[list[Record]]:
    """Batches of whole records in one of ``states`` that have not been updated for that long."""
    try:
        cutoff = round(max(0, now() - parsing.duration(older_than) * 1e6))
    except ValueError as exc:
        raise ValueError(f"bad value for older_than: {exc}") from None
    wanted = check_unfinished(states)

    def stuck(record: Record) -> bool:
        return record.state in wanted and record.updated_at < cutoff

    query = Query(_STEP, until=cutoff)
    indexed = backend._overrides("_list")
    for each in [query._replace(state=state) for state in sorted(wanted)] if indexed else [query]:
        records = filter(stuck, walk(backend, "fail_stuck", each))
        while batch := list(islice(records, _STEP)):
            yield list(filter(stuck, with_payloads(backend, "fail_stuck", batch)))


def fail_stuck(backend: Operations, older_than: Duration, states: str | Iterable[str]) -> list[str]:
    failed: list[str] = []
    for records in find_stuck(backend, older_than, states):
        changes = [_failure(backend, record) for record in records]
        accepted = backend._commit(changes, Call(backend, "fail_stuck"))
        failed += [record.task_id for record, ok in zip(records, accepted, strict=True) if ok]
    return failed


def _failure(backend: Operations, record: Record) -> Change:
    idle = timedelta(seconds=round((now() - record.updated_at) / 1e6))
    error = TaskStuck(f"no update for {idle} in state {record.state}")
    try:
        extra = backend._meta(record.task_id, record).extra
    except DecodeError:
        extra = None
    # It lives as long as its writer meant it to, whatever the sweeper's own setting.
    ttl = None if record.expires_at is None else (record.expires_at - record.updated_at) / 1e6
    if ttl is not None and ttl <= 0:  # an earlier writer's clock was ahead
        ttl = backend.settings.expires
    payload = backend._codec.encode(record.task_id, error, None, extra)
    return Change(
        new_record(record.task_id, FAILURE, payload, ttl),
        ttl,
        backend.settings.final_states,
        only=frozenset({record.state}),
        create=False,
        before=record.updated_at + 1,
    )


def purge_expired(backend: Operations) -> int:
    total = 0
    while True:
        started = monotonic()
        removed = backend._run("purge_expired", backend._purge, _STEP)
        total += removed
        # Not until none is found: in a busy store, more have always just expired.
        if removed < _STEP:
            return total
        # SQLite's writers poll for its one lock, and never find it free between tight batches.
        backend._sleep(min(monotonic() - started, _LONGEST_REST))


def check_health(
    backend: B, timeout: Duration, trial: Callable[[B], object] = methodcaller("_ping")
) -> Callable[[], Health]:
    """Start a ping, on another thread so that a silent server is reported in time.

    Returns a function that waits for the report.
    """
    try:
        seconds = min(parsing.positive_duration(timeout), threading.TIMEOUT_MAX / 2)
    except ValueError as exc:
        raise ValueError(f"bad value for timeout: {exc}") from None
    started = monotonic()
    outcome: Future[Health] = Future()

    def report(cause: str | None) -> Health:
        latency = monotonic() - started
        return Health("unhealthy" if cause else "healthy", backend.store_name, latency, cause)

    def ping() -> None:
        try:
            _try_afresh(backend, trial)
        except Exception as exc:
            outcome.set_result(report(backend._describe(exc)))
        else:
            outcome.set_result(report(None))

    def result() -> Health:
        try:
            return outcome.result(max(0.0, started + seconds - monotonic()))
        except TimeoutError:
            return report(f"no answer within {seconds:g} s")

    spawn("health", ping)
    return result


def _try_afresh(backend: B, trial: Callable[[B], object]) -> None:
    try:
        trial(backend)
    except Exception as exc:
        if not backend._is_connection_error(exc):
            raise
        backend.on_connection_error(exc)
        if not backend._may_have_landed(exc):
            raise
        # It failed on an open connection, which may merely have died while idle.
        trial(backend)
