"""Making the steps that failed only because of a task wait again, once that has been sent anew.

The operator does so just after sending it. If the task's worker still finds the failure, the
operator is slow or has been killed, and the worker does the same.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from result_backends._actions import reruns
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEF
from result_backends._model import FAILURE, Record, last_write_time
from result_backends._runs import queued
from result_backends._runs.sending_times import true_time
from result_backends.errors import BackendError
from result_backends.integrations.celery.runs import CeleryRun
from result_backends.integrations.celery.steps import Step, steps_after, steps_of


def has_gone_on(engine: Engine, request: Any, sent_at: int) -> bool:
    """Return whether a worker has begun the next step of a task's chain, or any after that."""
    task_ids = [step.task_id for step in steps_after(request) if step.task_id]
    heads = engine.read_many(list(dict.fromkeys(task_ids)), "get_many", heads=True, fresh=True)
    begun = [last_write_time(head) for head in heads.values() if head.worker]
    # A chain that is sent again has the records of its last time.
    return bool(begun) and max(begun) > true_time(engine, request.id, sent_at)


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


def resume(backend: Any, request: Any, failure_token: int) -> None:
    """Make all that follows a rerun wait again, unless its task is past that failure."""
    engine = backend.rb_setup.engine

    def is_still_failed() -> bool:
        head = engine.read_head(request.id, "retry")
        return bool(head and head.token == failure_token)

    wait_again(backend, list(steps_after(request)), members_in(request), is_still_failed)


def wait_again(
    backend: Any, steps: Sequence[Step], members: Sequence[Step], is_due: Callable[[], bool]
) -> None:
    """Turn these steps' failures into PENDING, and tell the members' chords to expect them.

    ``is_due`` is asked once the steps have been read, and says that none has failed anew.
    """
    engine = backend.rb_setup.engine
    task_ids = list(dict.fromkeys(step.task_id for step in steps if step.task_id))
    heads = engine.read_many(task_ids, "retry", heads=True, fresh=True) if task_ids else {}
    if not ((heads or members) and is_due()):
        return
    failed = [head for head in heads.values() if head.state == FAILURE and not head.worker]
    if failed:
        in_chord = {step.task_id for step in steps if step.in_chord}
        again = [queued.unsent_again(engine, head, head.task_id in in_chord) for head in failed]
        engine.write_many(again, "retry")
    for step in members:
        backend.rb_chord(step.membership["group_id"]).expect_again(step)


def begin_rerun(backend: Any, run: CeleryRun, head: Record | None) -> bool:
    """Finish what the operator has left undone. Return False if this message is a duplicate.

    In an outage the task runs all the same.
    """
    engine, token = run.engine.using(BRIEF), run.delivery.rerun_of
    if engine.counts_as_down():
        return True
    with suppress(BackendError):
        if head and head.token == token and (failure := engine.read_whole(head, "retry")):
            resume(backend, run.request, token)
            reruns.requeue(engine, failure)
        if not reruns.is_the_one(engine, run.task_id, token, run.delivery.sent_series):
            return False
        for step in members_in(run.request):
            backend.rb_chord(step.membership["group_id"]).report_earlier_failure(step)
    return True
