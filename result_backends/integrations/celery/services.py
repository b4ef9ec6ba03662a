"""The threads of a worker's main process: monitor, announcer, copier and sweeper."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from celery import bootsteps
from celery.worker import control, state

from result_backends._runtime.inbox import Empty, Inbox
from result_backends._runtime.threads import spawn
from result_backends.events import logger
from result_backends.integrations.celery import sweeper
from result_backends.integrations.celery.announcer import Announcer
from result_backends.integrations.celery.copies import FOR_CALLS, Copier
from result_backends.integrations.celery.lookout import Lookout
from result_backends.integrations.celery.monitor import Monitor
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.workers import Worker, workers
from result_backends.integrations.celery.writing import Writing

#: The most seconds for which a shutdown waits for one service, and for its last hand-over.
_TO_STOP, _TO_HAND_OVER = 3.0, 60.0


class Steps(Protocol):
    def step(self) -> float:
        """Do what is due, and return the seconds until the next step."""

    def close(self) -> None: ...


class Service:
    """Takes steps on a thread, until it is stopped or ``is_over`` says that its worker has gone."""

    def __init__(
        self, name: str, steps: Steps, is_over: Callable[[], bool], patience: float = _TO_STOP
    ) -> None:
        self._steps, self._is_over, self._patience = steps, is_over, patience
        self._stop: Inbox[None] = Inbox()
        self._stopped: Inbox[None] = Inbox()
        spawn(name, partial(self._run, name), runs_users_code=name == "sweeper")

    def _run(self, name: str) -> None:
        try:
            while not self._is_over():
                try:
                    pause = self._steps.step()
                except Exception:
                    logger.exception("the worker's %s failed, and goes on", name)
                    pause = 1.0
                with suppress(Empty):
                    self._stop.get(pause)
                    break
            self._steps.close()
        finally:
            self._stopped.put(None)

    def stop(self) -> None:
        self._stop.put(None)
        with suppress(Empty):
            self._stopped.get(self._patience)


def _running(worker: Worker) -> list[tuple[Any, int]] | None:
    """Return the worker's running requests with their starts, or None if that cannot be told."""
    if state.should_terminate is not None and state.should_terminate is not False:
        return None  # a cold shutdown drops requests without an outcome, so their leases must lapse
    node = worker.controller.hostname
    try:
        active = [request for request in state.active_requests if request.hostname == node]
    except RuntimeError:  # the main loop has changed the set
        return None
    return [(each, round(each.time_start * 1e6)) for each in active if each.time_start]


def _has_gone(worker: Worker) -> bool:
    """Return whether the worker has ended without a signal, as one in a test does."""
    has_gone = bool(worker.controller.blueprint.state == bootsteps.TERMINATE)
    if has_gone and not worker.is_shutting_down and worker in workers:
        workers.remove(worker)
    return has_gone and not worker.is_shutting_down


def start_services(worker: Worker, backends: Iterable[Writing]) -> None:
    app, node, is_over = worker.app, worker.controller.hostname, partial(_has_gone, worker)
    for backend in backends:
        setup, services = backend.rb_setup, worker.services
        if setup.lease:
            lookout = Lookout(setup, partial(_running, worker))
            monitor = Monitor(backend, node, worker.holder, lookout)
            if setup.tenants.public.rb_engine.spool:  # they stop in the opposite order
                announcer = Announcer(backend, monitor, lookout)
                services.append(Service("announcer", announcer, is_over, FOR_CALLS))
            services.append(Service("monitor", monitor, is_over, FOR_CALLS + _TO_STOP))
        if spool := setup.tenants.public.rb_engine.spool:
            spool.start()
            copier = Copier(worker, setup, Relay(app, setup))
            services.append(Service("copier", copier, is_over, _TO_HAND_OVER))
        if setup.lease or spool:
            ask = partial(sweeper.answering, app)
            steps = sweeper.Sweeper(backend, worker.holder, Relay(app, setup), ask)
            services.append(Service("sweeper", steps, is_over))


@control.inspect_command(name=sweeper.ALIVE, visible=False)  # type: ignore[untyped-decorator]
def _answer(panel: Any, **_: Any) -> dict[str, str]:
    worker = getattr(panel.consumer, "rb_worker", None)
    return {"ok": str(worker and worker.holder)}
