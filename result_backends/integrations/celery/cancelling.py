"""Telling whether a stored REVOKED is meant for a delivery, or for an earlier use of its id."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from celery.exceptions import Ignore

from result_backends._engine.changes import WAS_DELETED
from result_backends._engine.engine import Engine
from result_backends._model import REVOKED, Record, RunInfo, last_write_time, new_token
from result_backends._model.order import END_SEQ, has_ended_it
from result_backends._model.unsent import (
    is_of_workflow,
    is_timed_before,
    run_of_step,
    workflow_time_of,
)
from result_backends._runs.sending_times import stores_time, true_time
from result_backends.errors import BackendError, DecodeError
from result_backends.integrations.celery.deliveries import Delivery

AFTER_A_CANCELLED_STEP = "an earlier step was cancelled"
#: The key of ``extra`` that marks the outcome of a task which was cancelled and ran to its end.
TOO_LATE = "cancelled_too_late"


class Discarded(Ignore):  # type: ignore[misc]
    """Tells a worker's main process that a task was cancelled, and so was not run."""


def is_meant_for(
    engine: Engine, head: Record, delivery: Delivery, request: Any, is_tracked: bool
) -> bool:
    """Return whether this REVOKED cancels that delivery. Clocks are the last resort."""
    if REVOKED in engine.settings.final_states:  # no outcome could replace it
        return True
    if is_of_workflow(head, delivery.workflow_at):  # a redelivered step sends the next one twice
        return True
    if workflow_time_of(head):
        return not is_timed_before(head, delivery.workflow_at)
    if head.run is None and delivery.workflow_at != delivery.sent_at:  # a step, cancelled unseen
        has_pending = is_tracked and not request.ignore_result  # which replaces an older one
        return not (has_pending and is_timed_before(head, delivery.workflow_at))
    if head.run and head.run.series in (delivery.series, delivery.sent_series):
        return True
    if has_ended_it(head) and not delivery.is_redelivery:  # another sending has ended in it
        return False
    if request.replaced_task_nesting:  # it is sent later than the task whose id it bears
        return True
    sent_at = delivery.sent_at
    with suppress(BackendError):
        sent_at = true_time(engine, head.task_id, sent_at)
    return sent_at <= last_write_time(head)


def awaits_a_sending(head: Record, delivery: Delivery) -> bool:
    """Return whether a REVOKED holds for a delivery only because neither shows which came first."""
    has_own_time = delivery.sent_at and delivery.sent_at == delivery.workflow_at
    return head.run is None and not has_own_time


def run_of_unsent(engine: Engine, task_id: str, state: str, workflow_at: int) -> RunInfo | None:
    """Return the run for a write that ends a step, for that sending and for no later."""
    if workflow_at:
        return run_of_step(workflow_at, stores_time(engine, task_id))
    return RunInfo(new_token(), new_token(), 0, END_SEQ) if state == REVOKED else None


def reason_in(engine: Engine, cancellation: Record) -> str:
    with suppress(DecodeError):
        return str(engine.codec.result(cancellation.task_id, cancellation.payload) or "revoked")
    return "revoked"


def is_deletion(engine: Engine, cancellation: Record) -> bool:
    """Return whether an operator has deleted the task, so that nothing more of it may be stored."""
    return cancellation.name is None and reason_in(engine, cancellation) == WAS_DELETED
