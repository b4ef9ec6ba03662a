"""The option ``heartbeat``: a task holds a lease, and has ``current_task()``, while it runs."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from celery import signals
from celery.app import trace

from result_backends._runs.callers import run_now
from result_backends._runs.run import Run
from result_backends._runs.task import leave_current, make_current
from result_backends.integrations.celery.writing import Writing

#: The run of each request that is running.
_running: WeakKeyDictionary[Any, Run] = WeakKeyDictionary()


def _ignores_result(task: Any) -> bool:
    """Return whether the worker stores no result. Only later versions of Celery heed the sender."""
    effective = getattr(trace, "get_actual_ignore_result", None)
    return bool(effective(task, task.request) if effective else task.ignore_result)


def _before(task: Any, **_: Any) -> None:
    stores_result = isinstance(task.backend, Writing) and not _ignores_result(task)
    if stores_result and (run := task.backend.run_with_lease(task.request)):
        _running[task.request] = run
        make_current(run)
        run_now(run.begin())
        if not task.track_started:
            task.backend.store_start(task.request)


def _after(task: Any, **_: Any) -> None:
    if run := _running.pop(task.request, None):
        leave_current(run)
        run_now(run.end_now())


def connect() -> None:
    """Listen to this process's tasks. Each receiver costs every task some time."""
    signals.task_prerun.connect(_before)
    signals.task_postrun.connect(_after)
