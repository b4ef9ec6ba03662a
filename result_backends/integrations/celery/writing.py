"""Turning Celery's states and results into writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from celery import states
from celery.result import ResultBase

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.lifetimes import Wanted
from result_backends._engine.options import (
    BRIEF,
    BRIEFLY,
    DEFAULT_OPTIONS,
    OUTCOME,
    CallOptions,
)
from result_backends._engine.requests import SPOOLED, WriteResult
from result_backends._journal.thinning import Thinning
from result_backends._model import Change, Record
from result_backends._model.unsent import outlasts_failure
from result_backends._runs.callers import run_now, unless_down
from result_backends._runs.run import Role, warn_of_refusal
from result_backends._runtime.process import this_process
from result_backends._spool import spool_of
from result_backends.codec.masking import SEQUEL
from result_backends.codec.printing import sketched
from result_backends.errors import BackendError, EncodeError
from result_backends.integrations._messages import masked_places
from result_backends.integrations.celery import cancelling, hiding, lineage, main_loop, recipes
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.migration import OldBackend
from result_backends.integrations.celery.relay import Relay
from result_backends.integrations.celery.runs import CeleryRun, run_for, states_to_spare
from result_backends.integrations.celery.steps import step_of, task_named
from result_backends.integrations.celery.translation import (
    Meta,
    Originals,
    fields_of,
    name_of,
    our_id,
    translating,
)
from result_backends.integrations.celery.workers import has_hard_time_limit, in_worker
from result_backends.meta import DEFAULT

T = TypeVar("T")

_SOON = CallOptions({"call_timeout": BRIEFLY})
# What Celery puts in a meta, and a record holds in its own fields.
_RECORD_FIELDS = ("task_id", "status", "result", "traceback", "date_done", "name")


def _extra_in(meta: Meta) -> Meta:
    return {key: value for key, value in meta.items() if key not in _RECORD_FIELDS}


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def _is_start(state: str, result: Any, request: Any) -> bool:
    """Return whether this is Celery's own STARTED, which unlike progress names the worker."""
    names_a_worker = type(result) is dict and result.keys() == {"pid", "hostname"}
    return state == states.STARTED and request is not None and names_a_worker


def _workflow_of(request: Any) -> int:
    return lineage.of_request(request).workflow_at or 0


class Writing:
    """Holds the methods through which Celery stores a task's state."""

    app: Any
    serializer: str
    old_backend: OldBackend | None
    encode_result: Callable[[Any, str], Any]
    _setup: Setup
    _has_groups: bool
    _originals: Originals
    _get_result_meta: Callable[..., Meta]

    @property
    def rb_setup(self) -> Setup:
        """Holds the stores and options. As all that starts with ``rb_``, it is for this package."""
        return self._setup

    @property
    def _engine(self) -> Engine:
        return self._setup.engine

    def _run_of(self, task_id: str, request: Any) -> CeleryRun | None:
        return run_for(self._engine, self._setup, task_id, request)

    def _spools(self) -> bool:
        """Return whether this is a worker with a spool, which lets no outage fail a task."""
        return self._engine.spool is not None and in_worker()

    def _off_the_main_loop(self, request: Any, task_id: Any, work: Callable[[], T]) -> T | None:
        """Do work in the task's own tenant. A worker's main loop does not wait long for it."""
        tenants = self._setup.tenants
        with tenants.of_request(request, task_id):
            if not main_loop.is_here():
                return work()
            with suppress(main_loop.NoAnswerYet):
                bound: Callable[[], T] = partial(tenants.binding(), work)
                return main_loop.call(bound, task_id=task_id)
        return None

    # What Celery calls.

    def store_result(
        self,
        task_id: Any,
        result: Any,
        state: str | None,
        traceback: str | None = None,
        request: Any = None,
        **kwargs: Any,
    ) -> Any:
        state = state or states.STARTED

        def store() -> Any:
            if type(self)._store_result is Writing._store_result:  # noqa: SLF001 (our own)
                return self._store_result(task_id, result, state, traceback, request, **kwargs)
            encoded = self.encode_result(result, state)  # the form that a subclass expects
            with self._originals.keeping(encoded, result):
                self._store_result(task_id, encoded, state, traceback, request=request, **kwargs)
            return encoded

        return self._off_the_main_loop(request, task_id, store)

    def _store_result(
        self,
        task_id: Any,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        max_retries: float | None = None,
        **kwargs: Any,
    ) -> Any:
        value, options = self._originals.restored(result, state), None
        if max_retries is not None:
            options = self._with_few_retries(max_retries)
        self._store(our_id(task_id), value, state, traceback, request, options=options)
        return result

    # Writing.

    def _store(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any,
        request: Any,
        *,
        meta: Meta | None = None,
        expires: Wanted = DEFAULT,
        options: CallOptions | None = None,
    ) -> None:
        """Store a state, and mirror it. The extra comes from ``meta``, or else from the request."""
        engine, setup = self._engine, self._setup
        run = self._run_of(task_id, request)
        extra = self.rb_extra_for(request, state, run) if meta is None else _extra_in(meta)
        message = (step := step_of(request)) and step.message
        if run and state == states.FAILURE and "args" not in extra:
            task = task_named(self.app, run.request.task)
            message = recipes.message(self.app, setup, task, run.request)
        if expires is DEFAULT and state == states.FAILURE:
            expires = self._setup.failure_expires
        text = None if traceback is None else str(traceback)
        write = partial(self._write, run, task_id, self._storable(result), state, text, request)
        options = options or self._options_for(state)
        with translating:
            try:
                stored = write(expires, extra, message, options)
            except EncodeError:
                if "args" not in (message or extra):
                    raise
                # The fault may lie with the arguments, which must not cost the result.
                shorter = extra if message else self._shortened(extra)
                stored = write(expires, shorter, message and recipes.TOO_LARGE, options)
            if stored and self.old_backend:
                self.old_backend.mirror_task(engine.meta(task_id, stored), result, request)

    def _write(
        self,
        run: CeleryRun | None,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None,
        request: Any,
        expires: Wanted,
        extra: Meta,
        message: Mapping[str, Any] | None,
        options: CallOptions,
    ) -> Record | None:
        """Return the record that was stored or spooled, or None if it was refused or dropped."""
        engine, starts = self._engine, _is_start(state, result, request)
        if run:
            write = run.write(
                state,
                result,
                traceback,
                options=options,
                extra=extra,
                expires=expires,
                starts=starts,
                message=message,
            )
            answer, record = run_now(write)
            self._after_write(task_id, answer)
            if (
                run.role is Role.SUPERVISOR
                and state == states.FAILURE
                and self._setup.keeps_updates
            ):
                engine.service(Thinning).get().add(task_id)  # which its child had no time for
            return record
        terms = self._terms_without_run(task_id, state, request, starts)
        if message and state == states.FAILURE:  # of a callback that this worker could not send
            terms = terms._replace(
                fields={**terms.fields, "worker": this_process()}, message=message
            )
        change = changes.state(
            *(engine, task_id, result, state, traceback, name_of(request), extra, expires),
            if_state=states.PENDING if (step := step_of(request)) and step.if_pending else None,
            terms=terms,
        )
        if state == states.FAILURE and step:
            is_stored = self._fail_unsent(change, _workflow_of(request), options)
            return change.record if is_stored else None
        if self.rb_send(change, options):
            return change.record
        if request is not None and not change.only and state in (states.SUCCESS, states.FAILURE):
            warn_of_refusal(task_id, state)
        return None

    def _fail_unsent(self, change: Change, workflow_at: int, options: CallOptions) -> bool:
        """Fail a later step, unless it is to stay cancelled. In an outage the spool tells that."""
        guarded = changes.sparing(change, states.REVOKED)
        if self.rb_send(guarded, options):
            return True
        head = None
        with suppress(BackendError):
            head = self._engine.read_head(change.record.task_id, "store_result", BRIEF)
        if head is None or head.state == states.PENDING:  # the store has failed, or it has changed
            return self.rb_send(guarded, options)
        is_over = head.state == states.REVOKED and not outlasts_failure(head, workflow_at)
        return is_over and self.rb_send(changes.also_over(change, states.REVOKED), options)

    def _terms_without_run(
        self, task_id: str, state: str, request: Any, starts: bool
    ) -> changes.Terms:
        """Return the terms of a write by a client or an eager task, or of one for another task."""
        never = self._engine.settings.final_states
        if request is not None:
            never |= states_to_spare(state, starts)
        elif state == states.REVOKED:  # each worker repeats a revoke, knowing nothing of the task
            never |= {states.REVOKED}
        fields = fields_of(request, task_id)
        if step := step_of(request):
            workflow_at = _workflow_of(request)
            fields["run"] = cancelling.run_of_unsent(self._engine, task_id, state, workflow_at)
            if workflow_at and state == states.FAILURE and step.place:
                # Where this outruns the sender's PENDING, the steps still keep their order.
                fields["created_at"] = workflow_at - self._engine.clock_lag(task_id) + step.place
        return changes.Terms(
            fields,
            starts=starts if "worker" in fields else None,
            never=never,
            history=self._setup.history_of(state),
            exact_state=True,
        )

    def rb_send(self, change: Change, options: CallOptions | None = None) -> bool:
        """Send a write that is no run's. In an outage, a worker spools or drops it."""
        engine, given = self._engine, options or self._options_for_clients()

        def send(need: CallOptions) -> WriteResult:
            return engine.write(change, "store_result", given.over(need))

        if not self._spools():
            return bool(send(DEFAULT_OPTIONS))
        if change.record.state not in states.READY_STATES or change.only is not None:
            return bool(run_now(unless_down(engine, send)))
        self._after_write(change.record.task_id, answer := send(OUTCOME))
        return bool(answer)

    def _after_write(self, task_id: str, answer: WriteResult | None) -> None:
        """Wait until the broker has an outcome whose only copy is in a default spool.

        A task that is acknowledged early does not wait, and leaves that to the copier.
        """
        if answer is SPOOLED and (spool := spool_of(self._engine)):
            task = current_worker_task()
            if task is None or task.acks_late:
                spool.hold(task_id, Relay(self.app, self._setup).send_entries)

    # What a write holds.

    def _storable(self, result: Any) -> Any:
        if not isinstance(result, ResultBase) or self.serializer == "pickle":
            return result
        return _as_lists(result.as_tuple())  # the form that Celery's own backends give back

    def rb_extra_for(self, request: Any, state: str, run: CeleryRun | None = None) -> Meta:
        """Return what Celery's own backends store beside a state, with the recipe for a rerun."""
        # Always STARTED here, since for a ready state Celery would build a date that we drop.
        extra = _extra_in(self._get_result_meta(None, states.STARTED, None, request))
        if not extra["children"]:
            del extra["children"]
        if (step := step_of(request)) and step.in_chord:  # which may not have begun
            extra["in_chord"] = True
        if self._has_groups and (callback := getattr(request, "chord", None)):
            extra["in_chord"] = True
            if number := lineage.of_callback(callback).round:
                extra["chord_round"] = number
        if periodic := getattr(request, "periodic_task_name", None):  # from django-celery-beat
            extra["periodic_task_name"] = periodic
        if "args" not in extra:
            return extra
        if run and "kwargs" in extra and extra["args"] is request.args:
            request = run.request  # which has the arguments as they were sent
            extra |= {"args": request.args, "kwargs": request.kwargs}
        if task := task_named(self.app, name_of(request) or ""):
            extra |= masked_places(task.run, getattr(request, "args", None))
        extra |= hiding.texts_shown(request)
        # A sweep may turn a running task into a failure, which keeps the extra that it has.
        if state == states.FAILURE or (self._setup.heartbeat and state not in states.READY_STATES):
            extra |= recipes.recipe(request, extra, self._engine.codec)
        return extra

    def _shortened(self, extra: Meta) -> Meta:
        """Return the extra with a short text for the arguments, and for what is not storable."""
        codec = self._engine.codec
        extra = {key: value for key, value in extra.items() if key != SEQUEL}
        return extra | {
            key: sketched(repr, codec.redacted(key, value))[:1024]
            for key, value in extra.items()
            if key in ("args", "kwargs") or not codec.storable([[value]])
        }

    # How hard a call tries.

    def _options_for(self, state: str) -> CallOptions:
        if state not in states.READY_STATES:
            return DEFAULT_OPTIONS
        timeout, final = self._engine.settings.call_timeout, self._setup.final_options
        if final is not DEFAULT_OPTIONS or timeout is None or not self._spools():
            return final
        # A shutdown or a hard limit would kill a process that waits, and the outcome with it.
        task = current_worker_task()
        if self._setup.spools_soon or task is None or has_hard_time_limit(task):
            return _SOON if timeout > BRIEFLY else final
        return final

    def _options_for_clients(self) -> CallOptions:
        """Return the options for what a client asks, which a worker may ask too."""
        return DEFAULT_OPTIONS if in_worker() else self._setup.client_options

    def _with_few_retries(self, max_retries: float) -> CallOptions:
        """Return the options for a call whose retries Celery has limited."""
        settings = self._engine.settings
        timeout = min(settings.attempt_timeout, settings.call_timeout or settings.attempt_timeout)
        retries = min(max_retries, settings.max_retries)
        return CallOptions({"max_retries": retries, "call_timeout": timeout})
