"""A result backend for Taskiq."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar, Unpack

from result_backends._engine import changes
from result_backends._engine.options import CallOptions
from result_backends._model import FAILURE, PENDING, RETRY, REVOKED, STARTED, SUCCESS, digest
from result_backends._model.order import Place
from result_backends._runs.callers import AWAITED, unless_down
from result_backends._runs.run import Role, Run, WriteTerms
from result_backends._runs.task import current_run, leave_current, make_current
from result_backends._runtime import clock
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, with_engine
from result_backends.codec.tracebacks import format_traceback
from result_backends.errors import BackendGetMetaError, DecodeError, EncodeError, missing_driver
from result_backends.integrations._backends import (
    error_of,
    journals_unasked,
    open_backend,
    refuse_foreign_options,
    writing_with,
)
from result_backends.integrations._messages import kept_arguments
from result_backends.integrations._runs import (
    check_heartbeat,
    check_tracking,
    lease_terms,
    note_sent,
    tags_in,
    until_safe,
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
#: The label that gives a retry its ``Place``. It names its task, since labels get passed on.
_PLACE = "rb_place"
#: The label that says when a task was sent.
_SENT = "rb_sent"

#: Gives the arguments of the task that this coroutine is running, if they may be stored.
_arguments: ContextVar[Callable[[], Any] | None] = ContextVar("arguments", default=None)


class TaskiqBackend(AsyncResultBackend[T]):
    """Keeps each task's progress and outcome in one record. Pass it to ``with_result_backend``.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend. ``serializer``
    may also be one of Taskiq's. With ``keep_results=False`` a result is deleted once it is read.
    With a ``heartbeat`` and ``TrackStarted``, ``fail_stuck()`` finds a dead worker's tasks.
    With ``tracking=False`` it stores no PENDING, no run time and no failure's arguments.
    """

    def __init__(
        self,
        url: str | Backend | AsyncBackend | None = None,
        *,
        keep_results: bool = True,
        heartbeat: Duration | None = None,
        tracking: bool = True,
        **settings: Unpack[OpenOptions],
    ) -> None:
        refuse_foreign_options(settings, _STOCK_OPTIONS)
        theirs: Any = settings.get("serializer")
        if isinstance(theirs, TaskiqSerializer):
            del settings["serializer"]
        backend = open_backend(url, settings)
        #: In seconds, or None.
        self.heartbeat = check_heartbeat(backend, heartbeat)
        self.tracking = check_tracking(backend, tracking)
        self._keeps_errors = journals_unasked(backend)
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

    async def shutdown(self) -> None:
        """Close the backend, unless it was passed in open."""
        if self._owns_backend:
            await self.backend.close()

    async def set_result(self, task_id: str, result: TaskiqResult[T]) -> None:
        """Record the outcome. A value that cannot be stored becomes a FAILURE."""
        if run := await self._store(task_id, result):
            await until_safe(run)  # Taskiq acknowledges next, if its broker does that at all

    async def _store(self, task_id: str, result: TaskiqResult[T]) -> Run | None:
        """Store an outcome, and return the run that did, if it took one."""
        labels = {k: label for k, label in result.labels.items() if k not in (_PLACE, _SENT)}
        extra: dict[str, Any] = {"execution_time": result.execution_time, "labels": labels}
        if result.is_err and result.return_value is not None:
            extra["return_value"] = result.return_value
        if result.log is not None:
            extra["log"] = result.log
        if (run := current_run(task_id)) is None:
            if self._may_warn:
                self._may_warn = False
                warn_of_idle_heartbeat("Taskiq")
            began = clock.now() - round(result.execution_time * 1e6)
            times = {"created_at": began, "run_started_at": began} if self.tracking else {}
            is_bare = self._last_was_new and not (labels or result.is_err)
            if is_bare and await self._store_bare(task_id, result.return_value, extra, times):
                return None
            run = self.new_run(task_id, labels, times=times)
        terms: WriteTerms = {"extra": extra}
        if result.is_err:
            arguments = _arguments.get() if current_run(task_id) else None
            terms |= {"message": arguments and arguments(), "history": self._keeps_errors or None}
        state, value = (FAILURE, result.error) if result.is_err else (SUCCESS, result.return_value)
        # That takes one round trip, for a task that has stored neither its start nor any progress.
        if self._last_was_new and await run.finish(
            state, value, AWAITED, **(terms | {"if_absent": True})
        ):
            return run
        never = run.engine.settings.final_states
        if "schedule_id" in labels:  # each run of a schedule replaces the result of the last
            never &= {REVOKED}
        terms["never"] = never
        # Taskiq's users expect the last progress to outlive the task. It must not cost the outcome.
        if progress := await self._last_progress(task_id):
            traceback = format_traceback(value, None) if result.is_err else None
            with suppress(EncodeError):
                more = terms | {"extra": {**extra, "progress": progress}}
                await run.write(state, value, traceback, caller=AWAITED, **more)
                return run
        await run.finish(state, value, AWAITED, **terms)
        return run

    async def _store_bare(
        self, task_id: str, value: Any, extra: dict[str, Any], times: dict[str, int]
    ) -> bool:
        """Store a success where there is no record. A run would make that a third slower."""
        engine = self._writer.sync.rb_engine
        build = partial(
            changes.state,
            engine,
            task_id,
            value,
            SUCCESS,
            extra=extra,
            if_absent=True,
            terms=changes.Terms(times),
        )

        async def write(options: CallOptions) -> bool:
            return bool(await AWAITED.write(engine, task_id, build, False, options))

        with suppress(EncodeError):
            stored: bool | None = await unless_down(engine, write)
            if stored:
                return True
        self._last_was_new = False
        return False

    def new_run(
        self,
        task_id: str,
        labels: dict[str, Any],
        name: str | None = None,
        lease: dict[str, Any] | None = None,
        times: dict[str, int] | None = None,
    ) -> Run:
        """Return a run for a task with these labels. It is for this module's own use."""
        sent = str(labels.get(_SENT)).removeprefix(_owner(task_id))
        if self.tracking and sent.isdecimal() and len(sent) < 18:
            times = {**(times or {}), "created_at": int(sent)}
        retries = str(labels.get("_retries", 0))
        return Run(
            self._writer.sync.rb_engine,
            task_id,
            Role.WORKER,
            name=name,
            place=Place.from_text(str(labels.get(_PLACE)).removeprefix(_owner(task_id))),
            attempt=int(retries) + 1 if retries.isdecimal() else 1,
            shares_id="schedule_id" in labels,
            fields={"tags": tags_in(labels), "queue": labels.get("queue_name"), **(times or {})},
            **(lease or {}),
        )

    async def _last_progress(self, task_id: str) -> dict[str, Any] | None:
        engine = self._writer.sync.rb_engine

        async def read(options: CallOptions) -> TaskMeta:
            return engine.meta(task_id, await AWAITED.read(engine, task_id, options))

        with suppress(BackendGetMetaError, DecodeError):
            meta: TaskMeta | None = await unless_down(engine, read)
            self._last_was_new = meta is not None and not meta.exists
            return None if meta is None else _progress(meta)
        return None

    async def is_result_ready(self, task_id: str) -> bool:
        """Return whether the task has an outcome."""
        return (await self.backend.get_task_meta(task_id)).ready

    async def get_result(self, task_id: str, with_logs: bool = False) -> TaskiqResult[T]:
        """Return the task's outcome. Raises Taskiq's ``ResultGetError`` if it has none yet."""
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
        """Store progress. Even if it calls itself SUCCESS, it is no result and replaces none."""
        state = progress.state.value if isinstance(progress.state, TaskState) else progress.state
        run = current_run(task_id) or self.new_run(task_id, {})
        await run.progress(
            progress.meta,
            RETRY if state == RETRY else STARTED,
            AWAITED,
            extra={"progress_state": state},
            if_state=(PENDING, STARTED, RETRY),
        )

    async def get_progress(self, task_id: str) -> TaskProgress[Any] | None:
        """Return the last progress, also after the task has finished, or None."""
        progress = _progress(await self._writer.get_task_meta(task_id))
        if progress is None:
            return None
        state = TaskState.__members__.get(progress["state"], progress["state"])
        return TaskProgress(state=state, meta=progress["meta"])


class TrackStarted(TaskiqMiddleware):
    """Records PENDING, STARTED and the task's name, of which Taskiq tells a result backend nothing.

    It skips a task that has been revoked, and gives a task ``current_task()``.
    """

    def pre_send(self, message: TaskiqMessage) -> TaskiqMessage:
        """Give a message its place and its time, unless it is a retry, which has both."""
        results, labels, owner = self.broker.result_backend, message.labels, _owner(message.task_id)
        is_retry = current_run(message.task_id) and str(labels.get(_PLACE)).startswith(owner)
        if isinstance(results, TaskiqBackend) and results.tracking and not is_retry:
            labels[_PLACE] = owner + Place.first().to_text()
            labels[_SENT] = f"{owner}{clock.now()}"
        return message

    def post_send(self, message: TaskiqMessage) -> None:
        """Have PENDING stored in the background."""
        results, task_id = self.broker.result_backend, message.task_id
        if isinstance(results, TaskiqBackend) and results.tracking and not current_run(task_id):
            engine, labels = results.backend.sync.rb_engine, message.labels
            place = Place.from_text(str(labels.get(_PLACE)).removeprefix(_owner(task_id)))
            fields = {"tags": tags_in(labels), "queue": labels.get("queue_name")}
            fields["extra"] = {"countdown": str(labels["delay"])} if labels.get("delay") else None
            note_sent(engine, task_id, message.task_name, place.series, fields, _delay_in(labels))

    async def pre_execute(self, message: TaskiqMessage) -> TaskiqMessage:
        """Record the start. If the store is down, the task runs all the same."""
        results = self.broker.result_backend
        if not isinstance(results, TaskiqBackend):
            return message
        run = results.new_run(
            message.task_id,
            message.labels,
            message.task_name,
            lease_terms(results.heartbeat, results.tracking),
        )
        if not await run.start(AWAITED, codec=results.backend.sync.rb_engine.codec):
            run.end()
            return message.model_copy(update={"args": _Revoked(message.args)})
        # A retry is sent with these labels.
        message.labels[_PLACE] = _owner(message.task_id) + run.place.next().to_text()
        make_current(run)
        known = self.broker.find_task(message.task_name)
        given = known and known.original_func, message.args, message.kwargs, message.labels
        _arguments.set(partial(kept_arguments, *given) if results.tracking else None)
        if task := asyncio.current_task():  # in case Taskiq fails before the hooks below
            task.add_done_callback(lambda _: run.end())
        return message

    def post_execute(self, message: TaskiqMessage, result: TaskiqResult[Any]) -> None:
        """End a run that stores no result."""
        if isinstance(result.error, NoResultError):
            self.post_save(message, result)

    def post_save(self, message: TaskiqMessage, result: TaskiqResult[Any]) -> None:
        """End the run."""
        if run := current_run(message.task_id):
            run.end()
            leave_current(run)


def _delay_in(labels: dict[str, Any]) -> float:
    with suppress(TypeError, ValueError):
        return float(labels.get("delay") or 0)
    return 0


def _owner(task_id: str) -> str:
    return f"{digest(task_id)[:8]}:"


class _Revoked(list[Any]):
    """Stands for arguments that cannot be passed, so that Taskiq never calls the function.

    Taskiq has no hook that skips a task. An error from a middleware would leave the message
    unacknowledged, to come back for ever.
    """

    def __iter__(self) -> Iterator[Any]:
        raise NoResultError


def _value_of(meta: TaskMeta) -> Any:
    task_id, record, codec, _ = parts_of(meta)
    return record and codec.result_joined(task_id, record.payload, _taskiq_values.whole_or_error)


def _progress(meta: TaskMeta) -> dict[str, Any] | None:
    if "progress_state" in meta.extra:
        return {"state": meta.extra["progress_state"], "meta": meta.result}
    if meta.status == STARTED and meta.result is not None:  # from current_task().progress
        return {"state": STARTED, "meta": meta.result}
    return meta.extra.get("progress")
