"""Knowing whether this process is a worker's, and replaying the spool while it lives."""

from __future__ import annotations

from functools import partial
from typing import Any

from celery import signals

from result_backends._runtime.threads import spawn
from result_backends.integrations.celery.config import open_spools
from result_backends.integrations.celery.internals import current_worker_task

#: The workers that this process runs, or is a child of.
_workers: list[Any] = []


def in_worker() -> bool:
    """Return whether this process is a worker, or a child of one."""
    if _workers:
        return True
    # A worker that the celery program did not start may have begun before this module loaded.
    task = current_worker_task()
    return task is not None and not task.request.is_eager


def has_hard_time_limit(task: Any) -> bool:
    """Return whether the message, the task or the worker sets a time to kill this process."""
    sent, _ = task.request.timelimit or (None, None)
    return bool(sent or task.time_limit or any(worker.time_limit for worker in _workers))


def on_worker_init(sender: Any, **_: Any) -> None:
    _workers.append(sender)


def _on_worker_ready(sender: Any, **_: Any) -> None:
    # A prefork pool's main process leaves it to the children, since threads and fork mix badly.
    if type(sender.pool).__module__ != "celery.concurrency.prefork":
        _on_process_init()


def _on_process_init(**_: Any) -> None:
    for worker in _workers[-1:]:
        # On a thread, because Celery kills a child that takes long to start.
        spawn("spool", partial(_start_replaying, worker.app))


def _start_replaying(app: Any) -> None:
    app.backend  # noqa: B018 (Celery opens it on first use)
    for spool in open_spools():
        spool.start()


def _on_process_shutdown(**_: Any) -> None:
    for spool in open_spools():
        spool.close()


def _on_worker_shutdown(sender: Any, **_: Any) -> None:
    _workers[:] = [worker for worker in _workers if worker.app is not sender.app]
    _on_process_shutdown()


signals.worker_init.connect(on_worker_init)
signals.worker_ready.connect(_on_worker_ready)
signals.worker_process_init.connect(_on_process_init)
signals.worker_process_shutdown.connect(_on_process_shutdown)
signals.worker_shutdown.connect(_on_worker_shutdown)
