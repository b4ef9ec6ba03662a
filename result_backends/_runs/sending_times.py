"""Correcting the time in a message whose sender's clock turns out to be wrong.

Where no record shows whether a task was cancelled before or after it was sent, that time decides.
A sender cannot wait for the store's clock, so it asks afterwards, and stores only a correction.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEFLY, CallOptions, Need
from result_backends._model import Change, internal_id
from result_backends._runs import messages
from result_backends._runtime import clock
from result_backends._runtime.batching import Batcher, Waiting
from result_backends._spool.hooks import is_suspended
from result_backends.errors import BackendError

_CORRECTION = " sent"
#: Microseconds by which a message's time may be off, and need no correction.
_NEAR_ENOUGH = 100_000
_OPTIONS = CallOptions({"call_timeout": BRIEFLY}, need=Need.OPTIONAL)


class _Sending(NamedTuple):
    task_id: str
    #: The time that its message gives.
    at: int

    @property
    def record_id(self) -> str:
        return internal_id("sent", f"{self.at} {self.task_id}")


class SendingTimes:
    """Checks the times of one process's messages, on a thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine.using(_OPTIONS)
        self._batcher = Batcher("sending times", self._check)

    def add(self, task_id: str, sent_at: int) -> None:
        """Have the time of a message checked, which is being sent now."""
        if not is_suspended():  # a later write could reach another test's store
            self._batcher.add(_Sending(task_id, sent_at))

    def close(self) -> None:
        self._batcher.close()

    def _check(self, batch: list[Waiting[_Sending]]) -> bool:
        with suppress(BackendError):  # which has been logged
            if corrections := list(filter(None, map(self._correction, batch))):
                self._engine.write_many(corrections, "store_pending")
            return True
        return False

    def _correction(self, waiting: Waiting[_Sending]) -> Change | None:
        since, sending = waiting
        if (skew := self._engine.skew(sending.task_id, "store_pending")) is None:
            return None
        true_time = clock.now() + skew.behind - round((clock.monotonic() - since) * 1e6)
        if abs(true_time - sending.at) <= skew.error + _NEAR_ENOUGH:
            return None
        ttl = messages.lifetime(self._engine, 0)
        return changes.internal(sending.record_id, _CORRECTION, b"%d" % true_time, ttl)


def corrected(engine: Engine, task_id: str, sent_at: int) -> int:
    """Return when a task was sent by the store's clock, given the time in its message."""
    with suppress(BackendError):
        if found := engine.read(_Sending(task_id, sent_at).record_id, "get_task_meta", _OPTIONS):
            return int(found.payload)
    return sent_at
