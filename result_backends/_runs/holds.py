"""``Hold``: what a process knows of one task that it is running."""

from __future__ import annotations

import itertools
import math
import secrets

from result_backends._model import (
    READY_STATES,
    REVOKED,
    Change,
    Record,
    fenced,
    stamp_of,
    time_to_live,
    tokens_of,
)
from result_backends._runs import markers
from result_backends._runtime import clock

#: Celery's ``AbortableTask`` is asked to stop with this state.
ABORTED = "ABORTED"
#: A running task's record lives for at least this many leases, so that it is there to be swept.
_LEASES_IN_A_LIFE = 3
#: Seconds. Memcached and Cosmos DB count whole ones, and a write takes time to be acknowledged.
_EXPIRES_EARLY_BY = 2.0


def new_stamp() -> int:
    return stamp_of(secrets.randbits(63))


class Hold:
    """``seconds`` is the lease, or None to only watch for a cancellation."""

    def __init__(
        self, task_id: str, seconds: float | None, fences: bool = False, stamp: int | None = None
    ) -> None:
        self.task_id = task_id
        self.seconds = seconds
        self.stamp = new_stamp() if stamp is None else stamp
        self._fences = fences
        self._writes = itertools.count()
        #: By ``monotonic``: between these, its record's absence can only be a ``forget``.
        self._has_record_from = self._has_record_until = -math.inf
        #: Whether other runs have its id too. Then a ``forget`` may be meant for their results.
        self.shares_id = False
        #: Whether its claim has been written, and whether its outcome has.
        self.claimed = self.finished = False
        #: Whether its record was ready or gone at the last look, so that no sweep would touch it.
        self.settled = False
        #: Whether its marker may be in the store.
        self.marked = False
        self.cancelled = self.ended = False
        #: The lifetime that its record is given.
        self.life: float | None = None
        #: By ``monotonic``: when it was first marked, and when the keeper is next to do each thing.
        self.began = clock.monotonic()
        self.mark_at = 0.0
        self.renew_at = self.look_at = self.release_at = math.inf

    @property
    def fence(self) -> int | None:
        return self.stamp if self.claimed else None

    def lifetime(self, expires: float | None) -> float | None:
        return expires and max(expires, _LEASES_IN_A_LIFE * (self.seconds or 0))

    def stamped(self, change: Change) -> Change:
        """One of a claim's writes. After the first, each goes only over another of them."""
        tokens = tokens_of(self.stamp)
        token = tokens[next(self._writes) % len(tokens)]
        record, ttl = change.record._replace(first_token=token, token=token), change.ttl
        if ttl and record.state not in READY_STATES:
            ttl = self.lifetime(ttl) or ttl
            record = record._replace(expires_at=record.updated_at + round(ttl * 1e6))
        change = change._replace(record=record, ttl=ttl)
        return fenced(change, self.stamp) if self.claimed else change

    def marker_id(self) -> str:
        return markers.marker_id(self.task_id, self.stamp if self._fences else None)

    def marking(self, holder: str) -> Change:
        self.marked = True
        ttl = self.life and 2 * self.life  # it is written again once in a life
        return markers.marking(self.marker_id(), self.stamp, holder, self.seconds or 0, ttl)

    def first_writes(self) -> list[Change]:
        """It starts as its own holder, so that it lapses unless the keeper takes it on."""
        self.began, holder = clock.monotonic(), f"run {self.stamp}"
        return [markers.sign_of_life(holder, self.seconds or 0), self.marking(holder)]

    def release(self) -> Change:
        if self.claimed and not (self.finished or self.cancelled):
            return self.marking("nobody")  # so that the task is claimed again, or else swept
        return markers.removal(self.marker_id(), self.stamp)

    def has_record_for(self, seconds: float | None) -> None:
        """Hear that its record is there, and when that expires."""
        left = math.inf if seconds is None else max(seconds - _EXPIRES_EARLY_BY, seconds / 2)
        moment = clock.monotonic()
        if self._has_record_until <= moment:
            self._has_record_from = moment
        self._has_record_until = moment + left

    def see(self, record: Record | None, asked_at: float) -> None:
        """Hear what a read found that began at ``asked_at``."""
        self.settled = record is None or record.state in READY_STATES
        if record is None:
            forgotten = (
                self._has_record_from <= asked_at and clock.monotonic() < self._has_record_until
            )
            self.cancelled |= self.claimed or (forgotten and not self.shares_id)
            return
        self.has_record_for(time_to_live(record))
        if self.claimed:
            self.cancelled |= stamp_of(record.token) != self.stamp
        else:
            self.cancelled |= record.state in (REVOKED, ABORTED)
