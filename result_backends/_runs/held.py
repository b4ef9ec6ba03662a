"""``HeldLease``: the lease of a run in this process, from when it is taken until it is given up."""

from __future__ import annotations

import math
from collections.abc import Callable

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.lifetimes import LEASES_IN_A_LIFE
from result_backends._engine.options import CallOptions
from result_backends._model import (
    READY_STATES,
    UNREADABLE,
    Record,
    RunInfo,
    new_token,
    time_to_live,
)
from result_backends._model.past import displaced, joined, last_attempt, last_seq
from result_backends._runs.keeper import Keeper, Observer
from result_backends._runs.leases import SignOfLife, can_have_lease
from result_backends._runtime import clock


class HeldLease:
    """Tells the keeper when the lease ends, and what the task's record should say of it.

    ``new_info`` gives the run's ``RunInfo`` for a write that changes nothing but the lease.
    ``shared_holder`` names a sign of life that other processes renew too, or is 0.
    """

    def __init__(
        self,
        engine: Engine,
        run: Observer,
        seconds: float,
        new_info: Callable[[], RunInfo],
        shared_holder: int = 0,
    ) -> None:
        self.run = run
        self.seconds, self.shared_holder = seconds, shared_holder
        #: When to give the lease up, by ``clock.monotonic``.
        self.ends_at = -math.inf
        #: The lifetime of the task's record while it runs, or None for ever.
        self.record_ttl: float | None = None
        #: Whether the run has made its outcome. A record that names the run lets that outcome in
        #: however late it comes, so from then on the lease must not enter a record that does not.
        self.has_outcome = False
        self._engine = engine
        self._new_info = new_info
        self._sign: SignOfLife | None = None

    @property
    def _keeper(self) -> Keeper:
        return self._engine.service(Keeper).get()

    @property
    def holder(self) -> int:
        """Names the sign of life, or is 0 unless the lease is held."""
        return self._sign.holder if self._sign and clock.monotonic() < self.ends_at else 0

    def lifetime(self, expires: float | None) -> float | None:
        """Return the lifetime for a write of the running task, and remember it for renewals."""
        self.record_ttl = expires and max(expires, LEASES_IN_A_LIFE * self.seconds)
        return self.record_ttl

    def take(self) -> bool:
        """Start to hold the lease. Return whether ``write_sign`` must come before it is stored."""
        self.ends_at = math.inf
        self._sign = self._keeper.join(self)
        return not self._sign.is_fresh()

    def write_sign(self, operation: str, options: CallOptions) -> None:
        if self._sign:
            self._sign.write(self._engine, operation, options)

    def keep(self) -> None:
        """Hold the lease until ``end``, and take it again if it has been given up meanwhile."""
        has_ended, self.ends_at = not (self.holder and self._keeper.has(self)), math.inf
        if has_ended:
            self._sign = self._keeper.join(self)
            self._keeper.renew_now(self._sign)

    def repair_soon(self) -> None:
        """Have the keeper put the lease in a record that another's write has left without it."""
        if self._sign:
            self._keeper.renew_now(self._sign)

    def end(self, after: float = 0.0) -> None:
        """Have the keeper give the lease up, after so many seconds."""
        self.ends_at = clock.monotonic() + after
        self._keeper.reschedule(self)

    def release(self) -> None:
        """Give up a lease that has ended without waiting for the keeper, if the store answers."""
        self._keeper.release(self)

    def drop(self) -> None:
        """Stop holding a lease that the task's record does not show."""
        self.ends_at = -math.inf
        self._keeper.leave(self)

    def repair(self, record: Record, is_held: bool) -> Record | None:
        """Return the record as it should be for this lease, or None if it is so.

        ``is_held`` says that another run's live lease is in the record.
        """
        if record.state in READY_STATES or record.state == UNREADABLE:
            return None
        info, stored = self._new_info(), record.run
        if stored and stored.id == info.id:
            info = info._replace(attempt=stored.attempt, seq=stored.seq)
            is_wrong = stored.holder != info.holder
        elif info.claimed or self.has_outcome or not info.holder:
            return None
        else:  # the run's start was dropped, or a redelivery has come and gone
            info = info._replace(seq=max(0, last_seq(info.id, record.past)))
            is_overtaken = last_attempt(info.series, record.past) > info.attempt
            is_wrong = not (is_held or is_overtaken or (stored and info.comes_too_late(stored)))
        life = None if record.expires_at is None else self.record_ttl
        if is_wrong and can_have_lease(record.state, info.claimed):
            record = record._replace(run=info, past=joined(displaced(info, stored), record.past))
            if info.holder:  # so that a sweep or a claim that has just found it lapsed is refused
                record = record._replace(token=new_token(), updated_at=record.updated_at + 1)
            return changes.with_lifetime(record, life)
        if life and info.holder and (time_to_live(record) or 0) < life / 2:
            return changes.with_lifetime(record, life)  # with the same token, so no waiter wakes
        return None
