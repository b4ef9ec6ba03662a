"""``RunningTask``: what a function knows of its own run, whoever started it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Protocol, Self

from result_backends._engine.facts import RunExtra, this_process
from result_backends._engine.proxy import pinned
from result_backends._journal import journal
from result_backends._kit import Recorder, blocking, run_now, sync_of
from result_backends._model import (
    LONGEST_ID,
    RETRY,
    STARTED,
    Change,
    Record,
    TaskId,
    check_id,
    check_text,
)
from result_backends._runs import claiming
from result_backends._runs.holds import Hold
from result_backends._runs.keeper import Keeper
from result_backends._runs.markers import check_lease
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, engine_of, with_engine
from result_backends.errors import BackendError, BackendStoreError, DecodeError
from result_backends.events import logger
from result_backends.meta import Duration, TaskMeta
from result_backends.retry.policy import name_of

Front = Backend | AsyncBackend

current: ContextVar[RunningTask | None] = ContextVar("result_backends.task", default=None)


def current_task() -> RunningTask:
    """The task that this thread or coroutine is running.

    Raises ``RuntimeError`` outside one. In a test, use ``testing.fake_task``.
    """
    if (task := current.get()) is None:
        raise RuntimeError(
            "current_task() works only in a function that a Tracker runs, in a claim's with "
            "block, in a worker with TrackStarted or heartbeat, or under "
            "result_backends.testing.fake_task()"
        )
    return task


@contextmanager
def as_current(task: RunningTask) -> Iterator[None]:
    token = current.set(task)
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def storing_start(task_id: str) -> Iterator[None]:
    """Whichever step of a start fails, the caller hears that STARTED could not be stored."""
    try:
        yield
    except BackendError as exc:
        if isinstance(exc, BackendStoreError) or not exc.attempts:
            raise
        error = BackendStoreError(task_id, STARTED, str(exc))
        error.attempts, error.transient = exc.attempts, exc.transient
        raise error from exc.__cause__


def _is_the_stores(error: BaseException) -> bool:
    """Whether a call to the store failed. An ``EncodeError``, say, counts no attempts."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_the_stores, error.exceptions))
    return isinstance(error, BackendError) and error.attempts > 0


class _HasBackend(Protocol):
    backend: Front


class RunningTask:
    """One run of a task. Get it from ``claim`` or ``current_task()``.

    Each call that stores something has a twin for coroutines, whose name ends in ``_async``.
    """

    _recorder_class = Recorder
    #: Writes the outcome of this try that the store has failed to take, if there is one.
    _unstored: Callable[[Recorder], Any] | None = None

    def __init__(self, tracker: _HasBackend, task_id: TaskId, fun: Callable[..., object]) -> None:
        self._set_up(tracker.backend, task_id, name_of(fun)[-LONGEST_ID:])

    def _set_up(self, given: Front, task_id: TaskId, name: str | None) -> None:
        given = pinned(given)
        self.task_id = check_id(task_id)
        #: The number of this try, from 1.
        self.attempt = 1
        self._backend = sync_of(given)
        self._awaited = given if isinstance(given, AsyncBackend) else AsyncBackend(given)
        self._name = name
        #: What every write of this run carries.
        self._extra: dict[str, Any] = {}
        self._expires = self._backend.settings.expires
        self._hold = Hold(self.task_id, None)
        self._entered: list[Token[RunningTask | None]] = []

    @property
    def cancelled(self) -> bool:
        """Whether the task has been revoked, forgotten or taken over, and so should stop.

        It does no I/O. From the first time that it is read, a thread looks once a second.
        """
        self._keeper().watch(self._hold)
        return self._hold.cancelled

    def progress(self, value: Any) -> bool:
        """Store ``value`` as the STARTED task's result. False means stop: the write was refused.

        Progress that cannot be stored is dropped with a warning.
        """
        return run_now(self._progress(self._backend, value))

    async def progress_async(self, value: Any) -> bool:
        """``progress``, for a coroutine."""
        return await self._progress(self._awaited, value)

    def emit(self, value: Any) -> bool:
        """Add an item to the task's journal, as ``Backend.emit`` does. False means stop."""
        engine, fence = engine_of(self._backend), self._hold.fence
        accepted = journal.emit(engine, self.task_id, value, fence, self.attempt)
        return accepted if fence is None else self._heed(accepted)

    async def emit_async(self, value: Any) -> bool:
        """``emit``, for a coroutine."""
        return await blocking(self._awaited, partial(self.emit, value))

    def done(self, value: Any = None) -> bool:
        """Store SUCCESS, or FAILURE if ``value`` cannot be stored. False if that was refused."""
        return run_now(self._finish(self._backend, lambda record: record.succeeded(value)))

    async def done_async(self, value: Any = None) -> bool:
        """``done``, for a coroutine."""
        return await self._finish(self._awaited, lambda record: record.succeeded(value))

    def fail(self, error: Any) -> bool:
        """Store FAILURE, with the error's traceback. False if that was refused."""
        return run_now(self._finish(self._backend, lambda record: record.failed(error)))

    async def fail_async(self, error: Any) -> bool:
        """``fail``, for a coroutine."""
        return await self._finish(self._awaited, lambda record: record.failed(error))

    def __enter__(self) -> Self:
        self._keeper().renew(self._hold)
        self._entered.append(current.set(self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        run_now(self._leave(self._backend, error))

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._leave(self._awaited, error)

    def __repr__(self) -> str:
        return f"<RunningTask {self.task_id!r}, attempt {self.attempt}>"

    def _keeper(self) -> Keeper:
        return engine_of(self._backend).service(Keeper).get()

    def _heed(self, accepted: bool) -> bool:
        self._hold.cancelled |= not (accepted or self._hold.finished)
        return accepted

    async def _progress(self, front: Front, value: Any) -> bool:
        if self._hold.finished:  # over a FAILURE that is not final, it would look like a rerun
            return False
        return await self._store_progress(self._recorder(front), value)

    async def _store_progress(self, recorder: Recorder, value: Any = None) -> bool:
        accepted = await recorder.progress(value)
        if accepted and not recorder.dropped:
            self._hold.has_record_for(self._expires)
        return self._heed(accepted)

    async def _finish(self, front: Front, write: Callable[[Recorder], Any]) -> bool:
        if self._hold.finished:
            return False
        try:
            accepted = self._heed(await write(self._recorder(front)))
        except BackendStoreError:
            self._unstored = write
            raise
        self._hold.finished |= accepted
        await self._end(front)
        return accepted

    def _failing_with(self, error: Exception) -> Callable[[Recorder], Any]:
        """The store's failure to take an outcome is no failure of the task's."""
        if self._unstored and _is_the_stores(error):
            return self._unstored
        return lambda record: record.failed(error)

    async def _leave(self, front: Front, error: BaseException | None) -> None:
        with suppress(ValueError):  # entered in another context, as by a framework's dependency
            current.reset(self._entered.pop())
        if self._entered:
            return
        try:
            if isinstance(error, Exception):
                await self._finish(front, self._failing_with(error))
        except BackendError as exc:
            logger.error("%s", exc)  # the task's own error is the one to raise
        finally:
            await self._end(front)

    async def _end(self, front: Front) -> None:
        hold, end = self._hold, partial(self._keeper().end, self._hold)
        try:
            if hold.marked and not hold.ended:
                await blocking(front, partial(end, blocking=True))
        finally:
            end(blocking=False)

    def _recorder(self, front: Front, delay: float | None = None, starts: bool = False) -> Recorder:
        """``delay`` is for a RETRY: the seconds until the next try, which the record outlives."""
        extra, expires = self._run_extra(starts), self._expires
        if delay is not None:
            # As text, which every serializer can hold.
            extra["next_attempt_at"] = (datetime.now(UTC) + timedelta(seconds=delay)).isoformat()
            expires = expires and expires + delay
        return self._recorder_class(
            front, self.task_id, name=self._name, extra=extra, expires=expires
        )

    def _run_extra(self, starts: bool) -> RunExtra:
        extra = {**self._extra, "attempt": self.attempt}
        return RunExtra(extra, starts=starts, worker=this_process())

    def _inherit(self, meta: TaskMeta) -> None:
        """Keep the ``extra`` of whoever queued the task, and its lifetime if that is longer."""
        if meta.updated_at is None:
            return
        if meta.expires_at is None:
            self._expires = None
        elif self._expires and meta.status != RETRY:  # a RETRY's includes its delay
            self._expires = max(self._expires, (meta.expires_at - meta.updated_at).total_seconds())
        storable = engine_of(self._backend).codec.storable
        with suppress(DecodeError):
            self._extra = {key: item for key, item in meta.extra.items() if storable([{key: item}])}
        self._extra.pop("next_attempt_at", None)

    def _write_through(self, adjust: Callable[[Change], Change]) -> None:
        self._backend = with_engine(self._backend, engine_of(self._backend).adjusting(adjust))
        self._awaited = AsyncBackend(self._backend)

    def _claim(self, seconds: float, stamp: int | None = None) -> bool:
        """This blocks. From here on, the run's writes are fenced."""
        self._hold = hold = Hold(self.task_id, seconds, fences=True, stamp=stamp)
        self._write_through(hold.stamped)
        engine = engine_of(self._backend)

        def start(old: Record | None) -> Change:
            self._inherit(engine.meta(self.task_id, old))
            tries = self._extra.get("attempt")
            self.attempt = tries + 1 if type(tries) is int and old and old.started_at else 1
            about = self._name, self._run_extra(True), self._expires
            return engine.prepare(self.task_id, None, STARTED, None, *about)

        with engine.traced("claim"), storing_start(self.task_id):
            return claiming.claim(engine, hold, start)


class _Claim(RunningTask):
    def __init__(self, backend: Backend, task_id: TaskId, name: str | None) -> None:
        self._set_up(backend, task_id, name and check_text("a name", name, LONGEST_ID))

    def take(self, lease: Duration) -> Self | None:
        return self if self._claim(check_lease(engine_of(self._backend), lease)) else None


def claimed(
    backend: Backend, task_id: TaskId, lease: Duration, name: str | None
) -> RunningTask | None:
    return _Claim(backend, task_id, name).take(lease)
