"""The writes for a step of a workflow that has not been sent, and which cancellation holds for it.

Their run has the series ``NOT_SENT``, and as its id the time at which the workflow was sent. That
tells one sending of a workflow from another with the same ids.
"""

from __future__ import annotations

from result_backends._model.order import SENDERS_SEQ
from result_backends._model.past import last_attempt, last_seq
from result_backends._model.record import NOT_SENT, Record, RunInfo, last_write_time, run_start
from result_backends._model.states import FAILURE, PENDING, SUCCESS

#: No write for an unsent step comes after this one. Those that end it are numbered by their time.
LAST_UNSENT_SEQ = 2**58


def run_of_step(workflow_at: int, seq: int) -> RunInfo:
    """Return the run for a write that belongs to that sending of the step's workflow."""
    return RunInfo(workflow_at, NOT_SENT, 0, seq)


def workflow_time_of(record: Record) -> int:
    """Return when an unsent step's workflow was sent, or 0 if the record is no such step's."""
    return record.run.id if record.run and record.run.series == NOT_SENT else 0


def never_ran(record: Record) -> bool:
    """Return whether a record is that of a later step which no worker has had."""
    return bool(record.run and record.run.series == NOT_SENT and not record.worker)


def failed_unsent(record: Record) -> bool:
    """Return whether a record is the failure of a step that never ran."""
    return record.state == FAILURE and never_ran(record)


def is_first_wait(record: Record) -> bool:
    """Return whether a step waits as its sender left it, so that nothing before it has failed."""
    is_senders = bool(record.run and record.run.seq == SENDERS_SEQ)
    return record.state == PENDING and never_ran(record) and is_senders


def was_planned(record: Record) -> bool:
    """Return whether a record shows that it was made for a step which had yet to be sent."""
    return bool(workflow_time_of(record)) or last_attempt(NOT_SENT, record.past) >= 0


def first_queued_at(record: Record, parent: Record | None) -> int | None:
    """Return when a task first entered its queue, or None if these records cannot tell.

    That is its creation, but a later step is created with its workflow and sent by its parent.
    """
    start, parents_start = record.started_at, parent and parent.started_at
    is_older = parents_start and record.created_at < parents_start <= (start or parents_start)
    if not (is_older or was_planned(record)):
        return record.created_at
    if parent is None or parent.state != SUCCESS:
        return None
    if start and start < (run_start(parent) or 0):  # the parent has run again since
        return None
    if (record.attempt or 1) > 1 and start == run_start(record):  # an operator has sent it
        return None
    return parent.updated_at


def is_of_workflow(record: Record, workflow_at: int) -> bool:
    """Return whether a step's record has followed the PENDING of that very sending."""
    is_own = record.run and record.run.id == workflow_at
    return bool(is_own) or last_seq(workflow_at, record.past) >= 0


def is_timed_before(cancellation: Record, workflow_at: int) -> bool:
    """Return whether, by the clocks, a step was cancelled before its workflow was sent."""
    # One that came before any PENDING may be its sender's, whose clock the store had yet to check.
    own_time = 0 if cancellation.run else cancellation.updated_at
    return max(own_time, last_write_time(cancellation)) < workflow_at


def outlasts_failure(cancellation: Record, workflow_at: int) -> bool:
    """Return whether a step stays REVOKED when an earlier one fails, which may yet go on."""
    if is_of_workflow(cancellation, workflow_at):
        return True
    is_of_a_delivery = cancellation.run and cancellation.run.series != NOT_SENT
    return not (is_of_a_delivery or is_timed_before(cancellation, workflow_at))
