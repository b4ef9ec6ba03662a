"""What a task's ``extra`` says of when its turn comes."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime
from typing import Any

from result_backends._engine.engine import Engine
from result_backends._model import OMITTED, Record
from result_backends.errors import DecodeError


def _extra(engine: Engine, head: Record) -> dict[str, Any] | None:
    with suppress(DecodeError):
        return None if head.payload == OMITTED else engine.meta(head.task_id, head).extra
    return None


def is_in_chord(engine: Engine, head: Record) -> bool | None:
    """Return whether what follows a task also waits for others, or None if a head cannot tell."""
    return None if (extra := _extra(engine, head)) is None else "in_chord" in extra


def due_at(engine: Engine, pending: Record, sent_at: int) -> int:
    """Return when a task that was sent at that time may start, given any countdown or ETA."""
    extra = _extra(engine, pending) or {}
    with suppress(KeyError, OverflowError, TypeError, ValueError):
        if "countdown" in extra:
            return sent_at + round(max(0.0, float(extra["countdown"])) * 1e6)
        return max(sent_at, round(datetime.fromisoformat(extra["eta"]).timestamp() * 1e6))
    return sent_at
