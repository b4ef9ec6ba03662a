"""When a task's turn comes.

A later step's record stays as it is when the step is sent, so another record has to tell of that:
its parent's, or for a chord's callback a mark, since no one member's record speaks for them all.
"""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Any

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, SUCCESS, Change, Record, internal_id
from result_backends._model.unsent import workflow_time_of
from result_backends._runs import messages
from result_backends.errors import DecodeError


def _extra(engine: Engine, head: Record) -> dict[str, Any]:
    with suppress(DecodeError):
        return {} if head.payload == OMITTED else engine.meta(head.task_id, head).extra
    return {}


def is_in_chord(engine: Engine, head: Record) -> bool:
    """Return whether a head shows that what follows its task also waits for others."""
    return "in_chord" in _extra(engine, head)


def _mark_id(task_id: str) -> str:
    return internal_id("callback", task_id)


def _marked(workflow_at: int) -> str:
    return f" sent {workflow_at}"


def mark_as_sent(engine: Engine, task_id: str, workflow_at: int) -> Change:
    """Return the change that says that a chord has sent this step of its callback."""
    ttl = messages.lifetime(engine, 0)
    return changes.internal(_mark_id(task_id), _marked(workflow_at), b"", ttl, durable=False)


def witness_of(engine: Engine, step: Record) -> str | None:
    """Return the id of the record that tells whether a waiting step has been sent."""
    return _mark_id(step.task_id) if "after_chord" in _extra(engine, step) else step.parent_id


def sent_at(step: Record, witness: Record | None) -> int | None:
    """Return when a waiting step was sent, or None if it is not known to have been."""
    # A chord that is sent as a link has no workflow's time to give.
    states = SUCCESS, _marked(workflow_time_of(step)), _marked(0)
    return witness.updated_at if witness and witness.state in states else None


def due_at(engine: Engine, pending: Record, sent_at: int) -> int:
    """Return when a task that was sent at that time may start, given any countdown or ETA."""
    extra = _extra(engine, pending)
    with suppress(KeyError, OverflowError, TypeError, ValueError):
        if "countdown" in extra:
            return sent_at + round(max(0.0, float(extra["countdown"])) * 1e6)
        return max(sent_at, round(datetime.fromisoformat(extra["eta"]).timestamp() * 1e6))
    return sent_at
