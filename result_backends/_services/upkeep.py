"""Failing stuck tasks, and removing expired records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import islice
from time import monotonic

from result_backends._config import parsing
from result_backends._core.engine import Engine
from result_backends._services.listing import STEP, is_indexed, walk, with_payloads
from result_backends.errors import DecodeError, TaskStuck
from result_backends.meta import Duration
from result_backends.records import (
    FAILURE,
    READY_STATES,
    Change,
    Query,
    Record,
    check_states,
    new_record,
    now,
)

#: The longest pause between two batches of a purge.
_LONGEST_REST = 0.1


def check_unfinished(states: str | Iterable[str]) -> frozenset[str]:
    wanted = check_states(states)
    if ready := wanted & READY_STATES:
        raise ValueError(f"a task in {min(ready)} has finished, so it cannot be stuck")
    return wanted


def find_stuck(
    engine: Engine, older_than: Duration, states: str | Iterable[str]
) -> Iterator[list[Record]]:
    """Batches of whole records in one of ``states`` that have not been updated for that long."""
    try:
        cutoff = round(max(0, now() - parsing.duration(older_than) * 1e6))
    except ValueError as exc:
        raise ValueError(f"bad value for older_than: {exc}") from None
    wanted = check_unfinished(states)

    def stuck(record: Record) -> bool:
        return record.state in wanted and record.updated_at < cutoff

    query = Query(STEP, until=cutoff)
    by_state = [query._replace(state=state) for state in sorted(wanted)]
    for each in by_state if is_indexed(engine) else [query]:
        records = filter(stuck, walk(engine, "fail_stuck", each))
        while batch := list(islice(records, STEP)):
            yield list(filter(stuck, with_payloads(engine, "fail_stuck", batch)))


def fail_stuck(engine: Engine, older_than: Duration, states: str | Iterable[str]) -> list[str]:
    failed: list[str] = []
    for records in find_stuck(engine, older_than, states):
        changes = [_failure(engine, record) for record in records]
        accepted = engine.write_many(changes, "fail_stuck")
        failed += [record.task_id for record, ok in zip(records, accepted, strict=True) if ok]
    return failed


def _failure(engine: Engine, record: Record) -> Change:
    idle = timedelta(seconds=round((now() - record.updated_at) / 1e6))
    error = TaskStuck(f"no update for {idle} in state {record.state}")
    try:
        extra = engine.meta(record.task_id, record).extra
    except DecodeError:
        extra = None
    # The failure gets the lifetime that the task's writer chose, and not the sweeper's setting.
    ttl = None if record.expires_at is None else (record.expires_at - record.updated_at) / 1e6
    if ttl is not None and ttl <= 0:  # an earlier writer's clock was ahead
        ttl = engine.settings.expires
    payload = engine.codec.encode(record.task_id, error, None, extra)
    return Change(
        new_record(record.task_id, FAILURE, payload, ttl),
        ttl,
        engine.settings.final_states,
        only=frozenset({record.state}),
        create=False,
        before=record.updated_at + 1,
    )


def purge_expired(engine: Engine) -> int:
    total = 0
    while True:
        started = monotonic()
        removed = engine.run("purge_expired", engine.store.purge, STEP)
        total += removed
        # A short batch ends it. An empty one may never come, as records keep expiring.
        if removed < STEP:
            return total
        # Without a pause, SQLite's other writers would never find its one lock free.
        engine.sleep(min(monotonic() - started, _LONGEST_REST))
