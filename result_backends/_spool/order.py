"""Deciding whether an outcome that has waited on disk may still replace what the store holds."""

from __future__ import annotations

import math

from result_backends._model import (
    CANCELLED_STATES,
    PENDING,
    READY_STATES,
    RETRY,
    REVOKED,
    SUCCESS,
    UNREADABLE,
    Change,
    Record,
    run_start,
)
from result_backends._runtime import clock

#: Microseconds by which a time may lie in the future before its clock counts as wrong.
_USUAL_SKEW = 1_000_000
#: A write whose clock is behind a record's moves ``updated_at`` on by one microsecond. So one
#: that is this close to ``created_at`` may only repeat the creator's clock.
_NUDGES = 1_000


def why_too_late(change: Change, head: Record | None) -> str | None:
    """Return why a spooled outcome must not replace this record, or None if it may."""
    if head is None or head.state == UNREADABLE:
        return None
    if change.apply(head) is None:
        return f"the store holds a {head.state} that is final, or is a later write of that task"
    if _are_of_one_sending(change.record, head) or _was_cancelled_too_late(change, head):
        return None
    # Only the writers' clocks can tell the rest.
    written_at, believed_until = change.record.updated_at, _believed_until(change, head)
    if written_at < min(head.created_at, head.started_at or math.inf) <= believed_until:
        return f"by the writers' clocks, the record ({head.state}) was created after it"
    if any(written_at < moment <= believed_until for moment in _signs_of_a_rerun(change, head)):
        return f"by the writers' clocks, the task has run again since, and is {head.state}"
    return None


def _are_of_one_sending(record: Record, head: Record) -> bool:
    run, stored = record.run, head.run
    return bool(run and stored and (run.id == stored.id or run.series == stored.series))


def _was_cancelled_too_late(change: Change, head: Record) -> bool:
    """Return whether a cancellation alone made the record, as when a caller gives up waiting."""
    is_only_write = head.token == head.first_token and head.run is None
    return is_only_write and head.state in CANCELLED_STATES and _is_final(change, SUCCESS)


def _believed_until(change: Change, head: Record) -> float:
    """Return the latest of the record's times that may count against the outcome.

    A time that has not come yet is from a clock that is ahead, and so proves nothing. That must
    not cost a task its only outcome, but is no reason to replace another outcome, or a claim.
    """
    if _has_outcome(head):
        is_protected = not _is_final(change, SUCCESS)
    else:
        is_protected = bool(head.run and head.run.claimed) and change.record.state != REVOKED
    return math.inf if is_protected else clock.now() + _USUAL_SKEW


def _signs_of_a_rerun(change: Change, head: Record) -> list[int]:
    """Return the record's times that show another run of the task, if later than the outcome."""
    if head.state == PENDING or _is_final(change, SUCCESS):  # that leaves no need for another run
        return []
    if _is_final(change, REVOKED) and head.started_at:  # it is meant for the task's retries too
        return [head.started_at]
    signs = [run_start(head) or 0]
    ends_a_run = _has_outcome(head) or head.state == RETRY
    if ends_a_run and head.updated_at > head.created_at + _NUDGES:
        signs.append(head.updated_at)
    return signs


def _has_outcome(head: Record) -> bool:
    return head.state in READY_STATES and not head.provisional


def _is_final(change: Change, state: str) -> bool:
    return change.record.state == state and state in change.never
