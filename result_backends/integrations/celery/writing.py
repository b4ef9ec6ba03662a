"""How Celery's states and results become writes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery import exceptions, states
from celery.app import trace
from celery.result import ResultBase

from result_backends._engine.engine import Engine
from result_backends._engine.facts import RunExtra
from result_backends._engine.options import BRIEFLY, Need, needing
from result_backends._model import LONGEST_ID, Record
from result_backends._runs.holds import ABORTED
from result_backends.backend import Backend, with_engine
from result_backends.codec.printing import sketched
from result_backends.errors import EncodeError
from result_backends.integrations._backends import run_now, unless_down, warn_of_refusal
from result_backends.integrations._runs import WorkerRun, sparing_a_cancellation, tags_in
from result_backends.integrations.celery import hiding, rerunning, revoking
from result_backends.integrations.celery.config import Setup
from result_backends.integrations.celery.joining import Meta
from result_backends.integrations.celery.migration import OldBackend
from result_backends.integrations.celery.translation import (
    as_celery_passes_it,
    as_we_store_it,
    our_id,
    translating,
)
from result_backends.integrations.celery.workers import has_hard_time_limit, in_worker
from result_backends.meta import DEFAULT, Expires

#: The retry settings of the call in progress, where Celery has asked for fewer retries.
bounded: ContextVar[Mapping[str, Any] | None] = ContextVar("bounded", default=None)
# What Celery puts in a meta, and a record holds in its own fields.
_RECORD_FIELDS = ("task_id", "status", "result", "traceback", "date_done", "name")
_NOT_PROGRESS = states.READY_STATES | {states.PENDING, states.RETRY, ABORTED}


def _beside_the_record(meta: Meta) -> Meta:
    return {key: value for key, value in meta.items() if key not in _RECORD_FIELDS}


def _as_lists(value: Any) -> Any:
    return list(map(_as_lists, value)) if isinstance(value, list | tuple) else value


def _with_run(facts: Meta, request: Any, starts: bool) -> Meta:
    """With what searches go by, if the request is a worker's."""
    worker = getattr(request, "hostname", None)
    if not worker:
        return facts
    return RunExtra(
        facts,
        tags=tags_in(getattr(request, "headers", None)),
        starts=starts,
        worker=worker,
        queue=(getattr(request, "delivery_info", None) or {}).get("routing_key"),
        attempt=int(getattr(request, "retries", 0) or 0) + 1,
    )


def _names_a_worker(result: Any) -> bool:
    """As Celery's own STARTED does, unlike a task's progress."""
    return type(result) is dict and result.keys() == {"pid", "hostname"}


def _ignores_result(task: Any) -> bool:
    """As the worker decides. Only later versions of Celery heed the sender there."""
    effective = getattr(trace, "get_actual_ignore_result", None)
    return bool(effective(task, task.request) if effective else task.ignore_result)


class Writing:
    """The methods through which Celery stores a task's state."""

    app: Any
    serializer: str
    old_backend: OldBackend | None
    _setup: Setup
    _has_groups: bool
    _get_result_meta: Callable[..., Meta]

    @property
    def _current_store(self) -> Backend:
        return self._setup.tenants.current()

    @property
    def _engine(self) -> Engine:
        return self._setup.tenants.current().rb_engine

    def _ensure_retryable(
        self,
        func: Callable[..., Any],
        *args: Any,
        fallback_exc: Any = None,
        fallback_msg: Any = None,
        max_retries: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Our engine does the retrying. Only the worker's main process gives a limit."""
        if max_retries is None:
            return func(*args, **kwargs)
        settings = self._current_store.settings
        timeout = min(settings.attempt_timeout, settings.call_timeout or settings.attempt_timeout)
        retries = min(max_retries, settings.max_retries)
        token = bounded.set({"max_retries": retries, "call_timeout": timeout})
        try:
            return func(*args, **kwargs)
        finally:
            bounded.reset(token)

    def _spools(self) -> bool:
        """Whether this is a worker with a spool, which lets no outage fail a task."""
        return self._engine.spool is not None and in_worker(self.app)

    def store_result(
        self,
        task_id: Any,
        result: Any,
        state: str | None,
        traceback: str | None = None,
        request: Any = None,
        max_retries: float | None = None,
        **kwargs: Any,
    ) -> Any:
        arguments = state or states.STARTED, traceback
        if type(self)._store_result is not Writing._store_result:  # noqa: SLF001 (our own)
            result = as_celery_passes_it(self, result, arguments[0])
        store = partial(self._store_result, task_id, result, *arguments, request=request, **kwargs)
        with self._setup.tenants.of_request(request, task_id):
            self._ensure_retryable(store, max_retries=max_retries)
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
        """Fail the rest of the task's chain, and call its errbacks, in its own tenant."""
        with self._setup.tenants.of_request(request, task_id):
            super().mark_as_failure(task_id, exc, traceback, request, *args, **kwargs)  # type: ignore[misc]

    def mark_as_revoked(
        self, task_id: Any, reason: Any = "", request: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if revoking.is_name(task_id):  # the tenant's store has the cancellation already
            return
        with self._setup.tenants.of_request(request, task_id):
            super().mark_as_revoked(task_id, reason, request, *args, **kwargs)  # type: ignore[misc]

    def _store_result(
        self,
        task_id: Any,
        result: Any,
        state: str,
        traceback: str | None = None,
        request: Any = None,
        **kwargs: Any,
    ) -> Any:
        self._store(our_id(task_id), as_we_store_it(result, state), state, traceback, request)
        return result

    def _store(
        self, task_id: str, result: Any, state: str, traceback: Any, request: Any, **own: Any
    ) -> None:
        write = partial(
            self._write, task_id, self._storable(result), state, traceback, request, **own
        )
        with translating:
            if not self._spools():
                stored = write()
            elif state in states.READY_STATES:
                with needing(Need.OUTCOME):
                    stored = write()
            else:
                stored = run_now(unless_down(self._current_store, write))
            if stored and self.old_backend:
                self.old_backend.mirror_task(self._engine.meta(task_id, stored), result, request)

    def _fail_chain(self, chain: Any, *args: Any, **keywords: Any) -> None:
        """Celery 5.7 reads here whether a chord has heard of the failure."""
        with needing(Need.ESSENTIAL if chain and self._spools() else None):
            super()._fail_chain(chain, *args, **keywords)  # type: ignore[misc]

    def _storable(self, result: Any) -> Any:
        if not isinstance(result, ResultBase) or self.serializer == "pickle":
            return result
        return _as_lists(result.as_tuple())  # the form that Celery's own backends give back

    def _write(
        self,
        task_id: str,
        result: Any,
        state: str,
        traceback: Any,
        request: Any,
        extra: Meta | None = None,
        expires: Expires = DEFAULT,
    ) -> Record | None:
        """Returns what it stored, or None if that was refused."""
        setup = self._setup
        name = getattr(request, "task", None)
        name = name[:LONGEST_ID] if isinstance(name, str) else None
        is_start = state == states.STARTED and request is not None and _names_a_worker(result)
        facts = self._facts(request, state) if extra is None else _beside_the_record(extra)
        facts = _with_run(facts, request, is_start)
        if expires is DEFAULT and state == states.FAILURE:
            expires = setup.failure_expires
        engine = self._engine.using(policy=self._policy_for(state))

        def write() -> Record | None:
            text = None if traceback is None else str(traceback)
            change = engine.prepare(task_id, result, state, text, name, facts, expires)
            if change.record.state != state.strip():
                # To Celery, "success" is a custom state like any other.
                record = change.record._replace(state=state.strip(), started_at=None)
                change = change._replace(record=record)
            if engine.settings.history or (
                setup.keeps_updates and state not in states.READY_STATES
            ):
                change = engine.noted(change)
            if is_start:  # an abort that was sent while the task was queued stays, for it to see
                change = change._replace(never=change.never | {ABORTED})
            elif request is not None and state not in _NOT_PROGRESS:
                change = sparing_a_cancellation(change)
            elif request is None and state == states.REVOKED:
                # Each worker repeats a revoke, knowing nothing of the task.
                change = change._replace(never=change.never | {states.REVOKED})
            if engine.write(change, "store_result"):
                return change.record
            if state in (states.SUCCESS, states.FAILURE) and request is not None:
                warn_of_refusal(task_id, state)
            return None

        try:
            return write()
        except EncodeError:
            if "args" not in facts:
                raise
        # The fault may lie with what result_extended adds, which must not cost the result.
        codec = engine.codec
        for key, value in facts.items():
            if key in ("args", "kwargs") or not codec.storable([[value]]):
                facts[key] = sketched(repr, codec.redacted(key, value))[:1024]
        return write()

    def begin_run(self, task: Any) -> WorkerRun | None:
        """With ``heartbeat``, make the task one that a sweep can find if its worker dies."""
        request, heartbeat = task.request, self._setup.heartbeat
        if heartbeat is None or request.is_eager or _ignores_result(task):
            return None
        if not task.track_started:
            worker = {"pid": os.getpid(), "hostname": request.hostname}
            with suppress(exceptions.BackendError):
                self.store_result(request.id, worker, states.STARTED, request=request)
        facts = _with_run(self._facts(request, states.STARTED), request, False)
        if not isinstance(facts, RunExtra):
            return None
        with self._setup.tenants.of_request(request):
            store, engine = self._current_store, self._engine
        if self._setup.keeps_updates:
            store = with_engine(store, engine.adjusting(engine.noted))
        run = WorkerRun(store, our_id(request.id), task.name, facts)
        run_now(run.begin(heartbeat))
        return run

    def _facts(self, request: Any, state: str) -> Meta:
        # Always STARTED here, since for a ready state Celery would build a date that we drop.
        facts = _beside_the_record(self._get_result_meta(None, states.STARTED, None, request))
        if not facts["children"]:
            del facts["children"]
        if self._has_groups and getattr(request, "chord", None):
            facts["in_chord"] = True
        if periodic := getattr(request, "periodic_task_name", None):  # from django-celery-beat
            facts["periodic_task_name"] = periodic
        if "args" not in facts:
            return facts
        facts |= hiding.texts_shown(request)
        # A sweep may turn a running task into a failure, with the facts that it has.
        if state == states.FAILURE or (self._setup.heartbeat and state not in states.READY_STATES):
            facts[rerunning.KEY] = rerunning.recipe(request, facts, self._engine.codec)
        return facts

    def _policy_for(self, state: str) -> Mapping[str, Any] | None:
        if bounded.get() or state not in states.READY_STATES:
            return bounded.get()
        timeout = self._current_store.settings.call_timeout
        if self._setup.final_policy or timeout is None:
            return self._setup.final_policy
        # The main process has tasks to hand out, and a hard limit would kill a child that waits.
        task = self.app.current_worker_task
        is_urgent = self._spools() and (task is None or has_hard_time_limit(task))
        return {"call_timeout": min(timeout, BRIEFLY)} if is_urgent else None
