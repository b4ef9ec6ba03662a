"""Calling a tracked function in a test, without a ``Tracker``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from result_backends._model import TaskId
from result_backends._running import RunningTask, as_current
from result_backends.backend import Backend
from result_backends.tracking import Tracker


class FakeTask(RunningTask):
    """What ``current_task()`` returns under ``fake_task``."""

    def __init__(self, backend: Backend, task_id: TaskId, attempt: int) -> None:
        super().__init__(Tracker(backend), task_id, fake_task)
        self.attempt = attempt
        #: Each value that was given to ``progress`` or ``progress_async``, in order.
        self.reported: list[Any] = []
        backend.mark_as_started(task_id)

    @property
    def emitted(self) -> list[Any]:
        """Each item that ``emit`` or ``emit_async`` has added, in order."""
        return [entry.value for entry in self._backend.history(self.task_id)]

    def progress(self, value: Any) -> bool:
        """Note ``value`` in ``reported``, and store it. False once the task is revoked."""
        self.reported.append(value)
        return super().progress(value)

    async def progress_async(self, value: Any) -> bool:
        """``progress``, for a coroutine."""
        return self.progress(value)

    def revoke(self) -> None:
        """Cancel the task, so that it is ``cancelled`` and ``progress`` returns False."""
        self._hold.cancelled = True
        self._backend.mark_as_revoked(self.task_id)

    @property
    def cancelled(self) -> bool:
        """Whether ``revoke`` has been called."""
        return self._hold.cancelled


@contextmanager
def fake_task(task_id: TaskId = "test", *, attempt: int = 1) -> Iterator[FakeTask]:
    """Make ``current_task()`` work inside the block, as on that try of that task.

    Call your function directly, so its value and its errors reach the test as they are.
    """
    with Backend.from_url("memory://") as backend:
        task = FakeTask(backend, task_id, attempt)
        with as_current(task):
            yield task
