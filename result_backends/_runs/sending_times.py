"""Correcting the time in a message whose sender's clock turns out to be wrong.

Where no record shows whether a task was cancelled before or after it was sent, that time decides.
A sender cannot wait for the store's clock, so it asks afterwards, and stores only a correction.
"""

from __future__ import annotations

from typing import NamedTuple

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import Change, internal_id
from result_backends._runs import messages
from result_backends._runtime import clock

_CORRECTION = " sent"
#: Microseconds by which a message's time may be off, and need no correction.
NEAR_ENOUGH = 100_000


class Sending(NamedTuple):
    """Describes a message whose time is to be checked."""

    task_id: str
    #: The time that the message gives, and that moment by ``clock.monotonic``.
    at: int
    moment: float

    def correction(self, engine: Engine) -> Change | None:
        """Return the change that stores its true time, if that is another. It asks the store."""
        if (skew := engine.skew(self.task_id, "store_pending")) is None:
            return None
        actual = clock.now() + skew.behind - round((clock.monotonic() - self.moment) * 1e6)
        if abs(actual - self.at) <= skew.error + NEAR_ENOUGH:
            return None
        ttl = messages.lifetime(engine, 0)
        return changes.internal(_id(self.task_id, self.at), _CORRECTION, b"%d" % actual, ttl)


def stores_time(engine: Engine, task_id: str) -> int:
    """Return the time by the store's clock, as far as that is known without asking."""
    return clock.now() + engine.clock_lag(task_id)


def true_time(engine: Engine, task_id: str, sent_at: int) -> int:
    """Return when a task was sent by the store's clock, given the time in its message."""
    found = engine.read(_id(task_id, sent_at), "get_task_meta")
    return int(found.payload) if found else sent_at


def _id(task_id: str, sent_at: int) -> str:
    return internal_id("sent", f"{sent_at} {task_id}")
