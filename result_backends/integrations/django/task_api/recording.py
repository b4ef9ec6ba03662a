"""Turning the signals of Django's tasks into a sender's PENDING and a worker's ``Run``."""

from __future__ import annotations

import asyncio
import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from django.db import connections

from result_backends._actions import reruns
from result_backends._engine.engine import Engine
from result_backends._engine.options import BRIEF, DEFAULT_OPTIONS, CallOptions
from result_backends._model import FAILURE, REVOKED, SUCCESS, digest
from result_backends._model.order import Place
from result_backends._runs.callers import run_now, unless_down
from result_backends._runs.run import Role, Run
from result_backends._runs.task import RunningTask, current, leave_current, make_current
from result_backends._runs.transactions import after_commits
from result_backends._runtime.batching import Batcher, Waiting
from result_backends._spool import attach_spool, spool_of
from result_backends.errors import BackendError, BackendGetMetaError, RemoteError, TaskRevoked
from result_backends.events import logger
from result_backends.integrations._messages import has_credential
from result_backends.integrations._runs import lease_terms, note_sent, seconds_until, unrecorded_run
from result_backends.integrations._tenants import tenancy
from result_backends.integrations.django import project, sandbox, task_api
from result_backends.integrations.django.task_api import links

#: The key of ``extra`` that holds Django's id for the task, its backend and its priority.
KEY = "django_task"
#: The key that says why a failure's arguments cannot be sent again.
OBSTACLE = "rerun"


class _Running:
    """Holds a task from its start to its end. ``result`` is Django's ``TaskResult``."""

    def __init__(self, result: Any) -> None:
        self.result = result
        #: The arguments as they were before the task could change them.
        self.arguments = copy.deepcopy({"args": result.args, "kwargs": result.kwargs})
        #: It is None until the task's record is known.
        self.run: Run | None = None
        #: The run that was made current, which may be a stand-in.
        self.entered: Run | None = None

    def start(self, link: links.Link) -> None:
        """Store STARTED, or raise ``TaskRevoked`` if the task is not to run."""
        run = _new_run(engine_of(link.schema), self.result, link)
        if not (_is_the_one(run, link) and run_now(run.start())):
            run.end()
            raise TaskRevoked(f"{run.task_id} was cancelled, or has been run again already")
        self.run = run


class _Unlinked(RunningTask):
    """Stands for a task that has started in an outage, and so may be a rerun without knowing it.

    It looks for its record before a step, which would otherwise be repeated.
    """

    def __init__(self, stand_in: Run, running: _Running) -> None:
        super().__init__(stand_in)
        self._running = running

    def _linked(self) -> RunningTask:
        if self._running.run is None:
            self._running.start(links.find(engine_of(), self._running.result))
        assert self._running.run
        return RunningTask(self._running.run)

    def step(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._linked().step(*args, **kwargs)

    async def step_async(self, /, *args: Any, **kwargs: Any) -> Any:
        return await (await asyncio.to_thread(self._linked)).step_async(*args, **kwargs)


#: The tasks that this process is running, by Django's id.
_running: dict[str, _Running] = {}


@contextmanager
def _harmless(result: Any) -> Iterator[None]:
    """Log an error in the block, which would otherwise fail the task or its sender."""
    try:
        yield
    except TaskRevoked:
        raise
    except Exception as exc:
        is_explained = isinstance(exc, BackendError)
        logger.error("cannot record the task %r: %s", result.id, exc, exc_info=not is_explained)


def engine_of(schema: str | None = None) -> Engine:
    """Return a tenant's engine or the public one, in which a rerun can replace a failure."""
    engine = project.get_backend(schema or tenancy.public()).rb_engine
    if not engine.spool and (spool := attach_spool(engine, for_workers=True)):
        spool.check()
        if spool.has_entries():
            spool.start()
    final = engine.settings.final_states - {FAILURE} | {REVOKED}
    return engine.using(CallOptions(final_states=final))


def _is_immediate(result: Any) -> bool:
    immediate = task_api.classes("backends.immediate", "ImmediateBackend")
    return isinstance(result.task.get_backend(), immediate)


def _series(result: Any) -> int:
    return int(digest(str(result.id))[:15], 16)


def _extra(result: Any) -> dict[str, Any]:
    task = result.task
    extra = {KEY: {"id": str(result.id), "backend": result.backend, "priority": task.priority}}
    return extra | ({"eta": task.run_after.isoformat()} if task.run_after else {})


def _fields(result: Any) -> dict[str, Any]:
    sent_at = result.enqueued_at and round(result.enqueued_at.timestamp() * 1e6)
    return {"queue": result.task.queue_name, "created_at": sent_at}


def enqueued(result: Any) -> None:
    """Have PENDING stored in the background, once the sender's transactions have committed."""
    with _harmless(result):
        is_immediate = _is_immediate(result)
        link = links.store(engine_of(), result, is_immediate)
        if is_immediate or link.failure:  # its start follows at once, or its operator stores this
            return
        engine, fields = engine_of(link.schema), {**_fields(result), "extra": _extra(result)}

        def store() -> None:
            with _harmless(result):
                name, delay = result.task.module_path, seconds_until(result.task.run_after)
                note_sent(engine, link.task_id, name, _series(result), fields, delay)

        # A test's own transaction never commits.
        mine = () if sandbox.in_tests() else connections.all(initialized_only=True)
        after_commits([each for each in mine if each.in_atomic_block], store)


def _new_run(engine: Engine, result: Any, link: links.Link) -> Run:
    attempt = max(1, result.attempts)
    if _is_immediate(result) and not engine.spool:  # a request waits, and nothing cuts calls short
        engine = engine.using(BRIEF)
    return Run(
        engine,
        link.task_id,
        Role.WORKER,
        name=result.task.module_path,
        extra=_extra(result),
        place=Place(_series(result), attempt),
        attempt=link.attempts + attempt,
        fields=_fields(result),
        **lease_terms(None, engine.store.traits.whole_records),
    )


def _link_of(result: Any) -> links.Link | None:
    """Return the link to a task's record, or None if the store is down."""
    if _is_immediate(result):
        return links.own(result)
    with suppress(BackendGetMetaError):
        return run_now(unless_down(public := engine_of(), partial(links.find, public, result)))
    return None


def started(result: Any) -> None:
    """Store STARTED. Raise ``TaskRevoked`` for a task that is not to run, which Django fails."""
    running, is_down = _Running(result), False
    with _harmless(result):
        if link := _link_of(result):
            running.start(link)
        is_down = link is None
    run = running.run or unrecorded_run(str(result.id))
    running.entered, _running[result.id] = run, running
    make_current(run, _Unlinked(run, running) if is_down else None)


def _is_the_one(run: Run, link: links.Link) -> bool:
    """Return False for the second of two reruns of one failure, which a killed operator leaves."""

    def ask(options: CallOptions) -> bool:
        engine = run.engine.using(options)
        return reruns.is_the_one(engine, run.task_id, link.failure, run.place.series)

    return not link.failure or run_now(unless_down(run.engine, ask)) is not False


def finished(result: Any) -> None:
    """Store the outcome. Backends send a failure's signal while they handle its exception."""
    error, running = sys.exception(), _running.pop(result.id, None)
    if running is None and isinstance(error, TaskRevoked):
        return
    with _harmless(result):
        running = running or _Running(result)  # another receiver has kept it from starting
        if result.status == "FAILED":
            _end(running, FAILURE, _error(result.errors[-1], error))
        else:
            _end(running, SUCCESS, result.return_value)


def _error(reported: Any, handled: BaseException | None) -> BaseException:
    """Return the exception that Django's ``TaskError`` tells of, or one with its traceback."""
    kind = type(handled)
    if handled is not None and reported.exception_class_path == (
        f"{kind.__module__}.{kind.__qualname__}"
    ):
        return handled
    module, _, name = reported.exception_class_path.rpartition(".")
    return RemoteError(name, reported.traceback, module)


@contextmanager
def failing_what_is_interrupted() -> Iterator[None]:
    """Store the block's error as the failure of any task that it has started and not ended."""
    outer = current.get()
    try:
        yield
    except BaseException as exc:
        inner = current.get()
        for running in list(_running.values()):
            if inner and inner is not outer and inner.run is running.entered:
                with _harmless(running.result):
                    _end(_running.pop(running.result.id), FAILURE, exc)
        raise


def _end(running: _Running, state: str, value: Any) -> None:
    if running.entered:
        leave_current(running.entered)
    result, store = running.result, partial(_store_outcome, running, state, value)
    if running.run:
        store(running.run)
    elif link := _link_of(result):
        store(_new_run(engine_of(link.schema), result, link))
    else:
        engine_of().service(_AfterTheOutage).get().add(result, store)
        if not tenancy.separates():  # it is most likely no rerun, and the spool outlives us
            store(_new_run(engine_of(), result, links.own(result)))


def _store_outcome(running: _Running, state: str, value: Any, run: Run) -> None:
    try:
        message = _message(running, run) if state == FAILURE else None
        is_awaited = _is_immediate(running.result)
        options = _without_holding_up(run.engine) if is_awaited else DEFAULT_OPTIONS
        run_now(run.finish(state, value, options=options, message=message))
    finally:
        run_now(run.end_now())


class _AfterTheOutage:
    """Holds the outcomes whose links could not be read, and stores them once those can be."""

    def __init__(self, public: Engine) -> None:
        self._batcher = Batcher("links", self._store_each)

    def add(self, result: Any, store: Callable[[Run], None]) -> None:
        self._batcher.add([result, store])

    def _store_each(self, batch: list[Waiting[list[Any]]]) -> bool:
        for _, item in filter(lambda each: each.item, batch):
            result, store = item
            with _harmless(result):
                if (link := _link_of(result)) is None:
                    return False
                if link.failure or link.schema:
                    store(_new_run(engine_of(link.schema), result, link))
            item.clear()
        return True


def _without_holding_up(engine: Engine) -> CallOptions:
    """Return the options for an outcome that a request waits for: a brief try, then any spool."""
    with suppress(OSError):
        if spool := spool_of(engine):
            spool.folder.check()
            return CallOptions(BRIEF.retry)
    return BRIEF


def _message(running: _Running, run: Run) -> dict[str, Any]:
    """Return what a failure keeps of its arguments, and any reason why they cannot be sent."""
    task, kept, codec = running.result.task, running.arguments, run.engine.codec
    # The function's first parameter may be the context, which is not among the arguments.
    if has_credential(task.func, [None] * task.takes_context + kept["args"], kept["kwargs"], None):
        return {OBSTACLE: "its arguments were not stored, as one may be a credential"}
    with suppress(BackendError):
        if codec.details("", codec.encode("", None, None, kept))[1] == kept:
            return kept
    return {**kept, OBSTACLE: "its arguments are redacted or not stored whole"}
