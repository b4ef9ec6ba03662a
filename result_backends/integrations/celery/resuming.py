"""Making the steps that failed only because of a task wait again, once that has been sent anew.

The operator does so just after sending it. If the task's worker still finds the failure, the
operator is slow or has been killed, and the worker does the same.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from result_backends._actions import reruns
from result_backends._engine.engine import Engine
from result_backends._model import FAILURE, SUCCESS, Record, last_write_time
from result_backends._model.unsent import failed_unsent, is_first_wait
from result_backends._runs import queued
from result_backends._runs.sending_times import true_time
from result_backends.errors import BackendError
from result_backends.integrations.celery import sequels
from result_backends.integrations.celery.bodies import Body
from result_backends.integrations.celery.deliveries import Sent
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.integrations.celery.steps import Step, steps_after, steps_of
from result_backends.integrations.celery.translation import workflow_fields


def _heads(engine: Engine, steps: Iterable[Step]) -> Collection[Record]:
    task_ids = list(dict.fromkeys(step.task_id for step in steps if step.task_id))
    return (
        engine.read_many(task_ids, "get_many", heads=True, fresh=True).values() if task_ids else ()
    )


def has_gone_on(engine: Engine, request: Any, sent_at: int) -> bool:
    """Return whether a worker has begun the next step of a task's chain, or any after that."""
    begun = [last_write_time(head) for head in _heads(engine, steps_after(request)) if head.worker]
    # A chain that is sent again has the records of its last time.
    return bool(begun) and max(begun) > true_time(engine, request.id, sent_at)


def first_left_behind(engine: Engine, request: Any) -> str | None:
    """Return the id of a task that a chain's next step begins with, and that has failed unsent."""
    heads = _heads(engine, (step for step in steps_of(request.chain[-1:]) if not step.after))
    return next((head.task_id for head in heads if failed_unsent(head)), None)


def members_in(request: Any) -> list[Step]:
    """Return the task or the later steps that are members of a chord which has begun."""
    own = {"chord": request.chord, "group_id": request.group, "group_index": request.group_index}
    itself = Step({"task": request.task, "options": {"task_id": request.id}}, own)
    return [step for step in [itself, *steps_after(request)] if step.is_awaited]


def chords_above(members: Sequence[Step]) -> Iterator[tuple[str, Any]]:
    """Yield the id and the callback of each chord that waits for these, or for such a callback."""
    chords = {step.membership["group_id"]: step.membership["chord"] for step in members}
    for group_id, callback in chords.items():
        yield group_id, callback
        yield from chords_above([step for step in steps_of([callback]) if step.is_awaited])


def resume(backend: Any, request: Any, rerun: Sent) -> None:
    """Make all that follows a rerun wait again, unless its task is past that failure."""
    engine, request = backend.rb_setup.engine, copy.copy(request)

    def is_still_failed() -> bool:
        head = engine.read_head(request.id, "retry")
        return bool(head and head.token == rerun.rerun_of)

    if rerun.follows and (places := sequels.places_in(request)):
        if not is_still_failed():
            return
        sequels.leave_out(request, sequels.take_over(engine, rerun.follows, places))
    wait_again(
        backend, list(steps_after(request)), members_in(request), is_still_failed, request.id
    )


def wait_again(
    backend: Any,
    steps: Sequence[Step],
    members: Sequence[Step],
    is_due: Callable[[], bool],
    rerun_id: str = "",
) -> None:
    """Turn these steps' failures into PENDING, and tell the members' chords to expect them.

    ``is_due`` is asked once the steps have been read, and says that none has failed anew.
    The steps next to ``rerun_id`` are marked even if a plain sweep has left them PENDING.
    """
    engine = backend.rb_setup.engine
    heads = _heads(engine, steps)
    if not ((heads or members) and is_due()):
        return
    failed = [head for head in heads if head.state == FAILURE and not head.worker]
    failed += [head for head in heads if is_first_wait(head) and head.parent_id == rerun_id]
    if failed:
        by_id = {step.task_id: step for step in steps}
        again = [queued.unsent_again(engine, head, by_id[head.task_id].turn()) for head in failed]
        engine.write_many(again, "retry")
    for step in members:
        backend.rb_chord(step.membership["group_id"]).expect_again(step)


def may_begin(
    backend: Any, engine: Engine, run: CeleryRun, body: Body, head: Record | None
) -> bool:
    """Return False if a retry has left this message over. In an outage every task runs."""
    delivery = run.delivery
    if run.place.attempt > 1 or engine.counts_as_down():
        return True
    with suppress(BackendError):
        if delivery.rerun_of:
            return _begin_rerun(backend, engine, run, body, head)
        if not (head and is_first_wait(head)):
            sender_id = workflow_fields(run.task_id, None, run.request.parent_id).get("parent_id")
            return sequels.may_begin(engine, delivery.follows, sender_id)
    return True


def _begin_rerun(
    backend: Any, engine: Engine, run: CeleryRun, body: Body, head: Record | None
) -> bool:
    """Finish what the operator has left undone. Return False if this message is a duplicate."""
    delivery = run.delivery
    if head and head.token == delivery.rerun_of and (failure := engine.read_whole(head, "retry")):
        resume(backend, run.request, delivery.sent)
        reruns.requeue(engine, failure)
    if not reruns.is_the_one(engine, run.task_id, delivery.rerun_of, delivery.sent_series):
        return False
    places = set(sequels.of(run.request) if delivery.follows else ())
    if head and head.state == SUCCESS:  # the run that was taken for dead has ended since
        begun = places - sequels.void_among(engine, delivery.follows, places)
        if begun == places or not engine.codec.redacts:  # a next step needs the real value
            success = engine.meta(run.task_id, engine.read(run.task_id, "retry"))
            body.earlier_value = [success.result]
    else:
        begun = sequels.take_over(engine, delivery.follows, places)
    sequels.leave_out(run.request, begun)
    if sequels.CHAIN in begun:  # in case this run is retried in turn
        sequels.note_gone_on(engine, delivery.sent_series)
    for step in members_in(run.request):
        backend.rb_chord(step.membership["group_id"]).report_earlier_failure(step)
    return True
