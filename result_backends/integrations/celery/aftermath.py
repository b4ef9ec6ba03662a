"""Doing in a dead worker's place what follows its task: the chain, the chord, the errbacks."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError, WorkerLostError

from result_backends._engine.engine import Engine
from result_backends._journal.thinning import Thinning
from result_backends._model import Record
from result_backends._model.order import has_ended_it
from result_backends._runs import messages
from result_backends._runs.leases import USUAL_LEASE
from result_backends.errors import DecodeError, TaskStuck
from result_backends.integrations.celery import cancelling, lineage
from result_backends.integrations.celery.resuming import has_gone_on
from result_backends.integrations.celery.steps import end_steps, steps_after


def after_sweep(backend: Any, task_ids: Iterable[str]) -> None:
    """See to what follows each of these tasks, which a sweep has just failed."""
    engine = backend.rb_setup.engine
    for task_id, record in engine.read_many(list(task_ids), "fail_stuck", fresh=True).items():
        if record.provisional:
            see_to(backend, task_id, record.run.id if record.run else 0, record)


def see_to(backend: Any, task_id: str, run_id: int, record: Record | None) -> bool:
    """See to what follows a dead run, given its task's record unless that is another run's.

    Returns False if someone else is at it.
    """
    setup = backend.rb_setup
    engine = setup.engine
    if record and setup.keeps_updates:
        engine.service(Thinning).get().add(task_id)
    if (message := messages.read(engine, run_id)) is None:
        if record and record.provisional:
            _fail_its_chord(backend, record)
        return True
    if not messages.take(engine, run_id):
        return False
    arguments = {name: message.extra.get(name) for name in ("args", "kwargs")}
    request = Context(message.then, id=task_id, delivery_info={}, **arguments)
    is_lost = record.provisional if record else request.ignore_result
    if has_gone_on(engine, request, request.sent_at or 0):
        pass  # it had ended, and only its outcome is lost
    elif is_lost:
        error = _error_of(backend, record)
        _end_chain(backend, request, error, states.FAILURE)
        stores = not record and (request.stores_errors or engine.read_head(task_id, "fail_stuck"))
        backend.mark_as_failure(task_id, error, request=request, store_result=bool(stores))
    elif record and record.state == states.REVOKED and not has_ended_it(record):
        reason = cancelling.reason_in(engine, record)
        error = TaskRevokedError(cancelling.AFTER_A_CANCELLED_STEP)
        _end_chain(backend, request, error, states.REVOKED)
        backend.mark_as_revoked(task_id, reason, request=request, store_result=False)
    elif record and backend.rb_is_awaited(request):
        lost = WorkerLostError("its worker died before it had reported")
        backend.on_chord_part_return(request, states.FAILURE, lost)
    messages.end(engine, [run_id], setup.lease or USUAL_LEASE)
    return True


def goes_by_its_record(engine: Engine, run_id: int) -> bool:
    """Return whether a dead run's message must wait for a record that shows the run."""
    message = messages.read(engine, run_id)
    return bool(message and not message.then["ignore_result"])


def _end_chain(backend: Any, request: Any, error: BaseException, state: str) -> None:
    """End the later steps, which Celery's own call would not, since it stores nothing here."""
    steps, request.chain = steps_after(request), None
    end_steps(backend, steps, error, state, lineage=lineage.of_request(request))


def _error_of(backend: Any, record: Record | None) -> BaseException:
    with suppress(DecodeError):
        error = record and backend.rb_setup.engine.meta(record.task_id, record).result
        if isinstance(error, BaseException):
            return error
    return TaskStuck("its worker is lost")


def _fail_its_chord(backend: Any, record: Record) -> None:
    """Report for a member that has no message, with the callback that its chord keeps."""
    with suppress(DecodeError):
        extra = backend.rb_setup.engine.meta(record.task_id, record).extra
        if extra.get("in_chord"):
            chord = backend.rb_chord(extra["group_id"])
            error, number = _error_of(backend, record), extra.get("chord_round", 0)
            chord.fail_member(record.task_id, error, number)
