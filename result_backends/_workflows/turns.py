"""When a task's turn comes.

A PENDING stays as it is until its task has a state of its own, so other records tell whether a
message waits in a queue. For a chain's step, that is its parent's. A worker leaves a mark where no
parent can tell: for a chord's callback, after a parent that stores no result, and for a task whose
id has passed to a later step.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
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
from result_backends._model.past import last_delete_time
from result_backends._model.unsent import workflow_time_of
from result_backends._runs import messages
from result_backends._runs.sending_times import NEAR_ENOUGH
from result_backends.errors import DecodeError

#: The states of a mark. That of a replaced task holds the id of its last step's parent, if any.
_SENT, _REPLACED = " sent", " replaced"


def _extra(engine: Engine, head: Record) -> dict[str, Any]:
    with suppress(DecodeError):
        return {} if head.payload == OMITTED else engine.meta(head.task_id, head).extra
    return {}


def is_in_chord(engine: Engine, head: Record) -> bool:
    """Return whether a head shows that what follows its task also waits for others."""
    return "in_chord" in _extra(engine, head)


def _mark_id(task_id: str) -> str:
    return internal_id("wait", task_id)


def _marking(engine: Engine, task_id: str, state: str, at: int, payload: bytes = b"") -> Change:
    """Return the change that stores a mark of that time, unless there is a later one."""
    ttl = messages.lifetime(engine, 0)
    mark = internal_record(_mark_id(task_id), state, payload, ttl)._replace(updated_at=at)
    return changes.copying(mark, ttl)._replace(durable=False)


def sent(engine: Engine, task_id: str, at: int) -> Change:
    """Return the change that says that a later step has been sent."""
    return _marking(engine, task_id, _SENT, at)


def replaced(engine: Engine, task_id: str, at: int, after: str | None) -> Change:
    """Return the change that says that a task now waits for that step, or else for a chord."""
    return _marking(engine, task_id, _REPLACED, at, (after or "").encode())


def sendings(
    engine: Engine, operation: str, pending: Collection[Record], known: Mapping[str, Record]
) -> dict[str, int]:
    """Return since when each of these PENDING tasks has had a message, leaving out the others.

    Parents that are not ``known`` are read.
    """

    def read(ids: Iterable[str]) -> Mapping[str, Record]:
        wanted = list(ids)
        return engine.read_many(wanted, operation, heads=True) if wanted else {}

    marks = read(_mark_id(each.task_id) for each in pending)
    found, waiting = dict[str, int](), list[tuple[Record, str]]()
    for record in pending:
        mark = marks.get(_mark_id(record.task_id))
        began = max(last_write_time(record) - NEAR_ENOUGH, last_delete_time(record.past))
        if mark and mark.updated_at >= began:  # an older one is of an earlier sending
            if mark.state == _SENT:
                found[record.task_id] = max(mark.updated_at, record.updated_at)
            elif mark.payload:
                waiting.append((record, mark.payload.decode()))
        elif not workflow_time_of(record):
            found[record.task_id] = record.updated_at  # and not created_at, which a rerun keeps
        elif record.parent_id and "after_chord" not in _extra(engine, record):
            waiting.append((record, record.parent_id))
    parents = {**known, **read({parent_id for _, parent_id in waiting}.difference(known))}
    for record, parent_id in waiting:
        if (parent := parents.get(parent_id)) and parent.state == SUCCESS:
            found[record.task_id] = max(parent.updated_at, record.updated_at)
    return found


def due_at(engine: Engine, pending: Record, sent_at: int) -> int:
    """Return when a task that was sent at that time may start, given any countdown or ETA."""
    extra = _extra(engine, pending)
    with suppress(KeyError, OverflowError, TypeError, ValueError):
        if "countdown" in extra:
            return sent_at + round(max(0.0, float(extra["countdown"])) * 1e6)
        return max(sent_at, round(datetime.fromisoformat(extra["eta"]).timestamp() * 1e6))
    return sent_at
