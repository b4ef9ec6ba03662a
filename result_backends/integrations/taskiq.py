"""A result backend for Taskiq."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeVar

from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, WriteOptions
from result_backends.errors import BackendGetMetaError, DecodeError, missing_driver
from result_backends.integrations.adapting import error_of, open_backend
from result_backends.meta import TaskMeta
from result_backends.records import PENDING, RETRY, STARTED
from result_backends.tracking import best_effort, store_value_async

try:
    from pydantic_core import PydanticSerializationError, to_jsonable_python
    from taskiq import AsyncResultBackend, TaskiqMessage, TaskiqMiddleware, TaskiqResult
    from taskiq.depends.progress_tracker import TaskProgress, TaskState
    from taskiq.exceptions import ResultGetError
except ModuleNotFoundError as exc:
    raise missing_driver("taskiq", "taskiq") from exc

__all__ = ["TaskiqBackend", "TrackStarted"]

T = TypeVar("T")


class TaskiqBackend(AsyncResultBackend[T]):
    """Keeps each task's progress and outcome in one record. Pass it to ``with_result_backend``.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend.
    """

    def __init__(self, url: str | Backend | AsyncBackend | None = None, **settings: Any) -> None:
        #: The store underneath, for waiting, listings, health and the rest.
        self.backend = AsyncBackend(open_backend(url, settings))
        self.backend.sync._codec.extend(_as_data)
        self._owns_backend = not isinstance(url, Backend | AsyncBackend)

    async def shutdown(self) -> None:
        if self._owns_backend:
            await self.backend.close()

    async def set_result(self, task_id: str, result: TaskiqResult[T]) -> None:
        extra: dict[str, Any] = {"execution_time": result.execution_time, "labels": result.labels}
        if result.log is not None:
            extra["log"] = result.log
        # Taskiq's users expect the last progress to outlive the task.
        with suppress(BackendGetMetaError, DecodeError):
            if progress := _progress(await self.backend.get_task_meta(task_id)):
                extra["progress"] = progress
        options: WriteOptions = {"extra": extra}
        if result.is_err:
            await self.backend.mark_as_failure(task_id, result.error, **options)
        else:
            await store_value_async(self.backend, task_id, result.return_value, options)

    async def is_result_ready(self, task_id: str) -> bool:
        return (await self.backend.get_task_meta(task_id)).ready

    async def get_result(self, task_id: str, with_logs: bool = False) -> TaskiqResult[T]:
        meta = await self.backend.get_task_meta(task_id)
        error = error_of(meta)
        if not meta.ready:
            raise ResultGetError from error
        return TaskiqResult[Any](
            is_err=error is not None,
            return_value=meta.result if error is None else None,
            error=error,
            execution_time=meta.extra.get("execution_time", 0.0),
            labels=meta.extra.get("labels", {}),
            log=meta.extra.get("log") if with_logs else None,
        )

    async def set_progress(self, task_id: str, progress: TaskProgress[Any]) -> None:
        """Progress that calls itself SUCCESS or FAILURE is no result, and never replaces one."""
        state = progress.state.value if isinstance(progress.state, TaskState) else progress.state
        with best_effort():
            await self.backend.store_result(
                task_id,
                progress.meta,
                RETRY if state == RETRY else STARTED,
                extra={"progress_state": state},
                if_state=(PENDING, STARTED, RETRY),
            )

    async def get_progress(self, task_id: str) -> TaskProgress[Any] | None:
        progress = _progress(await self.backend.get_task_meta(task_id))
        if progress is None:
            return None
        state = TaskState.__members__.get(progress["state"], progress["state"])
        return TaskProgress(state=state, meta=progress["meta"])


class TrackStarted(TaskiqMiddleware):
    """Records STARTED and the task's name, of which Taskiq tells a result backend nothing."""

    async def pre_execute(self, message: TaskiqMessage) -> TaskiqMessage:
        results = self.broker.result_backend
        if isinstance(results, TaskiqBackend):
            with best_effort():
                await results.backend.mark_as_started(message.task_id, name=message.task_name)
        return message


def _progress(meta: TaskMeta) -> dict[str, Any] | None:
    if "progress_state" in meta.extra:
        return {"state": meta.extra["progress_state"], "meta": meta.result}
    return meta.extra.get("progress")


def _as_data(value: Any) -> Any:
    """Models and dataclasses, which Taskiq's client rebuilds from the task's return type."""
    try:
        return to_jsonable_python(value)
    except PydanticSerializationError as exc:
        raise TypeError from exc
