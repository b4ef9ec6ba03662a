"""What happens as a task is sent: its message gains headers, and its record says PENDING."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any, NamedTuple

from celery import current_app, signals

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._model import LONGEST_ID, PENDING, Change, RunInfo, new_token
from result_backends._model.order import Place
from result_backends._runs import queued
from result_backends._runs.sending_times import Sending
from result_backends._runtime import clock
from result_backends.integrations._runs import tags_in
from result_backends.integrations.celery import deliveries, hiding, running
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.deliveries import Delivery, Sent
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.steps import Step, steps_of, stores_no_result, task_named
from result_backends.integrations.celery.translation import Meta, our_id, workflow_fields
from result_backends.integrations.celery.writing import Writing

#: The header by which an operator's retry says so, until the message has its ``Sent``.
RERUN_HEADER = "rb_rerun"
#: Seconds for which PENDING outlasts a message that expires.
_AFTER_EXPIRY = 60.0


class _Background(NamedTuple):
    queue: queued.Queued
    pending: list[Change]
    sending: Sending | None


#: The backend that has heard of the task which this thread is about to send, and that task's id.
_announced: ContextVar[tuple[Writing, Any] | None] = ContextVar("sending", default=None)
#: What to store once the broker has that task.
_to_store: ContextVar[_Background | None] = ContextVar("sent", default=None)


class _Message(NamedTuple):
    task_id: str
    name: str
    headers: Meta
    #: The fields of its record.
    fields: Meta
    #: The seconds for which the broker keeps it, if not for ever.
    expires_in: float | None
    #: Is None if the message begins a workflow.
    workflow_at: int | None


def announce(backend: Writing, task_id: Any) -> None:
    """Take note that a task is about to be sent. Its name and headers come with a signal."""
    _announced.set((backend, task_id))


def _backend_for(task_id: Any, name: str, headers: Meta) -> Writing | None:
    """Return the backend that stores this task's result, if it is one of ours."""
    announced = _announced.get()
    _announced.set(None)
    if announced and announced[1] == task_id:
        app = announced[0].app
    elif headers.get("ignore_result"):  # which Celery does not announce
        app = current_app
        if not str(app.backend_cls or app.conf.result_backend).startswith("rb+"):
            return None
    else:
        return None
    backend = (task_named(app, name) or app).backend
    return backend if isinstance(backend, Writing) else None


def _delivery_that_sends(task_id: Any) -> Delivery | None:
    """Return the delivery whose own task is being sent again, as by a retry."""
    if task := current_worker_task():
        return deliveries.delivery_of(task.request) if task.request.id == task_id else None
    lost = deliveries.retried_when_lost.get(task_id)
    return deliveries.delivery_in(lost.request_dict) if lost else None


def _workflow_of(task_ids: Iterable[Any], is_replacement: bool = False) -> int | None:
    """Return the ``workflow_at`` for tasks that this thread sends, or None if they begin one."""
    if (of_chord := deliveries.of_chord.get()) is not None:
        return of_chord
    return parent.workflow_of(task_ids, is_replacement) if (parent := running.current()) else None


def _stores_time(engine: Engine, task_id: str) -> int:
    """Return the time by the store's clock, as far as that is known without asking."""
    return clock.now() + engine.clock_lag(task_id)


def _before_publish(
    sender: str, properties: Meta, body: Any, headers: Meta, routing_key: Any = None, **_: Any
) -> None:
    task_id = headers.get("id") or properties.get("correlation_id")  # as in protocol 1
    _to_store.set(None)
    for header in deliveries.PLACE, deliveries.SENT:
        headers.pop(header, None)  # its sender may have copied another message's headers
    properties.pop(deliveries.WORKFLOW_AT, None)  # Celery passes on any option of a callback
    flags = deliveries.RERUN if headers.pop(RERUN_HEADER, None) else ""
    backend, parent = _backend_for(task_id, sender, headers), running.current()
    if earlier := _delivery_that_sends(task_id):
        headers[deliveries.PLACE] = earlier.place.next().to_text()
        sent = Sent(earlier.sent_at, earlier.flags, earlier.workflow_at)
        headers[deliveries.SENT] = sent.to_text()
        if parent and (shown := hiding.texts_shown(parent.run.request)):
            headers.setdefault(hiding.HEADER, shown)
    is_step = bool(parent and not earlier and parent.takes_as_next_step(sender, task_id))
    replaces = bool(
        parent and not is_step and headers.get("replaced_task_nesting", 0) > parent.nesting
    )
    if parent and (is_step or replaces):
        parent.is_replaced |= replaces
        flags += parent.flags_for_next_step()
    if backend is None and not headers.get("ignore_result"):
        return
    hiding.mark(backend.app if backend else current_app, body, headers, properties)
    if backend is None:
        return
    embedded = body[2] if isinstance(body, tuple) else {}
    if earlier or embedded.get("chain") or embedded.get("chord"):
        # RabbitMQ would drop it once it has expired, and leave open all that waits for it.
        properties.pop("expiration", None)
    if earlier:
        return
    workflow_at = _workflow_of([task_id], replaces)
    is_linked = is_step or (headers.get("parent_id") and not parent)  # as a link or an errback
    if workflow_at is None and is_linked and deliveries.RERUN not in flags:
        workflow_at = 0
    with backend.rb_setup.tenants.of_message(headers):
        fields = {"tags": tags_in(headers), "queue": routing_key}
        expires_in = properties.get("expiration")
        message = _Message(our_id(task_id), sender, headers, fields, expires_in, workflow_at)
        _describe(backend, message, flags, None if is_step else embedded.get("chain"))


def _describe(backend: Writing, message: _Message, flags: str, later: Any) -> None:
    """Give a new sending its headers, and prepare its PENDING and those of its later steps."""
    task_id, name, headers, fields, expires_in, workflow_at = message
    setup, place = backend.rb_setup, Place.first()
    engine, pending = setup.engine, list[Change]()
    sent_at, sending = _stores_time(engine, task_id), None
    anew, workflow_at = workflow_at is None, sent_at if workflow_at is None else workflow_at
    fields = {**fields, **workflow_fields(headers.get, task_id)}
    has_record = not headers.get("ignore_result") and (setup.tracking or setup.record_pending)
    # After the first, PENDING writes keep the store's time known.
    if setup.tracking and anew and not (has_record and engine.store.skew(task_id, may_ask=False)):
        sending = Sending(task_id, sent_at, clock.monotonic())
    if has_record and not (setup.record_pending or deliveries.RERUN in flags):
        change = queued.pending(engine, task_id, name, place.series, fields, anew=anew)
        if expires_in is not None:  # after which the broker may drop it, and tell nobody
            change = changes.at_most(change, float(expires_in) + _AFTER_EXPIRY)
        pending.append(change)
    if setup.tracking and later:
        root_id = headers.get("root_id") or task_id
        pending += _for_steps(backend, steps_of(later), root_id, workflow_at)
    if (has_record or pending) and deliveries.RECORDED not in flags:
        flags += deliveries.RECORDED
    headers[deliveries.PLACE] = place.to_text()
    headers[deliveries.SENT] = Sent(sent_at, flags, workflow_at).to_text()
    if pending or sending:
        _to_store.set(_Background(engine.service(queued.Queued).get(), pending, sending))
    if has_record and setup.record_pending:
        terms = changes.Terms({**fields, "run": RunInfo(new_token(), *place.previous(), seq=1)})
        backend.rb_send(
            changes.state(
                engine, task_id, None, PENDING, name=name[:LONGEST_ID], if_absent=True, terms=terms
            )
        )


def _for_steps(
    backend: Writing, steps: Iterable[Step], root_id: Any, workflow_at: int
) -> Iterator[Change]:
    setup: Setup = backend.rb_setup
    for step in steps:
        task = task_named(backend.app, step.name)
        is_here = task is None or getattr(task.backend, "rb_setup", None) is setup
        if step.task_id and is_here and not stores_no_result(backend.app, step):
            options = {**step.options, "root_id": step.options.get("root_id") or root_id}
            queue = options.get("queue") or getattr(task, "queue", None)
            fields = {
                "tags": tags_in(options.get("headers")),
                "queue": getattr(queue, "name", queue),
            }
            fields |= workflow_fields(options.get, step.task_id)
            yield queued.unsent(setup.engine, step.task_id, step.name, workflow_at, fields)


@contextmanager
def beginning_chord(backend: Writing, callback: Any) -> Iterator[None]:
    """Tell a callback its workflow, and have its PENDING stored once its chord has been begun."""
    setup, steps = backend.rb_setup, list(steps_of([callback]))
    if (workflow_at := _workflow_of(step.task_id for step in steps)) is None:
        workflow_at = _stores_time(setup.engine, str(callback.id))
    callback.options[deliveries.WORKFLOW_AT] = workflow_at
    with deliveries.sending_for_chord(workflow_at):
        yield
    if setup.tracking:
        for change in _for_steps(backend, steps, None, workflow_at):
            setup.engine.service(queued.Queued).get().add(change)


def _after_publish(**_: Any) -> None:
    if to_store := _to_store.get():
        _to_store.set(None)
        for change, sending in zip_longest(to_store.pending, [to_store.sending]):
            to_store.queue.add(change, sending)


signals.before_task_publish.connect(_before_publish)
signals.after_task_publish.connect(_after_publish)
