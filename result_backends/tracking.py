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

from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, WriteOptions
from result_backends.errors import BackendError, BackendStoreError, EncodeError
from result_backends.events import logger
from result_backends.meta import TaskMeta
from result_backends.records import LONGEST_ID, PENDING, check_id
from result_backends.retry.policy import RetryPolicy, Tries, is_async, settled

P = ParamSpec("P")

_INTERRUPTIONS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit)
_current: ContextVar[RunningTask] = ContextVar("result_backends.task")


@contextmanager
def best_effort() -> Iterator[None]:
    """For news of a running task: an outage may lose it, but must not fail the task."""
    try:
        yield
    except BackendStoreError as exc:
        logger.warning("%s; the task goes on", exc)


class _AlreadyFinal(Exception):
    """Ends a run whose id someone else has settled."""


class Tracker:
    """Runs functions under task ids, and records each start, retry and outcome in ``backend``.

    Without a ``policy`` a function gets one try. A tracker pickles if its backend and policy do.
    """

    def __init__(self, backend: Backend | AsyncBackend, policy: RetryPolicy | None = None) -> None:
        if not isinstance(backend, Backend | AsyncBackend):
            raise TypeError("Tracker takes a backend; for a URL pass Backend.from_url(url)")
        if not isinstance(policy, RetryPolicy | None):
            raise TypeError(f"a policy is a RetryPolicy, not {type(policy).__name__}")
        self._aio = backend if isinstance(backend, AsyncBackend) else AsyncBackend(backend)
        self._policy = policy or RetryPolicy(1)

    def run(
        self, task_id: str, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """Run ``fun`` on this thread, unless the id is final. Returns the task's record.

        The function's own error is recorded, not raised. A coroutine function gets a new loop.
        """
        if is_async(fun):
            if _on_a_loop():
                raise TypeError("this thread runs an event loop; await run_async instead")
            return asyncio.run(self.run_async(task_id, fun, *args, **kwargs))
        return RunningTask(self, task_id, fun)._run(partial(fun, *args, **kwargs))

    async def run_async(
        self, task_id: str, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """``run``, on the caller's loop. A plain function gets a thread."""
        task = RunningTask(self, task_id, fun)
        call = partial(fun, *args, **kwargs)

        async def on_a_thread() -> object:
            return await settled(await asyncio.to_thread(call))

        return await task._run_async(call if is_async(fun) else on_a_thread)

    def submit(
        self,
        executor: Executor,
        task_id: str,
        fun: Callable[P, object],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> Future[TaskMeta]:
        """Record PENDING, then ``run`` in a pool. What the pool loses or cancels is recorded."""
        if not callable(getattr(executor, "submit", None)):
            raise TypeError(f"submit takes an executor first, not {type(executor).__name__}")
        backend, task = self._aio.sync, RunningTask(self, task_id, fun)
        queued = backend.store_result(task_id, None, PENDING, name=task._name, if_absent=True)
        try:
            future = executor.submit(partial(self.run, task_id, fun, *args, **kwargs))
        except Exception:
            if queued:
                backend.forget(task_id)
            raise
        future.add_done_callback(task._left_the_pool)
        return future

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (pickle.dumps(self._aio.sync), self._policy)


def _revive(backend: bytes, policy: RetryPolicy) -> Tracker:
    return Tracker(_reopen(backend), policy)


@lru_cache(maxsize=32)
def _reopen(backend: bytes) -> AsyncBackend:
    """A pool unpickles its tracker for every job; they should share their connections."""
    return AsyncBackend(pickle.loads(backend))


def _on_a_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


def current_task() -> RunningTask:
    """The task that a ``Tracker`` is running in this thread or coroutine."""
    try:
        return _current.get()
    except LookupError:
        raise RuntimeError("current_task() works only in a function that a Tracker runs") from None


class RunningTask:
    """What a tracked function knows of its own run. Get it from ``current_task()``."""

    def __init__(self, tracker: Tracker, task_id: str, fun: Callable[..., object]) -> None:
        self.task_id = check_id(task_id)
        self._aio = tracker._aio
        self._backend = tracker._aio.sync
        self._tries = Tries(tracker._policy, fun)
        self._name = self._tries.name[-LONGEST_ID:]
        #: The number of this try, from 1.
        self.attempt = 1

    def progress(self, value: Any) -> bool:
        """Store ``value`` as the STARTED task's result. False means stop: the id is final."""
        with best_effort():
            return self._backend.mark_as_started(self.task_id, value, **self._options())
        return True

    async def progress_async(self, value: Any) -> bool:
        with best_effort():
            return await self._aio.mark_as_started(self.task_id, value, **self._options())
        return True

    def _options(self) -> WriteOptions:
        return {"name": self._name, "extra": {"attempt": self.attempt}}

    def _retry_options(self, delay: float) -> WriteOptions:
        due = datetime.now(UTC) + timedelta(seconds=delay)
        expires = self._backend.settings.expires
        return {
            "name": self._name,
            # As text, which every serializer can hold.
            "extra": {"attempt": self.attempt, "next_attempt_at": due.isoformat()},
            "expires": expires and expires + delay,
        }

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _run(self, call: Callable[[], object]) -> TaskMeta:
        backend, task_id = self._backend, self.task_id
        self._tries.check_blocking()
        try:
            if backend.mark_as_started(task_id, **self._options()):
                with self._as_current():
                    self._finish(call)
        except _INTERRUPTIONS as exc:
            with suppress(BackendError):
                backend.mark_as_revoked(task_id, _reason(exc), **self._options())
            raise
        return backend.get_task_meta(task_id)

    def _finish(self, call: Callable[[], object]) -> None:
        try:
            value = self._tries.run(call, self._pause)
        except _AlreadyFinal:
            return
        except Exception as exc:
            self._backend.mark_as_failure(self.task_id, exc, **self._options())
        else:
            store_value(self._backend, self.task_id, value, self._options())

    def _pause(self, delay: float) -> None:
        wake_at = time.monotonic() + delay
        with best_effort():
            options = self._retry_options(delay)
            _go_on(self._backend.mark_as_retry(self.task_id, self._tries.error, **options))
        time.sleep(max(0.0, wake_at - time.monotonic()))
        self.attempt += 1
        _go_on(self.progress(None))

    async def _run_async(self, call: Callable[[], Any]) -> TaskMeta:
        aio, task_id = self._aio, self.task_id
        try:
            if await aio.mark_as_started(task_id, **self._options()):
                with self._as_current():
                    await self._finish_async(call)
        except _INTERRUPTIONS as exc:
            with suppress(BackendError):
                await aio.mark_as_revoked(task_id, _reason(exc), **self._options())
            raise
        return await aio.get_task_meta(task_id)

    async def _finish_async(self, call: Callable[[], Any]) -> None:
        try:
            value = await self._tries.run_async(call, self._pause_async)
        except _AlreadyFinal:
            return
        except Exception as exc:
            await self._aio.mark_as_failure(self.task_id, exc, **self._options())
        else:
            await store_value_async(self._aio, self.task_id, value, self._options())

    async def _pause_async(self, delay: float) -> None:
        wake_at = time.monotonic() + delay
        with best_effort():
            options = self._retry_options(delay)
            _go_on(await self._aio.mark_as_retry(self.task_id, self._tries.error, **options))
        await asyncio.sleep(wake_at - time.monotonic())
        self.attempt += 1
        _go_on(await self.progress_async(None))

    def _left_the_pool(self, future: Future[TaskMeta]) -> None:
        try:
            if future.cancelled():
                self._backend.mark_as_revoked(self.task_id, "cancelled", if_state=PENDING)
            elif isinstance(error := future.exception(), BackendError):
                raise error
            elif isinstance(error, Exception):  # its process died, or it could not be pickled
                self._backend.mark_as_failure(self.task_id, error)
        except BackendError as exc:
            logger.error("%s", exc)  # nobody may ever look at the future


def _go_on(accepted: bool) -> None:
    if not accepted:
        raise _AlreadyFinal


def _reason(exc: BaseException) -> str:
    return f"stopped by {type(exc).__name__}"


def store_value(backend: Backend, task_id: str, value: Any, options: WriteOptions) -> None:
    """Store SUCCESS, or FAILURE if the value cannot be stored, so that waiters learn why."""
    try:
        backend.mark_as_done(task_id, value, **options)
    except EncodeError as exc:
        backend.mark_as_failure(task_id, exc, **options)


async def store_value_async(
    backend: AsyncBackend, task_id: str, value: Any, options: WriteOptions
) -> None:
    try:
        await backend.mark_as_done(task_id, value, **options)
    except EncodeError as exc:
        await backend.mark_as_failure(task_id, exc, **options)
