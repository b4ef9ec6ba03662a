"""Deciding whether an outcome that has waited on disk may still replace what the store holds."""

from __future__ import annotations

import math
from typing import NamedTuple

from result_backends._engine.changes import TOMBSTONE_LIFETIME
from result_backends._engine.store import SAME_TIME, Skew
from result_backends._model import (
    ABORTED,
    CANCELLED_STATES,
    DELETED,
    FAILURE,
    NOT_SENT,
    PENDING,
    READY_STATES,
    RETRY,
    REVOKED,
    SUCCESS,
    UNREADABLE,
    Change,
    Record,
    first_write_time,
    last_write_time,
)
from result_backends._model.order import has_ended_it, is_supervisors
from result_backends._model.past import is_in_past, last_delete_time
from result_backends._model.unsent import outlasts_failure, workflow_time_of
from result_backends._runtime import clock

#: A record that is made within this many microseconds of a ``forget`` finds its tombstone, even if
#: the write is retried, and so shows the ``forget`` in its past.
_SHOWS_FORGET_FOR = TOMBSTONE_LIFETIME / 2 * 1e6
#: Stands for the clock of another machine, which has never compared it with the store's.
UNCHECKED = Skew(0, 2**56)


class Evidence(NamedTuple):
    """Holds what tells the order of a spooled outcome and a record, beside their own fields."""

    #: That of this machine, or ``UNCHECKED`` if that says nothing of the outcome's time.
    skew: Skew | None
    #: As in ``SpooledOutcome``.
    tried_for: int
    has_tombstones: bool
    #: Whether the machines' clocks decide where the store's cannot. An entry that is too late only
    #: by their word is doubtful.
    trusts_clocks: bool = True


def why_too_late(change: Change, head: Record | None, evidence: Evidence) -> str | None:
    """Return why a spooled outcome must not replace this record or tombstone, or None if it may."""
    if head is None or head.state == UNREADABLE:
        return None
    is_forgotten = head.state == DELETED
    if change.apply(head) is None:
        if is_forgotten:
            return "it was stored before, and the task has been forgotten"
        if is_in_past(change.record, head.past):
            return "it, or a later write of its task, was stored before and has been replaced"
        return f"the store holds a {head.state} that is final, or is a later write of that task"
    if head.state == REVOKED and _is_loss(change.record) and not has_ended_it(head):
        return "the task has been cancelled, and did not run to its end"
    if head.state == REVOKED and _would_undo(head, change.record):
        return "the step has been cancelled"
    if _are_of_one_sending(change.record, head):
        return None
    if evidence.skew is UNCHECKED and _is_unsent_step(head):
        return None
    # Only the store's clock can tell the rest. A time that has not come yet is not by that clock.
    behind, error = evidence.skew or (0, 0)
    made_at = change.record.made_at or change.record.updated_at + behind
    now = clock.now() + behind + _doubt(error)
    surely_after = made_at + _margin(change, head, evidence)
    if is_forgotten:
        is_later = surely_after < last_write_time(head) <= now
        return "the task has been forgotten since" if is_later else None
    is_recent = evidence.has_tombstones and last_write_time(head) < made_at + _SHOWS_FORGET_FOR
    if _was_cancelled_too_late(change, head) or (is_recent and _is_senders_note(change, head)):
        # Whatever its own clock said, a forget came before the record that has it in its past.
        is_later = surely_after < min(last_delete_time(head.past), first_write_time(head)) <= now
        return "the id has been forgotten and used anew since" if is_later else None
    # A run that has written since has an outcome of its own, so a trusted clock needs no margin.
    after = made_at if evidence.trusts_clocks or evidence.skew is None else surely_after
    since = after if head.started_at else surely_after
    has_newer_run = _has_run(head) and since < last_write_time(head)
    if (made_at if has_newer_run else surely_after) < first_write_time(head) <= now:
        return "the id has been used anew since"
    if after < _time_of_rerun(change, head) <= now:
        return f"the task has run again since, and is {head.state}"
    return None


def _margin(change: Change, head: Record, evidence: Evidence) -> float:
    """Return the microseconds by which another's write must follow the outcome, to count."""
    if evidence.skew is None:
        return math.inf
    margin = _doubt(evidence.skew.error)
    is_wrong = evidence.skew.behind or any(map(_was_corrected, (change.record, head)))
    if is_wrong or not evidence.trusts_clocks:
        return margin
    # Neither clock is known to be wrong, so whatever came after the outcome's call counts.
    return min(margin, 2 * SAME_TIME + evidence.tried_for)


def _doubt(error: int) -> int:
    """Return by how much two writers may disagree, if each misjudges the store's clock so much."""
    return 2 * (SAME_TIME + error)


def _was_corrected(record: Record) -> bool:
    return last_write_time(record) != record.updated_at


def _is_senders_note(change: Change, head: Record) -> bool:
    """Return whether the record only says that the task was sent, and the outcome is final.

    A sender may store that after its task has ended. The outcome would have refused it, had the
    store been up, so only a ``forget`` between the two makes it a new use of the id.
    """
    return not (_has_run(head) or head.run) and change.record.state in change.never


def _is_unsent_step(head: Record) -> bool:
    """Return whether a record only names a step of a workflow, under an id never forgotten."""
    is_step = head.state == PENDING and workflow_time_of(head)
    return bool(is_step) and last_delete_time(head.past) < 0


def _would_undo(cancellation: Record, record: Record) -> bool:
    """Return whether this is the FAILURE of an unsent step that is to stay cancelled."""
    workflow_at = workflow_time_of(record) if record.state == FAILURE else 0
    return bool(workflow_at) and outlasts_failure(cancellation, workflow_at)


def _is_loss(record: Record) -> bool:
    return record.state == FAILURE and is_supervisors(record)


def _has_run(record: Record) -> bool:
    return bool(record.started_at) or record.state in (RETRY, *READY_STATES)


def _are_of_one_sending(record: Record, head: Record) -> bool:
    run, stored = record.run, head.run
    return bool(run and stored and (run.id == stored.id or run.series == stored.series != NOT_SENT))


def _was_cancelled_too_late(change: Change, head: Record) -> bool:
    """Return whether a cancellation alone made the record, as when a caller gives up waiting."""
    is_only_write = head.token == head.first_token and head.run is None
    return is_only_write and head.state in CANCELLED_STATES and _is_final(change, SUCCESS)


def _time_of_rerun(change: Change, head: Record) -> int:
    """Return the time that shows another run of the task if it is later than the outcome, or 0."""
    if head.state in (PENDING, ABORTED) or _is_final(change, SUCCESS):
        return 0  # those are no run's, and a success leaves no need for another
    if _is_final(change, REVOKED) and head.started_at:  # it is meant for the task's retries too
        return last_write_time(head) - (head.updated_at - head.started_at)
    return last_write_time(head)


def _is_final(change: Change, state: str) -> bool:
    return change.record.state == state and state in change.never
