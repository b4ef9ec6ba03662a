"""When a task's turn comes.

A PENDING stays as it is until its task has a state of its own, so other records tell whether a
message waits in a queue. For a chain's step, that is its parent's. A worker leaves a mark where no
parent can tell: for a chord's callback, and for a task whose id has passed to a later step.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import (
    OMITTED,
    SUCCESS,
    Change,
    Record,
    internal_id,
    internal_record,
    last_write_time,
)
from result_backends._model.unsent import workflow_time_of
from result_backends._runs import messages
from result_backends.errors import DecodeError

#: The states of a mark.
SENT, REPLACED = " sent", " replaced"
#: Microseconds by which two machines may differ on the store's time.
_CLOCKS_DIFFER = 10**6


def _extra(engine: Engine, head: Record) -> dict[str, Any]:
    with suppress(DecodeError):
        return {} if head.payload == OMITTED else engine.meta(head.task_id, head).extra
    return {}


def is_in_chord(engine: Engine, head: Record) -> bool:
    """Return whether a head shows that what follows its task also waits for others."""
    return "in_chord" in _extra(engine, head)


def _mark_id(task_id: str) -> str:
    return internal_id("wait", task_id)


def marking(engine: Engine, task_id: str, state: str, at: int) -> Change:
    """Return the change that says ``SENT`` or ``REPLACED`` of a task, unless a later one has."""
    ttl = messages.lifetime(engine, 0)
    mark = internal_record(_mark_id(task_id), state, b"", ttl)._replace(updated_at=at)
    return changes.copying(mark, ttl)._replace(durable=False)


def sendings(
    engine: Engine, operation: str, pending: Collection[Record], known: Mapping[str, Record]
) -> dict[str, int]:
    """Return since when each of these PENDING tasks has had a message, leaving out the others.

    Parents that are not ``known`` are read.
    """
    parents = {
        step.task_id: step.parent_id
        for step in filter(workflow_time_of, pending)
        if step.parent_id and "after_chord" not in _extra(engine, step)
    }
    marks = {each.task_id: _mark_id(each.task_id) for each in pending}
    ids = [*marks.values(), *set(parents.values()).difference(known)]
    heads = {**known, **engine.read_many(ids, operation, heads=True)} if ids else {}
    found = dict[str, int]()
    for record in pending:
        witness = heads.get(marks[record.task_id])
        is_current = witness and witness.updated_at >= last_write_time(record) - _CLOCKS_DIFFER
        if not is_current:
            witness = heads.get(parents.get(record.task_id, ""))
        if witness and witness.state in (SENT, SUCCESS):
            found[record.task_id] = max(witness.updated_at, record.updated_at)
        elif not (witness or workflow_time_of(record)):
            found[record.task_id] = record.updated_at  # and not created_at, which a rerun keeps
    return found


def due_at(engine: Engine, pending: Record, sent_at: int) -> int:
    """Return when a task that was sent at that time may start, given any countdown or ETA."""
    extra = _extra(engine, pending)
    with suppress(KeyError, OverflowError, TypeError, ValueError):
        if "countdown" in extra:
            return sent_at + round(max(0.0, float(extra["countdown"])) * 1e6)
        return max(sent_at, round(datetime.fromisoformat(extra["eta"]).timestamp() * 1e6))
    return sent_at
