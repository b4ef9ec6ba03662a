"""What follows when a task fails or is revoked: its chord, the rest of its chain, its errbacks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery import states
from celery.exceptions import BackendError, ChordError, Retry, TaskRevokedError, WorkerLostError
from celery.result import GroupResult
from kombu.exceptions import EncodeError

from result_backends import errors
from result_backends._engine.changes import WAS_DELETED
from result_backends._engine.options import BRIEF
from result_backends._model import Record
from result_backends._model.unsent import outlasts_failure
from result_backends._runs.run import Role
from result_backends.integrations.celery import cancelling, deliveries, lineage, recipes
from result_backends.integrations.celery.internals import ignores_result
from result_backends.integrations.celery.steps import (
    Step,
    end_steps,
    leave_errbacks_to_outer_chords,
    steps_after,
    steps_of,
    stores_no_result,
    task_named,
)
from result_backends.integrations.celery.translation import our_id, translating
from result_backends.integrations.celery.writing import Writing

#: What a worker gives as the reason for a RETRY when it kills a task, as in a cold shutdown.
_KILLED = "cancelled by Celery"
#: A request for each step of the callback whose chord is failing. Celery passes only their ids.
_callbacks: ContextVar[dict[str | None, Any]] = ContextVar("callbacks")


def _is_stored(reason: Any, has_result: bool) -> bool:
    """Return whether a revoked task gets a record. One that an operator has deleted gets none."""
    return has_result and reason != WAS_DELETED


def _note_if_returned(arrived: Any, request: Any, error: Any) -> None:
    """See to a failure that has come after its task had returned, as when the broker is down."""
    if returned := getattr(arrived, "rb_returned", None):
        request.chain = returned.chain  # Celery 5.5 takes the next step off before it sends that
        if isinstance(error, EncodeError):  # the fault lies in the value, so a rerun makes another
            arrived.rb_returned = None


class _Unsent(GroupResult):  # type: ignore[misc]
    """Stands for a group that was never sent, and that a resume may yet send."""

    def revoke(self, *args: Any, **keywords: Any) -> None:
        """Do nothing, or the workers would discard these tasks for hours."""


class Ending(Writing):
    """Holds the methods by which Celery ends a task. They end every step that cannot run now.

    Celery's own reach only some of those, and which ones depends on its version.
    """

    on_chord_part_return: Callable[..., None]
    get_task_meta: Callable[..., Any]
    rb_chord: Callable[..., Any]
    _call_task_errbacks: Callable[..., None]

    def mark_as_failure(
        self,
        task_id: Any,
        exc: Any,
        traceback: Any = None,
        request: Any = None,
        store_result: bool = True,
        call_errbacks: bool = True,
        state: str = states.FAILURE,
    ) -> None:
        def fail() -> None:
            if request and (run := self._run_of(task_id, request)):
                _note_if_returned(run.request, request, exc)
            if store_result:
                own = request or _callbacks.get({}).get(task_id)
                self.store_result(task_id, exc, state, traceback=traceback, request=own)
            if not request:
                return
            if cancellation := self._cancellation_that_stays(task_id, request, store_result):
                reason = cancelling.reason_in(self._engine, cancellation)
                self._revoke_what_follows(task_id, reason, states.REVOKED, request, store_result)
                return
            self._end_what_follows(task_id, exc, state, traceback, request, store_result, exc)
            if call_errbacks and request.errbacks:
                with lineage.passing_on(lineage.of_request(request)._replace(workflow_at=None)):
                    self._call_task_errbacks(request, exc, traceback)

        self._off_the_main_loop(request, task_id, fail)

    def _cancellation_that_stays(self, task_id: Any, request: Any, stores: bool) -> Record | None:
        """Return the REVOKED that a failed task keeps, if it does and anything was to follow it."""
        has_sequel = request.errbacks or request.chord or getattr(request, "chain", None)
        if not (has_sequel and (run := self._run_of(task_id, request))):
            return None
        if stores:
            return run.cut_short_by()
        return run.cancellation if run.was_cancelled() else None

    def mark_as_retry(
        self,
        task_id: Any,
        exc: Any,
        traceback: Any = None,
        request: Any = None,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        """Store RETRY, or fail a task that its worker has killed and will not get again."""
        is_killed = request and isinstance(exc, Retry) and exc.message == _KILLED
        task = task_named(self.app, request.task) if is_killed else None
        if task is None or task.acks_late:
            return super().mark_as_retry(task_id, exc, traceback, request, *args, **keywords)  # type: ignore[misc]
        stores = task.store_errors_even_if_ignored or not ignores_result(task, request)
        error = WorkerLostError("its worker was shut down while it ran")
        return self.mark_as_failure(task_id, error, None, request, stores)

    def mark_as_revoked(
        self,
        task_id: Any,
        reason: Any = "",
        request: Any = None,
        store_result: bool = True,
        state: str = states.REVOKED,
    ) -> None:
        def revoke() -> None:
            if _is_stored(reason, store_result):
                error = TaskRevokedError(reason)
                self.store_result(task_id, error, state, traceback=None, request=request)
            if request:
                self._revoke_what_follows(task_id, reason, state, request, store_result)

        self._off_the_main_loop(request, task_id, revoke)

    def _revoke_what_follows(
        self, task_id: Any, reason: Any, state: str, request: Any, stores: bool
    ) -> None:
        error, for_steps = map(TaskRevokedError, (reason, cancelling.AFTER_A_CANCELLED_STEP))
        stores = _is_stored(reason, stores)
        self._end_what_follows(task_id, error, state, None, request, stores, for_steps)

    def _end_what_follows(
        self,
        task_id: Any,
        error: Any,
        state: str,
        traceback: Any,
        request: Any,
        stores: bool,
        for_steps: Any,
    ) -> None:
        if request.chord and not getattr(request, "rb_has_reported", False):
            self.on_chord_part_return(request, state, error)
        if not (steps := list(steps_after(request))) and stores:
            return
        end = partial(end_steps, self, lineage=lineage.of_request(request))
        if stores:
            end(steps, for_steps, state, traceback, stores=state in states.PROPAGATE_STATES)
            return
        # Its own result is ignored, but a sender may have stored that it or its steps wait.
        run = self._run_of(task_id, request)
        if run and run.role is Role.SUPERVISOR:
            run.leave_no_record(run.read_head())
        are_recorded = bool(run and deliveries.RECORDED in run.delivery.flags)
        for step in steps:
            is_stored = are_recorded and not stores_no_result(self.app, step)
            end([step], for_steps, state, traceback, stores=is_stored)

    def rb_end_unknown(self, request: Any, error: Exception) -> None:
        """Fail a task that this worker lacks, and what waits for it. Celery stores only its id."""
        self.mark_as_failure(request.id, error, request=request, call_errbacks=False)

    def rb_is_awaited(self, request: Any) -> bool:
        """Return whether a task's chord still waits for its report."""
        if not (request.chord and self._has_groups):
            return False
        group = self.rb_chord(request.group).round(lineage.of_callback(request.chord).round)
        return bool(group.awaits(request.id))

    def rb_report_stored(self, request: Any) -> None:
        """Report to its chord for a task that has stored its own outcome and raised ``Ignore``."""
        with suppress(BackendError), translating:
            if self.rb_is_awaited(request):
                meta = self.get_task_meta(request.id, cache=False)
                self.on_chord_part_return(request, meta["status"], meta["result"])

    def rb_report_lost(self, request: Any) -> None:
        """Report to its chord for a task whose process has died, if its id has a SUCCESS.

        Celery 5.7 then reports nothing, even if that is from an earlier use of the id.
        """

        def report() -> None:
            if self._engine.counts_as_down():
                return
            with suppress(errors.BackendError):
                engine, task_id = self._engine.using(BRIEF), our_id(request.id)
                record = engine.read(task_id, "get_task_meta")
                if not (record and record.state == states.SUCCESS):
                    return
                outcome = states.FAILURE, WorkerLostError("its process died")
                delivery, keeps_runs = (
                    deliveries.delivery_of(request),
                    engine.store.traits.whole_records,
                )
                if not keeps_runs or (delivery and delivery.is_same_task(record)):
                    outcome = states.SUCCESS, engine.meta(task_id, record).result
                request.rb_has_reported = True
                self.on_chord_part_return(request, *outcome)

        self._off_the_main_loop(request, request.id, report)

    def _fail_chain(self, chain: Any, exc: Any, *args: Any, **keywords: Any) -> None:
        """Do nothing. Celery 5.7 calls this for a chord's error, which ends its steps below."""

    def _handle_group_chord_error(self, group_callback: Any, *args: Any, **keywords: Any) -> Any:
        """Fail the tasks of a callback that is a group, as Celery does from 5.6 on."""
        unsent = _Unsent(None, group_callback.freeze().results, app=self.app)
        group_callback.freeze = lambda: unsent
        try:
            return super()._handle_group_chord_error(group_callback, *args, **keywords)  # type: ignore[misc]
        finally:
            del group_callback.freeze

    def chord_error_from_stack(self, callback: Any, exc: Any = None) -> Any:
        """Fail a chord's callback, and with it all that the callback holds or is followed by."""
        is_own_failure = recipes.UNSENT_VALUES in callback.options
        values = callback.options.pop(recipes.UNSENT_VALUES, None)
        leave_errbacks_to_outer_chords(callback)
        if callback.subtask_type == "chain" and not callback.id:  # as on Celery 5.5
            for step in steps_of(callback.tasks[-1:]):
                callback.options["task_id"] = step.task_id
        steps, inherited = list(steps_of([callback])), lineage.of_callback(callback)
        if is_own_failure and steps:
            message = recipes.for_callback(self.app, self._setup, callback, values)
            steps[0] = steps[0]._replace(message=message)
        end = partial(end_steps, self, steps, lineage=inherited, if_pending=True)
        if self._is_cancelled(steps, inherited.workflow_at or 0):
            return end(TaskRevokedError(cancelling.AFTER_A_CANCELLED_STEP), states.REVOKED)
        token = _callbacks.set({step.task_id: step.request(inherited) for step in steps})
        try:
            with lineage.passing_on(inherited._replace(workflow_at=None)):
                failure = super().chord_error_from_stack(callback, exc)  # type: ignore[misc]
        finally:
            _callbacks.reset(token)
        error = exc or getattr(failure, "exception", None) or ChordError("the chord has failed")
        end(error, states.FAILURE)
        return failure

    def _is_cancelled(self, steps: list[Step], workflow_at: int) -> bool:
        """Return whether a callback has been cancelled, in each task that it would begin with."""
        first = {step.task_id for step in steps if step.task_id and not step.after}
        heads = {}
        if first and not self._engine.counts_as_down():
            with suppress(errors.BackendError):
                engine = self._engine.using(BRIEF)
                heads = engine.read_many(list(first), "get_many", heads=True, fresh=True)
        return len(heads) == len(first) > 0 and all(
            head.state == states.REVOKED and outlasts_failure(head, workflow_at)
            for head in heads.values()
        )
