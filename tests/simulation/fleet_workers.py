"""Prefork workers for the fleet: Celery's real requests and tracers, and the library's services."""

import copy
import math
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace

import kombu
import pytest
from billiard.einfo import ExceptionInfo
from celery import Celery, Task
from celery.app import trace
from celery.exceptions import WorkerLostError
from kombu.utils import json

from result_backends._runtime import clock
from result_backends._upkeep.roster import Roster
from result_backends.integrations.celery import (
    CeleryBackend,
    config,
    main_loop,
    monitor,
    services,
    sweeper,
    workers,
    writing,
)
from result_backends.integrations.celery.announcer import Announcer
from result_backends.integrations.celery.copies import Copier
from result_backends.integrations.celery.lookout import Lookout
from result_backends.integrations.celery.relay import Relay
from tests.simulation import celery_apps
from tests.simulation.celery_apps import Message
from tests.simulation.model import LEASE
from tests.simulation.simulation import WORKERS
from tests.simulation.world import Process

#: Seconds in which a task is noticed, its store is found slow, and the broker is told.
_TO_ANNOUNCE = 1.0


class Broker:
    """It is every app's producer too, and never fails."""

    def __init__(self, world):
        self._world, self.connection = world, kombu.Connection("memory://")
        self.queued = []
        #: The relay's messages, each with the process that has taken it, if any.
        self.relayed = {}
        #: The process that is killed as soon as it has sent a task.
        self.doomed = None

    def publish(self, body, headers, correlation_id, reply_to, **options):
        properties = {"correlation_id": correlation_id, "reply_to": reply_to}
        self.queued.append(Message(json.dumps([body, headers, properties]), headers["id"]))
        if self._world.thread.process is self.doomed:
            self.doomed.killed = True
            self._world.wait(bool)

    def relay(self, body):
        self.relayed[Message(json.dumps(body), "")] = None
        return True

    def take_relayed(self):
        for message, taker in self.relayed.items():
            if taker is None or taker.killed:
                self.relayed[message] = self._world.thread.process
                return SimpleNamespace(
                    decode=partial(json.loads, message.data),
                    ack=partial(self.relayed.pop, message),
                    requeue=partial(self.relayed.update, {message: None}),
                )
        return None


@contextmanager
def running_on(broker, world):
    """Give each worker a machine of its own, a short lease, and that broker's relay."""

    def is_storing_its_loss(task_id):
        main, name = world.thread.process, f"loss of {task_id}"
        return any(each.name == name and each.process is main for each in world.threads())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(main_loop, "is_busy_with", is_storing_its_loss)
        patch.setattr(Relay, "_publish", lambda relay, body: broker.relay(body))
        patch.setattr(Relay, "_waiting", lambda relay: iter(broker.take_relayed, None))
        patch.setattr(writing, "in_worker", lambda: world.thread.process.name in WORKERS)
        patch.setattr(monitor, "process_mark", str)
        patch.setattr(config, "USUAL_LEASE", LEASE)
        yield


def make_app(broker, url, options, function):
    class Early(Task):
        name, max_retries = "early", None

        def run(self, *value):
            return function(self)

    class Late(Early):
        name, acks_late = "late", True

    class App(Celery):
        @cached_property
        def backend(self):
            return CeleryBackend(self, url)  # which spares Celery's slow search of entry points

        def producer_or_acquire(self, *args, **kwargs):
            return nullcontext(broker)

    app = App(set_as_current=False, fixups=[])
    app.conf.update(broker_url="memory://", result_backend_transport_options=options)
    app.register_task(Early())
    app.register_task(Late())
    return app


def signature(app, task_id, is_late):
    return app.signature("late" if is_late else "early").set(task_id=task_id)


class Worker:
    """A main process, and one child that runs any number of tasks. ``fleet`` has all by name."""

    def __init__(self, world, broker, name, skew, new_app, fleet):
        self._world, self._broker, self._new_app, self._fleet = world, broker, new_app, fleet
        self.name, self.main = name, Process(name, skew)
        self._app = new_app(self.main)
        self._own = workers.Worker(
            SimpleNamespace(app=self._app, time_limit=None, soft_time_limit=None), has_children=True
        )
        self.runs, self._children = [], []
        #: By run: the requests that are running, with their starts, and unacknowledged messages.
        self._active, self._unacknowledged = {}, {}
        self._answers_since = -math.inf
        self._start_child()
        self._on_main("start", self._start_services)

    def _on_main(self, name, call):
        self._world.run(self._world.spawn(name, self.main, call))

    def _start_child(self):
        self.child = Process(self.name, self.main.skew)
        self._children.append(self.child)
        self._childs_app = app = self._new_app(self.child)
        celery_apps.prepare_tracers(app, self.name)
        start = app.backend.store.rb_engine.spool.start
        self._world.run(self._world.spawn("start", self.child, start))

    def _start_services(self):
        backend, holder = self._app.backend, self._own.holder
        backend.store.rb_engine.spool.start()
        relay = Relay(self._app, backend.rb_setup)
        lookout = Lookout(backend.rb_setup, lambda: [*self._active.values()])
        its_monitor = monitor.Monitor(backend, self.name, holder, lookout)
        steps = {
            "monitor": its_monitor,
            "announcer": Announcer(backend, its_monitor, lookout),
            "copier": Copier(self._own, backend.rb_setup, relay),
            "sweeper": sweeper.Sweeper(backend, holder, relay, self._ask),
        }
        for name, each in steps.items():
            services.Service(name, each, bool)

    def _ask(self, members):
        now = self._world.time
        return {each._own.holder for each in self._fleet.values() if each.has_answered_since(now)}

    def has_answered_since(self, moment):
        return self._answers_since <= moment

    def hindered_until(self, network):
        if self.name in network.cut_off:
            return math.inf
        return max(map(network.hindered_until, (self.main, self.child)))

    def is_enrolled(self, store):
        return self._own.holder in Roster(store.rb_engine, 1).holders()

    def is_known(self, run, meta):
        """Return whether a task is ready or its start is stored, and any report has been made."""
        is_started = meta.status in ("STARTED", "PROGRESS") and meta.attempt == run.attempt
        is_old = run.began_at + 0.5 < min(self._world.time, run.ended_at)
        return (is_started and is_old) or (meta.ready and run.ended_at < math.inf)

    def has_announced(self, run):
        """Return whether a task has run for long enough to be known, through store or broker."""
        is_old = run.began_at + _TO_ANNOUNCE < self._world.time and run.returned_at == math.inf
        return is_old and run in self._active and self.has_answered_since(run.began_at)

    def receive(self, message, run):
        self._broker.queued.remove(message)
        self._unacknowledged[run] = message
        self.runs.append(run)
        run.ended_at = math.inf
        self._on_main("receive", partial(self._receive, message, run))
        self._world.run(self._world.spawn(run.name, self.child, partial(self._run, run), run))

    def _receive(self, message, run):
        request = celery_apps.receive(self._app, self.name, message, self._own)
        request._on_ack = lambda *args: self._unacknowledged.pop(run)
        request.on_reject = lambda *args: self._unacknowledged.pop(run)
        run.attempt = request.request_dict["retries"] + 1
        self._active[run] = request, clock.now()
        if not request.task.acks_late:
            request.acknowledge()

    def _run(self, run):
        request, _ = self._active[run]
        arguments = copy.deepcopy(request.request_dict), request.body, "application/json", "utf-8"
        answer = trace.trace_task_ret(request.type, request.id, *arguments, app=self._childs_app)
        self._world.spawn("answer", self.main, partial(self._end, run, request.on_success, answer))

    def _end(self, run, handle, answer):
        if self._active.pop(run, None):
            handle(answer)
            run.ended_at = self._world.time

    def lose_child(self):
        self.child.killed = True
        for run, (request, _) in list(self._active.items()):
            run.has_outcome = False
            try:
                raise WorkerLostError("the child was killed")
            except WorkerLostError:
                end = partial(self._end, run, request.on_failure, ExceptionInfo())
                self._on_main(f"loss of {run.task_id}", end)
        self._start_child()

    def pause_or_resume(self):
        for process in self.main, self.child:
            process.paused, process.hindered_until = not process.paused, self._world.time
        self._answers_since = math.inf if self.main.paused else self._world.time

    def begin_shutdown(self):
        self._own.is_shutting_down, self._answers_since = True, math.inf

    def kill(self):
        self.main.killed = self.child.killed = True
        self._answers_since = math.inf
        for message in self._unacknowledged.values():
            self._broker.queued.append(replace(message, redelivered=True))
