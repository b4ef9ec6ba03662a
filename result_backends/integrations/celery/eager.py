"""Giving a task that is run eagerly a ``current_task()`` of its own, of which nothing is stored.

Inside a worker it would otherwise report its progress and take its steps as its caller.
"""

from __future__ import annotations

from typing import Any

from celery import signals, states

from result_backends._model import LONGEST_ID
from result_backends._runs.task import current_run, leave_current, make_current
from result_backends.integrations._runs import unrecorded_run
from result_backends.integrations.celery.writing import Writing


def _is_ours_and_eager(task: Any) -> bool:
    return bool(task.request.is_eager) and isinstance(task.backend, Writing)


def _id(task_id: object) -> str:
    return str(task_id)[:LONGEST_ID]


def _before(task_id: Any, task: Any, **_: Any) -> None:
    if _is_ours_and_eager(task):
        run = unrecorded_run(_id(task_id), task.request.retries + 1)
        run.step_scope = f"{task.name} {task.request.replaced_task_nesting or 0}"
        make_current(run)


def _after(task_id: Any, task: Any, state: str | None = None, **_: Any) -> None:
    if _is_ours_and_eager(task) and (run := current_run(_id(task_id))):
        leave_current(run)
        run.end()
        if state != states.RETRY and run.engine.read_head(run.task_id, "forget"):
            run.engine.delete_stored([run.task_id], "forget")


signals.task_prerun.connect(_before)
signals.task_postrun.connect(_after)
