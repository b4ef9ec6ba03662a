"""``CeleryRun``: the writes of one delivery, under Celery's rules."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Unpack
from weakref import WeakKeyDictionary, WeakValueDictionary

from celery.exceptions import TaskRevokedError

from result_backends._engine import lifetimes
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEF, DEFAULT_OPTIONS, CallOptions
from result_backends._engine.requests import REFUSED
from result_backends._model import (
    ABORTED,
    CANCELLED_STATES,
    DELETED,
    FAILURE,
    PENDING,
    READY_STATES,
    RETRY,
    REVOKED,
    SUCCESS,
    Change,
    Record,
    new_token,
)
from result_backends._runs.callers import BLOCKING, Caller, run_now, unless_down
from result_backends._runs.leases import can_have_lease
from result_backends._runs.queued import Queued, pending
from result_backends._runs.run import Role, Run, WriteTerms, Written
from result_backends.errors import BackendError
from result_backends.integrations.celery import cancelling, deliveries
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.deliveries import Delivery
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.translation import (
    Meta,
    fields_of,
    is_senders,
    name_of,
    our_id,
)

_NOT_PROGRESS = READY_STATES | {PENDING, RETRY, ABORTED}
_OUTCOMES = SUCCESS, FAILURE
#: A record that changes under this many tries is left as it is.
MOST_TRIES = 3


def states_to_spare(state: str, starts: bool) -> frozenset[str]:
    """Return the states, besides the final ones, that a task's own write must not replace."""
    if starts:  # an abort that was sent while the task was queued stays, for it to see
        return frozenset({ABORTED})
    return frozenset() if state in _NOT_PROGRESS else CANCELLED_STATES


class CeleryRun(Run):
    """Makes the writes of one delivery, in the child that runs it or in the main process.

    ``request`` has the message as it arrived. ``started_at`` is when the task began, if known.
    """

    def __init__(
        self,
        engine: Engine,
        setup: Setup,
        request: Any,
        delivery: Delivery,
        started_at: int | None = None,
    ) -> None:
        # Celery clears this flag on the request with which it runs a task, and on no other.
        role = Role.SUPERVISOR if request.called_directly else Role.WORKER
        task_id, fields = our_id(request.id), fields_of(request, request.id)
        if setup.tracking:
            sent_at = delivery.sent_at and delivery.sent_at - engine.clock_lag(task_id)
            fields |= {"created_at": sent_at, "run_started_at": started_at}
        super().__init__(
            engine,
            task_id,
            role,
            name=name_of(request),
            run_id=delivery.run_id,
            place=delivery.place,
            attempt=fields["attempt"],
            fields=fields,
        )
        self.request, self.delivery, self._setup = request, delivery, setup
        #: Gives the extra of a write that comes from ``current_task()``.
        self.extra_for: Callable[[str], Meta] | None = None
        #: While the task runs, this is called before the first write that shows its lease.
        self.before_lease: Callable[[], None] | None = None
        #: How many of its unfinished states have gone in the journal.
        self.updates = 0
        #: Whether the broker delivers it again if its worker dies.
        self.acks_late = False
        #: Whether a FAILURE can only be a later delivery's, which progress must not replace.
        self.spares_failure = False
        #: Whether it has sent a task whose PENDING may be all that shows its workflow to go on.
        self.has_new_steps = False
        #: Whether its steps have needed a record, where nothing else had made one.
        self.has_made_record = False
        if nesting := getattr(request, "replaced_task_nesting", None):  # another task had this id
            self.step_scope = f"replacement {nesting}"
        self._cancellation: Record | None = None
        self._heeds_cancellations = True

    # Cancellations.

    def read_head(
        self, has_just_answered: bool = False, options: CallOptions = BRIEF
    ) -> Record | None:
        """Return the task's head, or None if it has none or the store is down."""
        with suppress(BackendError):
            read = partial(self.engine.read_head, self.task_id, "get_task_meta", options)
            return (
                read() if has_just_answered else run_now(unless_down(self.engine, lambda _: read()))
            )
        return None

    def is_cancelled_by(self, head: Record | None) -> bool:
        if (
            head
            and head.state == REVOKED
            and cancelling.is_meant_for(
                self.engine.using(BRIEF), head, self.delivery, self.request, self._setup.tracking
            )
        ):
            self._cancellation = head
            return True
        return False

    @property
    def cancellation(self) -> Record | None:
        """The REVOKED that was meant for this run, if it has seen one."""
        if self._cancellation is None and self.standing.cancellation:
            self.is_cancelled_by(self.standing.cancellation)
        return self._cancellation

    def was_cancelled(self) -> bool:
        """Return whether the run has been cancelled. Unless its outcome has told, ask the store."""
        if self.cancellation is None and self.standing.outcome is None:
            self.is_cancelled_by(self.read_head())
        return self.cancellation is not None

    def cut_short_by(self) -> Record | None:
        """Return the cancellation that stays in the place of the run's outcome, if one does."""
        is_stopped = self.standing.was_told or self.role is Role.SUPERVISOR
        found = self.cancellation
        stays = found and (is_stopped or cancelling.is_deletion(self.engine, found))
        return found if stays else None

    async def tries_again(self, refused: Change, caller: Caller) -> bool:
        """Find out whether it was a cancellation that refused the task's outcome."""
        final_states = self.engine.settings.final_states
        if REVOKED not in refused.never - final_states:
            return await super().tries_again(refused, caller)
        head = await caller.call(self.engine, partial(self.read_head, has_just_answered=True))
        if head is None and self.role is Role.SUPERVISOR:  # it has no outcome that is worth a risk
            return False
        self.is_cancelled_by(head)
        self._heeds_cancellations = False
        return head is None or head.state not in final_states

    # Writing.

    async def take_lease(self, caller: Caller = BLOCKING) -> None:
        """Renew the sign of life that the worker gives for this delivery, if it gives one."""
        if self._setup.lease and self.delivery.holder:
            self.add_lease(self._setup.lease, self.delivery.holder)
            await self.begin(caller)

    def outlast(self, delay: float) -> None:
        """Keep the record for a retry's delay. Celery stores RETRY itself, if at all."""
        usual = self.lifetime(RETRY)
        if (life := lifetimes.past(usual, delay)) and life != usual:
            self.keep_record(life)

    def make_record(self) -> None:
        """Store the sender's PENDING, which Celery does not see, if that has yet to come."""
        fields = {**self._fields, "worker": None, "attempt": None, "run_started_at": None}
        series = self.delivery.sent_series
        if self.has_made_record:  # so the tombstone of an earlier delivery refuses that series
            series = new_token()
        self.has_made_record = True
        self.engine.write(pending(self.engine, self.task_id, self._name, series, fields), "step")

    async def write(
        self,
        state: str,
        result: Any = None,
        traceback: str | None = None,
        *,
        caller: Caller = BLOCKING,
        options: CallOptions = DEFAULT_OPTIONS,
        **terms: Unpack[WriteTerms],
    ) -> Written:
        """Make a write, and take the lease with the first that shows one. Most tasks make none."""
        if "extra" not in terms and self.extra_for:
            terms["extra"] = self.extra_for(state)
        if state in _OUTCOMES and (cancellation := self.cancellation):
            if cancelling.is_deletion(self.engine, cancellation):
                return Written(REFUSED, None)
            if self.cut_short_by():
                reason = TaskRevokedError(cancelling.reason_in(self.engine, cancellation))
                state, result, traceback, terms["message"] = REVOKED, reason, None, None
            else:
                terms["extra"] = {**(terms.get("extra") or {}), cancelling.TOO_LATE: True}
        elif self.before_lease and not self.lease and can_have_lease(state, False):
            await self.take_lease(caller)
            await caller.call(self.engine, self.before_lease)
        if state == SUCCESS and (returned := getattr(self.request, "rb_returned", None)):
            returned.chain.clear()  # which Celery has sent, and which goes on even if this fails
        if state == SUCCESS and self.has_new_steps:
            await caller.call(self.engine, self.engine.service(Queued).get().flush)
        send = partial(super().write, state, result, traceback, caller=caller, options=options)
        if self.acks_late and state not in READY_STATES:
            # A dead worker's progress may arrive after its redelivery has ended and been forgotten.
            # So a tombstone refuses progress, and only a run that still lives sends that again.
            guarded: WriteTerms = {**terms, "never": frozenset({DELETED})}
            written = await send(**guarded)
            if written.result is not REFUSED:
                return written
            head = await caller.call(self.engine, self.read_head)
            if head and head.state in READY_STATES:
                return written
        return await send(**terms)

    def prepare(
        self, state: str, result: Any, traceback: str | None = None, **terms: Unpack[WriteTerms]
    ) -> Callable[[], Change]:
        """Apply Celery's rules to a write, which may also come from ``current_task()``."""
        never = self.engine.settings.final_states | terms.get("never", frozenset())
        never |= states_to_spare(state, terms.get("starts", False))
        if self.spares_failure and state not in READY_STATES and not self.standing.outcome:
            never |= {FAILURE}
        if state in _OUTCOMES:
            gives_way = self._heeds_cancellations and self._cancellation is None
        else:
            gives_way = state not in (REVOKED, ABORTED)
        terms["never"], terms["exact_state"] = never | {REVOKED} if gives_way else never, True
        if "seq" not in terms and self._setup.keeps_updates:
            is_news = self.updates or self.attempt > 1 or deliveries.RERUN in self.delivery.flags
            terms["history"] = state not in (SUCCESS, REVOKED) or bool(is_news)
            self.updates += state not in READY_STATES
        return super().prepare(state, result, traceback, **terms)

    def only_waits(self, head: Record) -> bool:
        """Return whether a record says only that this task was sent, or is to be tried again."""
        if head.state == RETRY:
            return bool(head.run and head.run.series == self.delivery.sent_series)
        is_rerun = head.state == PENDING and deliveries.RERUN in self.delivery.flags
        return is_rerun or is_senders(head)

    def leave_no_record(self, head: Record | None) -> None:
        """Delete what says that the task waits, since its result is ignored.

        ``head`` is what the record last was. The sender's PENDING may be yet to come.
        """
        may_come = deliveries.RECORDED in self.delivery.flags
        for _ in range(MOST_TRIES):
            if not (self.only_waits(head) if head else may_come):
                return
            delete = partial(self.engine.write, self.deleting(head), "forget", BRIEF)
            with suppress(BackendError):
                if run_now(unless_down(self.engine, lambda _: delete())) is not REFUSED:  # noqa: B023
                    return
            head = self.read_head()


class _Runs:
    """Keeps one store's run of each request, for as long as Celery keeps the request."""

    def __init__(self, engine: Engine) -> None:
        self.by_request: WeakKeyDictionary[Any, CeleryRun] = WeakKeyDictionary()
        self.running: WeakValueDictionary[int, CeleryRun] = WeakValueDictionary()


def announce(run: CeleryRun) -> None:
    """Make ``run_for`` give this run for the task that is about to start."""
    run.engine.service(_Runs).get().running[run.id] = run


def run_for(engine: Engine, setup: Setup, task_id: str, request: Any) -> CeleryRun | None:
    """Return the run that makes this write, or None if the write is for no delivery.

    A write for the task that this thread is running is that run's, whatever its request.
    """
    task = current_worker_task()
    if task is not None and (running := task.request).id == task_id:
        request = running
    if (delivery := deliveries.delivery_of(request)) is None or request.id != task_id:
        return None
    runs = engine.service(_Runs).get()
    if run := runs.by_request.get(request):
        return run
    run = None if request.called_directly else runs.running.get(delivery.run_id)
    # The run gets a copy, or it would keep its own key alive.
    run = run or CeleryRun(engine, setup, copy.copy(request), delivery)
    return runs.by_request.setdefault(request, run)
