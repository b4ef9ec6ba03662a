"""Claiming a task."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from result_backends._engine.engine import Engine
from result_backends._model import (
    OMITTED,
    READY_STATES,
    UNREADABLE,
    Change,
    Record,
    fenced,
    stamp_of,
)
from result_backends._runs import markers
from result_backends._runs.holds import Hold
from result_backends.errors import BackendError, DecodeError


def _over(old: Record | None, start: Change) -> Change:
    """``start``, if the record is still ``old``."""
    if old is None:
        return start._replace(only=frozenset(), create=True)
    return fenced(start._replace(before=old.updated_at + 1), stamp_of(old.token))


def claim(engine: Engine, hold: Hold, prepare: Callable[[Record | None], Change]) -> bool:
    """``prepare`` makes the STARTED that follows a record, with the hold's stamp."""
    task_id, tries_over_damage = hold.task_id, 0
    while True:
        head = engine.read_many([task_id], "claim", heads=True, fresh=True).get(task_id)
        old = None if head is None or head.state == UNREADABLE else head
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
        if head and not old and (tries_over_damage := tries_over_damage + 1) > 1:
            raise DecodeError(f"the record of {task_id!r} is damaged. Forget it to claim it")
    if hold.marked:
        _tidy(engine, hold.release())
    return False


def unless_held(engine: Engine, task_id: str, stamp: int) -> Record | None:
    """The head of an unfinished task, if no live run holds it but the one with this stamp."""
    head = engine.read_many([task_id], "claim", heads=True, fresh=True).get(task_id)
    if head is None or head.state in READY_STATES:
        return None
    lease = markers.leases_of(engine, "claim", [head]).get(task_id)
    return None if lease and lease.live and stamp_of(head.token) != stamp else head


def _tidy(engine: Engine, removal: Change) -> None:
    with suppress(BackendError):  # the marker expires by itself
        engine.using(policy={"max_retries": 0}).write(removal, "release")
