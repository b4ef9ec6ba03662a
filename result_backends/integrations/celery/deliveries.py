"""Deliveries: each message that a worker receives is one run, with a place among the attempts.

The worker's main process names the run when the message arrives, so that it and the child that
runs the task write under the same run id. A message that a run sends under its own id, as a retry
does, carries the next place in a header.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack
from weakref import WeakKeyDictionary, WeakValueDictionary

from celery import signals, states
from celery.app.task import Context

from result_backends._engine.engine import Engine
from result_backends._model import ABORTED, CANCELLED_STATES, Change, new_token
from result_backends._runs.order import Place
from result_backends._runs.run import Role, Run, WriteTerms
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.translation import fields_of, name_of, our_id
from result_backends.integrations.celery.workers import in_worker

#: The header of a message that holds its ``Place``.
HEADER = "rb_place"
#: The key of a request's ``properties`` that holds its ``Delivery``. Unlike the request's headers,
#: these are not copied into a message that is made from it.
_PROPERTY = "rb_delivery"
_NOT_PROGRESS = states.READY_STATES | {states.PENDING, states.RETRY, ABORTED}

#: The received messages that the main process itself sends again if their child dies, by task id.
_retried_when_lost: WeakValueDictionary[str, Any] = WeakValueDictionary()


class Delivery(NamedTuple):
    run_id: int
    place: Place


def _with_delivery(properties: Any, headers: Any, delivery_info: Any) -> dict[str, Any]:
    """Return a received message's properties, with a new run id and the message's place."""
    is_redelivered = delivery_info and delivery_info.get("redelivered")
    place = Place.from_text(headers.get(HEADER) if headers and not is_redelivered else None)
    return {**(properties or {}), _PROPERTY: [new_token(), *place]}


def _delivery_in(properties: Mapping[str, Any]) -> Delivery:
    run_id, series, attempt = properties[_PROPERTY]
    return Delivery(run_id, Place(series, attempt))


def _on_received(request: Any, **_: Any) -> None:
    given = request.request_dict
    given["properties"] = _with_delivery(
        given.get("properties"), request.message.headers, request.delivery_info
    )
    given.pop(HEADER, None)  # so that the task sees only its sender's headers
    if getattr(request.task, "retry_on_worker_lost", False):  # since Celery 5.7
        _retried_when_lost[request.id] = request


def _delivery_of(request: Any) -> Delivery | None:
    """Return the delivery that a request stands for, or None if no worker has received it."""
    if not isinstance(request, Context) or request.is_eager or not request.hostname:
        return None
    if _PROPERTY not in (request.properties or ()):
        if not in_worker():
            return None
        # Celery announces no message that is revoked on arrival, and this module may load late.
        request.properties = _with_delivery(
            request.properties, request.headers, request.delivery_info
        )
    return _delivery_in(request.properties)


def set_place(headers: dict[str, Any], task_id: Any) -> None:
    """Give a message the next place if its own task's run is sending it, and otherwise none."""
    if task := current_worker_task():
        delivery = _delivery_of(task.request) if task.request.id == task_id else None
    elif lost := _retried_when_lost.get(task_id):
        delivery = _delivery_in(lost.request_dict["properties"])
    else:
        delivery = None
    if delivery:
        headers[HEADER] = delivery.place.next().to_text()
    else:
        headers.pop(HEADER, None)  # its sender may have copied another message's headers


def states_to_spare(state: str, starts: bool) -> frozenset[str]:
    """Return the states, besides the final ones, that a task's own write must not replace."""
    if starts:  # an abort that was sent while the task was queued stays, for it to see
        return frozenset({ABORTED})
    return frozenset() if state in _NOT_PROGRESS else CANCELLED_STATES


class CeleryRun(Run):
    """Makes the writes of one delivery, in the child that runs it or in the main process."""

    def __init__(self, engine: Engine, setup: Setup, request: Any, delivery: Delivery) -> None:
        # Celery clears this flag on the request with which it runs a task, and on no other.
        role = Role.SUPERVISOR if request.called_directly else Role.WORKER
        fields = fields_of(request, request.id)
        super().__init__(
            engine,
            our_id(request.id),
            role,
            name=name_of(request),
            lease=setup.heartbeat if role is Role.WORKER else None,
            run_id=delivery.run_id,
            place=delivery.place,
            attempt=fields["attempt"],
            fields=fields,
        )
        self._setup = setup

    def prepare(
        self, state: str, result: Any, traceback: str | None = None, **terms: Unpack[WriteTerms]
    ) -> Callable[[], Change]:
        """Apply Celery's rules to a write, which may also come from ``current_task()``."""
        spared = states_to_spare(state, terms.get("starts", False))
        terms["never"] = self.engine.settings.final_states | spared
        terms["history"], terms["exact_state"] = self._setup.history_of(state), True
        return super().prepare(state, result, traceback, **terms)


class _Runs:
    """Keeps one store's run of each request, for as long as Celery keeps the request."""

    def __init__(self, engine: Engine) -> None:
        self.by_request: WeakKeyDictionary[Any, Run] = WeakKeyDictionary()


def run_for(engine: Engine, setup: Setup, task_id: str, request: Any) -> Run | None:
    """Return the run that makes this write, or None if the write is for no delivery.

    A write for the task that this thread is running is that run's, whatever its request.
    """
    task = current_worker_task()
    if task is not None and (running := task.request).id == task_id:
        request = running
    if (delivery := _delivery_of(request)) is None or request.id != task_id:
        return None
    runs = engine.service(_Runs).get().by_request
    return runs.get(request) or runs.setdefault(
        request, CeleryRun(engine, setup, request, delivery)
    )


signals.task_received.connect(_on_received)
