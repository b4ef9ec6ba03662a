"""``ProcrastinateBackend``: setting an app up, and waiting for its jobs."""

from __future__ import annotations

import asyncio
from functools import partial, wraps
from time import monotonic
from typing import Any, Unpack

from procrastinate import App

from result_backends._runs.callers import AWAITED, BLOCKING, run_now
from result_backends._waiting.waiting import Wait, readings_and_ticks
from result_backends.aio.backend import AsyncBackend
from result_backends.backend import Backend
from result_backends.errors import ConfigurationError
from result_backends.integrations._backends import open_backend, reopen
from result_backends.integrations._runs import LostTask, check_tracking
from result_backends.integrations.procrastinate.ids import TaskIds
from result_backends.integrations.procrastinate.manager import RecordingManager
from result_backends.meta import Duration
from result_backends.settings import OpenOptions

#: Seconds between a waiter's looks at its job, for an end that nobody could record.
_LOOK_EVERY = 5.0


class ProcrastinateBackend:
    """Stores the state and the result of each of an app's jobs. Make one beside the app.

    Takes a URL and settings, as ``Backend.from_url`` does, or an open backend. ``database`` ends
    each task id, in place of a name that is derived from the jobs' database. With
    ``tracking=False`` it stores no PENDING, no lease and no failure's arguments.
    """

    def __init__(
        self,
        app: App,
        url: str | Backend | AsyncBackend | None = None,
        *,
        database: str | None = None,
        tracking: bool = True,
        **settings: Unpack[OpenOptions],
    ) -> None:
        if not isinstance(app, App):
            raise ConfigurationError(
                "ProcrastinateBackend takes a procrastinate.App first. Under Django, that is what "
                "the function PROCRASTINATE_ON_APP_READY is given."
            )
        if isinstance(app.job_manager, RecordingManager):
            raise ConfigurationError("this app has a ProcrastinateBackend already")
        #: The store underneath, for listings, health and the rest.
        self.backend = open_backend(url, settings)
        tracking, opener = check_tracking(self.backend, tracking), partial(reopen, url, settings)
        self._jobs = RecordingManager(app, self.backend, opener, TaskIds(database), tracking)
        app.job_manager = self._jobs
        _add_middleware(app, self._jobs.run_job)

    def task_id(self, job_id: int) -> str:
        """Return the id of a job's record, for ``backend``, the dashboard and the command line."""
        return run_now(self._jobs.ids.of(job_id, self._jobs.connector, BLOCKING))

    async def task_id_async(self, job_id: int) -> str:
        """Return the id of a job's record as ``task_id`` does, from a coroutine."""
        return await self._jobs.ids.of(job_id, self._jobs.connector, AWAITED)

    def get(self, job_id: int, timeout: Duration | None = None) -> Any:
        """Wait for a job to end. Return its value, or raise its error.

        Raises:
            TaskRevoked: The job was cancelled or aborted.
            WaitTimeout: ``timeout`` has passed. None means no limit.
        """
        wait = Wait(self.backend.rb_engine, [self.task_id(job_id)], timeout, follow=False)
        ready, lost = [], LostTask()
        for meta in readings_and_ticks(wait, lambda: monotonic() + _LOOK_EVERY):
            if meta is None:
                run_now(self._jobs.follow(job_id, BLOCKING, lost=lost))
            else:
                ready.append(meta)
        return ready[0].unwrap()

    async def get_async(self, job_id: int, timeout: Duration | None = None) -> Any:
        """Wait for a job's value as ``get`` does, from a coroutine."""

        async def look_out() -> None:
            lost = LostTask()
            while True:
                await asyncio.sleep(_LOOK_EVERY)
                await self._jobs.follow(job_id, AWAITED, lost=lost)

        task_id, lookout = await self.task_id_async(job_id), asyncio.create_task(look_out())
        try:
            return (await AsyncBackend(self.backend).wait(task_id, timeout)).unwrap()
        finally:
            lookout.cancel()


def _add_middleware(app: App, middleware: Any) -> None:
    """Put a middleware first in each of the app's workers.

    ``worker_defaults`` would not do, since a worker's own ``worker_middleware`` replaces them.
    """
    run_worker = app.run_worker_async

    @wraps(run_worker)
    async def run_worker_async(**options: Any) -> None:
        others: Any = {**app.worker_defaults, **options}.get("worker_middleware") or ()
        options["worker_middleware"] = [middleware, *others]
        await run_worker(**options)

    app.run_worker_async = run_worker_async  # type: ignore[method-assign]
