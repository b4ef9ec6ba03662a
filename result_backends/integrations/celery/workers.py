"""Knowing whether this process is a worker's, and which."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from result_backends._model import digest
from result_backends._runs.leases import new_holder
from result_backends.integrations.celery.internals import current_worker_task


@dataclass(eq=False)
class Worker:
    """Stands for a worker that this process runs, or is a child of."""

    controller: Any
    #: Names its sign of life.
    holder: int = field(default_factory=new_holder)
    #: Whether its tasks run in other processes, and so cannot keep it from renewing their leases.
    has_children: bool = False
    #: What it runs in the background. Each has ``stop``.
    services: list[Any] = field(default_factory=list)
    is_shutting_down: bool = False

    @property
    def app(self) -> Any:
        return self.controller.app


workers: list[Worker] = []


def worker_of(controller: Any) -> Worker:
    """Return the worker with that controller, which from now on counts as this process's."""
    for worker in workers:
        if worker.controller is controller:
            return worker
    workers.append(worker := Worker(controller))
    return worker


def in_worker() -> bool:
    """Return whether this process is a worker, or a child of one."""
    if workers:
        return True
    # A worker that the celery program did not start may have begun before this module loaded.
    task = current_worker_task()
    return task is not None and not task.request.is_eager


def shortest_time_limit(task: Any, request: Any) -> float:
    """Return the least of the limits that the message, the task and the worker set, in seconds."""
    limits = [*(request.timelimit or ()), task.time_limit, task.soft_time_limit]
    for each in workers:
        limits += each.controller.time_limit, each.controller.soft_time_limit
    return min(map(float, filter(None, limits)), default=math.inf)


def has_hard_time_limit(task: Any) -> bool:
    """Return whether the message, the task or the worker sets a time to kill this process."""
    sent, _ = task.request.timelimit or (None, None)
    return bool(sent or task.time_limit or any(each.controller.time_limit for each in workers))


def app_mark(app: Any) -> str:
    """Return what tells an app from others with its store, which route their tasks otherwise."""
    return digest(f"{app.main}\n{app.conf.task_default_queue}")[:16]
