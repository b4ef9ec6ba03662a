"""Running a failed job again. Procrastinate has its arguments, so it is only put back in line."""

from __future__ import annotations

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

from procrastinate.exceptions import AppNotOpen, ProcrastinateException, UniqueViolation
from procrastinate.manager import JobManager

from result_backends._actions.results import Refused
from result_backends._actions.retrying import BrokerError, Sending
from result_backends._runs.callers import BLOCKING, run_now
from result_backends.integrations.procrastinate.manager import RecordingManager
from result_backends.meta import TaskMeta, parts_of

_FOREIGN = "it is no job of this app's database"


class ProcrastinateBroker:
    """Retries an app's jobs. A dry run does not ask their database."""

    def __init__(self, jobs: RecordingManager) -> None:
        self._jobs = jobs

    @contextmanager
    def connect(self, dry_run: bool) -> Iterator[ProcrastinateBroker]:
        """Open the app if it is closed. It stays open, as other actions may be using it."""
        if not dry_run:
            with _as_broker_errors():
                try:
                    self._jobs.check_connection()
                except AppNotOpen:
                    self._open()
        yield self

    def _open(self) -> None:
        connector = self._jobs.connector.get_sync_connector()
        try:
            connector.open()
        except Exception:
            connector.close()  # or it would keep a pool that has given up
            raise
        atexit.register(connector.close)

    def sending(self, meta: TaskMeta) -> Sending:
        """Return the function that retries a job, or raise ``Refused``."""
        job_id, _, database = meta.task_id.partition("-")
        if not (database and job_id.isdecimal() and len(job_id) < 19):
            raise Refused(_FOREIGN)
        return partial(self._retry, int(job_id), meta)

    def _retry(self, job_id: int, meta: TaskMeta) -> None:
        connector, record = self._jobs.connector, parts_of(meta)[1]
        plain = JobManager(connector)  # the action updates the record itself
        with _as_broker_errors():
            if run_now(self._jobs.ids.of(job_id, connector, BLOCKING, fresh=True)) != meta.task_id:
                raise Refused(_FOREIGN)
            if not (found := plain.list_jobs(job_id)):
                raise Refused("Procrastinate has deleted its job")
            is_stalled = found[0].status == "doing" and record and record.provisional
            if not (found[0].status == "failed" or is_stalled):
                raise Refused(f"its job's status is {found[0].status}, not failed")
            if found[0].abort_requested:
                raise Refused("its job has been asked to abort")
            try:
                plain.retry_job_by_id(job_id, datetime.now(UTC))
            except UniqueViolation:
                raise Refused("another job with its queueing lock is waiting") from None


@contextmanager
def _as_broker_errors() -> Iterator[None]:
    try:
        yield
    except Refused:
        raise
    except Exception as exc:  # a driver's own words may quote a connection string
        cause = exc.__cause__ if isinstance(exc, ProcrastinateException) else None
        problem = type(cause or exc).__name__
        raise BrokerError(f"cannot use the jobs' database: {problem}") from None
