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
_NEAR_ENOUGH = 100_000


class Sending(NamedTuple):
    """Names one message. Its methods raise ``BackendError`` if the store fails."""

    task_id: str
    #: The time that the message gives.
    at: int

    def correction(self, engine: Engine, since: float) -> Change | None:
        """Return the change that stores its true time, if that is another.

        ``since`` is when it was sent, by ``clock.monotonic``.
        """
        if (skew := engine.skew(self.task_id, "store_pending")) is None:
            return None
        true_time = clock.now() + skew.behind - round((clock.monotonic() - since) * 1e6)
        if abs(true_time - self.at) <= skew.error + _NEAR_ENOUGH:
            return None
        ttl = messages.lifetime(engine, 0)
        return changes.internal(self._record_id(), _CORRECTION, b"%d" % true_time, ttl)

    def true_time(self, engine: Engine) -> int:
        """Return when it was sent by the store's clock."""
        found = engine.read(self._record_id(), "get_task_meta")
        return int(found.payload) if found else self.at

    def _record_id(self) -> str:
        return internal_id("sent", f"{self.at} {self.task_id}")
