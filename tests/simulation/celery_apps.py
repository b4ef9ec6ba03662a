"""Celery's real sender, request and tracer, around a broker that is only a list."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

import kombu
from billiard.einfo import ExceptionInfo
from celery import Celery, Task, signals
from celery.app.trace import build_tracer
from celery.exceptions import WorkerLostError
from celery.worker.request import Request
from kombu.utils import json

from result_backends.integrations.celery import CeleryBackend
from result_backends.integrations.celery.running import wrap_tracers
from result_backends.integrations.celery.workers import Worker

TASK_NAME = "job"


@dataclass(frozen=True, eq=False)
class Message:
    #: The body, the headers and the properties, as JSON.
    data: str
    task_id: str
    #: What the model knows of it. The library is told nothing of these two.
    attempt: int = 1
    series: object = field(default_factory=object)
    redelivered: bool = False

    def again(self):
        """Return the message as the broker redelivers it, which starts a series afresh."""
        return replace(self, series=object(), redelivered=True)


class Broker:
    """It is every app's producer too."""

    def __init__(self, world, on_sent):
        self._world, self._on_sent = world, on_sent
        self.connection = kombu.Connection("memory://")
        self.queued, self.delivered = [], []

    def publish(self, body, headers, correlation_id, reply_to, **options):
        properties = {"correlation_id": correlation_id, "reply_to": reply_to}
        message = Message(json.dumps([body, headers, properties]), headers["id"])
        if (act := self._world.thread.act).kind == "celery":  # a run that retries
            message = replace(message, series=act.series, attempt=act.attempt + 1)
        self.queued.append(message)
        self._on_sent(act)


def make_app(broker, url, options, track_started, function, on_stored):
    """Make one process's app. Its task calls ``function(task)``, and then ``on_stored()``."""

    class Job(Task):
        name, max_retries = TASK_NAME, None

        def run(self):
            return function(self)

        def on_success(self, *args):
            on_stored()

        on_failure = on_success

    class App(Celery):
        @cached_property
        def backend(self):
            return CeleryBackend(self, url)  # which spares Celery's slow search of entry points

        def producer_or_acquire(self, *args, **kwargs):
            return nullcontext(broker)

    app = App(set_as_current=False, fixups=[])
    app.conf.update(
        broker_url="memory://",
        result_backend_transport_options=options,
        result_extended=True,
        task_track_started=track_started,
    )
    app.register_task(Job())
    prepare_tracers(app, None)
    return app


def prepare_tracers(app, hostname):
    """Do what a worker's process does before it runs its first task."""
    for name, task in app.tasks.items():
        if not name.startswith("celery."):
            task.__trace__ = build_tracer(name, task, app.loader, hostname, app=app)
    wrap_tracers(app)


@dataclass(eq=False)
class _Consumer:
    app: Celery
    rb_worker: Worker


def receive(app, hostname, message, worker):
    """Return the request that a worker makes of a message."""
    request = _request(app, hostname, message)
    signals.task_received.send(sender=_Consumer(app, worker), request=request)
    return request


def report_lost(app, message, received):
    """Do what a worker's main process does when the child that had this request has died.

    Return whether it has stored a failure. Celery 5.7 stores none if it finds a SUCCESS.
    """
    request, events = _request(app, received.hostname, message), []
    request.send_event = lambda kind, **fields: events.append(kind)
    request.request_dict["properties"] = received.request_dict["properties"]
    try:
        raise WorkerLostError("the child was killed")
    except WorkerLostError:
        request.on_failure(ExceptionInfo())
    return "task-succeeded" not in events


def _request(app, hostname, message):
    body, headers, properties = json.loads(message.data)
    received = kombu.Message(
        json.dumps(body),
        content_type="application/json",
        content_encoding="utf-8",
        headers=headers,
        properties=properties,
        delivery_info={"routing_key": "celery", "redelivered": message.redelivered},
    )
    return Request(received, app=app, hostname=hostname)
