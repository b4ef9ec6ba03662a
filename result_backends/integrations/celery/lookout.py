"""The lookout, which notices that a worker's tasks have run for long, and that they have ended.

It never calls the store or the broker, so a thread that waits for one holds up no other.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from celery.app.task import Context

from result_backends._runs.leases import USUAL_LEASE, retry_pause
from result_backends._runtime import clock
from result_backends._runtime.batching import MOST_WAITING
from result_backends._spool import spool_of
from result_backends.integrations.celery import deliveries, main_loop
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import ignores_result
from result_backends.integrations.celery.long_tasks import EndedRun, LongTask, by_tenant
from result_backends.integrations.celery.runs import MOST_TRIES, CeleryRun

#: Seconds after which a running task is stored as STARTED, and between two looks.
_LONG, _LOOK_EVERY = 0.25, 0.1


class Lookout:
    """Serves a monitor and its announcer. ``running`` gives each request, with its start."""

    def __init__(
        self, setup: Setup, running: Callable[[], Iterable[tuple[Any, int]] | None]
    ) -> None:
        self._setup, self._running = setup, running
        soon = retry_pause(setup.lease or USUAL_LEASE)
        #: Seconds between two looks, and before a call that has failed is made again.
        self.pause, self.retry_pause = min(_LOOK_EVERY, soon), min(1.0, soon)
        self._lock = threading.Lock()
        #: By run id. A task that is none of this backend's business has None.
        self._long: dict[int, LongTask | None] = {}
        self._ended: dict[int, EndedRun] = {}
        #: The runs that have ended, and still hold their leases.
        self._to_close: list[CeleryRun] = []

    def look(self) -> None:
        with self._lock:
            if (running := self._running()) is not None:
                self._take_note_of(running)

    def tasks(self) -> list[LongTask]:
        with self._lock:
            return [*filter(None, self._long.values())]

    def take_unannounced(self) -> list[LongTask]:
        """Return the tasks that a sweep would miss. From now on, the broker may know of them."""
        with self._lock:
            firm = [each for each in self._long.values() if each and each.is_firm]
            new = [each for each in firm if not each.is_stored and each.announced is None]
            for each in new:
                each.may_be_announced = True
            return new

    def ended(self) -> list[EndedRun]:
        with self._lock:
            return list(self._ended.values())

    def forget(self, runs: Iterable[EndedRun]) -> None:
        with self._lock:
            for each in runs:
                self._ended.pop(each.run_id, None)

    def close_runs(self) -> None:
        """Give up the leases of ended runs. It is for the thread that stores their starts."""
        with self._lock:
            runs, self._to_close = self._to_close, []
        for run in runs:
            run.end()

    def _take_note_of(self, running: Iterable[tuple[Any, int]]) -> None:
        seen, long_ago = set[int](), clock.now() - _LONG * 1e6
        for request, started_at in running:
            if delivery := deliveries.delivery_in(request.request_dict):
                seen.add(delivery.run_id)
                if started_at <= long_ago and delivery.run_id not in self._long:
                    self._long[delivery.run_id] = None  # in case it cannot be described
                    self._long[delivery.run_id] = self._begin(request, delivery, started_at)
        ended = []
        for run_id in self._long.keys() - seen:
            if (task := self._long[run_id]) is None:
                del self._long[run_id]
            elif not main_loop.is_busy_with(task.run.task_id):  # which may store its failure
                del self._long[run_id]
                ended.append(task)
        for tasks in by_tenant(ended):
            self._end(tasks)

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
        run.request = None  # its lease may outlast it by a whole outage, and must keep no arguments
        if has_record and setup.lease:
            run.add_lease(setup.lease, delivery.holder)
            run.count_as_running()
        return LongTask(tenant, task, arrived, run, MOST_TRIES if has_record else 0)

    def _end(self, tasks: list[LongTask]) -> None:
        spool = spool_of(tasks[0].run.engine)
        uncopied = spool.uncopied_of(task.run.task_id for task in tasks) if spool else {}
        for task in tasks:
            run, files = task.run, uncopied.get(task.run.task_id, [])
            is_spooled = bool(files or (spool and spool.has_entries_of(run.task_id)))
            run.standing.is_spooled = is_spooled
            if run.lease and len(self._ended) >= MOST_WAITING and not task.has_stored_message:
                run.lease.drop()
            self._to_close.append(run)
            self._ended[run.id] = EndedRun(
                task.tenant, run.task_id, run.id, is_spooled, files, task.may_be_announced
            )
        for oldest in list(islice(self._ended, max(0, len(self._ended) - MOST_WAITING))):
            del self._ended[oldest]
