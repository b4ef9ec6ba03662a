"""Running a function under a task id, with no queue, and recording how it goes."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any, ParamSpec

from result_backends._engine import changes
from result_backends._engine.options import DEFAULT_OPTIONS
from result_backends._engine.proxy import pinned, unproxied
from result_backends._model import (
    FAILURE,
    LONGEST_ID,
    PENDING,
    READY_STATES,
    RETRY,
    REVOKED,
    STARTED,
    SUCCESS,
    TaskId,
    check_id,
    check_text,
)
from result_backends._model.order import Place
from result_backends._runs import claiming
from result_backends._runs.callers import AWAITED, BLOCKING, Caller, run_now
from result_backends._runs.leases import check_lease, live_among
from result_backends._runs.run import Role, Run
from result_backends._runs.task import RunningTask, as_current, current_task
from result_backends._runtime import clock
from result_backends.aio.backend import AsyncBackend, sync_of
from result_backends.backend import Backend
from result_backends.codec.tracebacks import format_traceback
from result_backends.errors import BackendError
from result_backends.events import logger
from result_backends.meta import Duration, TaskMeta, time_of
from result_backends.retry.policy import RetryPolicy, Tries, is_async, name_of, settled

__all__ = ["RunningTask", "Tracker", "current_task"]

P = ParamSpec("P")
_Function = Callable[..., object]

_INTERRUPTIONS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit)


class Tracker:
    """Runs functions under task ids, and records each start, retry and outcome in ``backend``.

    Without a ``policy`` a function gets one try. A tracker pickles if its backend and policy do.
    With a ``lease`` each run claims its task, as ``Backend.claim`` does, so one runs at a time.
    ``name`` is that of every task, in place of its function's.
    """

    def __init__(
        self,
        backend: Backend | AsyncBackend,
        policy: RetryPolicy | None = None,
        *,
        lease: Duration | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(backend, Backend | AsyncBackend):
            raise TypeError("Tracker takes a backend; for a URL pass Backend.from_url(url)")
        if not isinstance(policy, RetryPolicy | None):
            raise TypeError(f"a policy is a RetryPolicy, not {type(policy).__name__}")
        #: Where the tasks are recorded.
        self.backend = backend
        self._policy = policy or RetryPolicy(1)
        engine = unproxied(sync_of(backend)).rb_engine
        self._lease = None if lease is None else check_lease(engine, lease)
        self._name = name if name is None else check_text("a name", name, LONGEST_ID)

    def run(
        self, task_id: TaskId, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """Run ``fun`` on this thread, unless the id is final or held. Returns the task's record.

        The function's own error is recorded, not raised. A coroutine function gets a new loop.
        Raises ``BackendStoreError`` if the start or the outcome cannot be recorded.
        """
        return self._run(None, task_id, fun, args, kwargs)

    async def run_async(
        self, task_id: TaskId, fun: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> TaskMeta:
        """Run ``fun`` as ``run`` does, but on the caller's loop. A plain function gets a thread."""
        return await self._run_async(None, task_id, fun, args, kwargs)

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
        backend, place = pinned(sync_of(self.backend)), Place.first()
        # A pool knows nothing of the caller's tenant, so the job's tracker stays with that one.
        tracker = Tracker(backend, self._policy, lease=self._lease, name=self._name)
        task_id, name = check_id(task_id), self._name_for(fun)
        self._policy.tries_of(fun)  # which raises here for what is no function
        queued = backend.store_result(task_id, None, PENDING, name=name, if_absent=True)
        try:
            future = executor.submit(Tracker._run, tracker, place, task_id, fun, args, kwargs)
        except Exception:
            if queued:
                backend.forget(task_id)
            raise
        # It comes after each run of the job, of which a pool that loses a process may make several.
        supervisor = Run(backend.rb_engine, task_id, Role.SUPERVISOR, place=place.next())
        future.add_done_callback(partial(_record_if_lost, supervisor, self._lease is not None))
        return future

    def _name_for(self, fun: _Function) -> str:
        return self._name or name_of(fun)[-LONGEST_ID:]

    def _job(self, place: Place | None, task_id: TaskId, fun: _Function, caller: Caller) -> _Job:
        engine = sync_of(self.backend).rb_engine
        role = Role.TRACKED if self._lease is None else Role.CLAIM
        task_id = check_id(task_id)  # first, in case the two were given the wrong way round
        run = Run(engine, task_id, role, name=self._name_for(fun), lease=self._lease, place=place)
        return _Job(run, self._policy.tries_of(fun), caller)

    def _run(
        self, place: Place | None, task_id: TaskId, fun: _Function, args: Any, kwargs: Any
    ) -> TaskMeta:
        if not is_async(fun):
            job = self._job(place, task_id, fun, BLOCKING)
            return run_now(job.perform(partial(fun, *args, **kwargs)))
        if _on_a_loop():
            raise TypeError("this thread runs an event loop; await run_async instead")
        return asyncio.run(self._run_async(place, task_id, fun, args, kwargs))

    async def _run_async(
        self, place: Place | None, task_id: TaskId, fun: _Function, args: Any, kwargs: Any
    ) -> TaskMeta:
        async def on_a_thread() -> object:
            return await settled(await asyncio.to_thread(call))

        job, call = self._job(place, task_id, fun, AWAITED), partial(fun, *args, **kwargs)
        return await job.perform(call if is_async(fun) else on_a_thread)

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (pickle.dumps(sync_of(self.backend)), self._policy, self._lease, self._name)


def _revive(backend: bytes, policy: RetryPolicy, lease: float | None, name: str | None) -> Tracker:
    return Tracker(_reopen(backend), policy, lease=lease, name=name)


@lru_cache(maxsize=32)
def _reopen(backend: bytes) -> Backend:
    """Unpickle a backend once, so that all the jobs of a pool's process share its connections."""
    reopened: Backend = pickle.loads(backend)
    return reopened


def _on_a_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop().is_running()
    return False


class _Stop(Exception):
    """Ends the tries of a run that has lost its task."""


class _Job:
    """Tries a function under its policy, and has a run record each step."""

    def __init__(self, run: Run, tries: Tries, caller: Caller) -> None:
        self._run, self._tries, self._caller = run, tries, caller

    async def perform(self, call: Callable[[], Any]) -> TaskMeta:
        run, caller = self._run, self._caller
        if caller is BLOCKING:
            self._tries.check_blocking()
        try:
            if await self._start():
                with as_current(run):
                    await self._try_and_record(call)
        except _INTERRUPTIONS as exc:
            with suppress(BackendError):
                await run.finish(REVOKED, f"stopped by {type(exc).__name__}", caller)
            raise
        finally:
            await run.end_now(caller)
        if run.standing.is_spooled and not run.standing.is_lost:  # the store may not have it yet
            return run.engine.meta(run.task_id, run.standing.outcome)
        return run.engine.meta(
            run.task_id, await caller.read(run.engine, run.task_id, DEFAULT_OPTIONS)
        )

    async def _start(self) -> bool:
        run, caller = self._run, self._caller
        if run.lease:
            if claimed := await caller.call(run.engine, partial(claiming.claim, run)):
                run.lease.keep()
            return claimed
        try:
            run.inherit(await caller.read(run.engine, run.task_id, DEFAULT_OPTIONS))
            return await run.start(caller)
        except BackendError as exc:
            claiming.raise_as_failed_start(run.task_id, exc)
            raise

    async def _try_and_record(self, call: Callable[[], Any]) -> None:
        try:
            if self._caller is BLOCKING:
                value = self._tries.run(call, lambda delay: run_now(self._pause(delay)))
            else:
                value = await self._tries.run_async(call, self._pause)
        except _Stop:
            return
        except Exception as exc:
            await self._run.fail(exc, self._caller)
        else:
            await self._run.finish(SUCCESS, value, self._caller)

    async def _pause(self, delay: float) -> None:
        """Store RETRY, sleep, and store the start of the next try."""
        run, caller, wake_at = self._run, self._caller, clock.monotonic() + delay
        # The time is text, which every serializer can hold. The record outlives the delay.
        due = time_of(clock.now()) + timedelta(seconds=delay)
        extra, expires = {**run.extra, "next_attempt_at": due.isoformat()}, run.lifetime(RETRY)
        expires = expires and expires + delay
        if not await run.progress(self._tries.error, RETRY, caller, extra=extra, expires=expires):
            raise _Stop
        sleep = clock.sleep if caller is BLOCKING else asyncio.sleep
        await settled(sleep(max(0.0, wake_at - clock.monotonic())))
        run.next_attempt()
        if not await run.progress(None, STARTED, caller, starts=True):
            raise _Stop


def _record_if_lost(supervisor: Run, has_lease: bool, future: Future[TaskMeta]) -> None:
    """Record a job that its pool cancelled, could not pickle, or lost with its process."""
    error = None if future.cancelled() else future.exception()
    try:
        if isinstance(error, BackendError):
            raise error
        if future.cancelled() or isinstance(error, Exception):
            while not _end_lost_job(supervisor, has_lease, error):
                pass
    except BackendError as exc:
        logger.error("%s", exc)  # nobody may ever look at the future


def _end_lost_job(supervisor: Run, has_lease: bool, error: BaseException | None) -> bool:
    """Store REVOKED, or FAILURE with ``error``. Return False if the record changed meanwhile."""
    engine, task_id = supervisor.engine, supervisor.task_id
    record = engine.read_many([task_id], "get_task_meta", fresh=True).get(task_id)
    if record and record.state != PENDING:
        # A duplicate must not end the original, which may have started.
        is_own = record.run is not None and record.run.series == supervisor.place.series
        is_held = has_lease and not is_own and live_among(engine, "claim", [record])
        if error is None or is_held or record.state in READY_STATES:
            return True
    supervisor.inherit(record)
    supervisor.attempt = (record and record.attempt) or 1
    ending = (
        (REVOKED, "cancelled", None)
        if error is None
        else (FAILURE, error, format_traceback(error, None))
    )
    change = changes.if_unchanged(supervisor.prepare(*ending)(), record)
    return bool(engine.write(change, "store_result")) or change.apply(record) is None
