"""Calling a tracked function in a test, without a ``Tracker``."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from result_backends._model import TaskId
from result_backends._runs.callers import run_now
from result_backends._runs.run import Role, Run
from result_backends._runs.task import RunningTask, as_current
from result_backends.backend import Backend


class FakeTask(RunningTask):
    """Stands in for a running task under ``fake_task``, and keeps what it is given."""

    def __init__(self, backend: Backend, run: Run) -> None:
        super().__init__(run)
        self._backend = backend
        #: Each value that was given to ``progress`` or ``progress_async``, in order.
        self.reported: list[Any] = []

    @property
    def emitted(self) -> list[Any]:
        """Each item that ``emit`` or ``emit_async`` has added, in order."""
        return [entry.value for entry in self._backend.history(self.task_id)]

    def progress(self, value: Any) -> bool:
        """Note ``value`` in ``reported``, and store it. False once the task is revoked."""
        self.reported.append(value)
        return super().progress(value)

    async def progress_async(self, value: Any) -> bool:
        """Report progress as ``progress`` does, from a coroutine."""
        return self.progress(value)

    def revoke(self) -> None:
        """Cancel the task, so that it is ``cancelled`` and ``progress`` returns False."""
        self._run.standing.lose()
        self._backend.mark_as_revoked(self.task_id)

    @property
    def cancelled(self) -> bool:
        """Return whether ``revoke`` has been called."""
        return self._run.standing.is_lost


@contextmanager
def fake_task(task_id: TaskId = "test", *, attempt: int = 1) -> Iterator[FakeTask]:
    """Make ``current_task()`` work inside the block, as on that try of that task.

    Call your function directly, so its value and its errors reach the test as they are.
    """
    with Backend.from_url("memory://") as backend:
        run = Run(backend.rb_engine, task_id, Role.TRACKED, attempt=attempt)
        run_now(run.start())
        with as_current(run, task := FakeTask(backend, run)):
            yield task
