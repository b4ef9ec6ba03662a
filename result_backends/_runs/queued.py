"""Storing PENDING for the tasks that a process sends, without making it wait for the store."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEF
from result_backends._model import (
    DELETED,
    LONGEST_ID,
    PENDING,
    REVOKED,
    Change,
    Record,
    RunInfo,
    new_token,
)
from result_backends._model.order import END_SEQ, SENDERS_SEQ
from result_backends._model.unsent import run_of_step, workflow_time_of
from result_backends._runs.sending_times import Sending
from result_backends._runtime import clock
from result_backends._runtime.batching import MOST_WAITING, Batcher, Waiting
from result_backends._spool.hooks import is_suspended
from result_backends.errors import BackendError
from result_backends.events import logger

#: Seconds after which a write is dropped. Much later, no tombstone would be left to refuse it.
_TOO_OLD = changes.TOMBSTONE_LIFETIME / 2


def pending(
    engine: Engine,
    task_id: str,
    name: str | None,
    series: int,
    fields: Mapping[str, Any],
    *,
    anew: bool = False,
) -> Change:
    """Return the change that says that a task waits. Every write of its runs outranks this one.

    It is stored where there is no record, and with ``anew`` also over an earlier cancellation.
    """
    change = waiting(engine, task_id, name, RunInfo(new_token(), series, 0, SENDERS_SEQ), fields)
    return changes.also_over(change, REVOKED, change.record.updated_at) if anew else change


def unsent(
    engine: Engine, task_id: str, name: str, workflow_at: int, fields: Mapping[str, Any]
) -> Change:
    """Return the change that says that a step waits for those before it.

    It is stored where there is no record, or a cancellation from before its workflow was sent.
    """
    run = run_of_step(workflow_at or new_token(), SENDERS_SEQ)
    # No tombstone can tell whether it is from before or after this step.
    change = changes.sparing(waiting(engine, task_id, name, run, fields), DELETED)
    if not workflow_at:
        return change
    return changes.also_over(change, REVOKED, workflow_at - engine.clock_lag(task_id))


def unsent_again(engine: Engine, failure: Record, extra: Mapping[str, Any]) -> Change:
    """Return the change that makes a step wait again, which had failed without being sent."""
    seq = max(failure.run.seq if failure.run else 0, END_SEQ) + 1
    run = run_of_step(workflow_time_of(failure) or new_token(), seq)
    fields = {"root_id": failure.root_id, "extra": extra}
    change = waiting(engine, failure.task_id, failure.name, run, fields)
    return changes.if_unchanged(change._replace(only=None), failure)


def waiting(
    engine: Engine, task_id: str, name: str | None, run: RunInfo, fields: Mapping[str, Any]
) -> Change:
    """Return a PENDING with these optional fields. Any under ``extra`` are its extra."""
    terms, name = changes.Terms({**fields, "run": run}), name and name[:LONGEST_ID]
    extra = fields.get("extra")
    return changes.state(
        engine, task_id, None, PENDING, name=name, extra=extra, if_absent=True, terms=terms
    )


def never_sent(engine: Engine, task_id: str, name: str, state: str) -> Change:
    """Return the change that gives this state to a step which waits, and will never be sent."""
    terms = changes.Terms({"run": RunInfo(new_token(), new_token(), 0, END_SEQ)})
    change = changes.state(
        engine, task_id, None, state, name=name[:LONGEST_ID], if_state=PENDING, terms=terms
    )
    return changes.sparing(change, DELETED)


@dataclass(slots=True)
class _Item:
    change: Change | None
    sending: Sending | None


class Queued:
    """Sends one process's PENDING writes in batches. In an outage it keeps a bounded number."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._batcher = Batcher("pending", self._store)
        self._has_overflowed = False

    def add(self, change: Change | None, sending: Sending | None = None) -> None:
        """Have a change stored, or the time of a message checked, or both."""
        if is_suspended():  # a later write could reach another test's store
            self._store([Waiting(clock.monotonic(), _Item(change, None))])
        elif not (self._batcher.add(_Item(change, sending)) or self._has_overflowed) and change:
            self._has_overflowed = True
            logger.warning(
                "%d tasks wait to be stored as PENDING. Further ones get a record when they run.",
                MOST_WAITING,
            )

    def store_now(self, batch: list[Change]) -> None:
        """Store changes on this thread, or have them stored later if the store is down."""
        items = [Waiting(clock.monotonic(), _Item(change, None)) for change in batch]
        if self._engine.counts_as_down() or not self._store(items):
            for change in batch:
                self.add(change)

    def flush(self) -> None:
        """Store what waits now, on this thread, unless the store is down."""
        if not self._engine.counts_as_down():
            self._store([each for each in self._batcher.waiting() if each.item.change])

    def close(self) -> None:
        self._batcher.close()

    def _store(self, batch: list[Waiting[_Item]]) -> bool:
        engine, oldest = self._engine.using(BRIEF), clock.monotonic() - _TOO_OLD
        recent = [(since, item.change, item.sending) for since, item in batch if since > oldest]
        due = [
            change
            for since, change, _ in recent
            if change and not engine.forgotten.since(since, change.record.task_id)
        ]
        try:
            due += filter(None, (each.correction(engine) for _, _, each in recent if each))
            if due:
                engine.write_many(due, "store_pending")
        except BackendError:  # which has been logged
            return False
        for _, item in batch:
            item.change = item.sending = None
        self._has_overflowed &= len(self._batcher) > len(batch)
        return True
