"""Celery's signals around a task, for the option ``heartbeat``."""

from __future__ import annotations

from typing import Any

from celery import signals

from result_backends.integrations.celery.writing import Writing


def _before(task: Any, **_: Any) -> None:
    if isinstance(task.backend, Writing):
        task.request.result_backends_run = task.backend.begin_run(task)


def _after(task: Any, **_: Any) -> None:
    if run := vars(task.request).pop("result_backends_run", None):
        run.end(blocking=True)


def connect() -> None:
    """Only on demand, since a receiver costs every task of the process some time."""
    signals.task_prerun.connect(_before)
    signals.task_postrun.connect(_after)
