"""What a worker's main process knows of a task that runs for long, and what it stores of it."""

from __future__ import annotations

import math
from base64 import b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from result_backends._engine import changes
from result_backends._engine.options import BRIEF
from result_backends._model import CANCELLED_STATES, PENDING, READY_STATES, STARTED, Change, Record
from result_backends._model.order import START_SEQ
from result_backends._model.unsent import is_of_workflow
from result_backends._runs import messages
from result_backends._upkeep.roster import RosterTask
from result_backends.codec.masking import PREVIOUS
from result_backends.errors import DecodeError, EncodeError
from result_backends.integrations.celery import recipes
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.integrations.celery.translation import is_background
from result_backends.integrations.celery.writing import Writing

if TYPE_CHECKING:
    from result_backends._spool.entries import EntryFile


@dataclass
class LongTask:
    """Holds one run that the monitor has seen, and how much of it the store and the broker know."""

    tenant: str
    task: Any
    #: Its message as it arrived.
    request: Any
    run: CeleryRun
    #: How many more times STARTED may be tried.
    tries: int
    #: When its message is next to be stored, by ``clock.monotonic``.
    message_due: float = -math.inf
    #: Whether the broker may have been told that it has begun.
    may_be_announced: bool = False
    #: Its start as a ``RosterTask`` holds that, once the broker surely has it.
    announced: str | None = None
    #: How often a working broker has refused its start.
    refusals: int = 0

    @property
    def is_firm(self) -> bool:
        """Whether a sweep is to fail it if its worker dies."""
        return self.run.delivery.holder > 0

    @property
    def has_stored_message(self) -> bool:
        return self.message_due > -math.inf

    @property
    def is_stored(self) -> bool:
        """Whether the store has all that such a sweep needs."""
        return self.has_stored_message and not self.tries

    def as_listed(self) -> RosterTask:
        """Return its entry in its worker's list, which must not undo what was announced."""
        start = None if self.is_stored else self.announced
        return RosterTask(self.tenant, self.run.task_id, self.run.id, start)

    def keeping(self, backend: Writing, lease: float, room: float = math.inf) -> Change | None:
        """Return the change that stores its message, with the arguments if there is room."""
        with backend.rb_setup.tenants.named(self.tenant):
            message = recipes.for_sweep(backend, self.task, self.request)
        return messages.keeping(self.run.engine, self.run.id, message, lease, room)


@dataclass(slots=True)
class EndedRun:
    """Stands for a long task whose end the store has yet to hear of. It holds no arguments."""

    tenant: str
    task_id: str
    run_id: int
    #: Whether its outcome was waiting in the spool, and its entries that the broker lacked.
    has_outcome: bool
    uncopied: list[EntryFile]
    may_be_announced: bool
    #: Whether the broker has been told all that it is to know of this.
    is_relayed: bool = False


T = TypeVar("T", LongTask, EndedRun)


def by_tenant(tasks: Iterable[T]) -> list[list[T]]:
    parts: dict[str, list[T]] = {}
    for each in tasks:
        parts.setdefault(each.tenant, []).append(each)
    return list(parts.values())


def start_over(run: CeleryRun, head: Record | None, is_first_try: bool = True) -> Change | None:
    """Return the change that stores STARTED over that record, or None if it has better news."""
    if head and head.run and head.run.id == run.id and head.run.seq:
        return None
    if head and head.state in CANCELLED_STATES | run.engine.settings.final_states:
        return None
    if head and _is_of_a_twin(run, head):
        return None
    if head and run.lease and not _gives_way(run, head):
        run.lease.repair_soon()
        return None
    for extra in _previous(run, head), None:
        with suppress(EncodeError):
            # Under Celery, programs count on a STARTED task's result being a dict.
            start = run.prepare(STARTED, {}, seq=START_SEQ, extra=extra)()
            # As with progress, only a worker that lives to try again writes over a tombstone.
            guard = changes.late_over if is_first_try else changes.if_unchanged
            return guard(start, head)._replace(durable=False)
    return None


def _is_of_a_twin(run: CeleryRun, head: Record) -> bool:
    """Return whether a retry has left two messages, of which the other has run.

    The child is then about to drop this one, and a slow store only makes it look long.
    """
    sent = run.delivery
    if not (head.run and head.worker) or head.run.series == sent.sent_series or sent.attempt > 1:
        return False
    if sent.is_redelivery or head.state == PENDING:
        return False
    if sent.rerun_of:
        return (head.attempt or 1) > sent.attempts_before
    return bool(sent.follows and sent.workflow_at) and is_of_workflow(head, sent.workflow_at)


def _gives_way(run: CeleryRun, head: Record) -> bool:
    """Return whether STARTED may replace a record. A state of the program's own stays."""
    is_of_a_run = bool(head.run and head.worker)
    return (
        is_of_a_run
        or head.state in (PENDING, *READY_STATES)
        or is_background(head, run.engine.codec)
    )


def _previous(run: CeleryRun, head: Record | None) -> dict[str, Any] | None:
    """Return the extra by which Celery goes on seeing the state that STARTED replaces."""
    if head is None or head.state in READY_STATES:
        return None
    engine = run.engine.using(BRIEF)
    with suppress(DecodeError):
        if record := engine.read_whole(head, "get_task_meta"):
            extra = engine.meta(run.task_id, record).extra
            if is_background(record, engine.codec):
                return extra or None
            if not (record.state == PENDING and recipes.KEY in extra):
                kept = extra if record.state == PENDING else {}
                return {**kept, PREVIOUS: [record.state, b64encode(record.payload).decode()]}
    return None
