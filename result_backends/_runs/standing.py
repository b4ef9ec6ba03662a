"""``Standing``: the state of a run, and how the run learns that its task is no longer its own."""

from __future__ import annotations

import math
from contextlib import suppress
from enum import Enum, auto
from functools import partial

from result_backends._engine.engine import Engine
from result_backends._engine.options import CallOptions
from result_backends._model import (
    CANCELLED_STATES,
    READY_STATES,
    Record,
    is_of_run,
    time_to_live,
)
from result_backends._runs.callers import Caller, call_unless_down
from result_backends._runs.held import HeldLease
from result_backends._runs.keeper import Keeper
from result_backends._runtime import clock
from result_backends.errors import BackendError

#: Seconds. Memcached and Cosmos DB count whole ones, and a write takes time to be acknowledged.
_EXPIRES_EARLY_BY = 2.0


class RunState(Enum):
    #: Its task has not begun.
    STARTING = auto()
    RUNNING = auto()
    #: Its outcome has been stored or spooled.
    FINISHED = auto()
    #: Its task was cancelled, forgotten, taken over or ended by another, so it should stop.
    LOST = auto()


class Standing:
    """Moves a run between its states, by what became of its writes and what its record shows.

    It never writes. With ``shares_id``, other runs use the same id, so their results do not end
    this one, and nor does a ``forget`` that may be meant for them.
    """

    def __init__(
        self, engine: Engine, task_id: str, run_id: int, claims: bool, shares_id: bool
    ) -> None:
        self.task_id = task_id
        self.id = run_id
        self.state = RunState.STARTING
        #: The run's outcome, once that has been accepted. A large one is whole only for a
        #: ``Tracker``'s that waits in the spool.
        self.outcome: Record | None = None
        self.is_spooled = False
        #: The record that showed the run that it was cancelled, and whether its task has heard so.
        self.cancellation: Record | None = None
        self.was_told = False
        self.lease: HeldLease | None = None
        self._engine = engine
        self._claims = claims
        self.shares_id = shares_id
        self.has_ended = False
        #: Until then, by ``clock.monotonic``, only a ``forget`` can remove the run's record.
        self._record_ends_at = -math.inf

    @property
    def is_lost(self) -> bool:
        return self.state is RunState.LOST

    @property
    def is_over(self) -> bool:
        return self.outcome is not None or self.state is RunState.LOST

    @property
    def is_fenced(self) -> bool:
        """Return whether the store is to take the run's writes only over its own record."""
        return self._claims and self.state is not RunState.STARTING

    # What the run does.

    def begin(self) -> None:
        if self.state is RunState.STARTING:
            self.state = RunState.RUNNING

    def progressed(self, ttl: float | None) -> None:
        """Take note that the store has accepted an unfinished state, with this lifetime."""
        self.outcome, self.is_spooled = None, False
        self._has_record_for(ttl)
        if self.state is not RunState.LOST:
            self.state = RunState.RUNNING

    def finished(self, outcome: Record, is_spooled: bool) -> None:
        self.outcome, self.is_spooled = outcome, is_spooled
        if self.state is not RunState.LOST:
            self.state = RunState.FINISHED

    def tell(self, must_stop: bool) -> bool:
        """Return ``must_stop``, and take note that the task has been given that answer."""
        self.was_told |= must_stop
        return must_stop

    def lose(self) -> None:
        self.state = RunState.LOST
        if keeper := self._engine.service(Keeper).peek():
            keeper.unwatch(self)

    def end(self) -> bool:
        """Stop watching the task and holding its lease. It never blocks.

        Returns whether the record may still show the lease, which the keeper then puts right.
        A spooled outcome keeps the lease until it has been delivered.
        """
        self.has_ended = True
        if keeper := self._engine.service(Keeper).peek():
            keeper.unwatch(self)
        lease = self.lease
        if lease is None or self.is_spooled or not (keeper and keeper.has(lease)):
            return False
        if self.outcome or (self._claims and self.is_lost):
            lease.drop()
            return False
        lease.end()
        return True

    def watch(self) -> None:
        """Have the keeper look out for the loss of the task, for as long as that runs."""
        if self.state is RunState.RUNNING and not self.has_ended:
            self._engine.service(Keeper).get().watch(self)

    # What its record shows.

    def expects_record(self) -> bool:
        """Return whether the record is known to be there, unless it has been forgotten."""
        return self.is_fenced or clock.monotonic() < self._record_ends_at

    def observe(self, head: Record | None, was_expected: bool) -> None:
        """Take note of a reading, given what ``expects_record`` said before it began."""
        if self.is_spooled and self.lease and not self._outcome_waits(head):
            self.lease.end()
        if self.state is not RunState.RUNNING:
            return
        if self._claims:
            is_lost = was_expected and not (head and is_of_run(head, self.id))
        elif head is None:
            is_lost = was_expected and self.expects_record() and not self.shares_id
        else:
            is_lost = head.state in CANCELLED_STATES
            self.cancellation = head if is_lost else None
            self._has_record_for(time_to_live(head))
        if is_lost:
            self.lose()

    def _outcome_waits(self, head: Record | None) -> bool:
        spool = self._engine.spool
        return not (head and head.state in READY_STATES) and bool(spool and spool.has_entries())

    def _has_record_for(self, seconds: float | None) -> None:
        left = math.inf if seconds is None else max(seconds - _EXPIRES_EARLY_BY, seconds / 2)
        self._record_ends_at = clock.monotonic() + left

    async def learn_why_refused(self, caller: Caller) -> None:
        """Lose the task after a refusal, unless a later write or a sweep was the reason."""
        head, final_states = await self.look(caller), self._engine.settings.final_states
        is_final = head and head.state in final_states and not head.provisional
        if is_final and not (self.shares_id or self.outcome):
            self.lose()

    async def look(self, caller: Caller) -> Record | None:
        """Do as ``read`` does, but return None if the store fails."""
        with suppress(BackendError):
            return await call_unless_down(caller, self._engine, partial(self.read, "get_task_meta"))
        return None

    def read(self, operation: str, options: CallOptions) -> Record | None:
        """Read the task's head, observe it and return it."""
        was_expected = self.expects_record()
        head = self._engine.read_head(self.task_id, operation, options)
        self.observe(head, was_expected)
        return head
