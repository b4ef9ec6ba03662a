"""A result backend for Taskiq."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, Unpack

from result_backends._kit import WorkerRecorder, error_of, open_backend, unless_down
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, engine_of, with_engine
from result_backends.errors import BackendGetMetaError, DecodeError, missing_driver
from result_backends.meta import TaskMeta
from result_backends.records import PENDING, RETRY, STARTED
from result_backends.settings import OpenOptions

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

    def __init__(
        self, url: str | Backend | AsyncBackend | None = None, **settings: Unpack[OpenOptions]
    ) -> None:
        #: The store underneath, for waiting, listings, health and the rest.
        self.backend = AsyncBackend(open_backend(url, settings))
        self._owns_backend = not isinstance(url, Backend | AsyncBackend)
        backend = self.backend.sync
        engine, codec = engine_of(backend), backend.settings.codec()
        codec.extend(_as_data)
        if self._owns_backend:
            engine.codec = codec
        self._writer = AsyncBackend(with_engine(backend, engine.using(codec=codec)))

    async def shutdown(self) -> None:
        """Close the backend, unless it was passed in open."""
        if self._owns_backend:
            await self.backend.close()

    async def set_result(self, task_id: str, result: TaskiqResult[T]) -> None:
        """Record the outcome. A value that cannot be stored becomes a FAILURE."""
        extra: dict[str, Any] = {"execution_time": result.execution_time, "labels": result.labels}
        if result.log is not None:
            extra["log"] = result.log
        # Taskiq's users expect the last progress to outlive the task.
        with suppress(BackendGetMetaError, DecodeError):
            read = partial(self.backend.get_task_meta, task_id)
            meta: TaskMeta | None = await unless_down(self.backend, read)
            if meta is not None and (progress := _progress(meta)):
                extra["progress"] = progress
        record = WorkerRecorder(self._writer, task_id, extra=extra)
        if result.is_err:
            await record.failed(result.error)
        else:
            await record.succeeded(result.return_value)

    async def is_result_ready(self, task_id: str) -> bool:
        """Whether the task has an outcome."""
        return (await self.backend.get_task_meta(task_id)).ready

    async def get_result(self, task_id: str, with_logs: bool = False) -> TaskiqResult[T]:
        """The task's outcome. Raises Taskiq's ``ResultGetError`` if it has none yet."""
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
        extra, unfinished = {"progress_state": state}, (PENDING, STARTED, RETRY)
        record = WorkerRecorder(self._writer, task_id, extra=extra, if_state=unfinished)
        await record.progress(progress.meta, RETRY if state == RETRY else STARTED)

    async def get_progress(self, task_id: str) -> TaskProgress[Any] | None:
        """The last progress, also after the task has finished, or None."""
        progress = _progress(await self.backend.get_task_meta(task_id))
        if progress is None:
            return None
        state = TaskState.__members__.get(progress["state"], progress["state"])
        return TaskProgress(state=state, meta=progress["meta"])


class TrackStarted(TaskiqMiddleware):
    """Records STARTED and the task's name, of which Taskiq tells a result backend nothing."""

    async def pre_execute(self, message: TaskiqMessage) -> TaskiqMessage:
        """Record the start. If the store is down, the task runs all the same."""
        results = self.broker.result_backend
        if isinstance(results, TaskiqBackend):
            record = WorkerRecorder(results.backend, message.task_id, name=message.task_name)
            await record.progress()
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
