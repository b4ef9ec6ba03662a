"""Turning Celery's states and results into writes."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import exceptions, states
from celery.result import ResultBase

from result_backends._engine import changes
from result_backends._engine.engine import Engine
from result_backends._engine.options import (
    BRIEFLY,
    DEFAULT_OPTIONS,
    ESSENTIAL,
    OUTCOME,
    CallOptions,
)
from result_backends._model import Change, Record
from result_backends._runs.callers import run_now, unless_down
from result_backends._runs.run import Run, warn_of_refusal
from result_backends.codec.printing import sketched
from result_backends.errors import BackendGetMetaError, EncodeError
from result_backends.integrations.celery import deliveries, hiding, recipes, revoking
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.internals import current_worker_task
from result_backends.integrations.celery.migration import OldBackend
from result_backends.integrations.celery.translation import (
    Meta,
    Originals,
    fields_of,
    name_of,
    our_id,
    translating,
)
from result_backends.integrations.celery.workers import has_hard_time_limit, in_worker
from result_backends.meta import DEFAULT, Expires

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
    def _engine(self) -> Engine:
        return self._setup.tenants.current().rb_engine

    def _spools(self) -> bool:
        """Return whether this is a worker with a spool, which lets no outage fail a task."""
        return self._engine.spool is not None and in_worker()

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
        with self._setup.tenants.of_request(request, task_id):
            if type(self)._store_result is Writing._store_result:  # noqa: SLF001 (our own)
                return self._store_result(task_id, result, state, traceback, request, **kwargs)
            encoded = self.encode_result(result, state)  # the form that a subclass expects
            with self._originals.keeping(encoded, result):
                self._store_result(task_id, encoded, state, traceback, request=request, **kwargs)
            return encoded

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

    def mark_as_failure(
        self,
        task_id: Any,
        exc: Any,
        traceback: Any = None,
        request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Fail the task and the rest of its chain, and call its errbacks, in its own tenant."""
        with self._setup.tenants.of_request(request, task_id):
            super().mark_as_failure(task_id, exc, traceback, request, *args, **kwargs)  # type: ignore[misc]

    def mark_as_revoked(
        self, task_id: Any, reason: Any = "", request: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if revoking.is_name(task_id):  # the tenant's store has the cancellation already
            return
        with self._setup.tenants.of_request(request, task_id):
            super().mark_as_revoked(task_id, reason, request, *args, **kwargs)  # type: ignore[misc]

    def _fail_chain(self, *args: Any, **keywords: Any) -> None:
        """Fail the tasks that would have followed, however long the store is down.

        Celery 5.7 reads here whether a chord has heard of the failure. Each step can be repeated.
        """
        while True:
            try:
                super()._fail_chain(*args, **keywords)  # type: ignore[misc]
                return
            except exceptions.BackendGetMetaError as exc:
                if not (isinstance(exc.__cause__, BackendGetMetaError) and self._spools()):
                    raise
                with translating:
                    self._engine.read(exc.task_id, "get_task_meta", ESSENTIAL)

    # What the option ``heartbeat`` calls.

    def run_with_lease(self, request: Any) -> Run | None:
        """Return the run of a task that is about to start, if it is to hold a lease."""
        if self._setup.heartbeat is None:
            return None
        with self._setup.tenants.of_request(request):
            if run := deliveries.run_for(self._engine, self._setup, our_id(request.id), request):
                run.extra = self._extra_for(request, states.STARTED)
        return run

    def store_start(self, request: Any) -> None:
        """Store STARTED as ``track_started`` would, unless the store fails."""
        worker = {"pid": os.getpid(), "hostname": request.hostname}
        with suppress(exceptions.BackendError):
            self.store_result(request.id, worker, states.STARTED, request=request)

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
        expires: Expires = DEFAULT,
        options: CallOptions | None = None,
    ) -> None:
        """Store a state, and mirror it. The extra comes from ``meta``, or else from the request."""
        engine = self._engine
        extra = self._extra_for(request, state) if meta is None else _extra_in(meta)
        if expires is DEFAULT and state == states.FAILURE:
            expires = self._setup.failure_expires
        text = None if traceback is None else str(traceback)
        write = partial(self._write, task_id, self._storable(result), state, text, request, expires)
        options = options or self._options_for(state)
        with translating:
            try:
                stored = write(extra, options)
            except EncodeError:
                if "args" not in extra:
                    raise
                # The fault may lie with what result_extended adds, which must not cost the result.
                stored = write(self._shortened(extra), options)
            if stored and self.old_backend:
                self.old_backend.mirror_task(engine.meta(task_id, stored), result, request)

    def _write(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: str | None,
        request: Any,
        expires: Expires,
        extra: Meta,
        options: CallOptions,
    ) -> Record | None:
        """Return the record that was stored or spooled, or None if it was refused or dropped."""
        engine, starts = self._engine, _is_start(state, result, request)
        if run := deliveries.run_for(engine, self._setup, task_id, request):
            write = run.write(
                state,
                result,
                traceback,
                options=options,
                extra=extra,
                expires=expires,
                starts=starts,
            )
            return run_now(write).record
        terms = self._terms_without_run(task_id, state, request, starts)
        change = changes.state(
            engine, task_id, result, state, traceback, name_of(request), extra, expires, terms=terms
        )
        if self._send(change, options):
            return change.record
        if request is not None and state in (states.SUCCESS, states.FAILURE):
            warn_of_refusal(task_id, state)
        return None

    def _terms_without_run(
        self, task_id: str, state: str, request: Any, starts: bool
    ) -> changes.Terms:
        """Return the terms of a write by a client or an eager task, or of one for another task."""
        never = self._engine.settings.final_states
        if request is not None:
            never |= deliveries.states_to_spare(state, starts)
        elif state == states.REVOKED:  # each worker repeats a revoke, knowing nothing of the task
            never |= {states.REVOKED}
        fields = fields_of(request, task_id)
        return changes.Terms(
            fields,
            starts=starts if "worker" in fields else None,
            never=never,
            history=self._setup.history_of(state),
            exact_state=True,
        )

    def _send(self, change: Change, options: CallOptions) -> bool:
        """Send a write that is no run's. In an outage, a worker spools or drops it."""
        engine = self._engine

        def send(need: CallOptions) -> bool:
            return bool(engine.write(change, "store_result", options.over(need)))

        if not self._spools():
            return send(DEFAULT_OPTIONS)
        if change.record.state in states.READY_STATES:
            return send(OUTCOME)
        return bool(run_now(unless_down(engine, send)))

    # What a write holds.

    def _storable(self, result: Any) -> Any:
        if not isinstance(result, ResultBase) or self.serializer == "pickle":
            return result
        return _as_lists(result.as_tuple())  # the form that Celery's own backends give back

    def _extra_for(self, request: Any, state: str) -> Meta:
        # Always STARTED here, since for a ready state Celery would build a date that we drop.
        extra = _extra_in(self._get_result_meta(None, states.STARTED, None, request))
        if not extra["children"]:
            del extra["children"]
        if self._has_groups and getattr(request, "chord", None):
            extra["in_chord"] = True
        if periodic := getattr(request, "periodic_task_name", None):  # from django-celery-beat
            extra["periodic_task_name"] = periodic
        if "args" not in extra:
            return extra
        extra |= hiding.texts_shown(request)
        # A sweep may turn a running task into a failure, which keeps the extra that it has.
        if state == states.FAILURE or (self._setup.heartbeat and state not in states.READY_STATES):
            extra[recipes.KEY] = recipes.recipe(request, extra, self._engine.codec)
        return extra

    def _shortened(self, extra: Meta) -> Meta:
        """Return the extra with a short text for the arguments, and for what is not storable."""
        codec = self._engine.codec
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
        if final is not DEFAULT_OPTIONS or timeout is None:
            return final
        # The main process has tasks to hand out, and a hard limit would kill a child that waits.
        task = current_worker_task()
        is_urgent = (task is None or has_hard_time_limit(task)) and self._spools()
        return CallOptions({"call_timeout": min(timeout, BRIEFLY)}) if is_urgent else final

    def _with_few_retries(self, max_retries: float) -> CallOptions:
        """Return the options for a call whose retries Celery has limited."""
        settings = self._engine.settings
        timeout = min(settings.attempt_timeout, settings.call_timeout or settings.attempt_timeout)
        retries = min(max_retries, settings.max_retries)
        return CallOptions({"max_retries": retries, "call_timeout": timeout})
