"""A result backend for Taskiq."""

from __future__ import annotations

import asyncio
import copy
import json
from collections.abc import Awaitable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack

from result_backends._engine.facts import RunExtra, this_process
from result_backends._model import FAILURE, PENDING, RETRY, REVOKED, STARTED
from result_backends._running import current
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, with_engine
from result_backends.errors import BackendGetMetaError, DecodeError, EncodeError, missing_driver
from result_backends.integrations._backends import (
    Recorder,
    WorkerRecorder,
    error_of,
    open_backend,
    refuse_foreign_options,
    unless_down,
    writing_with,
)
from result_backends.integrations._runs import (
    WorkerRun,
    check_heartbeat,
    tags_in,
    warn_of_idle_heartbeat,
)
from result_backends.meta import Duration, TaskMeta, parts_of
from result_backends.settings import OpenOptions

try:
    from taskiq import AsyncResultBackend, TaskiqMessage, TaskiqMiddleware, TaskiqResult
    from taskiq.abc.serializer import TaskiqSerializer
    from taskiq.depends.progress_tracker import TaskProgress, TaskState
    from taskiq.exceptions import NoResultError, ResultGetError

    from result_backends.integrations import _taskiq_values
except ModuleNotFoundError as exc:
    raise missing_driver("taskiq", "taskiq") from exc

__all__ = ["TaskiqBackend", "TrackStarted"]

T = TypeVar("T")

#: Keywords of taskiq-redis's backends, and what takes their place.
_STOCK_OPTIONS = {
    "redis_url": "pass the URL first",
    "result_ex_time": "use expires",
    "result_px_time": "use expires, in seconds",
    "prefix_str": "use namespace",
    "max_connection_pool_size": "add ?max_connections= to the URL",
}


class TaskiqBackend(AsyncResultBackend[T]):
    """Keeps each task's progress and outcome in one record. Pass it to ``with_result_backend``.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend. ``serializer``
    may also be one of Taskiq's. With ``keep_results=False`` a result is deleted once it is read.
    With a ``heartbeat`` and ``TrackStarted``, ``fail_stuck()`` finds a dead worker's tasks.
    """

    def __init__(
        self,
        url: str | Backend | AsyncBackend | None = None,
        *,
        keep_results: bool = True,
        heartbeat: Duration | None = None,
        **settings: Unpack[OpenOptions],
    ) -> None:
        refuse_foreign_options(settings, _STOCK_OPTIONS)
        theirs: Any = settings.get("serializer")
        if isinstance(theirs, TaskiqSerializer):
            del settings["serializer"]
        backend = open_backend(url, settings)
        #: In seconds, or None.
        self.heartbeat = check_heartbeat(backend, heartbeat)
        self._may_warn = heartbeat is not None
        self._owns_backend = not isinstance(url, Backend | AsyncBackend)
        self._keep_results = keep_results
        #: Whether the last task had no record before its result, so that the next may have none.
        self._last_was_new = False
        engine, codec = backend.rb_engine, backend.settings.codec()
        codec.extend(_taskiq_values.as_data)
        codec.substitute("json", _taskiq_values.dump_json, json.loads)
        writer = with_engine(backend, engine.using(codec=codec))
        if isinstance(theirs, TaskiqSerializer):
            dumps = partial(_taskiq_values.dump_with, theirs)
            writer = writing_with(writer, "taskiq", dumps, theirs.loadb)
        if self._owns_backend:
            engine.codec = writer.rb_engine.codec
        #: The store underneath, for waiting, listings, health and the rest.
        self.backend = AsyncBackend(backend)
        self._writer = AsyncBackend(writer)
        # A schedule may give every run the same id, and each run's result replaces the last.
        unguarded = copy.copy(writer.rb_engine)
        kept = unguarded.settings.final_states & {REVOKED}
        unguarded.settings = replace(unguarded.settings, final_states=kept)
        self._overwriter = AsyncBackend(with_engine(backend, unguarded))

    async def shutdown(self) -> None:
        """Close the backend, unless it was passed in open."""
        if self._owns_backend:
            await self.backend.close()

    async def set_result(self, task_id: str, result: TaskiqResult[T]) -> None:
        """Record the outcome. A value that cannot be stored becomes a FAILURE."""
        extra: dict[str, Any] = {"execution_time": result.execution_time, "labels": result.labels}
        if self._may_warn and current.get() is None:
            self._may_warn = False
            warn_of_idle_heartbeat("Taskiq")
        if result.labels or result.is_err or current.get():  # otherwise it is not worth its cost
            extra = _with_facts(extra, result.labels)
        if result.is_err and result.return_value is not None:
            extra["return_value"] = result.return_value
        if result.log is not None:
            extra["log"] = result.log
        if self._last_was_new and await self._store_if_new(task_id, result, extra):
            return
        writer = self._overwriter if "schedule_id" in result.labels else self._writer
        # Taskiq's users expect the last progress to outlive the task. It must not cost the outcome.
        if progress := await self._last_progress(task_id):
            extra["progress"] = progress
            with suppress(EncodeError):
                await _record(_RaisingRecorder(writer, task_id, extra=extra), result)
                return
            del extra["progress"]
        await _record(WorkerRecorder(writer, task_id, extra=extra), result)

    async def _last_progress(self, task_id: str) -> dict[str, Any] | None:
        with suppress(BackendGetMetaError, DecodeError):
            read = partial(self._writer.get_task_meta, task_id)
            meta: TaskMeta | None = await unless_down(self.backend, read)
            self._last_was_new = meta is not None and not meta.exists
            return None if meta is None else _progress(meta)
        return None

    async def _store_if_new(
        self, task_id: str, result: TaskiqResult[T], extra: dict[str, Any]
    ) -> bool | None:
        """One round trip, for a task that has stored neither its start nor any progress."""
        record = Recorder(self._writer, task_id, extra=extra, if_absent=True)
        return await unless_down(self.backend, partial(_record, record, result))

    async def is_result_ready(self, task_id: str) -> bool:
        """Whether the task has an outcome."""
        return (await self.backend.get_task_meta(task_id)).ready

    async def get_result(self, task_id: str, with_logs: bool = False) -> TaskiqResult[T]:
        """The task's outcome. Raises Taskiq's ``ResultGetError`` if it has none yet."""
        meta = await self._writer.get_task_meta(task_id)
        error = error_of(meta)
        if not meta.ready:
            raise ResultGetError from error
        result = TaskiqResult[Any](
            is_err=error is not None,
            return_value=_value_of(meta) if error is None else meta.extra.get("return_value"),
            error=None if meta.status == FAILURE and meta.result is None else error,
            execution_time=meta.extra.get("execution_time", 0.0),
            labels=meta.extra.get("labels", {}),
            log=meta.extra.get("log") if with_logs else None,
        )
        if not (self._keep_results or meta.status == REVOKED):  # a worker may have yet to skip it
            await self.backend.forget(task_id)
        return result

    async def set_progress(self, task_id: str, progress: TaskProgress[Any]) -> None:
        """Progress that calls itself SUCCESS or FAILURE is no result, and never replaces one."""
        state = progress.state.value if isinstance(progress.state, TaskState) else progress.state
        attempt = run.attempt if (run := current.get()) else None
        extra = RunExtra({"progress_state": state}, worker=this_process(), attempt=attempt)
        unfinished = PENDING, STARTED, RETRY
        record = WorkerRecorder(self._writer, task_id, extra=extra, if_state=unfinished)
        await record.progress(progress.meta, RETRY if state == RETRY else STARTED)

    async def get_progress(self, task_id: str) -> TaskProgress[Any] | None:
        """The last progress, also after the task has finished, or None."""
        progress = _progress(await self._writer.get_task_meta(task_id))
        if progress is None:
            return None
        state = TaskState.__members__.get(progress["state"], progress["state"])
        return TaskProgress(state=state, meta=progress["meta"])


class TrackStarted(TaskiqMiddleware):
    """Records STARTED and the task's name, of which Taskiq tells a result backend nothing.

    It skips a task that has been revoked, and gives a task ``current_task()``.
    """

    async def pre_execute(self, message: TaskiqMessage) -> TaskiqMessage:
        """Record the start. If the store is down, the task runs all the same."""
        results = self.broker.result_backend
        if not isinstance(results, TaskiqBackend):
            return message
        extra = _with_facts({}, message.labels)
        recurs = "schedule_id" in message.labels
        run = WorkerRun(results.backend, message.task_id, message.task_name, extra, recurs)
        if await run.is_revoked_at_start():
            return message.model_copy(update={"args": _Revoked(message.args)})
        await run.begin(results.heartbeat)
        if task := asyncio.current_task():  # in case Taskiq fails before the hooks below
            task.add_done_callback(lambda _: run.end(blocking=False))
        return message

    def post_execute(self, message: TaskiqMessage, result: TaskiqResult[Any]) -> None:
        """End a run that stores no result."""
        if isinstance(result.error, NoResultError):
            self.post_save(message, result)

    def post_save(self, message: TaskiqMessage, result: TaskiqResult[Any]) -> None:
        """End the run."""
        if isinstance(run := current.get(), WorkerRun) and run.task_id == message.task_id:
            run.end(blocking=False)


class _RaisingRecorder(WorkerRecorder):
    """Raises an ``EncodeError``, where the others record it as the task's failure."""

    async def _could_not_encode(self, error: EncodeError) -> bool:
        raise error


class _Revoked(list[Any]):
    """Arguments that cannot be passed, so that Taskiq never calls the function.

    Taskiq has no hook that skips a task. An error from a middleware would leave the message
    unacknowledged, to come back for ever.
    """

    def __iter__(self) -> Iterator[Any]:
        raise NoResultError


def _with_facts(extra: dict[str, Any], labels: dict[str, Any]) -> RunExtra:
    retries = str(labels.get("_retries", 0))
    attempt, queue = int(retries) + 1 if retries.isdecimal() else 1, labels.get("queue_name")
    return RunExtra(
        extra, tags=tags_in(labels), worker=this_process(), queue=queue, attempt=attempt
    )


def _record(record: Recorder, result: TaskiqResult[Any]) -> Awaitable[bool]:
    return record.failed(result.error) if result.is_err else record.succeeded(result.return_value)


def _value_of(meta: TaskMeta) -> Any:
    task_id, record, codec, _ = parts_of(meta)
    return record and codec.result_joined(task_id, record.payload, _taskiq_values.whole_or_error)


def _progress(meta: TaskMeta) -> dict[str, Any] | None:
    if "progress_state" in meta.extra:
        return {"state": meta.extra["progress_state"], "meta": meta.result}
    if meta.status == STARTED and meta.result is not None:  # from current_task().progress
        return {"state": STARTED, "meta": meta.result}
    return meta.extra.get("progress")
