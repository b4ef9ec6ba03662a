"""Running a function under a task id, with no queue, and recording how it goes."""

from __future__ import annotations

import asyncio
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any, ParamSpec

from result_backends._kit import Recorder, answer, run_now, sync_of
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, engine_of
from result_backends.errors import BackendError, BackendGetMetaError, BackendStoreError, DecodeError
from result_backends.events import logger
from result_backends.meta import TaskMeta
from result_backends.records import LONGEST_ID, PENDING, RETRY, STARTED, TaskId, check_id
from result_backends.retry.policy import RetryPolicy, Tries, is_async, name_of, settled

P = ParamSpec("P")

_INTERRUPTIONS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit)
_current: ContextVar[RunningTask] = ContextVar("result_backends.task")


class Tracker:
    """Runs functions under task ids, and records each start, retry and outcome in ``backend``.

    Without a ``policy`` a function gets one try. A tracker pickles if its backend and policy do.
    """

    def __init__(self, backend: Backend | AsyncBackend, policy: RetryPolicy | None = None) -> None:
        if not isinstance(backend, Backend | AsyncBackend):
            raise TypeError("Tracker takes a backend; for a URL pass Backend.from_url(url)")
        if not isinstance(policy, RetryPolicy | None):
            raise TypeError(f"a policy is a RetryPolicy, not {type(policy).__name__}")
        #: Where the tasks are recorded.
        self.backend = backend
        self._policy = policy or RetryPolicy(1)

    def run(
        self, task_id: TaskId, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """Run ``fun`` on this thread, unless the id is final. Returns the task's record.

        The function's own error is recorded, not raised. A coroutine function gets a new loop.
        Raises ``BackendStoreError`` if the start or the outcome cannot be recorded.
        """
        if is_async(fun):
            if _on_a_loop():
                raise TypeError("this thread runs an event loop; await run_async instead")
            return asyncio.run(self.run_async(task_id, fun, *args, **kwargs))
        run = _Run(self, task_id, fun, self._policy, blocking=True)
        return run_now(run.perform(partial(fun, *args, **kwargs)))

    async def run_async(
        self, task_id: TaskId, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """``run``, on the caller's loop. A plain function gets a thread."""
        run = _Run(self, task_id, fun, self._policy, blocking=False)
        call = partial(fun, *args, **kwargs)

        async def on_a_thread() -> object:
            return await settled(await asyncio.to_thread(call))

        return await run.perform(call if is_async(fun) else on_a_thread)

    def submit(
        self,
        executor: Executor,
        task_id: TaskId,
        fun: Callable[P, object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[TaskMeta]:
        """Record PENDING, then ``run`` in a pool. What the pool loses or cancels is recorded.

        Returns the pool's future for the task's record.
        """
        if not callable(getattr(executor, "submit", None)):
            raise TypeError(f"submit takes an executor first, not {type(executor).__name__}")
        run = _Run(self, task_id, fun, self._policy, blocking=True)
        queued = run.queue()
        try:
            future = executor.submit(partial(self.run, task_id, fun, *args, **kwargs))
        except Exception:
            if queued:
                sync_of(self.backend).forget(task_id)
            raise
        future.add_done_callback(run.record_if_lost)
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (pickle.dumps(sync_of(self.backend)), self._policy)


def _revive(backend: bytes, policy: RetryPolicy) -> Tracker:
    return Tracker(_reopen(backend), policy)


@lru_cache(maxsize=32)
def _reopen(backend: bytes) -> Backend:
    """A pool unpickles its tracker for every job; they should share their connections."""
    reopened: Backend = pickle.loads(backend)
    return reopened


def _on_a_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def current_task() -> RunningTask:
    """The task that a ``Tracker`` is running in this thread or coroutine.

    Raises ``RuntimeError`` outside one. In a test, use ``testing.fake_task``.
    """
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError(
            "current_task() works only in a function that a Tracker runs, or under "
            "result_backends.testing.fake_task()"
        ) from None


@contextmanager
def as_current(task: RunningTask) -> Iterator[None]:
    token = _current.set(task)
    try:
        yield
    finally:
        _current.reset(token)


class RunningTask:
    """What a tracked function knows of its own run. Get it from ``current_task()``."""

    def __init__(self, tracker: Tracker, task_id: TaskId, fun: Callable[..., object]) -> None:
        self.task_id = check_id(task_id)
        #: The number of this try, from 1.
        self.attempt = 1
        given = tracker.backend
        self._backend = sync_of(given)
        self._awaited = given if isinstance(given, AsyncBackend) else AsyncBackend(given)
        self._name = name_of(fun)[-LONGEST_ID:]
        #: What every write of this run carries.
        self._extra: dict[str, Any] = {}
        self._expires = self._backend.settings.expires

    def progress(self, value: Any) -> bool:
        """Store ``value`` as the STARTED task's result. False means stop: the id is final.

        Progress that cannot be stored is dropped with a warning.
        """
        return run_now(self._recorder(self._backend).progress(value))

    async def progress_async(self, value: Any) -> bool:
        """``progress``, for a coroutine."""
        return await self._recorder(self._awaited).progress(value)

    def _recorder(self, backend: Backend | AsyncBackend, delay: float | None = None) -> Recorder:
        """``delay`` is for a RETRY: the seconds until the next try, which the record outlives."""
        extra, expires = {**self._extra, "attempt": self.attempt}, self._expires
        if delay is not None:
            # As text, which every serializer can hold.
            extra["next_attempt_at"] = (datetime.now(UTC) + timedelta(seconds=delay)).isoformat()
            expires = expires and expires + delay
        return Recorder(backend, self.task_id, name=self._name, extra=extra, expires=expires)


class _AlreadyFinal(Exception):
    """Ends a run whose id someone else has made final."""


class _Run(RunningTask):
    """The tracker's side of a task. If it is ``blocking``, its coroutines never suspend."""

    def __init__(
        self,
        tracker: Tracker,
        task_id: TaskId,
        fun: Callable[..., object],
        policy: RetryPolicy,
        blocking: bool,
    ) -> None:
        super().__init__(tracker, task_id, fun)
        self._tries: Tries = policy.tries_of(fun)
        self._blocking = blocking
        self._front = self._backend if blocking else self._awaited

    async def perform(self, call: Callable[[], Any]) -> TaskMeta:
        if self._blocking:
            self._tries.check_blocking()
        try:
            await self._inherit()
            if await self._recorder(self._front).started():
                with as_current(self):
                    await self._try_and_record(call)
        except _INTERRUPTIONS as exc:
            with suppress(BackendError):
                await self._recorder(self._front).revoked(f"stopped by {type(exc).__name__}")
            raise
        return await answer(self._front.get_task_meta(self.task_id))

    async def _inherit(self) -> None:
        """Keep the ``extra`` of whoever queued the task, and its lifetime if that is longer."""
        try:
            meta: TaskMeta = await answer(self._front.get_task_meta(self.task_id))
        except BackendGetMetaError as exc:
            error = BackendStoreError(self.task_id, STARTED, str(exc))
            error.attempts, error.transient = exc.attempts, exc.transient
            raise error from exc.__cause__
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

    async def _try_and_record(self, call: Callable[[], Any]) -> None:
        try:
            if self._blocking:
                value = self._tries.run(call, lambda delay: run_now(self._pause(delay)))
            else:
                value = await self._tries.run_async(call, self._pause)
        except _AlreadyFinal:
            return
        except Exception as exc:
            await self._recorder(self._front).failed(exc)
        else:
            await self._recorder(self._front).succeeded(value)

    async def _pause(self, delay: float) -> None:
        wake_at = time.monotonic() + delay
        if not await self._recorder(self._front, delay).progress(self._tries.error, RETRY):
            raise _AlreadyFinal
        sleep = time.sleep if self._blocking else asyncio.sleep
        await answer(sleep(max(0.0, wake_at - time.monotonic())))
        self.attempt += 1
        if not await self._recorder(self._front).progress():
            raise _AlreadyFinal

    def queue(self) -> bool:
        return run_now(Recorder(self._backend, self.task_id, name=self._name).queued())

    def record_if_lost(self, future: Future[TaskMeta]) -> None:
        """Record a job that its pool cancelled, could not pickle, or lost with its process."""
        error = None if future.cancelled() else future.exception()
        try:
            if isinstance(error, BackendError):
                raise error
            if future.cancelled() or isinstance(error, Exception):
                run_now(self._inherit())
                # A cancelled duplicate must not end the original, which may have started.
                only = PENDING if future.cancelled() else None
                record = Recorder(
                    self._backend,
                    self.task_id,
                    extra=self._extra,
                    expires=self._expires,
                    if_state=only,
                )
                run_now(record.revoked("cancelled") if error is None else record.failed(error))
        except BackendError as exc:
            logger.error("%s", exc)  # nobody may ever look at the future
