"""Deciding whether an outcome that has waited on disk may still replace what the store holds."""

from __future__ import annotations

import math

from result_backends._engine.store import SAME_TIME, Skew
from result_backends._model import (
    ABORTED,
    CANCELLED_STATES,
    DELETED,
    PENDING,
    REVOKED,
    SUCCESS,
    UNREADABLE,
    Change,
    Record,
    first_write_time,
    last_write_time,
)
from result_backends._runtime import clock


def why_too_late(change: Change, head: Record | None, skew: Skew | None) -> str | None:
    """Return why a spooled outcome must not replace this record or tombstone, or None if it may.

    ``skew`` is that of this machine, which made the outcome.
    """
    if head is None or head.state == UNREADABLE:
        return None
    is_forgotten = head.state == DELETED
    if change.apply(head) is None:
        if is_forgotten:
            return "it was stored before, and the task has been forgotten"
        return f"the store holds a {head.state} that is final, or is a later write of that task"
    if _are_of_one_sending(change.record, head) or _was_cancelled_too_late(change, head):
        return None
    # Only the store's clock can tell the rest. A time that has not come yet is not by that clock.
    behind, error = skew or (0, 0)
    made_at = change.record.made_at or change.record.updated_at + behind
    # Each of two writers may have misjudged it, and that must not cost a task its outcome.
    margin = 2 * (SAME_TIME + error)
    now, surely_after = clock.now() + behind + margin, made_at + margin if skew else math.inf
    if is_forgotten:
        is_later = surely_after < last_write_time(head) <= now
        return "the task has been forgotten since" if is_later else None
    # A run that has written since will have an outcome of its own, so it needs no margin.
    has_newer_run = head.started_at and made_at < last_write_time(head)
    if (made_at if has_newer_run else surely_after) < first_write_time(head) <= now:
        return "the id has been used anew since"
    if made_at < _time_of_rerun(change, head) <= now:
        return f"the task has run again since, and is {head.state}"
    return None


def _are_of_one_sending(record: Record, head: Record) -> bool:
    run, stored = record.run, head.run
    return bool(run and stored and (run.id == stored.id or run.series == stored.series))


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
