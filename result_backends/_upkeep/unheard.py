"""Runs that have started or ended in an outage, and of which the store hears through others.

That news may come late, twice or out of order. So a start changes only the roster and the run's
message, an end leaves a mark in that message's place, and the task's own record waits for a sweep.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import (
    NOT_SENT,
    PENDING,
    READY_STATES,
    RETRY,
    Change,
    Record,
    last_write_time,
    time_to_live,
)
from result_backends._runs import messages
from result_backends._spool import entries
from result_backends._upkeep import sweeping
from result_backends._upkeep.roster import Member, Roster, RosterTask


def start_as_text(engine: Engine, start: Change | None) -> str:
    """Return a run's STARTED as a ``RosterTask`` holds it, with the store's time if known."""
    return b64encode(entries.dump(changes.timed_as_known(engine, start))).decode() if start else ""


def note_starts(
    roster: Roster, engine: Engine, member: Member, payloads: Mapping[int, bytes]
) -> bool:
    """Store that a worker lives, and list its new runs of one tenant, with their messages.

    Returns False if another has changed the roster at the same time.
    """
    if payloads:
        messages.keep_unless_known(engine, payloads, member.lease)
    tenants = {task.tenant for task in member.tasks}

    def without_ended(tasks: Sequence[RosterTask]) -> list[RosterTask]:
        unheard = [t.run_id for t in tasks if t.start is not None and t.tenant in tenants]
        ended = set(unheard) - messages.kept(engine, unheard)
        return [task for task in tasks if task.run_id not in ended]

    return roster.vouch_for(member, without_ended)


def note_ends(engine: Engine, ends: Sequence[tuple[str, int, bool]], lease: float) -> None:
    """Keep a sweep from doing again what these runs have done, or failing a task that goes on."""
    for task_id, run_id, has_outcome in ends:
        if not has_outcome:  # an outcome may yet be lost, and so keeps its lease
            sweeping.spare(engine, task_id, run_id)
    messages.end(engine, [run_id for _, run_id, _ in ends], lease)


def store_starts(engine: Engine, tasks: Iterable[RosterTask]) -> None:
    """Store STARTED for the runs that a dead worker could not, unless they had ended."""
    starts = {task.run_id: task.start for task in tasks if task.start}
    for run_id in messages.kept(engine, list(starts)):
        start = entries.load(b64decode(starts[run_id]))
        head, ttl = engine.read_head(start.record.task_id, "fail_stuck"), time_to_live(start.record)
        is_free = head is None or (_only_waits(head) and not _is_sent_since(head, start.record))
        if is_free and (ttl is None or ttl > 0):
            change = changes.late(engine, start.record, ttl, start.never)
            engine.write(changes.late_over(change, head), "fail_stuck")


def _only_waits(head: Record) -> bool:
    """Return whether a record shows no outcome, no other run's lease and no program's own state."""
    is_left_by_a_run = bool(head.run and head.worker and not head.run.holder)
    return head.state in (PENDING, RETRY) or (is_left_by_a_run and head.state not in READY_STATES)


def _is_sent_since(head: Record, start: Record) -> bool:
    """Return whether a record is of another sending of the id, which has written since a start."""
    is_another = head.run and start.run and head.run.series not in (start.run.series, NOT_SENT)
    return bool(is_another) and last_write_time(head) > last_write_time(start)
