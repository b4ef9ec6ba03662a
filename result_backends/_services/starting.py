"""Beginning a run: by claiming its task, or over an earlier run that never ended."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress

from result_backends._core.engine import Engine
from result_backends._services.leases import markers
from result_backends._services.leases.holds import Hold
from result_backends.errors import BackendError
from result_backends.records import (
    FAILURE,
    OMITTED,
    PENDING,
    RETRY,
    UNREADABLE,
    Change,
    Record,
    fenced,
    stamp_of,
)

#: Over these, a plain write of STARTED leaves the right ``started_at``.
NOT_RUNNING = frozenset({PENDING, RETRY, FAILURE})


def _head(engine: Engine, task_id: str, operation: str) -> Record | None:
    head = engine.read_many([task_id], operation, heads=True, fresh=True).get(task_id)
    return None if head is None or head.state == UNREADABLE else head


def _over(old: Record | None, start: Change) -> Change:
    """``start``, if the record is still ``old``. Its run time counts from now."""
    if old is None:
        return start._replace(only=frozenset(), create=True)
    record = start.record._replace(
        name=start.record.name or old.name,
        created_at=old.created_at,
        updated_at=max(start.record.updated_at, old.updated_at + 1),
        first_token=old.first_token,
    )
    change = start._replace(record=record, only=None, before=old.updated_at + 1, verbatim=True)
    return fenced(change, stamp_of(old.token))


def restart(engine: Engine, start: Change, leave: Collection[str] = ()) -> str | None:
    """Write STARTED over whatever is there, but a final state or one to ``leave``. Returns that."""
    for _ in range(3):
        old = _head(engine, start.record.task_id, "store_result")
        if old and (old.state in start.never or old.state in leave):
            return old.state
        if engine.write(_over(old, start), "store_result"):
            break
    return None  # if it has lost three races, a duplicate is running, and writing


def claim(engine: Engine, hold: Hold, prepare: Callable[[Record | None], Change]) -> bool:
    """``prepare`` makes the STARTED that follows a record, with the hold's stamp."""
    task_id = hold.task_id
    while True:
        old = _head(engine, task_id, "claim")
        if old and old.state in engine.settings.final_states:
            break
        lease = markers.leases_of(engine, "claim", [old]).get(task_id) if old else None
        if lease and lease.live:
            break
        if old and old.payload == OMITTED:  # for its extra
            whole = engine.read_many([task_id], "claim", fresh=True).get(task_id)
            if whole is None or whole.token != old.token:
                continue
            old = whole
        start = prepare(old)
        hold.life = start.ttl
        # The marker goes first, so that nobody can find the claim without it.
        engine.write_many(hold.first_writes(), "claim")
        if engine.write(_over(old, start), "claim"):
            hold.claimed = True
            if lease:
                _tidy(engine, markers.removal(lease.marker.task_id, stamp_of(lease.marker.token)))
            return True
    if hold.marked:
        _tidy(engine, hold.release())
    return False


def _tidy(engine: Engine, removal: Change) -> None:
    with suppress(BackendError):  # the marker expires by itself
        engine.using(policy={"max_retries": 0}).write(removal, "release")
