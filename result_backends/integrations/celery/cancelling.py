"""Telling whether a stored REVOKED is meant for a delivery, or for an earlier use of its id."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from celery.exceptions import Ignore

from result_backends._engine.changes import WAS_DELETED
from result_backends._engine.engine import Engine
from result_backends._model import NOT_SENT, REVOKED, Record, RunInfo, last_write_time, new_token
from result_backends._model.order import END_SEQ, has_ended_it
from result_backends._model.past import last_seq
from result_backends.errors import DecodeError
from result_backends.integrations.celery.deliveries import Delivery

AFTER_A_CANCELLED_STEP = "an earlier step was cancelled"
#: The key of ``extra`` that marks the outcome of a task which was cancelled and ran to its end.
TOO_LATE = "cancelled_too_late"


class Discarded(Ignore):  # type: ignore[misc]
    """Tells a worker's main process that a task was cancelled, and so was not run."""


def is_meant_for(
    engine: Engine, head: Record | None, delivery: Delivery, request: Any, is_tracked: bool
) -> bool:
    """Return whether this record cancels that delivery. Clocks are the last resort."""
    if head is None or head.state != REVOKED:
        return False
    if REVOKED in engine.settings.final_states:  # no outcome could replace it
        return True
    if _is_of_workflow(head, delivery.workflow_at):  # a redelivered step sends the next one twice
        return True
    if head.run and head.run.series == NOT_SENT:
        return not predates(head, delivery.workflow_at)
    if head.run is None and delivery.workflow_at != delivery.sent_at:  # a step, cancelled unseen
        has_pending = is_tracked and not request.ignore_result  # which replaces an older one
        return not (has_pending and predates(head, delivery.workflow_at))
    if head.run and head.run.series in (delivery.series, delivery.sent_series):
        return True
    if has_ended_it(head) and not delivery.is_redelivery:  # another sending has ended in it
        return False
    # A replacement is sent later than the task whose id it bears.
    return bool(request.replaced_task_nesting) or delivery.sent_at <= last_write_time(head)


def _is_of_workflow(record: Record, workflow_at: int) -> bool:
    """Return whether a step's record has followed the PENDING of that very sending."""
    is_own = record.run and record.run.id == workflow_at
    return bool(is_own) or last_seq(workflow_at, record.past) >= 0


def predates(cancellation: Record, workflow_at: int) -> bool:
    """Return whether a step was cancelled before its workflow was sent."""
    if _is_of_workflow(cancellation, workflow_at):
        return False
    # One that came before any PENDING may be its sender's, whose clock the store had yet to check.
    own_time = 0 if cancellation.run else cancellation.updated_at
    return max(own_time, last_write_time(cancellation)) < workflow_at


def run_of_unsent(workflow_at: int) -> RunInfo:
    """Return the run for a step's REVOKED, which is to hold for that sending and for no later."""
    if workflow_at:
        return RunInfo(workflow_at, NOT_SENT, 0, END_SEQ)
    return RunInfo(new_token(), new_token(), 0, END_SEQ)


def is_of_a_sending(cancellation: Record) -> bool:
    """Return whether one sending of a step was cancelled, and not whichever comes next."""
    return bool(cancellation.run and cancellation.run.series != NOT_SENT)


def reason_in(engine: Engine, cancellation: Record) -> str:
    with suppress(DecodeError):
        return str(engine.codec.result(cancellation.task_id, cancellation.payload) or "revoked")
    return "revoked"


def is_deletion(engine: Engine, cancellation: Record) -> bool:
    """Return whether an operator has deleted the task, so that nothing more of it may be stored."""
    return cancellation.name is None and reason_in(engine, cancellation) == WAS_DELETED
