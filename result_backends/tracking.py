"""Running a function under a task id, with no queue, and recording how it goes."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import lru_cache, partial
from typing import Any, ParamSpec

from result_backends._engine.proxy import pinned, unproxied
from result_backends._kit import Recorder, blocking, run_now, sync_of
from result_backends._model import PENDING, RETRY, Change, TaskId, fenced, stamp_of
from result_backends._running import Front, RunningTask, as_current, current_task, storing_start
from result_backends._runs.claiming import unless_held
from result_backends._runs.holds import new_stamp
from result_backends._runs.markers import check_lease
from result_backends._runtime import clock
from result_backends._spool import receipts
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend, engine_of
from result_backends.errors import BackendError
from result_backends.events import logger
from result_backends.meta import Duration, TaskMeta
from result_backends.retry.policy import RetryPolicy, Tries, is_async, settled

__all__ = ["RunningTask", "Tracker", "current_task"]

P = ParamSpec("P")

_INTERRUPTIONS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit)
#: In a job that was submitted with a lease: the stamp that its claim is to have.
_stamp: ContextVar[int | None] = ContextVar("stamp", default=None)


class Tracker:
    """Runs functions under task ids, and records each start, retry and outcome in ``backend``.

    Without a ``policy`` a function gets one try. A tracker pickles if its backend and policy do.
    With a ``lease`` each run claims its task, as ``Backend.claim`` does, so one runs at a time.
    """

    _lease: float | None = None

    def __init__(
        self,
        backend: Backend | AsyncBackend,
        policy: RetryPolicy | None = None,
        *,
        lease: Duration | None = None,
    ) -> None:
        if not isinstance(backend, Backend | AsyncBackend):
            raise TypeError("Tracker takes a backend; for a URL pass Backend.from_url(url)")
        if not isinstance(policy, RetryPolicy | None):
            raise TypeError(f"a policy is a RetryPolicy, not {type(policy).__name__}")
        #: Where the tasks are recorded.
        self.backend = backend
        self._policy = policy or RetryPolicy(1)
        if lease is not None:
            self._lease = check_lease(engine_of(unproxied(sync_of(backend))), lease)

    def run(
        self, task_id: TaskId, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """Run ``fun`` on this thread, unless the id is final or held. Returns the task's record.

        The function's own error is recorded, not raised. A coroutine function gets a new loop.
        Raises ``BackendStoreError`` if the start or the outcome cannot be recorded.
        """
        if is_async(fun):
            if _on_a_loop():
                raise TypeError("this thread runs an event loop; await run_async instead")
            return asyncio.run(self.run_async(task_id, fun, *args, **kwargs))
        run = _Run(self, task_id, fun, self._policy, blocking=True)
        return run_now(run.perform(partial(fun, *args, **kwargs), self._lease))

    async def run_async(
        self, task_id: TaskId, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """``run``, on the caller's loop. A plain function gets a thread."""
        run = _Run(self, task_id, fun, self._policy, blocking=False)
        call = partial(fun, *args, **kwargs)

        async def on_a_thread() -> object:
            return await settled(await asyncio.to_thread(call))

        return await run.perform(call if is_async(fun) else on_a_thread, self._lease)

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
        job = partial(self._for_this_tenant().run, task_id, fun, *args, **kwargs)
        stamp = None if self._lease is None else new_stamp()
        try:
            future = executor.submit(job if stamp is None else partial(_stamped, stamp, job))
        except Exception:
            if queued:
                sync_of(self.backend).forget(task_id)
            raise
        future.add_done_callback(partial(run.record_if_lost, stamp))
        return future

    def _for_this_tenant(self) -> Tracker:
        """Return a tracker that stays with the caller's tenant, of which a pool knows nothing."""
        if (backend := pinned(self.backend)) is self.backend:
            return self
        return Tracker(backend, self._policy, lease=self._lease)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (pickle.dumps(sync_of(self.backend)), self._policy, self._lease)


def _stamped(stamp: int, job: Callable[[], TaskMeta]) -> TaskMeta:
    """So that its submitter can tell this job's writes from those of another run of the id."""
    context = copy_context()
    context.run(_stamp.set, stamp)
    return context.run(job)


def _revive(backend: bytes, policy: RetryPolicy, lease: float | None = None) -> Tracker:
    return Tracker(_reopen(backend), policy, lease=lease)


@lru_cache(maxsize=32)
def _reopen(backend: bytes) -> Backend:
    """A pool unpickles its tracker for every job; they should share their connections."""
    reopened: Backend = pickle.loads(backend)
    return reopened


def _on_a_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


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
        #: What went to the spool with its outcome. A backend's subclass may add writes of its own.
        self._spooled: list[Change] = []

    @property
    def _front(self) -> Backend | AsyncBackend:
        return self._backend if self._blocking else self._awaited

    async def perform(self, call: Callable[[], Any], lease: float | None) -> TaskMeta:
        if self._blocking:
            self._tries.check_blocking()
        try:
            if await self._start(lease):
                self._keeper().renew(self._hold)
                with as_current(self):
                    await self._try_and_record(call)
        except _INTERRUPTIONS as exc:
            # A claim that is still being made must not revoke another run's task. It lapses.
            if lease is None or self._hold.claimed:
                reason = f"stopped by {type(exc).__name__}"
                with suppress(BackendError):
                    await self._finish(self._front, lambda record: record.revoked(reason))
            raise
        finally:
            if lease is None or self._hold.claimed:
                await self._end(self._front)
        spooled = [c.record for c in self._spooled if c.record.task_id == self.task_id]
        if spooled and not self._hold.cancelled:  # the store may not have it yet
            return engine_of(self._backend).meta(self.task_id, spooled[-1])
        return await settled(self._front.get_task_meta(self.task_id))

    async def _finish(self, front: Front, write: Callable[[Recorder], Any]) -> bool:
        token = receipts.set(self._spooled)
        try:
            return await super()._finish(front, write)
        finally:
            receipts.reset(token)

    async def _start(self, lease: float | None) -> bool:
        if lease is not None:
            stamp = _stamp.get()
            _stamp.set(None)  # a run inside this one needs its own
            return await blocking(self._front, partial(self._claim, lease, stamp))
        with storing_start(self.task_id):
            self._inherit(await settled(self._front.get_task_meta(self.task_id)))
            if started := await self._recorder(self._front, starts=True).start():
                self._hold.has_record_for(self._expires)
            return started

    async def _try_and_record(self, call: Callable[[], Any]) -> None:
        try:
            if self._blocking:
                value = self._tries.run(call, lambda delay: run_now(self._pause(delay)))
            else:
                value = await self._tries.run_async(call, self._pause)
        except _AlreadyFinal:
            return
        except Exception as exc:
            await self._finish(self._front, self._failing_with(exc))
        else:
            await self._finish(self._front, partial(Recorder.succeeded, value=value))

    async def _pause(self, delay: float) -> None:
        wake_at = clock.monotonic() + delay
        if not await self._recorder(self._front, delay).progress(self._tries.error, RETRY):
            raise _AlreadyFinal
        sleep = clock.sleep if self._blocking else asyncio.sleep
        await settled(sleep(max(0.0, wake_at - clock.monotonic())))
        self.attempt, self._unstored = self.attempt + 1, None
        if not await self._store_progress(self._recorder(self._front, starts=True)):
            raise _AlreadyFinal

    def queue(self) -> bool:
        return run_now(Recorder(self._backend, self.task_id, name=self._name).queued())

    def record_if_lost(self, stamp: int | None, future: Future[TaskMeta]) -> None:
        """Record a job that its pool cancelled, could not pickle, or lost with its process."""
        error = None if future.cancelled() else future.exception()
        try:
            if isinstance(error, BackendError):
                raise error
            if future.cancelled() or isinstance(error, Exception):
                self._inherit(self._backend.get_task_meta(self.task_id))
                # A duplicate must not end the original, which may have started.
                if error is None:
                    run_now(self._lost(if_state=PENDING).revoked("cancelled"))
                elif stamp is None:
                    run_now(self._lost().failed(error))
                elif not run_now(self._lost(if_state=PENDING).failed(error)):
                    self._fail_unless_held(stamp, error)
        except BackendError as exc:
            logger.error("%s", exc)  # nobody may ever look at the future

    def _fail_unless_held(self, stamp: int, error: BaseException) -> None:
        if head := unless_held(engine_of(self._backend), self.task_id, stamp):
            self._write_through(partial(fenced, stamp=stamp_of(head.token)))
            run_now(self._lost().failed(error))

    def _lost(self, if_state: str | None = None) -> Recorder:
        return Recorder(
            self._backend, self.task_id, extra=self._extra, expires=self._expires, if_state=if_state
        )
