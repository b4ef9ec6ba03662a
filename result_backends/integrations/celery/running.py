"""What happens around a task in the process that runs it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any

from billiard.einfo import ExceptionInfo
from celery import exceptions, states
from celery.app import trace
from celery.app.task import Context

from result_backends._engine import changes
from result_backends._engine.options import BRIEF, BRIEFLY, CallOptions
from result_backends._engine.store import NEWEST_ENTRIES
from result_backends._journal.thinning import Thinning
from result_backends._model import (
    PENDING,
    REVOKED,
    STARTED,
    Change,
    Record,
    is_of_run,
    last_write_time,
)
from result_backends._model.order import END_SEQ
from result_backends._runs import messages, queued
from result_backends._runs.callers import BLOCKING, run_now, unless_down
from result_backends._runs.task import as_current
from result_backends._runtime import clock
from result_backends.codec.masking import task_arguments
from result_backends.errors import BackendError
from result_backends.events import logger
from result_backends.integrations._runs import seconds_until
from result_backends.integrations.celery import cancelling, deliveries, hiding, recipes, resuming
from result_backends.integrations.celery.bodies import Body
from result_backends.integrations.celery.ending import Ending
from result_backends.integrations.celery.internals import ignores_result, wrap_function
from result_backends.integrations.celery.runs import CeleryRun, announce
from result_backends.integrations.celery.steps import steps_of, stores_no_result
from result_backends.integrations.celery.translation import is_background
from result_backends.integrations.celery.workers import shortest_time_limit

_NO_OUTCOME = states.IGNORED, states.REJECTED

_current: ContextVar[Running | None] = ContextVar("running", default=None)


def current() -> Running | None:
    """Return the delivery whose task this thread is running."""
    return _current.get()


class _Arrived(Context):  # type: ignore[misc]
    """Holds a request as it arrived, whatever its task then does to its own."""

    def __init__(self, request: dict[str, Any], args: Any, kwargs: Any) -> None:
        self._given = request
        # Some versions of Celery shorten the chain as they send its next step.
        own = {"args": args, "kwargs": kwargs, "chain": list(request.get("chain") or ())}
        own |= {
            name: list(request[name]) for name in ("callbacks", "errbacks") if request.get(name)
        }
        self.update(request, called_directly=False, **own)

    @cached_property
    def headers(self) -> Any:
        """Its sender's own headers, which take Celery long to pick out."""
        return Context(self._given).headers

    def hand_on_sequels(self) -> None:
        """Make Celery send only the chain and the links that this request still has."""
        self._given.update(chain=list(self.chain) or None, callbacks=copy.copy(self.callbacks))


def _call_function(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    running = current()
    try:
        return running.body.call(function, args, kwargs) if running else function(*args, **kwargs)
    except Exception as exc:  # its traceback is to be the same as under any other backend
        while (own := exc.__traceback__) and own.tb_frame.f_code in _OWN_FRAMES:
            exc.with_traceback(own.tb_next)
        raise


_OWN_FRAMES = _call_function.__code__, Body.call.__code__


@cache
def _warn_of_hidden_function() -> None:
    logger.warning(
        "An add-on has wrapped Celery's tracer without functools.wraps. So a retry may run a task "
        "again that had returned, and may repeat what follows it."
    )


class Tracer:
    """Takes the place of the function by which Celery runs a task, and calls that."""

    def __init__(self, task: Any, inner: Callable[..., Any]) -> None:
        self._task, self._inner = task, inner
        if not wrap_function(inner, lambda function: partial(_call_function, function)):
            _warn_of_hidden_function()

    def __call__(self, task_id: Any, args: Any, kwargs: Any, request: Any = None) -> Any:
        task, call = self._task, partial(self._inner, task_id, args, kwargs, request)
        backend, delivery = task.backend, request and deliveries.delivery_in(request)
        if not (delivery and isinstance(backend, Ending)):
            return call()
        sent = request["properties"].pop(deliveries.ARGUMENTS, (args, kwargs))
        is_shared = sent[1] is kwargs  # as in protocol 1, where the task could change them
        arrived = _Arrived(request, *(copy.deepcopy(sent) if is_shared else sent))
        setup = backend.rb_setup
        with setup.tenants.of_request(arrived):
            try:
                run = CeleryRun(setup.engine, setup, arrived, delivery, clock.now())
            except ValueError:  # its id cannot be stored, as Celery will hear
                return call()
            return Running(task, backend, run).perform(call)


class Running:
    """Runs one delivery's task, unless it has been cancelled, and leaves no record open."""

    def __init__(self, task: Any, backend: Ending, run: CeleryRun) -> None:
        self._task, self._backend, self.run = task, backend, run
        self._setup = backend.rb_setup
        self.ignores_result = ignores_result(task, run.request)
        self.nesting: int = run.request.replaced_task_nesting or 0
        #: Whether it has sent what takes its place, and whether it has sent its next step.
        self.is_replaced = self._has_continued = False
        self._has_kept_message = self._was_recorded = False
        keeps_message = (
            self._setup.tracking if self._setup.extended is None else self._setup.extended
        )
        stores_failure = task.store_errors_even_if_ignored or not self.ignores_result
        self.body = Body(task, run, bool(keeps_message and stores_failure))

    def perform(self, call: Callable[[], Any]) -> Any:
        run = self.run
        if run.delivery.rerun_of:
            self.body.earlier_value = recipes.take_returned(run.request)
        if deliveries.AFTER_CANCELLED in run.delivery.flags:
            return _not_run(cancelling.Discarded(cancelling.AFTER_A_CANCELLED_STEP))
        head = run.read_head(options=(brief := self._options_before_start()))
        if head and head.state == REVOKED:
            if run.is_cancelled_by(head):
                reason = cancelling.reason_in(run.engine, head)
                if self.ignores_result and cancelling.awaits_a_sending(head, run.delivery):
                    self._use_up(head, reason)
                return _not_run(cancelling.Discarded(reason))
            head = self._end_cancellation(head)
        if run.delivery.rerun_of or run.delivery.follows:
            if not resuming.may_begin(self._backend, run.engine.using(brief), run, self.body, head):
                self._drop_own_pending(head)
                return _not_run(exceptions.Ignore("another message has taken its place"))
            if run.delivery.rerun_of:
                run.request.hand_on_sequels()
                head = run.read_head(options=brief)
        self._was_recorded = head is not None
        run.acks_late = self._task.acks_late
        run.spares_failure = run.acks_late and not (head and head.state == states.FAILURE)
        with self._as_current():
            if self._setup.heartbeat and not (self.ignores_result or self._task.track_started):
                self._store_start()
            traced = call()
            self._close_records(traced.info, head)
            return traced

    def _options_before_start(self) -> CallOptions:
        """Return options that keep an outage from using up the time limits, which run already."""
        within = shortest_time_limit(self._task, self.run.request) / 4
        return BRIEF if within >= BRIEFLY else CallOptions({"call_timeout": within}).over(BRIEF)

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        run, request = self.run, self.run.request
        run.extra_for = partial(self._backend.rb_extra_for, request)
        run.before_lease = self._keep_message
        announce(run)
        run.standing.begin()
        named = partial(hiding.arguments_by_name, self._task, request)
        tokens = _current.set(self), task_arguments.set(named)
        try:
            with as_current(run):
                yield
        finally:
            _current.reset(tokens[0])
            task_arguments.reset(tokens[1])
            run.before_lease = None
            run_now(run.end_now())
            self._tidy_up()

    def _drop_own_pending(self, head: Record | None) -> None:
        """Delete what says that a void link waits. The retry sends it under another id."""
        delivery = self.run.delivery
        is_own = head is None or (head.run and head.run.series == delivery.sent_series)
        if is_own and not (delivery.rerun_of or delivery.workflow_at):
            self.run.leave_no_record(head)

    def _end_cancellation(self, head: Record) -> Record | None:
        """Replace the cancellation of an earlier sending, so that a new one can be told from it."""
        run = self.run
        # By its queue, it is known for a sender's PENDING and not the program's own.
        fields = {"queue": (run.request.delivery_info or {}).get("routing_key") or ""}
        change = queued.pending(run.engine, run.task_id, head.name, run.place.series, fields)
        self._write(changes.if_unchanged(change._replace(only=None), head))
        return run.read_head()

    def _use_up(self, head: Record, reason: str) -> None:
        """Tie a cancellation to this sending, as a stored result would, so that later ones run."""
        run, engine = self.run, self.run.engine
        if workflow_at := run.delivery.workflow_at:  # which may send this step again
            unsent = cancelling.run_of_unsent(engine, run.task_id, REVOKED, workflow_at)
            terms = changes.Terms({"run": unsent, "made_at": last_write_time(head)})
            change = changes.state(engine, run.task_id, reason, REVOKED, terms=terms)
        else:
            change = run.prepare(REVOKED, exceptions.TaskRevokedError(reason))()
        self._write(changes.if_unchanged(change, head))

    def _store_start(self) -> None:
        """Store STARTED as ``track_started`` would, unless the store fails."""
        request = self.run.request
        worker = {"pid": os.getpid(), "hostname": request.hostname}
        with suppress(exceptions.BackendError):
            self._backend.store_result(request.id, worker, STARTED, request=request)

    def _keep_message(self) -> None:
        """Store what must follow a failure, as the main process would only a moment later."""
        run, request = self.run, self.run.request
        if run.lease and (request.chain or request.errbacks):
            message = recipes.for_sweep(self._backend, self._task, request)
            if change := messages.keeping(run.engine, run.id, message, run.lease.seconds):
                self._has_kept_message = True
                self._write(change)

    def _write(self, change: Change) -> bool:
        write = partial(self.run.engine.write, change, "store_result", BRIEF)
        with suppress(BackendError):
            return bool(run_now(unless_down(self.run.engine, lambda _: write())))
        return False

    # What the task sends.

    @cached_property
    def _next_steps(self) -> set[str]:
        """Return the id of each task that comes next, or its name if it has no id yet."""
        request = self.run.request
        return {
            s.task_id or s.name for s in steps_of([*request.chain[-1:], *(request.callbacks or ())])
        }

    def takes_as_next_step(self, name: str, task_id: Any, nesting: int) -> bool:
        """Return whether a message is the next step of this task's chain, or a callback of it."""
        may_be_link = nesting <= self.nesting  # a replacement may have the name of one
        is_next = str(task_id) in self._next_steps or (may_be_link and name in self._next_steps)
        self._has_continued |= is_next
        return is_next

    @cached_property
    def _sequels(self) -> dict[str | None, int]:
        """Return the ``workflow_at`` of each task that its message says is to follow it."""
        request, own = self.run.request, self.run.delivery.workflow_at
        linked = steps_of([*(request.callbacks or ()), *(request.errbacks or ())])
        chained = {step.task_id: own for step in steps_of(request.chain)}
        # What is linked has no PENDING by which to tell one sending from another.
        return {step.task_id: 0 for step in linked} | chained | {self.run.task_id: own}

    def workflow_of(self, task_ids: Iterable[Any], is_replacement: bool) -> int | None:
        """Return the ``workflow_at`` for these tasks, or None if its own code has made them."""
        if is_replacement or self._task.name == "celery.chord_unlock":
            return self.run.delivery.workflow_at
        return next((self._sequels[k] for k in map(str, task_ids) if k in self._sequels), None)

    def note_sent(self, is_planned: bool) -> None:
        """Take note that a PENDING waits to be stored. A planned step had one with this task."""
        self.run.has_new_steps |= not (is_planned and self._was_recorded)

    def flags_for_next_step(self) -> str:
        """Return the flags that a next step inherits. Celery sends it before it stores a result."""
        flags = deliveries.RECORDED if deliveries.RECORDED in self.run.delivery.flags else ""
        return flags + deliveries.AFTER_CANCELLED if self.body.was_cancelled() else flags

    # The end.

    def _close_records(self, info: Any, head: Record | None) -> None:
        """See to the records that Celery leaves open. ``info`` is None after a success."""
        run, state = self.run, info.state if info else states.SUCCESS
        goes_on = self.is_replaced or (state == states.REJECTED and info.retval.requeue)
        if state == states.RETRY:
            run.outlast(seconds_until(getattr(info.retval, "when", None)))
        if goes_on or state == states.RETRY:
            return
        if state in _NO_OUTCOME and run.was_cancelled() and (cancellation := run.cancellation):
            reason, stores = (
                cancelling.reason_in(run.engine, cancellation),
                not self.ignores_result,
            )
            self._backend.mark_as_revoked(run.task_id, reason, run.request, stores)
            return
        if state == states.IGNORED and run.standing.outcome and run.request.chord:
            self._backend.rb_report_stored(run.request)
        has_ended = state == states.SUCCESS
        if run.steps and (state == states.IGNORED or (has_ended and self.ignores_result)):
            run_now(run.steps.make_void(BLOCKING))  # nothing final keeps its id from further use
        if self.ignores_result:
            if not (run.standing.outcome or run.updates):
                run.leave_no_record(run.read_head() if run.has_made_record else head)
        elif state in _NO_OUTCOME and self._setup.tracking and not run.standing.outcome:
            has_ended = self._store_ignored()
        has_dropped_chain = run.request.chain and has_ended and not self._has_continued
        if has_dropped_chain and deliveries.RECORDED in run.delivery.flags:
            for step in steps_of(run.request.chain):
                if step.task_id and not stores_no_result(self._task.app, step):
                    change = queued.never_sent(run.engine, step.task_id, step.name, states.IGNORED)
                    run.engine.service(queued.Queued).get().add(change)

    def _store_ignored(self) -> bool:
        """Store IGNORED over what tracking has stored, and over nothing else. Return if it was."""
        run = self.run
        for _ in range(2):  # the sender or the main process may write meanwhile
            head = run.read_head()
            is_own_start = (
                head and is_of_run(head, run.id) and is_background(head, run.engine.codec)
            )
            if head and not (is_own_start or (head.state == PENDING and run.only_waits(head))):
                return False
            if self._write(
                changes.if_unchanged(run.prepare(states.IGNORED, None, seq=END_SEQ)(), head)
            ):
                return True
        return False

    def _tidy_up(self) -> None:
        run = self.run
        if run.updates > NEWEST_ENTRIES or (run.updates and run.attempt > 1):
            run.engine.service(Thinning).get().add(run.task_id)
        if self._has_kept_message:
            drop = partial(messages.drop, run.engine.using(BRIEF), [run.id])
            with suppress(BackendError):
                run_now(unless_down(run.engine, lambda _: drop()))


def _not_run(reason: Exception) -> Any:
    """Return what Celery's tracer would for a task that ``Ignore`` has ended."""
    try:
        raise reason
    except exceptions.Ignore as exc:
        info = trace.TraceInfo(states.IGNORED, exc)
        return trace.trace_ok_t(ExceptionInfo(internal=True), info, None, None)


def wrap_tracers(app: Any) -> None:
    """Put a ``Tracer`` around each of an app's tasks, once Celery has prepared them to run."""
    for task in app.tasks.values():
        if task.__trace__ and not isinstance(task.__trace__, Tracer):
            task.__trace__ = Tracer(task, task.__trace__)
