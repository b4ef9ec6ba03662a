"""Hooking into a worker: what starts with it, what each message passes, and what ends with it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import signals
from celery.app.task import Context
from celery.exceptions import NotRegistered, WorkerLostError
from kombu.exceptions import ContentDisallowed, DecodeError

from result_backends._journal.thinning import Thinning
from result_backends._runs.queued import Queued
from result_backends._runtime.threads import spawn
from result_backends.integrations.celery import cancelling, deliveries, internals, main_loop
from result_backends.integrations.celery.config import open_setups, open_spools
from result_backends.integrations.celery.ending import Ending
from result_backends.integrations.celery.running import wrap_tracers
from result_backends.integrations.celery.workers import Worker, worker_of, workers
from result_backends.integrations.celery.writing import Writing

#: What a worker's pool raises for a child that has died.
_LOSSES = WorkerLostError, SystemExit, KeyboardInterrupt


def on_worker_init(sender: Any, **_: Any) -> None:
    worker_of(sender)
    # A child that is spawned, and not forked, then has these hooks too.
    conf = sender.app.conf
    conf.include = tuple({*conf.include, __name__})


def _adopt(consumer: Any) -> Worker:
    """Start what a worker runs in its main process, unless that has been done."""
    if (known := getattr(consumer, "rb_worker", None)) is not None:
        return known  # type: ignore[no-any-return]
    app = consumer.app
    ours = [task.backend for task in app.tasks.values() if isinstance(task.backend, Writing)]
    worker = consumer.rb_worker = (worker_of if ours else Worker)(consumer.controller)
    if ours:
        from result_backends.integrations.celery.services import start_services

        worker.has_children = internals.has_child_processes(consumer.pool)
        main_loop.loops.add(main_loop.here())
        consumer.update_strategies = partial(_wrap_tasks, consumer, consumer.update_strategies)
        _wrap_tasks(consumer)
        start_services(worker, {id(each.rb_setup): each for each in ours}.values())
    return worker


def _wrap_tasks(consumer: Any, prepare: Callable[[], None] | None = None) -> None:
    """Wrap what receives and what runs each task. Celery makes both anew when it reconnects."""
    if prepare:
        prepare()
    wrap_tracers(consumer.app)
    for name, handle in consumer.strategies.items():
        consumer.strategies[name] = partial(_handle, consumer.controller.state.revoked, handle)


def _handle(revoked: Any, handle: Callable[..., Any], message: Any, *args: Any, **rest: Any) -> Any:
    """Let an operator's retry run, though the worker remembers that its id was once revoked."""
    if revoked and deliveries.is_rerun(message.headers):
        revoked.discard(message.headers.get("id"))
    return handle(message, *args, **rest)


def _on_received(sender: Any, request: Any, **_: Any) -> None:
    worker, task = _adopt(sender), request.task
    if not isinstance(backend := task.backend, Writing):
        return
    setup = backend.rb_setup
    # A lapse fails no task that the broker will deliver again, or that could itself have caused it.
    is_firm = (worker.has_children or setup.heartbeat) and not task.acks_late
    holder = worker.holder if is_firm else -worker.holder
    deliveries.receive(request, holder if setup.lease else 0)
    if "rb_discards" not in vars(kind := type(request)):
        kind.rb_discards, kind.on_failure = True, _discarding(kind.on_failure)


def _discarding(on_failure: Callable[..., Any]) -> Callable[..., Any]:
    """Return a request's ``on_failure``, which also treats a discarded task as a revoked one.

    A chord's member whose child was lost after storing its value still counts as a success.
    """

    def either(request: Any, exc_info: Any, *args: Any, **keywords: Any) -> Any:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if isinstance(error, cancelling.Discarded):
            return internals.discard_as_revoked(request, str(error))
        backend = request.task.backend
        if isinstance(error, _LOSSES) and request.chord and isinstance(backend, Ending):
            backend.rb_report_lost(internals.context_of(request))
        return on_failure(request, exc_info, *args, **keywords)

    return either


def _on_unknown(sender: Any, message: Any, name: str, id: str, **_: Any) -> None:
    if isinstance(backend := sender.app.backend, Ending):
        given = {**(message.headers or {}), "id": id, "task": name}
        with suppress(ContentDisallowed, DecodeError):
            if isinstance(body := message.payload, dict):  # as in protocol 1
                given |= body
            else:
                given |= {"args": body[0], "kwargs": body[1], **(body[2] or {})}
            route = {**message.delivery_info, "priority": message.properties.get("priority")}
            given |= {"hostname": sender.hostname, "delivery_info": route}
        backend.rb_end_unknown(Context(given), NotRegistered(name))


def _on_worker_ready(sender: Any, **_: Any) -> None:
    _adopt(sender)


def _on_process_init(**_: Any) -> None:
    app = workers[-1].app if workers else internals.default_app()
    wrap_tracers(app)
    if workers:  # on a thread, because Celery kills a child that takes long to start
        spawn("spool", partial(_start_replaying, app))


def _start_replaying(app: Any) -> None:
    app.backend  # noqa: B018 (Celery opens it on first use)
    for spool in open_spools():
        spool.start()


def _on_process_shutdown(**_: Any) -> None:
    for engine in (store.rb_engine for setup in open_setups() for store in setup.tenants.opened()):
        for each in engine.service(Queued), engine.service(Thinning):
            if service := each.pop():
                service.close()
    for spool in open_spools():
        spool.close()


def _on_shutting_down(**_: Any) -> None:
    for worker in workers:
        worker.is_shutting_down = True


def _on_worker_shutdown(sender: Any, **_: Any) -> None:
    for worker in [each for each in workers if each.controller is sender]:
        worker.is_shutting_down = True
        while worker.services:
            worker.services.pop().stop()
        if worker in workers:
            workers.remove(worker)
    _on_process_shutdown()


signals.worker_init.connect(on_worker_init)
signals.worker_ready.connect(_on_worker_ready)
signals.task_received.connect(_on_received)
signals.task_unknown.connect(_on_unknown)
signals.worker_process_init.connect(_on_process_init)
signals.worker_process_shutdown.connect(_on_process_shutdown)
signals.worker_shutting_down.connect(_on_shutting_down)
signals.worker_shutdown.connect(_on_worker_shutdown)
