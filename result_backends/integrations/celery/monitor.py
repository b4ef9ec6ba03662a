"""The monitor, by which a worker's main process stores that it lives, and what it is running.

It looks at the running tasks ten times a second, so a short task costs it nothing.
"""

from __future__ import annotations

import math
from contextlib import suppress

from result_backends._engine.options import BRIEF
from result_backends._runs import messages
from result_backends._runs.callers import run_now
from result_backends._runs.leases import SignOfLife
from result_backends._runtime import clock
from result_backends._runtime.process import process_mark
from result_backends._spool import spool_of
from result_backends._upkeep.roster import Member, Roster, RosterTask
from result_backends.errors import BackendError
from result_backends.integrations.celery.long_tasks import EndedRun, LongTask, by_tenant, start_over
from result_backends.integrations.celery.lookout import Lookout
from result_backends.integrations.celery.runs import MOST_TRIES
from result_backends.integrations.celery.workers import app_mark
from result_backends.integrations.celery.writing import Writing

#: Seconds after which a store that has yet to answer counts as down.
_SLOW = 0.5


class Monitor:
    """Serves one worker and one backend."""

    def __init__(self, backend: Writing, node: str, holder: int, lookout: Lookout) -> None:
        self._backend, self._setup, self._lookout = backend, backend.rb_setup, lookout
        lease = self._lease = self._setup.lease or 0.0
        self._engine = self._setup.tenants.public.rb_engine.using(BRIEF)
        self._roster, self._sign = Roster(self._engine, lease), SignOfLife(lease, holder)
        self.member = Member(holder, lease, node, process_mark(), app=app_mark(backend.app))
        self._listed: tuple[RosterTask, ...] | None = None
        self._enrol_at = self._retry_at = -math.inf
        #: From when on the store lacks what this has to say, by ``clock.monotonic``.
        self._behind_at = math.inf
        self._outages = self._engine.outage.ended

    def is_behind(self) -> bool:
        """Return whether the store is down, or keeps this monitor waiting."""
        spool = self._engine.spool
        return clock.monotonic() >= self._behind_at or bool(spool and spool.store_is_down())

    def step(self) -> float:
        """Do whatever is due, and return the seconds until the next look."""
        self._lookout.look()
        self._lookout.close_runs()
        if clock.monotonic() >= self._retry_at:
            self._behind_at = min(self._behind_at, clock.monotonic() + _SLOW)
            try:
                self._store_all()
                self._behind_at = math.inf
            except BackendError:  # which has been logged
                self._behind_at = -math.inf
                self._retry_at = clock.monotonic() + self._lookout.retry_pause
        return self._lookout.pause

    def close(self) -> None:
        """Leave the roster, unless a task has been cut off or its outcome has yet to arrive."""
        spool, lookout = self._engine.spool, self._lookout
        self._retry_at = math.inf if spool and spool.store_is_down() else -math.inf
        self.step()
        has_work_left = lookout.tasks() or lookout.ended() or (spool and spool.has_entries())
        if self._retry_at == -math.inf and not has_work_left:
            with suppress(BackendError):
                self._roster.remove(self.member.holder)
        for each in lookout.tasks():
            if each.run.lease:
                each.run.lease.drop()

    def _store_all(self) -> None:
        self._show_life()
        self._store_list()
        for tasks in by_tenant(self._lookout.tasks()):
            self._store_starts(tasks)
        for runs in by_tenant(self._lookout.ended()):
            self._drop_messages(runs)

    def _show_life(self) -> None:
        if self._outages != (outages := self._engine.outage.ended):
            # None of these writes waits for the disk, so a server that has crashed may lack them.
            self._outages, self._enrol_at = outages, -math.inf
            for each in self._lookout.tasks():
                each.message_due = min(each.message_due, clock.monotonic())
                each.tries = MOST_TRIES if each.run.lease else 0
        if not self._sign.is_fresh():
            self._sign.write(self._engine, "renew")
        if clock.monotonic() >= self._enrol_at:
            self._listed = None  # the store may have lost it, or a sweep have taken it for dead
            self._count_backlog()
            self._store_list()
            if self._roster.enrol(self.member.holder):
                self._enrol_at = clock.monotonic() + self._lease / 3

    def _count_backlog(self) -> None:
        """Note what waits in the spool, which then goes along with the list of tasks."""
        if spool := spool_of(self._engine):
            with suppress(OSError):
                entries, _, oldest = spool.folder.estimate()
                self.member = self.member._replace(backlog=entries, backlog_since=oldest or 0)

    def _store_list(self) -> None:
        for _ in range(MOST_TRIES):
            listed = tuple(each.as_listed() for each in self._lookout.tasks())
            if listed == self._listed:
                return
            is_stored = self._roster.store_own(self.member._replace(tasks=listed))
            self._listed = listed if is_stored else None

    def _store_starts(self, tasks: list[LongTask]) -> None:
        """Store the messages that are due, and then STARTED for the tasks that lack it."""
        engine, moment = tasks[0].run.engine.using(BRIEF), clock.monotonic()
        if due := [each for each in tasks if each.message_due <= moment]:
            kept = [each.keeping(self._backend, self._lease) for each in due]
            engine.write_many(list(filter(None, kept)), "store_result")
            for each in due:
                each.message_due = moment + messages.lifetime(engine, self._lease) / 2
        if not (new := [each for each in tasks if each.tries]):
            return
        for each in new:
            run_now(each.run.begin())
        task_ids = list({each.run.task_id: None for each in new})
        found = engine.read_many(task_ids, "get_task_meta", heads=True, fresh=True)
        starts = [
            (each, start_over(each.run, found.get(each.run.task_id), each.tries == MOST_TRIES))
            for each in new
        ]
        due_starts = [change for _, change in starts if change]
        stored = iter(engine.write_many(due_starts, "store_result") if due_starts else ())
        for each, change in starts:
            each.tries = each.tries - 1 if change and not next(stored) else 0

    def _drop_messages(self, runs: list[EndedRun]) -> None:
        with self._setup.tenants.named(runs[0].tenant):
            engine = self._setup.engine.using(BRIEF)
        messages.drop(engine, [each.run_id for each in runs if not each.may_be_announced])
        if announced := [each.run_id for each in runs if each.may_be_announced]:
            messages.end(engine, announced, self._lease)
        self._lookout.forget(runs)
