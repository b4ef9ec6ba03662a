"""The job manager that records what becomes of each job.

A worker's middleware sees a job's value or error, but not whether the job will be retried. The
manager is told that, so it stores the outcome.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from procrastinate import App, JobContext
from procrastinate.exceptions import JobAborted, TaskNotFound
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager

from result_backends._model import FAILURE, REVOKED, SUCCESS
from result_backends._model.order import Place
from result_backends._runs.callers import AWAITED, BLOCKING, Caller, run_now
from result_backends._runs.run import Role, Run
from result_backends._runs.task import as_current
from result_backends.backend import Backend
from result_backends.errors import TaskStuck
from result_backends.events import logger
from result_backends.integrations._backends import Reopen, journals_unasked
from result_backends.integrations._messages import kept_arguments
from result_backends.integrations._runs import (
    LostTask,
    lease_terms,
    note_sent,
    seconds_until,
    until_safe,
)
from result_backends.integrations.procrastinate.ids import TaskIds

#: A job is sent once and counts all its attempts, so they are one series.
_SERIES = 1


@dataclass
class _Attempt:
    job: Job
    run: Run
    value: Any = None
    error: BaseException | None = None


class RecordingManager(JobManager):
    """Does what Procrastinate's own manager does, and keeps each job's record in step."""

    def __init__(
        self, app: App, backend: Backend, reopen: Reopen, ids: TaskIds, tracking: bool
    ) -> None:
        super().__init__(app.connector)
        self.ids, self.reopen = ids, reopen
        self._app, self._engine, self._tracking = app, backend.rb_engine, tracking
        self._history = journals_unasked(backend) or None
        #: The attempts whose task has ended, until their worker says what is to become of them.
        self._ended: dict[int | None, _Attempt] = {}
        self._last_deferred = 0

    def _run(self, task_id: str, job: Job, attempt: int, **terms: Any) -> Run:
        terms["fields"] = {"queue": job.queue, **terms.get("fields", {})}
        terms |= {"name": job.task_name, "place": Place(_SERIES, attempt), "attempt": attempt or 1}
        return Run(self._engine, task_id, Role.WORKER, **terms)

    async def _job(self, job_id: int, caller: Caller) -> Job | None:
        found = await self.list_jobs_async(job_id) if caller is AWAITED else self.list_jobs(job_id)
        return next(iter(found), None)

    # Deferring.

    def batch_defer_jobs(self, jobs: list[Job], connection: Any = None) -> list[Job]:
        jobs = super().batch_defer_jobs(jobs, connection)
        run_now(self._deferred(jobs, BLOCKING, connection))
        return jobs

    async def batch_defer_jobs_async(self, jobs: list[Job], connection: Any = None) -> list[Job]:
        jobs = await super().batch_defer_jobs_async(jobs, connection)
        await self._deferred(jobs, AWAITED, connection)
        return jobs

    async def defer_periodic_job(
        self, job: Job, periodic_id: str, defer_timestamp: int
    ) -> int | None:
        if job_id := await super().defer_periodic_job(job, periodic_id, defer_timestamp):
            await self._deferred([job.evolve(id=job_id, scheduled_at=None)], AWAITED)
        return job_id

    async def _deferred(self, jobs: Sequence[Job], caller: Caller, connection: Any = None) -> None:
        """Have PENDING stored in the background."""
        with _logging_errors():
            for job in jobs:
                assert job.id
                may_be_anew, self._last_deferred = job.id <= self._last_deferred, job.id
                task_id = await self.ids.of(job.id, self.connector, caller, may_be_anew, connection)
                if self._tracking:
                    due = job.scheduled_at
                    fields = {"queue": job.queue, "extra": due and {"eta": due.isoformat()}}
                    name, delay = job.task_name, seconds_until(due)
                    note_sent(self._engine, task_id, name, _SERIES, fields, delay)

    # Running.

    async def run_job(self, call: Callable[[], Awaitable[Any]], context: JobContext, _: Any) -> Any:
        """Run a job unless it is revoked. This is the worker's middleware."""
        job = context.job
        assert job.id
        task_id = await self.ids.of(job.id, self.connector, AWAITED, fresh=True)
        run = self._run(task_id, job, job.attempts + 1, **lease_terms(None, self._tracking))
        attempt = _Attempt(job, run)
        try:
            if not await run.start(AWAITED):
                raise JobAborted("it was revoked")
            with as_current(run):
                attempt.value = await call()
        except BaseException as exc:
            attempt.error = exc
            raise
        finally:
            self._ended[job.id] = attempt
        return attempt.value

    async def finish_job_by_id_async(self, job_id: int, status: Status, delete_job: bool) -> None:
        attempt = self._ended.pop(job_id, None)
        with _logging_errors():
            attempt = attempt or await self._unseen(job_id, status)
        # Until the database has heard, the job may stall and be retried. That saves a value which
        # could not be stored, but no waiter must have had an error by then.
        try:
            if attempt and attempt.error is None:
                await self._store_outcome(attempt, status)
            await super().finish_job_by_id_async(job_id, status, delete_job)
            if attempt and attempt.error is not None:
                await self._store_outcome(attempt, status)
        finally:
            if attempt:
                await attempt.run.end_now(AWAITED)

    async def _unseen(self, job_id: int, status: Status) -> _Attempt | None:
        """Return the attempt of a job that is ended though it has not run here."""
        job = await self._job(job_id, AWAITED)
        if job is None or job.status not in ("todo", "doing"):
            return None
        error: Exception = RuntimeError(f"the job was marked as {status.value}, with no result")
        if job.task_name not in self._app.tasks:
            error = TaskNotFound(f"its worker has no task {job.task_name!r}")
        task_id = await self.ids.of(job_id, self.connector, AWAITED, fresh=True)
        return _Attempt(job, self._run(task_id, job, job.attempts + 1), error=error)

    async def _store_outcome(self, attempt: _Attempt, status: Status) -> None:
        run, error = attempt.run, attempt.error
        with _logging_errors():
            if status is Status.ABORTED:
                await run.finish(REVOKED, "aborted", AWAITED)
            elif error is None:
                await run.finish(SUCCESS, attempt.value, AWAITED)
            else:
                kwargs = attempt.job.task_kwargs
                kept = kept_arguments(None, (), kwargs, {}) if self._tracking else None
                await run.finish(FAILURE, error, AWAITED, message=kept, history=self._history)
            await until_safe(run)

    # Retrying and cancelling.

    def retry_job_by_id(self, job_id: int, *args: Any, **kwargs: Any) -> None:
        super().retry_job_by_id(job_id, *args, **kwargs)
        run_now(self.follow(job_id, BLOCKING, retried=True))

    async def retry_job_by_id_async(
        self, job_id: int, retry_at: datetime, *args: Any, **kwargs: Any
    ) -> None:
        if attempt := self._ended.pop(job_id, None):
            with _logging_errors():
                delay = seconds_until(retry_at)
                await attempt.run.retry_after(attempt.error, delay, AWAITED, self._history)
            await attempt.run.end_now(AWAITED)
        await super().retry_job_by_id_async(job_id, retry_at, *args, **kwargs)
        await self.follow(job_id, AWAITED, retried=attempt is None)

    def cancel_job_by_id(
        self, job_id: int, abort: bool = False, delete_job: bool = False, connection: Any = None
    ) -> bool:
        is_done = super().cancel_job_by_id(job_id, abort, delete_job, connection)
        if is_done and connection is None:
            run_now(self.follow(job_id, BLOCKING, deleted=delete_job))
        return is_done

    async def cancel_job_by_id_async(
        self, job_id: int, abort: bool = False, delete_job: bool = False, connection: Any = None
    ) -> bool:
        is_done = await super().cancel_job_by_id_async(job_id, abort, delete_job, connection)
        if is_done and connection is None:
            await self.follow(job_id, AWAITED, deleted=delete_job)
        return is_done

    async def follow(
        self,
        job_id: int,
        caller: Caller,
        *,
        retried: bool = False,
        deleted: bool = False,
        lost: LostTask | None = None,
    ) -> None:
        """Record what a job's row shows and no run stores, such as a cancellation."""
        if getattr(getattr(self.connector, "connection", None), "in_atomic_block", False):
            return  # Django may yet roll it back
        with _logging_errors():
            task_id = await self.ids.of(job_id, self.connector, caller)
            if (job := await self._job(job_id, caller)) is None:
                if deleted:
                    run = Run(self._engine, task_id, Role.WORKER, fields={"worker": None})
                    await run.finish(REVOKED, "cancelled", caller)
                return
            run = self._run(task_id, job, job.attempts, fields={"worker": None})
            if job.status == "cancelled":
                await run.finish(REVOKED, "cancelled", caller)
            elif job.status == "failed" and job.abort_requested:  # in place of its retry
                await run.finish(REVOKED, "aborted", caller)
            elif job.status == "failed" and lost:
                error = TaskStuck("the job has failed, and its worker died before it stored why")
                await lost.look(run, error, caller)
            elif retried and job.status in ("todo", "doing"):
                await run.retry_after(None, seconds_until(job.scheduled_at), caller)


@contextmanager
def _logging_errors() -> Iterator[None]:
    """Keep a fault in recording a job from failing the call that has changed it."""
    try:
        yield
    except Exception as exc:
        logger.warning("a job's record was not updated: %s: %s", type(exc).__name__, exc)
