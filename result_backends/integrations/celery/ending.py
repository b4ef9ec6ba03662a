"""What follows when a task fails or is revoked: its chord, the rest of its chain, its errbacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from celery import states
from celery.exceptions import ChordError, TaskRevokedError

from result_backends._engine.changes import WAS_DELETED
from result_backends._runs.run import Role
from result_backends.integrations.celery import cancelling, deliveries
from result_backends.integrations.celery.runs import run_for
from result_backends.integrations.celery.steps import end_steps, steps_of, stores_no_result
from result_backends.integrations.celery.writing import Writing


class Ending(Writing):
    """Holds the methods by which Celery ends a task. They end every step that cannot run now.

    Celery's own reach only some of those, and which ones depends on its version.
    """

    on_chord_part_return: Callable[..., None]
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
            self._end(task_id, exc, state, traceback, request, store_result, exc)
            if call_errbacks and request and request.errbacks:
                self._call_task_errbacks(request, exc, traceback)

        self._off_the_main_loop(request, task_id, fail)

    def mark_as_revoked(
        self,
        task_id: Any,
        reason: Any = "",
        request: Any = None,
        store_result: bool = True,
        state: str = states.REVOKED,
    ) -> None:
        error, for_steps = map(TaskRevokedError, (reason, cancelling.AFTER_A_CANCELLED_STEP))
        stores = store_result and reason != WAS_DELETED

        def revoke() -> None:
            self._end(task_id, error, state, None, request, stores, for_steps)

        self._off_the_main_loop(request, task_id, revoke)

    def _end(
        self,
        task_id: Any,
        error: Any,
        state: str,
        traceback: Any,
        request: Any,
        stores: bool,
        for_steps: Any,
    ) -> None:
        if stores:
            self.store_result(task_id, error, state, traceback=traceback, request=request)
        if not request:
            return
        if request.chord:
            self.on_chord_part_return(request, state, error)
        steps = list(steps_of(getattr(request, "chain", None)))
        if stores:
            is_stored = state in states.PROPAGATE_STATES
            end_steps(self, steps, for_steps, state, traceback, stores=is_stored)
            return
        # Its own result is ignored, but a sender may have stored that it or its steps wait.
        run = run_for(self._engine, self._setup, task_id, request)
        if run and run.role is Role.SUPERVISOR:
            run.leave_no_record(run.read_head())
        are_recorded = bool(run and deliveries.RECORDED in run.delivery.flags)
        for step in steps:
            is_stored = are_recorded and not stores_no_result(self.app, step)
            end_steps(self, [step], for_steps, state, traceback, stores=is_stored)

    def _fail_chain(self, chain: Any, exc: Any, *args: Any, **keywords: Any) -> None:
        """Do nothing. Celery 5.7 calls this for a chord's error, which ends its steps below."""

    def chord_error_from_stack(self, callback: Any, exc: Any = None) -> Any:
        """Fail a chord's callback, and with it all that the callback holds or is followed by."""
        failure = super().chord_error_from_stack(callback, exc)  # type: ignore[misc]
        error = exc or getattr(failure, "exception", None) or ChordError("the chord has failed")
        end_steps(self, steps_of([callback]), error, states.FAILURE, if_pending=True)
        return failure
