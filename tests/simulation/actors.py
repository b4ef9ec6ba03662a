"""The programs that the processes run. They use the library as its documentation does."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import celery.exceptions

from result_backends import Backend, BackendError, RetryPolicy, Tracker, current_task
from tests.simulation import celery_apps, internals
from tests.simulation.model import LEASE

RUNNERS = "plain", "claim", "tracker", "leased tracker", "celery"
OFFLOAD_OVER = 2000
STORE_ERRORS = BackendError, celery.exceptions.BackendError


@dataclass(frozen=True)
class Features:
    runners: tuple[str, ...]
    final_states: tuple[str, ...]
    #: "off", "named" for a folder that is asked for, or "default" for a Celery worker's own.
    spool: str
    expires: float | None
    #: Seconds by which each process's clock is ahead.
    skews: tuple[float, ...]
    #: Any of history, heartbeat, track_started, record_pending, tiers and offload.
    switches: tuple[str, ...]
    #: The only moves that whole workers make, or empty for all.
    moves: tuple[str, ...] = ()
    #: Whether tasks take steps. Only then may ``runners`` be ``once``.
    resumes: bool = False


class Again(Exception):
    """A failure that is worth another attempt."""


class Actor:
    """One process's backend, and what it can do with it. Each method runs on its own thread."""

    def __init__(self, process, world, model, features):
        self.process = process
        self._world, self._model, self._features = world, model, features
        self.app = self.backend = None
        #: The runs whose functions wait to be told what to do, each with a list for that order.
        self.waiting = {}
        #: The message and the request of each Celery run.
        self.received = {}

    def open(self, url, settings, broker):
        switches = self._features.switches
        if "celery" not in self._features.runners:
            self.backend = Backend.from_url(url, **settings)
            return
        options = {
            **settings,
            "heartbeat": LEASE if "heartbeat" in switches else None,
            "record_pending": "record_pending" in switches,
            "tracking": False,  # which the fleet has
        }
        self._worker = celery_apps.Worker(None)
        self.app = celery_apps.make_app(
            broker, url, options, "track_started" in switches, self._celery_task, self._acknowledge
        )
        self.backend = self.app.backend.store

    def send(self, task_id):
        tags = [f"sent-{task_id}"]
        if self.app:
            task = self.app.tasks[celery_apps.TASK_NAME]
            task.apply_async(task_id=task_id, headers={"tags": tags})
        else:
            self.backend.store_result(task_id, None, "PENDING", tags=tags, if_absent=True)

    def forget(self, task_id):
        act = self._world.thread.act
        self._model.forgetting(act)
        self.backend.forget(task_id)
        self._model.forgot(act)

    def write_briefly(self, task_id, reader):
        """Store a state that expires at once, after which no tier may show an earlier one."""
        began_at, model = self._world.time, self._model
        stored = self.backend.store_result(task_id, None, "PROGRESS", expires=internals.AT_ONCE)
        if stored and self.process.hindered_until < began_at:
            meta = reader.get_task_meta(task_id)
            model.check("read", not meta.exists, f"{meta.status} outlived a write that expired")

    def carry_out(self, action, target):
        internals.carry_out(self.backend, self.app, action, target)

    def report_lost(self, message, request):
        self._run.outcome_at = self._world.time
        if celery_apps.report_lost(self.app, message, request):
            self._acknowledge()

    def sweep(self, age):
        arguments = () if age is None else (age, ["STARTED", "PROGRESS", "RETRY"])
        self.backend.fail_stuck(*arguments)
        self._model.swept(self._world.thread.act)

    # Running a task.

    @property
    def _run(self):
        return self._world.thread.act

    def perform(self, message=None):
        run = self._run
        with suppress(*STORE_ERRORS):
            if run.kind == "celery":
                request = celery_apps.receive(self.app, self.process.name, message, self._worker)
                self.received[run] = message, request
                request.execute()
            elif run.kind == "plain":
                self._run_plainly(run.task_id)
            elif run.kind == "claim":
                self._run_claimed(run.task_id)
            else:
                self._run_tracked(run.task_id, LEASE if run.claims else None)
        run.ended = True

    def _run_plainly(self, task_id):
        backend = self.backend
        if not backend.mark_as_started(task_id, name="plain"):
            return
        try:
            value = self._function(partial(backend.mark_as_started, task_id), None)
        except Again as error:
            backend.mark_as_retry(task_id, error)
        except ValueError as error:
            backend.mark_as_failure(task_id, error)
            self._acknowledge()
        else:
            backend.mark_as_done(task_id, value)
            self._acknowledge()

    def _run_claimed(self, task_id):
        if not (task := self.backend.claim(task_id, lease=LEASE, name="claimed")):
            return
        with task:
            try:
                value = self._function(task.progress, task)
            except Again:
                return  # which gives the lease up
            except ValueError as error:
                task.fail(error)
            else:
                task.done(value)
            self._acknowledge()

    def _run_tracked(self, task_id, lease):
        def tracked():
            return self._function(current_task().progress, current_task())

        policy = RetryPolicy(None, backoff=1, retry_on=Again)
        Tracker(self.backend, policy, lease=lease).run(task_id, tracked)
        self._acknowledge()

    def _celery_task(self, task):
        def progress(value):
            task.update_state(state="PROGRESS", meta=value)

        try:
            return self._function(progress, current_task() if self._run.leased else None)
        except Again as error:
            raise task.retry(exc=error, countdown=1) from None

    def _function(self, progress, task):
        """Be the task's own function, which does what the moves tell it to."""
        run = self._run
        run.entered_at = min(run.entered_at, self._world.time)
        while (order := self._next_order()) not in ("succeed", "fail", "retry"):
            with suppress(*STORE_ERRORS):
                if order == "progress":
                    progress({"run": run.name})
                elif order == "emit":
                    self._emit(task)
                elif task:
                    self._model.looked(run, task.cancelled)
        if order == "retry":
            raise Again(run.name)
        run.outcome_at = self._world.time
        if order == "fail":
            raise ValueError(run.name)
        return run.name.ljust(OFFLOAD_OVER + 1 if "offload" in self._features.switches else 0)

    def _next_order(self):
        orders = self.waiting[self._run] = []
        self._world.wait(orders.__len__)
        del self.waiting[self._run]
        return orders[0]

    def _emit(self, task):
        run, model = self._run, self._model
        was_fenced = run.claims and not model.holds_record(run)
        accepted = task.emit(run.name) if task else self.backend.emit(run.task_id, run.name)
        if was_fenced and not model.holds_record(run):
            model.check("fence", not accepted, f"the item of {run.name} was accepted")

    def _acknowledge(self):
        if self._run.outcome_at <= self._world.time:
            self._run.acknowledged_at = self._world.time
