"""What happens as a task is sent: its message gains headers, and its record says PENDING."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any, NamedTuple

from celery import current_app, signals

from result_backends._engine import changes
from result_backends._model import Change, RunInfo, new_token
from result_backends._model.order import Place
from result_backends._runs import queued
from result_backends._runs.sending_times import Sending, stores_time
from result_backends._runtime import clock
from result_backends._workflows import turns
from result_backends.integrations._runs import seconds_until, tags_in
from result_backends.integrations.celery import deliveries, hiding, lineage, running
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.deliveries import Delivery, Sent
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.lineage import Lineage
from result_backends.integrations.celery.steps import (
    Step,
    later_steps,
    steps_of,
    stores_no_result,
    task_named,
)
from result_backends.integrations.celery.translation import Meta, our_id, workflow_fields
from result_backends.integrations.celery.writing import Writing

#: The header in which an operator's retry gives what its ``Sent`` is to say.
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
    queue: str | None
    #: The seconds for which the broker keeps it, if not for ever.
    expires_in: float | None
    #: Its ``workflow_at`` is None if the message begins a workflow.
    lineage: Lineage
    #: All that its ``Sent`` says, but for the times and the root.
    sent: Sent
    in_chord: bool
    #: Whether it is a later step, and no parent's record will tell that it has been sent.
    needs_mark: bool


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


def _workflow_time(task_ids: Iterable[Any], is_replacement: bool = False) -> int | None:
    """Return the ``workflow_at`` for tasks that this thread sends, or None if they begin one."""
    if (given := lineage.current()) and given.workflow_at is not None:
        return given.workflow_at
    return parent.workflow_of(task_ids, is_replacement) if (parent := running.current()) else None


def _inherited(celerys_root: Any, awaited: Iterable[Any]) -> Lineage:
    """Return the lineage of whatever sends a task, or else of the chord that waits for it.

    ``awaited`` are the callbacks of such chords. A sender that names another root starts afresh.
    """
    if (given := lineage.current()) and given.root_id:
        return given
    if parent := running.current():
        request = parent.run.request
        if celerys_root in (None, request.root_id or request.id):
            return lineage.of_request(request)
    return next(map(lineage.of_callback, awaited), Lineage(root_id=celerys_root))


def _callbacks_of(steps: Iterable[Step]) -> Iterator[Any]:
    return (step.membership["chord"] for step in steps if step.membership)


def _before_publish(
    sender: str, properties: Meta, body: Any, headers: Meta, routing_key: Any = None, **_: Any
) -> None:
    task_id = headers.get("id") or properties.get("correlation_id")  # as in protocol 1
    _to_store.set(None)
    for header in deliveries.PLACE, deliveries.SENT:
        headers.pop(header, None)  # its sender may have copied another message's headers
    # Celery passes on any option of a callback, to each task that it starts with.
    after_chord = bool(properties.pop(lineage.OPTION, None))
    sent = Sent.from_text(headers.pop(RERUN_HEADER, None))
    backend, parent = _backend_for(task_id, sender, headers), running.current()
    if earlier := _delivery_that_sends(task_id):
        headers[deliveries.PLACE] = earlier.place.next().to_text()
        headers[deliveries.SENT] = earlier.sent.to_text()
        if parent and (shown := hiding.texts_shown(parent.run.request)):
            headers.setdefault(hiding.HEADER, shown)
    nesting = headers.get("replaced_task_nesting", 0)
    is_step = bool(parent and not earlier and parent.takes_as_next_step(sender, task_id, nesting))
    replaces = bool(parent and not is_step and nesting > parent.nesting)
    if parent and (is_step or replaces):
        parent.is_replaced |= replaces
        follows = parent.body.key_for(sender, task_id)
        sent = sent._replace(flags=parent.flags_for_next_step(), follows=follows)
    if backend is None and not headers.get("ignore_result"):
        return
    hiding.mark(backend.app if backend else current_app, body, headers, properties)
    if backend is None:
        return
    embedded = body[2] if isinstance(body, tuple) else {}
    if earlier or embedded.get("chain") or embedded.get("chord"):
        # RabbitMQ would drop it once it has expired, and leave open all that waits for it.
        properties.pop("expiration", None)
    inherited = _lineage_of(headers, embedded, sent)
    if inherited.tags and tags_in(headers) != tuple(inherited.tags):
        headers["tags"] = list(inherited.tags)
    if earlier:
        return
    workflow_at = sent.workflow_at or _workflow_time([task_id], replaces)
    is_linked = is_step or (headers.get("parent_id") and not parent)  # as a link or an errback
    if workflow_at is None and is_linked and deliveries.RERUN not in sent.flags:
        workflow_at = 0
    after_unrecorded = bool(parent and parent.ignores_result and is_step and workflow_at)
    with backend.rb_setup.tenants.of_message(headers):
        message = _Message(
            *(our_id(task_id), sender, headers, routing_key, properties.get("expiration")),
            *(inherited._replace(workflow_at=workflow_at), sent),
            *(bool(embedded.get("chord")), after_chord or after_unrecorded),
        )
        has_pending = _describe(backend, message, None if is_step else embedded.get("chain"))
    if parent and has_pending:
        parent.note_sent(is_planned=is_step and bool(workflow_at))


def _lineage_of(headers: Meta, embedded: Meta, sent: Sent) -> Lineage:
    """Return the root and the tags of a message."""
    if sent.root_id:
        return Lineage(root_id=sent.root_id).with_tags_in(headers)
    later = _callbacks_of(later_steps(embedded.get("chain"), None))
    awaited = [embedded["chord"]] if embedded.get("chord") else later
    found = _inherited(headers.get("root_id"), awaited).with_tags_in(headers)
    return found if found.root_id else found._replace(root_id=headers.get("root_id"))


def _describe(backend: Writing, message: _Message, later: Any) -> bool:
    """Give a new sending its headers, and prepare its PENDING and those of its later steps.

    Returns whether there is any such PENDING.
    """
    task_id, name, headers, queue, expires_in, inherited, sent, in_chord, needs_mark = message
    setup, place, flags = backend.rb_setup, Place.first(), sent.flags
    engine, pending = setup.engine, list[Change]()
    sent_at, sending, anew = stores_time(engine, task_id), None, inherited.workflow_at is None
    if anew:
        inherited = inherited._replace(workflow_at=sent_at)
    fields = _fields(
        task_id,
        inherited,
        headers.get("parent_id"),
        queue,
        in_chord=in_chord,
        eta=headers.get("eta"),
    )
    has_record = not headers.get("ignore_result") and (setup.tracking or setup.record_pending)
    # After the first, PENDING writes keep the store's time known.
    if setup.tracking and anew and not (has_record and engine.store.skew(task_id, may_ask=False)):
        sending = Sending(task_id, sent_at, clock.monotonic())
    if has_record and not (setup.record_pending or deliveries.RERUN in flags):
        change = queued.pending(engine, task_id, name, place.series, fields, anew=anew)
        if eta := headers.get("eta"):
            change = changes.outlasting(change, seconds_until(eta))
        if expires_in is not None:  # after which the broker may drop it, and tell nobody
            change = changes.at_most(change, float(expires_in) + _AFTER_EXPIRY)
        pending.append(change)
    if setup.tracking and has_record and needs_mark:
        pending.append(turns.sent(engine, task_id, sent_at))
    if setup.tracking and later:
        pending += _for_steps(backend, later_steps(later, task_id), inherited)
    if (has_record or pending) and deliveries.RECORDED not in flags:
        flags += deliveries.RECORDED
    root_id = fields.get("root_id", task_id)
    own_root = "" if root_id == (headers.get("root_id") or task_id) else root_id
    headers[deliveries.PLACE] = place.to_text()
    headers[deliveries.SENT] = sent._replace(
        at=sent_at, flags=flags, workflow_at=inherited.workflow_at or 0, root_id=own_root
    ).to_text()
    if pending or sending:
        _to_store.set(_Background(engine.service(queued.Queued).get(), pending, sending))
    if has_record and setup.record_pending:
        run = RunInfo(new_token(), *place.previous(), seq=1)
        backend.rb_send(queued.waiting(engine, task_id, name, run, fields))
    return bool(pending)


def _fields(task_id: str, inherited: Lineage, parent_id: Any, queue: Any, **extra: Any) -> Meta:
    """Return the fields of a task's PENDING. Its extra says what else the task waits for."""
    extra = {key: item for key, item in extra.items() if item}
    own = {"tags": tuple(inherited.tags) or None, "queue": queue, "extra": extra}
    return own | workflow_fields(task_id, inherited.root_id, parent_id)


def _for_steps(backend: Writing, steps: Iterable[Step], inherited: Lineage) -> Iterator[Change]:
    setup: Setup = backend.rb_setup
    run = parent.run if (parent := running.current()) else None
    for step in steps:
        if run and step.task_id == run.task_id:  # which has replaced itself
            at = max(stores_time(setup.engine, run.task_id), run.delivery.sent_at + 1)
            after = None if step.after_chord else step.after
            yield turns.replaced(setup.engine, run.task_id, at, after)
        task = task_named(backend.app, step.name)
        is_here = task is None or getattr(task.backend, "rb_setup", None) is setup
        if step.task_id and is_here and not stores_no_result(backend.app, step):
            queue = step.options.get("queue") or getattr(task, "queue", None)
            own = inherited.with_tags_in(step.options.get("headers"))
            queue_name = getattr(queue, "name", queue)
            fields = _fields(step.task_id, own, step.after, queue_name, **step.turn())
            yield queued.unsent(setup.engine, step.task_id, step.name, own.workflow_at or 0, fields)


@contextmanager
def beginning_chord(backend: Writing, header: Any, callback: Any) -> Iterator[None]:
    """Give a callback its lineage, and store its PENDING once its chord has been begun.

    That is before any member is sent, so that the workflow never looks as if it were complete.
    """
    setup, steps = backend.rb_setup, list(steps_of([callback]))
    if (workflow_at := _workflow_time(step.task_id for step in steps)) is None:
        workflow_at = stores_time(setup.engine, str(callback.id))
    found = _inherited(callback.options.get("root_id"), _callbacks_of(steps))
    found = found.with_tags_in(callback.options.get("headers"))
    root_id = str(found.root_id or (_first_in(header) if header else callback.id))
    inherited = Lineage(workflow_at, root_id, list(found.tags))
    callback.options[lineage.OPTION] = list(inherited)
    with lineage.passing_on(inherited):
        yield
    if setup.tracking:
        queue = setup.engine.service(queued.Queued).get()
        queue.store_now(list(_for_steps(backend, steps, inherited)))


def _first_in(results: Any) -> str:
    """Return the id of the task that a chord's header begins with. Only its start is consumed."""
    node, seen = results[0], set[int]()
    while id(node) not in seen:
        seen.add(id(node))
        members = getattr(node, "results", None)
        node = members[0] if members else node if node.parent is None else node.parent
    return str(node.id)


def _after_publish(**_: Any) -> None:
    if to_store := _to_store.get():
        _to_store.set(None)
        for change, sending in zip_longest(to_store.pending, [to_store.sending]):
            to_store.queue.add(change, sending)


signals.before_task_publish.connect(_before_publish)
signals.after_task_publish.connect(_after_publish)
