"""The monitor, by which a worker's main process stores that it lives, and what it is running.

It looks at the running tasks ten times a second, so a short task costs it nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from celery.app.task import Context

from result_backends._runs import messages
from result_backends._runs.callers import run_now
from result_backends._runs.leases import SignOfLife, retry_pause
from result_backends._runtime import clock
from result_backends._runtime.batching import MOST_WAITING
from result_backends._runtime.process import process_mark
from result_backends._upkeep.roster import Member, Roster, RosterTask
from result_backends.errors import BackendError
from result_backends.integrations.celery import deliveries, main_loop
from result_backends.integrations.celery.announcer import Announcer
from result_backends.integrations.celery.internals import ignores_result
from result_backends.integrations.celery.long_tasks import LongTask, by_tenant, start_over
from result_backends.integrations.celery.runs import BRIEF, CeleryRun
from result_backends.integrations.celery.writing import Writing

#: Seconds after which a running task is stored as STARTED, and between two looks.
_LONG, _LOOK_EVERY = 0.25, 0.1
#: A record that changes under this many tries is left as it is.
_MOST_TRIES = 3


class Monitor:
    """Serves one worker and one backend. ``running`` gives its requests, each with its start."""

    def __init__(
        self,
        backend: Writing,
        node: str,
        holder: int,
        running: Callable[[], Iterable[tuple[Any, int]] | None],
    ) -> None:
        self._backend, self._setup, self._running = backend, backend.rb_setup, running
        lease = self._lease = self._setup.lease or 0.0
        self._engine = self._setup.tenants.public.rb_engine.using(BRIEF)
        self._roster, self._sign = Roster(self._engine, lease), SignOfLife(lease, holder)
        self._member = Member(holder, lease, node, process_mark())
        self._announcer = Announcer(backend, self._member)
        #: By run id. A task that is none of this monitor's business has None.
        self._long: dict[int, LongTask | None] = {}
        #: The tasks that have ended, and whose messages are yet to be removed.
        self._ended: list[LongTask] = []
        self._listed: tuple[RosterTask, ...] | None = None
        self._enrol_at = self._retry_at = -math.inf
        self._outages = self._engine.outage.ended

    def step(self) -> float:
        """Do whatever is due, and return the seconds until the next look."""
        if (running := self._running()) is not None:
            self._take_note_of(running)
        spool = self._engine.spool
        if spool and spool.store_is_down():  # before the seconds that another try takes
            self._announcer.tell_of_running(self._tasks())
        if clock.monotonic() >= self._retry_at:
            try:
                self._show_life()
                self._store_list()
                for tasks in by_tenant(self._tasks()):
                    self._store_starts(tasks)
                for tasks in by_tenant(self._ended):
                    self._drop_messages(tasks)
            except BackendError:  # which has been logged
                self._retry_at = clock.monotonic() + min(1.0, retry_pause(self._lease))
        if spool and clock.monotonic() < self._retry_at:
            self._announce()
        return min(_LOOK_EVERY, self._lease / 6)

    def close(self) -> None:
        """Leave the roster, unless a task has been cut off or its outcome has yet to arrive."""
        spool = self._engine.spool
        self._retry_at = math.inf if spool and spool.store_is_down() else -math.inf
        self.step()
        has_work_left = any(self._long.values()) or self._ended or (spool and spool.has_entries())
        if self._retry_at == -math.inf and not has_work_left:
            with suppress(BackendError):
                self._roster.remove(self._member.holder)
        for each in self._tasks():
            if each.run.lease:
                each.run.lease.drop()

    def _take_note_of(self, running: Iterable[tuple[Any, int]]) -> None:
        seen, long_ago = set[int](), clock.now() - _LONG * 1e6
        for request, started_at in running:
            if delivery := deliveries.delivery_in(request.request_dict):
                seen.add(delivery.run_id)
                if started_at <= long_ago and delivery.run_id not in self._long:
                    self._long[delivery.run_id] = None  # in case it cannot be described
                    self._long[delivery.run_id] = self._begin(request, delivery, started_at)
        if main_loop.is_busy():  # it may be storing a lost task's failure, which ends that run
            return
        for run_id in self._long.keys() - seen:
            if ended := self._long.pop(run_id):
                ended.run.standing.is_spooled = ended.is_spooled()
                ended.run.end()
                if (
                    ended.message_due > -math.inf
                    or ended.may_be_announced
                    or ended.task.track_started
                    or self._setup.heartbeat
                ):
                    self._ended.append(ended)  # the store may know that it has begun

    def _announce(self) -> None:
        self._announcer.tell_of_running(self._tasks())
        self._announcer.tell_of_ended(self._ended)
        if len(self._ended) > MOST_WAITING:
            self._ended = [each for each in self._ended if not each.is_relayed][-MOST_WAITING:]

    def _tasks(self) -> list[LongTask]:
        return [*filter(None, self._long.values())]

    def _begin(
        self, request: Any, delivery: deliveries.Delivery, started_at: int
    ) -> LongTask | None:
        setup, task = self._setup, request.task
        if not delivery.holder or getattr(task.backend, "rb_setup", None) is not setup:
            return None
        *_, embedded = request.message.payload if request.content_type else request.body
        given = {"args": request.args, "kwargs": request.kwargs, **(embedded or {})}
        arrived = Context(dict(request.request_dict), **given)
        has_record = not ignores_result(task, arrived)
        has_sequel = arrived.chord or arrived.chain or arrived.errbacks
        if not (has_record or (has_sequel and delivery.holder > 0)):
            return None
        with setup.tenants.of_request(arrived):
            run = CeleryRun(setup.engine, setup, arrived, delivery, started_at)
            tenant = setup.tenants.name()
        if has_record:
            run_now(run.take_lease())
        return LongTask(tenant, task, run, _MOST_TRIES if has_record else 0)

    def _show_life(self) -> None:
        if self._outages != (outages := self._engine.outage.ended):
            # None of these writes waits for the disk, so a server that has crashed may lack them.
            self._outages, self._enrol_at = outages, -math.inf
            for each in self._tasks():
                each.message_due = min(each.message_due, clock.monotonic())
                each.tries = _MOST_TRIES if each.run.lease else 0
        if not self._sign.is_fresh():
            self._sign.write(self._engine, "renew")
        if clock.monotonic() >= self._enrol_at:
            self._listed = None  # the store may have lost it, or a sweep have taken it for dead
            self._store_list()
            if self._roster.enrol(self._member.holder):
                self._enrol_at = clock.monotonic() + self._lease / 3

    def _store_list(self) -> None:
        listed = tuple(RosterTask(t.tenant, t.run.task_id, t.run.id) for t in self._tasks())
        if listed != self._listed:
            self._engine.write(self._roster.storing(self._member._replace(tasks=listed)), "roster")
            self._listed = listed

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
        task_ids = list({each.run.task_id: None for each in new})
        found = engine.read_many(task_ids, "get_task_meta", heads=True, fresh=True)
        starts = [(each, start_over(each.run, found.get(each.run.task_id))) for each in new]
        due_starts = [change for _, change in starts if change]
        stored = iter(engine.write_many(due_starts, "store_result") if due_starts else ())
        for each, change in starts:
            each.tries = each.tries - 1 if change and not next(stored) else 0

    def _drop_messages(self, tasks: list[LongTask]) -> None:
        engine = tasks[0].run.engine.using(BRIEF)
        messages.drop(engine, [each.run.id for each in tasks if not each.may_be_announced])
        if announced := [each.run.id for each in tasks if each.may_be_announced]:
            messages.end(engine, announced, self._lease)
        self._ended = [each for each in self._ended if each.tenant != tasks[0].tenant]
